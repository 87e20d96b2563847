"""The `reward_signals` option of a model: its networks, and its place in a saved file."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from canter.demonstrations import Demonstrations
from canter.signals import RewardSignals, Signal, as_signals
from canter.signals.settings import as_data
from canter.training.base import BaseAlgorithm

_USUAL_GAMMA = 0.99


class Signalled(BaseAlgorithm):
    """A subclass assigns `reward_signals` in its constructor, and calls `_make_signals` once it has a policy.

    :ivar signals: the networks of `reward_signals`, or None.
    """

    _assigned_after_loading: ClassVar[tuple[str, ...]] = ("reward_signals",)
    _not_state = ("_given_demonstrations",)
    signals: Any = None

    @property
    def reward_signals(self) -> Mapping[str, Signal] | None:
        """By name. Assigning others keeps the networks of each signal that stays, unless their shapes change."""
        if (data := vars(self).get("reward_signals")) is None:
            return None
        if isinstance(data, dict) and isinstance(data.get("gail"), dict):
            gail = {key: value for key, value in data["gail"].items() if key != "digest"}
            if (given := vars(self).get("_given_demonstrations")) is not None:
                gail["demo_path"] = given
            data = data | {"gail": gail}
        return as_signals(data)

    @reward_signals.setter
    def reward_signals(self, given: Any) -> None:
        attributes = vars(self)
        before = dict(attributes)
        settings = None if given is None else as_signals(given)
        for name in ("reward_signals", "_given_demonstrations"):
            attributes.pop(name, None)
        if settings is not None:
            attributes["reward_signals"] = data = as_data(settings)
            if "gail" in data and data["gail"]["demo_path"] is None:
                attributes["_given_demonstrations"] = source = vars(settings["gail"])["demo_path"]
                if isinstance(source, Demonstrations):  # by which a resumed run can tell that they are the same
                    data["gail"]["digest"] = source.digest()
        if "policy" not in attributes:
            return
        try:
            self._make_signals()
            self._go_on_from(before.get("signals"))
            self._signals_changed()
        except BaseException:
            attributes.clear()
            attributes.update(before)
            raise

    def _go_on_from(self, old: RewardSignals | None) -> None:
        if (new := self.signals) is None:
            return
        unfit = [] if old is None else new.take_over(old, with_optimizer=True)
        if new.source is not None:  # now, since a callback may be doing this in the middle of `learn`
            new.load_demonstrations()
        elif old is not None and "gail" in old.names and "gail" in new.names:
            new.networks["gail"].expert = old.networks["gail"].expert
        for name in unfit:
            warnings.warn(f"The networks of {name} have other shapes now, and so start afresh.", stacklevel=5)

    def _make_signals(self) -> None:
        vars(self).pop("signals", None)
        if (settings := self.reward_signals) is not None:
            self.signals = RewardSignals(settings, self.observation_space, self.action_space, self.device)

    def _signals_changed(self) -> None:
        """`reward_signals` has been assigned to a finished model. If this raises, the assignment is undone."""

    def _before_learning(self) -> None:
        super()._before_learning()
        if self.signals is not None:
            self.signals.load_demonstrations()
            gammas = [signal.gamma for signal in self.signals.settings.values()]
            if None not in gammas and (own := vars(self)["gamma"]) not in (*gammas, _USUAL_GAMMA):
                warnings.warn(f"gamma={own!r} has no effect, since each reward signal has its own.", stacklevel=4)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "signals", "_given_demonstrations"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        parts, tensors = super()._get_torch_save_params()
        return [*parts, *self._signal_parts()], tensors

    def _signal_parts(self) -> list[str]:
        return ["signals", "signals.optimizer"] if self.signals is not None and self.signals.learns else []

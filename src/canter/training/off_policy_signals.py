"""Reward signals for learning from a replay buffer, whose batches are rewarded by the signals as those are now."""

import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay, signals
from canter.data.replay.runs import latest_observations
from canter.data.replay.windows import Windows
from canter.data.samples import Transitions
from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves
from canter.nets.actions import centre_and_radius
from canter.nets.critics import signal_count
from canter.ops import optimizers
from canter.replay.tree import map_leaves
from canter.training.hyper import Hyper
from canter.training.signalled import Signalled
from canter.training.updates import Descent, Outcome, Report, Turn, UpdateFunction, Updater, as_transitions


class Rewarding(Signalled):
    """The part of `OffPolicyAlgorithm` that has to do with `reward_signals`."""

    reward_signal_steps_per_update: float | None = None
    _signals_fitted_until: float | None = None
    """The step up to which the signals have had their updates."""
    _signals_observed_row: int | None = None
    replay_buffer: Any
    n_steps: int
    gamma: Any
    learning_starts: int

    @property
    def _values_each_signal(self) -> bool:
        """Whether the policy takes `n_signals`. If not, there is one value, of the signals' mean reward."""
        return False

    def _signal_count(self) -> int:
        return len(self.reward_signals or [None]) if self._values_each_signal else 1

    def _make_policy(self) -> Any:
        given, more = (self.observation_space, self.action_space, self.lr_schedule), signal_count(self._signal_count())
        options: Any = self.policy_kwargs | more
        try:
            return self.policy_class(*given, **options)
        except TypeError as error:
            if more and "n_signals" in str(error):
                raise TypeError(
                    f"With several reward signals, {self.policy_class.__name__} and its critic must take the keyword "
                    f"n_signals and pass it on to their bases: {error}"
                ) from error
            raise

    def _signals_changed(self) -> None:
        self._check_signals(self.replay_buffer)
        if self.signals is not None and self._signals_fitted_until is None:
            self._signals_fitted_until = self.num_timesteps
        vars(self).pop("_signals_observed_row", None)

    def _warn_if_signals_unused(self) -> None:
        """After a call of `train`. It is no error, since a subclass may have used `signals` in its own way."""
        if not self._runtime.has_signalled:
            self._runtime.has_signalled = True
            warnings.warn(
                f"{type(self).__name__}.train has not called the inherited one, which is what applies reward_signals, "
                "so it learns from the environment's reward alone. Override `_update` instead.",
                stacklevel=2,
            )

    def _check_signals(self, buffer: Any) -> None:
        name, pace = type(self).__name__, self.reward_signal_steps_per_update
        if pace is not None and (isinstance(pace, bool) or not isinstance(pace, Real) or not 0 < pace < math.inf):
            raise ValueError(f"reward_signal_steps_per_update must be a number greater than 0, not {pace!r}.")
        if pace is not None and not (self.signals is not None and self.signals.learns):
            raise ValueError("reward_signal_steps_per_update needs reward_signals with curiosity, rnd or gail.")
        found = getattr(getattr(self.policy, "critic", getattr(self.policy, "q_net", None)), "n_signals", 1)
        if found != (wanted := self._signal_count()):
            raise ValueError(
                f"This model's networks have values for {found} reward signal{'s' * (found > 1)}, not {wanted}. Give "
                "a signal strength=0 to silence it, or make a new model for the new signals."
            )
        if self.signals is None:
            return
        if self.n_steps > 1 or getattr(buffer, "n_steps", 1) > 1:
            raise ValueError("reward_signals need n_steps=1: a longer return's later steps are not in its batch.")
        if getattr(buffer, "prioritized", False):
            raise ValueError("reward_signals need prioritized_replay=False: they learn from what is drawn uniformly.")
        if hasattr(buffer, "her_ratio"):
            raise ValueError("reward_signals cannot be used with HerReplayBuffer, whose steps never happened as drawn.")
        settings = self.signals.settings
        kinds = {(self.gamma if each.gamma is None else each.gamma, each.endless) for each in settings.values()}
        if len(kinds) > 1 and not self._values_each_signal:
            raise ValueError(
                f"{name} has one value for all its reward signals, so {' and '.join(settings)} must have the same "
                "gamma, and all or none may be curiosity or rnd, which go on through an episode's end. DQN, SAC, TD3 "
                "and DDPG value each signal apart."
            )


class _Both(NamedTuple):
    """Observations under a `VecNormalize`: as the policy reads them, and as the signals do."""

    scaled: Any
    raw: Any


class _UnderNormalizer:
    """To an update it is the replay buffer, but its batches have `_Both` observations."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._buffer, name)

    def sample(self, batch_size: int, env: Any) -> Transitions:
        batch = as_transitions(self._buffer.sample(batch_size, env=None))

        def by(normalize: Any, tensors: Any) -> Any:
            if isinstance(tensors, Windows):
                names = ("observations", "following")[: 1 + (tensors.following is not None)]
                return tensors._replace(**{name: by(normalize, getattr(tensors, name)) for name in names})
            arrays = normalize(map_leaves(lambda leaf: leaf.numpy(force=True), tensors), env)
            return map_leaves(lambda leaf: torch.tensor(leaf, device=batch.rewards.device), arrays)

        before, after = (_Both(by(self._normalize_obs, raw), raw) for raw in (batch[0], batch[2]))
        rewards = by(self._normalize_reward, batch.rewards)
        return batch._replace(observations=before, next_observations=after, rewards=rewards)


@dataclass(frozen=True)
class _Reading:
    """How signals read a replay buffer, which has scaled a Box action only if that is alone."""

    signals: Any
    centres: tuple[float, ...]
    radii: tuple[float, ...]

    @classmethod
    def of(cls, model: Any) -> "_Reading":
        space = model.action_space
        columns = [
            centre_and_radius(leaf) if isinstance(leaf, spaces.Box) else np.zeros((2, get_action_dim(leaf)))
            for _, leaf in leaves(space) * is_nested(space)
        ]
        centres, radii = ([float(each) for pair in columns for each in pair[side].flat] for side in (0, 1))
        return cls(model.signals, tuple(centres), tuple([radius or 1.0 for radius in radii]))

    def transitions(self, batch: Transitions) -> signals.SignalBatch:
        before, after, actions = batch.observations, batch.next_observations, batch.actions.float()
        if isinstance(before, _Both):
            before, after = before.raw, after.raw
        if isinstance(before, Windows):
            before, after = before.observations, after.following
        if self.centres:
            actions = (actions - actions.new_tensor(self.centres)) / actions.new_tensor(self.radii)
        return signals.SignalBatch(before, actions, after, batch.dones, batch.rewards)


@dataclass(frozen=True)
class _Rewarded:
    """An algorithm's update, on a batch with the signals' rewards, ends and discounts.

    If it `values_each`, those have a first axis for the signals, as its critics' values do.
    """

    update: UpdateFunction
    reading: _Reading
    values_each: bool

    def __call__(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        names, settings = self.reading.signals.names, self.reading.signals.settings
        rewards = self.reading.signals.rewards(self.reading.transitions(batch)).t().unsqueeze(2)
        means = {f"{name}_reward": mean for name, mean in zip(names, rewards.flatten(1).mean(1).unbind())}
        dones = [torch.zeros_like(batch.dones) if settings[name].endless else batch.dones for name in names]
        own = [settings[name].gamma for name in names]
        gammas = [hyper.gamma if gamma is None else torch.full_like(hyper.gamma, gamma) for gamma in own]
        if self.values_each:
            hyper.signal_names, discounts = names, torch.stack(gammas).view(-1, 1, 1)
            batch = batch._replace(rewards=rewards, dones=torch.stack(dones), discounts=discounts)
        else:
            batch = batch._replace(rewards=rewards.mean(0), dones=dones[0], discounts=gammas[0])
        if isinstance(batch.observations, _Both):
            batch = batch._replace(observations=batch[0].scaled, next_observations=batch[2].scaled)
        statistics, errors = self.update(batch, hyper, descend)
        return Outcome(statistics | means, errors)


def _fit(reading: _Reading, sampler: Any, batch_size: int, settings: Tensor, given: Any) -> Tensor:
    """`given` is the sampler's state or, without one, the batch."""
    batch = given if sampler is None else sampler.sample(given, batch_size)
    return reading.signals.update(reading.transitions(batch), settings)


class SignalUpdater(Updater):
    """After each gradient step, gives the signals the updates that they are due, each on a batch of its own."""

    def __init__(
        self, engine: Any, update: UpdateFunction, hyper: Any, stepped: Any, buffer: Any, normalizer: Any, model: Any
    ) -> None:
        model._check_signals(buffer)
        model.signals.load_demonstrations()
        engine.has_signalled = True
        self._reading, self._stored = _Reading.of(model), model.replay_buffer
        rewarded = _Rewarded(update, self._reading, model._signal_count() > 1)
        source = buffer if normalizer is None else _UnderNormalizer(buffer)
        super().__init__(engine, rewarded, hyper, stepped, source, normalizer, model)
        is_in_program = model.device.type == "cpu" and type(sampler := self._stored.sampler()) is not str
        self._sampler = sampler if is_in_program else None
        if self._sampler is not engine.signal_sampler:
            engine.forget("signal update")  # whose programs would keep the old arrays alive
        engine.signal_sampler = self._sampler
        self._fit: replay.Step = engine.step("signal update", _fit, grad=True, noise=engine.noise)
        self._keys = " ".join(f"train/{each.key}" for each in model.signals.statistics)
        settings = [each for name, each in model.signals.settings.items() if name in ("curiosity", "rnd")]
        self._observes = any(each.network_settings.get("normalize") for each in settings)

    def step(self, batch_size: int, turn: Turn, device: torch.device) -> Report:
        if self._observes:
            self._observe()
        keys, values = super().step(batch_size, turn, device)
        if not (results := [self._fit_once(batch_size, device) for _ in range(self._count_due())]):
            return keys, values
        return f"{keys} {self._keys}", np.concatenate([values, np.mean(results, 0)])

    def _observe(self) -> None:
        """Shows the signals' normalisers what has been stored since they last looked."""
        buffer, last = self._stored, self._model._signals_observed_row
        if rows := buffer.size() if last is None else (buffer.pos - last) % buffer.buffer_size:
            self._reading.signals.observe(latest_observations(buffer, rows))
        vars(self._model)["_signals_observed_row"] = buffer.pos

    def _count_due(self) -> int:
        model = self._model
        pace, now, since = model.reward_signal_steps_per_update, model.num_timesteps, model._signals_fitted_until
        if pace is None:
            vars(model)["_signals_fitted_until"] = now
            return int(model.signals.learns)
        since = max(model._num_timesteps_at_start if since is None or since > now else since, model.learning_starts)
        due = max(math.floor((now - since) / pace + 1e-6), 0)
        vars(model)["_signals_fitted_until"] = min(since + due * pace, now)
        return due

    def _fit_once(self, batch_size: int, device: torch.device) -> np.ndarray:
        buffer, settings = self._stored, optimizers.read_settings(self._reading.signals.optimizer)
        given = as_transitions(buffer.sample(batch_size)) if self._sampler is None else buffer.sampler_state()
        return self._fit(self._reading, self._sampler, batch_size, settings, given, device=device)

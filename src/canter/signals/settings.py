"""Which signals a model learns from, as objects or as the dicts of an ML-Agents config."""

import dataclasses
import difflib
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, ClassVar

_NETWORK = (
    *("normalize", "hidden_units", "num_layers", "vis_encode_type", "goal_conditioning_type"),
    *("goals", "entity_lists"),
)


@dataclass(frozen=True, kw_only=True)
class Signal:
    """What all signals have.

    :param strength: multiplies its rewards.
    :param gamma: its discount. None is the model's.
    """

    name: ClassVar[str]
    endless: ClassVar[bool] = False
    """Whether an episode's end is worth the value of its last observation, so that ending one costs nothing."""
    strength: float = 1.0
    gamma: float | None = None

    def __post_init__(self) -> None:
        self._check_number("strength", "a finite number")
        if self.gamma is not None:
            self._check_number("gamma", "a number from 0 to 1", 0, 1)

    def _check_number(self, key: str, wanted: str, low: float = -math.inf, high: float = math.inf) -> None:
        value = getattr(self, key)
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not (math.isfinite(value) and low <= float(value) <= high)
        ):
            raise ValueError(f"The {key} of the reward signal {self.name} must be {wanted}, not {value!r}.")
        object.__setattr__(self, key, float(value))

    def _check_switch(self, key: str, value: Any) -> None:
        if not isinstance(value, bool):
            raise ValueError(f"The {key} of the reward signal {self.name} must be True or False, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Extrinsic(Signal):
    """The environment's reward."""

    name = "extrinsic"


@dataclass(frozen=True, kw_only=True)
class Learned(Signal):
    """A signal with networks of its own.

    :param learning_rate: of their Adam.
    :param network_settings: the keywords of `nets.mlagents.Encoder`, such as `hidden_units` and `normalize`.
    """

    learning_rate: float = 3e-4
    network_settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("learning_rate", "a finite number of at least 0", 0)
        where = f"The network_settings of the reward signal {self.name}"
        network = dict(_as_mapping(self.network_settings, where))
        _check_keys(network, _NETWORK, where)
        self._check_switch("normalize", network.get("normalize", False))
        for key in {"hidden_units", "num_layers"} & network.keys():
            if isinstance(network[key], bool) or not isinstance(network[key], Integral):
                raise ValueError(f"{where}: {key} must be a whole number, not {network[key]!r}.")
            network[key] = int(network[key])
        object.__setattr__(self, "network_settings", network)


@dataclass(frozen=True, kw_only=True)
class Curiosity(Learned):
    """How wrongly a model foresaw what an action would lead to (Pathak et al. 2017). At most 1, strength included."""

    name, endless = "curiosity", True


@dataclass(frozen=True, kw_only=True)
class RND(Learned):
    """Random network distillation: how unfamiliar an observation is (Burda et al. 2019)."""

    name, endless = "rnd", True
    learning_rate: float = 1e-4


@dataclass(frozen=True)
class GAIL(Learned):
    """How much a step looks like an expert's to a discriminator (Ho and Ermon 2016).

    :param demo_path: whatever `as_demonstrations` takes. A saved model keeps a path, and never the demonstrations.
    :param use_actions: judge actions as well as observations.
    :param use_vail: limit what the discriminator may know of a step (Peng et al. 2019).
    :param gradient_penalty: the weight of the loss that keeps the discriminator's slope near 1. ML-Agents' is 10.
    """

    name = "gail"
    demo_path: Any
    _: KW_ONLY
    use_actions: bool = False
    use_vail: bool = False
    gradient_penalty: float = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("gradient_penalty", "a finite number of at least 0", 0)
        for key in ("use_actions", "use_vail"):
            self._check_switch(key, getattr(self, key))


KINDS: dict[str, type[Signal]] = {kind.name: kind for kind in (Extrinsic, GAIL, Curiosity, RND)}


def as_signals(given: Any) -> Mapping[str, Signal]:
    """By name, in the order of `KINDS`, from a signal, a list of them, or a dict of each one's settings by its name."""
    if isinstance(given, Mapping):
        _check_keys(given, KINDS, "reward_signals")
        signals = [_from_settings(name, settings) for name, settings in given.items()]
    else:
        signals = list(given) if isinstance(given, list | tuple) else [given]
    for signal in signals:
        if type(signal) not in KINDS.values():
            raise TypeError(
                'reward_signals must be a dict such as {"extrinsic": {}, "curiosity": {"strength": 0.02}}, or a list '
                f"of canter.signals' Extrinsic, Curiosity, RND and GAIL. It has {signal!r}."
            )
    if not signals:
        raise ValueError("reward_signals is empty, which leaves nothing to learn from. None is the usual reward.")
    names = [signal.name for signal in signals]
    if repeated := [name for name in KINDS if names.count(name) > 1]:
        raise ValueError(f"reward_signals has {repeated[0]} more than once.")
    return MappingProxyType({name: signals[names.index(name)] for name in KINDS if name in names})


def as_data(signals: Mapping[str, Signal]) -> dict[str, dict[str, Any]]:
    """What `as_signals` takes, in plain values. Demonstrations that are not given by their paths become None."""
    data = {name: dict(vars(signal)) for name, signal in signals.items()}
    if "gail" in data:
        source = data["gail"]["demo_path"]
        sources = source if isinstance(source, list | tuple) else [source]
        paths = [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]
        data["gail"]["demo_path"] = None if len(paths) < len(sources) else paths if sources is source else paths[0]
    return data


def _from_settings(name: str, settings: Any) -> Signal:
    kind, where = KINDS[name], f"The reward signal {name}"
    if isinstance(settings, kind):
        return settings
    settings = dict(_as_mapping(settings, where))
    if "encoding_size" in settings and issubclass(kind, Learned):  # as ML-Agents' older configs have it
        network = _as_mapping(settings.get("network_settings"), f"The network_settings of the reward signal {name}")
        size = settings.pop("encoding_size")
        if network.get("hidden_units", size) != size:
            raise ValueError(f"{where} has both encoding_size and another hidden_units, which is its new name.")
        settings["network_settings"] = {**network, "hidden_units": size}
    _check_keys(settings, [each.name for each in dataclasses.fields(kind)], where)
    if kind is GAIL and "demo_path" not in settings:
        raise ValueError(f"{where} needs a demo_path: the demonstrations to imitate.")
    return kind(**settings)


def _as_mapping(value: Any, where: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{where} must be a dict of settings, not {value!r}.")
    return value or {}


def _check_keys(given: Collection[Any], known: Collection[str], where: str) -> None:
    for key in given:
        if key not in known:
            guess = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(str(key).lower(), known, 1))
            raise ValueError(f"{where} cannot have {key!r}.{guess} The keys are {', '.join(known)}.")

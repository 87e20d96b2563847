"""Environment parameters for an environment in Python: drawing their values, and handing them over."""

import inspect
import numbers
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from canter.academy.samplers import Constant, Sampler, as_sampler
from canter.experiment.errors import RunError, nearest, shown

_MISSING = object()


class Parameters(Mapping[str, float]):
    """The values that were drawn last. Each parameter has its own generator, so adding one leaves the rest alone.

    :param seed: for the samplers whose own is -1.
    """

    def __init__(self, samplers: Mapping[str, Sampler | float] | None = None, seed: int | None = None) -> None:
        self.samplers: dict[str, Sampler] = {}
        self._seed = seed
        self._generators: dict[str, np.random.Generator] = {}
        self._values: dict[str, float] = {}
        self.set(samplers or {})

    @property
    def is_random(self) -> bool:
        return not all(isinstance(sampler, Constant) for sampler in self.samplers.values())

    def set(self, samplers: Mapping[str, Sampler | float]) -> None:
        """Changes those named, and draws their values. One that is as it was keeps its value and its generator."""
        for name, sampler in {name: as_sampler(value) for name, value in samplers.items()}.items():
            if self.samplers.get(name) != sampler:
                self.samplers[name] = sampler
                if sampler.seed != -1 or name not in self._generators:
                    self._start(name)
                self._values[name] = sampler.draw(self._generators[name])

    def draw(self) -> dict[str, float]:
        """A fresh value of every parameter."""
        self._values = {name: sampler.draw(self._generators[name]) for name, sampler in self.samplers.items()}
        return dict(self._values)

    def _start(self, name: str) -> None:
        own = self.samplers[name].seed
        seed = self._seed if own == -1 else own
        self._generators[name] = np.random.default_rng(None if seed is None else [seed, zlib.crc32(name.encode())])

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Parameters({self._values})"


def hand_over(env: Any, values: Mapping[str, float]) -> None:
    """Gives `values` to a Gymnasium or PettingZoo environment, inside any wrappers.

    They go to its method `set_parameters(values)` if it has one. Otherwise each must be an attribute of it already.
    """
    if not values:
        return
    layers = _layers(env)
    for layer in layers:
        if _own(layer, "set_parameters") is not _MISSING:
            layer.set_parameters(dict(values))
            return
    holders = {name: _holder(layers, name) for name in values}  # first, so that a wrong name changes nothing
    for name, holder in holders.items():
        try:
            setattr(holder, name, like(name, getattr(holder, name), values[name]))
        except AttributeError as error:
            raise RunError(f"The environment parameter {name} cannot be set: its attribute is read-only.") from error


def like(name: str, old: Any, value: float) -> float:
    """`value` as a switch or a whole number, if it can be one and is to replace one: `range(3.0)` would raise."""
    if not (old is None or isinstance(old, numbers.Real | np.bool_)):
        raise RunError(
            f"The environment parameter {name} is a number, and the environment's attribute is {shown(old)}. "
            "Give the environment a method set_parameters(self, values)."
        )
    if isinstance(old, bool | np.bool_) and value in (0, 1):
        return bool(value)
    return int(value) if isinstance(old, numbers.Integral) and float(value).is_integer() else value


def missing(name: str, others: list[str]) -> RunError:
    match = nearest(name, others)
    return RunError(
        f"The environment has no attribute {shown(name)} for the parameter of that name. "
        + (f"Did you mean {match}? If not, give" if match else "Give")
        + " it one, or a method set_parameters(self, values)."
    )


def _layers(env: Any) -> list[Any]:
    """From the outermost wrapper to the environment itself."""
    layers = [env]
    while True:
        held = getattr(layers[-1], "__dict__", {})
        inner = next((held[name] for name in ("env", "aec_env") if hasattr(held.get(name), "step")), None)
        if inner is None or any(inner is layer for layer in layers):
            break
        layers.append(inner)
    core = getattr(env, "unwrapped", env)
    return layers if any(core is layer for layer in layers) else [*layers, core]


def _own(layer: Any, name: str) -> Any:
    """PettingZoo's wrappers pass reads on to what they wrap, but not writes."""
    return inspect.getattr_static(layer, name, _MISSING)


def _holder(layers: list[Any], name: str) -> Any:
    for layer in reversed(layers):
        if _own(layer, name) is not _MISSING:
            return layer
    held = (pair for layer in layers for pair in getattr(layer, "__dict__", {}).items())
    raise missing(name, [key for key, value in held if isinstance(value, numbers.Real) and not key.startswith("_")])

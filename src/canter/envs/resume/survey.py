"""Sorting what the layers of an environment hold: what can be copied, what cannot, and whose code works on it."""

import enum
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers import PassiveEnvChecker

from canter.envs.calls import JOURNAL
from canter.envs.lookup import is_kind
from canter.envs.monitor import Monitor
from canter.envs.resume.simulators import is_box2d, is_emulator, is_mujoco
from canter.envs.vec_monitor import VecMonitor
from canter.store.state.generators import is_generator
from canter.store.state.kinds import IMMUTABLE, attributes_of, code_name, is_code, is_walked, package_of

NOT_STATE = frozenset(
    {JOURNAL, "spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "metadata", "_metadata"}
    | {"mujoco_renderer", "fullpath", "video_folder", "class_attributes"}
)
"""How a layer was made, and where its files are."""
RECORDS = ("episode_returns", "episode_lengths", "episode_times", "t_start", "results_writer", "_history_copies")
"""What a monitor has collected, which has no bearing on an episode."""
TABLES = frozenset({"pandas", "scipy", "networkx", "xarray", "polars", "pyarrow", "PIL"})
"""Packages whose objects are data that a checkpoint does not copy, and that environments mostly only read."""
_OUTPUTS = frozenset({"logging", "_thread", "re", "csv", "_csv", "pygame", "matplotlib", "tqdm", "rich", "typing"})
_CONTAINERS = (list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict, Counter)
_LEAVES = (torch.Tensor, enum.Enum, np.dtype, np.ufunc, np.memmap, torch.device, range, slice, type(...))
_SCENERY = ("terrain_poly", "terrain_x", "terrain_y", "cloud_poly", "sky_polys", "road_poly", "track")
"""Thousands of small tuples, which the reset at the start of any replay makes again."""
_LARGE_BOX = 1024


def layers_of(env: Any) -> list[Any]:
    """A Gymnasium environment's wrappers from the outside in, then the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def is_inert(value: Any) -> bool:
    """Whether it is something that is written to, or locked, and has no say in what an environment does."""
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return package_of(type(value)) in _OUTPUTS


def is_monitor(layer: Any) -> bool:
    return is_kind(layer, Monitor) or is_kind(layer, VecMonitor)


def left_out(layer: Any) -> list[str]:
    """The attributes of a layer that are not copied."""
    names = [*NOT_STATE, *(RECORDS if is_monitor(layer) else ())]
    return [*names, *_SCENERY] if type(layer).__module__.startswith("gymnasium.envs.box2d.") else names


def saves_itself(value: Any) -> bool:
    hook = getattr(type(value), "_capture_state", None)
    return hook is not None and hook.__qualname__ != "VecEnv._capture_state"


def _is_another_run(value: Any) -> bool:
    """A VecEnv or a model that has one, such as those that the environment itself is part of."""
    cls = type(value)
    return hasattr(cls, "step_wait") or (hasattr(cls, "learn") and getattr(value, "env", None) is not None)


class Survey:
    """One look through some layers.

    :ivar sealed: objects whose state cannot be copied.
    :ivar apart: what copying must leave alone. A list of bodies, say, has to stay in step with its simulator.
    :ivar holders: the (layer, attribute) under which there is something sealed.
    :ivar simulators: those that have calls for their state, by "layer.attribute".
    :ivar self_saving: objects with `_capture_state`, monitors aside.
    """

    def __init__(self, layers: Sequence[Any], others: Sequence[Any] = ()) -> None:
        self.sealed: list[Any] = []
        self.apart: list[Any] = [*layers, *others]
        self.holders: list[tuple[Any, str]] = []
        self.simulators: dict[str, Any] = {}
        self.self_saving: list[Any] = []
        self.tables: list[Any] = []
        self.functions: list[Any] = []
        self.classes: set[type] = set(map(type, layers))
        self._packages = set(map(package_of, self.classes)) - {"builtins"}
        self._seen = set(map(id, self.apart))
        journals = [vars(layer)[JOURNAL] for layer in layers if JOURNAL in vars(layer)]
        self.apart += journals
        self._journals = set(map(id, journals))
        for number, layer in reversed(list(enumerate(layers))):
            if saves_itself(layer) and not is_monitor(layer):
                self.self_saving.append(layer)
            elif type(layer) is not PassiveEnvChecker:
                self._look_through(number, layer)

    @property
    def function_names(self) -> list[str]:
        return sorted(map(code_name, self.functions))

    def _is_function(self, value: Any) -> bool:
        return is_code(value) and id(getattr(value, "__self__", None)) not in self._journals

    def _look_through(self, number: int, layer: Any) -> None:
        for name, value in attributes_of(layer, left_out(layer)).items():
            if type(value) in IMMUTABLE:
                continue
            if (is_mujoco(value) or is_emulator(value)) and id(value) not in map(id, self.simulators.values()):
                self.simulators[f"{number}.{name}"] = value
                if is_mujoco(value):
                    self._seen.add(id(value))
            found, pending = len(self.sealed), [value]
            while pending:
                pending += self._parts(pending.pop())
            if len(self.sealed) > found or id(value) in map(id, self.sealed):
                self.holders.append((layer, name))

    def _parts(self, value: Any) -> list[Any]:
        """Notes what `value` is, and returns what there is to see inside it."""
        cls = type(value)
        if cls in IMMUTABLE or id(value) in self._seen:
            return []
        self._seen.add(id(value))
        if cls in _CONTAINERS or (isinstance(value, tuple) and hasattr(cls, "_fields")):
            return self._items(value, [*value, *value.values()] if isinstance(value, dict) else value)
        if cls is np.ndarray:
            return self._items(value, list(value.flat)) if value.dtype.hasobject else []
        if is_code(value):
            self.functions += [value] if self._is_function(value) else []
        elif _is_another_run(value):
            self.apart.append(value)
            self.sealed += [value] if hasattr(cls, "step_wait") else []
        elif saves_itself(value):
            self.self_saving.append(value)
        elif package_of(cls) in TABLES:
            self.tables.append(value)
        elif is_generator(value) or isinstance(value, _LEAVES) or is_inert(value):
            pass
        elif self._is_sealed(value):
            self.sealed.append(value)
            self.apart.append(value)
        else:
            self.classes.add(cls)
            if isinstance(value, spaces.Box) and value.low.size > _LARGE_BOX:
                self.apart += [value.low, value.high, value.bounded_below, value.bounded_above]
            return list(attributes_of(value).values())
        return []

    def _is_sealed(self, value: Any) -> bool:
        return is_box2d(value) or isinstance(value, _CONTAINERS) or not is_walked(type(value), self._packages)

    def _items(self, container: Any, items: Any) -> list[Any]:
        kinds = set(map(type, items)) - IMMUTABLE
        if not kinds:
            return []
        examples = {type(item): item for item in items if type(item) in kinds}
        if not isinstance(container, dict) and all(map(self._is_handle, examples.values())):
            self.apart.append(container)
        return list(items)

    def _is_handle(self, value: Any) -> bool:
        is_data = isinstance(value, (*_CONTAINERS, *_LEAVES, np.ndarray)) or is_generator(value) or is_code(value)
        return not is_data and self._is_sealed(value)

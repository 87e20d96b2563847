"""Noticing that somebody else has used an environment, so that the observations one holds are no longer its own."""

import operator
import weakref
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from canter.envs.lookup import vec_layers

_LATEST: "weakref.WeakValueDictionary[int, Claim]" = weakref.WeakValueDictionary()


def simulators(env: Any) -> set[int]:
    """The `id` of everything under a VecEnv that another VecEnv could be wrapped around too."""
    core = vec_layers(env)[-1]
    inner = _listed(core, "envs") or [getattr(core, "__dict__", {}).get("env", core)]
    return {id(one.unwrapped if isinstance(one, gym.Env | VectorEnv) else core) for one in inner}


def _listed(core: Any, name: str) -> list[Any]:
    """Another library's VecEnv may have anything or nothing under this name."""
    value = getattr(core, "__dict__", {}).get(name)
    return list(value) if isinstance(value, list | tuple | dict) else []


class Claim:
    """Made when one has finished with a VecEnv for now. Making one ends all earlier claims on its environments."""

    def __init__(self, env: Any) -> None:
        self._core, self._simulators = vec_layers(env)[-1], simulators(env)
        self._traces, self._under_way = self._read()
        _LATEST.update(dict.fromkeys(self._simulators, self))

    def _read(self) -> tuple[list[Any], set[int]]:
        """Each reset leaves new infos behind, and so does each step of a `DummyVecEnv`."""
        core = self._core
        return _listed(core, "reset_infos") + _listed(core, "buf_infos"), set(_listed(core, "_under_way"))

    def holds(self) -> bool:
        traces, under_way = self._read()
        is_untouched = all(map(operator.is_, traces, self._traces)) and under_way == self._under_way
        return is_untouched and all(_LATEST.get(key) is self for key in self._simulators)

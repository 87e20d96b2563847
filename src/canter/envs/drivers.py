"""Noticing that somebody else has used an environment, so that the observations one holds are no longer its own."""

import operator
import weakref
from typing import Any

from canter.envs.lookup import vec_layers

_LATEST: "weakref.WeakValueDictionary[int, Claim]" = weakref.WeakValueDictionary()


def simulators(env: Any) -> set[int]:
    """The `id` of everything under a VecEnv that another VecEnv could be wrapped around too."""
    core = vec_layers(env)[-1]
    inner = vars(core).get("envs") or [vars(core).get("env", core)]
    return {id(getattr(one, "unwrapped", one)) for one in inner}


class Claim:
    """Made when one has finished with a VecEnv for now. Making one ends all earlier claims on its environments."""

    def __init__(self, env: Any) -> None:
        self._core, self._simulators = vec_layers(env)[-1], simulators(env)
        self._traces, self._under_way = self._read()
        _LATEST.update(dict.fromkeys(self._simulators, self))

    def _read(self) -> tuple[list[Any], set[int]]:
        """Each reset leaves new infos behind, and so does each step of a `DummyVecEnv`."""
        attributes = vars(self._core)
        infos = [*attributes.get("reset_infos", ()), *attributes.get("buf_infos", ())]
        return infos, set(attributes.get("_under_way", ()))

    def holds(self) -> bool:
        traces, under_way = self._read()
        is_untouched = all(map(operator.is_, traces, self._traces)) and under_way == self._under_way
        return is_untouched and all(_LATEST.get(key) is self for key in self._simulators)

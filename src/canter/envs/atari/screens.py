"""Running a game without fetching its screen, where nobody could tell.

Every wrapper's `step` still runs for every frame, so whatever counts frames or rewards goes on doing so.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from canter.envs.atari.games import is_single_game
from canter.envs.monitor import Monitor

Result = TypeVar("Result")
WrapperClass = TypeVar("WrapperClass", bound=type)

_BLIND: set[type] = {Monitor, OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit}
_HOMES = {"gymnasium.core", "ale_py.env", *(cls.__module__ for cls in _BLIND)}
"""Where their methods are defined, unless somebody has replaced one."""


def blind(cls: WrapperClass) -> WrapperClass:
    """Marks a wrapper that hands observations on without a look. Its subclasses are not marked."""
    _BLIND.add(cls)
    _HOMES.add(cls.__module__)
    return cls


def _is_original(layer: Any, method: str) -> bool:
    namespace = getattr(getattr(layer, method, None), "__globals__", None)
    return namespace is not None and namespace.get("__name__") in _HOMES and method not in vars(layer)


def unwatched_game(env: gym.Env, method: str) -> Any:
    """The game under `env`, if nothing on the way looks at the screen that its `method` returns; or else None."""
    layer: Any = env
    while type(layer) in _BLIND and _is_original(layer, method):
        if type(layer) is PassiveEnvChecker and not getattr(layer, "checked_data_reuse", layer.checked_step):
            return None  # it examines the first steps
        layer = layer.env
    is_stock = is_single_game(layer) and _is_original(layer, method) and _is_original(layer, "_get_obs")
    return layer if is_stock else None


def unseen(game: Any, method: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Calls `method`, during which `game`, if there is one, gives None for its screen."""
    if game is None:
        return method(*args, **kwargs)
    game._get_obs = type(None)
    try:
        return method(*args, **kwargs)
    finally:
        del game._get_obs

"""Finding Atari games, which Gymnasium knows only once ale-py has been imported."""

import contextlib
import importlib
import re
from typing import Any

import gymnasium as gym

from canter.log.optional import require

_SURELY_A_GAME = re.compile(r"ALE/.*|\w+NoFrameskip(-v\d)?")
_PERHAPS_A_GAME = re.compile(r"[A-Za-z]+-v[04]")
"""As in `Pong-v4`."""


def register_games(env_id: str) -> None:
    """Imports ale-py if `env_id` is one of its games, or is unknown so far and may be one."""
    if env_id in gym.registry and not is_game(env_id):
        return
    if _SURELY_A_GAME.fullmatch(env_id):
        require("ale_py", "atari", purpose=env_id)
    elif _PERHAPS_A_GAME.fullmatch(env_id):
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")


def is_game(env_id: str) -> bool:
    """Whether a registered id is that of an Atari game which shows its screen in colour."""
    spec = gym.spec(env_id)
    return spec.entry_point == "ale_py.env:AtariEnv" and spec.kwargs.get("obs_type", "rgb") == "rgb"


def is_single_game(env: Any) -> bool:
    """Whether `env` is ale-py's own environment: no wrapper, and no subclass."""
    return (type(env).__module__, type(env).__name__) == ("ale_py.env", "AtariEnv")


def is_vector_of_games(env: Any) -> bool:
    """Likewise for its vector environment."""
    return (type(env).__module__, type(env).__name__) == ("ale_py.vector_env", "AtariVectorEnv")

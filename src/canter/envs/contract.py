"""What Gymnasium asks of an environment, and the errors for one that strays from it."""

import sys
from typing import Any

import gymnasium as gym


def env_name(env: gym.Env, index: int | None = None) -> str:
    """How errors refer to an environment: `env 3 (CartPole-v1)`."""
    core = env.unwrapped
    name = getattr(core.spec, "id", None) or type(core).__name__
    return name if index is None else f"env {index} ({name})"


def require_gymnasium(env: Any) -> gym.Env:
    """`env`, converted if it is written for the old `gym` package. Anything else but Gymnasium's is a ValueError."""
    if isinstance(env, gym.Env):
        return env
    if isinstance(env, getattr(sys.modules.get("gym"), "Env", ())):
        from canter.envs.old_gym import from_old_gym  # which needs Shimmy

        return from_old_gym(env)
    raise ValueError(
        f"The environment is of type {type(env)}, not a Gymnasium environment. "
        "Pass an instance of a subclass of gymnasium.Env."
    )


def _summary(result: Any) -> str:
    if isinstance(result, tuple | list):
        return f"{len(result)} values ({', '.join(type(part).__name__ for part in result)})"
    return f"one {type(result).__name__}"


def bad_step(env: gym.Env, result: Any, index: int | None = None) -> ValueError:
    """The error for a `step` that did not return five values ending in a dict."""
    return ValueError(
        f"step() of {env_name(env, index)} returned {_summary(result)}. Gymnasium expects (observation, reward, "
        "terminated, truncated, info), where info is a dict and the old `done` is split in two."
    )


def checked_reset(env: gym.Env, arguments: dict[str, Any], index: int | None = None) -> tuple[Any, dict[str, Any]]:
    """Call `env.reset(**arguments)`, explaining a `reset` of the kind that came before Gymnasium."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        if any(f"reset() got an unexpected keyword argument '{name}'" in str(error) for name in ("seed", "options")):
            raise TypeError(
                f"{env_name(env, index)} has an old-style reset ({error}). "
                "Gymnasium expects `def reset(self, *, seed=None, options=None)`."
            ) from error
        raise
    # Unpacking alone would take an observation of length two for (observation, info).
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError(
            f"reset() of {env_name(env, index)} returned {_summary(result)}. "
            "Gymnasium expects (observation, info), where info is a dict."
        )
    return result[0], result[1]

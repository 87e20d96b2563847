"""Environments written for the `gym` package, converted by Shimmy."""

import inspect
from typing import Any

import gym
import gymnasium

from canter.log.optional import how_to_install

try:
    import shimmy
except ImportError as error:
    raise ImportError(f"An environment of the old `gym` package needs Shimmy; {how_to_install('gym')}") from error


class _FourValueSteps(shimmy.GymV21CompatibilityV0):
    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        # Up to gym 0.25 every environment inherited a `seed` method, which had no effect on most.
        return super().reset(seed=seed if hasattr(self.gym_env, "seed") else None, options=options)


def from_old_gym(env: Any) -> gymnasium.Env:
    """A Gymnasium environment that steps `env`, which has the API of gym 0.21 or of 0.26."""
    takes_seed = "seed" in inspect.signature(env.unwrapped.reset).parameters
    # From 0.22 to 0.25, `reset` took a seed and everything else was as before.
    is_new = takes_seed and tuple(map(int, gym.__version__.split(".")[:2])) >= (0, 26)
    return (shimmy.GymV26CompatibilityV0 if is_new else _FourValueSteps)(env=env)

"""Wrappers that give one environment action masks, or a clock."""

import inspect
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

TimeFeatureObs = np.ndarray | dict[str, np.ndarray]
_GOAL_KEY = "observation"


class ActionMasker(gym.Wrapper):
    """Gives an environment the `action_masks()` method that masking asks for.

    :param action_mask_fn: a function of the wrapped environment, or the name of a method that it has.
    """

    def __init__(self, env: gym.Env, action_mask_fn: str | Callable[[gym.Env], np.ndarray]) -> None:
        super().__init__(env)
        found = env.get_wrapper_attr(action_mask_fn) if isinstance(action_mask_fn, str) else action_mask_fn
        if not callable(found):
            raise ValueError(
                f"action_mask_fn must be a function or a method's name, and {action_mask_fn!r} is neither."
            )
        self._action_mask_fn: Callable[..., np.ndarray] = found
        # sb3-contrib calls a named method with the environment too, so some are written to take it.
        self._passes_env = not isinstance(action_mask_fn, str) or _takes_argument(found)

    def action_masks(self) -> np.ndarray:
        return self._action_mask_fn(self.env) if self._passes_env else self._action_mask_fn()


def _takes_argument(method: Callable[..., Any]) -> bool:
    try:
        inspect.signature(method).bind(None)
    except TypeError:
        return False
    return True


class TimeFeatureWrapper(gym.Wrapper):
    """Appends the share of the episode that is left, from 1 down to 0 (Pardo et al. 2018, "Time Limits in RL").

    The observation is a vector, or a Dict with one under "observation".

    :param max_steps: the length of an episode, where the environment's spec does not give one.
    :param test_mode: always append 1, which shows whether an agent has only learnt a timetable.
    """

    def __init__(self, env: gym.Env, max_steps: int = 1000, test_mode: bool = False) -> None:
        super().__init__(env)
        whole = env.observation_space
        vector = whole.spaces.get(_GOAL_KEY) if isinstance(whole, spaces.Dict) else whole
        if not isinstance(vector, spaces.Box) or len(vector.shape) != 1:
            raise AssertionError(f'TimeFeatureWrapper needs a 1D Box, alone or under "{_GOAL_KEY}", not {whole}.')
        if vector.dtype is None or vector.dtype.kind != "f":
            raise AssertionError(f"The time left is a fraction, which observations of {vector.dtype} cannot hold.")
        self.dtype = vector.dtype
        longer = spaces.Box(self._append(vector.low, 0), self._append(vector.high, 1), dtype=self.dtype.type)
        if isinstance(whole, spaces.Dict):
            self.observation_space = spaces.Dict(list((whole.spaces | {_GOAL_KEY: longer}).items()))
        else:
            self.observation_space = longer
        self._max_steps = getattr(env.spec, "max_episode_steps", None) or max_steps
        self._test_mode = test_mode
        self._current_step = 0

    def reset(self, **kwargs: Any) -> tuple[TimeFeatureObs, dict[str, Any]]:
        first, info = self.env.reset(**kwargs)
        self._current_step = 0
        return self._get_obs(first), info

    def step(self, action: Any) -> tuple[TimeFeatureObs, SupportsFloat, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        self._current_step += 1
        return self._get_obs(seen), reward, terminated, truncated, info

    def _get_obs(self, obs: TimeFeatureObs) -> TimeFeatureObs:
        left = 1.0 if self._test_mode else 1 - self._current_step / self._max_steps
        if isinstance(obs, dict):
            return obs | {_GOAL_KEY: self._append(obs[_GOAL_KEY], left)}
        return self._append(obs, left)

    def _append(self, vector: np.ndarray, last: float) -> np.ndarray:
        return np.concatenate([vector, [last]], dtype=self.dtype)

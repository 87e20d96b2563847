"""The wrappers that the RL Zoo's config files name, and its environments with hidden velocities."""

from collections.abc import Sequence
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import ResizeObservation

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]
Reset = tuple[Any, dict[str, Any]]

_VELOCITIES = {
    "CartPole-v1": [1, 3],
    "LunarLander-v3": [2, 3, 5],
    "LunarLanderContinuous-v3": [2, 3, 5],
    "MountainCar-v0": [1],
    "MountainCarContinuous-v0": [1],
    "Pendulum-v1": [2],
}
_GOAL_KEY = "observation"


def _at_least_one(name: str, count: int) -> int:
    if count < 1:
        raise ValueError(f"{name} must be at least 1, not {count}.")
    return count


def _vector(space: Any, what: str) -> spaces.Box:
    if not isinstance(space, spaces.Box) or len(space.shape) != 1:
        raise ValueError(f"The {what} must be vectors, and their space is {space}.")
    return space


class FrameSkip(gym.Wrapper):
    """Holds each action for `skip` steps, and returns the last observation with the sum of the rewards."""

    def __init__(self, env: gym.Env, skip: int = 4) -> None:
        super().__init__(env)
        self._skip = _at_least_one("skip", skip)

    def step(self, action: Any) -> Step:
        gathered, left, is_over = 0.0, self._skip, False
        while left and not is_over:
            seen, reward, terminated, truncated, info = self.env.step(action)
            gathered, left, is_over = gathered + float(reward), left - 1, terminated or truncated
        return seen, gathered, terminated, truncated, info


class HistoryWrapper(gym.Wrapper):
    """Shows the last `horizon` observations and then the last `horizon` actions, oldest first, as one vector.

    What lies before the start of the episode is zero.
    """

    def __init__(self, env: gym.Env, horizon: int = 2) -> None:
        super().__init__(env)
        self.horizon = _at_least_one("horizon", horizon)
        parts = _vector(self._part(env.observation_space), "observations"), _vector(env.action_space, "actions")
        self._seen, self._done = (np.zeros((horizon, *part.shape), part.dtype) for part in parts)
        low = np.concatenate([part.low for part in parts for _ in range(horizon)])
        high = np.concatenate([part.high for part in parts for _ in range(horizon)])
        self.observation_space = self._whole_space(spaces.Box(low, high, dtype=self._seen.dtype.type))

    def reset(self, **kwargs: Any) -> Reset:
        first, info = self.env.reset(**kwargs)
        self._seen.fill(0)
        return self._after(first, 0, np.zeros_like(self._done)), info

    def step(self, action: Any) -> Step:
        seen, reward, terminated, truncated, info = self.env.step(action)
        return self._after(seen, action, self._done), reward, terminated, truncated, info

    def _after(self, observation: Any, action: Any, earlier_actions: np.ndarray) -> Any:
        self._seen[:-1], self._done[:-1] = self._seen[1:], earlier_actions[1:]
        self._seen[-1], self._done[-1] = self._part(observation), action
        return self._whole(observation, np.concatenate([self._seen.ravel(), self._done.ravel()]))

    def _part(self, whole: Any) -> Any:
        return whole

    def _whole(self, observation: Any, history: np.ndarray) -> Any:
        return history

    def _whole_space(self, history: spaces.Box) -> spaces.Space:
        return history


class HistoryWrapperObsDict(HistoryWrapper):
    """`HistoryWrapper` for the "observation" of a goal environment. The goals are left as they are."""

    def __init__(self, env: gym.Env, horizon: int = 2) -> None:
        if not isinstance(whole := env.observation_space, spaces.Dict) or _GOAL_KEY not in whole.spaces:
            raise ValueError(f'The observations must be a Dict with the key "{_GOAL_KEY}", and are {whole}.')
        super().__init__(env, horizon)

    def _part(self, whole: Any) -> Any:
        return whole[_GOAL_KEY]

    def _whole(self, observation: Any, history: np.ndarray) -> Any:
        return {**observation, _GOAL_KEY: history}

    def _whole_space(self, history: spaces.Box) -> spaces.Space:
        whole: Any = self.env.observation_space
        return spaces.Dict(list((whole.spaces | {_GOAL_KEY: history}).items()))


class YAMLCompatResizeObservation(ResizeObservation):
    """Gymnasium's `ResizeObservation`, whose `shape` may here be a list."""

    def __init__(self, env: gym.Env, shape: Sequence[int]) -> None:
        height, width = shape[:2]
        super().__init__(env, (height, width))


class TruncatedOnSuccessWrapper(gym.Wrapper):
    """Cuts an episode short once `info["is_success"]` has held for `n_successes` steps running.

    :param reward_offset: added to every reward, those of `compute_reward` too.
    """

    def __init__(self, env: gym.Env, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self.reward_offset, self.n_successes, self._streak = reward_offset, n_successes, 0

    def reset(self, **kwargs: Any) -> Reset:
        self._streak = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        seen, reward, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if info.get("is_success") else 0
        is_solved = self._streak >= self.n_successes
        return seen, float(reward) + self.reward_offset, terminated, truncated or is_solved, info

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.env.get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info) + self.reward_offset


class ActionNoiseWrapper(gym.ActionWrapper):
    """Disturbs each action with Gaussian noise from NumPy's global generator, within the bounds of the space."""

    def __init__(self, env: gym.Env, noise_std: float = 0.1) -> None:
        super().__init__(env)
        if not isinstance(env.action_space, spaces.Box):
            raise ValueError(f"Only the actions of a Box can have noise, and not those of {env.action_space}.")
        self.noise_std = noise_std

    def action(self, action: Any) -> np.ndarray:
        space: Any = self.action_space
        return (action + self.noise_std * np.random.standard_normal(np.shape(action))).clip(space.low, space.high)


class ActionSmoothingWrapper(gym.Wrapper):
    """Acts with a running mean of the actions, which starts at zero and keeps `smoothing_coef` of itself each step."""

    def __init__(self, env: gym.Env, smoothing_coef: float = 0.0) -> None:
        super().__init__(env)
        self.smoothing_coef = smoothing_coef
        self._mean: Any = 0.0

    def reset(self, **kwargs: Any) -> Reset:
        self._mean = 0.0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        kept = self.smoothing_coef
        self._mean = kept * self._mean + (1 - kept) * action
        return self.env.step(self._mean)


class DelayedRewardWrapper(gym.Wrapper):
    """Holds rewards back, and pays their sum every `delay` steps and at the end of the episode."""

    def __init__(self, env: gym.Env, delay: int = 10) -> None:
        super().__init__(env)
        self.delay, self._owed, self._waited = _at_least_one("delay", delay), 0.0, 0

    def reset(self, **kwargs: Any) -> Reset:
        self._owed, self._waited = 0.0, 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        seen, reward, terminated, truncated, info = self.env.step(action)
        paid, self._owed, self._waited = 0.0, self._owed + float(reward), self._waited + 1
        if terminated or truncated or self._waited == self.delay:
            paid, self._owed, self._waited = self._owed, 0.0, 0
        return seen, paid, terminated, truncated, info


class MaskVelocityWrapper(gym.ObservationWrapper):
    """Shows the velocities of a classic task as zero, so that only a policy with memory can know them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        name = getattr(env.unwrapped.spec, "id", None)
        if name not in _VELOCITIES:
            raise NotImplementedError(f"Velocities are known for {', '.join(_VELOCITIES)}, and not for {name}.")
        self.mask = np.ones(env.observation_space.shape or (), env.observation_space.dtype)
        self.mask[_VELOCITIES[name]] = 0

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return self.mask * observation


def _without_velocities(env_id: str, **kwargs: Any) -> gym.Env:
    return MaskVelocityWrapper(gym.make(env_id, max_episode_steps=-1, disable_env_checker=True, **kwargs))


def register_without_velocities() -> None:
    """Registers `CartPoleNoVel-v1` and its like."""
    for env_id in _VELOCITIES:
        if env_id in gym.registry and (masked := env_id.replace("-v", "NoVel-v")) not in gym.registry:
            limit = gym.spec(env_id).max_episode_steps
            gym.register(masked, partial(_without_velocities, env_id), max_episode_steps=limit)


WRAPPERS = (
    ActionNoiseWrapper,
    ActionSmoothingWrapper,
    DelayedRewardWrapper,
    FrameSkip,
    HistoryWrapper,
    HistoryWrapperObsDict,
    MaskVelocityWrapper,
    TruncatedOnSuccessWrapper,
    YAMLCompatResizeObservation,
)

"""Environments that pay for repeating the observation, and one that only shows random pictures."""

from typing import Any, Generic, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

State = TypeVar("State")
Step = tuple[Any, float, bool, bool, dict[str, Any]]


class IdentityEnv(gym.Env, Generic[State]):
    """Shows a random element of a space, and pays 1 for an action equal to it.

    :param dim: short for `space=Discrete(dim)`; the default is 1.
    :param space: the space of both observations and actions.
    :param ep_length: the steps after which an episode is truncated.
    """

    def __init__(self, dim: int | None = None, space: spaces.Space | None = None, ep_length: int = 100) -> None:
        if dim is not None and space is not None:
            raise AssertionError("Pass `dim` or `space`, not both.")
        if space is None:
            space = spaces.Discrete(1 if dim is None else dim)
        self.observation_space = self.action_space = space
        self.ep_length = ep_length
        self.current_step = self.num_resets = 0
        self._choose_next_state()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[State, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.num_resets += 1
        self.current_step = 0
        self._choose_next_state()
        return self.state, {}

    def step(self, action: State) -> Step:
        self.current_step += 1
        earned = self._get_reward(action)
        self._choose_next_state()
        return self.state, earned, False, self.current_step >= self.ep_length, {}

    def render(self, mode: str = "human") -> None:
        """There is nothing to see."""

    def _choose_next_state(self) -> None:
        self.state = self.action_space.sample()

    def _get_reward(self, action: State) -> float:
        return float(np.all(action == self.state))


class IdentityEnvBox(IdentityEnv[np.ndarray]):
    """The observation is one number from `low` to `high`, and an action within `eps` of it counts."""

    def __init__(self, low: float = -1.0, high: float = 1.0, eps: float = 0.05, ep_length: int = 100) -> None:
        self.eps = eps
        super().__init__(space=spaces.Box(low, high, (1,)), ep_length=ep_length)

    def _get_reward(self, action: np.ndarray) -> float:
        return float(np.all(np.abs(action - self.state) <= self.eps))


class IdentityEnvMultiDiscrete(IdentityEnv[np.ndarray]):
    """The observation is two choices, each from `dim`."""

    def __init__(self, dim: int = 1, ep_length: int = 100) -> None:
        super().__init__(space=spaces.MultiDiscrete([dim] * 2), ep_length=ep_length)


class IdentityEnvMultiBinary(IdentityEnv[np.ndarray]):
    """The observation is `dim` bits."""

    def __init__(self, dim: int = 1, ep_length: int = 100) -> None:
        super().__init__(space=spaces.MultiBinary(dim), ep_length=ep_length)


class FakeImageEnv(gym.Env):
    """Shows ten random pictures an episode and pays nothing: for checking that images get through.

    :param action_dim: the number of discrete actions. With `discrete=False` an action is five numbers.
    :param channel_first: give [channel, height, width] pictures, not [height, width, channel].
    """

    def __init__(
        self,
        action_dim: int = 6,
        screen_height: int = 84,
        screen_width: int = 84,
        n_channels: int = 1,
        discrete: bool = True,
        channel_first: bool = False,
    ) -> None:
        size = (screen_height, screen_width)
        self.observation_shape = (n_channels, *size) if channel_first else (*size, n_channels)
        self.observation_space = spaces.Box(0, 255, self.observation_shape, np.uint8)
        self.action_space = spaces.Discrete(action_dim) if discrete else spaces.Box(-1, 1, (5,))
        self.ep_length = 10
        self.current_step = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.current_step = 0
        return self._picture(), {}

    def step(self, action: Any) -> Step:
        self.current_step += 1
        return self._picture(), 0.0, False, self.current_step >= self.ep_length, {}

    def render(self, mode: str = "human") -> None:
        """There is nothing to see."""

    def _picture(self) -> np.ndarray:
        return self.np_random.integers(256, size=self.observation_shape, dtype=np.uint8)

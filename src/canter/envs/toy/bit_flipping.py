"""The bit-flipping task of Hindsight Experience Replay (Andrychowicz et al. 2017)."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

_KEYS = ("observation", "achieved_goal", "desired_goal")


class BitFlippingEnv(gym.Env):
    """Flip random bits until all are ones. The reward is -1 on every step that does not get there.

    :param continuous: an action is a number for each bit, and flips those that are positive; otherwise it names one.
    :param max_steps: the steps after which an episode is truncated; by default `n_bits`.
    :param discrete_obs_space: show the bits as one integer, the first bit being the lowest.
    :param image_obs_space: show the bits as the first pixels of a 36x36 image.
    :param channel_first: where that image has its channel.
    :param render_mode: "human" prints the bits, and "rgb_array" returns them.
    """

    spec = EnvSpec("BitFlippingEnv-v0", "no-entry-point")
    state: np.ndarray

    def __init__(
        self,
        n_bits: int = 10,
        continuous: bool = False,
        max_steps: int | None = None,
        discrete_obs_space: bool = False,
        image_obs_space: bool = False,
        channel_first: bool = True,
        render_mode: str = "human",
    ) -> None:
        if discrete_obs_space and image_obs_space:
            raise ValueError("Choose discrete_obs_space or image_obs_space, not both.")
        self.n_bits = n_bits
        self.continuous = continuous
        self.discrete_obs_space = discrete_obs_space
        self.image_obs_space = image_obs_space
        self.render_mode = render_mode
        self.max_steps = n_bits if max_steps is None else max_steps
        self.image_shape = (1, 36, 36) if channel_first else (36, 36, 1)
        self.observation_space = spaces.Dict({key: self._space_of_bits() for key in _KEYS})
        self.action_space = spaces.Box(-1, 1, (n_bits,)) if continuous else spaces.Discrete(n_bits)
        self.desired_goal = np.ones(n_bits, np.int8)
        self.current_step = 0

    def _space_of_bits(self) -> spaces.Space:
        if self.image_obs_space:
            return spaces.Box(0, 255, self.image_shape, np.uint8)
        return spaces.Discrete(2**self.n_bits) if self.discrete_obs_space else spaces.MultiBinary(self.n_bits)

    def seed(self, seed: int) -> None:
        """Seed the starting states."""
        self.np_random = np.random.default_rng(seed)

    def convert_if_needed(self, state: np.ndarray) -> Any:
        """Some bits in the form in which they are observed."""
        if self.discrete_obs_space:
            return sum(int(bit) << place for place, bit in enumerate(state))
        if not self.image_obs_space:
            return state.copy()
        pixels = np.zeros(math.prod(self.image_shape), np.uint8)
        pixels[: self.n_bits][state > 0] = 255
        return pixels.reshape(self.image_shape)

    def convert_to_bit_vector(self, state: Any, batch_size: int) -> np.ndarray:
        """The bits, [batch, bit], of a batch of observed goals."""
        rows = np.reshape(state, (batch_size, -1))
        if self.discrete_obs_space:
            return rows.astype(np.int64) >> np.arange(self.n_bits) & 1
        return rows[:, : self.n_bits] / 255 if self.image_obs_space else rows

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, _info: Any) -> np.ndarray:
        """0 where the goals agree and -1 elsewhere, [batch]. A single pair counts as a batch of one."""
        size_of_one = math.prod(self.image_shape) if self.image_obs_space else self.n_bits
        batch = np.size(achieved_goal) // (1 if self.discrete_obs_space else size_of_one)
        differ = self.convert_to_bit_vector(achieved_goal, batch) != self.convert_to_bit_vector(desired_goal, batch)
        return np.where(differ.any(axis=1), np.float32(-1), np.float32(0))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.np_random.integers(2, size=self.n_bits, dtype=np.int8)
        self.current_step = 0
        return self._get_obs(), {}

    def step(self, action: Any) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        self.state[np.asarray(action) > 0 if self.continuous else action] ^= 1
        self.current_step += 1
        shown = self._get_obs()
        reward = self.compute_reward(shown["achieved_goal"], shown["desired_goal"], None).item()
        solved = reward == 0
        return shown, reward, solved, self.current_step >= self.max_steps, {"is_success": solved}

    def render(self) -> Any:
        if self.render_mode != "rgb_array":
            print(self.state)
            return None
        return self.state.copy()

    def _get_obs(self) -> dict[str, Any]:
        return dict(zip(_KEYS, map(self.convert_if_needed, (self.state, self.state, self.desired_goal))))

"""Small tensor environments whose steps can be worked out by hand."""

from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from canter.envs import TensorEnv


class Walk(TensorEnv):
    """Env i starts at i, moves by `stride` on action 1, earns its position, and terminates from `goal` on."""

    stride, goal = 1.0, 4.0

    def __init__(self, num_envs=2, max_episode_steps=3, **options):
        seen = spaces.Box(-np.inf, np.inf, (1,))
        super().__init__(num_envs, seen, spaces.Discrete(2), max_episode_steps=max_episode_steps, **options)

    def reset_state(self):
        return torch.arange(self.num_envs, device=self.device).float().unsqueeze(1)

    def step_state(self, state, action):
        state += self.stride * action.unsqueeze(1)  # in place, which must not reach what has been handed out
        return state, state[:, 0], state[:, 0] >= self.goal


class Place(NamedTuple):
    position: torch.Tensor
    extras: dict


class Mixed(TensorEnv):
    """Nested state, observations and actions, every kind of noise, and a truncation of its own."""

    def __init__(self, num_envs=3, **options):
        seen = spaces.Dict(position=spaces.Box(-9, 9, (2,)), colour=spaces.Discrete(3))
        done = spaces.Dict(push=spaces.Box(-0.5, 0.25, (2,)), choice=spaces.MultiDiscrete([2, 3], start=[1, -1]))
        super().__init__(num_envs, seen, done, max_episode_steps=5, **options)

    def reset_state(self):
        return Place(self.uniform(-1, 1, 2), {"colour": self.integers(0, 3)})

    def step_state(self, state, action):
        position = state.position + action["push"] + self.normal(0, 0.1, 2)
        reward = action["choice"].sum(1) + action["push"].sum(1)
        return Place(position, state.extras), reward, position[:, 0] < -1, position[:, 1] < -1

    def observe(self, state):
        return {"position": state.position, "colour": state.extras["colour"]}

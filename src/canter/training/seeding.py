"""Seeding a model: its own noise, its environment, and the global generators."""

import warnings
from typing import Any

import torch
from gymnasium import spaces

from canter.envs.base import VecEnv
from canter.training.engine import Engine, set_random_seed


def _seed_env(env: VecEnv, seed: int) -> None:
    try:
        env.seed(seed)
    except AttributeError as error:  # SuperSuit's wrapper for Stable-Baselines3 hands the call to what has no `seed`
        if error.name != "seed":
            raise
        warnings.warn(f"The environment cannot be seeded, so runs may differ: {error}.", stacklevel=2)


class Seeded:
    """A part of `BaseAlgorithm`."""

    seed: int | None
    num_timesteps: int
    device: torch.device
    action_space: spaces.Space
    env: Any
    _runtime: Engine

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seeds the global generators, the environment, the action space and the model's own noise."""
        if seed is not None:
            set_random_seed(seed, using_cuda=self.device.type == "cuda")
            self._seed_own_generators(seed, 0)

    def _seed_own_generators(self, seed: int | None, steps: int | None = None) -> None:
        """A loaded model mixes in its step count, so that it does not meet the same episodes and noise again."""
        if seed is not None:
            seed = int(seed) + (self.num_timesteps if steps is None else steps)
            self._runtime.noise.seed([seed, 1])  # not the stream that the same seed gives an environment
            self.action_space.seed(seed)
            if self.env is not None:
                _seed_env(self.env, seed)

    def _seed_learning(self) -> None:
        if self.seed is None:  # so that seeding the process makes a run repeatable, as with PyTorch's own noise
            self._runtime.noise.seed(torch.randint(1 << 62, (2,), device="cpu").tolist())
        if self._runtime.team is not None:
            self._runtime.team.draw_apart()

    def _seed_episodes(self) -> None:
        """Under one seed, every rank would meet the same ones."""
        if (team := self._runtime.team) is not None and (seed := team.before_reset()) is not None:
            _seed_env(self.env, seed)

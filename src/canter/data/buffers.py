"""What all buffers share."""

from abc import ABC, abstractmethod
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.envs.spaces import get_action_dim, get_obs_shape
from canter.nets.device import get_device

Class = TypeVar("Class", bound=type)


def built_in(cls: Class) -> Class:
    """Notes a buffer class's methods as canter wrote them, for `overridden`."""
    cls._built_in = {name: getattr(cls, name) for name in dir(cls) if callable(getattr(cls, name))}  # type: ignore[attr-defined]
    return cls


def overridden(buffer: Any, *methods: str) -> str | None:
    """The first of these methods that is not canter's own on this buffer, be it a subclass's or patched in."""
    cls, own = type(buffer), vars(buffer)
    stock = getattr(cls, "_built_in", {})
    for name in methods:
        if name in own or name not in stock or getattr(cls, name, None) is not stock[name]:
            return name
    return None


class BaseBuffer(ABC):
    """Holds `buffer_size` steps of each of `n_envs` environments in NumPy arrays, and hands out tensors on `device`."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
    ) -> None:
        super().__init__()
        self.buffer_size = buffer_size
        self.observation_space = observation_space
        self.action_space = action_space
        self.n_envs = n_envs
        self.device = get_device(device)
        self.obs_shape = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.pos, self.full = 0, False
        self._runtime = replay.Runtime()
        self._noise: replay.Noise | None = None

    def attach(self, runtime: replay.Runtime, noise: replay.Noise) -> None:
        """Makes the buffer use a model's back end, and its generator in place of NumPy's global one."""
        self._runtime, self._noise = runtime, noise

    @property
    def _generator(self) -> Any:
        return np.random if self._noise is None else self._noise.generator

    @staticmethod
    def swap_and_flatten(arr: np.ndarray) -> np.ndarray:
        """[time, env, ...] as [env * time, ...], each environment's steps together. [time, env] becomes a column."""
        shape = arr.shape
        if shape[1] == 1:
            return arr[:, 0] if len(shape) > 2 else arr
        return arr.swapaxes(0, 1).reshape((shape[0] * shape[1],) + (shape[2:] or (1,)))

    def size(self) -> int:
        """How many steps of each environment are stored."""
        return self.buffer_size if self.full else self.pos

    def add(self, *args: Any, **kwargs: Any) -> None:
        """Stores one step of every environment."""
        raise NotImplementedError

    def extend(self, *args: Any, **kwargs: Any) -> None:
        """`add` for each step, from arguments with one more leading axis."""
        for step in zip(*args):
            self.add(*step)

    def reset(self) -> None:
        self.pos, self.full = 0, False

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Steps drawn uniformly, with replacement. `env` is a `VecNormalize` whose statistics to apply."""
        return self._get_samples(self._generator.choice(self.size(), batch_size), env=env)

    @abstractmethod
    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        """The record of tensors for these positions."""

    def to_torch(self, array: np.ndarray, copy: bool = True) -> Tensor:
        return (torch.tensor if copy else torch.as_tensor)(array, device=self.device)

    @staticmethod
    def _normalize_obs(obs: Any, env: Any = None) -> Any:
        return obs if env is None else env.normalize_obs(obs)

    @staticmethod
    def _normalize_reward(reward: np.ndarray, env: Any = None) -> np.ndarray:
        return reward if env is None else env.normalize_reward(reward).astype(np.float32)

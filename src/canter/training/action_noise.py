"""Noise that is added to continuous actions while collecting. It acts on actions scaled to [-1, 1]."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class ActionNoise(ABC):
    """A source of noise for one environment. The built-in ones draw from NumPy's global generator."""

    def __init__(self) -> None:
        super().__init__()

    def reset(self) -> None:  # noqa: B027
        """Runs when an episode ends."""

    @abstractmethod
    def __call__(self) -> np.ndarray:
        """The noise for one step, shaped like an action."""


class NormalActionNoise(ActionNoise):
    """Independent Gaussian draws."""

    def __init__(self, mean: ArrayLike, sigma: ArrayLike, dtype: DTypeLike = np.float32) -> None:
        super().__init__()
        self._mu: Any = mean
        self._sigma: Any = sigma
        self._dtype = dtype

    def __call__(self) -> np.ndarray:
        normal = np.random.standard_normal(np.broadcast(self._mu, self._sigma).shape)
        return np.asarray(self._mu + self._sigma * normal, self._dtype)

    def __repr__(self) -> str:
        return f"NormalActionNoise(mu={self._mu}, sigma={self._sigma})"


class OrnsteinUhlenbeckActionNoise(ActionNoise):
    """A random walk that is pulled back to `mean`, so that successive steps push the same way.

    :param theta: the strength of the pull.
    :param dt: the length of a step.
    :param initial_noise: where each episode's walk starts; by default at zero.
    """

    def __init__(
        self,
        mean: ArrayLike,
        sigma: ArrayLike,
        theta: float = 0.15,
        dt: float = 1e-2,
        initial_noise: np.ndarray | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__()
        self._mu: Any = mean
        self._sigma: Any = sigma
        self._theta, self._dt, self.initial_noise, self._dtype = theta, dt, initial_noise, dtype
        self.reset()

    def reset(self) -> None:
        self.noise_prev = np.zeros(np.shape(self._mu)) if self.initial_noise is None else self.initial_noise

    def __call__(self) -> np.ndarray:
        kick = np.random.standard_normal(np.broadcast(self._mu, self._sigma).shape) * self._dt**0.5
        pull = self._theta * self._dt * (self._mu - self.noise_prev)
        self.noise_prev = self.noise_prev + pull + self._sigma * kick
        return np.array(self.noise_prev, self._dtype)

    def __repr__(self) -> str:
        return f"OrnsteinUhlenbeckActionNoise(mu={self._mu}, sigma={self._sigma})"


class VectorizedActionNoise(ActionNoise):
    """A copy of `base_noise` for each environment, each reset when its own episode ends."""

    def __init__(self, base_noise: ActionNoise, n_envs: int) -> None:
        super().__init__()
        if not isinstance(n_envs, int | np.integer) or n_envs < 1:
            raise ValueError(f"n_envs must be a whole number of at least 1, not {n_envs!r}.")
        self.n_envs, self.base_noise = int(n_envs), base_noise
        self.noises = [copy.deepcopy(base_noise) for _ in range(n_envs)]

    @property
    def base_noise(self) -> ActionNoise:
        return self._base_noise

    @base_noise.setter
    def base_noise(self, noise: ActionNoise) -> None:
        if not (callable(noise) and hasattr(noise, "reset")):
            raise (ValueError if noise is None else TypeError)(f"base_noise must be an ActionNoise, not {noise!r}.")
        self._base_noise = noise

    @property
    def noises(self) -> list[ActionNoise]:
        return self._noises

    @noises.setter
    def noises(self, noises: Iterable[ActionNoise]) -> None:
        members, kind = list(noises), type(self.base_noise)
        if len(members) != self.n_envs:
            raise AssertionError(f"There must be a noise for each of {self.n_envs} environments, not {len(members)}.")
        if strangers := [index for index, noise in enumerate(members) if not isinstance(noise, kind)]:
            raise ValueError(f"Every noise must be a {kind.__name__}, like base_noise, and {strangers} are not.")
        self._noises = members
        self.reset()

    def reset(self, indices: Iterable[int] | None = None) -> None:
        """Resets the noise of these environments; by default, of all."""
        for index in range(self.n_envs) if indices is None else indices:
            self.noises[index].reset()

    def __call__(self) -> np.ndarray:
        return np.array([np.atleast_1d(noise()) for noise in self.noises])  # a scalar needs a row of its own

    def __repr__(self) -> str:
        return f"VectorizedActionNoise({self.base_noise!r}, n_envs={self.n_envs})"


def for_environments(noise: Any, n_envs: int) -> Any:
    """`noise` in the form that serves this many environments."""
    if noise is None or getattr(noise, "n_envs", 1) == n_envs:
        return noise
    return VectorizedActionNoise(getattr(noise, "base_noise", noise), n_envs)


def noise_as_data(noise: Any) -> Any:
    """A class and its attributes, which a file can hold without a pickle. Anything else is returned as it is."""
    if type(noise) is list:
        return [noise_as_data(item) for item in noise]
    if not isinstance(noise, ActionNoise):
        return noise
    return {"noise_class": type(noise), "state": {name: noise_as_data(value) for name, value in vars(noise).items()}}


def noise_from_data(data: Any) -> Any:
    if type(data) is list:
        return [noise_from_data(item) for item in data]
    if not (type(data) is dict and data.keys() == {"noise_class", "state"}):
        return data
    noise = object.__new__(data["noise_class"])
    vars(noise).update({name: noise_from_data(value) for name, value in data["state"].items()})
    return noise

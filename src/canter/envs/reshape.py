"""Wrappers that rearrange each observation and keep no state."""

from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.envs.base import (
    VecEnv,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
    convert_terminal_observations,
    finished,
)
from canter.envs.keyed import flat_key
from canter.envs.spaces import channels_to_front, is_image_space, is_image_space_channels_first
from canter.envs.structure import Path, children, is_nested, leaf_at, leaves, with_leaf, with_leaves


class _Rearranging(VecEnvWrapper):
    @abstractmethod
    def _rearrange(self, observation: Any) -> Any:
        """Convert one observation, or a batch."""

    def reset(self) -> VecEnvObs:
        return self._rearrange(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        convert_terminal_observations(infos, finished(dones), self._rearrange)
        return self._rearrange(observations), rewards, dones, infos


def channel_last_images(space: spaces.Space) -> dict[Path, spaces.Box]:
    """The leaves of a space that are [height, width, channel] images."""
    boxes = {path: leaf for path, leaf in leaves(space) if isinstance(leaf, spaces.Box) and is_image_space(leaf)}
    return {path: box for path, box in boxes.items() if not is_image_space_channels_first(box)}


class VecTransposeImage(_Rearranging):
    """Turns [height, width, channel] images, wherever they are nested, into PyTorch's [channel, height, width].

    :param skip: change nothing. A model adds this wrapper only where there is none, so this overrules its guess.
    """

    def __init__(self, venv: VecEnv | VectorEnv, skip: bool = False) -> None:
        super().__init__(venv)
        space: Any = self.observation_space
        self.skip = skip
        images = {} if skip else channel_last_images(space) if is_nested(space) else {(): space}
        self._images = list(images)
        self.image_space_keys = [flat_key(path) for path in images if path]
        self.observation_space = with_leaves(space, {path: self.transpose_space(box) for path, box in images.items()})

    @staticmethod
    def transpose_space(observation_space: spaces.Box, key: str = "") -> spaces.Box:
        """The channel-first form of a channel-last image space; `key` names it in errors."""
        name = f"The observation space {key}".rstrip()
        if not is_image_space(observation_space):
            raise AssertionError(f"{name} must be an image (uint8, 0 to 255, three axes), not {observation_space}.")
        if is_image_space_channels_first(observation_space):
            raise AssertionError(f"{name} must follow the channel last convention, unlike {observation_space}.")
        *size, channels = observation_space.shape
        return spaces.Box(0, 255, (channels, *size), np.uint8)

    @staticmethod
    def transpose_image(image: np.ndarray) -> np.ndarray:
        """A channel-first view of one image or a batch."""
        return channels_to_front(image)

    def transpose_observations(self, observations: VecEnvObs) -> VecEnvObs:
        """One observation, or a batch, with each of its images transposed."""
        for path in self._images:
            # Copied into that order once here, since the policy and the buffer would otherwise each do so.
            image = np.ascontiguousarray(self.transpose_image(leaf_at(observations, path)))
            observations = with_leaf(observations, path, image)
        return observations

    def _rearrange(self, observation: Any) -> Any:
        return self.transpose_observations(observation)


class VecExtractDictObs(_Rearranging):
    """Keeps only the entry `key` of each Dict observation (or that position of a Tuple)."""

    def __init__(self, venv: VecEnv | VectorEnv, key: Any) -> None:
        super().__init__(venv)
        if not is_nested(self.observation_space):
            raise AssertionError(f"VecExtractDictObs needs a Dict or Tuple space, not {self.observation_space}.")
        entries = dict(children(self.observation_space))
        if key not in entries:
            raise KeyError(f"The observations have no entry {key!r}, only {list(entries)}.")
        self.key = key
        self.observation_space = entries[key]

    def _rearrange(self, observation: Any) -> Any:
        return observation[self.key]

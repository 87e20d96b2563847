"""Turning a batch of observations into the floats that a features extractor reads.

A space is first reduced to an `Encoding` of plain Python values. A policy does that once, so that its recorded steps
never look at the space's arrays.
"""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.envs.spaces import is_image_space
from canter.envs.structure import Path, children, describe

PIXEL_DIVISOR = 255.0


class Encoding(Protocol):
    """How to preprocess the observations of one space."""

    def apply(self, obs: Any, normalize_images: bool) -> Any: ...


@dataclass(frozen=True)
class _Numbers:
    scalar: bool
    image: bool
    divisor: float = PIXEL_DIVISOR

    def apply(self, obs: Tensor, normalize_images: bool) -> Tensor:
        if self.image and normalize_images:
            return obs.float() / self.divisor
        return obs.float().unsqueeze(1) if self.scalar and obs.dim() == 1 else obs.float()


@dataclass(frozen=True)
class _OneHot:
    """`runs` has (columns, first value, last value + 1) for each stretch of columns with the same range."""

    columns: int
    runs: tuple[tuple[int, int, int], ...]
    complaint: str

    def apply(self, obs: Tensor, normalize_images: bool) -> Tensor:
        values = obs.long().reshape(*obs.shape[:1], self.columns, 1)
        blocks, column = [], 0
        for width, start, stop in self.runs:
            run = values if width == self.columns else values.narrow(-2, column, width)
            replay.require((run >= start) & (run < stop), RuntimeError, self.complaint)
            blocks.append((run == torch.arange(start, stop, device=obs.device)).flatten(-2))
            column += width
        return (blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-1)).float()


@dataclass(frozen=True)
class _Nested:
    parts: tuple[tuple[Any, Encoding], ...]
    keyed: bool

    def apply(self, obs: Any, normalize_images: bool) -> Any:
        if isinstance(obs, Tensor):
            raise AssertionError(f"Expected {'dict' if self.keyed else 'tuple'} observations, got a single tensor.")
        if self.keyed:
            return {key: part.apply(obs[key], normalize_images) for key, part in self.parts}
        return tuple([part.apply(obs[index], normalize_images) for index, part in self.parts])


@dataclass(frozen=True)
class _Unsupported:
    """Fails on use and not before, since a policy that does its own preprocessing may take any space."""

    complaint: str

    def apply(self, obs: Any, normalize_images: bool) -> Any:
        raise NotImplementedError(self.complaint)


def encoding_of(space: spaces.Space, path: Path = (), pixel_divisor: float = PIXEL_DIVISOR) -> Encoding:
    """Work out how to preprocess `space`, which messages call by `path`."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return _Numbers(space.shape == (), is_image_space(space), pixel_divisor)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        ranges = groupby(zip(np.ravel(space.start).tolist(), sizes))
        runs = tuple((len(list(run)), start, start + size) for (start, size), run in ranges)
        return _OneHot(len(sizes), runs, f"{describe(path)} holds a value that is outside its space, {space}.")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = tuple((key, encoding_of(child, (*path, key), pixel_divisor)) for key, child in children(space))
        return _Nested(parts, keyed=isinstance(space, spaces.Dict))
    return _Unsupported(f"Preprocessing not implemented for {space}, the space of {describe(path)}.")


def preprocess_obs(obs: Any, observation_space: spaces.Space, normalize_images: bool = True) -> Any:
    """A batch of observations as float32 tensors, nested like the space.

    Discrete and MultiDiscrete parts become one-hot, `[batch, total choices]`. A Box of shape `()` becomes
    `[batch, 1]`. Every other part keeps its shape.

    :param normalize_images: divide uint8 images by 255.
    """
    return encoding_of(observation_space).apply(obs, normalize_images)

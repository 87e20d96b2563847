"""Random numbers as program inputs, so that every back end sees the same ones."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from canter.replay.current import active_recording, current

Kind = Literal["normal", "uniform", "exponential"]


class Noise:
    """A seeded source for `draw`. Programs keep its generator, so seeding changes that one in place."""

    def __init__(self, seed: int | Sequence[int] | None = None) -> None:
        self.generator, self.coin = np.random.default_rng(), random.Random()
        """`coin` is for single numbers that Python needs, which it gives in a tenth of NumPy's time."""
        self.seed(seed)

    def seed(self, seed: int | Sequence[int] | None) -> None:
        self.generator.bit_generator.state = state = np.random.default_rng(seed).bit_generator.state
        self.coin.seed(state["state"]["state"])

    def filler(self, kind: Kind, array: np.ndarray) -> Callable[[], object]:
        """A function that overwrites `array` with new draws."""
        name = {"normal": "standard_normal", "uniform": "random", "exponential": "standard_exponential"}[kind]
        method = ("zig",) * (kind == "exponential")  # in NumPy's order, since keywords take a third longer
        return partial(getattr(self.generator, name), None, array.dtype, *method, array)


@contextlib.contextmanager
def supplying(noise: Noise | None) -> Iterator[None]:
    """Makes `noise` the source of `draw` for the code inside. None stands for PyTorch's generator."""
    outer, current.noise = current.noise, noise
    try:
        yield
    finally:
        current.noise = outer


def draw(kind: Kind, shape: Sequence[int], *, like: Tensor) -> Tensor:
    """Standard noise with the dtype and device of `like`: from the running step's source, else from PyTorch's."""
    noise = current.noise
    if noise is None:
        empty = like.new_empty(shape)
        return empty.normal_() if kind == "normal" else empty.uniform_() if kind == "uniform" else empty.exponential_()
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    if recording := active_recording():
        return recording.draw(noise, kind, tuple(shape), dtype).to(like.dtype)
    array = np.empty(shape, dtype)
    noise.filler(kind, array)()
    return torch.from_numpy(array).to(like.device, like.dtype)

"""Padding rows by episode, for buffers of a user's own. canter's do not, since the shape would keep changing."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def pad(
    seq_start_indices: np.ndarray,
    seq_end_indices: np.ndarray,
    device: torch.device,
    tensor: np.ndarray,
    padding_value: float = 0.0,
) -> Tensor:
    """The rows from each start to its end, inclusive, as [sequence, longest, ...]. Short ones are filled out."""
    rows, lasts = torch.tensor(tensor, device=device), np.minimum(seq_end_indices, len(tensor) - 1)
    wanted = np.add.outer(seq_start_indices, np.arange((lasts - seq_start_indices).max() + 1))
    padded = rows[torch.from_numpy(wanted.clip(max=len(rows) - 1))]
    padded[torch.from_numpy(wanted > lasts[:, None])] = padding_value
    return padded


def pad_and_flatten(
    seq_start_indices: np.ndarray,
    seq_end_indices: np.ndarray,
    device: torch.device,
    tensor: np.ndarray,
    padding_value: float = 0.0,
) -> Tensor:
    """`pad`, on one axis."""
    bounds = seq_start_indices, seq_end_indices
    return pad(*bounds, device, tensor, padding_value).reshape(-1)


def create_sequencers(
    episode_starts: np.ndarray, env_change: np.ndarray, device: torch.device
) -> tuple[np.ndarray, Callable[..., Tensor], Callable[..., Tensor]]:
    """Where sequences begin in consecutive rows, and `pad` and `pad_and_flatten` for those rows."""
    firsts = np.union1d([0], np.union1d(np.flatnonzero(episode_starts), np.flatnonzero(env_change)))
    known = firsts, np.append(firsts[1:], len(episode_starts)) - 1, device
    return firsts, functools.partial(pad, *known), functools.partial(pad_and_flatten, *known)

"""Choosing a device and putting observations on it."""

from typing import Any

import numpy as np
import torch

from canter.replay.step import CPU


def get_device(device: torch.device | str = "auto") -> torch.device:
    """The device asked for. Both "auto" and "cuda" mean CUDA where there is one, and the CPU otherwise."""
    wanted = torch.device("cuda" if device == "auto" else device)
    return CPU if wanted.type == "cpu" or (wanted.type == "cuda" and not torch.cuda.is_available()) else wanted


def obs_as_tensor(obs: Any, device: torch.device | str) -> Any:
    """An array, or a nesting of dicts and tuples of arrays, as tensors. On the CPU they share the arrays' memory."""
    if isinstance(obs, np.ndarray):
        return torch.as_tensor(obs, device=device)
    if isinstance(obs, dict):
        return {key: obs_as_tensor(part, device) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(obs_as_tensor(part, device) for part in obs)
    if isinstance(obs, torch.Tensor | np.generic):
        return torch.as_tensor(obs, device=device)
    raise TypeError(f"Unrecognized type of observation {type(obs)}: expected an array, or a dict or tuple of arrays.")

"""Observations as one flat dict of arrays, the form in which Stable-Baselines3's custom VecEnvs buffer them."""

from typing import Any

from gymnasium import spaces

from canter.envs.structure import Path, leaves, nest


def flat_key(path: Path) -> Any:
    """How a leaf is named in a flat dict: None for a plain space, its key one level down, and deeper its path."""
    return path[0] if len(path) == 1 else path or None


def obs_space_info(obs_space: spaces.Space) -> tuple[list[Any], dict[Any, Any], dict[Any, Any]]:
    """The keys of a space's leaves, with the shape and the dtype for each key."""
    by_key = {flat_key(path): leaf for path, leaf in leaves(obs_space)}
    return list(by_key), {k: leaf.shape for k, leaf in by_key.items()}, {k: leaf.dtype for k, leaf in by_key.items()}


def dict_to_obs(obs_space: spaces.Space, obs_dict: dict[Any, Any]) -> Any:
    """A flat dict with the keys of `obs_space_info`, nested as the space is."""
    return nest(obs_space, [obs_dict[flat_key(path)] for path, _ in leaves(obs_space)])

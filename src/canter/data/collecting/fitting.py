"""Checking that a policy suits an environment, and adapting the environment where a model would."""

import warnings
from typing import Any

import gymnasium as gym

from canter.envs.adapt import as_vec_env
from canter.envs.base import VecEnv
from canter.envs.lookup import is_wrapped
from canter.envs.monitor import Monitor
from canter.envs.normalize import scaling_layers
from canter.envs.reshape import VecTransposeImage, channel_last_images
from canter.envs.spaces import check_for_correct_spaces, get_obs_shape


def fit_env(model: Any, given: Any) -> VecEnv:
    """`given` as a VecEnv whose images are laid out as the model's are. Raises if the spaces do not match."""
    env, seen = as_vec_env(given), getattr(model, "observation_space", None)
    if env is not given and isinstance(env, VecTransposeImage) and (seen is None or channel_last_images(seen)):
        env = env.venv
    if seen is not None and get_obs_shape(seen) != get_obs_shape(env.observation_space):
        raise ValueError(
            f"The policy is for observations of {seen}, and the environment's are {env.observation_space}."
        )
    check_for_correct_spaces(env, env.observation_space, getattr(model, "action_space", env.action_space))
    if getattr(getattr(model, "normalization", None), "norm_obs", False) and not scaling_layers(env):
        warnings.warn(
            "The model learns from observations that a VecNormalize has scaled, and this environment's are not. "
            "Wrap it in one, and copy the statistics with sync_envs_normalization or VecNormalize.load.",
            stacklevel=4,
        )
    return env


def adds_monitor(given: Any) -> bool:
    """Whether `fit_env` puts a `Monitor` around a single environment."""
    return isinstance(given, str) or (isinstance(given, gym.Env) and not is_wrapped(given, Monitor))


def wants_masks(model: Any) -> bool:
    """A bare policy has no such option, but its class may say so."""
    is_maskable = any(base.__name__ == "MaskableActorCriticPolicy" for base in type(model).__mro__)
    return bool(getattr(model, "use_masking", is_maskable))

"""Building environments from their ids."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym

from canter.envs.atari.games import register_games
from canter.envs.atari.wrappers import AtariWrapper
from canter.envs.base import VecEnv
from canter.envs.contract import require_gymnasium
from canter.envs.dummy import DummyVecEnv
from canter.envs.monitor import Monitor
from canter.legacy import guided


def make_env(env_id: str, **kwargs: Any) -> gym.Env:
    """`gymnasium.make`, with `render_mode="rgb_array"` by default for an environment that has that mode."""
    register_games(env_id)
    if "render_mode" in kwargs or not _may_render_frames(env_id):
        return gym.make(env_id, **kwargs)
    try:
        return gym.make(env_id, render_mode="rgb_array", **kwargs)
    except TypeError as error:
        if "render_mode" not in str(error):
            raise
    return gym.make(env_id, **kwargs)


def _may_render_frames(env_id: str) -> bool:
    """False if the registry shows that there is no use in asking, which would only draw a warning."""
    spec = gym.registry.get(env_id)
    if spec is None:
        return True
    entry = spec.entry_point
    creator = gym.envs.registration.load_env_creator(entry) if isinstance(entry, str) else entry
    metadata = getattr(creator, "metadata", None)
    return not isinstance(metadata, dict) or "rgb_array" in metadata.get("render_modes", ["rgb_array"])


def with_registration(env_id: str, create: Callable[..., gym.Env]) -> Callable[..., gym.Env]:
    """`create`, which takes the id's registration along: a worker that was not forked has not seen the script's."""
    register_games(env_id)
    spec = gym.registry.get(env_id)

    def make(**kwargs: Any) -> gym.Env:
        if spec is not None:
            register_games(spec.id)
            gym.registry.setdefault(spec.id, spec)
        return create(**kwargs)

    return make


@guided
def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike | None = None,
    wrapper_class: Callable[..., gym.Env] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Callable[..., VecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """A vector environment of `n_envs` copies of an environment, each in a `Monitor`.

    :param env_id: a Gymnasium id, or a class or function that makes an environment.
    :param seed: environment i is seeded with `seed + i` at the first reset.
    :param start_index: the number of the first environment, for its monitor file and the seed of its action space.
    :param monitor_dir: a folder for the monitor files; by default none are written.
    :param wrapper_class: wraps each environment, outside its Monitor, which so records the original rewards.
    :param env_kwargs: passed on making each environment.
    :param vec_env_cls: `DummyVecEnv` by default, or `SubprocVecEnv`.
    :param vec_env_kwargs: passed to `vec_env_cls`.
    :param monitor_kwargs: passed to `Monitor`.
    :param wrapper_kwargs: passed to `wrapper_class`.
    """
    create = with_registration(env_id, partial(make_env, env_id)) if isinstance(env_id, str) else env_id

    def build(rank: int) -> gym.Env:
        env = require_gymnasium(create(**env_kwargs or {}))
        if seed is not None:
            env.action_space.seed(seed + rank)
        file = None if monitor_dir is None else os.path.join(monitor_dir, f"{rank}.{Monitor.EXT}")
        env = Monitor(env, file, **monitor_kwargs or {})
        return env if wrapper_class is None else wrapper_class(env, **wrapper_kwargs or {})

    builders = [partial(build, rank) for rank in range(start_index, start_index + n_envs)]
    venv = (vec_env_cls or DummyVecEnv)(builders, **vec_env_kwargs or {})
    venv.seed(seed)
    return venv


@guided
def make_atari_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    start_index: int = 0,
    monitor_dir: str | os.PathLike | None = None,
    wrapper_kwargs: dict[str, Any] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    vec_env_cls: Callable[..., VecEnv] | None = None,
    vec_env_kwargs: dict[str, Any] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """`make_vec_env` with `AtariWrapper`. Each `Monitor` records whole games, with their true scores."""
    options = env_kwargs, vec_env_cls, vec_env_kwargs, monitor_kwargs, wrapper_kwargs
    return make_vec_env(env_id, n_envs, seed, start_index, monitor_dir, AtariWrapper, *options)

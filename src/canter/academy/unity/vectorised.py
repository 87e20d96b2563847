"""A Unity build for `model.learn`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from canter.academy.samplers import Sampler
from canter.academy.unity.world import UnityWorld

if TYPE_CHECKING:
    from canter.envs.vec_monitor import VecMonitor


def make_unity_vec_env(
    file_name: str | os.PathLike[str] | None = None,
    *,
    brain: str | None = None,
    seed: int | None = None,
    parameters: Mapping[str, Sampler | float] | None = None,
    discrete: bool = False,
    **world_kwargs: Any,
) -> "VecMonitor":
    """A VecEnv with a slot for each agent of a build, or of the editor, which records their episodes.

    :param seed: give the model the same one, or the build is launched a second time to take the model's.
    :param parameters: environment parameters, as numbers or samplers.
    :param discrete: offer a behavior's one branch as a Discrete space, which DQN needs.
    :param world_kwargs: for `UnityWorld`, such as `num_envs` and `no_graphics`.
    """
    world = UnityWorld(file_name, lockstep=True, **world_kwargs)
    try:
        from canter.academy.vec_env import WorldVecEnv
        from canter.envs.vec_monitor import VecMonitor  # which loads PyTorch, while the build loads its scene

        world.set_parameters(parameters or {})
        return VecMonitor(WorldVecEnv(world, brain, seed=seed, discrete=discrete))
    except BaseException:
        world.close()
        raise

"""Turning whatever a model is given as its environment into a VecEnv."""

from typing import Any

from gymnasium.vector import VectorEnv

from canter.envs.base import VecEnv
from canter.envs.contract import require_gymnasium
from canter.envs.dummy import DummyVecEnv
from canter.envs.gymnasium_vector import from_gymnasium
from canter.envs.lookup import is_vecenv_wrapped, is_wrapped, vec_layers
from canter.envs.make import make_env
from canter.envs.monitor import Monitor
from canter.envs.reshape import VecTransposeImage, channel_last_images

_VEC_ENV_SURFACE = ("num_envs", "observation_space", "action_space", "reset", "step", "step_async", "step_wait")


def is_vec_env(env: Any) -> bool:
    """Whether `env` behaves as a VecEnv, whichever library its class comes from."""
    return not isinstance(env, VectorEnv | type) and all(hasattr(env, name) for name in _VEC_ENV_SURFACE)


def maybe_make_env(env: Any, verbose: int) -> Any:
    """The environment that an id stands for. Anything that is not an id is returned as it is."""
    if not isinstance(env, str):
        return env
    if verbose >= 1:
        print(f"Creating environment from the given name '{env}'")
    return make_env(env)


def as_vec_env(env: Any, *, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
    """A VecEnv with channel-first images, from a Gymnasium id, `Env` or `VectorEnv`, or any library's VecEnv.

    :param verbose: from 1, print each wrapper that is added.
    :param monitor_wrapper: record episode statistics, for anything that is not a VecEnv already.
    """

    def say(message: str) -> None:
        if verbose >= 1:
            print(message)

    env = maybe_make_env(env, verbose)
    if isinstance(env, VectorEnv):
        say("Adapting the Gymnasium VectorEnv to same-step resets.")
        env = from_gymnasium(env, monitor=monitor_wrapper)
    elif not is_vec_env(env):
        single = require_gymnasium(env)
        if monitor_wrapper and not is_wrapped(single, Monitor):
            say("Wrapping the env with a `Monitor` wrapper")
            single = Monitor(single)
        say("Wrapping the env in a DummyVecEnv.")
        env = DummyVecEnv([lambda: single])
    # The shape misleads where there are more channels than rows, as in a grid of one-hot cells.
    is_settled = is_vecenv_wrapped(env, VecTransposeImage) or getattr(vec_layers(env)[-1], "channels_first", False)
    if not is_settled and channel_last_images(env.observation_space):
        say("Wrapping the env in a VecTransposeImage.")
        env = VecTransposeImage(env)
    return env

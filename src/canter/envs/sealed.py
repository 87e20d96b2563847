"""What is certain about an environment that is made only of canter's, Gymnasium's and ale-py's own classes."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from canter.envs.atari import wrappers as atari
from canter.envs.atari.games import is_single_game, is_vector_of_games
from canter.envs.atari.vector import VecLivesAndSigns
from canter.envs.calls import JOURNAL
from canter.envs.check_nan import VecCheckNan
from canter.envs.dummy import DummyVecEnv
from canter.envs.frame_stack import VecFrameStack
from canter.envs.gymnasium_vector import GymnasiumVecEnv
from canter.envs.monitor import Monitor
from canter.envs.normalize import VecNormalize
from canter.envs.reshape import VecExtractDictObs, VecTransposeImage
from canter.envs.subproc import SubprocVecEnv
from canter.envs.tensor import TensorEnv, replaced_method
from canter.envs.vec_monitor import VecMonitor

_VEC_WRAPPERS = {VecCheckNan, VecExtractDictObs, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage}
_VEC_WRAPPERS |= {VecLivesAndSigns}
_WRAPPERS = {Monitor, OrderEnforcing, PassiveEnvChecker, TimeLimit, *atari.WRAPPERS}
_METHODS = frozenset({"step", "reset", "step_async", "step_wait", "observation", "reward", "_get_obs", "_get_info"})


def runs_no_user_code(env: Any) -> bool:
    """True only if stepping it runs none of the user's code in this process, and so cannot change a model."""
    cls = type(env)
    if _has_own_methods(env):
        return False
    if cls in _WRAPPERS:
        return runs_no_user_code(env.env)
    if cls in _VEC_WRAPPERS:
        return runs_no_user_code(env.venv)
    if cls is DummyVecEnv:
        return all(map(runs_no_user_code, env.envs))
    if isinstance(env, TensorEnv):  # whose own code is replayed, or else ends the seal as any eager step does
        return replaced_method(env) is None
    if cls is GymnasiumVecEnv:
        return is_vector_of_games(env.env) and runs_no_user_code(env.env)
    if cls is SubprocVecEnv or is_single_game(env) or is_vector_of_games(env):
        return True
    return isinstance(env, gym.Env) and cls.__module__.startswith("gymnasium.envs.")


def _has_own_methods(env: Any) -> bool:
    attributes = getattr(env, "__dict__", None)
    if attributes is None or JOURNAL not in attributes:
        return attributes is None or not _METHODS.isdisjoint(attributes)
    journal = attributes[JOURNAL]
    owners = [getattr(attributes[name], "__self__", None) for name in _METHODS.intersection(attributes)]
    return journal.covers_own_methods or any(owner is not journal for owner in owners)


def may_reuse_arrays(env: Any) -> bool:
    """Whether the arrays that a VecEnv returns may be overwritten by its next step. Those of canter's own never are."""
    while type(env) in _VEC_WRAPPERS:
        env = env.venv
    if isinstance(env, TensorEnv):
        return replaced_method(env) is not None
    return type(env) not in (DummyVecEnv, GymnasiumVecEnv, SubprocVecEnv)

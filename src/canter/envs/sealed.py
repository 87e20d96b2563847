"""Whether stepping an environment can run a user's code in this process, which could change a model."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from canter.envs.check_nan import VecCheckNan
from canter.envs.dummy import DummyVecEnv
from canter.envs.frame_stack import VecFrameStack
from canter.envs.monitor import Monitor
from canter.envs.normalize import VecNormalize
from canter.envs.reshape import VecExtractDictObs, VecTransposeImage
from canter.envs.subproc import SubprocVecEnv
from canter.envs.vec_monitor import VecMonitor

_VEC_WRAPPERS = {VecCheckNan, VecExtractDictObs, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage}
_WRAPPERS = {Monitor, OrderEnforcing, PassiveEnvChecker, TimeLimit}
_METHODS = frozenset({"step", "reset", "step_async", "step_wait"})


def is_sealed(env: Any) -> bool:
    """True only if every layer is one of canter's or Gymnasium's own, and holds no function of the user's."""
    cls = type(env)
    if not _METHODS.isdisjoint(getattr(env, "__dict__", _METHODS)):
        return False
    if cls in _WRAPPERS:
        return is_sealed(env.env)
    if cls in _VEC_WRAPPERS:
        return is_sealed(env.venv)
    if cls is DummyVecEnv:
        return all(map(is_sealed, env.envs))
    return cls is SubprocVecEnv or (isinstance(env, gym.Env) and cls.__module__.startswith("gymnasium.envs."))

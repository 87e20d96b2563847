"""The names of Stable-Baselines3's `common.vec_env`."""

from functools import partial

from canter.ars.async_eval import AsyncEval
from canter.envs.base import VecEnv, VecEnvWrapper
from canter.envs.check_nan import VecCheckNan
from canter.envs.dummy import DummyVecEnv
from canter.envs.frame_stack import StackedObservations, VecFrameStack
from canter.envs.lookup import is_vecenv_wrapped, unwrap_vec_wrapper
from canter.envs.normalize import VecNormalize, sync_envs_normalization, unwrap_vec_normalize
from canter.envs.reshape import VecExtractDictObs, VecTransposeImage
from canter.envs.subproc import SubprocVecEnv
from canter.envs.vec_monitor import VecMonitor
from canter.envs.video import VecVideoRecorder
from canter.envs.worker import CloudpickleWrapper
from canter.legacy import submodule

__all__ = [
    "AsyncEval",
    "CloudpickleWrapper",
    "DummyVecEnv",
    "StackedObservations",
    "SubprocVecEnv",
    "VecCheckNan",
    "VecEnv",
    "VecEnvWrapper",
    "VecExtractDictObs",
    "VecFrameStack",
    "VecMonitor",
    "VecNormalize",
    "VecTransposeImage",
    "VecVideoRecorder",
    "is_vecenv_wrapped",
    "sync_envs_normalization",
    "unwrap_vec_normalize",
    "unwrap_vec_wrapper",
]

__getattr__ = partial(submodule, __name__)

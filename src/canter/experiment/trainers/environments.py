"""Which environment a trainer steps, and what stands in for one where it steps none."""

import copy
from typing import Any

import gymnasium
import numpy as np

from canter.envs.dummy import DummyVecEnv
from canter.envs.lookup import is_kind, vec_layers
from canter.training.evaluation import find_normalizers


def adopt_env(model: Any, env: Any) -> None:
    """Has the model train in `env`. If nobody has seeded that, it gets the model's seed, as the model's own did."""
    if model.env is env:
        return
    model.set_env(env)
    core = vec_layers(env)[-1]
    is_new = is_kind(core, DummyVecEnv) and all(vars(each.unwrapped).get("_np_random") is None for each in core.envs)
    if model.seed is not None and is_new and all(seed is None for seed in core._seeds):
        env.seed(model.seed)


def empty_env(model: Any) -> Any:
    """A vector environment with nothing in it, under the model's statistics, for the loop to log and save."""
    spaces = gymnasium.Env[Any, Any]()
    spaces.observation_space, spaces.action_space = model.observation_space, model.action_space
    env: Any = DummyVecEnv([lambda: spaces])
    env.envs, env.num_envs = [], 0
    for normalizer in reversed(find_normalizers(model.env) or find_normalizers(model.normalization)):
        inner, env = env, copy.copy(normalizer)
        vars(env).update(venv=inner, num_envs=0, returns=np.zeros(0))
    return env

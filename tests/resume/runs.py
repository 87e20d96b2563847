"""Small runs that can be made to crash, and a fingerprint of how they end."""

import random

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from canter import DQN, PPO
from canter.common.callbacks import BaseCallback
from canter.common.logger import KVWriter, Logger
from tests.training.twins import CHOICE, VECTOR, drifts, small

TINY = dict(seed=0, device="cpu", batch_size=8, learning_starts=10, buffer_size=50)


class Crash(Exception):
    pass


def crash():
    raise Crash


class At(BaseCallback):
    """Does something on reaching a step."""

    def __init__(self, step, action=crash):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        is_due = self.num_timesteps - self.model.n_envs < self.step <= self.num_timesteps
        return not (is_due and self.action() is False)


class Rows(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append({key: repr(value) for key, value in key_values.items() if key not in CLOCK})

    def close(self):
        pass


CLOCK = ("time/fps", "time/time_elapsed")


def ppo(**options):
    return small(PPO, **options)


def off_policy(algorithm=DQN, action_space=CHOICE, env=None, policy="MlpPolicy", **options):
    options["policy_kwargs"] = dict(net_arch=[8]) | options.get("policy_kwargs", {})
    return algorithm(policy, env or drifts(VECTOR, action_space), **TINY | options)


def fingerprint(model):
    leaves = tree_leaves(model.get_parameters())
    return dict(
        parameters=[leaf.numpy().tobytes() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves],
        counts=(model.num_timesteps, model._n_updates, model._episode_num),
        episodes=[(each["r"], each["l"]) for each in model.ep_info_buffer],
        unlogged={key: repr(value) for key, value in model.logger.name_to_value.items()},
        draws=(random.random(), np.random.random(), torch.rand(1).item(), model._runtime.noise.generator.random()),
    )


def with_rows(model):
    rows = Rows()
    model.set_logger(Logger(None, [rows]))
    return rows


def crashing(model, steps, folder, at, callbacks=(), every=16, **options):
    with pytest.raises(Crash):
        model.learn(steps, [*callbacks, At(at)], checkpoint_dir=folder, checkpoint_every=every, **options)
    return model


def checkpoints(folder):
    return sorted(folder.glob("checkpoint-*.zip"))

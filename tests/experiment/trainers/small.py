"""Small models, environments whose episodes are known beforehand, and quiet trainers."""

import gymnasium as gym
import numpy as np

from canter import ARS, DQN, PPO, TRPO, MaskablePPO, RecurrentPPO
from canter.common.vec_env import DummyVecEnv
from canter.data.collecting import Collector
from canter.experiment.trainers import trainer_class_for
from canter.log.trainer_loggers import BaseLogger
from canter.training.on_policy import OnPolicyAlgorithm
from tests.off_policy import small as off_policy
from tests.ppo import informed
from tests.resume.runs import fingerprint
from tests.training import twins
from tests.training.twins import CHOICE, VECTOR

QUIET = dict(verbose=False, show_progress=False)


class Scripted(gym.Env):
    """Episodes of `length` steps. Each pays what `pay[0]` is at its last step."""

    observation_space, action_space = VECTOR, CHOICE

    def __init__(self, length=4, pay=(1.0,)):
        self.length, self.pay, self.resets, self.steps = length, pay, 0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets, self.age = self.resets + 1, 0
        return np.zeros(3, np.float32), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        is_over = self.age == self.length
        return np.full(3, self.age / 100, np.float32), self.pay[0] * is_over, is_over, False, {}


def scripted(*lengths, pay=(1.0,), kind=DummyVecEnv):
    return kind([lambda length=length: Scripted(length, pay) for length in lengths])


def small(algorithm, env=None, **options):
    if algorithm is ARS:
        return ARS("LinearPolicy", env or twins.drifts(VECTOR, twins.PUSH), n_delta=2, seed=0, **options)
    if not issubclass(algorithm, OnPolicyAlgorithm):
        return off_policy.small(algorithm, env, **options)
    if algorithm is MaskablePPO:
        env = env or informed.envs()
    if algorithm is RecurrentPPO:
        options |= dict(policy="MlpLstmPolicy", policy_kwargs=dict(lstm_hidden_size=4))
    return twins.small(algorithm, env, **(dict(batch_size=8) if algorithm is TRPO else {}) | options)


def tests_for(model):
    env = informed.envs() if getattr(model, "use_masking", False) else twins.drifts(VECTOR, model.action_space)
    env.seed(100)
    return Collector(model, env)


tests_for.__test__ = False


def trainer(model, max_epoch=2, step_per_epoch=32, kind=None, **options):
    if options.get("test_collector") is not None:
        options = dict(episode_per_test=2) | options
    return (kind or trainer_class_for(model))(model, max_epoch, step_per_epoch=step_per_epoch, **QUIET | options)


def ppo(env=None, **options):
    return small(PPO, env, **options)


def dqn(env=None, **options):
    return small(DQN, env, **options)


def outcome(model):
    return {name: part for name, part in fingerprint(model).items() if name != "unlogged"}


class Written(BaseLogger):
    def __init__(self, **intervals):
        super().__init__(**intervals)
        self.rows = []

    def write(self, step_type, step, data):
        self.rows.append((step_type, step, data))

    def of(self, scope, key):
        return [(step, data[key]) for name, step, data in self.rows if name.startswith(scope)]

"""Experiments that take a few hundredths of a second."""

import gymnasium as gym
import numpy as np

from canter.experiment import EnvFactory, EnvFactoryRegistered, ExperimentConfig, PPOExperimentBuilder, SamplingConfig

SEEDS = []
"""Every seed that a `Walk` of this process has been reset with, and its mode."""


class Walk(gym.Env):
    """Episodes of five steps, in which the reward is the action times the observation."""

    def __init__(self, mode="train", continuous=False, shift=0.0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Box(-2, 2, (2,)) if continuous else gym.spaces.Discrete(2)
        self.mode, self.shift = mode, shift

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            SEEDS.append((self.mode, seed))
        self.steps = 0
        return self._observe(), {}

    def _observe(self):
        self.sign = self.np_random.normal(size=2)
        return (self.sign + self.shift).astype(np.float32)

    def step(self, action):
        reward, self.steps = float(np.sum(action) * self.sign[0]), self.steps + 1
        return self._observe(), reward, self.steps == 5, False, {}


class Walks(EnvFactory):
    def __init__(self, continuous=False, shift=0.0, **seeds):
        super().__init__(**seeds)
        self.continuous, self.shift = continuous, shift

    def create_env(self, mode):
        return Walk(mode.value, self.continuous, self.shift)


def cart_pole(**options):
    return EnvFactoryRegistered(task="CartPole-v1", **options)


def builder(kind=PPOExperimentBuilder, factory=None, *, keep=False, config=None, **sampling):
    sizes = dict(num_epochs=1, step_per_epoch=16, step_per_collect=16, batch_size=8, num_train_envs=2, num_test_envs=2)
    sizes["num_test_episodes"] = 2
    settings = ExperimentConfig(persistence_enabled=keep, show_progress=False, **config or {})
    return kind(factory or Walks(), settings, SamplingConfig(**sizes | sampling)).with_name("walk")


def weights(model):
    return model.policy.parameters_to_vector().tolist()

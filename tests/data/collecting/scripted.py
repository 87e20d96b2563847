"""Environments in which every observation says where it comes from, so that any stored step can be checked alone."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.dummy import DummyVecEnv

SPACE = spaces.Box(-1e4, 1e4, (3,))


class Scripted(gym.Env):
    """Shows (its name, the number of the episode, the step). Odd episodes are truncated, and even ones terminate."""

    observation_space = SPACE

    def __init__(self, name, lengths, pause=0.0):
        self.name, self.lengths, self.pause = name, lengths, pause
        self.action_space = spaces.Discrete(3)
        self.episode, self.taken, self.resets = -1, [], []

    def observe(self):
        return np.array([self.name, self.episode, self.t], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets.append((seed, options))
        self.episode, self.t, self.bonus = self.episode + 1, 0, (options or {}).get("bonus", 0)
        return self.observe(), {"t": 0}

    def step(self, action):
        if self.pause:
            time.sleep(self.pause)
        self.taken.append((self.name, self.episode, self.t, np.asarray(action).item()))
        self.t += 1
        over, is_odd = self.t >= self.lengths[self.episode % len(self.lengths)], self.episode % 2 == 1
        reward = self.t + np.asarray(action).item() / 4 + self.bonus
        return self.observe(), reward, over and not is_odd, over and is_odd, {"t": self.t}


class Goals(Scripted):
    observation_space = spaces.Dict(observation=SPACE, achieved_goal=SPACE, desired_goal=SPACE)

    def observe(self):
        place = super().observe()
        return {"observation": place, "achieved_goal": place.copy(), "desired_goal": place * 0 - 1}

    def compute_reward(self, achieved, desired, infos):
        return np.zeros(len(achieved))


class Masked(Scripted):
    """Allows all but the action `t % 3`."""

    def action_masks(self):
        return np.arange(3) != self.t % 3

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def makers(scripts, kind=Scripted, pauses=None):
    return [partial(kind, name, lengths, pauses[name] if pauses else 0) for name, lengths in enumerate(scripts)]


def dummy(scripts, kind=Scripted):
    return DummyVecEnv(makers(scripts, kind))


def choose(obs):
    return (obs["observation"] if isinstance(obs, dict) else obs).sum(-1).astype(np.int64) % 3


class Script:
    def predict(self, obs, state=None, episode_start=None, deterministic=False):
        return choose(obs), None


def taken(env):
    """Every step that the environments have really taken, as (name, episode, step, action)."""
    return sorted(step for steps in env.get_attr("taken") for step in steps)


def steps_in(buffer):
    """The same for a replay buffer that has not wrapped round, having checked each step and what lies below it."""
    size, part = buffer.size(), lambda arrays: arrays["observation"] if isinstance(arrays, dict) else arrays
    obs, following = (np.asarray(part(arrays)[:size]) for arrays in (buffer.observations, buffer.next_observations))
    np.testing.assert_array_equal(following, obs + np.array([0, 0, 1]))
    goes_on = ((buffer.dones[:size] == 0) & (buffer.timeouts[:size] == 0))[:-1]
    np.testing.assert_array_equal(following[:-1][goes_on], obs[1:][goes_on])
    np.testing.assert_array_equal(buffer.rewards[:size], following[..., 2] + buffer.actions[:size, :, 0] / 4)
    return sorted(map(tuple, np.concatenate([obs, buffer.actions[:size]], axis=2).reshape(-1, 4).tolist()))

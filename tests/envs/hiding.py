"""Environments that are deterministic given their seed, each keeping state in another place; and some that are not."""

import itertools
import os
import random
import sys
import types

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Walk(gym.Env):
    """`extra` goes into the position on each step, and `bonus` into the reward only."""

    length = 9

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Discrete(3)
        self.wind, self.episodes = 0.0, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.normal(size=2) + (options or {}).get("shift", 0), 0
        self.episodes += 1
        self.begin()
        return self.position.copy(), {}

    def step(self, action):
        self.position += action - 1 + self.wind + self.extra()
        self.time += 1
        return self.position.copy(), self.position[0] + self.bonus(), self.time == self.length, False, {}

    def begin(self):
        pass

    def extra(self):
        return 0.0

    def bonus(self):
        return 0.0

    def blow(self, wind, *, times=1):
        self.wind = wind * times


class Curriculum(Walk):
    """Shows nothing of its level until long after the checkpoint."""

    def __init__(self):
        super().__init__()
        self.own, self.levels = np.random.RandomState(3), {"seen": []}

    def begin(self):
        self.levels["seen"].append(self.own.randn())

    def bonus(self):
        return sum(self.levels["seen"]) if self.episodes > 14 else 0.0


class Endless(Walk):
    length = None


class GlobalDraws(Walk):
    def extra(self):
        return np.random.randn() + random.gauss(0, 1) + torch.rand(()).item()


class Iterator(Walk):
    """Its count is in no attribute, and shows only long after the checkpoint."""

    def __init__(self):
        super().__init__()
        self.counter = itertools.count()

    def begin(self):
        self.late = next(self.counter) // 14

    def bonus(self):
        return self.late


class Closure(Walk):
    def __init__(self):
        super().__init__()
        calls = 0

        def bonus():
            nonlocal calls
            calls += 1
            return calls // 120

        self.bonus = bonus


class Script(Walk):
    """Each episode is a Python generator, which no copy can hold."""

    def begin(self):
        self.script = (self.wind * n + self.episodes for n in itertools.count())

    def extra(self):
        return next(self.script)


class ScriptWithGlobalDraws(Script):
    def begin(self):
        super().begin()
        self.position += np.random.rand()

    def extra(self):
        return super().extra() + np.random.randn() + random.gauss(0, 1) + torch.rand(()).item()


class Phases(Walk):
    """Its state is which method it will call."""

    def begin(self):
        self.phase = self.early

    def extra(self):
        return self.phase()

    def early(self):
        self.phase = self.later
        return 1.0

    def later(self):
        return -1.0


class Nested(Walk):
    def __init__(self):
        super().__init__()
        box = self.observation_space
        self.observation_space = spaces.Dict(a=box, b=spaces.Tuple([spaces.Discrete(99), box]))
        self.action_space = spaces.Dict(move=spaces.Discrete(3), push=spaces.Tuple([spaces.Box(-1, 1, (2,))]))

    def begin(self):
        self.ticks = itertools.count()

    def reset(self, **arguments):
        return self.nest(super().reset(**arguments)[0]), {}

    def step(self, action):
        position, *rest = super().step(action["move"] + action["push"][0])
        return self.nest(position), *rest

    def nest(self, position):
        return {"a": position, "b": (next(self.ticks), -position)}


class Noisy(Walk):
    def extra(self):
        return int.from_bytes(os.urandom(4), "little") / 2**32


class NoisyReward(Walk):
    bonus = Noisy.extra


class NoisyReset(Walk):
    def begin(self):
        self.position += Noisy.extra(self)


class SavesItself(Walk):
    """Could be neither copied nor played again."""

    def __init__(self):
        super().__init__()
        self.device = bytearray(os.urandom(4))

    def extra(self):
        self.device[0] = (self.device[0] + 1) % 256
        return sum(self.device)

    def _capture_state(self, folder):
        return bytes(self.device), self.position.copy(), self.time, self.np_random.bit_generator.state

    def _restore_state(self, data, folder):
        device, self.position, self.time, self.np_random.bit_generator.state = data
        self.device = bytearray(device)


_MODULE = """
from tests.envs.hiding import Walk
RESETS = 0

class InModule(Walk):
    def begin(self):
        global RESETS
        RESETS += 1

    def bonus(self):
        return RESETS // 14

class InClass(Walk):
    resets = 0

    def begin(self):
        type(self).resets += 1

    def bonus(self):
        return self.resets // 14
"""


def from_new_module(name):
    """As a new process would have it: with the variables of its module and class as they start."""
    sys.modules["hiding_anew"] = module = types.ModuleType("hiding_anew")
    exec(_MODULE, vars(module))
    return getattr(module, name)()

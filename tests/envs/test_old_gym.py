"""Environments of the `gym` package, with whichever release of it is installed, and otherwise a stand-in."""

import importlib.util
import subprocess
import sys
import textwrap

import pytest

# In a process of its own, since Shimmy and Stable-Baselines3 look for `gym` once, when they are imported.
STAND_IN = """
import sys, types, gymnasium
gym = sys.modules["gym"] = types.ModuleType("gym")
gym.wrappers = sys.modules["gym.wrappers"] = types.ModuleType("gym.wrappers")
gym.__version__, gym.spaces = "0.26.2", gymnasium.spaces
gym.Env = type("Env", (), {"unwrapped": property(lambda self: self), "render_mode": None})
"""
PROGRAM = """
import gym, numpy as np
from canter.common.env_util import make_vec_env
from canter.common.monitor import Monitor
from canter.envs.adapt import as_vec_env

class Old(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    def reset(self):
        self.time = np.zeros(1, np.float32)
        return self.time
    def step(self, action):
        self.time = self.time + 1
        return self.time, 2.0, self.time[0] == 2, {"TimeLimit.truncated": bool(self.time[0] == 2 and action)}

class Seeded(Old):
    def seed(self, seed):
        seeds.append(seed)

class New(Old):
    def reset(self, *, seed=None, options=None):
        return super().reset(), {}
    def step(self, action):
        time, reward, done, _ = super().step(action)
        return time, reward, done and not action, done and bool(action), {}

seeds = []
for kind in [Old, Seeded, New] if gym.__version__ >= "0.26" else [Old, Seeded]:
    for envs in (as_vec_env(kind()), as_vec_env(Monitor(kind())), make_vec_env(kind, seed=7)):
        assert envs.reset().tolist() == [[0]]
        for action in (0, 1):
            envs.step(np.array([action]))
            first, _, dones, (info,) = envs.step(np.array([action]))
            assert (first[0, 0], dones[0], info["terminal_observation"][0], info["episode"]["r"]) == (0, True, 2, 4)
            assert info["TimeLimit.truncated"] == bool(action)
assert seeds == [7]
"""


def run(program):
    real = importlib.util.find_spec("gym") is not None
    command = [sys.executable, "-c", ("" if real else STAND_IN) + textwrap.dedent(program)]
    return subprocess.run(command, capture_output=True, text=True)


def test_both_old_apis_keep_their_seeds_and_tell_a_time_limit_from_an_ending():
    pytest.importorskip("shimmy")
    result = run(PROGRAM)
    assert result.returncode == 0, result.stderr


def test_without_shimmy_the_error_names_the_extra():
    result = run("""
        import sys, gym
        sys.modules["shimmy"] = None
        from canter.envs.contract import require_gymnasium
        require_gymnasium(gym.Env())
    """)
    assert "ImportError: An environment of the old `gym` package needs Shimmy" in result.stderr

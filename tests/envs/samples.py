"""Environments whose every output can be worked out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

NESTED = spaces.Dict(
    arm=spaces.Tuple((spaces.Box(-9, 9, (2,)), spaces.Dict(camera=spaces.Box(0, 255, (9, 8, 3), np.uint8)))),
    speed=spaces.Box(-9, 9, (3,)),
)
MIXED = spaces.Dict(
    move=spaces.Box(-1, 1, (2,)), use=spaces.Tuple((spaces.Discrete(3, start=-1), spaces.MultiBinary(2)))
)


class Clock(gym.Env):
    """Observes (episode, step) and pays the step number. Reuses one observation array and one info dict."""

    observation_space = spaces.Box(-1e3, 1e3, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates = length, terminates
        self.now = np.zeros(2, np.float32)
        self.info = {"now": self.now}
        self.steps_taken = 0

    def observe(self):
        return self.now, self.info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options
        self.now[:] = self.now[0] + 1, 0
        return self.observe()

    def step(self, action):
        self.now[1] += 1
        self.steps_taken += 1
        over = bool(self.now[1] >= self.length)
        observation, info = self.observe()
        return observation, float(self.now[1]), over and self.terminates, over and not self.terminates, info


class FreshClock(Clock):
    """A Clock that returns new objects, as Gymnasium's own vector environments need."""

    def observe(self):
        return self.now.copy(), {"t": int(self.now[1])}


class Sampler(gym.Env):
    """Observes seeded samples of a space, keeps them in `shown`, and keeps its last action."""

    def __init__(self, observation_space=NESTED, action_space=MIXED, length=3):
        self.observation_space, self.action_space, self.length = observation_space, action_space, length
        self.shown = []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.shown.append(self.observation_space.sample())
        return self.shown[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        self.action = action
        return self.observe(), float(self.np_random.normal(1, 5)), self.t >= self.length, False, {}


def run(venv, steps, seed=0):
    """Everything a seeded run returns, but for wall-clock times."""
    venv.seed(seed)
    venv.action_space.seed(seed)
    results = [venv.reset()]
    for _ in range(steps):
        results.append(venv.step(np.array([venv.action_space.sample() for _ in range(venv.num_envs)])))
        for info in results[-1][3]:
            info.get("episode", {}).pop("t", None)
    return results


def assert_close(found, expected):
    """Equal nesting, shapes and values, to rounding."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_close(found[key], expected[key])
    elif isinstance(expected, tuple | list):
        assert len(found) == len(expected)
        for pair in zip(found, expected):
            assert_close(*pair)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)

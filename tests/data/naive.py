"""A replay buffer as a list of steps, to hold the real one against; and streams of steps to fill both with."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter import replay
from canter.data.samples import Transitions
from canter.envs.structure import map_space
from canter.replay.tree import leaves_of, map_leaves

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
ACTIONS = spaces.Box(0, 1e6, (2,), np.float32)
"""An action is (time, env), which tells which step a sample is."""


def image(*shape, dtype=np.uint8):
    return spaces.Box(0, 255, shape, dtype)


class Step(NamedTuple):
    """Of every environment."""

    obs: Any
    next_obs: Any
    action: np.ndarray
    reward: np.ndarray
    done: np.ndarray
    infos: list


def steps(space, n_envs, seed, stacks=(), ending=0.2, editing=0.1):
    """Endless steps in which episodes end, time out, and now and then have an observation replaced.

    :param stacks: (frames, axis) for each shape of leaf that is a stack.
    """
    rng, stacks = np.random.default_rng(seed), dict(stacks)

    def fresh(leaf):
        return rng.integers(0, 2 if isinstance(leaf, spaces.MultiBinary) else 5, (n_envs, *leaf.shape)).astype(
            leaf.dtype
        )

    def advanced(leaf, old):
        if leaf.shape not in stacks:
            return fresh(leaf)
        frames, axis = stacks[leaf.shape]
        axis = axis % len(leaf.shape) + 1
        return np.concatenate([*np.split(old, frames, axis)[1:], np.split(fresh(leaf), frames, axis)[0]], axis)

    def restarted(leaf, old, which):
        first = advanced(leaf, np.zeros_like(old)) if rng.random() < 0.5 else fresh(leaf)
        return np.where(which.reshape(-1, *[1] * len(leaf.shape)), first, old)

    obs = map_space(fresh, space)
    for time in range(10**6):
        next_obs, done = map_space(advanced, space, obs), rng.random(n_envs) < ending
        infos = [{"TimeLimit.truncated": bool(ended and rng.random() < 0.5)} for ended in done]
        action = np.stack([np.full(n_envs, time), np.arange(n_envs)], 1).astype(np.float32)
        yield Step(obs, next_obs, action, rng.normal(size=n_envs).astype(np.float32), done, infos)
        changed = done | (rng.random(n_envs) < editing)
        obs = map_space(lambda leaf, old, changed=changed: restarted(leaf, old, changed), space, next_obs)


class Naive:
    def __init__(self, rows, n_steps=1, gamma=0.99, timeouts=True):
        self.rows, self.n_steps, self.gamma, self.timeouts = rows, n_steps, gamma, timeouts
        self.steps, self.cut_after = [], set()

    def times(self):
        return range(max(len(self.steps) - self.rows, 0), len(self.steps))

    def transition(self, time, env):
        total, last = 0.0, time
        for last in range(time, min(time + self.n_steps, len(self.steps))):
            total += self.gamma ** (last - time) * self.steps[last].reward[env]
            if self.steps[last].done[env] or last in self.cut_after:
                break
        first, final = self.steps[time], self.steps[last]
        done = final.done[env] and not (self.timeouts and final.infos[env]["TimeLimit.truncated"])
        obs, next_obs = (map_leaves(lambda leaf: leaf[env], batch) for batch in (first.obs, final.next_obs))
        return Transitions(obs, first.action[env], next_obs, float(done), total, self.gamma ** (last - time + 1))

    def check(self, batch):
        """Returns the (time, env) of each sample."""
        batch = map_leaves(lambda leaf: None if leaf is None else np.asarray(leaf), batch)
        places = [(int(time), int(env)) for time, env in batch.actions]
        for (time, env), row in {place: row for row, place in enumerate(places)}.items():
            assert time in self.times()
            expected = self.transition(time, env)
            for name in ("observations", "next_observations"):
                pairs = zip(leaves_of(getattr(batch, name)), leaves_of(getattr(expected, name)), strict=True)
                for found, wanted in pairs:
                    assert found.dtype == wanted.dtype and found.shape[1:] in (wanted.shape, wanted.shape or (1,))
                    assert found[row].tobytes() == wanted.tobytes(), (name, time, env)
            assert batch.dones[row].tolist() == [expected.dones]
            assert abs(batch.rewards[row, 0] - expected.rewards) < 1e-5
            assert batch.discounts is not None or self.n_steps == 1
            assert batch.discounts is None or abs(batch.discounts[row, 0] - expected.discounts) < 1e-6
        assert batch.rewards.dtype == batch.dones.dtype == np.float32
        return places


def fill(buffer, stream, count, naive=None):
    for _, step in zip(range(count), stream):
        buffer.add(*step)
        if naive is not None:
            naive.steps.append(step)


def _sample(sampler, state, size):
    return sampler.sample(state, size)


def sampling_step(backend="replay", seed=0):
    return replay.Runtime(backend).step("sample", _sample, noise=replay.Noise(seed))


def seeded(buffer, seed=0):
    buffer.attach(replay.Runtime("eager"), replay.Noise(seed))
    return buffer

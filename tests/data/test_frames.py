import itertools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env as peer

from canter import replay
from canter.common.buffers import ReplayBuffer
from canter.common.vec_env import DummyVecEnv, VecExtractDictObs, VecFrameStack, VecTransposeImage
from canter.data.replay import pool
from canter.data.replay.stacking import find_frame_stacks
from canter.envs.gymnasium_vector import GymnasiumVecEnv
from canter.envs.structure import map_space
from canter.replay.tree import leaves_of, map_leaves
from tests.data.naive import ACTIONS, VECTOR, fill, image, steps

EPISODE = 10


class Static(gym.Env):
    """Random pixels."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed) if seed is not None else None
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 0.0, False, self.time == EPISODE, {}


def plain(make_space, wrap=lambda env: env, cls=DummyVecEnv):
    return cls([lambda: wrap(Static(make_space()))] * 2)


def colour():
    return image(9, 8, 3)


def mixed():
    return spaces.Dict(screen=colour(), position=spaces.Box(-1, 1, (3,)))


def by_gymnasium(padding):
    return lambda env: gym.wrappers.FrameStackObservation(env, 4, padding_type=padding)


ENVS = {
    "last": lambda: VecFrameStack(plain(colour), 2),
    "transposed after": lambda: VecTransposeImage(VecFrameStack(plain(lambda: image(9, 8, 1)), 4)),
    "transposed before": lambda: VecFrameStack(VecTransposeImage(plain(colour)), 4),
    "dict": lambda: VecTransposeImage(VecFrameStack(plain(mixed), 2)),
    "extracted": lambda: VecExtractDictObs(VecFrameStack(plain(mixed), 2), "screen"),
    "the peer's": lambda: peer.VecTransposeImage(peer.VecFrameStack(plain(mixed, cls=peer.DummyVecEnv), 2)),
    "padded with the first": lambda: plain(lambda: image(9, 8), by_gymnasium("reset")),
    "padded with zeros": lambda: plain(colour, by_gymnasium("zero")),
}


def play(env, count):
    """Returns the buffer, and the observations and next observations that it was given."""
    space, actions = env.observation_space, np.zeros(2, int)
    buffer = ReplayBuffer(80, space, env.action_space, "cpu", 2, frame_stack=find_frame_stacks(env, space))
    env.seed(0)
    obs, given = env.reset(), []
    for _ in range(count):
        new_obs, rewards, dones, infos = env.step(actions)
        last = map_leaves(np.copy, new_obs)
        for index in np.flatnonzero(dones):
            map_space(lambda _, a, b, i=index: a.__setitem__(i, b), space, last, infos[index]["terminal_observation"])
        buffer.add(obs, last, actions, rewards, dones, infos)
        given.append((map_space(lambda _, part: part, space, obs), map_space(lambda _, part: part, space, last)))
        obs = new_obs
    return buffer, given


def assert_holds(buffer, given):
    for time in range(len(given))[-40:]:
        for stored, wanted in zip(leaves_of((buffer.observations, buffer.next_observations)), leaves_of(given[time])):
            np.testing.assert_array_equal(stored[time % 40], wanted, strict=True)


@pytest.mark.parametrize("name", ENVS)
def test_stacks_are_found_and_each_frame_is_stored_once(name):
    buffer, given = play(ENVS[name](), 120)
    assert_holds(buffer, given)
    stacks = next(leaf for leaf in leaves_of(buffer.observations) if leaf.ndim > 3)
    assert np.count_nonzero(stacks.pool.counts[1:]) == 80 + 80 // EPISODE
    assert len(stacks.pool.counts) <= 80 + 80 // EPISODE + 12


def test_the_stacks_of_ale_py_are_found():
    ale_py = pytest.importorskip("ale_py")
    buffer, given = play(GymnasiumVecEnv(ale_py.AtariVectorEnv("pong", 2, max_num_frames_per_episode=120)), 40)
    assert_holds(buffer, given)
    assert buffer.dones.any() and len(buffer.observations.pool.counts) <= 1 + 82 + buffer.dones.sum()


def test_what_is_not_a_stack_of_images_is_left_alone():
    for env in (plain(colour), VecFrameStack(plain(lambda: VECTOR), 4), VecFrameStack(plain(colour), 1)):
        assert find_frame_stacks(env, env.observation_space) == {}
    assert find_frame_stacks(None, colour()) == {}


def test_a_million_atari_steps_reserve_under_eight_gigabytes():
    buffer = ReplayBuffer(100_000, image(4, 84, 84), spaces.Discrete(4), frame_stack=4)
    stacks, others = buffer.observations, [buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts]
    assert 10 * sum(array.nbytes for array in [stacks.pool.items, stacks.slots, stacks.slots, *others]) < 7.9e9


def test_a_pool_that_grows_ends_a_seal_and_keeps_every_frame(monkeypatch):
    monkeypatch.setattr(pool, "SPARE_BYTES", 0)
    space = image(4, 64, 64)
    buffer, given = ReplayBuffer(20, space, ACTIONS, frame_stack=4), list(itertools.islice(steps(space, 1, 0), 20))
    sampler = buffer.sampler()
    replay.seal()
    fill(buffer, given, 20)
    assert not replay.is_sealed() and buffer.sampler() is not sampler
    np.testing.assert_array_equal(buffer.next_observations, [step.next_obs for step in given])


def test_floats_are_compared_bit_for_bit():
    buffer = ReplayBuffer(4, image(2, 1, 1, dtype=np.float32), ACTIONS, frame_stack=(2, 0))
    buffer.observations[0] = values = np.array([[[[-0.0]], [[np.nan]]]], np.float32)
    assert buffer.observations[0].tobytes() == values.tobytes()


ROWS, ENVS_OF_ROWS = np.array([5, 0, 5, -1]), np.array([1, 0, 0, 1])
KEYS = [
    *(3, -1, np.int64(2), slice(None, 4), slice(None, None, -2), slice(0), ..., None, [1, 4], np.arange(7) % 2 == 0),
    *((2, 1), (2, 1, 0, 0, 0), (slice(1, 3), 0), (..., 1), (ROWS, 0), (ROWS, ENVS_OF_ROWS, slice(None))),
    *((ROWS[:, None], ENVS_OF_ROWS), (ROWS, 0, slice(None), 2), (ROWS, ENVS_OF_ROWS, ENVS_OF_ROWS), np.eye(7, 2) > 0),
]


@pytest.mark.parametrize("options", [dict(frame_stack=(2, -1)), dict(optimize_memory_usage=True)], ids=str)
def test_what_stands_in_for_an_array_reads_and_writes_like_one(options):
    space = image(3, 5, 4)
    buffer, given = ReplayBuffer(14, space, ACTIONS, n_envs=2, **options), steps(space, 2, 0, {(3, 5, 4): (2, -1)})
    fill(buffer, given := list(itertools.islice(given, 7)), 7)
    virtual, array = buffer.next_observations, np.array([step.next_obs for step in given])
    for number, key in enumerate(KEYS):
        np.testing.assert_array_equal(virtual[key], array[key], strict=True)
        virtual[key] = array[key] = array[key] + number
        np.testing.assert_array_equal(virtual, array, strict=True)
    assert (virtual.shape, virtual.dtype, virtual.max()) == (array.shape, array.dtype, array.max())
    assert (virtual == array).all() and len(list(virtual)) == 7
    with pytest.raises(ValueError, match="read-only"):
        virtual[0][0] = 1
    with pytest.raises(TypeError, match="assigning to an index"):
        virtual += 1
    for key in (7, (np.array([0]), 2)):
        with pytest.raises(IndexError):
            virtual[key]

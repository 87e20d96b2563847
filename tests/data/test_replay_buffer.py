import copy
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers as peer

from canter import replay
from canter.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.data import memory
from canter.data.replay import pool
from canter.data.samples import ReplayBufferSamples
from tests.data.naive import ACTIONS, VECTOR, Naive, fill, image, sampling_step, seeded, steps

NESTED = spaces.Dict(
    count=spaces.Discrete(5),
    parts=spaces.Tuple([spaces.MultiBinary(3), spaces.Dict(pixels=image(4, 5, 6), half=image(3, dtype=np.float16))]),
    choices=spaces.MultiDiscrete([5, 5]),
)
SPACES = {
    "vector": (VECTOR, {}),
    "discrete": (spaces.Discrete(5), {}),
    "scalar": (spaces.Box(0, 5, (), np.float64), {}),
    "wide integers": (image(2, dtype=np.uint32), {}),
    "frames first": (image(4, 8, 8), {(4, 8, 8): (4, 0)}),
    "frames last": (image(5, 7, 6), {(5, 7, 6): (2, -1)}),
    "colour frames": (image(3, 4, 4, 3, dtype=np.float32), {(3, 4, 4, 3): (3, 0)}),
    "nested": (NESTED, {(4, 5, 6): (4, 0)}),
}


def make(name, rows, n_envs, **options):
    space, stacks = SPACES[name]
    frames = next(iter(stacks.values()), None)
    buffer = ReplayBuffer(rows * n_envs, space, ACTIONS, "cpu", n_envs, frame_stack=frames, **options)
    usable = rows - buffer.optimize_memory_usage
    naive = Naive(usable, buffer.n_steps, buffer.gamma, buffer.handle_timeout_termination)
    return seeded(buffer), naive, steps(space, n_envs, rows, stacks)


@pytest.mark.parametrize("name", SPACES)
@settings(max_examples=max(settings.default.max_examples // 2, 1))
@given(
    rows=st.integers(2, 9),
    n_envs=st.integers(1, 3),
    options=st.fixed_dictionaries(
        dict(
            n_steps=st.sampled_from([1, 2, 3, 12]),
            gamma=st.sampled_from([0.9, 0.0, 1.0]),
            optimize_memory_usage=st.booleans(),
            handle_timeout_termination=st.booleans(),
            prioritized=st.booleans(),
        )
    ),
    moves=st.lists(st.integers(1, 11) | st.sampled_from(["cut", "reset"]), min_size=2, max_size=6),
)
def test_every_stored_step_and_no_other_is_sampled_as_it_happened(name, rows, n_envs, options, moves):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "SPARE_BYTES", 0)  # so that pools have to grow
        buffer, naive, stream = make(name, rows, n_envs, **options)
    step, first = sampling_step("eager"), 0
    for move in moves:
        if move == "cut":
            buffer.end_episodes()
            naive.cut_after.add(len(naive.steps) - 1)
        elif move == "reset":
            buffer.reset()
            first = len(naive.steps)
        else:
            fill(buffer, stream, move, naive)
        stored = {(time, env) for time in naive.times() if time >= first for env in range(n_envs)}
        assert buffer.can_sample() == bool(stored)
        if stored:
            assert set(naive.check(buffer.sample(500))) == stored
            assert set(naive.check(step(buffer.sampler(), buffer.sampler_state(), 500))) == stored


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vector", {}),
        ("vector", dict(n_steps=3, optimize_memory_usage=True)),
        ("frames first", dict(n_steps=3, prioritized=True)),
        ("frames last", {}),
        ("discrete", dict(optimize_memory_usage=True)),
    ],
)
def test_one_native_program_samples_as_the_buffer_fills(name, options):
    buffer, naive, stream = make(name, 20, 2, **options)
    ours, eager, sampler = sampling_step(), sampling_step("eager"), buffer.sampler()
    for _ in range(12):
        fill(buffer, stream, 5, naive)
        buffer.gamma = naive.gamma = naive.gamma * 0.9
        assert buffer.sampler() is sampler
        batches = [step(sampler, buffer.sampler_state(), 32) for step in (ours, eager)]
        assert naive.check(batches[0]) == naive.check(batches[1])
    assert ours.recordings == 1 and not ours.outcome.program.aten_calls


def test_a_batch_size_in_constant_use_is_gathered_by_a_program_to_the_same_effect():
    buffer, naive, stream = make("nested", 20, 2, n_steps=2, optimize_memory_usage=True)
    buffer.attach(replay.Runtime("replay"), replay.Noise(0))
    for _ in range(36):
        fill(buffer, stream, 1, naive)
        naive.check(buffer.sample(8))
    assert buffer._reader.runtime.pieces()["_gather"].backend == "replay"


def test_sampling_is_uniform():
    buffer, naive, stream = make("vector", 6, 2, optimize_memory_usage=True)
    fill(buffer, stream, 9, naive)
    for batch in (buffer.sample(20_000), sampling_step("eager")(buffer.sampler(), buffer.sampler_state(), 20_000)):
        counts = np.unique(np.asarray(batch.actions), axis=0, return_counts=True)[1]
        assert len(counts) == 10 and np.abs(counts - 2000).max() < 170


@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(5), spaces.Dict(a=spaces.Discrete(5), b=image(2, 3, 3))])
@pytest.mark.parametrize("n_envs", [1, 3])
def test_arrays_are_those_of_the_peer(space, n_envs):
    name = "DictReplayBuffer" if isinstance(space, spaces.Dict) else "ReplayBuffer"
    actions = spaces.Box(0, 1e6, (2,), np.float64)
    ours, theirs = (cls(20, space, actions, "cpu", n_envs) for cls in (globals()[name], getattr(peer, name)))
    for buffer in (ours, theirs):
        fill(buffer, map(copy.deepcopy, steps(space, n_envs, 0)), 25)  # the peer reshapes what it is given
    for attribute in "buffer_size pos full obs_shape action_dim n_envs".split():  # noqa: SIM905
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    for attribute in "observations next_observations actions rewards dones timeouts".split():  # noqa: SIM905
        torch.testing.assert_close(getattr(ours, attribute), getattr(theirs, attribute), rtol=0, atol=0)
    if n_envs == 1:
        rows = np.array([3, 0, -1, 3])
        torch.testing.assert_close(tuple(ours._get_samples(rows)), tuple(theirs._get_samples(rows)))


@pytest.mark.parametrize("n_steps", [1, 4])
@pytest.mark.parametrize("normalised", [False, True])
def test_n_step_returns_are_those_of_the_peer(n_steps, normalised):
    env = VecNormalize(make_vec_env("Pendulum-v1"), clip_reward=0.5) if normalised else None
    if env:
        env.obs_rms.mean, env.ret_rms.var = np.array([1.0, 2.0, 3.0]), np.array(3.0)
    batches = []
    for cls in (NStepReplayBuffer, peer.NStepReplayBuffer):
        buffer = cls(30, VECTOR, ACTIONS, "cpu", n_steps=n_steps, gamma=0.9)
        fill(buffer, steps(VECTOR, 1, 0), 47)
        batches.append(tuple(buffer._get_samples(np.arange(30), env)))
    torch.testing.assert_close(*batches, check_dtype=False)


def test_n_steps_may_change_in_mid_run():
    buffer, naive, stream = make("vector", 20, 2)
    fill(buffer, stream, 30, naive)
    assert buffer.sample(4).discounts is None
    buffer.n_steps = naive.n_steps = 4
    naive.check(buffer.sample(100))
    buffer.n_steps = 0
    with pytest.raises(ValueError, match="n_steps"):
        buffer.sample(1)


@pytest.mark.parametrize("once", [False, True])
def test_arrays_that_are_edited_or_replaced_are_the_ones_sampled(once):
    space = spaces.Dict(a=VECTOR)
    buffer = DictReplayBuffer(6, space, ACTIONS, "cpu", optimize_memory_usage=once)
    step = sampling_step()

    def batch():
        return step(buffer.sampler(), buffer.sampler_state(), 8)

    buffer.full = True
    buffer.rewards[:] = 2
    assert (batch().rewards == 2).all()
    buffer.rewards = np.broadcast_to(np.float64(3), (6, 1))
    assert (batch().rewards == 3).all()
    buffer.observations["a"] = np.full((3, 1, 6), 4, np.float32).T
    assert (batch().observations["a"] == 4).all() and (batch().next_observations["a"] == 4 * once).all()
    buffer.dones = np.zeros(6)
    with pytest.raises(ValueError, match=r"dones must be \[time, 1"):
        buffer.sampler()


def test_batches_are_copies():
    buffer, _, stream = make("vector", 4, 1)
    fill(buffer, stream, 4)
    before = buffer.observations.copy()
    buffer.sample(8).observations.fill_(9)
    np.testing.assert_array_equal(buffer.observations, before)


def test_masks_are_those_of_the_first_and_the_last_step():
    buffer = seeded(ReplayBuffer(8, VECTOR, spaces.Discrete(9), "cpu", n_steps=3, masked=True))
    one_hot = np.eye(9, dtype=bool)[:, None]
    for time, step in zip(range(8), steps(VECTOR, 1, 0, ending=0)):
        masks = dict(action_masks=one_hot[time], next_action_masks=one_hot[time + 1])
        buffer.add(*step._replace(action=np.array([time])), **masks)
    for batch in (buffer.sample(50), sampling_step()(buffer.sampler(), buffer.sampler_state(), 50)):
        times = np.asarray(batch.actions)[:, 0]
        np.testing.assert_array_equal(batch.action_masks, one_hot[times, 0])
        np.testing.assert_array_equal(batch.next_action_masks, one_hot[np.minimum(times + 3, 8), 0])
    buffer.add(*step._replace(action=np.array([0])))
    assert buffer.action_masks[0].all() and buffer.next_action_masks[0].all()
    with pytest.raises(ValueError, match="masked=True"):
        ReplayBuffer(8, VECTOR, ACTIONS).add(*step, **masks)


@pytest.mark.parametrize(("name", "once"), [("vector", False), ("vector", True), ("frames first", True)])
def test_a_subclass_may_write_and_read_the_arrays_itself(name, once):
    class ByHand(ReplayBuffer):
        def add(self, obs, next_obs, action, reward, done, infos):
            self.observations[self.pos], self.next_observations[self.pos] = obs, next_obs
            self.actions[self.pos], self.rewards[self.pos], self.dones[self.pos] = action, reward, done
            self.pos += 1

        def _get_samples(self, batch_inds, env=None):
            arrays = self.observations, self.actions, self.next_observations, self.dones, self.rewards
            return ReplayBufferSamples(*[self.to_torch(array[batch_inds, 0, ...]) for array in arrays[:3]], *[
                self.to_torch(array[batch_inds]) for array in arrays[3:]
            ])  # fmt: skip

    buffer, naive, stream = make(name, 30, 1, optimize_memory_usage=once, handle_timeout_termination=False)
    buffer.__class__ = ByHand
    if name == "vector" and once:  # its `add` would have to write the following row
        del ByHand.add
    fill(buffer, stream, 25, naive)
    naive.check(buffer.sample(200))
    assert buffer.sampler() == "ByHand._get_samples is not the built-in one"
    buffer.n_steps = 2
    with pytest.raises(TypeError, match="no `discounts`"):
        buffer.sample(1)


def test_patched_methods_are_sampled_from_python_and_batches_go_to_the_device():
    buffer, _, stream = make("vector", 4, 1)
    fill(buffer, stream, 2)
    buffer._normalize_reward = lambda reward, env: reward * 0 + 7
    assert "_normalize_reward" in buffer.sampler() and (buffer.sample(3).rewards == 7).all()
    del buffer._normalize_reward
    buffer.device = torch.device("meta")
    assert type(buffer.sampler()) is not str and buffer.sample(3).rewards.is_meta


@pytest.mark.parametrize("prioritized", [False, True])
def test_an_empty_buffer_is_not_sampled(prioritized):
    buffer, _, _ = make("vector", 4, 1, prioritized=prioritized)
    for sample in (buffer.sample, lambda size: sampling_step("eager")(buffer.sampler(), buffer.sampler_state(), size)):
        with pytest.raises(ValueError, match="nothing to sample"):
            sample(4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(buffer_size=1, optimize_memory_usage=True), "at least 2"),
        (dict(n_steps=1.5), "n_steps"),
        (dict(gamma=-1), "gamma"),
        (dict(prioritized=True, eps=0), "eps > 0"),
        (dict(masked=True), "discrete actions"),
        (dict(frame_stack=2), "not 2 frames"),
        (dict(frame_stack={"x": 2}), "names"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer(**dict(buffer_size=8, observation_space=VECTOR, action_space=ACTIONS) | options)


def test_a_buffer_that_will_not_fit_warns(monkeypatch):
    assert memory.available_memory() > 0
    monkeypatch.setattr(memory, "available_memory", lambda: 10**8)
    with pytest.warns(UserWarning, match=r"takes 0\.28 GB when full, and 0\.10 GB"):
        ReplayBuffer(5000, image(4, 84, 84), ACTIONS)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ReplayBuffer(5000, image(4, 84, 84), ACTIONS, frame_stack=4)


@pytest.mark.parametrize("normalized", [False, True])
def test_batches_are_aligned_alike_however_often_the_buffer_has_been_sampled(normalized):
    class Doubling:
        normalize_obs = normalize_reward = staticmethod(lambda values: 2 * values)

    buffer = ReplayBuffer(9, VECTOR, ACTIONS, "cpu")
    fill(buffer, steps(VECTOR, 1, 0), 9)
    batches = [buffer.sample(7, Doubling if normalized else None) for _ in range(50)]
    assert not any(part.data_ptr() % 64 for batch in batches for part in batch[:5])

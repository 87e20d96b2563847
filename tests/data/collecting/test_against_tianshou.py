"""The same calls on Tianshou's collector and on ours give the same statistics, counters and stored steps."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.data import Collector, CollectStats, SequenceSummaryStats, VectorReplayBuffer
from tests import oracles
from tests.data.collecting.scripted import Script, choose, dummy, makers

ts = oracles.tianshou()
pytestmark = pytest.mark.filterwarnings("ignore:.*(n_step|n_episode)=")

scripts = st.lists(st.lists(st.integers(1, 6), min_size=1, max_size=3), min_size=1, max_size=4)
options = st.sampled_from([None, None, {"options": {"bonus": 8}}])
amounts = st.one_of(st.fixed_dictionaries({name: st.integers(1, 9)}) for name in ("n_step", "n_episode"))
further = st.fixed_dictionaries({"reset_before_collect": st.sampled_from([False] * 3 + [True])})
collects = st.builds(lambda a, b, c: ("collect", a | b | {"gym_reset_kwargs": c}), amounts, further, options)
resets = st.one_of(
    st.tuples(st.just("reset"), st.fixed_dictionaries({"reset_buffer": st.booleans(), "reset_stats": st.booleans()})),
    st.tuples(st.just("reset_env"), st.fixed_dictionaries({"gym_reset_kwargs": options})),
    st.tuples(st.just("reset_buffer"), st.fixed_dictionaries({"keep_statistics": st.booleans()})),
    st.tuples(st.just("reset_stat"), st.just({})),
)
calls = st.lists(st.one_of(collects, collects.map(tuple), resets), min_size=2, max_size=7)


class TheirScript(ts.policy.BasePolicy):
    def forward(self, batch, state=None, **kwargs):
        return ts.data.Batch(act=choose(batch.obs))

    def learn(self, batch):
        raise NotImplementedError


class ClearsAtResets(ts.data.Collector):
    """Tianshou's own adds the steps of an episode that a reset has abandoned to the next one."""

    def reset_env(self, gym_reset_kwargs=None):
        for ring in self.buffer.buffers:
            ring._ep_rew, ring._ep_len = 0.0, 0
        return super().reset_env(gym_reset_kwargs)


def twins(scripts, size=None, theirs=ClearsAtResets):
    sizes = size, len(scripts)
    envs = ts.env.DummyVectorEnv(makers(scripts))
    peer = theirs(TheirScript(action_space=envs.action_space[0]), envs, size and ts.data.VectorReplayBuffer(*sizes))
    return Collector(Script(), dummy(scripts), size and VectorReplayBuffer(*sizes)), peer


def assert_same_steps(ours, theirs):
    for key in ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next"):
        np.testing.assert_array_equal(getattr(ours, key), getattr(theirs, key), key, strict=True)
    for key in ("t", "env_id"):
        np.testing.assert_array_equal(ours.info[key], theirs.info[key])


def assert_same_stats(ours, theirs):
    ours, theirs = dataclasses.asdict(ours), dataclasses.asdict(theirs)
    assert list(ours) == list(theirs)
    for name in ours.keys() - {"collect_time", "collect_speed"}:
        np.testing.assert_equal(ours[name], theirs[name], name)


@settings(max_examples=3 * settings().max_examples)
@given(scripts, st.sampled_from([None, 7, 30, 200]), calls)
def test_any_sequence_of_calls_gives_what_tianshou_gives(scripts, size, calls):
    ours, peer = twins(scripts, size)
    for name, arguments in [("reset", {}), *calls]:
        got, expected = (getattr(collector, name)(**arguments) for collector in (ours, peer))
        if name == "collect":
            assert_same_stats(got, expected)
        elif expected is not None:
            np.testing.assert_array_equal(got[0], expected[0])
            assert got[1].tolist() == expected[1].tolist()
        assert (ours.collect_step, ours.collect_episode) == (peer.collect_step, peer.collect_episode)
        assert len(ours.buffer) == len(peer.buffer) and ours.buffer.maxsize == peer.buffer.maxsize
        np.testing.assert_array_equal(ours.buffer.sample_indices(0), peer.buffer.sample_indices(0))
        if len(peer.buffer):
            assert_same_steps(ours.buffer[:], peer.buffer[:])
    for name in ("taken", "resets"):
        assert ours.env.get_attr(name) == peer.env.get_env_attr(name)


@given(scripts, st.integers(4, 40), st.integers(1, 30))
def test_the_buffer_is_read_as_tianshous_is(scripts, size, n_step):
    ours, peer = twins(scripts, size)
    for collector in (ours, peer):
        collector.collect(n_step, reset_before_collect=True)
    ours, peer, indices = ours.buffer, peer.buffer, peer.buffer.sample_indices(0)
    assert_same_steps(ours, peer)
    for index in (int(indices[-1]), indices[::-1], indices[:1].tolist(), np.array([indices, indices])):
        assert_same_steps(ours[index], peer[index])
    for move in ("prev", "next"):
        np.testing.assert_array_equal(getattr(ours, move)(indices), getattr(peer, move)(indices))
    np.testing.assert_array_equal(ours.unfinished_index(), peer.unfinished_index())
    batch, drawn = ours.sample(1000)
    assert set(drawn) == set(indices)
    assert_same_steps(batch, peer[drawn])


def test_an_episode_that_a_reset_abandons_is_not_joined_to_the_next_as_it_is_in_tianshou():
    lengths, following = [], []
    for collector in twins([[5]], 20, theirs=ts.data.Collector):
        collector.collect(n_step=2, reset_before_collect=True)
        lengths += collector.collect(n_episode=1, reset_before_collect=True).lens.tolist()
        following.append(collector.buffer.next(1))
    assert (lengths, following) == ([5, 7], [1, 2])


@pytest.mark.parametrize("values", [[], [2.0], [1.5, -3.0, 4.0]])
def test_statistics_are_summed_up_and_printed_as_tianshous_are(values):
    arguments = np.array(values), np.abs(values), len(values), 7, 0.5, 14.0
    ours, theirs = (kind.with_autogenerated_stats(*arguments) for kind in (CollectStats, ts.data.CollectStats))
    assert_same_stats(ours, theirs)
    assert ours.pprints_asdict(["lens"]) == theirs.pprints_asdict(["lens"])
    summaries = (kind.from_sequence(values) for kind in (SequenceSummaryStats, ts.data.SequenceSummaryStats))
    assert vars(next(summaries)) == vars(next(summaries))

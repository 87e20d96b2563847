"""Uneven steps in a buffer whose columns advance together: none is lost, doubled, invented or wrongly chained."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import buffers as sb3_buffers

from canter.common.vec_env import VecFrameStack, VecNormalize
from canter.data import AsyncCollector, Collector, VectorReplayBuffer
from canter.data.replay import HerReplayBuffer, ReplayBuffer
from tests.data.collecting.scripted import SPACE, Goals, Script, Scripted, dummy, steps_in, taken

pytestmark = pytest.mark.filterwarnings("ignore:(With )?(n_step|n_episode)=")
ACTIONS = spaces.Discrete(3)

scripts = st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=4)
amounts = st.one_of(st.fixed_dictionaries({name: st.integers(1, 9)}) for name in ("n_step", "n_episode"))
calls = st.lists(st.tuples(amounts, st.sampled_from([False, False, True])), min_size=1, max_size=5)
kinds = st.sampled_from([Collector, AsyncCollector])
BUFFERS = {
    "plain": lambda width: ReplayBuffer(2000, SPACE, ACTIONS, "cpu", width),
    "once": lambda width: ReplayBuffer(2000, SPACE, ACTIONS, "cpu", width, optimize_memory_usage=True),
    "frames": lambda width: ReplayBuffer(2000, SPACE, ACTIONS, "cpu", width, frame_stack=3),
    "no timeouts": lambda width: ReplayBuffer(2000, SPACE, ACTIONS, "cpu", width, handle_timeout_termination=False),
    "sb3": lambda width: sb3_buffers.ReplayBuffer(2000, SPACE, ACTIONS, "cpu", width),
}


def run(collector, calls):
    collector.reset()
    for amount, resets in calls:
        collector.collect(**amount, reset_before_collect=resets)


def assert_holds_all_but(n_waiting, stored, real):
    assert len(set(stored)) == len(stored) == len(real) - n_waiting and set(stored) <= set(real)


@settings(max_examples=4 * settings().max_examples)
@given(scripts, st.integers(0, 4), st.sampled_from(list(BUFFERS)), kinds, calls)
def test_every_step_is_stored_once_above_its_true_successor(scripts, width, name, kind, calls):
    buffer = BUFFERS[name](width or len(scripts))
    run(collector := kind(Script(), dummy(scripts), buffer), calls)
    assert collector.n_waiting < buffer.n_envs
    assert_holds_all_but(collector.n_waiting, steps_in(buffer), taken(collector.env))
    for row, column in np.ndindex(buffer.size(), buffer.n_envs):
        env, episode, t = buffer.next_observations[row, column].astype(int)
        is_over = t == scripts[env][episode % len(scripts[env])]
        terminates = is_over and (episode % 2 == 0 or name == "no timeouts")
        assert buffer.dones[row, column] * (1 - buffer.timeouts[row, column]) == terminates


@settings(max_examples=2 * settings().max_examples)
@given(scripts, st.integers(0, 3), kinds, calls)
def test_hindsight_gets_each_episode_whole(scripts, width, kind, calls):
    env = dummy(scripts, Goals)
    buffer = HerReplayBuffer(2000, env.observation_space, ACTIONS, env, "cpu", width or len(scripts))
    run(collector := kind(Script(), env, buffer), calls)
    real = taken(env)
    assert_holds_all_but(collector.n_waiting, steps_in(buffer), real)
    places = buffer.observations["observation"]
    for row, column in np.argwhere(buffer.ep_length).tolist():
        name, episode, t = places[row, column].tolist()
        assert buffer.ep_start[row, column] == row - t
        assert buffer.ep_length[row, column] == sum(step[:2] == (name, episode) for step in real)


def test_n_step_returns_add_up_the_rewards_of_one_episode():
    buffer = ReplayBuffer(2000, SPACE, ACTIONS, "cpu", 2, n_steps=3, gamma=0.5)
    run(Collector(Script(), dummy([[2], [11], [5]]), buffer), [({"n_episode": 5}, False), ({"n_step": 12}, False)])
    batch, spans = buffer.sample(300), set()
    for obs, following, total in zip(batch.observations.numpy(), batch.next_observations.numpy(), batch.rewards):
        steps = range(int(obs[2]), int(following[2]))
        rewards = [t + 1 + (obs[0] + obs[1] + t) % 3 / 4 for t in steps]
        assert (obs[:2] == following[:2]).all() and total == pytest.approx(np.polyval(rewards[::-1], 0.5))
        spans.add(len(steps))
    assert spans == {1, 2, 3}


def test_a_long_call_writes_as_it_goes_and_even_steps_are_never_cut():
    buffer = BUFFERS["plain"](2)
    collector = Collector(Script(), dummy([[2], [5]]), buffer)
    collector.collect(n_episode=2, reset_before_collect=True)
    start, sizes, add = buffer.size(), set(), buffer.add
    buffer.add = lambda *step: (sizes.add(len(collector.env.envs[0].taken)), add(*step))
    collector.collect(n_step=1200)
    assert collector.n_waiting == 1 and len(sizes) == 2 and len(steps_in(buffer)) == 1206
    assert not (buffer.timeouts > buffer.dones)[start:].any()
    with pytest.warns(UserWarning, match="1 steps never reached"):
        collector.close()


def test_two_collectors_may_take_turns_on_one_buffer():
    envs, buffer = (
        [dummy([[9]], lambda _, *rest, name=name: Scripted(name, *rest)) for name in (0, 1)],
        BUFFERS["plain"](1),
    )
    collectors = [Collector(Script(), env, buffer) for env in envs]
    for turn, collector in enumerate(collectors * 2):
        collector.collect(n_step=2, reset_before_collect=turn < 2)
    assert steps_in(buffer) == taken(envs[0]) + taken(envs[1])


def test_emptying_the_buffer_drops_the_steps_that_wait_too():
    collector = Collector(Script(), dummy([[3]]), buffer := BUFFERS["plain"](2))
    collector.collect(n_episode=1, reset_before_collect=True)
    collector.reset_buffer()
    collector.collect(n_step=2)
    assert steps_in(buffer) == taken(collector.env)[3:]


@pytest.mark.parametrize("width", [1, 2])
def test_a_vector_buffer_can_be_moved_into_a_replay_buffer_and_stays_a_view_of_it(width):
    collector = Collector(Script(), dummy([[2], [7]]), vector := VectorReplayBuffer(100, 2))
    run(collector, [({"n_step": 6}, False), ({"n_episode": 3}, True)])
    if len(vector) % width:
        with pytest.warns(UserWarning, match="1 of 17 steps were left out"):
            vector.move_into(buffer := BUFFERS["once"](width))
    else:
        vector.move_into(buffer := BUFFERS["once"](width))
    collector.collect(n_step=4)
    assert_holds_all_but(width - 1, steps_in(buffer), taken(collector.env))
    batch = vector[:]
    assert sorted(map(tuple, np.c_[batch.obs, batch.act].tolist())) == steps_in(buffer)
    assert (batch.obs_next - batch.obs == [0, 0, 1]).all() and len(vector.sample(5)[0]) == 5


def test_buffers_that_could_not_be_right_are_refused():
    with pytest.raises(ValueError, match="Action spaces do not match"):
        Collector(Script(), dummy([[3]]), ReplayBuffer(9, SPACE, spaces.Discrete(2)))
    with pytest.raises(ValueError, match="would lose the last observation"):
        Collector(Script(), dummy([[3]]), sb3_buffers.ReplayBuffer(9, SPACE, ACTIONS, "cpu", 1, True, False))
    env = VecFrameStack(VecNormalize(dummy([[3]])), 2)
    with pytest.raises(ValueError, match="Make VecNormalize the outer wrapper"):
        Collector(Script(), env, ReplayBuffer(9, env.observation_space, ACTIONS)).collect(1, reset_before_collect=True)

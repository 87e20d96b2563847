"""What a collector promises of episodes, resets and environments of every kind."""

import itertools
import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common import vec_env as sb3_vec_env

from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize
from canter.data import BaseCollector, Collector, CollectStats, VectorReplayBuffer
from canter.envs.faults import BadStepError
from tests.data.collecting.scripted import Goals, Script, Scripted, dummy, makers, taken

pytestmark = pytest.mark.filterwarnings("ignore:(With )?(n_step|n_episode)=")


class Dealt(Scripted):
    """Each episode's length is the next in a deck that all the environments share, drawn at its first step."""

    def step(self, action):
        if self.t == 0:
            self.lengths = [next(self.deck)]
        return super().step(action)


@pytest.mark.parametrize("even_shares", [False, True])
@pytest.mark.parametrize(("n_envs", "n_episode"), [(3, 2), (2, 5), (3, 4)])
def test_the_mean_length_over_every_possible_draw_is_the_true_mean(n_envs, n_episode, even_shares):
    collector, means = Collector(Script(), dummy([[1]] * n_envs, Dealt), even_shares=even_shares), []
    for draw in itertools.product([1, 5], repeat=n_episode):
        collector.env.set_attr("deck", iter(draw))  # which would run out if one episode too many were begun
        stats = collector.collect(n_episode=n_episode, reset_before_collect=True)
        assert sorted(stats.lens) == sorted(draw) and stats.n_collected_steps == sum(draw)
        means.append(stats.lens_stat.mean)
    assert np.mean(means) == pytest.approx(3)


def test_even_shares_give_the_episodes_that_evaluate_policy_plays():
    scripts = [[1], [9, 2], [4]]
    stats = Collector(Script(), dummy(scripts), even_shares=True).collect(n_episode=7, reset_before_collect=True)
    returns, lengths = evaluate_policy(Script(), dummy(scripts), 7, return_episode_rewards=True, warn=False)
    assert (stats.returns.tolist(), stats.lens.tolist()) == (returns, lengths)


def test_nothing_is_reset_until_asked_and_collecting_before_that_says_so():
    collector = Collector(Script(), env := dummy([[3]]))
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        collector.collect(n_step=1)
    assert env.get_attr("resets") == [[]]
    collector.reset()
    env.envs[0].close = partial(setattr, env, "was_closed", True)
    collector.close()
    assert env.was_closed
    with pytest.raises(ValueError, match=r"call reset\(\) first"):
        collector.collect(n_step=1)


@pytest.mark.parametrize(
    "amounts",
    [{}, {"n_step": 0}, {"n_step": 2, "n_episode": 2}, {"n_episode": -1}, {"n_step": 1.5}, {"n_step": "3"}],
    ids=str,
)
def test_an_amount_that_makes_no_sense_is_refused_before_anything_is_reset(amounts):
    with pytest.raises(ValueError, match="Exactly one of n_step and n_episode"):
        Collector(Script(), env := dummy([[3]])).collect(**amounts, reset_before_collect=True)
    assert env.get_attr("resets") == [[]]


def test_amounts_that_do_not_suit_the_number_of_environments_warn():
    collector = Collector(Script(), dummy([[3]] * 3))
    with pytest.warns(UserWarning, match="rounded up to a multiple of the 3"):
        assert collector.collect(n_step=4.0, reset_before_collect=True).n_collected_steps == 6
    with pytest.warns(UserWarning, match="some of the 3 environments do not play"):
        assert collector.collect(n_episode=2).n_collected_episodes == 2


def test_a_seed_is_used_once_and_differs_between_environments():
    collector = Collector(Script(), env := dummy([[1], [1]]))
    collector.collect(n_episode=2, reset_before_collect=True, gym_reset_kwargs={"seed": 7})
    assert [[seed for seed, _ in resets] for resets in env.get_attr("resets")] == [[7, None, None], [8, None, None]]
    with pytest.warns(UserWarning, match="only with reset_before_collect"):
        collector.collect(n_step=2, gym_reset_kwargs={"seed": 7})
    with pytest.raises(TypeError, match="'level'"):
        collector.reset(gym_reset_kwargs={"level": 2})


def test_each_step_is_rendered_and_timed():
    env, frames = dummy([[3]]), []
    env.render = lambda: frames.append(len(taken(env)))
    collector = Collector(Script(), env)
    stats = collector.collect(n_step=3, render=0.01, reset_before_collect=True)
    assert frames == [1, 2, 3] and collector.collect_time == stats.collect_time >= 0.03
    assert stats.collect_speed == 3 / stats.collect_time


SCRIPTS = [[2], [5, 1], [3]]


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [SyncVectorEnv, partial(AsyncVectorEnv, context="fork"), sb3_vec_env.DummyVecEnv],
    ids=["sync", "async", "sb3"],
)
def test_other_vector_environments_give_the_same_steps_even_if_they_cannot_rest(make):
    both = [Collector(Script(), kind(makers(SCRIPTS)), VectorReplayBuffer(90, 3)) for kind in (make, DummyVecEnv)]
    got, expected = (collector.collect(n_episode=7, reset_before_collect=True) for collector in both)
    both[0].close()
    assert got.returns.tolist() == expected.returns.tolist() and got.n_collected_steps == expected.lens.sum()
    for key in ("obs", "act", "rew", "terminated", "truncated", "obs_next"):
        np.testing.assert_array_equal(both[0].buffer[:][key], both[1].buffer[:][key])


def test_options_that_cannot_reach_every_reset_warn():
    collector = Collector(Script(), sb3_vec_env.DummyVecEnv(makers(SCRIPTS)))
    with pytest.warns(UserWarning, match="the reset after each episode gets no options"):
        collector.collect(n_step=3, reset_before_collect=True, gym_reset_kwargs={"options": {"bonus": 1}})


def test_an_id_or_a_single_environment_is_wrapped_without_a_trace_in_the_infos():
    for env in ("CartPole-v1", gym.make("CartPole-v1")):
        collector = Collector(Script(), env, VectorReplayBuffer(500, 1))
        stats = collector.collect(n_episode=2, random=True, reset_before_collect=True)
        assert stats.returns.tolist() == stats.lens.tolist() and len(collector.buffer) == stats.lens.sum()
        assert list(collector.buffer[:].info.keys()) == ["env_id"]


def test_wrappers_see_only_the_environments_that_step():
    env = VecNormalize(VecFrameStack(VecMonitor(dummy([[1], [6]])), 2), gamma=0.5)
    collector = Collector(Script(), env, VectorReplayBuffer(40, 2))
    collector.reset()
    collector.reset_env = lambda _: None  # so that what the wrappers have made of the steps can be seen
    stats = collector.collect(n_episode=2)
    steps = collector.buffer[:]
    assert stats.returns.tolist() == [steps.rew[0], steps.rew[1:].sum()] and steps.info.episode.l.tolist()[-1] == 6
    assert steps.obs_next[-1].tolist() == [1, 0, 5, 1, 0, 6]
    firsts = [[0, 0, 0, name, episode, 0] for name in (0, 1) for episode in (0, 1)]
    np.testing.assert_allclose(env.obs_rms.mean, np.mean([*firsts, *steps.obs_next[~steps.done]], axis=0), atol=1e-3)
    discounted = [steps.rew[0], *itertools.accumulate(steps.rew[1:], lambda total, reward: total / 2 + reward)]
    assert env.ret_rms.mean == pytest.approx(np.mean(discounted), abs=1e-3)
    assert env.episode_lengths.tolist() == [0, 0] and env.stacked_obs.stacked_obs[0].tolist() == firsts[1]


def test_returns_are_from_before_every_vec_normalize():
    plain, scaled = dummy([[4], [2]]), VecNormalize(dummy([[4], [2]]), norm_obs=False)
    returns = [
        Collector(Script(), env).collect(n_episode=3, reset_before_collect=True).returns.tolist()
        for env in (plain, VecNormalize(scaled, norm_obs=False))
    ]
    assert returns[0] == returns[1]


def test_a_stack_of_scaled_frames_is_stored_as_the_policy_saw_it():
    collector = Collector(Script(), VecFrameStack(VecNormalize(dummy([[4]])), 2), VectorReplayBuffer(9, 1))
    first, _ = collector.reset()
    stats = collector.collect(n_episode=1)
    np.testing.assert_array_equal(collector.buffer.obs[0], first[0])
    assert stats.returns[0] == 10 + collector.buffer[:].act.sum() / 4


def use_directly(env):
    env.step(np.zeros(1, int))


def use_in_another_collector(env):
    Collector(Script(), env.envs[0]).collect(n_step=1, reset_before_collect=True)


def use_in_an_evaluation(env):
    evaluate_policy(Script(), env.envs[0], 1, warn=False)


@pytest.mark.parametrize("use", [use_directly, use_in_another_collector, use_in_an_evaluation])
def test_new_episodes_start_if_somebody_else_has_used_the_environment(use):
    collector = Collector(Script(), dummy([[9]]), buffer := VectorReplayBuffer(9, 1))
    collector.collect(n_step=2, reset_before_collect=True)
    use(collector.env)
    collector.collect(n_step=2)
    assert buffer[:].obs[:, 2].tolist() == [0, 1, 0, 1] and buffer[:].obs_next[:, 2].tolist() == [1, 2, 1, 2]
    assert buffer.next([0, 1, 2]).tolist() == [1, 1, 3]


class Spoilt(Scripted):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.nan if (self.episode, self.t) == (0, 3) else reward, *rest


def test_a_bad_step_is_not_stored_and_those_before_it_are():
    collector = Collector(Script(), dummy([[9]], Spoilt), buffer := VectorReplayBuffer(9, 1))
    with pytest.raises(BadStepError, match="env 0 returned a NaN reward at step 3"):
        collector.collect(n_step=5, reset_before_collect=True)
    assert collector.collect_step == len(buffer) == 2
    collector.collect(n_step=1)
    assert buffer[:].obs.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0]] and buffer.next(1) == 1


def test_another_buffer_may_be_assigned_and_the_episodes_go_on():
    collector = Collector(Script(), dummy([[4]]))
    collector.collect(n_step=3, reset_before_collect=True)
    collector.buffer = VectorReplayBuffer(9, 1)
    assert collector.collect(n_step=2).lens.tolist() == [4]
    assert [step.obs.tolist() for step in collector.buffer] == [[0, 0, 3], [0, 1, 0]]


def test_a_call_longer_than_the_buffer_leaves_the_latest_steps_in_order():
    collector = Collector(Script(), dummy([[1000], [7]]), buffer := VectorReplayBuffer(600, 2))
    collector.collect(n_step=1400, reset_before_collect=True)
    steps = buffer[:]
    assert steps.obs[:300, 2].tolist() == [*range(400, 700)] and steps.info.t[300:].tolist() == [
        t % 7 + 1 for t in range(400, 700)
    ]
    assert len(pickle.loads(pickle.dumps(buffer))[-5:]) == 5


def test_any_rows_have_every_key_of_the_infos():
    class Telling(Scripted):
        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info | ({"score": {"total": 2.5}} if self.t == 3 else {})

    buffer = VectorReplayBuffer(8, 1)
    Collector(Script(), dummy([[3]], Telling), buffer).collect(n_step=4, reset_before_collect=True)
    assert buffer[:].info.score.total.tolist() == [0, 0, 2.5, 0]
    for index in (0, 2, [0, 1], [7], []):
        assert buffer[index].info == buffer.info[index]


def test_an_assignment_that_would_not_reach_the_buffer_is_refused():
    buffer = VectorReplayBuffer(8, 1)
    assert buffer.next(0) == buffer.prev(0) == 0
    Collector(Script(), dummy([[3]], Goals), buffer).collect(n_step=4, reset_before_collect=True)
    with pytest.raises(AttributeError, match="Only a collector writes"):
        buffer.rew = buffer.rew * 2
    for column in (buffer.rew, buffer.obs.observation, buffer.info.t):
        with pytest.raises(ValueError, match="read-only"):
            column[0] = 1


def test_a_subclass_of_the_base_gets_checked_arguments_and_the_resets():
    class Counting(BaseCollector):
        def _collect(self, n_step=None, n_episode=None, random=False, render=None, gym_reset_kwargs=None):
            return CollectStats.with_autogenerated_stats([], [], n_collected_steps=n_step)

    collector = Counting(Script(), dummy([[4]]))
    assert collector.collect(1e3, reset_before_collect=True).n_collected_steps == 1000
    assert len(collector.env.get_attr("resets")[0]) == 1


def test_what_cannot_be_a_policy_or_a_buffer_is_refused():
    with pytest.raises(TypeError, match="`predict`"):
        Collector("MlpPolicy", dummy(SCRIPTS))
    with pytest.raises(TypeError, match=r"not a builtins\.list"):
        Collector(Script(), dummy(SCRIPTS), [])
    with pytest.raises(ValueError, match="too few for 3 environments"):
        Collector(Script(), dummy(SCRIPTS), VectorReplayBuffer(10, 2))
    with pytest.raises(IndexError, match="below 12"):
        VectorReplayBuffer(10, 3)[12]

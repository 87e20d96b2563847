import copy

import numpy as np
import pytest
import stable_baselines3
from gymnasium import spaces
from stable_baselines3.common import buffers as peer

from canter.common.buffers import DictReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer, ReplayBuffer
from canter.common.vec_env import DummyVecEnv
from canter.data.replay import make_replay_buffer
from canter.her import HerReplayBuffer
from tests.data import test_frames, test_her, test_replay_buffer
from tests.data.naive import ACTIONS, VECTOR, Naive, fill, seeded, steps


def make(cls=None, space=VECTOR, actions=ACTIONS, **options):
    defaults = dict(env=None, device="cpu", n_envs=1, optimize_memory_usage=False, n_steps=1, gamma=0.9, kwargs={})
    return make_replay_buffer(cls, 20, space, actions, **defaults | dict(prioritized=False, masked=False) | options)


class Strict(ReplayBuffer):
    def __init__(self, buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage):
        super().__init__(buffer_size, observation_space, action_space, device, n_envs, optimize_memory_usage)


class Swallowing(ReplayBuffer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args)


class OldAdd(ReplayBuffer):
    def add(self, obs, next_obs, action, reward, done, infos):
        super().add(obs, next_obs, action, reward, done, infos)


def test_the_default_class_suits_the_options():
    assert type(make()) is ReplayBuffer and type(make(prioritized=True)) is PrioritizedReplayBuffer
    assert type(buffer := make(n_steps=2)) is NStepReplayBuffer and (buffer.n_steps, buffer.gamma) == (2, 0.9)
    buffer = make(None, test_her.SPACE, spaces.Discrete(2), n_steps=2, prioritized=True, masked=True)
    assert type(buffer) is DictReplayBuffer and buffer.n_steps == 2 and buffer.prioritized and buffer.masked
    buffer = make(NStepReplayBuffer, n_steps=2, kwargs=dict(n_steps=4, gamma=0.5))
    assert (buffer.n_steps, buffer.gamma) == (4, 0.5)


def test_frames_are_shared_where_the_class_allows_it():
    env = test_frames.ENVS["last"]()
    for cls, kwargs, plain in [(None, {}, 0), (OldAdd, {}, 0), (Strict, {}, 1), (None, {"frame_stack": None}, 1)]:
        assert isinstance(make(cls, env.observation_space, env=env, kwargs=kwargs).observations, np.ndarray) == plain


@pytest.mark.parametrize("cls", [Strict, Swallowing, peer.ReplayBuffer])
@pytest.mark.parametrize("option", [dict(n_steps=2), dict(prioritized=True), dict(masked=True)], ids=str)
def test_a_class_that_cannot_honour_an_option_is_refused(cls, option):
    make(cls)
    with pytest.raises(TypeError, match=f"{cls.__name__} cannot honour"):
        make(cls, actions=spaces.Discrete(2), **option)


def test_an_add_with_no_masks_is_refused():
    with pytest.raises(TypeError, match="its add has no `action_masks`"):
        make(OldAdd, actions=spaces.Discrete(2), masked=True)


def test_a_subclass_keeps_the_names_that_it_uses_for_itself():
    class Own(ReplayBuffer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.n_steps, self.gamma, self.priorities, self.action_masks = 5, 0.5, [], np.zeros((20, 1, 2))

    buffer, naive = make(Own), Naive(20)
    fill(buffer, steps(VECTOR, 1, 0), 10, naive)
    naive.check(buffer.sample(50))
    assert buffer.gamma == 0.5 and not buffer.action_masks.any()


@pytest.mark.parametrize("cls", [HerReplayBuffer, stable_baselines3.HerReplayBuffer])
def test_hindsight_of_either_library_gets_the_env_and_has_the_interface(cls):
    env = DummyVecEnv([test_her.Distance])
    buffer = make(cls, test_her.SPACE, env=env)
    fill(buffer, test_her.goal_steps(1, ending=0), 3)
    assert buffer.env is env and isinstance(buffer.sampler(), str) and not buffer.can_sample()
    twin = copy.deepcopy(buffer)
    twin.end_episodes()
    assert twin.can_sample() and not buffer.can_sample()
    buffer.end_episodes()
    assert not buffer.sample(20).dones.any()


def test_the_peers_n_step_buffer_gets_its_options():
    buffer = make(peer.NStepReplayBuffer, n_steps=5)
    assert (buffer.n_steps, buffer.gamma) == (5, 0.9)


@pytest.mark.parametrize(("before", "after", "count"), [(1, 3, 9), (3, 1, 30), (2, 3, 16), (2, 1, 0)])
@pytest.mark.parametrize(("name", "once"), [("vector", False), ("nested", True)])
def test_steps_are_dealt_out_to_another_number_of_environments(before, after, count, name, once):
    old, naive, stream = test_replay_buffer.make(name, 12, before, optimize_memory_usage=once, prioritized=True)
    fill(old, stream, count, naive)
    old.update_priorities(np.arange(12 * before), np.arange(12 * before) / 20 + 1)
    new = old.regrouped(after)
    assert new.n_envs == after and new.can_sample() == bool(count)
    if count:
        batch = new.sample(2000)
        places = naive.check(batch)
        assert len(set(places)) >= len(naive.times()) * before - 2 * after + 1
        expected = [old.get_priorities()[time % 12, env] for time, env in places[::40]]
        assert new.get_priorities().ravel()[batch.indices[::40]].tolist() == expected
        new.n_steps, new.gamma = 2, 0.5
        batch = new.sample(200)
        for (time, env), reward, discount in zip(batch.actions.int().tolist(), batch.rewards, batch.discounts):
            naive.n_steps, naive.gamma = 1 + int(discount < 0.5), 0.5
            assert reward.item() == pytest.approx(naive.transition(time, env).rewards, abs=1e-5)


def test_regrouped_hindsight_keeps_goals_within_episodes():
    old = test_her.make(20, 2, copy_info_dict=True)
    fill(old, test_her.goal_steps(2), 33)
    batch = seeded(old.regrouped(3)).sample(500)
    rows = zip(batch.actions[100:].int().tolist(), batch.observations["desired_goal"][100:].int().tolist())
    for ((time, env), (goal, goal_env)), reward in zip(rows, batch.rewards[100:]):
        assert env == goal_env and time <= goal and not old.dones[np.arange(time, goal) % 20, env].any()
        assert reward.item() == pytest.approx(time - goal + time / 100, abs=1e-5)
    old.mine = np.zeros((20, 2))
    with pytest.raises(ValueError, match="`mine` cannot be rearranged"):
        old.regrouped(1)

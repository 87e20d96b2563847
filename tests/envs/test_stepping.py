"""What DummyVecEnv and SubprocVecEnv both promise."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import env_util as peer

from canter.common.env_util import make_vec_env
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv
from canter.envs.structure import stack
from tests.envs.samples import MIXED, NESTED, Clock, Sampler, assert_close, run

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.fixture(params=[DummyVecEnv, partial(SubprocVecEnv, start_method="fork")], ids=["dummy", "subproc"])
def vectorize(request):
    made = []

    def make(env_fns):
        made.append(request.param(env_fns))
        return made[-1]

    yield make
    for venv in made:
        venv.close()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_seeded_run_is_the_peers(vectorize, env_id):
    settings = dict(n_envs=2, env_kwargs={"max_episode_steps": 15})
    ours, theirs = make_vec_env(env_id, vec_env_cls=vectorize, **settings), peer.make_vec_env(env_id, **settings)
    found, expected = run(ours, 50), run(theirs, 50)
    assert_close(found, expected)
    assert [part.dtype for part in found[-1][:3]] == [part.dtype for part in expected[-1][:3]]


def test_results_outlive_an_env_that_reuses_its_array_and_info(vectorize):
    _, *steps = run(vectorize([lambda: Monitor(Clock())]), 4)
    observations, rewards, dones, infos = (np.concatenate(column).tolist() for column in zip(*steps))
    assert observations == [[1, 1], [1, 2], [2, 0], [2, 1]]
    assert rewards == [1, 2, 3, 1]
    assert dones == [info["TimeLimit.truncated"] for info in infos] == [False, False, True, False]
    assert [info["now"].tolist() for info in infos] == [[1, 1], [1, 2], [1, 3], [2, 1]]
    assert infos[2]["terminal_observation"].tolist() == [1, 3]
    assert infos[2]["episode"] == {"r": 6, "l": 3}
    assert infos[3].keys() == {"now", "TimeLimit.truncated"}


def test_termination_wins_over_a_time_limit_in_the_same_step(vectorize):
    _, _, dones, infos = run(vectorize([lambda: gym.wrappers.TimeLimit(Clock(terminates=True), 3)]), 3)[-1]
    assert dones[0] and infos[0]["TimeLimit.truncated"] is False


@pytest.mark.parametrize("batched", [True, False])
def test_nested_observations_and_actions_get_through(vectorize, batched):
    venv = vectorize([partial(Sampler, length=1)] * 2)
    venv.reset()
    actions = [MIXED.sample(), MIXED.sample()]
    observations, _, _, infos = venv.step(stack(MIXED, actions) if batched else actions)
    shown = venv.get_attr("shown")
    assert_close(venv.get_attr("action"), actions)
    assert_close(observations, stack(NESTED, [each[2] for each in shown]))
    assert_close([info["terminal_observation"] for info in infos], [each[1] for each in shown])


def test_leaves_without_a_shape_come_as_objects(vectorize):
    venv = vectorize([partial(Sampler, spaces.Dict(mission=spaces.Text(9), x=spaces.Discrete(4)))] * 2)
    assert venv.reset()["mission"].tolist() == [shown[0]["mission"] for shown in venv.get_attr("shown")]


def test_seeds_and_options_apply_to_the_next_reset_only(vectorize):
    venv = vectorize([Clock] * 2)
    assert venv.seed(7) == [7, 8]
    venv.set_options([{"level": 1}, {"level": 2}])
    venv.reset()
    assert venv.get_attr("np_random_seed") == [7, 8]
    assert venv.get_attr("options") == [{"level": 1}, {"level": 2}]
    venv.reset()
    assert venv.get_attr("options") == [None, None]
    assert venv.reset_infos[1]["now"].tolist() == [2, 0]


def test_attributes_and_methods_reach_the_chosen_envs(vectorize):
    venv = vectorize([Clock, lambda: Monitor(Clock(5))])
    venv.set_attr("rule", lambda x: x + 1, indices=-1)
    assert venv.env_method("rule", 4, indices=[1, 1]) == [5, 5]
    assert venv.has_attr("length") and not venv.has_attr("rule")
    with pytest.raises(AttributeError, match="rule"):
        venv.get_attr("rule")
    assert venv.get_attr("length") == [3, 5]
    assert venv.env_is_wrapped(Monitor) == [False, True]


class FourValues(Clock):
    def step(self, action):
        return self.now, 0.0, False, {}


class BareReset(Clock):
    def reset(self, **_):
        return self.now


class SeedlessReset(Clock):
    def reset(self):
        return self.now, {}


class WouldBroadcast(Clock):
    def observe(self):
        return self.now[:1], {}


class LacksKey(Sampler):
    def observe(self):
        return {"arm": super().observe()["arm"]}


@pytest.mark.parametrize("wrap", [lambda env: env, Monitor], ids=["bare", "monitored"])
@pytest.mark.parametrize(
    "kind, cause",
    [
        (FourValues, "4 values.*terminated, truncated"),
        (BareReset, r"\(observation, info\)"),
        (SeedlessReset, "old-style reset"),
        (WouldBroadcast, r"shape is \(1,\).*\(2,\)"),
        (LacksKey, "speed"),
    ],
)
def test_a_breach_of_contract_names_the_env_and_the_cause(vectorize, wrap, kind, cause):
    with pytest.raises((ValueError, TypeError), match=f"{kind.__name__}.*{cause}"):
        run(vectorize([lambda: wrap(kind())]), 1)


def test_one_instance_cannot_be_two_envs():
    env = Clock()
    with pytest.raises(ValueError, match="same instance"):
        DummyVecEnv([lambda: env] * 2)


def test_step_goes_through_a_subclasss_halves():
    class Doubling(DummyVecEnv):
        def step_async(self, actions):
            self.saw = actions
            super().step_async(actions)

        def step_wait(self):
            _, rewards, dones, infos = super().step_wait()
            return self.buf_obs[None] * 2, rewards, dones, infos

    venv = Doubling([Clock])
    venv.reset()
    assert venv.step([1])[0].tolist() == [[2, 2]]
    assert venv.saw == [1]

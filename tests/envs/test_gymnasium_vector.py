from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize
from canter.envs.adapt import as_vec_env
from canter.envs.structure import stack
from tests.envs.samples import MIXED, Clock, FreshClock, Sampler, assert_close, run

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
CLOCKS = [partial(FreshClock, 2), partial(FreshClock, 3, terminates=True), partial(FreshClock, 6)]
KINDS = {
    "sync": SyncVectorEnv,
    "wrapped sync": lambda *args, **kwargs: VectorWrapper(SyncVectorEnv(*args, **kwargs)),
    "async": AsyncVectorEnv,
    "recording": lambda *args, **kwargs: wrappers.RecordEpisodeStatistics(SyncVectorEnv(*args, **kwargs)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_behaves_as_a_dummy_vec_env(kind, mode):
    venv, reference = as_vec_env(KINDS[kind](CLOCKS, autoreset_mode=mode)), VecMonitor(DummyVecEnv(CLOCKS))
    assert_close(run(venv, 13), run(reference, 13))
    assert venv.get_attr("steps_taken") == [13] * 3
    assert venv.reset_infos == reference.reset_infos
    venv.close()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_get_through(mode):
    envs = [partial(Sampler, length=1), partial(Sampler, length=2)]
    actions = stack(MIXED, [MIXED.sample(), MIXED.sample()])
    results = []
    for venv in (
        as_vec_env(AsyncVectorEnv(envs, autoreset_mode=mode), monitor_wrapper=False),
        as_vec_env(DummyVecEnv(envs)),
    ):
        venv.seed(3)
        results.append([venv.reset(), venv.step(actions), venv.step(actions), venv.get_attr("action")])
        venv.close()
    assert_close(*results)


def test_native_cart_poles_make_only_real_transitions():
    venv = as_vec_env(gym.make_vec("CartPole-v1", 4, max_episode_steps=20))
    physics = gym.make("CartPole-v1").unwrapped
    venv.seed(0)
    before, ages, ends = venv.reset(), np.zeros(4, int), set()
    for actions in np.random.default_rng(0).integers(2, size=(150, 4)):
        after, rewards, dones, infos = venv.step(actions)
        ages += 1
        for i, info in enumerate(infos):
            physics.state, physics.steps_beyond_terminated = before[i].astype(float), None
            expected, _, fell, _, _ = physics.step(actions[i])
            assert_close(info.get("terminal_observation", after[i]), expected)
            assert (rewards[i], dones[i]) == (1, fell or ages[i] == 20)
            if dones[i]:
                assert info["episode"]["l"] == ages[i] and np.abs(after[i]).max() <= 0.05
                ends.add((fell, info["TimeLimit.truncated"]))
        before, ages = after, ages * ~dones
    assert ends == {(True, False), (False, True)}


class Counters(VectorEnv):
    """A natively vectorised env in next-step mode, whose env i ends after i + 2 steps."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    num_envs = 2
    single_observation_space, single_action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def __init__(self, knows_masks):
        self.knows_masks, self.counts = knows_masks, np.zeros(2, int)

    def reset(self, *, seed=None, options=None):
        self.counts[options["reset_mask"] if options and self.knows_masks else slice(None)] = 0
        return self.counts, {}

    def step(self, actions):
        self.counts += 1
        return self.counts, np.ones(2), self.counts >= [2, 3], np.zeros(2, bool), {}


def test_another_native_env_must_honour_the_mask():
    assert [step[0].tolist() for step in run(as_vec_env(Counters(True)), 4)[1:]] == [[1, 1], [0, 2], [1, 0], [0, 1]]
    with pytest.raises(ValueError, match=r"reset_mask.*vectorization_mode='sync'"):
        run(as_vec_env(Counters(False)), 4)


@pytest.mark.parametrize(
    "make, way_out",
    [
        (lambda: AsyncVectorEnv(CLOCKS, shared_memory=False), "shared_memory=True"),
        (lambda: wrappers.NormalizeObservation(SyncVectorEnv(CLOCKS)), "VecNormalize"),
        (lambda: wrappers.NormalizeReward(SyncVectorEnv(CLOCKS)), "VecNormalize"),
    ],
)
def test_what_cannot_be_adapted_is_refused_with_a_way_out(make, way_out):
    env = make()
    with pytest.raises(ValueError, match=way_out):
        as_vec_env(env)
    env.close()


def test_wrappers_take_a_vector_env_and_report_unscaled_returns():
    for wrapper in (VecNormalize, VecMonitor):
        assert run(wrapper(SyncVectorEnv([Clock])), 3)[-1][3][0]["episode"] == {"r": 6, "l": 3}


def test_async_workers_can_be_asked_and_survive_a_wrong_question():
    venv = as_vec_env(AsyncVectorEnv([FreshClock, lambda: Monitor(FreshClock())]))
    assert not venv.has_attr("colour")
    venv.set_attr("colour", "red")
    assert venv.get_attr("colour", 1) == ["red"]
    assert venv.env_is_wrapped(Monitor) == [False, True]
    with pytest.raises(NotImplementedError, match="indices"):
        venv.env_method("observe", indices=0)
    venv.close()

"""VecNormalize under the options of other libraries, against Gymnasium's wrappers and Tianshou's."""

import pickle
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from stable_baselines3.common import vec_env as peer

from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize, sync_envs_normalization
from canter.envs.partial import PartialStepper
from canter.envs.resume import capture_env, restore_env
from canter.envs.sealed import runs_no_user_code
from canter.foreign import write_statistics
from tests import oracles
from tests.envs.samples import Sampler, assert_close, run

CLEANRL = dict(norm_scope="per_env", norm_obs_counts_final=True, norm_reward="reset_on_terminal")
TIANSHOU = dict(norm_obs_counts_final=True, epsilon=2.0**-23, norm_init_count=0, norm_reward="none")


class Wander(gym.Env):
    """Each has a mean and a length of its own. Episodes end by turns in termination, truncation and both."""

    observation_space, action_space = spaces.Box(-99, 99, (3,)), spaces.Discrete(2)

    def __init__(self, number):
        self.number, self.episode = number, 0

    def observe(self):
        return self.np_random.normal(3 * self.number, 1 + self.number, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.episode = 0, self.episode + 1
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        is_over, way = self.t == 3 + self.number, self.episode % 3
        return self.observe(), self.np_random.normal(self.number, 2), is_over and way > 0, is_over and way < 2, {}


def wanderers(count, vec_env=DummyVecEnv, **options):
    return VecNormalize(vec_env([partial(Wander, number) for number in range(count)]), **options)


def gymnasiums(number):
    env = NormalizeObservation(Wander(number))
    env.obs_rms.mean, env.obs_rms.var = np.zeros(3), np.ones(3)  # in float64, as CleanRL's release of it has them
    return NormalizeReward(env)


def assert_steps_as(env, index, first, steps):
    assert_close(first[index], env.reset(seed=index)[0].clip(-10, 10))
    for observations, rewards, dones, infos in steps:
        seen, reward, *ends, _ = env.step(0)
        if any(ends):
            assert_close(infos[index]["terminal_observation"], seen.clip(-10, 10))
            seen = env.reset()[0]
        assert_close((observations[index], rewards[index]), (seen.clip(-10, 10), np.clip(reward, -10, 10)))
        assert dones[index] == any(ends)


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("reset_after_done", [10, 0, 4.026272, -2.076456, 0.983542, 2.046734]),
        ("reset_on_terminal", [10, 0, 2.278388, -0.742010, 0.379598, 0.831637]),
        ("none", [1, 0, 2, -1, 0.5, 1]),
    ],
)
def test_the_rewards_of_a_truncated_and_a_terminated_episode(way, expected):
    env, script = Wander(0), iter(enumerate([1, 0, 2, -1, 0.5, 1]))
    env.step = lambda _: next((env.observe(), reward, t == 3, t == 1, {}) for t, reward in script)
    steps = run(VecNormalize(DummyVecEnv([lambda: env]), gamma=0.9, norm_reward=way), 6)[1:]
    np.testing.assert_allclose([step[1][0] for step in steps], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("count", "vec_env"), [(1, DummyVecEnv), (3, DummyVecEnv), (2, SubprocVecEnv)])
def test_cleanrls_options_are_gymnasiums_wrappers_on_each_environment(count, vec_env):
    venv = wanderers(count, partial(vec_env, start_method="fork") if vec_env is SubprocVecEnv else vec_env, **CLEANRL)
    first, *steps = run(venv, 40)
    venv.close()
    for index in range(count):
        assert_steps_as(gymnasiums(index), index, first, steps)


def test_environments_that_step_apart_learn_only_from_their_own_steps():
    venv = wanderers(3, **CLEANRL)
    (first,), stepper, rng = run(venv, 0), PartialStepper(venv), np.random.default_rng(0)
    turns = [sorted(rng.choice(3, rng.integers(1, 4), replace=False).tolist()) for _ in range(30)]
    steps = [stepper.step(np.zeros(3, int), playing, True, None) for playing in turns]
    for index in range(3):
        assert_steps_as(gymnasiums(index), index, first, [one for one, turn in zip(steps, turns) if index in turn])
    assert venv.ret_rms.count == pytest.approx(sum(map(len, turns)) + 1e-4) and "_stepper" not in vars(venv)


@pytest.mark.parametrize("count", [1, 3])
def test_tianshous_options_are_its_vector_wrapper(count):
    envs = oracles.tianshou("env")
    theirs = envs.VectorEnvNormObs(envs.DummyVectorEnv([partial(Wander, number) for number in range(count)]))
    first, *steps = run(venv := wanderers(count, **TIANSHOU), 25)
    for index, worker in enumerate(theirs.venv.workers):
        worker.env.np_random = gym.utils.seeding.np_random(index)[0]
    assert_close(first, theirs.reset()[0])
    for observations, rewards, _, infos in steps:
        seen, paid, terminated, truncated, _ = theirs.step(np.zeros(count, int))
        if len(ended := np.flatnonzero(terminated | truncated)):
            assert_close([infos[index]["terminal_observation"] for index in ended], list(seen[ended]))
            seen[ended] = theirs.reset(ended)[0]
        assert_close((observations, rewards), (seen, paid))
    assert venv.obs_rms.count == theirs.obs_rms.count


def test_nested_parts_have_statistics_for_each_environment():
    def make(lengths):
        envs = DummyVecEnv([partial(Sampler, action_space=spaces.Discrete(2), length=one) for one in lengths])
        return VecNormalize(envs, norm_obs_keys=["arm"], **CLEANRL)

    both, alone = run(make([3, 4]), 8)[-1], run(make([4]), 8, seed=1)[-1]
    assert_close(both[0]["arm"][1]["camera"][1], alone[0]["arm"][1]["camera"][0])
    assert_close(both[3][1]["terminal_observation"], alone[3][0]["terminal_observation"])


@pytest.fixture
def trained():
    run(venv := wanderers(3, **CLEANRL), 30)
    return venv


@pytest.mark.parametrize("count", [1, 3, 4])
def test_frozen_environments_are_all_scaled_by_the_pooled_statistics(trained, count):
    run(shared := wanderers(3, norm_obs_counts_final=True), 30)
    np.testing.assert_equal((trained.obs_rms.mean, trained.obs_rms.var), (shared.obs_rms.mean, shared.obs_rms.var))
    sync_envs_normalization(trained, frozen := wanderers(count, training=False, **CLEANRL))
    seen = run(frozen, 5)[-1][0]
    assert np.array_equal(seen, shared.normalize_obs(frozen.get_original_obs()))


@pytest.mark.parametrize("way", ["file", "pickle", "checkpoint"])
def test_each_environments_statistics_are_kept(trained, way, tmp_path):
    fresh = wanderers(3, **CLEANRL)
    if way == "checkpoint":
        assert restore_env(fresh, capture_env(trained, tmp_path), tmp_path) is None
        for _ in range(9):
            np.testing.assert_equal(fresh.step(np.zeros(3, int)), trained.step(np.zeros(3, int)))
        return
    if way == "file":
        trained.save(tmp_path / "statistics")
        loaded = VecNormalize.load(tmp_path / "statistics", fresh.venv)
    else:
        (loaded := pickle.loads(pickle.dumps(trained))).set_venv(fresh.venv)
    for env in trained.venv.envs:
        env.episode = 0
    np.testing.assert_equal(run(loaded, 9), run(trained, 9))


def test_another_number_of_environments_goes_on_from_the_pooled_statistics(trained, tmp_path):
    trained.save(tmp_path / "statistics")
    two, one = (VecNormalize.load(tmp_path / "statistics", wanderers(count).venv) for count in (2, 1))
    run(two, 0), run(one, 0)
    share, pooled = trained.obs_rms.count / 2, trained.obs_rms.mean
    assert_close(two.obs_rms.per_env.mean, (share * pooled + two.get_original_obs()) / (share + 1))
    assert one.obs_rms.per_env is one.ret_rms.per_env is None


def test_stable_baselines3_gets_the_pooled_statistics_and_the_user_is_told(trained, tmp_path):
    with pytest.warns(UserWarning, match="norm_scope='per_env'"):
        write_statistics(trained, tmp_path / "peer.pkl")
    theirs = peer.VecNormalize.load(tmp_path / "peer.pkl", peer.DummyVecEnv([partial(Wander, 0)]))
    assert_close(theirs.normalize_obs(trained.old_obs), trained.normalize_obs(trained.old_obs))
    assert b"canter" not in (tmp_path / "peer.pkl").read_bytes()


def test_a_bad_number_stays_out_of_each_environments_statistics(trained):
    trained.venv.envs[1].observe = lambda: np.full(3, np.nan, np.float32)
    assert np.isnan(trained.step(np.zeros(3, int))[0][1]).all()
    assert np.isfinite(trained.obs_rms.per_env.var).all()


def test_the_options_leave_a_stock_environment_sealed():
    assert runs_no_user_code(VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")] * 2), **CLEANRL))


@pytest.mark.parametrize(
    "options",
    [
        dict(norm_scope="each"),
        dict(norm_reward="false"),
        dict(norm_obs_counts_final="no"),
        dict(norm_init_count=-1),
        dict(norm_init_count=0, epsilon=0),
        dict(reset_on_terminal=True, norm_reward="reset_after_done"),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        wanderers(1, **options)


def test_a_subclasss_own_scaling_is_never_passed_over():
    class Halved(VecNormalize):
        def normalize_reward(self, reward):
            return reward / 2

    with pytest.raises(TypeError, match="Halved's own normalize_reward"):
        Halved(wanderers(2).venv, norm_scope="per_env")

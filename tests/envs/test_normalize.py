import copy
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import vec_env as peer

from canter.common.running_mean_std import RunningMeanStd
from canter.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize, sync_envs_normalization, unwrap_vec_normalize
from tests.envs.samples import NESTED, Clock, Sampler, assert_close, run

BOX = spaces.Box(-3, 50, (4,))


def test_running_statistics_are_those_of_all_the_samples():
    samples = np.random.default_rng(0).normal(1e4, 2, (30, 3)).astype(np.float32)
    first, second = RunningMeanStd(0.0, (3,)), RunningMeanStd(0.0, (3,))
    for batch in np.split(samples[:20], [1, 2, 2, 9]):
        first.update(batch)
    second.update(samples[20:])
    first.combine(second)
    np.testing.assert_allclose(first.mean, samples.mean(0, np.float64), rtol=1e-12)
    np.testing.assert_allclose(first.var, samples.var(0, np.float64), rtol=1e-9)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    "space, settings",
    [
        (BOX, {}),
        (BOX, dict(clip_obs=0.5, clip_reward=0.3, gamma=0.5)),
        (BOX, dict(training=False)),
        (BOX, dict(norm_obs=False, norm_reward=False)),
        (spaces.Box(0, 255, (4, 4, 1), np.uint8), {}),
        (spaces.Dict(a=BOX, b=spaces.Discrete(5)), dict(norm_obs_keys=["a"])),
    ],
)
def test_numbers_are_the_peers(n_envs, space, settings):
    envs = [partial(Sampler, space, spaces.Discrete(2), length) for length in range(3, 3 + n_envs)]
    ours, theirs = VecNormalize(DummyVecEnv(envs), **settings), peer.VecNormalize(peer.DummyVecEnv(envs), **settings)
    found = run(ours, 20)
    assert_close(found, run(theirs, 20))
    assert_close(vars(ours.ret_rms), vars(theirs.ret_rms))
    assert_close(ours.get_original_obs(), theirs.get_original_obs())
    assert_close(ours.unnormalize_obs(found[-1][0]), theirs.unnormalize_obs(found[-1][0]))
    assert_close(ours.unnormalize_reward(found[-1][1]), theirs.unnormalize_reward(found[-1][1]))
    assert ours.observation_space == theirs.observation_space


def test_nested_leaves_are_scaled_by_their_own_statistics():
    venv = VecNormalize(DummyVecEnv([partial(Sampler, length=99)]), norm_obs_keys=["arm"])
    last = run(venv, 9)[-1][0]
    shown = venv.get_attr("shown")[0]
    arms = np.array([observation["arm"][0] for observation in shown])
    np.testing.assert_allclose(last["arm"][0][0], (arms[-1] - arms.mean(0)) / arms.std(0), atol=1e-3)
    np.testing.assert_array_equal(last["speed"][0], shown[-1]["speed"])
    assert venv.observation_space["arm"][1]["camera"].dtype == np.float32
    assert NESTED["arm"][1]["camera"].dtype == np.uint8


def test_a_nan_reward_is_not_clipped_away():
    assert np.isnan(VecNormalize(DummyVecEnv([Clock])).normalize_reward(np.array([np.nan]))).all()


@pytest.mark.parametrize(
    "space, keys, message",
    [(spaces.Discrete(2), None, "only supports"), (BOX, ["a"], "applicable only"), (NESTED, ["leg"], "leg")],
)
def test_what_cannot_be_scaled_is_refused(space, keys, message):
    with pytest.raises((ValueError, KeyError), match=message):
        VecNormalize(DummyVecEnv([partial(Sampler, space)]), norm_obs_keys=keys)


@pytest.mark.parametrize("space, keys", [(BOX, None), (NESTED, None), (NESTED, [("arm", 0)])])
@pytest.mark.parametrize("way", ["file", "pickle", "deepcopy"])
def test_a_copy_goes_on_as_the_original_does(tmp_path, space, keys, way):
    envs = [partial(Sampler, space)] * 2
    original = VecNormalize(DummyVecEnv(envs), clip_obs=1.5, gamma=0.9, norm_obs_keys=keys)
    run(original, 7)
    if way == "file":
        original.save(tmp_path / "stats.pkl")
        again = VecNormalize.load(tmp_path / "stats.pkl", DummyVecEnv(envs))
    else:
        again = copy.deepcopy(original) if way == "deepcopy" else pickle.loads(pickle.dumps(original))
        assert again.venv is None
        again.set_venv(DummyVecEnv(envs))
    assert_close(run(again, 5), run(original, 5))


def test_a_file_of_the_first_format_still_loads():
    venv = VecNormalize.load(Path(__file__).with_name("normalize_v1.zip"), DummyVecEnv([Clock]))
    assert venv.normalize_obs(np.array([5.0, 100.0])).tolist() == [2.0, 7.0]  # mean (1, 2), variance (4, 9), clip 7


def test_another_pickle_or_other_shapes_are_not_loaded(tmp_path):
    (tmp_path / "pickled").write_bytes(pickle.dumps({"obs_rms": 1}))
    with pytest.raises(ValueError, match="pickled"):
        VecNormalize.load(tmp_path / "pickled", DummyVecEnv([Clock]))
    VecNormalize(DummyVecEnv([Clock])).save(tmp_path / "clock")
    with pytest.raises(AssertionError, match="same shape"):
        VecNormalize.load(tmp_path / "clock", DummyVecEnv([partial(Sampler, BOX)]))


@pytest.mark.parametrize("kind", [VecNormalize, peer.VecNormalize])
def test_statistics_are_copied_whatever_else_wraps_the_envs(kind):
    train, evaluation = VecMonitor(kind(DummyVecEnv([Clock]))), VecNormalize(DummyVecEnv([Clock]))
    run(train, 2)
    sync_envs_normalization(train, evaluation)
    run(train, 2)
    assert unwrap_vec_normalize(train) is train.venv
    np.testing.assert_allclose(evaluation.obs_rms.mean, [1, 1], atol=1e-3)
    with pytest.raises(AssertionError, match="same way"):
        sync_envs_normalization(train, DummyVecEnv([Clock]))

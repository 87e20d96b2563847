"""A model that was trained under VecNormalize keeps the statistics with it."""

import io

import numpy as np
import pytest
from stable_baselines3.common import vec_env as peer

from canter import A2C
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize

pytestmark = pytest.mark.filterwarnings("error")
OBSERVATION = np.array([0.1, -0.4, 0.02, 0.3], np.float32)


def cartpole():
    return make_vec_env("CartPole-v1", seed=0)


def saved(model, **options):
    model.save(file := io.BytesIO(), **options)
    return file


@pytest.fixture(scope="module", params=[VecNormalize, peer.VecNormalize])
def trained(request):
    return A2C("MlpPolicy", request.param(cartpole(), clip_obs=1.5), backend="eager", seed=0).learn(20)


def test_a_loaded_model_has_them_frozen_and_saves_them_again(trained):
    assert trained.normalization is trained.env
    file = saved(A2C.load(saved(trained)))
    carried, wrapped = A2C.load(file).normalization, VecNormalize.load(file, cartpole())
    assert carried.venv is None and not carried.training and wrapped.training
    for wrapper in (carried, wrapped):
        np.testing.assert_array_equal(wrapper.normalize_obs(OBSERVATION), trained.env.normalize_obs(OBSERVATION))
        assert wrapper.ret_rms.var == trained.env.ret_rms.var
    assert A2C.load(file, wrapped).normalization is wrapped


def test_an_environment_without_them_is_warned_of(trained):
    with pytest.warns(UserWarning, match="this environment's is new"):
        A2C.load(saved(trained), VecNormalize(cartpole()))
    with pytest.warns(UserWarning, match="this environment has none"):
        model = A2C.load(saved(trained), cartpole(), backend="eager")
    assert model.normalization is not None
    assert model.learn(5).normalization is None  # the weights no longer suit them


def test_they_outlast_the_environment_but_can_be_left_out():
    model = A2C("MlpPolicy", env := VecNormalize(cartpole()), backend="eager").learn(5)
    model.set_env(cartpole())
    np.testing.assert_array_equal(A2C.load(saved(model)).normalization.obs_rms.mean, env.obs_rms.mean)
    file = saved(model, exclude=["normalization"])
    assert A2C.load(file).normalization is None
    with pytest.raises(ValueError, match="carries no VecNormalize statistics"):
        VecNormalize.load(file, cartpole())

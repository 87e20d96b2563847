"""A model that was trained under VecNormalize keeps the statistics with it."""

import io
import pickle

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common import vec_env as peer

from canter import A2C, SAC
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.export import ExportError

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
    with pytest.warns(UserWarning, match="this environment has none"):
        model.set_env(cartpole())
    np.testing.assert_array_equal(A2C.load(saved(model)).normalization.obs_rms.mean, env.obs_rms.mean)
    file = saved(model, exclude=["normalization"])
    assert A2C.load(file).normalization is None
    with pytest.raises(ValueError, match="carries no VecNormalize statistics"):
        VecNormalize.load(file, cartpole())


def test_every_way_to_an_environment_without_them_is_warned_of(trained):
    (once := VecNormalize(cartpole())).reset()
    unscaled = VecNormalize(cartpole(), norm_obs=False)
    for env, problem in (cartpole(), "has none"), (once, "is new"), (unscaled, "does not scale"):
        with pytest.warns(UserWarning, match=problem):
            A2C.load(saved(trained), env)
        with pytest.warns(UserWarning, match=problem):
            A2C.load(saved(trained)).set_env(env)
        with pytest.warns(UserWarning, match=problem):
            A2C("MlpPolicy", env).set_parameters(saved(trained))
    A2C.load(saved(trained)).set_env(VecNormalize.load(saved(trained), cartpole()))


def test_the_layer_that_scales_observations_is_carried(tmp_path):
    inner = VecNormalize(make_vec_env("Pendulum-v1", seed=0), norm_reward=False)
    model = A2C("MlpPolicy", VecNormalize(inner, norm_obs=False), backend="eager", seed=0).learn(20)
    A2C.load(saved(model)).export(tmp_path / "policy.pt2")
    raw = OBSERVATION[None, :3]
    actions = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(raw))
    np.testing.assert_allclose(actions, model.predict(inner.normalize_obs(raw), deterministic=True)[0], atol=1e-6)


class Squashing(VecNormalize):
    def normalize_obs(self, obs):
        return np.tanh(super().normalize_obs(obs)) * vars(self).get("width", 1)


@pytest.mark.parametrize(
    ("wrap", "cause"), [(Squashing, "own normalize_obs"), (lambda env: VecNormalize(VecNormalize(env)), "a second")]
)
def test_scaling_that_is_not_carried_is_marked(wrap, cause, tmp_path):
    model = A2C("MlpPolicy", env := wrap(cartpole()), backend="eager").learn(5)
    A2C.load(saved(model), env)
    for _ in range(2):  # the mark outlasts another save
        with pytest.warns(UserWarning, match=cause):
            model = A2C.load(saved(model))
        with pytest.raises(ExportError, match=cause):
            model.export(tmp_path / "policy.pt2")
    with pytest.warns(UserWarning, match=cause):
        plain = VecNormalize.load(saved(model), cartpole())
    with pytest.warns(UserWarning, match=cause):
        model.set_env(plain)


def test_a_peers_pickle_of_a_subclass(monkeypatch):
    ours = Squashing
    monkeypatch.setitem(globals(), "Squashing", type("Squashing", (peer.VecNormalize,), {"__module__": __name__}))
    theirs = Squashing(cartpole())
    theirs.width, theirs.obs_rms.mean[:] = 2, 0.2
    file = io.BytesIO(pickle.dumps(theirs))
    with pytest.warns(UserWarning, match="the subclass .*Squashing"):
        assert type(VecNormalize.load(file, cartpole())) is VecNormalize
    monkeypatch.undo()
    loaded = VecNormalize.load(file, cartpole())
    assert type(loaded) is ours
    np.testing.assert_allclose(loaded.normalize_obs(OBSERVATION), 2 * np.tanh(OBSERVATION - 0.2), atol=1e-6)


@pytest.mark.parametrize("algorithm", [A2C, SAC])
def test_a_peers_model_whose_statistics_are_elsewhere(algorithm, tmp_path):
    def theirs(env):
        options = {"buffer_size": 50} if algorithm is SAC else {}
        model = getattr(sb3, algorithm.__name__)("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=0, **options)
        model.learn(20).save(tmp_path / "model.zip")
        return tmp_path / "model.zip"

    pendulum = sb3.common.env_util.make_vec_env("Pendulum-v1")
    algorithm.load(theirs(pendulum), "Pendulum-v1")
    with pytest.warns(UserWarning, match="this environment has none"):
        algorithm.load(file := theirs(peer.VecNormalize(pendulum)), "Pendulum-v1")
    with pytest.warns(UserWarning, match="keeps in another file"):
        algorithm.load(saved(algorithm.load(file))).export(tmp_path / "policy.pt2")

"""Files that real releases of Stable-Baselines3 wrote, against what those releases made of them."""

import io
import math
import pickle
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from stable_baselines3.common import buffers as peers_buffers

from canter import A2C, DQN, PPO
from canter.common.env_util import make_vec_env
from canter.common.noise import OrnsteinUhlenbeckActionNoise
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.data.replay import ReplayBuffer, load_buffer
from canter.ppo import MlpPolicy
from canter.sac.policies import Actor, SACPolicy
from canter.store.errors import ArchiveError, UntrustedError
from tests.store.peer_samples import RELEASES, Random, Squares, actions_of, arrays, expected, file, load

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:The weights lack pi_features_extractor"),
    pytest.mark.filterwarnings("ignore:The model was trained with sde_net_arch"),
    pytest.mark.filterwarnings("ignore:The last trajectory"),
]
each_release = pytest.mark.parametrize("release", RELEASES)
MODELS = [(release, name) for release in RELEASES for name in expected(release)]
BUFFERS = [(release, name) for release, name in MODELS if "buffer" in expected(release)[name]]


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_a_model_predicts_the_same_and_goes_on_learning(release, name):
    case, model = expected(release)[name], load(release, name)
    np.testing.assert_allclose(actions_of(model, case), case["actions"], atol=1e-5)
    if "values" in case:
        values = model.policy.predict_values(model.policy.obs_to_tensor(np.array(case["observations"]))[0].float())
        np.testing.assert_allclose(values.detach().flatten(), case["values"], atol=1e-5)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore" if name == "ppo" else "error", "The model was trained under a VecNormalize")
        model.set_env(Random(model))
    model.learning_starts, before, steps = 0, model.policy.parameters_to_vector(), model.num_timesteps
    if name == "ppo_custom":
        model.learning_rate = 0.01
    model.learn(16, reset_num_timesteps=False)
    after = model.policy.parameters_to_vector()
    assert steps >= 32 and model.num_timesteps >= steps + 16
    assert np.isfinite(after).all() and (before != after).any()


def test_neither_gym_nor_the_peers_are_needed():
    script = """
import sys
sys.modules.update(dict.fromkeys(["gym", "stable_baselines3", "sb3_contrib", "shimmy"]))
import numpy as np
from tests.store.peer_samples import *
from canter.common.save_util import load_from_pkl
for release in "1.3.0", "2.9.2":
    for name, case in expected(release).items():
        np.testing.assert_allclose(actions_of(load(release, name), case), case["actions"], atol=1e-5)
    for name in "ppo_statistics.pkl", "dqn_buffer.pkl", "sac_her_buffer.pkl":
        print(type(load_from_pkl(file(release, name))).__name__)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split() == ["VecNormalize", "ReplayBuffer", "HerReplayBuffer"] * 2, done.stderr


@each_release
def test_constant_and_linear_schedules_come_back(release):
    ppo, custom, a2c = (load(release, name) for name in ("ppo", "ppo_custom", "a2c"))
    for progress in (1.0, 0.3, 0.0):
        assert ppo.lr_schedule(progress) == pytest.approx(0.01 * progress, abs=1e-15)
        assert ppo.clip_range(progress) == pytest.approx(0.1 + 0.2 * progress, abs=1e-15)
        assert (custom.clip_range(progress), a2c.lr_schedule(progress)) == (0.25, 7e-4)
    if "ars" in expected(release):
        assert load(release, "ars").delta_std_schedule(0.5) == 0.1


@each_release
def test_learning_asks_for_any_other_schedule(release):
    model, again = load(release, "ppo_custom"), io.BytesIO()
    model.save(again)
    for lost in (model, PPO.load(again)):
        lost.set_env(Random(lost))
        with pytest.raises(ValueError, match=r"learning_rate was the function .*<lambda>.*learning_rate=\.\.\."):
            lost.learn(8)
        assert lost.num_timesteps == 32
    assert load(release, "ppo_custom", learning_rate=math.cos).lr_schedule(1) == math.cos(1)


def test_trust_runs_only_this_pythons_bytecode():
    with pytest.raises(ValueError, match="holds only as code"):
        load("1.3.0", "ppo_custom", trust=True).lr_schedule(0.5)
    with pytest.raises(UntrustedError, match="bytecode of another Python"):
        load("1.3.0", "td3", trust=True, custom_objects=None)


@each_release
def test_a_users_class_is_found_by_name_or_asked_for(release, monkeypatch):
    with pytest.raises(UntrustedError, match=r"features_extractor_class is .*__main__:Squares.*custom_objects"):
        load(release, "td3", custom_objects=None)
    monkeypatch.setattr(sys.modules["__main__"], "Squares", dict, raising=False)
    with pytest.raises(UntrustedError, match="does not derive from"):
        load(release, "td3", custom_objects=None)
    monkeypatch.setattr(sys.modules["__main__"], "Squares", Squares)
    assert type(load(release, "td3", custom_objects=None).actor.features_extractor) is Squares


@each_release
def test_options_keep_their_meaning(release):
    assert load(release, "dqn").target_update_interval == 10
    assert load(release, "tqc").ent_coef_tensor.item() == pytest.approx(0.3)
    assert load(release, "td3").policy.share_features_extractor == (release < "1.6")
    noise = load(release, "ddpg").action_noise
    assert type(noise) is OrnsteinUhlenbeckActionNoise and noise().shape == (2,)


def saved_state(release, name, member):
    with zipfile.ZipFile(file(release, f"{name}.zip")) as archive:
        return torch.load(io.BytesIO(archive.read(member)), weights_only=False)


def test_each_copy_of_a_shared_layer_keeps_its_moments():
    policy = load("1.6.2", "a2c").policy
    weights, moments = (saved_state("1.6.2", "a2c", member) for member in ("policy.pth", "policy.optimizer.pth"))
    for name, parameter in policy.named_parameters():
        (index,) = [i for i, w in enumerate(weights.values()) if w.shape == parameter.shape and w.equal(parameter)]
        assert policy.optimizer.state[parameter]["square_avg"].equal(moments["state"][index]["square_avg"]), name


@pytest.mark.parametrize("release", ["1.0", "2.9.2"])
def test_an_optimizer_goes_on_from_its_moments(release):
    model, moments = load(release, "dqn"), saved_state(release, "dqn", "policy.optimizer.pth")["state"]
    for index, parameter in enumerate(model.q_net.parameters()):
        assert model.policy.optimizer.state[parameter]["exp_avg"].equal(moments[index]["exp_avg"])
    saved = saved_state(release, "sac", "pytorch_variables.pth")["log_ent_coef"]
    assert load(release, "sac").log_ent_coef.item() == saved.item() != 0


def test_set_parameters_takes_their_weights_and_load_names_the_algorithm():
    case = expected("1.3.0")["dqn"]
    model = DQN("MlpPolicy", Random(load("1.3.0", "dqn")), policy_kwargs=dict(net_arch=[4]), buffer_size=9)
    model.set_parameters(file("1.3.0", "dqn.zip"))
    assert model.q_net.state_dict()["q_net.0.weight"].equal(
        saved_state("1.3.0", "dqn", "policy.pth")["q_net.q_net.0.weight"]
    )
    assert actions_of(model, case).tolist() == case["actions"]
    with pytest.raises(ArchiveError, match="saved by PPO, and A2C is another"):
        A2C.load(file("1.3.0", "ppo.zip"))


def test_an_old_cartpole_model_takes_todays_cartpole():
    assert load("1.0", "ppo_cartpole", env=make_vec_env("CartPole-v1")).learn(8).num_timesteps == 8


@each_release
def test_statistics_scale_the_same(release):
    for name in {"ppo", "dqn_dict"} & expected(release).keys():
        case, model = expected(release)[name], load(release, name)
        wrapper = VecNormalize.load(file(release, f"{name}_statistics.pkl"), DummyVecEnv([lambda: Random(model)]))  # noqa: B023
        scaled, wanted = wrapper.normalize_obs(arrays(case["observations"])), case["scaled"]
        for key in wanted if isinstance(wanted, dict) else [slice(None)]:
            np.testing.assert_allclose(scaled[key], wanted[key], atol=1e-6)
        np.testing.assert_allclose(wrapper.normalize_reward(np.array([0.5])), case["scaled_reward"], atol=1e-6)
        assert wrapper.training and len(wrapper.reset()) >= 1


@each_release
def test_a_policy_alone_predicts_the_same(release):
    for cls, name in (MlpPolicy, "ppo_policy"), (SACPolicy, "sac_policy"), (Actor, "sac_actor"):
        case = expected(release)[name[:3]]
        np.testing.assert_allclose(actions_of(cls.load(file(release, f"{name}.pth")), case), case["actions"], atol=1e-5)


@pytest.mark.parametrize(("release", "name"), BUFFERS)
def test_a_buffer_holds_the_same_transitions(release, name):
    wanted = expected(release)[name]["buffer"]
    buffer = load_buffer(file(release, f"{name}_buffer.pkl"))
    assert (buffer.pos, buffer.full) == (wanted["pos"], wanted["full"])
    pairs = [(getattr(buffer, key), wanted[key]) for key in ("actions", "rewards", "dones")]
    found, observations = buffer.observations, wanted["observations"]
    pairs += [(found[key], observations[key]) for key in found] if type(found) is dict else [(found, observations)]
    for array, values in pairs:
        np.testing.assert_allclose(np.ravel(array), np.ravel(values), atol=1e-7)
    if name == "sac":
        np.testing.assert_array_equal(np.asarray(buffer.next_observations), np.roll(buffer.observations, -1, 0))
    if name == "dqn_steps":
        assert buffer.n_steps == 3 and buffer.sample(4).discounts.min() == pytest.approx(0.99**3, abs=0.02)

    model = load(release, name)
    model.set_env(Random(model))
    model.load_replay_buffer(file(release, f"{name}_buffer.pkl"))
    updates = model._n_updates
    assert model.learn(4, reset_num_timesteps=False)._n_updates > updates


@pytest.mark.parametrize("release", [release for release in RELEASES if "1.0" < release < "1.8"])
def test_an_old_hindsight_buffer_keeps_its_finished_episodes(release):
    model = load(release, "sac_her")
    model.set_env(Random(model))
    model.load_replay_buffer(file(release, "sac_her_buffer.pkl"))
    buffer = model.replay_buffer
    # Of 32 steps, 21 fit. The last four were written over the second episode, which leaves the third and fourth.
    assert buffer.size() == 14 and buffer.ep_length[:14].ravel().tolist() == [7] * 14
    np.testing.assert_allclose(buffer.rewards[:14, 0], np.sin(np.arange(15, 29)), atol=1e-6)
    assert [info["step"] for info in buffer.infos[:14, 0]] == list(range(15, 29))
    assert (np.flatnonzero(buffer.dones).tolist(), np.flatnonzero(buffer.timeouts).tolist()) == ([6, 13], [13])
    for key, following in buffer.next_observations.items():
        np.testing.assert_array_equal(following[:6], buffer.observations[key][1:7])
    updates = model._n_updates
    assert model.learn(4, reset_num_timesteps=False)._n_updates > updates


def test_a_buffer_of_the_users_class_keeps_its_attributes(monkeypatch):
    def tagged(base):
        cls = type("Tagged", (base,), {"__module__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "Tagged", cls, raising=False)
        return cls

    theirs = tagged(peers_buffers.ReplayBuffer)(5, Box(-1, 1, (2,)), Discrete(2), "cpu")
    theirs.add(np.full((1, 2), 0.5), np.zeros((1, 2)), np.ones(1), np.full(1, 3.0), np.zeros(1), [{}])
    theirs.alpha, theirs.tags = 0.25, np.arange(5)
    data = pickle.dumps(theirs)
    for cls in (lambda: type(theirs), lambda: tagged(ReplayBuffer)):  # before and after its import is changed
        wanted, buffer = cls(), load_buffer(io.BytesIO(data))
        assert type(buffer) is wanted and buffer.alpha == 0.25 and buffer.tags.tolist() == [0, 1, 2, 3, 4]
        assert buffer.sample(2).rewards.tolist() == [[3.0], [3.0]]

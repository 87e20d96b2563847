"""Every algorithm on the device, eagerly and under graphs, against eager PyTorch on the CPU."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import canter
from canter.common.callbacks import BaseCallback
from canter.common.env_util import make_vec_env
from canter.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import VecNormalize
from canter.envs.classic import Pendulum
from canter.ops.gradients import BadLossError
from canter.training import device_feed
from tests.replay.cuda.device import DEVICE, machine, needs_stand_in

pytestmark = pytest.mark.filterwarnings("ignore:You are trying to run", "ignore:A rollout has")
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (2, 36, 36), np.uint8)
"""A rollout of these images counts as a large input."""
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR, kind=spaces.Discrete(3))
CHOICE, SEVERAL, FORCE = spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.Box(-2, 2, (2,))


class Random(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), float(np.sum(action)), False, self.steps == 5, {}

    def action_masks(self):
        return np.arange(3) != self.steps % 3


ON = {"n_steps": 8, "batch_size": 4, "n_epochs": 2}
OFF = {"learning_starts": 12, "batch_size": 4, "buffer_size": 12, "train_freq": 1}
Q = OFF | {"target_update_interval": 2, "exploration_initial_eps": 0.1}
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 4}}
SHORT = {"cg_max_steps": 2, "line_search_max_iter": 3}
ALSO_EAGERLY = ("PPO that stops early", "MaskablePPO")
"""Every new graph's check runs the eager step. These run nothing else, so their optimizers make their own state."""
CASES = {
    "PPO": ("PPO", "MlpPolicy", VECTOR, CHOICE, ON | {"batch_size": 3}, {}),
    "PPO that stops early": ("PPO", "MlpPolicy", VECTOR, FORCE, ON | {"target_kl": 1e-6, "use_sde": True}, {}),
    "PPO on images": ("PPO", "CnnPolicy", IMAGE, CHOICE, ON | {"n_epochs": 1}, SMALL_CNN),
    "A2C": ("A2C", "MlpPolicy", VECTOR, SEVERAL, {"n_steps": 8}, {}),
    "RecurrentPPO": ("RecurrentPPO", "MlpLstmPolicy", VECTOR, CHOICE, ON | {"n_epochs": 1}, {"lstm_hidden_size": 4}),
    "MaskablePPO": ("MaskablePPO", "MlpPolicy", VECTOR, CHOICE, ON, {"optimizer_class": RMSpropTFLike}),
    "TRPO": ("TRPO", "MlpPolicy", VECTOR, CHOICE, {"n_steps": 8, "batch_size": 8, "n_critic_updates": 1} | SHORT, {}),
    "A2C with Adagrad": ("A2C", "MlpPolicy", VECTOR, SEVERAL, {"n_steps": 8}, {"optimizer_class": torch.optim.Adagrad}),
    "DQN on a Dict": (
        "DQN",
        "MultiInputPolicy",
        MIXED,
        CHOICE,
        Q,
        {"features_extractor_kwargs": {"cnn_output_dim": 4}},
    ),
    "DQN with priorities": ("DQN", "MlpPolicy", VECTOR, CHOICE, Q | {"prioritized_replay": True, "n_steps": 2}, {}),
    "QRDQN": ("QRDQN", "MlpPolicy", VECTOR, CHOICE, Q, {"n_quantiles": 3}),
    "SAC": ("SAC", "MlpPolicy", VECTOR, FORCE, OFF, {}),
    "TD3": ("TD3", "MlpPolicy", VECTOR, FORCE, OFF, {"n_critics": 1}),
    "TQC": ("TQC", "MlpPolicy", VECTOR, FORCE, OFF, {"n_quantiles": 4, "n_critics": 1}),
    "CrossQ": ("CrossQ", "MlpPolicy", VECTOR, FORCE, OFF | {"policy_delay": 1}, {"n_critics": 1}),
}


def make(case, device, backend, env=None, **more):
    name, policy, observations, actions, options, network = CASES[case]
    network = {"net_arch": [4]} | network | more.pop("policy_kwargs", {})
    options = options | more | {"policy_kwargs": network, "device": device, "backend": backend}
    return getattr(canter, name)(policy, env or Random(observations, actions), seed=0, **options)


def weights(model):
    return torch.cat([each.flatten().cpu().float() for each in model.policy.state_dict().values()]).numpy()


def trained(model, steps=16, **options):
    """What `learn` has added to the weights."""
    before = weights(model)
    return weights(model.learn(steps, **options)) - before


def assert_same_change(found, expected):
    assert np.linalg.norm(expected) > 1e-4
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


def backends(model):
    return {name: piece.backend for name, piece in model.backend_report().pieces.items()}


@pytest.mark.parametrize("case", [case for case in CASES if case != "A2C"])  # which has its turns below
def test_training_on_the_device_is_that_of_the_cpu(case):
    reference = make(case, "cpu", "eager")
    expected, obs = trained(reference), reference.observation_space.sample()
    for backend in ("eager", "replay") if case in ALSO_EAGERLY else ("replay",):
        model = make(case, DEVICE, backend)
        assert_same_change(trained(model), expected)
        action = model.predict(obs, deterministic=True)[0]
        np.testing.assert_allclose(action, reference.predict(obs, deterministic=True)[0], atol=1e-4)
        for key, value in reference.logger.name_to_value.items():
            assert model.logger.name_to_value[key] == pytest.approx(value, rel=1e-2, abs=1e-4, nan_ok=True), key
    assert [backends(model)[piece] for piece in ("act", "update", "predict")] == ["graph"] * 3
    assert all(parameter.device.type == DEVICE.type for parameter in model.policy.parameters())


def test_a_tensor_environments_rollout_is_one_call():
    ways = (DEVICE, "replay"), ("cpu", "eager")
    models = [make("A2C", device, backend, Pendulum(2, max_episode_steps=5, device=device)) for device, backend in ways]
    assert_same_change(*[trained(model, 32) for model in models])
    assert backends(models[0])["rollout"] == "graph"


class Edit(BaseCallback):
    def _on_step(self):
        self.model.replay_buffer.rewards[...] += 5
        return True


def cartpoles():
    return make_vec_env("CartPole-v1", 2, seed=0)


def test_a_buffer_on_the_device_follows_new_steps_and_the_users_edits(monkeypatch):
    """The ring wraps, and the arrays are changed between calls of `learn` and then during one."""
    gathered, gather = [], device_feed.DeviceFeed.sample
    monkeypatch.setattr(device_feed.DeviceFeed, "sample", lambda *args: gathered.append(1) or gather(*args))
    changes = []
    for device, backend in (("cpu", "eager"), (DEVICE, "replay")):
        model = make("QRDQN", device, backend, cartpoles(), target_update_interval=1000)
        first = trained(model, 48)
        model.replay_buffer.observations[...] *= -1
        gathered.clear()
        second, on_host = trained(model, 8, reset_num_timesteps=False), len(gathered)
        changes.append([first, second, trained(model, 8, reset_num_timesteps=False, callback=Edit())])
    for found, expected in zip(changes[1], changes[0]):
        assert_same_change(found, expected)
    assert (on_host, len(gathered)) == (0, 4)


@needs_stand_in
def test_an_update_waits_for_the_device_once():
    model = make("MaskablePPO", DEVICE, "replay").learn(8)
    machine.counts.clear()
    model.train()
    assert machine.counts["waits"] == 1 < machine.counts["launches"]


def test_batches_that_python_samples_stay_on_the_device():
    models = [make("QRDQN", *way, VecNormalize(cartpoles())) for way in (("cpu", "eager"), (DEVICE, "auto"))]
    assert_same_change(*[trained(model) for model in reversed(models)])
    assert (backends(models[1])["sampling"], backends(models[1])["update"]) == ("eager", "graph")


def test_a_bad_loss_does_not_reach_the_weights():
    model = make("QRDQN", DEVICE, "replay").learn(16)
    before, model.replay_buffer.rewards[...] = weights(model), np.nan
    with pytest.raises(BadLossError, match="rewards"):
        model.train(1, 4)
    np.testing.assert_array_equal(weights(model), before)


class Normalised(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.norm, self.gain = nn.BatchNorm1d(3), 1.0

    def forward(self, observations):
        return self.norm(observations) * self.gain


def test_changes_to_a_model_and_saving_and_loading_it_have_their_usual_effect(tmp_path):
    changes = []
    for device, backend in (("cpu", "eager"), (DEVICE, "replay")):
        model = make("A2C", device, backend, policy_kwargs={"features_extractor_class": Normalised}).learn(8)
        model.policy.features_extractor.gain, model.ent_coef = 3.0, 0.5
        model.policy.value_net.bias.data = model.policy.value_net.bias.data + 1
        changes.append(trained(model, 8))
    assert_same_change(*reversed(changes))
    model.save(tmp_path / "model")
    for device in ("cpu", DEVICE):
        loaded = canter.A2C.load(tmp_path / "model", Random(*CASES["A2C"][2:4]), device=device, backend="eager")
        np.testing.assert_array_equal(weights(loaded), weights(model))
        assert trained(loaded, 8).any()


class StopOnTheCpu(BaseCallback):
    def _on_step(self):
        return self.num_timesteps < 9 or self.model.device.type != "cpu"


def test_a_run_from_the_cpu_resumes_on_the_device(tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 8}
    make("A2C", "cpu", "eager").learn(16, StopOnTheCpu(), **options)
    with pytest.warns(UserWarning, match="device"):
        found = trained(model := make("A2C", DEVICE, "eager"), callback=StopOnTheCpu(), **options)
    assert_same_change(found, trained(make("A2C", "cpu", "eager")))
    assert {state["square_avg"].device.type for state in model.policy.optimizer.state.values()} == {DEVICE.type}

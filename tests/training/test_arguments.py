from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from torch import nn

import canter
from canter import A2C, PPO
from canter.training.engine import LARGEST_CPU_NETWORK, Engine
from tests.training.twins import PUSH, VECTOR, Drift, drifts, reloaded, small


@pytest.mark.parametrize("name", ["PPO", "A2C"])
def test_a_model_has_every_attribute_of_the_peers(name):
    ours, peer = (getattr(library, name)("MlpPolicy", "CartPole-v1") for library in (canter, sb3))
    for mine, theirs in [(ours, peer), (ours.policy, peer.policy), (ours.rollout_buffer, peer.rollout_buffer)]:
        assert not set(dir(theirs)) - set(dir(mine)) - {"__annotations__", "__slotnames__"}  # Python's own caches


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(policy="MLPPolicy"), ValueError, "Did you mean MlpPolicy"),
        (dict(policy=nn.Tanh()), TypeError, "policy must be"),
        (dict(backend="eagre"), ValueError, "Did you mean 'eager'"),
        (dict(n_steps=0), ValueError, "n_steps must be a whole number"),
        (dict(n_epochs=2.5), ValueError, "n_epochs must be a whole number"),
        (dict(batch_size=1), AssertionError, "`batch_size` must be greater than 1"),
        (dict(clip_range_vf=-1), AssertionError, "`clip_range_vf` must be positive"),
        (dict(gamma=None), TypeError, "gamma must be a number"),
        (dict(ent_coef="auto"), TypeError, "ent_coef must be a number"),
        (dict(learning_rate="1e-3"), AssertionError, "must be a float or a callable, not '1e-3'"),
        (dict(use_sde=True), ValueError, "continuous actions"),
        (dict(env=Drift(spaces.Dict(a=VECTOR))), ValueError, "MultiInputPolicy"),
        (dict(env=Drift(action_space=spaces.Text(3))), AssertionError, "supports actions that are"),
        (dict(env=Drift(action_space=spaces.Box(-np.inf, 1))), AssertionError, "finite lower and upper bound"),
    ],
)
def test_a_bad_argument_is_explained(options, error, message):
    with pytest.raises(error, match=message):
        small(PPO, **options).learn(16)


def test_a_missing_or_unfit_environment_is_explained():
    with pytest.raises(ValueError, match="needs an environment"):
        A2C("MlpPolicy", None)
    with pytest.raises(AssertionError, match="set_env"):
        reloaded(small(A2C)).learn(1)
    with pytest.raises(ValueError, match="Action spaces do not match"):
        small(A2C).set_env(drifts(action_space=PUSH))


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)


def test_auto_keeps_a_small_network_on_the_cpu_and_says_why(cuda, capsys):
    model = PPO("MlpPolicy", drifts(), verbose=1)
    assert model.device.type == model.policy.device.type == model.rollout_buffer.device.type == "cpu"
    assert "Using cpu device (a network this small" in capsys.readouterr().out
    assert "this small" in model.backend_report()


@pytest.mark.parametrize(
    ("network", "asked_for", "chosen"),
    [
        (nn.Linear(LARGEST_CPU_NETWORK, 1), "auto", "cuda"),
        (nn.Conv2d(1, 1, 1), "auto", "cuda"),
        (nn.Conv2d(1, 1, 1), "cpu", "cpu"),
        (nn.Linear(1, 1), "cuda", "cuda"),
    ],
)
def test_the_gpu_is_for_large_networks_and_for_those_who_ask(cuda, network, asked_for, chosen):
    assert (
        Engine(device=asked_for).place(network, torch.device("cpu" if asked_for == "auto" else asked_for)).type
        == chosen
    )


def test_a_model_saved_in_format_1_still_predicts_and_learns():
    """The file is never written again: it stands for the files that users have."""
    model = PPO.load(Path(__file__).with_name("ppo_format_1.zip"), drifts(action_space=PUSH))
    assert (model.num_timesteps, model._n_updates, model.n_steps) == (32, 4, 8)
    assert (model.ent_coef(0.5), model.lr_schedule(0.5), model.clip_range(1)) == pytest.approx((0.005, 0.015, 0.2))
    assert model.predict(np.ones(3, np.float32), deterministic=True)[0] == pytest.approx([0.11515, 0.104924], abs=1e-5)
    model.learn(16, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {12}

"""Masks, memory, TRPO and ARS; model files alone; and `export`."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch

import canter as library
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecNormalize
from canter.experiment.environments import resolve_env

pytestmark = pytest.mark.usefixtures("no_plotting")

ROLLOUT = "--set n_steps=32 --set batch_size=32"


def mean_return(result):
    assert result.status == 0, result.err
    return float(re.search(r"return +(\S+)", result.out)[1].replace(",", ""))


@pytest.mark.parametrize(
    ("name", "options", "policy"),
    [
        ("RecurrentPPO", f"{ROLLOUT} --set n_epochs=1 --set policy_kwargs.lstm_hidden_size=4", "MlpLstmPolicy"),
        ("A2C", "--set policy=mlpgrupolicy --set policy_kwargs.lstm_hidden_size=4", "MlpGruPolicy"),
        ("TRPO", f"{ROLLOUT} --set cg_damping=0.2", "MlpPolicy"),
        ("ARS", "--set policy=LinearPolicy --set delta_std=lin_0.1 --set n_delta=2", "LinearPolicy"),
    ],
)
def test_an_algorithm_trains_and_plays_as_in_python(canter, name, options, policy):
    trained = canter(
        f"train {name} CartPole-v1 --no-tuned --steps 32 --seed 0 --out run --eval-episodes 1 "
        f"--set backend=eager --set normalize=1 {options}"
    )
    assert f"Training {name} ({policy})" in trained.out, trained.err
    model = getattr(library, name).load("run/model.zip")
    assert model._n_updates > 0
    assert Path("run/best_model.zip").is_file(), trained.err
    expected = evaluate_policy(model, VecNormalize.load("run/model.zip", make_vec_env("CartPole-v1", seed=0)), 2)[0]
    assert mean_return(canter("eval run --episodes 2")) == expected


def test_masks_hold_in_training_evaluation_and_video(canter, own_env):
    env = own_env(
        "def action_masks(self): return [self.calls % 2 == 0, self.calls % 2 == 1]\n"
        "    def step(self, action): assert action == self.calls % 2; self.calls += 1; return super().step(action)"
    )
    assert (
        canter(f"train ppo_mask {env} --steps 32 --out run --set backend=eager --set n_epochs=1 {ROLLOUT}").status == 0
    )
    assert canter("eval run --trust --stochastic --episodes 2").status == 0
    assert canter("play run --trust --stochastic --video v.gif --max-steps 6").status == 0


@pytest.fixture
def alone(sample, tmp_path):
    """The sample's model in `agent.zip`, carrying its statistics."""
    env = VecNormalize.load(sample / "vecnormalize.zip", make_vec_env("CartPole-v1"))
    library.PPO.load(sample / "model.zip", env).save(tmp_path / "agent")


def test_a_model_file_plays_with_the_statistics_that_it_carries_or_is_given(canter, sample, alone):
    expected = mean_return(canter("eval sample --episodes 2"))
    assert "--env" in canter("eval agent.zip").refusal
    assert mean_return(canter("eval agent --env CartPole --episodes 2")) == expected
    shutil.copy(sample / "model.zip", "model.zip")
    assert mean_return(canter("eval model.zip --env CartPole --episodes 2")) != expected
    assert mean_return(canter("eval model.zip --env CartPole --episodes 2 --statistics agent.zip")) == expected


def test_a_peers_file_plays_and_its_statistics_are_not_passed_over_in_silence(canter):
    env = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env("Pendulum-v1", seed=0), training=False)
    env.obs_rms.mean += 3
    model = sb3.TD3("MlpPolicy", env, buffer_size=1, policy_kwargs={"net_arch": [8]}, seed=0)
    model.save("old")
    env.save("vec_normalize.pkl")
    expected = sb3.common.evaluation.evaluate_policy(model, env, 1)[0]
    without = canter("eval old.zip --env Pendulum-v1 --episodes 1")
    assert ("TD3 on Pendulum-v1" in without.out, "vec_normalize.pkl is not being used" in without.err) == (True, True)
    given = canter("eval old.zip --env Pendulum-v1 --episodes 1 --statistics vec_normalize.pkl")
    assert mean_return(without) != pytest.approx(expected, abs=1)
    assert (mean_return(given), given.err) == (pytest.approx(expected, abs=0.1), "")


@pytest.mark.parametrize("agent", ["sample", "agent.zip"])
def test_export_puts_the_statistics_inside(canter, sample, alone, agent):
    assert re.search(r"statistics inside.*\n  in: obs +float32\[batch, 4\]", canter(f"export {agent} out.pt2").out)
    model, obs = library.PPO.load("agent.zip"), np.random.default_rng(0).normal(0, 0.1, (200, 4)).astype(np.float32)
    scaled, unscaled = (
        model.predict(seen, deterministic=True)[0] for seen in (model.normalization.normalize_obs(obs), obs)
    )
    assert torch.export.load("out.pt2").module()(torch.tensor(obs)).tolist() == scaled.tolist() != unscaled.tolist()


def test_export_asks_the_environment_how_its_images_lie(canter, own_env):
    env = own_env(
        "def __init__(self, **_): super().__init__(); "
        "self.observation_space = gym.spaces.Box(0, 255, (1, 6, 6), 'uint8')"
    )
    library.A2C("MlpPolicy", resolve_env(env).partition(":")[2]).save("agent")
    assert "uint8[batch, 1, 6, 6]" in canter(f"export agent out.pt2 --env {env}").out


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("export sample out.onx", "Did you mean .onnx?"),
        ("export sample/vecnormalize.zip out.pt2", "not a model"),
        ("export sample/logs/progress.csv out.pt2", "zip"),
        ("export sample out.pt2 --statistics nowhere", "no file of statistics"),
        ("eval agent.zip --env Acrobot-v1", "Acrobot-v1"),
        ("eval hf://name", "OWNER/NAME"),
    ],
)
def test_a_slip_is_one_line(canter, sample, alone, line, advice):
    assert advice in canter(line).refusal
    assert not Path("out.pt2").exists()


def test_a_subclasss_file_plays_as_its_base_and_says_so(canter):
    type("Mine", (library.A2C,), {})("MlpPolicy", "CartPole-v1").save("mine")
    result = canter("eval mine --env CartPole-v1 --episodes 1")
    assert (result.status, "'Mine', and acts here as a plain A2C" in result.err) == (0, True)


def test_export_finds_a_models_classes_in_the_module_of_its_environment(canter, own_env):
    env = own_env("pass\nimport torch\nclass Bend(torch.nn.Tanh): pass")
    resolve_env(env)
    library.A2C("MlpPolicy", "Own-v0", policy_kwargs={"activation_fn": sys.modules.pop("own_envs").Bend}).save("agent")
    assert "own_envs:Bend" in canter("export agent out.pt2").refusal
    assert canter(f"export agent out.pt2 --env {env}").status == 0


def test_a_peers_checkpoint_is_matched_with_its_own_statistics(canter):
    env = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env("CartPole-v1", seed=0))
    sb3.A2C("MlpPolicy", env).learn(5).save("a2c_200_steps")
    assert "trained under a VecNormalize" in canter("eval a2c_200_steps.zip --env CartPole-v1 --episodes 1").err
    assert "trained under a VecNormalize" in canter("convert a2c_200_steps").err
    for steps in (100, 200, 2000):
        env.save(f"a2c_vecnormalize_{steps}_steps.pkl")
    assert "a2c_vecnormalize_200_steps.pkl is" in canter("eval a2c_200_steps.zip --env CartPole-v1 --episodes 1").err
    assert "a2c_vecnormalize_200_steps_canter.pkl" in canter("convert a2c_vecnormalize_200_steps").out

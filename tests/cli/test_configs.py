"""Runs from config files: they train, resume, play and export in the same environment."""

import re
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from canter import PPO, TD3
from canter.cli.environment import spread_env_kwargs
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecFrameStack, VecNormalize
from canter.envs.zoo import FrameSkip
from canter.experiment.folder import open_run
from tests.cli.test_resume import result_of, signalled
from tests.log.test_resume import events

pytestmark = pytest.mark.usefixtures("no_plotting")
SAMPLE = Path(__file__).parents[1] / "experiment" / "run_format_2"
"""Trained on `STACKED`, by the first release with config files. It must open in every later one."""
SMALL = "--seed 0 --checkpoint-every 32 --eval-every 0 --set n_steps=16 --set batch_size=16 --set n_epochs=1"
SMALL += " --set policy_kwargs.net_arch=[4] --set backend=eager"
STACKED = """
Pendulum-v1:
  n_timesteps: 64
  normalize: true
  frame_stack: 2
  env_kwargs: {g: 3, max_episode_steps: 30}
  env_wrapper: {rl_zoo3.wrappers.FrameSkip: {skip: 3}}
"""
STATEFUL = """
Pendulum-v1:
  n_timesteps: 96
  normalize: true
  frame_stack: 2
  env_wrapper:
    - rl_zoo3.wrappers.ActionNoiseWrapper
    - rl_zoo3.wrappers.ActionSmoothingWrapper: {smoothing_coef: 0.5}
    - rl_zoo3.wrappers.DelayedRewardWrapper: {delay: 5}
    - rl_zoo3.wrappers.HistoryWrapper
    - gymnasium.wrappers.TimeLimit: {max_episode_steps: 21}
  callback:
    - rl_zoo3.callbacks.RawStatisticsCallback
    - rl_zoo3.callbacks.SaveVecNormalizeCallback: {save_freq: 40, save_path: kept, name_prefix: s}
"""
PYTHON = """
import gymnasium as gym
from torch import nn
from canter.common.callbacks import BaseCallback

gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)

class Scaled(gym.wrappers.TransformObservation):
    def __init__(self, env, by):
        super().__init__(env, lambda seen: seen[:by[0]], gym.spaces.Box(-9, 9, by))

class Bend(nn.Tanh):
    pass

class Counter(BaseCallback):
    seen = 0
    def _on_step(self):
        self.seen += 1
        self.logger.record("seen", self.seen)
        return True

hyperparams = {"Short-v0": dict(
    n_timesteps=96, normalize=True, env_wrapper=[{Scaled: dict(by=(3,))}], callback=[Counter()],
    learning_rate=lambda progress: 1e-2 * progress**2, policy_kwargs=dict(activation_fn=Bend),
)}
"""


def forget_the_config():
    """As in a new process."""
    gym.registry.pop("Short-v0", None)
    for name in [name for name in sys.modules if name.startswith("config_")]:
        del sys.modules[name]


def mean_return(result):
    assert result.status == 0, result.err
    return float(re.search(r"return +(\S+)", result.out)[1].replace(",", ""))


def by_hand(folder, g):
    options = {"wrapper_class": FrameSkip, "wrapper_kwargs": {"skip": 3}}
    env = make_vec_env("Pendulum-v1", seed=0, env_kwargs={"g": g, "max_episode_steps": 30}, **options)
    env = VecFrameStack(VecNormalize.load(Path(folder, "vecnormalize.zip"), env), 2)
    return evaluate_policy(PPO.load(Path(folder, "model.zip")), env, 2)[0]


def test_eval_rebuilds_the_arguments_wrappers_statistics_and_stack(canter):
    Path("c.yml").write_text(STACKED)
    trained = canter(f"train ppo Pendulum-v1 --config c.yml --env-kwargs g:5 --out run {SMALL}")
    assert (trained.status, "the entry Pendulum-v1 of c.yml" in trained.out) == (0, True), trained.err
    Path("c.yml").unlink()
    assert abs(by_hand("run", 5) - by_hand("run", 3)) > 1
    played = canter("eval run --episodes 2")
    assert (mean_return(played), "10.0 steps" in played.out) == (pytest.approx(by_hand("run", 5), abs=0.051), True)
    assert mean_return(canter("eval run --episodes 2 --env-kwargs g=3")) == pytest.approx(by_hand("run", 3), abs=0.051)
    assert "Did you mean g?" in canter("eval run --env-kwargs gg=3").refusal
    assert "--no-normalize" in canter("export run out.pt2").refusal


def test_an_off_policy_run_stacks_frames_before_it_scales_them(canter):
    Path("c.yml").write_text(STACKED)
    options = "--set learning_starts=60 --set batch_size=4 --set policy_kwargs.net_arch=[4] --set backend=eager"
    assert canter(f"train td3 Pendulum-v1 --config c.yml --out run {options}").status == 0
    assert TD3.load("run/model.zip").normalization.obs_rms.mean.shape == (6,)
    assert "10.0 steps" in canter("eval run --episodes 1").out


def test_a_run_in_format_2_plays_as_it_did(canter):
    assert open_run(SAMPLE).settings.env_wrapper == [{"FrameSkip": {"skip": 3}}]
    assert mean_return(canter(f"eval {SAMPLE} --episodes 2")) == pytest.approx(by_hand(SAMPLE, 3), abs=0.051)


def test_the_zoos_wrappers_and_callbacks_resume_exactly(canter):
    Path("c.yml").write_text(STATEFUL)
    line = f"train ppo Pendulum-v1 --config c.yml {SMALL} --set tensorboard_log=boards --out"
    assert signalled(canter, f"{line} run", signal.SIGTERM, 48).status == 143
    assert "write to 'kept'" in canter("resume run").refusal
    last = canter("resume run --trust")
    assert (last.status, "warning" in last.err) == (0, False), last.err
    assert sorted(file.name for file in Path("kept").iterdir()) == ["s_40_steps.pkl", "s_80_steps.pkl"]
    canter(f"{line} whole")
    assert result_of("run") == result_of("whole")
    raw = [[event for event in events(Path("boards", name)) if "raw/" in str(event)] for name in ("run_1", "whole_1")]
    assert (raw[0], len(raw[0])) == (raw[1], 8)
    assert "21.0 steps" in canter("eval run --episodes 1").out


def test_a_run_from_a_python_config_resumes_plays_and_exports_with_trust(canter, request):
    request.addfinalizer(forget_the_config)
    Path("c.py").write_text(PYTHON, "utf-8-sig")
    line = f"train ppo Short-v0 --config c.py {SMALL} --out"
    assert "--trust" in canter(f"{line} run").refusal
    assert canter(f"{line} whole --trust").status == 0
    assert signalled(canter, f"{line} run --trust", signal.SIGTERM, 48).status == 143
    Path("c.py").write_text(PYTHON.replace("**2", "**3"))
    forget_the_config()
    assert "Python config file is not the same" in canter(f"{line} run --trust").refusal
    for command in ("resume run", "eval run --episodes 1", "export run out.pt2"):
        forget_the_config()
        assert "--trust" in canter(command).refusal
        assert "Short-v0" not in gym.registry
        result = canter(f"{command} --trust")
        assert (result.status, "warning" in result.err) == (0, False), result.err
    assert "float32[batch, 3]" in result.out
    assert result_of("run") == result_of("whole")
    assert result_of("run")[2]["progress.csv"][-2]["seen"] == "96"
    np.testing.assert_allclose(PPO.load("run/model.zip").lr_schedule(0.5), 2.5e-3, rtol=1e-3)


def test_a_module_that_was_imported_is_recorded_and_needs_trust_or_naming(canter, own_env):
    own_env()
    assert canter(f"train ppo Own-v0 --import own_envs --steps 16 --out run {SMALL}").status == 0
    for leave in ("--trust", "--import own_envs"):
        del sys.modules["own_envs"], gym.registry["Own-v0"]
        assert "run imports 'own_envs'" in canter("eval run").refusal
        assert "own_envs" not in sys.modules
        assert canter(f"eval run --episodes 1 {leave}").status == 0


def test_the_zoos_pairs_may_share_one_flag():
    spread = spread_env_kwargs(["train", "--env-kwargs", "a:1", "b=2", "c:'x'", "mine:Own-v0", "--set", "d=1"])
    assert " ".join(spread) == "train --env-kwargs a:1 --env-kwargs b=2 --env-kwargs c:'x' mine:Own-v0 --set d=1"

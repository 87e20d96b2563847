"""Evaluation during `canter train`, the best model, and where the settings come from."""

import signal
from pathlib import Path

import pytest

from canter import DQN, PPO
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecNormalize
from canter.experiment.evaluating import default_interval
from canter.experiment.folder import open_run
from canter.experiment.training import resolve_settings
from canter.log import restore_logged_data
from canter.training import sealing
from tests.cli.test_resume import RUN, result_of, signalled
from tests.cli.test_train import same_weights
from tests.log.lives import killed, needs_fork

pytestmark = pytest.mark.usefixtures("no_plotting")
LINE = f"train ppo CartPole-v1 {RUN} --seed 5"


def test_the_best_model_is_that_of_the_best_evaluation_with_the_statistics_of_its_moment(canter):
    out = canter(f"{LINE} --eval-every 32 --eval-episodes 2 --out run").out
    tests = restore_logged_data("run")["eval"]
    assert tests["step"].tolist() == [32, 64, 96, 128, 160, 192]
    best, step = PPO.load("run/best_model.zip"), tests["step"][tests["mean_reward"].argmax()]
    assert best.num_timesteps == step < 192
    assert best.normalization.obs_rms.count == pytest.approx(step + 2, abs=0.01)
    assert f"{tests['mean_reward'].max():.1f} in test, at step {step}" in out
    envs = VecNormalize.load("run/best_model.zip", make_vec_env("CartPole-v1", 2, seed=7))  # training has 5 and 6
    assert evaluate_policy(best, envs, 2)[0] == tests["mean_reward"].max()
    assert f"trained for {step} steps" in canter("eval run --best --episodes 1").out

    canter(f"{LINE} --eval-every 0 --out plain")
    assert result_of("plain")[:2] == result_of("run")[:2]
    assert "eval" not in restore_logged_data("plain")
    assert "best_model.zip" in canter("eval plain --best").refusal
    assert "--eval-every was 32, and is now 64" in canter(f"{LINE} --eval-every 64 --out run").refusal


@needs_fork
def test_evaluations_and_the_best_model_are_exact_across_kills(canter):
    line = f"{LINE} --eval-every 32 --eval-episodes 2 --out"
    killed(lambda: signalled(canter, f"{line} run", signal.SIGKILL, 64))
    assert Path("run/best_model.zip").exists()
    killed(lambda: signalled(canter, "resume run", signal.SIGKILL, 32))
    assert not Path("run/best_model.zip").exists()  # it was from after the checkpoint
    assert signalled(canter, "resume run", signal.SIGINT, 192).status == 130
    assert canter(f"{LINE} --out run").status == 0
    canter(f"{line} whole")
    assert result_of("run") == result_of("whole")
    assert same_weights(PPO.load("run/best_model.zip"), PPO.load("whole/best_model.zip"))


def test_a_run_that_evaluates_stays_sealed_and_learns_the_same(canter, monkeypatch):
    answers, is_sealed = [], sealing._training_is_sealed
    monkeypatch.setattr(sealing, "_training_is_sealed", lambda *all: answers.append(is_sealed(*all)) or answers[-1])
    line = "train dqn CartPole-v1 --no-tuned --steps 400 --seed 0 --set backend=replay --set buffer_size=400"
    canter(f"{line} --eval-every 150 --out run")
    assert set(answers) == {True}
    assert restore_logged_data("run")["eval"]["step"].tolist() == [152, 300, 400]
    canter(f"{line} --eval-every 0 --out plain")
    assert same_weights(DQN.load("run/model.zip"), DQN.load("plain/model.zip"))


def test_an_episode_with_no_time_limit_is_cut_short_and_the_summary_says_so(canter, monkeypatch):
    monkeypatch.setattr("canter.experiment.evaluating._SHORTEST_CUT", 10)  # the goal is 13 steps away
    assert "(5 cut short)" in canter("train a2c CliffWalking --no-tuned --steps 5 --set backend=eager --out run").out
    assert restore_logged_data("run")["eval"]["mean_ep_length"].tolist() == [10]


def test_an_evaluation_that_fails_does_not_cost_the_run(canter, own_env):
    env = own_env("def reset(self, seed=None, **_): assert seed != 7, 'taken'; return super().reset(seed=seed)")
    result = canter(f"train ppo {env} {RUN} --seed 5 --out run")
    assert (result.status, "taken" in result.err, open_run("run").is_finished) == (0, True, True)


@pytest.mark.parametrize(
    ("env", "steps", "interval"),
    [("CartPole-v1", 10**5, 25_000), ("Pendulum-v1", 20_000, 10_000), ("Acrobot-v1", 10**7, 500_000)],
)
def test_by_default_evaluation_is_cheap_beside_training(env, steps, interval):
    assert default_interval(resolve_settings("ppo", env, steps, {}, tuned=False)) == interval


def test_the_output_says_where_the_settings_came_from_and_steps_default_to_the_configs(canter, own_env):
    small = "--set backend=eager --eval-every 0"
    assert "Using the RL Zoo's tuned settings" in canter(f"train a2c CartPole-v1 --steps 40 {small} --out tuned").out
    assert open_run("tuned").settings.n_envs == 8
    assert "tuned settings" in canter(f"train a2c CartPole-v1 --steps 40 {small} --no-tuned --out tuned").refusal

    own_env()
    Path("a2c.yml").write_text("Own-v0:\n  n_timesteps: 2e1\n  policy: MlpPolicy\n  gamma: 0.5\n")
    line = (
        f"train a2c Own-v0 --config a2c.yml --import own_envs --env-kwargs sutton_barto_reward=true {small} --out run"
    )
    out = canter(line).out
    assert ("a2c.yml" in out, "Finished after 20 steps" in out, "canter eval run --trust" in out) == (True, True, True)
    settings = open_run("run").settings
    assert (settings.options["gamma"], settings.env_kwargs) == (0.5, {"sutton_barto_reward": True})

"""`canter tune`, with real training."""

import csv
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from canter.experiment import tune
from canter.experiment.folder import open_run
from canter.experiment.running import result_of
from canter.experiment.tuning.trial import TrialJob

SMALL = "--steps 60 --evaluations 2 --eval-episodes 1 --seed 5 --no-tuned --set n_steps=10 --out found"


@pytest.fixture(autouse=True)
def nothing_to_compile(monkeypatch, no_plotting):
    monkeypatch.setenv("CANTER_BACKEND", "eager")


def table(folder="found"):
    with Path(folder, "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_config_gives_the_very_runs_of_the_best_trial(canter):
    Path("poor.yml").write_text("Pendulum-v1: {learning_rate: 0.5, n_envs: 2, frame_stack: 2}")
    env = "a2c Pendulum-v1 --config poor.yml --env-kwargs g:2 max_episode_steps:20"
    tuned = canter(f"tune {env} {SMALL} --trials 3 --seeds 2 --set normalize=true --launcher sequential")
    assert tuned.status == 0 and "optimistic" in tuned.out
    best = max(table(), key=lambda row: float(row["score"]))
    assert best["trial"] != "0" and "n_steps" not in best
    command = tuned.out.splitlines()[-1].strip().removeprefix("canter ")
    assert shlex.split(command)[-4:] == ["--seeds", "10", "--seed", "2005"]
    assert canter(f"{command} --seeds 2 --seed 5 --eval-episodes 1 --launcher sequential --out runs").status == 0
    runs = [open_run(file) for file in Path("runs").glob("*/settings.yml")]
    assert {f"seed {run.settings.seed}": result_of(run).last.mean for run in runs} == {
        name: float(best[name]) for name in ("seed 5", "seed 1005")
    }
    assert "3 trials already" in canter(f"tune {env} {SMALL} --trials 3 --seeds 2 --set normalize=true").out


def test_workers_run_the_users_environment_to_the_same_scores_and_outlive_its_faults(canter, own_env):
    own_env("def __init__(self, bad=False): super().__init__(); self.gravity = float('nan') if bad else 9.8")
    search = f"tune a2c Own-v0 --import own_envs {SMALL} --trials 6 --sampler random --pruner none"
    search += " --search 'env_kwargs.bad=[true,false]' --search 'learning_rate=log(1e-3,0.1)'"
    search += " --confirm 1"
    result = canter(f"{search} --workers 2")
    assert "chosen on 1 further seed" in result.out and table()[0]["confirmed score"]
    assert result.status == 0 and "--import own_envs" in result.out.splitlines()[-1]
    assert canter(f"{search} --launcher sequential --out alone").status == 0
    assert [row | {"seconds": 0} for row in table()] == [row | {"seconds": 0} for row in table("alone")]
    assert {(row["env_kwargs.bad"], row["state"]) for row in table()[1:]} == {("True", "failed"), ("False", "complete")}


def test_trials_with_any_rollout_are_asked_at_the_same_steps_and_stop_when_told(tmp_path):
    import optuna

    class Second(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 2 and trial.last_step == 40

    widths = iter([50, 5])
    given = dict(steps=60, seeds=2, evaluations=3, eval_episodes=1, tuned=False, launcher="sequential", out=tmp_path)
    result = tune("a2c", "CartPole-v1", trials=3, space=lambda _: {"n_steps": next(widths)}, pruner=Second(), **given)
    asked = [trial.intermediate_values for trial in result.study.trials]
    assert [[*steps] for steps in asked] == [[20, 40, 60, 120], [20, 40, 60, 120], [20, 40]]
    assert asked[1][60] == result.trials[1].scores[0] and asked[1][120] == sum(result.trials[1].scores) / 2
    assert (result.trials[2].state, result.trials[2].scores) == ("pruned", [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_search_with_a_summary(canter, monkeypatch, number):
    run = TrialJob.run
    monkeypatch.setattr(
        TrialJob, "run", lambda job, *rest: os.kill(os.getpid(), number) if job.number else run(job, *rest)
    )
    result = canter(f"tune a2c CartPole-v1 {SMALL} --launcher sequential")
    assert result.status == 128 + number and f"Stopped by {number.name} after 1 of 50 trials" in result.out
    assert [row["state"] for row in table()] == ["complete", "unfinished"] and Path("found/best.yml").is_file()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trials 0", "--trials must be"),
        ("--sampler tpee", "Did you mean tpe"),
        ("--pruner hyperband", "no pruner"),
        ("--timeout soon", "--timeout must be"),
        ("--address here:1", "for the ray launcher"),
        ("--search gamma", "key=range"),
        ("--search 'gamma=[0.5]' --space s.yml", "do not go together"),
        ("--search 'gamma=[0.5]' --set gamma=0.9", "nothing to search"),
        ("--space missing.yml", "missing.yml"),
        ("--extend", "--search or --space"),
        ("--set gama=0.9", "Did you mean gamma"),
        ("--seed 4294967295", "largest seed"),
    ],
)
def test_a_slip_is_one_line_and_writes_nothing(canter, flags, cause):
    assert cause in canter(f"tune ppo CartPole-v1 {flags}").refusal
    assert not Path("runs").exists()


def test_without_optuna_the_extra_is_named(canter, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert "[tune]" in canter("tune ppo CartPole-v1").refusal


def test_help_loads_neither_optuna_nor_pytorch():
    script = "import sys, canter.cli; canter.cli.main(['tune', '-h']); print({'optuna', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.endswith("set()\n")

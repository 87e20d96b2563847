import csv
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml

from canter import A2C, PPO
from canter.cli import learning
from canter.common.env_util import make_vec_env

SHORT = "--no-tuned --eval-every 0 --steps 128 --set n_steps=64 --set n_epochs=1 --set backend=eager"
pytestmark = pytest.mark.usefixtures("no_plotting")


def settings_of(folder):
    return yaml.safe_load(Path(folder, "settings.yml").read_text())


def same_weights(one, other):
    return all(map(torch.equal, one.policy.parameters(), other.policy.parameters()))


def on_step(count, action):
    return (
        f"def step(self, a):\n        self.calls += 1\n        if self.calls == {count}: {action}\n"
        "        return super().step(a)"
    )


def test_a_run_has_its_model_settings_and_logs_and_the_summary_says_so(canter):
    result = canter(
        "train PPO CartPole --no-tuned --steps 1.28e2 --seed 3 --set n_steps=64 --set backend=replay --out 'my run'"
    )
    assert result.status == 0
    assert PPO.load("my run/model.zip").num_timesteps == 128
    settings = settings_of("my run")
    assert [settings[key] for key in ("algorithm", "env", "steps", "seed")] == ["ppo", "CartPole-v1", 128, 3]
    with open("my run/logs/progress.csv") as file:
        assert [row["train/n_updates"] for row in csv.DictReader(file)] == ["", "10", "20"]
    with open("my run/logs/0.monitor.csv") as file:
        returns = [float(row["r"]) for row in csv.DictReader(list(file)[1:])]
    assert f"{sum(returns) / len(returns):.1f}, the mean of the last {len(returns)} episodes" in result.out
    for part in ("steps/s", "replay, on cpu", "canter eval 'my run'"):
        assert part in result.out
    assert "\x1b" not in result.out


def test_the_command_trains_the_same_model_as_the_script_with_the_recorded_seed(canter):
    canter("train a2c CartPole-v1 --no-tuned --steps 60 --set n_envs=2 --set gamma=0.9 --set backend=eager --out run")
    seed = settings_of("run")["seed"]
    scripted = A2C("MlpPolicy", make_vec_env("CartPole-v1", 2), gamma=0.9, seed=seed, backend="eager").learn(60)
    assert same_weights(A2C.load("run/model.zip"), scripted)


def test_typed_settings_reach_the_model(canter):
    canter(
        f"train ppo Pendulum-v1 {SHORT} --out run --set learning_rate=lin_3e-4 --set normalize_advantage=False "
        "--set policy_kwargs='dict(net_arch=[16])' --set policy_kwargs.activation_fn=nn.ReLU"
    )
    model = PPO.load("run/model.zip")
    assert model.lr_schedule(0.5) == pytest.approx(1.5e-4)
    assert model.normalize_advantage is False
    linear, activation = model.policy.mlp_extractor.policy_net
    assert (linear.out_features, type(activation)) == (16, torch.nn.ReLU)


def test_default_folders_are_numbered(canter):
    for _ in range(2):
        canter(f"train ppo CartPole-v1 {SHORT}")
    assert sorted(path.parent.name for path in Path("runs").glob("*/model.zip")) == [
        "ppo_CartPole-v1_1",
        "ppo_CartPole-v1_2",
    ]


def test_an_existing_run_is_left_alone(canter, sample):
    before = {path: path.read_bytes() for path in sample.rglob("*.*")}
    assert "already holds a run" in canter(f"train ppo CartPole-v1 {SHORT} --out sample").refusal
    assert {path: path.read_bytes() for path in sample.rglob("*.*")} == before


def test_an_unwritable_folder_is_one_line(canter):
    Path("file").touch()
    assert "Cannot write a run in" in canter(f"train ppo CartPole-v1 {SHORT} --out file/run").refusal


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("trian", "Did you mean train?"),
        ("train ppo", "ENV"),
        ("train ppo CartPole-v1 --step 5", "--steps"),
        ("train pp0 CartPole-v1", "Did you mean ppo?"),
        ("train ppo cartpol", "Did you mean CartPole-v1?"),
        ("train ppo Pendulum-v0", "Did you mean Pendulum-v1?"),
        ("train ppo [/bold]zzz", "'[/bold]zzz'"),
        ("train ppo no_such_module:Env-v0", "Cannot import 'no_such_module'"),
        ("train ppo CartPole-v1 --steps 1.5", "--steps must be a whole number"),
        ("train ppo CartPole-v1 --seed 1e10", "--seed must be at most"),
        ("train ppo CartPole-v1 --seed 1 --set seed=2", "twice"),
        ("train ppo CartPole-v1 --set gama=0.9", "Did you mean gamma?"),
        ("train ppo CartPole-v1 --set n_envs=0", "n_envs must be a whole number of at least 1"),
        ("train ppo CartPole-v1 --set use_sde=true", "continuous actions"),
        ("train ppo CartPole-v1 --set device=gpu", "gpu"),
        ("train ppo FrozenLake-v1 --set normalize=true", "normalize.norm_obs=false"),
    ],
)
def test_a_slip_is_one_line_and_writes_nothing(canter, line, advice):
    assert advice in canter(line).refusal
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(("env", "package"), [("LunarLander-v3", "Box2D"), ("ALE/Pong-v5", "ale_py")])
def test_a_missing_package_is_named(canter, monkeypatch, env, package):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install" in canter(f"train ppo {env}").refusal
    assert list(Path().iterdir()) == []


def test_without_the_plotting_extra_one_line_says_how_to_get_it(canter):
    result = canter(f"train ppo CartPole-v1 {SHORT} --out run")
    (line,) = result.err.splitlines()
    assert result.status == 0
    assert "pip install '.[plot]'" in line


def test_a_plotting_failure_does_not_lose_the_model(canter, monkeypatch):
    monkeypatch.setattr("canter.experiment.curves.save_curves", lambda *_: 1 / 0)
    result = canter(f"train ppo CartPole-v1 {SHORT} --out run")
    assert (result.status, PPO.load("run/model.zip").num_timesteps) == (0, 128)
    assert "division by zero" in result.err


def test_a_pipe_gets_progress_as_lines(canter, monkeypatch):
    monkeypatch.setattr(learning, "SECONDS_A_LINE", 0)
    lines = canter(f"train ppo CartPole-v1 {SHORT} --seed 0").out.splitlines()
    assert lines[1].startswith("64/128  return ")
    assert lines[1].endswith(" left")


def test_a_terminal_gets_the_live_bar_and_no_lines(canter, monkeypatch):
    monkeypatch.setattr(learning, "SECONDS_A_LINE", 0)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    out = canter(f"train ppo CartPole-v1 {SHORT}").out
    assert "0/128" in out
    assert "128/128" in out
    assert "\n64/128" not in out


def test_an_exit_during_training_still_saves(canter, own_env):
    with pytest.raises(SystemExit):
        canter(f"train ppo {own_env(on_step(100, 'raise SystemExit(1)'))} {SHORT} --out run")
    assert PPO.load("run/model.zip").num_timesteps == 99


def test_ctrl_c_without_checkpoints_saves_at_the_next_step_and_puts_the_handler_back(canter, own_env):
    handler = signal.getsignal(signal.SIGINT)
    env = own_env(on_step(100, "signal.raise_signal(signal.SIGINT)"))
    result = canter(f"train ppo {env} {SHORT} --no-checkpoints --out run")
    assert result.status == 130
    assert "Stopped by SIGINT after 100 steps. What has been learned is saved." in result.out
    assert PPO.load("run/model.zip").num_timesteps == 100
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_environment(canter, own_env):
    stuck = "signal.raise_signal(signal.SIGINT); signal.raise_signal(signal.SIGINT); time.sleep(1000)"
    assert canter(f"train ppo {own_env(on_step(100, stuck))} {SHORT} --out run").status == 130
    assert PPO.load("run/model.zip").num_timesteps == 99


def test_a_failing_environment_leaves_the_model_and_the_traceback(canter, own_env):
    assert "step 99" in canter(f"train ppo {own_env(on_step(100, '1 / 0'))} {SHORT} --out run").refusal
    assert PPO.load("run/model.zip").num_timesteps == 99
    assert "own_envs.py" in Path("run/logs/error.txt").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="there, terminating a process cannot be handled")
def test_sigterm_to_a_real_process_saves_the_run(tmp_path):
    command = [sys.executable, "-m", "canter", *["train", "ppo", "CartPole-v1", "--steps", "1e9", "--out", "run"]]
    progress = tmp_path / "run/logs/progress.csv"
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and not (progress.exists() and progress.stat().st_size):
                time.sleep(0.05)
            process.terminate()
            out, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 143
    assert f"Stopped by SIGTERM after {PPO.load(tmp_path / 'run/model.zip').num_timesteps:,} steps" in out
    assert (tmp_path / "run/learning-curve.png").read_bytes().startswith(b"\x89PNG")

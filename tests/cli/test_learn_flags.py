import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from canter import academy
from canter.academy.settings import load_settings
from canter.academy.settings.schema import CheckpointSettings, EngineSettings, EnvSettings
from canter.experiment.errors import RunError

CASES = Path(__file__).parents[1] / "academy" / "settings" / "cases"
FLAT, RAMP = (CASES / "old_flat.yaml").as_posix(), (CASES / "curricula" / "ramp").as_posix()


@pytest.fixture
def asked(canter, monkeypatch):
    """The settings that a command line would train with. `asked.err` has its warnings."""
    runs = []
    monkeypatch.setattr(academy, "learn", runs.append)

    def run(line):
        result = canter(f"learn {line}")
        assert result.status == 0, result.err
        run.err = result.err
        return runs.pop()

    return run


def test_todays_flags(asked):
    settings = asked(
        "--env=Ball --run-id r/1 --results-dir=out --force --initialize-from=first --seed 0 --num-envs=2 --num-areas 3 "
        "--base-port=6000 --timeout-wait 1.5 --max-lifetime-restarts -1 --restarts-rate-limit-n=4 --host=::1 "
        "--restarts-rate-limit-period-s=5 --width=1 --height=2 --quality-level=0 --time-scale=2.5 --torch-device=cpu "
        "--target-frame-rate -1 --capture-frame-rate=0 --no-graphics-monitor --deterministic --target-reward=-3 "
        "--env-args -batch --level=2 --env-kwargs a=1 b=2 '' --"
    )
    words = ("-batch", "--level=2", "--env-kwargs", "a=1", "b=2", "", "--")
    assert settings.env_settings == EnvSettings("Ball", words, 6000, 2, 3, 0, 1.5, -1, 4, 5, 0, "::1")
    assert settings.engine_settings == EngineSettings(1, 2, 0, 2.5, -1, 0, False, True)
    assert settings.checkpoint_settings == CheckpointSettings("r/1", "out", force=True, initialize_from="first")
    behavior = settings.behavior("Any")
    assert (behavior.network_settings.deterministic, behavior.target_reward) == (True, -3)
    assert (settings.torch_settings.device, asked.err) == ("cpu", "")


def test_the_old_flags(asked):
    settings = asked(
        f"'{FLAT}' --train --load '--curriculum={RAMP}' --lesson=1 --save-freq=1e3 --keep-checkpoints=2 --num-runs=3 "
        "--slow --width=640 --worker-id=4 --no-graphics"
    )
    assert settings.checkpoint_settings == CheckpointSettings(resume=True, num_runs=3, lesson=1)
    assert settings.engine_settings == EngineSettings(640, 720, 5, 1, 60, no_graphics=True)
    assert (settings.env_settings.worker_id, list(settings.curriculum)) == (4, ["RampLearning"])
    for behavior in (*settings.behaviors.values(), settings.default_settings):
        assert (behavior.checkpoint_interval, behavior.keep_checkpoints) == (1000, 2)
    assert "NOT TRAINING" not in asked.err


def test_a_flat_config_trains_only_when_told_to(asked):
    assert asked(f"'{FLAT}'").checkpoint_settings.inference
    assert "NOT TRAINING" in asked.err and "--train" in asked.err
    assert asked(f"'{FLAT}' --inference").checkpoint_settings.inference
    assert "NOT TRAINING" not in asked.err


def test_flags_beat_the_file_and_leave_the_rest(asked):
    Path("c.yaml").write_text(
        "behaviors: {A: {even_checkpoints: true}}\nenv_settings: {seed: 4, num_areas: 2, env_args: [a, 1]}\n"
        "engine_settings: {time_scale: 9, no_graphics: true}\ncheckpoint_settings: {inference: true, resume: true}"
    )
    plain, flagged = asked("c.yaml"), asked("c.yaml --seed=-1 --slow --train --save-freq 7 --initialize-from a")
    assert (plain.env_settings.seed, plain.env_settings.env_args) == (4, ("a", "1"))
    assert flagged.env_settings == dataclasses.replace(plain.env_settings, seed=-1)
    assert (flagged.engine_settings.time_scale, flagged.engine_settings.no_graphics) == (1, True)
    assert flagged.checkpoint_settings == CheckpointSettings(initialize_from="a")
    assert flagged.behavior("A").checkpoint_interval == 7
    assert "line 4: resume has no effect" in asked.err


def test_a_docker_volume_holds_the_files(asked, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    (volume / "c.yaml").write_text("behaviors: {A: {}}")
    (volume / "Ball.x86_64").touch()
    line = f"c.yaml '--docker-target-name={volume.as_posix().lstrip('/')}'"
    settings = asked(f"{line} --env=Ball")
    assert Path(settings.env_settings.env_path) == volume / "Ball"
    assert Path(settings.checkpoint_settings.results_dir) == volume / "results"
    assert asked(f"{line} --env=CartPole-v1").env_settings.env_path == "CartPole-v1"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--resume --force", "--force has no effect"),
        ("--resume --initialize-from=a", "--initialize-from has no effect"),
        ("--lesson=2", "there is no curriculum"),
        (f"--lesson=3 '--curriculum={RAMP}'", "from 0 to 2"),
        ("--inference --save-freq=5", "nothing is trained"),
        ("--no-graphics --no-graphics-monitor", "no player draws"),
        ("--env-args=-x --run-id=a", "--run-id will go to the environment"),
    ],
)
def test_a_flag_that_has_no_effect_is_named(asked, line, cause):
    asked(line)
    (warning,) = asked.err.splitlines()
    assert cause in warning


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--train --inference", "do not go together"),
        ("--num-envs=0", "--num-envs must be a whole number of at least 1"),
        ("--time-scale=nan", "--time-scale must be a number above 0"),
        ("--base-port=65535 --worker-id=1", "past 65535"),
        ("--run-id=", "--run-id cannot be ''"),
        ("--run-id=.", "inside the results folder"),
        ("--run-id=/etc", "inside the results folder"),
        ("--step-unit=frames", "agent_steps"),
        ("--resum", "--resume"),
        ("--curriculum=nowhere", "Cannot read nowhere"),
        ("nowhere.yaml", "Cannot read nowhere.yaml"),
        ("--env-args -x --check", "Put --check before it"),
    ],
)
def test_a_bad_flag_is_one_line(canter, asked, line, cause):
    assert cause in canter(f"learn {line}").refusal


def test_an_unknown_flag_from_python():
    with pytest.raises(RunError, match="Did you mean run_id"):
        load_settings(None, runid="a")


def test_check_prints_what_reads_back_to_the_same_run(canter, asked):
    line = f"'{FLAT}' --train '--curriculum={RAMP}' --run-id=1e5 --slow"
    result = canter(f"learn {line} --check")
    assert "# RampLearning: lesson 1 waits for 2 more episodes" in result.out
    assert "not listed under behaviors gets default_settings" in result.out
    assert "curiosity" in result.out and "curiosity" not in result.err
    assert os.listdir() == []
    Path("resolved.yaml").write_text(result.out, encoding="utf-8")
    assert asked("resolved.yaml") == asked(line)


def test_debug_shows_the_settings_and_a_traceback(canter):
    result = canter("learn --env=CartPole-v1 --resume --debug")
    assert "debug: true" in result.out
    assert "Traceback" in result.err and result.err.splitlines()[-1].startswith("error: Cannot resume")


def test_check_loads_nothing_heavy_and_survives_a_narrow_pipe(tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "behaviors: {Zoë 球: {}}\nenvironment_parameters: {é: 1}", encoding="utf-8"
    )
    code = "import sys; from canter.cli import main; main(); assert not {'torch', 'numpy'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "learn", config, "--check"]
    printed = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    (tmp_path / "back.yaml").write_bytes(printed.stdout)
    assert load_settings(tmp_path / "back.yaml") == load_settings(config)


def test_the_flags_of_the_releases_between(asked, canter):
    Path("s.yaml").write_text("wind: {sampler-type: uniform, min_value: 0, max_value: 3}")
    settings = asked("--cpu --sampler=s.yaml")
    assert (settings.torch_settings.device, list(settings.environment_parameters)) == ("cpu", ["wind"])
    assert "do not go together" in canter("learn --cpu --torch-device=cuda --check").err


def test_plot_draws_each_brain_of_a_run(canter, monkeypatch):
    drawn = []
    monkeypatch.setattr("canter.experiment.curves._draw_bands", lambda _, *what: drawn.append(what))
    Path("run/run_logs").mkdir(parents=True)
    Path("run/run_logs/training_status.json").write_text("{}")
    assert "nothing to plot" in canter("plot run").err
    header = "time/total_timesteps,rollout/ep_rew_mean\n"
    for brain, rows in {"A": header + "10,1\n20,2\n", "B": header + "10,5\n20,3\n", "Late": ""}.items():
        Path("run", brain).mkdir()
        Path("run", brain, "progress.csv").write_text(rows)
    assert canter("plot run").status == canter("plot run/B").status == 0
    ends = [{label: band.value[-1] for band, label in zip(*what)} for what in drawn]
    assert ends == [{"A": 2, "B": 3}, {"B": 3}]

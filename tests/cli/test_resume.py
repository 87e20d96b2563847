import csv
import shutil
import signal
from pathlib import Path

import pytest
import torch

from canter import PPO
from canter.experiment.folder import open_run, sole_writer
from canter.experiment.saved import find_saved
from canter.training.resume import newest_checkpoint
from tests.log.lives import killed, needs_fork
from tests.log.test_resume import events

RUN = (
    "--no-tuned --steps 192 --checkpoint-every 64 --set n_steps=16 --set n_envs=2 --set batch_size=32 --set n_epochs=1 "
    "--set normalize=true --set learning_rate=lin_3e-3 --set policy_kwargs.net_arch=[4] --set backend=eager"
)
STOPPED = Path(__file__).parents[1] / "experiment" / "run_format_1_stopped"
"""Stopped at step 96 of 192 by the first release with checkpoints. Every later one must go on with it."""
pytestmark = pytest.mark.usefixtures("no_plotting")


def signalled(canter, line, number, step):
    """The process gets the signal in the middle of the update that follows that step."""
    train = PPO.train

    def interrupted(model):
        if model.num_timesteps == step:
            signal.raise_signal(number)
        train(model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PPO, "train", interrupted)
        return canter(line)


def result_of(folder):
    def rows(file):
        lines = [line for line in file.read_text().splitlines() if not line.startswith("#")]
        clock = ("t", "time/fps", "time/time_elapsed")
        return [{key: value for key, value in row.items() if key not in clock} for row in csv.DictReader(lines)]

    model = PPO.load(Path(folder, "model.zip"))
    weights = torch.nn.utils.parameters_to_vector(model.policy.parameters()).tolist()
    logs = {file.name: rows(file) for file in Path(folder, "logs").glob("*.csv")}
    return weights, model.normalization.obs_rms.mean.tolist(), logs


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@needs_fork
def test_a_run_that_is_killed_and_stopped_ends_as_one_that_never_was(canter, own_env):
    line = f"train ppo {own_env()} {RUN} --set tensorboard_log=boards --out"
    killed(lambda: signalled(canter, f"{line} run", signal.SIGKILL, 128))
    assert "trained for 64 steps" in canter("eval run --trust --episodes 1").out
    assert "add --trust" in canter("resume run").refusal

    stopped = signalled(canter, "resume run --trust", signal.SIGTERM, 96)
    assert stopped.status == 143
    for part in ("from step 64.", "Stopped by SIGTERM after 96 steps", "canter resume run --trust"):
        assert part in stopped.out
    killed(lambda: signalled(canter, f"{line} run", signal.SIGKILL, 160))
    assert "trained for 128 steps" in canter("eval run --trust --episodes 1").out
    assert "trained for 96 steps" in canter("eval run/model.zip --trust --episodes 1").out
    assert signalled(canter, f"{line} run", signal.SIGINT, 160).status == 130
    last = canter("resume run --trust")
    assert (last.status, "warning" in last.err, "Finished after 192 steps" in last.out) == (0, False, True)

    canter(f"{line} whole --seed {open_run('run').settings.seed}")
    assert result_of("run") == result_of("whole")
    assert sorted(folder.name for folder in Path("boards").iterdir()) == ["run_1", "whole_1"]
    ours, whole = ([each for each in events(f"boards/{name}_1") if each[1] != "time/fps"] for name in ("run", "whole"))
    assert str(ours) == str(whole)

    before = files_in("run")
    again = canter(f"{line} run")
    assert (again.status, "it is finished" in again.out) == (0, True)
    assert "run is finished" in canter("resume run --trust").refusal
    assert files_in("run") == before


@pytest.fixture
def stopped(tmp_path):
    return Path(shutil.copytree(STOPPED, tmp_path / "run"))


def test_a_stopped_run_in_format_1_plays_and_goes_on(canter, stopped):
    assert PPO.load(newest_checkpoint(stopped / "checkpoints")).num_timesteps == 96
    earlier = result_of("run")[2]["0.monitor.csv"]
    shutil.rmtree("run/logs")
    Path("run/model.zip").unlink()
    assert find_saved("run").model_file.parent.name == "checkpoints"
    assert canter("export run agent.pt2").status == 0
    assert "from step 96." in canter("resume run").out
    logs = result_of("run")[2]
    assert [int(row["time/total_timesteps"]) for row in logs["progress.csv"]] == [*range(32, 193, 32), 192]
    assert logs["0.monitor.csv"][: len(earlier)] == earlier != []


def test_other_settings_are_named_and_nothing_is_touched(canter, stopped):
    before = files_in("run")
    refusal = canter(f"train ppo CartPole-v1 {RUN} --steps 500 --set policy_kwargs.net_arch=[5] --out run").refusal
    assert "--steps was 192, and is now 500; policy_kwargs.net_arch was [4], and is now [5]." in refusal
    assert "the algorithm was 'ppo', and is now 'a2c'." in canter("train a2c CartPole-v1 --out run").refusal
    assert files_in("run") == before

    settings = stopped / "settings.yml"
    settings.write_text(settings.read_text().replace("n_epochs: 1", "n_epochs: 2"))
    before = files_in("run")
    assert "n_epochs was 1, and is now 2" in canter("resume run").refusal
    assert before.items() <= files_in("run").items()


def test_damaged_checkpoints_fall_back_and_never_cost_the_model_file(canter, stopped):
    older, newer = sorted(stopped.glob("checkpoints/checkpoint-*.zip"))
    model, whole = Path("run/model.zip").read_bytes(), older.read_bytes()
    for file in (older, newer):
        file.write_bytes(whole[:100])
    assert "is whole" in canter("resume run").refusal
    assert Path("run/model.zip").read_bytes() == model
    older.write_bytes(whole)
    assert "falls back" in canter("resume run").err
    assert [row["time/total_timesteps"] for row in result_of("run")[2]["progress.csv"]].count("96") == 1


@needs_fork
def test_a_run_that_another_process_holds_is_refused_untouched(canter, stopped, monkeypatch):
    def intruder():
        for line in ("resume run", f"train ppo CartPole-v1 {RUN} --out run"):
            assert "run is in use" in canter(line).refusal

    monkeypatch.setattr("canter.training.resume.lock._PATIENCE", 0)
    with sole_writer(Path("run")):
        before = files_in("run")
        killed(intruder)
        assert files_in("run") == before


def test_what_cannot_be_resumed_says_why(canter, sample, stopped):
    Path("empty").mkdir()
    assert "not a run folder" in canter("resume empty").refusal
    assert "There is no run" in canter("resume nowhere").refusal
    assert "made without them" in canter("resume sample").refusal
    shutil.rmtree("run/checkpoints")
    assert "have been deleted" in canter("resume run").refusal
    assert "do not go together" in canter("train ppo CartPole-v1 --no-checkpoints --checkpoint-every 5").refusal


def test_checkpoints_can_be_turned_off_and_a_false_start_does_not_spoil_a_folder(canter):
    Path("run/logs").mkdir(parents=True)
    assert (
        canter("train a2c CartPole-v1 --no-tuned --steps 5 --set backend=eager --no-checkpoints --out run").status == 0
    )
    assert newest_checkpoint("run/checkpoints") is None
    assert open_run("run").is_finished

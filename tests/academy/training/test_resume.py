"""Never losing a run."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings import SettingsWarning
from canter.academy.training import keeper
from canter.academy.training.status import read_status
from canter.academy.unity import PlayerStopped
from canter.experiment.errors import RunError
from canter.log import restore_series
from tests.academy.training.mocks import Corridor, Tape, column, config, files_in, lessons, run, saved_in, status_in

pytestmark = [pytest.mark.usefixtures("taped"), pytest.mark.filterwarnings("error::UserWarning")]
forks = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
SAMPLE = Path(__file__).with_name("training_status_1.json")


def at(exchange, action):
    return Corridor(hook=lambda world, _: world.exchanges == exchange and action())


def failing(error):
    def fail():
        raise error

    return fail


def in_child(job):
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join()
    return child.exitcode


def test_a_run_that_exists_needs_resume_or_force(taped):
    with pytest.raises(RunError, match="Cannot resume"):
        run(resume=True)
    assert not taped.exists()
    run(config(["A", "B"], checkpoint_interval=30), Corridor(["A", "B"]))
    (taped / "A" / "notes.txt").write_text("mine")
    before = files_in(taped)
    with pytest.raises(RunError, match="already holds a run"):
        run()
    assert files_in(taped) == before
    run(config(max_steps=20), force=True)
    assert column(taped / "A") == [20] and [path.name for path in taped.glob("*/*-*.zip")] == ["A-20.zip"]
    assert (taped / "A" / "notes.txt").read_text() == "mine" and not list(taped.glob("B*"))


def test_a_start_that_failed_is_no_run():
    with pytest.raises(RunError, match="no settings"):
        run(config(["B"]))
    assert run().brains["A"].steps == 100


@pytest.mark.parametrize(
    ("action", "raised"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
        (failing(OSError("the game broke")), OSError),
    ],
)
def test_a_run_that_is_stopped_is_saved_and_goes_on(taped, action, raised):
    first = at(17, action)
    with pytest.raises(raised):
        run(world=first)
    assert (taped / "A.onnx").read_text() == "30"
    second = Corridor()
    result = run(world=second, resume=True)
    assert (result.models["A"].weights, result.brains["A"].episodes, second.exchanges) == (100, 20, 35)
    assert column(taped / "A") == [20, 40, 60, 80, 100]
    assert result.seed == first.calls[0][1] != second.calls[0][1]


def test_leaving_play_mode_is_an_ordinary_end():
    assert run(world=at(17, failing(PlayerStopped("The editor has stopped.")))).brains["A"].steps == 30


def test_a_signal_waits_for_the_update_and_a_failed_update_is_not_saved(taped, monkeypatch):
    update = Tape.update

    def interrupted(self, progress):
        if progress == 0.3:
            signal.raise_signal(signal.SIGINT)
        update(self, progress)
        if progress == 0.6:
            raise ArithmeticError

    monkeypatch.setattr(Tape, "update", interrupted)
    for raised, flags in ((KeyboardInterrupt, {}), (ArithmeticError, {"resume": True})):
        with pytest.raises(raised):
            run(**flags)
        assert saved_in(taped / "A/checkpoint.zip").weights == 30


def test_the_clock_saves_without_adding_checkpoints(taped, monkeypatch):
    monkeypatch.setattr(keeper, "INTERVAL", 0)
    monkeypatch.setattr(keeper, "SHARE", float("inf"))
    seen = []
    run(config(max_steps=20), at(8, lambda: seen.append(saved_in(taped / "A/checkpoint.zip").weights)))
    assert seen == [10] and [path.name for path in taped.glob("A/A-*.zip")] == ["A-20.zip"]
    assert len(list(taped.glob("run_logs/resume/*.json"))) == 2


@forks
def test_a_kill_before_any_change_to_a_file_leaves_a_run_that_goes_on(taped):
    settings = config(["A", "B"], lessons(0.45), max_steps=40, summary_freq=10, checkpoint_interval=30)

    def world():
        return Corridor(["A", "B"], present={"B": range(2, 999)})

    def killed_at(moment):
        def counted(change):
            def wrapper(*args, **kwargs):
                if next(moments) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)
                return change(*args, **kwargs)

            return wrapper

        moments = iter(range(10_000))
        os.replace, os.unlink = counted(os.replace), counted(os.unlink)
        run(settings, world())

    run(settings, world(), run_id="warm")  # so that no child has anything to import
    stride, kills = int(os.environ.get("CANTER_KILL_STRIDE", 9)), 0
    while in_child(lambda: killed_at(kills * stride)) == -signal.SIGKILL:  # noqa: B023
        kills += 1
        saved = status_in(taped)["metadata"]["canter"] if (taped / "run_logs/training_status.json").exists() else None
        result = run(settings, again := world(), resume=True)
        if saved:
            assert again.calls[0][2] == {"height": 10 * (saved["brains"]["A"]["steps"] >= 20)}
        for name in "AB":
            assert (result.models[name].weights, result.brains[name].episodes) == (40, 8)
            assert (taped / f"{name}.onnx").read_text() == "40"
            assert column(taped / name) == [10, 20, 30, 40]
            logged = restore_series(taped / name, "Losses/Value Loss", format="tensorboard")
            assert logged.steps.tolist() == logged.values.tolist() == [10, 20, 30, 40]
            for step in (30, 40):
                assert saved_in(taped / name / f"{name}-{step}.zip").weights == step
                assert (taped / name / f"{name}-{step}.onnx").read_text() == str(step)
        assert not list(taped.rglob("*.tmp"))
        shutil.rmtree(taped)
    assert kills >= 6


@pytest.mark.parametrize(
    ("damage", "step"),
    [
        (lambda logs: (logs / "resume/3/A/checkpoint.zip").write_bytes(b"PK"), 60),
        (lambda logs: (logs / "resume/3/A/log.zip").unlink(), 60),
        (lambda logs: (logs / "training_status.json").write_text('{"metadata": {"canter": {"version": 1}}}'), 100),
        (lambda logs: (logs / "training_status.json").write_text("[" * 100_000), 100),
    ],
)
def test_a_damaged_save_falls_back(taped, damage, step):
    settings = config(checkpoint_interval=60)
    run(settings)
    damage(taped / "run_logs")
    with pytest.warns(UserWarning, match=f"falls back to save .: A at step {step}"):
        result = run(settings, resume=True)
    assert len(result.models["A"].segments) == (100 - step) // 5 and column(taped / "A") == [20, 40, 60, 80, 100]


def test_a_run_never_starts_over_by_itself(taped):
    run()
    for path in taped.glob("run_logs/resume/*/A/checkpoint.zip"):
        path.write_bytes(b"")
    with pytest.raises(RunError, match=r"No save .* is whole.*--initialize-from=ppo"):
        run(resume=True)
    assert run(initialize_from="ppo", run_id="next").models["A"].weights == 200


def test_changed_settings_are_named_and_other_networks_are_refused(taped):
    run(config(parameters=lessons(0.5)), seed=1)
    before = files_in(taped)
    with pytest.raises(RunError, match=r"network_settings\.hidden_units was 128, and is now 8"):
        run(config(parameters=lessons(0.5), network_settings={"hidden_units": 8}), resume=True)
    wider = Corridor(spec=BrainSpec((ObservationSpec((3,)),), continuous=1))
    with pytest.raises(RunError, match=r"had observations float32 \[2\].* now have observations float32 \[3\]"):
        run(config(parameters=lessons(0.5)), wider, resume=True)
    assert files_in(taped) == before
    with pytest.warns(SettingsWarning) as caught:
        assert run(config(parameters=lessons(0.6), max_steps=140), resume=True).models["A"].weights == 140
    of_run, of_brain = (str(each.message) for each in caught)
    assert "threshold was 0.5, and is now 0.6" in of_run and "max_steps was 100, and is now 140" in of_brain


def test_an_edited_lesson_number_is_not_passed_over_in_silence(taped):
    settings = config(parameters=lessons(0.5))
    run(settings)
    (taped / "run_logs/training_status.json").write_text(json.dumps(status_in(taped) | {"height": {"lesson_num": 0}}))
    with pytest.warns(SettingsWarning, match="use --lesson"):
        run(settings, resume=True)


def test_a_brain_that_has_yet_to_show_up_again_stays_in_the_saves(taped):
    settings = config(["A", "B"])
    for present, flags in (({}, {}), ({"B": []}, {"resume": True})):
        world = Corridor(["A", "B"], present=present, hook=at(12, failing(OSError)).hook)
        with pytest.raises(OSError):
            run(settings, world, **flags)
    models = run(settings, Corridor(["A", "B"]), resume=True).models
    assert [len(models[name].segments) for name in "AB"] == [12, 16]


@forks
def test_two_processes_cannot_write_one_folder(monkeypatch):
    monkeypatch.setattr("canter.training.resume.lock._PATIENCE", 0)

    def intrude():
        with pytest.raises(RunError, match="is in use"):
            run(force=True)

    statuses = []
    run(world=at(3, lambda: statuses.append(in_child(intrude))))
    assert statuses == [0]


def test_a_status_of_version_1_is_read(tmp_path):
    status, _ = read_status(SAMPLE)
    brain = status.brains["A"]
    assert (status.seed, status.exchanges, brain.steps, brain.checkpoints, brain.best.reward) == (1, 10, 20, [20], 5)
    assert brain.spec == Corridor().spec and status.curriculum["lessons"]["parameter height"]["number"] == 1
    for old, new, message in [
        ('"version": 1', '"version": 2', "newer canter"),
        ('"stem": "A"', '"stem": "../A"', "no brain can have"),
        ('"exchanges": 10', '"exchanges": "10"', "exchanges has a value of the wrong kind"),
        ('"canter":', '"mlagents_version":', "from mlagents-learn"),
    ]:
        (path := tmp_path / "edited.json").write_text(SAMPLE.read_text().replace(old, new))
        with pytest.raises(RunError, match=message):
            read_status(path)

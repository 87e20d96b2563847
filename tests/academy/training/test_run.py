"""What a run does with a world's records, seen through a learner that only keeps count."""

import re
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml

from canter import BadStepError
from canter.academy import learn
from canter.academy.settings import SettingsWarning, load_settings
from canter.academy.training import idleness
from canter.academy.training.names import stem_for
from canter.academy.world import Stat
from canter.experiment.comparing.folders import find_runs
from canter.experiment.comparing.logs import scores_of
from canter.experiment.comparing.scores import Reading
from canter.experiment.errors import RunError
from canter.log import restore_series
from canter.log.reading.dashboards import _events
from tests.academy.training.mocks import Corridor, Tape, column, config, files_in, lessons, run, saved_in, status_in

pytestmark = [pytest.mark.usefixtures("taped"), pytest.mark.filterwarnings("error::UserWarning")]


def everyone(max_steps):
    return {"default_settings": config(max_steps=max_steps)["behaviors"]["A"]}


def test_each_brain_trains_to_its_own_limit_and_then_only_acts(taped):
    settings, world = config(["A", "B"]), Corridor(["A", "B"])
    settings["behaviors"]["B"] |= {"max_steps": 40, "time_horizon": 3}
    result = run(settings, world)
    assert {name: (each.steps, each.episodes) for name, each in result.brains.items()} == {"A": (100, 20), "B": (40, 8)}
    assert [len(each.rewards) for each in result.models["B"].segments] == [3, 3, 2, 2] * 4
    assert result.models["A"].progress == pytest.approx(np.arange(1, 11) / 10)
    assert world.exchanges == 50 and world.answers[-1]["B"].continuous.tolist() == [[40], [40]]
    assert column(taped / "A") == [20, 40, 60, 80, 100] and column(taped / "B") == [20, 40]
    assert result.models["A"].seed != result.models["B"].seed
    assert [call[0] for call in world.calls] == ["reset"]


def test_the_flat_format_counts_exchanges(taped):
    world = Corridor()
    result = run(
        {"default": {"max_steps": 20, "summary_freq": 10, "batch_size": 2, "buffer_size": 2}},
        world,
        train=True,
        save_freq=10,
    )
    assert world.exchanges == result.brains["A"].steps == 20 and result.models["A"].num_timesteps == 40
    assert column(taped / "A") == [10, 20]
    assert sorted(path.name for path in taped.glob("A/A-*.zip")) == ["A-10.zip", "A-20.zip"]


def test_the_folder_and_the_tags_are_those_of_ml_agents(taped, capsys):
    def hook(world, records):
        world.stats += [Stat(kind, world.exchanges, kind) for kind in ("mean", "latest", "sum", "histogram")]
        record = records["A"]
        records["A"] = record._replace(endings=record.endings._replace(group_rewards=record.endings.rewards * 3))

    signals = {"extrinsic": {"strength": 0.5}}
    settings = config(checkpoint_interval=30, keep_checkpoints=2, reward_signals=signals)
    result = run(settings, Corridor(hook=hook), seed=3)
    names = {name for name in files_in(taped) if "/." not in name and "tfevents" not in name and "resume/" not in name}
    models = ["checkpoint.zip", "best.zip", "best.onnx", "A-90.zip", "A-90.onnx", "A-100.zip", "A-100.onnx"]
    assert names == {"configuration.yaml", "A.onnx", *(f"A/{name}" for name in [*models, "progress.csv"])} | {
        f"run_logs/{name}" for name in ("lock", "timers.json", "training_status.json")
    }
    assert result.brains["A"].onnx_file.read_text() == "100" and (taped / "A/A-90.onnx").read_text() == "90"
    assert saved_in(taped / "A/A-90.zip").weights == 90 and saved_in(result.brains["A"].model_file).weights == 100
    assert [each["steps"] for each in status_in(taped)["A"]["checkpoints"]] == [90, 100]
    assert load_settings(taped / "configuration.yaml") == load_settings(settings, seed=3)

    expected = {"Environment/Cumulative Reward": 5, "Environment/Episode Length": 5, "Losses/Value Loss": 35}
    expected |= {"Environment/Group Cumulative Reward": 3, "Policy/Extrinsic Reward": 4}
    expected |= {"mean": 15.5, "latest": 20, "sum": 155, "histogram": 15.5}
    (events,) = taped.glob("A/*tfevents*")
    values = [(event.step, value) for event in _events(events, re.compile(b"")) for value in event.summary.value]
    assert {value.tag: value.simple_value for step, value in values if step == 40 and not value.histo.num} == expected
    assert {value.tag for _, value in values if value.histo.num} == {
        "histogram_hist",
        "Environment/Cumulative Reward_hist",
    }
    (text,) = [value.tensor.string_val[0] for _, value in values if value.tag.startswith("Hyperparameters")]
    assert yaml.safe_load(text)["checkpoint_interval"] == 30
    assert (
        " s. Mean Reward: 5.000. Mean Group Reward: 3.000. Std of Reward: 0.000. Training." in capsys.readouterr().out
    )


def test_without_tensorboard_and_onnx_it_says_so_and_keeps_a_table(taped, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="onnx is not installed"), pytest.warns(UserWarning, match="Only progress.csv"):
        result = run()
    assert result.brains["A"].onnx_file is None and not list(taped.rglob("*tfevents*"))
    assert column(taped / "A", "Environment/Cumulative Reward") == [5] * 5


def test_a_failed_export_loses_no_model(taped, monkeypatch):
    monkeypatch.setattr("canter.export.unity.export_unity", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="A-100.onnx could not be written: division by zero"):
        result = run()
    assert result.brains["A"].onnx_file is None and saved_in(taped / "A/checkpoint.zip").weights == 100


def test_repeated_runs_have_consecutive_seeds_and_can_be_compared(taped):
    results = [run(world=Corridor(pay=pay), num_runs=2, seed=5, results_dir=f"pay{pay}") for pay in (1, 2)]
    runs = [results[0], *results[0].repeats]
    assert [(each.folder.name, each.seed) for each in runs] == [("ppo-0", 5), ("ppo-1", 6)]
    assert restore_series(runs[1].folder / "A", "Environment/Cumulative Reward").values.tolist() == [5] * 5
    scores = scores_of(find_runs(Path("pay2"), None), Reading(), "pay2")
    assert [each.value for each in scores] == [10, 10]


def test_a_watched_brain_is_logged_and_a_late_one_is_trained(taped):
    result = run(config(["A", "Late"]), Corridor(["A", "Late"], ["Person"], present={"Late": range(30, 999)}))
    assert result.brains["Late"].steps == 100 and set(result.models) == {"A", "Late"}
    assert column(taped / "Person", "Environment/Cumulative Reward") == [5] * 8
    assert not list(taped.glob("Person/*.zip")) and not (taped / "Person.onnx").exists()


def test_no_brain_and_no_section_is_passed_over_in_silence(taped):
    with pytest.warns(SettingsWarning, match="settings for Typo are unused"):
        run(config(["A", "Typo"]))
    with pytest.warns(SettingsWarning, match="Person is only watched"):
        run(config(["A", "Person"]), Corridor(watched=["Person"]), force=True)
    with pytest.raises(RunError, match="no settings for the behavior 'B'"):
        run(config(), Corridor(["A", "B"], present={"B": range(12, 99)}), force=True)
    assert saved_in(taped / "A/checkpoint.zip").weights == 20


@pytest.mark.parametrize(
    ("world", "message"),
    [
        (lambda: Corridor([], ["Person"]), "only watched: Person"),
        (lambda: Corridor(present={"A": range(8)}), "No agent of A has asked"),
    ],
)
def test_a_run_that_cannot_finish_does_not_go_on_for_ever(monkeypatch, world, message):
    monkeypatch.setattr(idleness, "_LONGEST_IDLE", 20)
    monkeypatch.setattr(idleness, "_IDLE_BY_CLOCK", 10)
    with pytest.raises(RunError, match=message):
        run(everyone(100), world())


def test_what_cannot_be_trained_is_refused_before_an_old_run_is_replaced(taped):
    run()
    before = files_in(taped)
    with pytest.raises(RunError, match=r"demo_path of A's .*absent\.demo"):
        run(config(reward_signals={"extrinsic": {}, "gail": {"demo_path": "absent.demo"}}), force=True)
    assert files_in(taped) == before


def spoil(part, field, change):
    def hook(world, records):
        if world.exchanges == 15:
            rows = getattr(records["B"], part)
            records["B"] = records["B"]._replace(**{part: rows._replace(**{field: change(getattr(rows, field))})})

    return hook


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (spoil("decisions", "observations", lambda _: (np.float32([[0, 0], [0, np.nan]]),)), r"11 .*NaN .*eyes\[1\]"),
        (spoil("endings", "observations", lambda _: (np.float32([[np.inf, 0], [0, 0]]),)), "10 .*infinite observation"),
        (spoil("decisions", "observations", lambda old: (old[0][:, :1],)), r"10 .*wrong shape.*\(2, 1\)"),
        (spoil("decisions", "observations", lambda old: (old[0].astype(object),)), "10 .*should be float32"),
        (spoil("decisions", "observations", lambda old: old * 2), "10 .*2 observations in place of 1"),
        (spoil("endings", "rewards", lambda _: np.array([0, 1e300])), "11 .*overflowing reward"),
        (spoil("decisions", "rewards", lambda old: old[:, None]), "10 .*reward of the wrong shape"),
        (spoil("decisions", "group_rewards", lambda _: np.float32([0, np.nan])), "11 .*NaN group reward"),
        (spoil("decisions", "masks", lambda _: np.ones((2, 3), bool)), "10 .*action mask of the wrong shape"),
        (spoil("decisions", "ids", lambda _: np.array([11, 11])), "11 .*two requests"),
    ],
)
def test_a_bad_record_stops_the_run_before_any_brain_learns_from_that_exchange(taped, hook, message):
    with pytest.raises(BadStepError, match=f"Agent {message}") as caught:
        run(config(["A", "B"]), Corridor(["A", "B"], hook=hook))
    assert "of brain 'B'" in str(caught.value) and "at step 20" in str(caught.value)
    assert isinstance(caught.value, RunError)
    assert [saved_in(taped / name / "checkpoint.zip").weights for name in "AB"] == [20, 20]


def test_an_agent_that_changes_brain_without_an_ending_is_cut_short():
    def hook(world, records):
        if "B" in records:
            record = records["B"]
            records["B"] = record._replace(decisions=record.decisions._replace(ids=np.array([0, 1])))

    world = Corridor(["A", "B"], present={"A": [0, 1, 2, *range(4, 99)], "B": [3]}, hook=hook)
    settings = config(["A", "B"])
    settings["behaviors"]["B"]["step_unit"] = "exchanges"
    settings["behaviors"]["B"]["max_steps"] = settings["behaviors"]["A"]["max_steps"] = 5
    with pytest.warns(UserWarning, match="went from . to . with no ending"):
        first = run(settings, world).models["A"].segments[0]
    assert (len(first.rewards), first.ends_episode, first.terminated) == (2, True, False)
    with pytest.raises(RunError, match="both have an agent 0"):
        run(settings, Corridor(["A", "B"], hook=hook), force=True)


@pytest.mark.parametrize("resets", [False, True])
def test_a_lesson_reaches_the_world_and_the_log(taped, capsys, resets):
    world = Corridor()
    result = run(config(parameters=lessons(0.32, 0.7, require_reset=resets), time_horizon=3), world, seed=1)
    kind = "reset" if resets else "set"
    assert world.calls == [("reset", 1, {"height": 0}), (kind, None, {"height": 10}), (kind, None, {"height": 20})]
    assert result.lessons == {"height": 2} and status_in(taped)["height"] == {"lesson_num": 2}
    assert column(taped / "A", "Environment/Lesson Number/height") == [0, 1, 1, 2, 2]
    assert "height: lesson 1 (L1) waits for progress of A above 0.32" in capsys.readouterr().out
    segments = [each for each in result.models["A"].segments if each.agent == 0]
    assert segments[7].starts_episode == resets  # the lesson ends three decisions into the fourth episode
    assert all(np.all(np.diff(each.observations[0][:, 0]) == 1) for each in segments)


def test_the_best_model_is_kept_when_the_score_falls(taped):
    def hook(world, records):
        world.pay = 3 if 20 <= world.exchanges < 40 else 1 if world.exchanges < 20 else 0

    result = run(config(max_steps=160), Corridor(hook=hook)).brains["A"]
    assert (result.best_reward, result.mean_reward) == (10, 5)
    assert saved_in(taped / "A/best.zip").weights == 80 and (taped / "A/best.onnx").read_text() == "80"


def test_a_target_counts_only_in_the_last_lesson_and_stays_reached():
    first = run(config(max_steps=1000, target_reward=5, target_episodes=6)).brains["A"]
    assert (first.steps, first.reached_target) == (30, True)
    settings = config(parameters=lessons(0.095), max_steps=1000, target_reward=5, target_episodes=6)
    assert run(settings, force=True).brains["A"].steps == 130
    assert run(settings, resume=True).brains["A"].steps == 130
    assert not run(config(target_reward=5.1, target_episodes=6), force=True).brains["A"].reached_target


def test_a_threaded_update_runs_while_the_world_steps(monkeypatch):
    meeting, update = threading.Barrier(2, timeout=60), Tape.update

    def meet_and_update(self, progress):
        if progress == 0.1:
            meeting.wait()
        update(self, progress)

    monkeypatch.setattr(Tape, "update", meet_and_update)
    world = Corridor(hook=lambda world, _: world.exchanges == 6 and meeting.wait())
    assert run(config(threaded=True), world).models["A"].weights == 100
    assert [each["A"].continuous[0, 0] for each in world.answers[4:7]] == [0, 0, 10]


def test_inference_runs_the_saved_model_in_its_lesson_and_writes_nothing(taped, capsys):
    settings = config(parameters=lessons(0.5))
    run(settings)
    before, world = files_in(taped), Corridor()
    result = run(settings, world, inference=True, resume=True)
    assert {each["A"].continuous[0, 0] for each in world.answers} == {100} and not result.models["A"].segments
    assert [call[2] for call in world.calls] == [{"height": 10}] and files_in(taped) == before
    assert result.brains["A"].mean_reward == 5 and "Not Training" in capsys.readouterr().out
    with pytest.warns(SettingsWarning, match="no trained model"):
        run(inference=True, run_id="other")
    assert not (taped.parent / "other").exists()


def test_first_weights_come_from_another_run_or_a_file(taped):
    run(config(checkpoint_interval=50))
    model = run(config(max_steps=20), initialize_from="ppo", run_id="b").models["A"]
    assert (model.weights, model.num_timesteps) == (120, 20)
    assert run(config(max_steps=20, init_path="A-50.zip"), initialize_from="ppo", run_id="c").models["A"].weights == 70
    from_file = config(["B"], max_steps=20, init_path="results/ppo/A/A-50.zip")
    assert run(from_file, Corridor(["B"]), run_id="d").models["B"].weights == 70
    for message, settings, flags in [
        ("Did you mean ppo", config(), {"initialize_from": "pp"}),
        ("no model for B .* it trained A", config(["B"]), {"initialize_from": "ppo"}),
        ("no such file", config(init_path="nowhere/model.zip"), {}),
        ("checkpoint of mlagents-learn", config(init_path="old/checkpoint.pt"), {}),
        ("which it would replace", config(), {"initialize_from": "ppo", "run_id": "ppo", "force": True}),
    ]:
        with pytest.raises(RunError, match=message):
            run(settings, Corridor(list(settings["behaviors"])), **{"run_id": "e"} | flags)


def test_any_brain_name_gets_files_of_its_own_inside_the_folder(taped):
    names = ["../up", "a", "A", "a.onnx", "run_logs", "..", "x" * 300, "NUL", "metadata", "Fork Lift"]
    result = run(everyone(10), Corridor(names))
    files = [path for each in result.brains.values() for path in (each.model_file.parent, each.onnx_file)]
    assert {path.parent for path in files} == {taped} and len({path.name.casefold() for path in files}) == 20
    assert all(path.exists() for path in files) and result.brains["Fork Lift"].onnx_file.name == "Fork Lift.onnx"
    assert stem_for("a", ["a.onnx"]) != "a"
    with pytest.warns(SettingsWarning, match="max_steps was 10"):
        again = run(everyone(20), Corridor(names[::-1]), resume=True)
    assert {name: each.model_file for name, each in again.brains.items()} == {
        name: each.model_file for name, each in result.brains.items()
    }


@pytest.mark.parametrize("run_id", ["..", "../x", "a/b", "a\\b"])
def test_a_run_id_cannot_lead_out_of_the_results(taped, run_id):
    with pytest.raises(RunError, match=r"run.id"):
        run(run_id=run_id)
    assert not list(taped.parent.parent.iterdir())


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(RunError, match="device 'cuda:99' cannot be used"):
        run(torch_device="cuda:99")
    with pytest.raises(TypeError, match="load_settings"):
        learn(load_settings(config()), Corridor(), seed=1)

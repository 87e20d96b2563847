import json
import re

import pytest

from canter.academy.settings.schema import CloningSettings, MemorySettings, PPOSettings, SACSettings, SignalSettings
from canter.experiment.errors import RunError

SIGNALS = "reward_signals: {extrinsic: {gamma: 0.9}}"


def test_gaps_are_filled_with_the_old_defaults(load):
    settings = load("A: {use_recurrent: true, use_curiosity: true, gamma: 0.9}", train=True)
    a = settings.behavior("A")
    assert (a.max_steps, a.summary_freq, a.checkpoint_interval, a.hyperparameters) == (
        50000,
        1000,
        50000,
        PPOSettings(),
    )
    assert a.network_settings.memory == MemorySettings(64, 256)
    assert (a.reward_signals["curiosity"].strength, a.reward_signals["curiosity"].gamma) == (0.01, 0.9)
    assert (settings.default_settings, load.said) == (None, [])


def test_aliases_chain(load):
    settings = load("default: {time_horizon: 3}\nA: B\nB: C\nC: {time_horizon: 4}\nD: default\nE:")
    assert [each.time_horizon for each in settings.behaviors.values()] == [4, 4, 4, 3, 3]


def test_a_section_replaces_whole_nested_blocks(load):
    settings = load(f"default: {{{SIGNALS}}}\nA: {{reward_signals: {{gail: {{demo_path: a}}}}}}\nB: {{}}")
    assert list(settings.behavior("A").reward_signals) == ["gail"]
    assert settings.behavior("A").reward_signals["gail"].network_settings.hidden_units == 64
    assert settings.behavior("B").reward_signals == {"extrinsic": SignalSettings(0.9)}


def test_beta_and_epsilon_decay_whatever_the_learning_rate_does(load):
    hyper = load("A: {learning_rate_schedule: constant}").behavior("A").hyperparameters
    assert hyper == PPOSettings(learning_rate_schedule="constant", beta_schedule="linear", epsilon_schedule="linear")


def test_keys_that_were_renamed(load):
    a = load("""
        A:
          trainer: sac
          train_interval: 6
          num_update: 2
          pretraining: {demo_path: a, steps: 5}
          self_play: {play_against_current_self_ratio: 0.25}
          reward_signals: {extrinsic: {}, reward_signal_steps_per_update: 7}
    """).behavior("A")
    assert a.hyperparameters == SACSettings(steps_per_update=3, reward_signal_steps_per_update=7)
    assert (a.behavioral_cloning.steps, a.self_play.play_against_latest_model_ratio) == (5, 0.25)


def test_the_cloning_trainers(load):
    settings = load("""
        default: {trainer: offline_bc}
        A: {demo_path: a.demo, batches_per_epoch: 3}
        B: {trainer: imitation, brain_to_imitate: Player, use_recurrent: true, batch_size: 16}
    """)
    a, b = settings.behaviors.values()
    assert a.hyperparameters == CloningSettings(64, 3, demo_path="a.demo")
    assert b.hyperparameters == CloningSettings(32, 10, brain_to_imitate="Player")
    assert (b.trainer_type, settings.default_settings) == ("online_bc", None)


@pytest.mark.parametrize(
    ("keys", "flag", "unit", "is_a_guess"),
    [
        ("gamma: 0.9", None, "exchanges", False),
        ("time_horizon: 9", None, "exchanges", False),
        (f"{SIGNALS}, threaded: false", None, "agent_steps", False),
        (f"{SIGNALS}, summary_freq: 1000", None, "exchanges", True),
        (f"{SIGNALS}, summary_freq: 10000", None, "agent_steps", True),
        (f"{SIGNALS}, step_unit: agent_steps", None, "agent_steps", False),
        (f"{SIGNALS}, step_unit: agent_steps", "exchanges", "exchanges", False),
        (SIGNALS, "agent-steps", "agent_steps", False),
    ],
)
def test_the_unit_of_steps_is_told_from_the_keys_or_chosen(load, keys, flag, unit, is_a_guess):
    assert load(f"default: {{{keys}}}\nA:", train=True, step_unit=flag).behavior("A").step_unit == unit
    assert ["--step-unit" in message for message in load.said] == [True] * is_a_guess


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("default: {}\nA: {epislon: 1}", 2, "Did you mean epsilon?"),
        ("default: {}\nA: {memory_size: 256}\nB: A", 2, "use_recurrent is off"),
        ("default: {curiosity_strength: 0.5}\nA:", 1, "use_curiosity is off"),
        ("default: {beta: 0.1}\nA: {trainer: sac}\nB: {tau: 0.1}", 3, "the trainer is ppo"),
        (f"default: {{{SIGNALS}, step_unit: exchanges}}\nA: {{gamma: 0.5}}", 2, "reward_signals replaces it"),
    ],
)
def test_what_has_no_effect_gets_one_warning(load, text, line, cause):
    load(text, train=True)
    (message,) = load.said
    assert message.startswith(f"c.yaml, line {line}: ") and cause in message


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("default: {}\nA: B\nB: A", 3, "A -> B -> A"),
        ("default: {}\nRamp: {}\nA: Rump", 3, "Did you mean Ramp?"),
        ("default:\n  gamma: 2\nA:", 2, "gamma must be a number from 0 to 1"),
        ("default: {}\nA:\n  use_curiosity: true\n  curiosity_enc_size: 0", 4, "curiosity_enc_size must be"),
        ("default: {}\nA:\n  hyperparameters: {}", 3, "today's format"),
        ("default: {}\nA:\n  trainer: online_bc", 2, "needs brain_to_imitate"),
        ("default: {}\nmax_steps: 5", 2, "key: value"),
    ],
)
def test_a_fault_is_refused_with_its_line_and_cause(load, text, line, cause):
    with pytest.raises(RunError, match=rf"c\.yaml, line {line}: .*{re.escape(cause)}"):
        load(text)


def curriculum(**changes):
    data = {"measure": "reward", "thresholds": [1], "min_lesson_length": 2, "signal_smoothing": False}
    data |= {"parameters": {"mass": [1, 2]}} | changes
    return json.dumps({key: value for key, value in data.items() if value is not None}, indent=0)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lessons").mkdir()
    return tmp_path / "lessons"


def test_a_folder_as_windows_finder_and_unity_leave_it(load, folder):
    (folder / "A.v2.JSON").write_bytes(curriculum().replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "B.json").write_bytes(curriculum(note="extra").encode("utf-16"))
    for name in (".DS_Store", "._A.json", "B.json.meta", "C.json.txt"):
        (folder / name).write_bytes(b"\0")
    settings = load(None, curriculum="lessons")
    assert list(settings.curriculum) == ["A", "B"] and settings.curriculum["A"] == settings.curriculum["B"]
    for message, cause in zip(load.said, ["C.json.txt is not named", "'note'", "sets mass too"], strict=True):
        assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (curriculum(measure=None), "needs measure"),
        (curriculum(measure="rewards"), "line 2: .*Choose from reward, progress"),
        (curriculum(thresholds=[1, 2]), "line 10: mass needs 3 values"),
        (curriculum(thresholds=[float("nan")]), "line 3: .*finite"),
        (curriculum(parameters={}), "empty"),
        (curriculum(min_lesson_length=-1), "line 6: .*at least 0"),
        ('{"a": 1,\n"a": 2}', "line 2: 'a' is given twice"),
        ('{"a": [1,]}', "no comma"),
        ('{"a": .5}', "both sides"),
        ("{'a': 1}", "double quotes"),
        ("", "empty"),
        ("[" * 100_000, "nested"),
        ("[" * 40 + "]" * 40, "nested"),
        (" " * 300_000, "too large"),
    ],
    ids=lambda value: value[-12:],
)
def test_a_faulty_curriculum(load, folder, text, cause):
    (folder / "A.json").write_text(text)
    with pytest.raises(RunError, match=rf"A\.json.*{cause}"):
        load(None, curriculum="lessons")


def test_a_folder_that_does_not_fit(load, folder):
    with pytest.raises(RunError, match="no file named <Brain>"):
        load(None, curriculum="lessons")
    (folder / "Bal.json").write_text(curriculum(min_lesson_length=0))
    with pytest.raises(RunError, match=r"Bal\.json: .*Did you mean Ball"):
        load("Ball: {gamma: 1}", curriculum="lessons")
    with pytest.raises(RunError, match="environment_parameters sets mass too"):
        load("environment_parameters: {mass: 1}", curriculum="lessons")
    load(None, curriculum="lessons")
    assert "no lesson ever ends" in load.said[0]
    (folder / "Bal.old.json").write_text(curriculum())
    with pytest.raises(RunError, match="second curriculum for Bal"):
        load(None, curriculum="lessons")

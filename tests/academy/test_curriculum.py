import json

import pytest

from canter.academy.curriculum import Curriculum
from canter.academy.samplers import Constant, Uniform
from canter.academy.settings.schema import (
    BrainCurriculum,
    CheckpointSettings,
    CompletionCriteria,
    Lesson,
    RunSettings,
    SettingsWarning,
)
from canter.experiment.errors import RunError

STATE_FORMAT_1 = """{"format": 1, "lessons": {"parameter x": {"number": 1, "smoothed": 0.5}},
"returns": [{"brain": "A", "old": false, "latest": [2.0]}]}"""


def lessons(count=3, behavior="A", **criteria):
    return tuple(Lesson(f"L{n}", Constant(n), CompletionCriteria(behavior, **criteria)) for n in range(count))


def today(lesson=None, **parameters):
    start = CheckpointSettings(lesson=lesson)
    return Curriculum(RunSettings(environment_parameters=parameters, checkpoint_settings=start))


def old(measure="reward", threshold=0.5, length=1, smoothing=False, brains="A"):
    files = {name: BrainCurriculum(measure, (threshold,), length, smoothing, {name.lower(): (0, 1)}) for name in brains}
    return Curriculum(RunSettings(curriculum=files))


def moves(curriculum, returns=(), progress=0.1):
    curriculum.add_returns("A", returns)
    return curriculum.advance({"A": progress, "B": progress})


def test_the_threshold_has_to_be_passed_and_the_last_lesson_never_ends():
    for curriculum in (old(), today(x=lessons(2, threshold=0.5, signal_smoothing=False))):
        assert [bool(moves(curriculum, [value])) for value in (0.5, float("nan"), 0.51, 9)] == [0, 0, 1, 0]
        assert curriculum.waiting() == []


def test_a_mean_of_zero_counts_only_today():
    assert moves(today(x=lessons(threshold=-1)), [0])
    assert not moves(curriculum := old(threshold=-1), [0])
    assert "exactly 0 never counts" in curriculum.waiting()[0]


def test_a_length_of_zero_keeps_a_return_only_today():
    assert moves(today(x=lessons(min_lesson_length=0)), [1])
    assert not moves(old(length=0), [1])
    assert moves(old("progress", length=0), progress=0.6)


def test_progress_is_smoothed_only_in_the_old_rule_and_waits_for_episodes_in_both():
    new, early = (
        today(x=lessons(measure="progress", threshold=0.5, min_lesson_length=1)),
        old("progress", smoothing=True),
    )
    assert [bool(moves(new, returns, 0.6)) for returns in ([], [0])] == [False, True]
    assert [bool(moves(early, returns, 0.6)) for returns in ([], [0], [])] == [False, False, True]


def test_today_the_mean_is_over_the_longest_length_of_that_behavior():
    short = lessons(threshold=0.5, min_lesson_length=1, signal_smoothing=False)
    assert moves(today(x=short), [0, 0, 1])
    assert not moves(today(x=short, y=lessons(threshold=9, min_lesson_length=3)), [0, 0, 1])


def test_an_advance_clears_every_buffer_today_and_only_its_own_in_the_old_rule():
    new, early = today(x=lessons(), y=lessons(behavior="B", min_lesson_length=2)), old(length=2, brains="AB")
    for curriculum, moves_again in ((new, False), (early, True)):
        curriculum.add_returns("B?team=1", [1])
        assert moves(curriculum, [1, 1])
        curriculum.add_returns("B", [1])
        assert bool(moves(curriculum)) == moves_again


def test_a_change_has_every_value_and_says_whether_to_reset():
    change = moves(today(x=lessons(), y=(Lesson("y", Uniform()),)), [1])
    assert change == ({"x": Constant(1, seed=1), "y": Uniform(seed=3)}, False, ("x is in lesson 1 (L1): x = 1",))
    assert moves(today(x=lessons(require_reset=True)), [1]).reset
    assert moves(old(), [1]).reset


def test_a_brain_that_does_not_train_holds_its_lessons_back_and_is_named():
    curriculum = today(x=lessons(behavior="Bal"))
    curriculum.add_returns("Bal", [1])
    assert curriculum.advance({"Ball": 1}) is None
    with pytest.warns(SettingsWarning, match="Did you mean Ball"):
        curriculum.check_brains(["Ball"])


def test_it_says_what_it_waits_for():
    curriculum = today(x=lessons(threshold=0.9, min_lesson_length=2))
    moves(curriculum, [0.4])
    assert curriculum.waiting() == [
        "x: lesson 1 (L1) waits for 1 more episode of A, and a mean reward above 0.9 (now 0.4)."
    ]
    moves(curriculum, [1.2])
    assert curriculum.waiting("A") == [
        "x: lesson 1 (L1) waits for a mean reward of A above 0.9 (now 0.8, smoothed 0.6)."
    ]
    assert curriculum.waiting("B") == []


def test_tags():
    assert today(1, x=lessons()).lessons("A") == {"Environment/Lesson Number/x": 1}
    assert today(9, x=lessons()).numbers == {"x": 2}
    assert old(brains="AB").lessons("B") == {"Environment/Lesson": 0}


def test_a_stored_state_has_the_lesson_the_smoothing_and_the_returns():
    curriculum = today(x=lessons(threshold=1.6, min_lesson_length=2))
    curriculum.restore(json.loads(STATE_FORMAT_1))
    assert curriculum.state() == json.loads(STATE_FORMAT_1)
    assert moves(curriculum, [2]) and curriculum.numbers == {"x": 2}  # 0.25 * 0.5 + 0.75 * 2 = 1.625


@pytest.mark.parametrize(
    ("curriculum", "cause"), [(today(0, x=lessons()), "--lesson"), (today(x=lessons(1)), "no such")]
)
def test_a_lesson_that_cannot_be_restored_is_told(curriculum, cause):
    with pytest.warns(SettingsWarning, match=f"had reached lesson 1.*{cause}"):
        curriculum.restore(json.loads(STATE_FORMAT_1))
    assert curriculum.parameters["x"].value == 0


@pytest.mark.parametrize(
    "damage", [{"format": 2}, {"lessons": []}, {"returns": [{}]}, {"lessons": {"a": {"number": "x"}}}]
)
def test_a_damaged_state_is_refused(damage):
    with pytest.raises(RunError, match="cannot be read"):
        today(x=lessons()).restore(json.loads(STATE_FORMAT_1) | damage)

"""The file of `--sampler`, and the config of release 0.17, which has samplers and curricula of the old kind."""

import textwrap

import pytest

from canter.academy.samplers import Gaussian, MultiRangeUniform, Uniform
from canter.experiment.errors import RunError

SAMPLERS = """\
resampling-interval: 200
wind: {sampler-type: uniform, min_value: -2, max_value: 3}
load: {sampler-type: multirange_uniform, intervals: [[1, 2], [8, 9]]}
grip: {sampler-type: gaussian, mean: 4, st_dev: 0.5}
"""
MEANT = {"wind": Uniform(-2, 3), "load": MultiRangeUniform(((1, 2), (8, 9))), "grip": Gaussian(4, 0.5)}
CRANE = """\
behaviors:
  Crane:
    curriculum:
      measure: reward
      thresholds: [0.5]
      min_lesson_length: 3
      signal_smoothing: true
      parameters: {reach: [1, 2]}
"""


def values(settings):
    return {name: lesson.value for name, (lesson,) in settings.environment_parameters.items()}


def test_a_sampler_file(load, tmp_path):
    (tmp_path / "s.yaml").write_text(SAMPLERS)
    assert values(load("default: {gamma: 0.9}", train=True, sampler="s.yaml")) == MEANT
    assert load.said == ["s.yaml, line 1: resampling-interval has no effect: each episode gets its own draw."]
    with pytest.raises(RunError, match=r"s\.yaml, line 2: environment_parameters sets wind too"):
        load("environment_parameters: {wind: 1}", sampler="s.yaml")


@pytest.mark.parametrize(
    "entry, message",
    [
        ("{min_value: 1}", "wind needs a sampler-type"),
        ("{sampler-type: mine}", "cannot be 'mine'"),
        ("{sampler-type: uniform, mean: 1}", "'mean' is not a setting of wind"),
    ],
)
def test_a_wrong_sampler_is_pointed_at(load, entry, message):
    with pytest.raises(RunError, match=f"line 2: .*{message}"):
        load(f"parameter_randomization:\n  wind: {entry}")


def test_a_config_of_release_0_17(load):
    settings = load(CRANE + "parameter_randomization:\n" + textwrap.indent(SAMPLERS, "  "))
    assert values(settings) == MEANT
    assert (settings.curriculum["Crane"].thresholds, list(settings.behaviors)) == ((0.5,), ["Crane"])


def test_a_flag_that_replaces_a_block_of_the_file_says_so(load):
    other = {
        "Crane": dict(measure="reward", thresholds=[], min_lesson_length=1, signal_smoothing=0, parameters={"a": [1]})
    }
    settings = load(CRANE + "parameter_randomization: {wind: 1}", curriculum=other, sampler={"load": 2})
    assert (list(values(settings)), list(settings.curriculum["Crane"].parameters)) == (["load"], ["a"])
    assert [line.partition("no effect: ")[2] for line in load.said] == [
        "--sampler replaces it.",
        "--curriculum replaces it.",
    ]

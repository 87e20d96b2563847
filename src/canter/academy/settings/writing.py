"""Resolved settings as plain data in today's format, which reads back to the same settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.academy.samplers import SAMPLERS, Constant, Sampler
from canter.academy.settings.schema import BehaviorSettings, Lesson, NetworkSettings, RunSettings
from canter.experiment.yaml_files import yaml_text


def settings_as_data(settings: RunSettings) -> dict[str, Any]:
    default = settings.default_settings
    data: dict[str, Any] = {
        "default_settings": None if default is None else behavior_as_data(default),
        "behaviors": {name: behavior_as_data(behavior) for name, behavior in settings.behaviors.items()},
        "environment_parameters": {
            name: _parameter(name, each) for name, each in settings.environment_parameters.items()
        },
    }
    for behavior in data["behaviors"].values():
        for name in () if default is None else default.reward_signals:
            behavior["reward_signals"].setdefault(name, False)  # which would otherwise be inherited
    if settings.curriculum:
        data["curriculum"] = _plain(settings.curriculum)
    names = ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings", "debug")
    return data | {name: _plain(getattr(settings, name)) for name in names}


def settings_as_yaml(settings: RunSettings, heading: str = "", *, escaped: bool = False) -> str:
    """`heading` becomes a comment. `escaped` spells every name in ASCII."""
    return yaml_text(settings_as_data(settings), heading, rows=True, escaped=escaped)


def behavior_as_data(behavior: BehaviorSettings) -> dict[str, Any]:
    data = _plain(behavior)
    data["hyperparameters"] = {key: value for key, value in data["hyperparameters"].items() if value is not None}
    if behavior.trainer_type == "poca":
        del data["hyperparameters"]["shared_critic"]
    extrinsic = behavior.reward_signals.get("extrinsic")
    if extrinsic is not None and extrinsic.network_settings == NetworkSettings():
        del data["reward_signals"]["extrinsic"]["network_settings"]
    return data


def _parameter(name: str, lessons: tuple[Lesson, ...]) -> Any:
    if lessons == (Lesson(name, lessons[0].value),):
        return _sampler(lessons[0].value)
    return {"curriculum": [_lesson(lesson) for lesson in lessons]}


def _lesson(lesson: Lesson) -> dict[str, Any]:
    data = {"name": lesson.name, "value": _sampler(lesson.value)}
    if (criteria := lesson.completion_criteria) is not None:
        data["completion_criteria"] = _plain(criteria)
        if criteria.measure == "progress" and criteria.signal_smoothing:  # where it would only earn a warning
            del data["completion_criteria"]["signal_smoothing"]
    return data


def _sampler(sampler: Sampler) -> Any:
    if isinstance(sampler, Constant) and sampler.seed == -1:
        return sampler.value
    kind = next(name for name, cls in SAMPLERS.items() if isinstance(sampler, cls))
    return {"sampler_type": kind, "sampler_parameters": _plain(sampler)}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, tuple | list) else value

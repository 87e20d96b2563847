"""What a resumed run has other than it had."""

import dataclasses
import json
import warnings
from collections.abc import Iterator
from typing import Any

from canter.academy.settings.schema import BehaviorSettings, RunSettings, SettingsWarning
from canter.academy.training.folder import Save
from canter.experiment.errors import RunError
from canter.training.resume.settings import differences

_FIXED = ("trainer_type", "step_unit", "network_settings.")
_FREE = ("network_settings.deterministic", "network_settings.memory.sequence_length")
_OF_THE_WORLD = ("env_path", "env_args", "num_envs", "num_areas", "seed")


def behavior_facts(settings: BehaviorSettings) -> dict[str, str]:
    return dict(_flat("", dataclasses.replace(settings, init_path=None)))


def run_facts(settings: RunSettings) -> dict[str, str]:
    facts = {name: getattr(settings.env_settings, name) for name in _OF_THE_WORLD}
    return dict(_flat("", facts | {name: getattr(settings, name) for name in ("environment_parameters", "curriculum")}))


def name_changes(whose: str, then: dict[str, Any], now: dict[str, str]) -> None:
    """A run may go on under other settings, as with a higher `max_steps`, but not with other networks."""

    def fixed(facts: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in facts.items() if key.startswith(_FIXED) and key not in _FREE}

    if changed := differences(fixed(then), fixed(now)):
        raise RunError(
            f"The saved model of {whose} does not fit these settings: {'; '.join(changed)}. Put them back, or choose "
            "another --run-id."
        )
    if changed := differences(then, now):
        message = f"The settings of {whose} have changed since it was saved: {'; '.join(changed)}."
        warnings.warn(message, SettingsWarning, stacklevel=2)


def name_run_changes(save: Save, settings: RunSettings, lessons: dict[str, int]) -> None:
    """Users of ML-Agents change a lesson by editing the status file."""
    name_changes("the run", save.status.settings, run_facts(settings))
    for name, number in lessons.items() if settings.checkpoint_settings.lesson is None else ():
        if isinstance(entry := save.outline.get(name), dict) and entry.get("lesson_num", number) != number:
            message = f"{name} goes on in lesson {number}, whatever its lesson_num says. To change that, use --lesson."
            warnings.warn(message, SettingsWarning, stacklevel=2)


def _flat(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and any(map(dataclasses.is_dataclass, value)):
        value = dict(enumerate(value))
    if hasattr(value, "items"):
        for name, inner in value.items():
            yield from _flat(f"{key}.{name}" if key else name, inner)
    elif value is not None:
        is_whole = isinstance(value, float) and value.is_integer()
        yield key, value if isinstance(value, str) else json.dumps(int(value) if is_whole else value, default=str)

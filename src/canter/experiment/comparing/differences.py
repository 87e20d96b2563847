"""The settings in which canter's own runs differ."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from canter.experiment.comparing.scores import Score
from canter.experiment.settings import USUAL_ENV_OPTIONS, Settings

_UNLISTED = ("seed", "source", "from_variant", "checkpoints", "checkpoint_every", "verbose", "tensorboard_log")
_CIRCUMSTANCES = ("versions", "git_commit", "git_dirty", "backend", "device", "eval_every", "imports", "env")
"""These are listed, but the seeds of one method need not agree in them."""


class Difference(NamedTuple):
    setting: str
    values: dict[str, str]
    """By method. Where its runs disagree, all of their values are given."""
    tasks: list[str]


def flat_settings(settings: Settings) -> dict[str, Any]:
    """By the dotted names that `--set` takes."""
    values = dataclasses.asdict(settings)
    usual = USUAL_ENV_OPTIONS if settings.atari else {}
    values |= usual | values.pop("env_options") | values.pop("options")
    values["normalize"] = settings.normalize_arguments or settings.normalize
    if settings.script is not None:
        values["script"] = f"{settings.script['entry']}, checksum {zlib.crc32(settings.script['text'].encode()):08x}"
    flat = dict(_flattened({name: value for name, value in values.items() if name not in _UNLISTED}, ""))
    return flat | {"normalize": bool(settings.normalize)}


def _flattened(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", list(value) if isinstance(value, tuple) else value


def disagreement(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> str | None:
    """Why two runs are not seeds of one method, as far as their settings tell."""
    if first is None or second is None:
        return None
    for name in sorted({*first, *second}):
        if name.partition(".")[0] not in _CIRCUMSTANCES and first.get(name) != second.get(name):
            return f"differ in {name} ({_text(first.get(name))} and {_text(second.get(name))})"
    return None


def _text(value: Any) -> str:
    return "not set" if value is None else str(value)


def differing_settings(runs: Mapping[str, Mapping[str, Sequence[Score]]]) -> list[Difference]:
    """`runs` is by task and method. Tasks on which a setting differs in the same way share an entry."""
    found: dict[tuple[str, tuple[tuple[str, str], ...]], list[str]] = {}
    for task, by_method in runs.items():
        known = {method: [run.settings for run in scores if run.settings] for method, scores in by_method.items()}
        known = {method: settings for method, settings in known.items() if settings}
        everything = [each for settings in known.values() for each in settings]
        for name in {name for each in everything for name in each}:
            # The arguments of what is switched off are not a further difference.
            concerned = [
                each for each in everything if "." not in name or each.get(name.partition(".")[0]) is not False
            ]
            if any(each.get(name) != concerned[0].get(name) for each in concerned):
                texts = {method: sorted({_text(each.get(name)) for each in some}) for method, some in known.items()}
                values = tuple((method, " or ".join(text)) for method, text in texts.items())
                found.setdefault((name, values), []).append(task)
    order = sorted(found, key=lambda key: (key[0].partition(".")[0] in _CIRCUMSTANCES, key))
    return [Difference(name, dict(values), found[name, values]) for name, values in order]

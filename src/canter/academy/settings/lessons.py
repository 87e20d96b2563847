"""Reads today's `environment_parameters`, and the samplers and curricula of ML-Agents 0.4 to 0.17."""

import json
import re
from pathlib import Path
from typing import Any

from canter.academy.samplers import SAMPLERS, Constant, Sampler
from canter.academy.settings.fields import build, choice, convert, field_types, refuse_unknown
from canter.academy.settings.items import Block, Item, Source, document_item
from canter.academy.settings.schema import BrainCurriculum, CompletionCriteria, Lesson
from canter.experiment.errors import RunError, described, folded
from canter.experiment.json_keys import RepeatedKeyError, without_repeats
from canter.experiment.values import CURLY_QUOTES
from canter.experiment.yaml_files import Document, read_text, read_yaml

_MOST_FILES = 1000


def resolve_parameters(block: Item, brain: str | None = None) -> tuple[dict[str, tuple[Lesson, ...]], list[Item]]:
    """Each parameter's lessons, and every `behavior` that they name.

    :param brain: the behavior of criteria that name none. By default each has to.
    """
    reader = _LessonReader(brain)
    return {name: reader.lessons(item) for name, item in block.named().items()}, reader.behaviors


class _LessonReader:
    def __init__(self, brain: str | None) -> None:
        self.behaviors: list[Item] = []
        self._brain, self._has_warned = brain, False

    def lessons(self, parameter: Item) -> tuple[Lesson, ...]:
        entries = parameter.block() if isinstance(parameter.value, dict) else {}
        if "curriculum" not in entries:
            return (Lesson(parameter.name, _sampler(parameter, "curriculum"), None),)
        refuse_unknown(entries, ["curriculum"], "a parameter that has a curriculum")
        items = entries["curriculum"].listed()
        if not items:
            raise entries["curriculum"].error(f"the curriculum of {parameter.name} has no lessons.")
        return tuple(
            self._lesson(item, f"lesson {number} of {parameter.name}", item is items[-1])
            for number, item in enumerate(items)
        )

    def _lesson(self, item: Item, title: str, is_last: bool) -> Lesson:
        entries = item.block()
        refuse_unknown(entries, field_types(Lesson), "a lesson")
        if "value" not in entries:
            raise item.error(f"{title} needs a value.")
        name, written = (entries.get(key, item.holding(None)) for key in ("name", "completion_criteria"))
        if written.value is None and not is_last:
            raise item.error(f"{title} needs completion_criteria, as all but the last lesson do.")
        if written.value is not None and is_last:
            written.warn(f"{title} is the last, and never ends, whatever its completion_criteria.")
        criteria = None if written.value is None else self._criteria(written)
        text = "" if name.value in (None, "") else str(name.value) if type(name.value) is float else convert(name, str)
        return Lesson(text, _sampler(entries["value"]), criteria)

    def _criteria(self, block: Item) -> CompletionCriteria:
        entries = block.block()
        ready: dict[str, Any] = {} if "behavior" in entries or self._brain is None else {"behavior": self._brain}
        criteria = build(CompletionCriteria, block, lenient=True, **ready)
        self.behaviors += [entries["behavior"].holding(criteria.behavior)] if "behavior" in entries else []
        if criteria.measure == "progress":
            if not 0 <= criteria.threshold <= 1:
                threshold = entries["threshold"]
                raise threshold.error(
                    f"threshold must be from 0 to 1 for progress, a share of max_steps, not {threshold}."
                )
            if "signal_smoothing" in entries and criteria.signal_smoothing and not self._has_warned:
                self._has_warned = True
                entries["signal_smoothing"].unused("here and in any later lesson, progress is never smoothed")
        return criteria


def _sampler(item: Item, *other_keys: str) -> Sampler:
    if isinstance(item.value, Sampler):
        return item.value
    if not isinstance(item.value, dict):
        return Constant(float(item.value) if isinstance(item.value, bool) else convert(item, float))
    entries, keys = item.block(), ["sampler_type", "sampler_parameters"]
    is_whole = all(key in entries for key in keys)
    for key in set(entries) & {name for cls in SAMPLERS.values() for name in field_types(cls)}:
        raise entries[key].error(f"{key} belongs under sampler_parameters, beside a sampler_type.")
    refuse_unknown(entries, [*keys, *other_keys], item.name, lenient=is_whole)
    if not is_whole:
        raise item.error(f"{item.name} must be a number, or have both sampler_type and sampler_parameters.")
    return build(SAMPLERS[choice(entries["sampler_type"], SAMPLERS)], entries["sampler_parameters"])


def resolve_old_samplers(block: Item) -> dict[str, tuple[Lesson, ...]]:
    """The file of `--sampler`, or release 0.17's `parameter_randomization`. Their keys have no block around them."""
    parameters: dict[str, tuple[Lesson, ...]] = {}
    for name, item in block.named().items():
        if folded(name) == "resampling_interval":
            item.unused("each episode gets its own draw")
            continue
        entries = item.block() if isinstance(item.value, dict) else {}
        if "sampler_type" in entries and "sampler_parameters" not in entries:
            kind = entries.pop("sampler_type")
            kind = kind.holding("multirangeuniform") if folded(kind.value) == "multirange_uniform" else kind
            item = item.holding({"sampler_type": kind, "sampler_parameters": item.holding(entries)})
        elif entries and "sampler_type" not in entries:
            raise item.error(f"{name} needs a sampler-type, such as uniform.")
        parameters[name] = (Lesson(name, _sampler(item), None),)
    return parameters


def resolve_curricula(by_brain: Block) -> dict[str, BrainCurriculum]:
    curricula = {brain: _brain_curriculum(item) for brain, item in by_brain.items()}
    owners: dict[str, str] = {}
    for brain, item in by_brain.items():
        for name, values in item.block()["parameters"].named().items():
            if name in owners:
                values.warn(f"the curriculum of {owners[name]} sets {name} too. That of {brain} counts.")
            owners[name] = brain
    return curricula


def _brain_curriculum(item: Item) -> BrainCurriculum:
    old, entries = build(BrainCurriculum, item, lenient=True), item.block()
    if not old.parameters:
        raise entries["parameters"].error("parameters is empty, so the lessons would all be the same.")
    for name, values in entries["parameters"].named().items():
        if len(old.parameters[name]) != len(old.thresholds) + 1:
            raise values.error(
                f"{name} needs {len(old.thresholds) + 1} values, one more than there are thresholds, and has "
                f"{len(old.parameters[name])}."
            )
    if old.measure == "reward" and old.min_lesson_length == 0 and old.thresholds:
        entries["min_lesson_length"].warn("with a min_lesson_length of 0 no rewards are kept, and no lesson ever ends.")
    if old.measure == "progress" and any(threshold >= 1 for threshold in old.thresholds):
        entries["thresholds"].warn("progress is a share of max_steps, and never passes a threshold of 1 or more.")
    return old


def read_curricula(path: Path) -> Block:
    """By brain, from a folder of `<Brain>.json`, one such file, or a YAML file with a section for each brain."""
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return _by_file_name([path])
        sections = document_item(read_yaml(path, last_wins=True)).named()
        if not sections:
            raise RunError(f"{path} is empty.")
        return sections
    try:
        # Finder and Unity leave files of their own in every folder.
        files = sorted(each for each in path.iterdir() if each.name[0] != "." and each.suffix != ".meta")
    except OSError as error:
        raise RunError(f"Cannot read the curriculum folder: {described(error)}.") from error
    chosen = [each for each in files if each.suffix.lower() == ".json"]
    if not chosen:
        inner = next((each for each in files if each.is_dir()), None)
        raise RunError(f"{path} has no file named <Brain>.json." + (f" Did you mean {inner}?" if inner else ""))
    if len(chosen) > _MOST_FILES:
        raise RunError(f"{path} has over {_MOST_FILES} JSON files, and a curriculum has one for each brain.")
    others = Source()
    for each in (each for each in files if each.suffix.lower() != ".json"):
        others.warn((), f"{each} is not named <Brain>.json, and is not read.")
    return _by_file_name(chosen)


def _by_file_name(files: list[Path]) -> Block:
    by_brain: Block = {}
    for file in files:
        brain, item = file.name.partition(".")[0], document_item(_read_json(file))
        if brain in by_brain:
            raise RunError(f"{file} is a second curriculum for {brain}: a file's name counts up to its first dot.")
        by_brain[brain] = Item(item.value, f"the curriculum of {brain}", item.source, ())
    return by_brain


def _read_json(path: Path) -> Document:
    try:
        text = re.sub(r"\r\n?", "\n", read_text(path))
        return Document(str(path), text, json.loads(text, object_pairs_hook=without_repeats))
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror or described(error)}.") from error
    except json.JSONDecodeError as error:
        raise RunError(f"Cannot read {path}: line {error.lineno}: {_json_fault(error)}") from error
    except RepeatedKeyError as error:
        line = text.count("\n", 0, max(text.rfind(f'"{error.key}"'), 0)) + 1
        raise RunError(f"Cannot read {path}: line {line}: {error}.") from error
    except RecursionError as error:
        raise RunError(f"Cannot read {path}: it is nested too deep.") from error
    except ValueError as error:
        raise RunError(f"Cannot read {path}: {described(error)}.") from error


def _json_fault(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    causes = {
        "it is empty.": not error.doc.strip(),
        "JSON allows no comma before a closing bracket.": re.match(r".?,\s*[]}]", before[-1:] + rest),
        "it has a Markdown code fence. Delete that.": rest.startswith("```"),
        "JSON allows no comments.": rest.startswith(("//", "/*", "#")),
        'JSON needs straight double quotes, ".': rest[:1] and rest[0] in f"'{CURLY_QUOTES}",
        "it has a no-break space, as from a web page. Use plain spaces.": rest.startswith("\xa0"),
        "JSON spells these true and false, in small letters.": rest.lower().startswith(("true", "false")),
        "JSON needs a digit on both sides of a point, as in 0.5.": rest.startswith((".", "-.")),
    }
    return next((cause for cause, applies in causes.items() if applies), f"{error.msg}, at column {error.colno}.")

"""From what the user names to the runs of each method on each task."""

import glob
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from canter.experiment.comparing.documents import as_table, read_file
from canter.experiment.comparing.folders import find_runs, is_log
from canter.experiment.comparing.layouts import is_key, number_columns, scores_in
from canter.experiment.comparing.logs import scores_of
from canter.experiment.comparing.names import (
    game_of,
    kind_of,
    looks_like_task,
    meant_by,
    run_key,
    task_in,
    task_key,
    version_of,
)
from canter.experiment.comparing.scores import SHORT, Reading, Score, listed, note
from canter.experiment.errors import RunError, nearest, shown, suggestion
from canter.experiment.text import distinct_tails

Runs = dict[str, dict[str, list[Score]]]
"""By task and then by method. Every task has every method, and all three levels are sorted."""

_UNNAMED = "task"
_LARGEST_SCORE = 1e50


class _Input(NamedTuple):
    name: str
    is_named: bool
    """By the user, and not after its path."""
    sources: list[Any]
    """Paths, or one value that holds scores."""


def read_runs(given: Sequence[Any], reading: Reading, exclude: Iterable[str] = ()) -> Runs:
    inputs = _inputs(given)
    columns: list[str] = []
    read = [_scores(each, reading, columns) for each in inputs]
    if reading.key is not None and not any(score.quantity for scores in read for score in scores):
        _check_key(reading.key, columns)
    own_names = Counter(method for scores in read for method in {score.method for score in scores})
    own_names.update(each.name for each, scores in zip(inputs, read) if each.is_named or not scores[0].method)
    everything: list[Score] = []
    owners: dict[str, str] = {}
    for each, scores in zip(inputs, read):
        has_several = len({score.method for score in scores}) > 1
        for score in scores:
            name = score.method if score.method and (has_several or not each.is_named) else each.name
            if name == score.method and (own_names[name] > 1 or each.is_named):
                name = f"{each.name}/{name}" if has_several else each.name
            if owners.setdefault(name, each.name) != each.name:
                raise RunError(f"Both {owners[name]} and {each.name} have a method {name}. Give one as NAME=PATH.")
            everything.append(score._replace(method=name))
    return _shared(_by_task(everything), list(exclude))


def _inputs(given: Sequence[Any]) -> list[_Input]:
    named: dict[str, list[Any]] = {}
    texts: list[str] = []
    tables = []
    for each in (item for entry in given for item in (entry if _are_paths(entry) else [entry])):
        if isinstance(each, str) and (name := _name_in(each)) is not None:
            named.setdefault(name, []).extend(_paths(each.partition("=")[2]))
        elif _is_path(each):
            texts.append(os.fspath(each))
        elif not isinstance(each, Mapping) or _is_by_task(each):
            tables.append(each)
        else:
            for name, source in each.items():
                if str(name) in named:
                    raise RunError(f"{shown(name)} is the name of two inputs. The keys of a dict name the methods.")
                paths = [source] if _is_path(source) else source if _are_paths(source) else []
                named[str(name)] = [path for text in paths for path in _paths(os.fspath(text))] or [source]
    inputs = [_Input(name, True, sources) for name, sources in named.items()]
    texts.sort()
    for name, sources in [*zip(_names_of(texts), map(_paths, texts)), *(("scores", [table]) for table in tables)]:
        numbered = (name if count == 1 else f"{name} ({count})" for count in itertools.count(1))
        inputs.append(
            _Input(next(free for free in numbered if all(free != each.name for each in inputs)), False, sources)
        )
    if not inputs:
        raise RunError("There is nothing to compare. Name run folders or score files.")
    _note_overlap(inputs)
    return inputs


def _is_by_task(data: Mapping[Any, Any]) -> bool:
    """Such as `{"Pong": [20.1, 19.4]}`, with no method's name around it."""
    return all(looks_like_task(str(key)) and not (_is_path(each) or _are_paths(each)) for key, each in data.items())


def _are_paths(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_path, value))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _name_in(text: str) -> str | None:
    """That of NAME=PATH. A path may have such a sign too, as Ray's and Hydra's folders do."""
    name, equals, path = text.partition("=")
    return name.strip() if equals and name.strip() and path and not _matches(text) else None


def _matches(text: str) -> list[Path]:
    text = os.path.expanduser(text)
    return [Path(text)] if os.path.exists(text) else sorted(map(Path, glob.glob(text)))


def _paths(text: str) -> list[Path]:
    if found := _matches(text):
        return found
    path = Path(text).expanduser()
    match = nearest(path.name, os.listdir(path.parent)) if path.parent.is_dir() else None
    raise RunError(f"There is no file or folder {text}." + (f" Did you mean {path.with_name(match)}?" if match else ""))


def _names_of(texts: list[str]) -> list[str]:
    """The end of each path, without a file's extension unless only that tells two apart."""
    paths = [Path(os.path.abspath(os.path.expanduser(text))) for text in texts]
    bare = [(path.parent if is_log(path) else path.with_suffix("")) if path.is_file() else path for path in paths]
    return distinct_tails(bare if len(set(bare)) == len(set(paths)) else paths) if paths else []


def _note_overlap(inputs: list[_Input]) -> None:
    owners: dict[Path, str] = {}
    for each in inputs:
        for path in (source for source in each.sources if isinstance(source, Path)):
            if (real := path.resolve()) in owners:
                if owners[real] == each.name:
                    raise RunError(f"{path} is given twice for {each.name}, and a run may count only once.")
                note(f"{path} is given twice, so its runs are compared with themselves.")
            owners[real] = each.name


def _check_key(key: str, columns: list[str]) -> None:
    """Beside logs, which have the key, a score file need not."""
    if not any(is_key(column, key) for column in columns):
        raise RunError(f"No input has scores under {shown(key)}. {suggestion(key, dict.fromkeys(columns))}")


def _scores(given: _Input, reading: Reading, columns: list[str]) -> list[Score]:
    """Adds to `columns` the names of those that hold numbers."""
    tables: dict[str, list[Score]] = {}
    found = []
    for source in given.sources:
        if isinstance(source, Path) and (source.is_dir() or is_log(source)):
            found += find_runs(source, reading.key)
            continue
        is_file = isinstance(source, Path)
        table = as_table(
            read_file(source) if is_file else source, str(source) if is_file else given.name, reading.columns
        )
        if not (read := scores_in(table, reading)):
            raise RunError(f"No run in {table.name} has a score at step {reading.steps:,}.")
        _check_distinct(read)
        columns += number_columns(table)
        tables[table.name] = read
    _check_no_copies(tables)
    scores = _with_tasks(tables)
    places = Counter((each.files[0] if each.files else each.path).resolve() for each in found)
    if twice := [place for place, count in places.items() if count > 1]:
        raise RunError(f"{twice[0]} is given twice for {given.name}, and a run may count only once.")
    scores += scores_of(found, reading, given.name) if found else []
    for score in scores:
        if not abs(score.value) < _LARGEST_SCORE:
            raise RunError(f"{score.place}: the score is {score.value}. Each must be a finite number, below 1e50.")
    return scores


def _check_no_copies(tables: dict[str, list[Score]]) -> None:
    """Two files may both count their runs from 0, but then those do not have the very same scores."""
    runs = {
        name: {(one.method, task_key(one.task), run_key(one.run)): one.value for one in read if one.run and one.task}
        for name, read in tables.items()
    }
    for (name, first), (other, second) in itertools.combinations(runs.items(), 2):
        shared = first.keys() & second.keys()
        if len({first[run] for run in shared}) > 1 and all(first[run] == second[run] for run in shared):
            raise RunError(f"{len(shared):,} runs of {name} are in {other} too, and a run may count only once.")


def _with_tasks(tables: dict[str, list[Score]]) -> list[Score]:
    """Several files of one method that name no task may be one for each task, or one for each batch of runs."""
    nameless = [name for name, read in tables.items() if not read[0].task]
    ends = {name: Path(name).with_suffix("").parts[-2:] for name in nameless} if len(nameless) > 1 else {}
    tasks = {name: next(filter(None, map(task_in, reversed(end))), "") for name, end in ends.items()}
    if len({kind_of("/".join(end)) for name, end in ends.items() if not tasks[name]}) > 1:
        note(
            f"{listed(name for name in ends if not tasks[name])} name no task, and are taken to be runs of the same "
            "one. If they are not, give each a column named task."
        )
    return [score._replace(task=score.task or tasks.get(name, "")) for name, read in tables.items() for score in read]


def _check_distinct(scores: list[Score]) -> None:
    seen: dict[tuple[str, str, str], Score] = {}
    for score in scores:
        if score.run is not None:
            first = seen.setdefault((score.method, task_key(score.task), run_key(score.run)), score)
            if first is not score:
                what = (f" of {score.method}" if score.method else "") + (f" on {score.task}" if score.task else "")
                lacking = "task" if not score.task else "method" if not score.method else None
                advice = f", or say in a column named {lacking} how the two differ" if lacking else ""
                raise RunError(
                    f"{score.place}: run {shown(score.run)}{what} is there twice (also "
                    f"{first.place.rpartition(', ')[2]}). Delete one{advice}."
                )


def _by_task(scores: list[Score]) -> Runs:
    """Each task gets one name for all of its spellings."""
    spellings: dict[str, set[str]] = {}
    for task in {score.task for score in scores} - {""}:
        spellings.setdefault(task_key(task), set()).add(task)
    for key in [key for key in spellings if not version_of(key)]:
        if len(versions := meant_by(key, spellings.keys() - {key})) == 1:
            spellings[versions[0]] |= spellings.pop(key)
    name_of = {"": _UNNAMED}
    for alike in spellings.values():
        usual = min(alike, key=lambda task: (not version_of(task), len(task), task))
        name_of |= dict.fromkeys(alike, game_of(usual) or usual)
    if mixed := sorted(
        sorted(filter(version_of, alike)) for alike in spellings.values() if len({*map(version_of, alike)} - {""}) > 1
    ):
        note(
            f"Versions of a game are taken as one task, as {listed(mixed[0])} are. By default, v5 and v0 have sticky "
            "actions and v4 has not, which changes the scores."
        )
    if spellings and (nameless := [score for score in scores if not score.task]):
        if len(spellings) > 1:
            raise RunError(
                f"{nameless[0].place} does not name its task, and the other inputs have several. Put a run in "
                "a folder named after its task, or give a score file a column named task."
            )
        name_of[""] = name_of[next(score.task for score in scores if score.task)]
        note(f"{min(score.place for score in nameless)} names no task, and is taken to be of {name_of['']}.")
    runs: Runs = {}
    for score in sorted(
        scores, key=lambda score: (task_key(name_of[score.task]), _order(score.method), score.value, score.place)
    ):
        runs.setdefault(name_of[score.task], {}).setdefault(score.method, []).append(score)
    return runs


def _order(method: str) -> tuple[str, str]:
    return method.casefold(), method


def _shared(runs: Runs, exclude: list[str]) -> Runs:
    methods = sorted({method for by_method in runs.values() for method in by_method}, key=_order)
    tasks_of = {method: [task for task in runs if method in runs[task]] for method in methods}
    by_key = {task_key(task): task for task in runs}
    for typed in exclude:
        if not (keys := meant_by(task_key(typed), by_key)):
            raise RunError(f"There is no task {shown(typed)} to exclude. {suggestion(typed, by_key.values())}")
        runs = {task: by_method for task, by_method in runs.items() if task_key(task) not in keys}
    shared = {task: by_method for task, by_method in runs.items() if len(by_method) == len(methods)}
    if not shared:
        what = "; ".join(f"{method} has {listed(tasks, 4)}" for method, tasks in tasks_of.items())
        raise RunError(f"No task is left that every method has: {what}." if runs else "Every task is excluded.")
    for method in methods:
        if lacking := [task for task in runs if method not in runs[task]]:
            note(f"Left out for all methods, since {method} has no runs of them: {listed(lacking, len(lacking))}.")
    return shared


def note_unlike(runs: Runs) -> None:
    """Tells of what makes scores less comparable than they look."""
    uneven = []
    for task, by_method in runs.items():
        ends = sorted((run.curve.steps[-1], run.place) for scores in by_method.values() for run in scores if run.curve)
        if ends and ends[0][0] < SHORT * ends[-1][0]:
            uneven.append((task, ends[0], ends[-1]))
    if uneven:
        _, short, long = uneven[0]
        note(
            f"Runs differ in length on {listed((task for task, _, _ in uneven), 4)}: "
            f"{short[1]} ends at step {short[0]:,.0f}, and {long[1]} at {long[0]:,.0f}. --steps N cuts all to one."
        )
    quantities = {run.quantity for by_method in runs.values() for scores in by_method.values() for run in scores}
    if len(quantities - {""}) > 1:
        note(
            f"The runs are not all scored alike: {'; '.join(sorted(quantities - {''}))}. --key names one thing to read."
        )

"""`compare`: from the inputs to the result."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from canter.experiment.aggregate import Band, aggregate_curves
from canter.experiment.comparing.aggregates import AGGREGATES, FEW_RUNS, UNKNOWN, aggregate, thresholds_for
from canter.experiment.comparing.differences import differing_settings
from canter.experiment.comparing.inputs import Runs, note_unlike, read_runs
from canter.experiment.comparing.references import AS_THEY_ARE, Reference, read_references
from canter.experiment.comparing.results import Comparison, MethodResult, Options, PairResult
from canter.experiment.comparing.scores import COLUMNS, Reading, listed, note
from canter.experiment.comparing.verdicts import TaskResult, judge
from canter.experiment.errors import RunError, shown, suggestion
from canter.experiment.values import as_count, as_number, as_seed, number_advice

_FEW_IN_ALL = 10
_MOST_METHODS, _MOST_RESAMPLES = 50, 200_000


def compare(
    *inputs: Any,
    normalize: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    margin: float | str | None = None,
    alpha: float | str = 0.05,
    confidence: float | str = 0.95,
    resamples: int | str = 50_000,
    seed: int | str = 0,
    key: str | None = None,
    episodes: int | str | None = None,
    steps: int | str | None = None,
    columns: str | None = None,
    exclude: Iterable[str] = (),
    thresholds: Sequence[float] | None = None,
) -> Comparison:
    """Compares methods over tasks and seeds, or sums up one. What it has to remark on is in `notes`, and is warned of.

    :param inputs: run folders, score files, `"NAME=PATH"`, or a dict from each method's name to a path, a list of
        paths, or its scores, such as `{"Pong": [20.1, 19.4]}`.
    :param normalize: "atari", a file of reference scores, a dict from each task to its random and human score, or
        "none" for scores that already share a scale. Without it, several tasks are not aggregated.
    :param margin: the largest difference that does not matter, in normalised units if there are any. Without it, no
        task is called equivalent.
    :param alpha: the chance of calling any task different, or any equivalent, that is not.
    :param seed: for the bootstrap, as `resamples` is.
    :param key: what to read from logs in place of the training return, or a score file's column of scores.
    :param episodes: how many of a run's last episodes make its score; 100 by default.
    :param steps: score each run as it was at this step.
    :param columns: whether the columns of a wide score file are "runs", "tasks" or "methods".
    :param exclude: tasks to leave out.
    :param thresholds: those of the performance profiles. By default, round numbers over the scores' range.
    """
    if columns not in (None, *COLUMNS):
        raise RunError(f"columns cannot be {shown(columns)}. {suggestion(str(columns), COLUMNS)}")
    counts = [
        None if count is None else as_count(name, count) for name, count in (("episodes", episodes), ("steps", steps))
    ]
    options = Options(
        None,
        None if margin is None else _between("margin", margin, 0, math.inf, "a number above 0, such as 0.1"),
        _between("alpha", alpha, 1e-9, 0.5, "between 0 and 0.5, such as 0.05"),
        _between("confidence", confidence, 0, 1, "between 0 and 1, such as 0.95"),
        as_count("resamples", resamples, 100, _MOST_RESAMPLES),
        as_seed("seed", seed),
    )
    with _gathered_notes() as notes:
        scale = None if normalize is None else read_references(normalize)
        runs = read_runs(
            inputs, Reading(key, counts[0], counts[1], columns), [exclude] if isinstance(exclude, str) else exclude
        )
        references = {} if scale is None else scale.of(runs)
        return _compared(runs, references, options._replace(normalize=scale and scale.name), thresholds, notes)


def _between(name: str, value: Any, low: float, high: float, expected: str) -> float:
    number = as_number(float(value) if isinstance(value, np.number) else value)
    if number is None or not low < number < high:
        raise RunError(f"{name} must be {expected}, not {shown(value)}.{number_advice(value)}")
    return number


@contextlib.contextmanager
def _gathered_notes() -> Iterator[list[str]]:
    """The list is filled when the block ends. The log readers warn too, so warnings are how all notes travel."""
    notes: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield notes
    finally:
        notes += sorted({str(each.message) for each in caught if each.category is UserWarning})
        for message in (*notes, *(each.message for each in caught if each.category is not UserWarning)):
            warnings.warn(message, stacklevel=4)


def _compared(
    runs: Runs, references: dict[str, Reference], options: Options, thresholds: Sequence[float] | None, notes: list[str]
) -> Comparison:
    names = list(next(iter(runs.values())))
    if len(names) > _MOST_METHODS:
        raise RunError(
            f"There are {len(names):,} methods, and at most {_MOST_METHODS} can be compared. Each input is one."
        )
    raw = {task: {name: [run.value for run in by_name[name]] for name in names} for task, by_name in runs.items()}
    scales = {task: references.get(task, AS_THEY_ARE) for task in runs}
    normalised = {
        name: [(np.array(raw[task][name]) - low) / (high - low) for task, (low, high) in scales.items()]
        for name in names
    }
    has_scale = bool(references) or len(runs) == 1
    if thresholds is None:
        pooled = np.concatenate([each for tasks in normalised.values() for each in tasks])
        thresholds = thresholds_for(pooled, bool(references)).tolist()
    found = aggregate(normalised, thresholds if has_scale else (), options.confidence, options.resamples, options.seed)
    withheld = dict.fromkeys(() if references else AGGREGATES[-1:] if has_scale else AGGREGATES, UNKNOWN)
    methods = {
        name: MethodResult(
            **found.estimates[name] | withheld,
            runs=sum(map(len, normalised[name])),
            tasks_above_human=sum(bool(scores.mean() > 1) for scores in normalised[name]) if references else None,
            profile=found.profiles[name] if has_scale else None,
            scored_by=sorted({run.quantity for by_name in runs.values() for run in by_name[name]} - {""}),
        )
        for name in names
    }
    pairs = [PairResult(a, b, **estimates | withheld) for (a, b), estimates in found.differences.items()]
    margin = options.margin
    margins = None if margin is None else {task: margin * abs(high - low) for task, (low, high) in scales.items()}
    tasks = judge(raw, options.alpha, margins, options.confidence)
    note_unlike(runs)
    _note_weaknesses(tasks)
    return Comparison(
        options, methods, pairs, tasks, references, differing_settings(runs), _curves(runs, options), notes
    )


def _note_weaknesses(tasks: Mapping[str, TaskResult]) -> None:
    def on(some: list[str]) -> str:
        return "" if len(tasks) == 1 else " on every task" if len(some) == len(tasks) else f" on {listed(some, 4)}"

    for name in next(iter(tasks.values())).scores:
        counts = {task: len(result.scores[name]) for task, result in tasks.items()}
        if single := [task for task, count in counts.items() if count == 1]:
            note(f"{name} has one run{on(single)}, which gives a point estimate, and no interval or test.")
        if few := [task for task, count in counts.items() if 1 < count < FEW_RUNS]:
            note(f"{name} has fewer than five runs{on(few)}, so its bootstrap intervals are too narrow.")
        elif not single and sum(counts.values()) < _FEW_IN_ALL:
            note(f"{name} has fewer than ten runs in all, so its bootstrap intervals are too narrow.")


def _curves(runs: Runs, options: Options) -> dict[str, dict[str, Band]]:
    bands: dict[str, dict[str, Band]] = {}
    for task, by_method in runs.items():
        for method, scores in by_method.items():
            if len(curves := [score.curve for score in scores if score.curve is not None]) < len(scores):
                continue
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)  # runs of unlike lengths have a note already
                    band = aggregate_curves(
                        curves, confidence=options.confidence, names=[each.place for each in scores]
                    )
            except RunError as error:
                note(f"{method} has no learning curve on {task}: {error}")
            else:
                bands.setdefault(task, {})[method] = band
    return bands

"""From a table, long or wide, to one score for each run."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from canter.experiment.comparing import names
from canter.experiment.comparing.derived import without_derived
from canter.experiment.comparing.documents import are_methods
from canter.experiment.comparing.scores import EPISODES, Reading, Score, final_score, listed, note
from canter.experiment.comparing.tables import Numbers, Row, Table, is_numeric
from canter.experiment.errors import RunError, shown
from canter.experiment.text import counted
from canter.log.reading import Series
from canter.log.spreadsheets import readings

_LABELS = ("method", "task", "run")
_NOT_SCORES = ("random", "human", "episodes", "seeds", "runs", "n", "wall time", "time", "date", "duration")


class _Layout(NamedTuple):
    roles: dict[str, list[int]]
    """The columns that give each row's method, task, run, step and episode."""
    scores: dict[int, dict[str, str]]
    """The columns of scores, each with what its name says of them."""


def scores_in(table: Table, reading: Reading) -> list[Score]:
    return without_derived(_final_scores(_without_summaries(table), reading), table.name)


def _final_scores(table: Table, reading: Reading) -> list[Score]:
    layout = _layout(table, reading)
    clocks = layout.roles["step"][:1] + layout.roles["episode"][:1]
    numbers = Numbers(table, [*layout.scores, *clocks])
    runs: dict[tuple[str, ...], list[tuple[Row, Score]]] = {}
    entries = list(_entries(table, layout, numbers))
    spellings = Counter(score.method for _, score in entries)
    by_merit = sorted(spellings, key=lambda name: (spellings[name], name.isascii(), -len(name), name.isupper(), name))
    usual = {names.method_key(name): name for name in by_merit}
    methods = {name: usual[names.method_key(name)] for name in spellings}
    for row, score in entries:
        key = methods[score.method], names.task_key(score.task), names.run_key(score.run or "")
        runs.setdefault(key, []).append((row, score._replace(method=key[0])))
    if not runs:
        raise RunError(f"{table.name} has no scores.")
    varying = [at for at in clocks if any(len({row.cells[at] for row, _ in rows}) > 1 for rows in runs.values())]
    if not varying:
        if reading.steps or reading.episodes:
            note(f"{table.name} has one score for each run, so --steps and --episodes do not apply to it.")
        return [score for rows in runs.values() for _, score in rows]
    are_episodes = varying[-1] in layout.roles["episode"]
    if not (layout.roles["run"] or are_episodes or any("run" in said for said in layout.scores.values())):
        raise RunError(
            f"{table.name} has several values of {table.header[varying[0]]} for one task, and no column that names the "
            "run. Add one, since the points of one learning curve are not runs. If rows are runs, delete that column."
        )
    if unnamed := [row for rows in runs.values() for row, score in rows if layout.roles["run"] and not score.run]:
        raise RunError(f"{unnamed[0].place}: the run is missing. Every row needs its own, also below merged cells.")
    found = (_over_time(rows, varying, numbers, are_episodes, reading) for rows in runs.values())
    return [score for score in found if score is not None]


def _without_summaries(table: Table) -> Table:
    varying = [at for at in range(len(table.header)) if len({row.cells[at] for row in table.rows}) > 1]
    summaries = {cell for at in varying for cell in set(table.column(at)) if names.is_summary(cell)}

    def label(row: Row) -> str | None:
        return next((row.cells[at] for at in varying if row.cells[at] in summaries), None)

    if labels := list(dict.fromkeys(filter(None, map(label, table.rows)))):
        note(f"In {table.name}, rows named {listed(labels)} are passed over, since they are not runs.")
    return table._replace(rows=[row for row in table.rows if label(row) is None])


def _layout(table: Table, reading: Reading) -> _Layout:
    header = table.header
    roles: dict[str, list[int]] = {role: [] for role in (*_LABELS, "step", "episode")}
    numeric, texts = [], []
    for at, name in enumerate(header):
        if not (cells := table.column(at)) or _is_index(name, at, cells):
            continue
        if (role := _role(name, cells)) is not None:
            roles[role].append(at)
        elif 2 * sum(map(is_numeric, cells)) >= len(cells) or names.is_score(name) or names.run_stem(name) == "":
            numeric.append(at)
        else:
            texts.append(at)
    if nameless := [at for at in numeric if not header[at]]:
        raise RunError(f"{table.name}: column {nameless[0] + 1} has numbers and no name. Name it, or delete it.")
    _place_texts(table, texts, roles, any(names.looks_like_task(header[at]) for at in numeric))
    if whole := [at for at in roles["task"] if all(map(names.looks_like_task, table.column(at)))]:
        roles["task"] = whole[:1]
    scores = _score_columns(table, numeric, roles, reading)
    used = {*scores, *(at for columns in roles.values() for at in columns)}
    unused = {at: header[at] or f"number {at + 1}" for at in sorted({*numeric, *texts} - used)}
    for at, name in unused.items():
        if not (roles["run"] or roles["step"] or roles["episode"]) and _makes_groups(table, at, roles):
            raise RunError(
                f"{table.name}: the column {shown(name)} divides a task's rows into groups, which may not be runs of "
                "one method. Rename it to method to compare the groups, or delete it to pool them."
            )
    if unused:
        note(f"In {table.name}, these columns are passed over: {listed(unused.values())}.")
    return _Layout(roles, scores)


def _role(name: str, cells: list[str]) -> str | None:
    if (role := names.role_of(name)) != "run":
        return role
    if any(each % 1 for cell in cells for each in readings(cell).values()):
        return None  # a task may be called "run"
    return "task" if all(map(names.looks_like_task, cells)) else role  # the corner of a pivot table names the columns


def _makes_groups(table: Table, column: int, roles: dict[str, list[int]]) -> bool:
    """Whether in some task it has several values, and each of them in several rows."""
    counts: dict[tuple[str, ...], Counter[str]] = {}
    for row in table.rows:
        labels = tuple(row.cells[at] for at in roles["method"] + roles["task"])
        counts.setdefault(labels, Counter())[row.cells[column]] += 1
    return any(len(values) > 1 and min(values.values()) > 1 for values in counts.values())


def _is_index(name: str, at: int, cells: list[str]) -> bool:
    """The row numbers that pandas, R and people write."""
    is_unnamed = name.lower() in ("#", "index", "id", "no", "no.", "nr", "row", "unnamed: 0") or not (name or at)
    return is_unnamed and all(map(str.isdecimal, cells))


def _place_texts(table: Table, texts: list[int], roles: dict[str, list[int]], tasks_are_columns: bool) -> None:
    """Columns of text whose names say nothing are known by what is in them."""
    tests = {
        "task": names.looks_like_task,
        "run": lambda cell: names.run_stem(cell) == "",
        "method": names.looks_like_method,
    }
    left = list(texts)
    for role, test in tests.items():
        if not roles[role]:
            roles[role] = [at for at in left if all(map(test, table.column(at)))][:1]
            left = [at for at in left if at not in roles[role]]
    role = "method" if tasks_are_columns else "task"
    if left and not roles[role]:
        if len(left) > 1:
            choices = listed(shown(table.header[at]) for at in left)
            raise RunError(f"{table.name} has the columns {choices}. Rename to {role} the one that gives the {role}.")
        roles[role] = left
        if table.header[left[0]]:
            note(f"In {table.name}, the column {shown(table.header[left[0]])} is read as the {role}.")


def number_columns(table: Table) -> list[str]:
    """The names of those that a key could choose."""
    return [
        name
        for at, name in enumerate(table.header)
        if name and _role(name, table.column(at)) is None and any(map(is_numeric, table.column(at)))
    ]


def is_key(column: str, key: str) -> bool:
    return names.words(column) == names.words(key)


def _score_columns(
    table: Table, numeric: list[int], roles: dict[str, list[int]], reading: Reading
) -> dict[int, dict[str, str]]:
    header = table.header
    if reading.key is not None:
        if chosen := [at for at in numeric if is_key(header[at], reading.key)]:
            return {chosen[0]: {}}
        note(f"{table.name} has no column {shown(reading.key)}, so its scores are read as they would be without a key.")
    plain = [at for at in numeric if not names.is_summary(header[at]) and header[at].lower() not in _NOT_SCORES]
    plain = [at for at in plain if not names.is_spread(header[at])]
    moments = [header[at] for at in plain if names.role_of(names.run_stem(header[at]) or "") in ("step", "episode")]
    if len(moments) > 1:
        raise RunError(
            f"{table.name} has the columns {listed(moments)}, and the moments of one run are not runs. Name the one "
            "with the final scores with --key, or save a row for each, under task,run,step,score."
        )
    # The mean of a run's episodes is its score, but the mean of a task's runs is not.
    centres = [at for at in numeric if names.is_centre(header[at])]
    is_by_run = bool(roles["run"]) or _has_repeats(table, roles)
    kind = reading.columns if len(plain) > 1 else None
    if kind is None:
        if not roles["run"] and (runs := _run_columns(table, plain, roles)):
            return runs
        if any(names.looks_like_task(header[at]) for at in plain) and not roles["task"]:
            kind = "tasks"
        elif scores := [at for at in plain + centres if names.is_score(header[at])]:
            return {_only_score(table, scores): {}}
        elif len(plain) == 1 or (centres and is_by_run and not plain):
            return {_only_score(table, plain or centres): {}}
        elif not plain:
            found = f" It has only {listed(header[at] for at in numeric)}." if numeric else ""
            raise RunError(f"{table.name} has no column of scores.{found} Each run's own score is needed.")
        else:
            kind = _guessed_kind(table, plain, roles)
    role = kind.removesuffix("s")
    if roles[role]:
        raise RunError(
            f"{table.name} has {shown(header[roles[role][0]])}, so {listed(header[at] for at in plain)} cannot "
            f"be {kind}. Name the column of scores with --key."
        )
    # A name that heads several columns has a run in each.
    counts, columns = Counter(header[at] for at in plain), {at: {role: header[at]} for at in plain}
    for at in (at for at in plain if counts[header[at]] > 1):
        if is_by_run or role == "run":
            raise RunError(f"{table.name}: two columns are named {shown(header[at])}. Rename or delete one.")
        columns[at]["run"] = f"column {at + 1}"
    return columns


def _has_repeats(table: Table, roles: dict[str, list[int]]) -> bool:
    labels = {tuple(row.cells[at] for at in roles["task"] + roles["method"]) for row in table.rows}
    return len(labels) < len(table.rows)


def _run_columns(table: Table, columns: list[int], roles: dict[str, list[int]]) -> dict[int, dict[str, str]]:
    """Those named as `seed 1` or `PPO_1`. What precedes the number is the method, or else the task."""
    stems = {at: stem for at in columns if (stem := names.run_stem(table.header[at])) is not None}
    if "" in stems.values():
        stems = {at: stem for at, stem in stems.items() if not stem}
    counts = Counter(stems.values())
    if not any(stem == "" or count > 1 for stem, count in counts.items()):
        return {}
    role = "method" if roles["task"] or are_methods(set(counts), None) else "task"
    says_more = not roles[role] and (len(counts) > 1 or names.looks_like_task(next(iter(counts))))
    if len(counts) > 1 and not says_more:
        raise RunError(f"{table.name} has runs of {listed(map(shown, counts))}, and a column for the {role} as well.")
    return {at: {"run": table.header[at]} | ({role: stem} if says_more else {}) for at, stem in stems.items()}


def _only_score(table: Table, columns: list[int]) -> int:
    exact = [at for at in columns if names.words(table.header[at]) == ["score"]]
    if len(exact or columns) > 1:
        raise RunError(
            f"{table.name} has the columns {listed(shown(table.header[at]) for at in exact or columns)}. Name the one "
            "with the scores with --key, or say with --columns that they are runs, tasks or methods."
        )
    return (exact or columns)[0]


def _guessed_kind(table: Table, columns: list[int], roles: dict[str, list[int]]) -> str:
    headings = [table.header[at] for at in columns]
    are_known = are_methods(set(headings), None)
    kind = "methods" if roles["task"] or are_known else "tasks"
    if roles["task"] and roles["method"]:
        kind = "runs"
    if not are_known and not roles[kind.removesuffix("s")]:
        note(
            f"In {table.name}, the columns {listed(headings)} are read as {kind}. If they are not, say what they are "
            "with --columns, or name the column of scores with --key."
        )
    return kind


def _entries(table: Table, layout: _Layout, numbers: Numbers) -> Iterator[tuple[Row, Score]]:
    """In a wide table an empty cell is a run that was not made, and in a long one it is a fault."""
    is_wide = len(layout.scores) > 1
    if is_wide and (empty := sum(not row.cells[at] for row in table.rows for at in layout.scores)):
        note(f"{table.name} has no score in {counted(empty, 'cell')}, so those runs are taken not to have been made.")
    for row in table.rows:
        labels = {role: " ".join(filter(None, (row.cells[at] for at in layout.roles[role]))) for role in _LABELS}
        if is_wide and not any(row.cells[at] for at in layout.scores):
            if not layout.roles["task"] and not layout.roles["run"]:
                raise RunError(f"{row.place} has only {shown(row.filled[0])}. Keep one table in a file.")
            note(f"{row.place} is passed over: {shown(row.filled[0])} has no scores.")
            continue
        for role in ("method", "task"):
            if layout.roles[role] and not labels[role]:
                raise RunError(f"{row.place}: the {role} is missing. Every row needs its own, also below merged cells.")
        for at, said in layout.scores.items():
            if row.cells[at] or not is_wide:
                method, task, run = ((labels | said)[role] for role in _LABELS)
                what = " ".join(filter(None, ["the score", method and f"of {method}", task and f"on {task}"]))
                value = numbers.read(
                    row, at, what + (f" (run {run})" if run.isdecimal() else f" ({run})" if run else "")
                )
                yield row, Score(method, task, run or None, value, row.place)


def _over_time(
    rows: list[tuple[Row, Score]], clocks: list[int], numbers: Numbers, are_episodes: bool, reading: Reading
) -> Score | None:
    """The rows are one run's episodes, or the points of its curve."""
    points: dict[tuple[float, ...], Score] = {}
    for row, score in rows:
        moment = tuple(numbers.read(row, at, "the step or episode") for at in clocks)
        if moment in points:
            raise RunError(f"{score.place} has the same task, run and moment as {points[moment].place}.")
        points[moment] = score
    moments = sorted(points)
    has_steps = len(clocks) > 1 or not are_episodes
    series = Series(np.array([moment[0] for moment in moments]), np.array([points[each].value for each in moments]))
    last, window = points[moments[-1]], (reading.episodes or EPISODES) if are_episodes else 1
    found = final_score(series, window, reading.steps if has_steps else None, last.place)
    return found and last._replace(value=found[0], curve=found[1] if has_steps else None)

"""The two scores of each task that become 0 and 1."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from canter.experiment.comparing.atari import RANDOM_AND_HUMAN
from canter.experiment.comparing.documents import as_cell, as_records, is_list, read_file
from canter.experiment.comparing.names import is_summary, meant_by, role_of, task_key, words
from canter.experiment.comparing.scores import listed, note
from canter.experiment.comparing.tables import Numbers, Row, Table, is_numeric
from canter.experiment.errors import RunError, nearest, shown

_LOW = ("random", "min", "minimum", "low", "lower", "worst")
_HIGH = ("human", "expert", "max", "maximum", "high", "upper", "best", "optimal")
_NEEDS = "It needs the columns task, random and human (or min and max)."


class Reference(NamedTuple):
    random: float
    human: float


AS_THEY_ARE = Reference(0.0, 1.0)


class References(NamedTuple):
    name: str
    """ "atari", "none", or where they are from."""
    by_task: Mapping[str, Reference]

    def of(self, tasks: Iterable[str]) -> dict[str, Reference]:
        if self.name == "none":
            return dict.fromkeys(tasks, AS_THEY_ARE)
        by_key = {task_key(task): reference for task, reference in self.by_task.items()}
        found = {task: meant_by(task_key(task), by_key) for task in tasks}
        if missing := [task for task, keys in found.items() if len(keys) != 1]:
            match = nearest(missing[0], self.by_task)
            raise RunError(
                f"The reference scores ({self.name}) have none for {listed(map(shown, missing))}."
                f"{f' Did you mean {match}?' if match else ''} Put the name right, leave the task out with --exclude, "
                "or give --normalize a file that has it."
            )
        references = {task: by_key[keys[0]] for task, keys in found.items()}
        if falling := [task for task, (random, human) in references.items() if human < random]:
            note(f"The human score is below the random one for {listed(falling)}, so lower scores count as better.")
        return references


def read_references(source: str | os.PathLike[str] | Mapping[str, Any]) -> References:
    if isinstance(source, Mapping):
        return References("as given", _in_table(_as_table(source, "normalize")))
    if isinstance(source, str) and source.lower() in ("atari", "atari57", "none"):
        name = source.lower().removesuffix("57")
        return References(name, {game: Reference(*pair) for game, pair in RANDOM_AND_HUMAN.items() if name == "atari"})
    path = Path(source).expanduser()
    if not path.exists() or path.is_dir():
        raise RunError(f"--normalize takes atari, none or a file of reference scores, and there is no file {source}.")
    return References(
        os.path.join(".", path) if str(path) == "none" else str(path), _in_table(_as_table(read_file(path), str(path)))
    )


def _end_at(headings: list[str], choices: tuple[str, ...]) -> list[int]:
    """Where the first of `choices` that is there is."""
    places = ([at for at, heading in enumerate(headings) if choice in words(heading)] for choice in choices)
    return next(filter(None, places), [])


def _as_table(data: Any, name: str) -> Table:
    table = data if isinstance(data, Table) else as_records(data, name)
    if table is None:
        if not isinstance(data, Mapping) or not data:
            raise RunError(f'{name} has no reference scores. Write them as {{"Pong": [-20.7, 14.6]}}, random first.')
        entries = {}
        for task, entry in data.items():
            if not (isinstance(entry, Mapping) or (is_list(entry) and len(entry) == 2)):
                raise RunError(f"{name} has {shown(entry)} for {task}, in place of a random and a human score.")
            entries[task] = entry if isinstance(entry, Mapping) else dict(zip(Reference._fields, entry))
        keys = list({key: None for entry in entries.values() for key in entry})
        rows = [
            Row(name, [str(task), *(as_cell(entry.get(key, "")) for key in keys)]) for task, entry in entries.items()
        ]
        table = Table(name, ["task", *map(str, keys)], rows)
    labels = [row.cells[0] for row in table.rows]
    if _end_at(table.header, _LOW) or not (_end_at(labels, _LOW) and _end_at(labels, _HIGH)):
        return table
    _, *columns = zip(table.header, *(row.cells for row in table.rows))  # a column for each task
    return Table(name, ["task", *labels], [Row(name, list(cells)) for cells in columns], table.delimiter)


def _in_table(table: Table) -> dict[str, Reference]:
    low, high = _end_at(table.header, _LOW), _end_at(table.header, _HIGH)
    tasks = [at for at, heading in enumerate(table.header) if role_of(heading) == "task"]
    tasks += [
        at for at in range(len(table.header)) if not all(map(is_numeric, table.column(at))) and at not in low + high
    ]
    if not tasks or len(low) != 1 or len(high) != 1 or low == high:
        raise RunError(f"{table.name} has the columns {listed(map(shown, table.header))}. {_NEEDS}")
    numbers, found, places = Numbers(table, low + high), {}, dict[str, str]()
    for row in table.rows:
        if not (task := row.cells[tasks[0]]):
            raise RunError(f"{row.place}: the task is missing.")
        if is_summary(task):
            continue
        if task_key(task) in places:
            raise RunError(f"{row.place}: {task} is there twice. The first is in {places[task_key(task)]}.")
        places[task_key(task)] = row.place
        ends = [numbers.read(row, at, f"the {table.header[at]} score of {task}") for at in low + high]
        if not 1e-100 < abs(ends[1] - ends[0]) < 1e100:
            fault = "are equal" if ends[0] == ends[1] else "are too near or too far apart"
            raise RunError(f"{row.place}: the random and human scores of {task} {fault}, so they set no scale.")
        found[task] = Reference(*ends)
    return found

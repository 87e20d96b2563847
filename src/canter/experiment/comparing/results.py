"""What a comparison has found."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.experiment.aggregate import Band, Estimate
from canter.experiment.comparing.aggregates import Profile
from canter.experiment.comparing.differences import Difference
from canter.experiment.comparing.documents import MADE_BY
from canter.experiment.comparing.references import Reference
from canter.experiment.comparing.verdicts import TaskResult
from canter.experiment.errors import RunError, described
from canter.store.atomic import write_file

FORMAT = 1


class Options(NamedTuple):
    normalize: str | None
    margin: float | None
    alpha: float
    confidence: float
    resamples: int
    seed: int


class MethodResult(NamedTuple):
    """What cannot be given is NaN: all four without a common scale, and their ends with a single run of some task."""

    iqm: Estimate
    median: Estimate
    mean: Estimate
    optimality_gap: Estimate
    runs: int
    tasks_above_human: int | None
    """Those with a mean above 1."""
    profile: Profile | None
    scored_by: list[str]
    """What was read from its logs, in words."""


class PairResult(NamedTuple):
    """The aggregates are the first method's less the second's."""

    first: str
    second: str
    probability_of_improvement: Estimate
    iqm: Estimate
    median: Estimate
    mean: Estimate
    optimality_gap: Estimate


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`print` shows the tables of `canter compare`. Methods and tasks are in the order of their names."""

    options: Options
    methods: dict[str, MethodResult]
    pairs: list[PairResult]
    tasks: dict[str, TaskResult]
    references: dict[str, Reference]
    settings: list[Difference]
    curves: dict[str, dict[str, Band]]
    """By task and method, for those that have logs."""
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(self.methods)}>"

    def __str__(self) -> str:
        from canter.experiment.comparing.summary import as_text

        return as_text(self)

    def to_dict(self) -> dict[str, Any]:
        """All but the curves, as JSON holds it: what is not a finite number is None."""
        fields = {one.name: getattr(self, one.name) for one in dataclasses.fields(self) if one.name != "curves"}
        return {"made_by": MADE_BY, "format": FORMAT, **_plain(fields)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page, with no script and no link to any other file."""
        from canter.experiment.comparing.page import as_html

        return as_html(self)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        _save(path, self.to_json() + "\n")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        _save(path, self.to_html())

    def save_csv(self, path: str | os.PathLike[str]) -> None:
        """A row for each task and method."""
        from canter.experiment.comparing.summary import as_csv

        _save(path, as_csv(self))


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return [_plain(each) for each in value]
    return (float(value) if math.isfinite(value) else None) if isinstance(value, float) else value


def _save(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_file(target, text.encode(errors="backslashreplace"))
    except OSError as error:
        raise RunError(f"Cannot write {path} ({described(error)}).") from error

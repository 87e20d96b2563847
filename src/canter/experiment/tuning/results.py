"""What a search has found, and the files that say so."""

import dataclasses
import statistics
from pathlib import Path
from typing import Any, Literal

from canter.experiment.config import entry_of, write_config
from canter.experiment.settings import Settings
from canter.experiment.text import counted, number
from canter.experiment.tuning.study import CONFIG_FILE, TABLE_FILE
from canter.experiment.values import spelled
from canter.log.csv_format import csv_bytes
from canter.store.atomic import write_file

State = Literal["complete", "pruned", "failed", "unfinished"]


@dataclasses.dataclass(frozen=True)
class TrialRecord:
    number: int
    state: State
    score: float | None
    """The mean return of the last models over the trial's seeds. For a pruned trial, its score when it was stopped."""
    scores: list[float]
    """Of each seed that was trained to the end."""
    options: dict[str, Any]
    """What the trial changed in the base settings, by the keys of `--set`."""
    is_base: bool
    seconds: float | None
    error: str | None
    further_scores: list[float]
    """For a leader that has been confirmed, those of the seeds on which that was done."""

    @property
    def confirmed_score(self) -> float | None:
        return statistics.fmean(self.further_scores) if self.further_scores else None

    @classmethod
    def of(cls, trial: Any, further_scores: list[float]) -> "TrialRecord":
        """From Optuna's `FrozenTrial`."""
        notes = trial.user_attrs
        states: dict[str, State] = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}
        state = "failed" if notes.get("error") else states.get(trial.state.name, "unfinished")
        score = trial.value if state in ("complete", "pruned") else None
        scores, options, is_base = notes.get("scores", []), notes.get("options", {}), notes.get("base", False)
        seconds, error = notes.get("seconds"), notes.get("error")
        return cls(trial.number, state, score, scores, options, is_base, seconds, error, further_scores)


@dataclasses.dataclass(frozen=True)
class SearchResult:
    folder: Path
    trials: list[TrialRecord]
    seeds: list[int]
    """Those that every trial was trained with."""
    fresh_seed: int
    """The first of the seeds that the search has not seen."""
    settings: Settings | None
    """Those of the best trial, with the first seed."""
    study: Any
    """The `optuna.Study`."""

    @property
    def config_file(self) -> Path:
        return self.folder / CONFIG_FILE

    @property
    def table_file(self) -> Path:
        return self.folder / TABLE_FILE

    @property
    def best(self) -> TrialRecord | None:
        """The first trial with the highest confirmed score or, if none has one, the highest score."""
        if confirmed := [trial for trial in self.trials if trial.further_scores]:
            return max(confirmed, key=lambda trial: trial.confirmed_score or 0.0)
        complete = [trial for trial in self.trials if trial.state == "complete"]
        return max(complete, key=lambda trial: trial.score or 0.0, default=None)

    @property
    def base(self) -> TrialRecord | None:
        """The trial of the base settings."""
        return next((trial for trial in reversed(self.trials) if trial.is_base), None)


def write_best(result: SearchResult, best: TrialRecord, settings: Settings) -> None:
    scores = best.further_scores or best.scores
    heading = (
        f"The best settings that canter tune has found for {settings.algorithm}: those of trial {best.number}, with a "
        f"mean return of {number(statistics.fmean(scores))} over {counted(len(scores), 'seed')}.\n"
        "That score is optimistic, since the trial was chosen for it. The search writes this file anew as it goes."
    )
    write_config(result.config_file, settings.env, entry_of(settings), heading)


def write_table(result: SearchResult, base_options: dict[str, Any]) -> None:
    """`base_options` are the base settings' values of the keys that trials change."""
    seeds = [f"seed {seed}" for seed in result.seeds]
    rows: list[list[Any]] = [["trial", "state", "score", "confirmed score", *seeds, "seconds", *base_options, "note"]]
    for trial in result.trials:
        scores = [*trial.scores, *[None] * (len(seeds) - len(trial.scores))]
        values = [trial.options.get(key, usual) for key, usual in base_options.items()]
        cells = [spelled(value) if isinstance(value, list | dict) else value for value in values]
        note = ". ".join(filter(None, ["The base settings" if trial.is_base else None, trial.error])) or None
        rows.append(
            [trial.number, trial.state, trial.score, trial.confirmed_score, *scores, trial.seconds, *cells, note]
        )
    write_file(result.table_file, csv_bytes(rows))

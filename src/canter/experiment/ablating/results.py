"""What an ablation has found, as data, a table and a picture."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from canter.experiment.ablating.effects import ALL, REST, Effect
from canter.experiment.aggregate import Estimate
from canter.experiment.curves import drawing
from canter.experiment.values import spelled
from canter.log.csv_format import csv_bytes
from canter.store.atomic import write_file

SCORES = {"training": "mean return of the last 100 training episodes", "test": "mean return of the final test"}
_COLOURS = {"better": "tab:blue", "worse": "tab:red"}
_PANELS_A_ROW = 3


@dataclasses.dataclass(frozen=True)
class Ablation:
    folder: Path
    start: str
    end: str
    score: str
    seeds: int
    margin: float | None
    levels: dict[str, dict[str, Estimate]]
    """By task, the mean score of each of the two variants, where it has one."""
    effects: list[Effect]
    failures: dict[Path, str]
    """The folder of each run that failed, and why."""

    @property
    def table_file(self) -> Path:
        return self.folder / "effects.csv"

    @property
    def picture_file(self) -> Path:
        return self.folder / "effects.png"

    def effects_on(self, env: str) -> list[Effect]:
        return [effect for effect in self.effects if effect.env == env]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with None for NaN."""
        tasks = {
            env: {
                "variants": {name: _interval(level) for name, level in levels.items()},
                "effects": {effect.option: _row(effect) | {"gains": effect.gains} for effect in self.effects_on(env)},
            }
            for env, levels in self.levels.items()
        }
        terms = {"from": self.start, "to": self.end, "score": self.score, "seeds": self.seeds, "margin": self.margin}
        return terms | {"tasks": tasks, "failures": {str(folder): why for folder, why in self.failures.items()}}


def _interval(estimate: Estimate | None) -> dict[str, float | None]:
    numbers = estimate or [math.nan] * 3
    return {name: None if math.isnan(number) else number for name, number in zip(Estimate._fields, numbers)}


def _row(effect: Effect) -> dict[str, Any]:
    tests = {"p": effect.p, "p_holm": effect.p_holm, "p_equivalent": effect.p_equivalent}
    change = {"from": effect.old, "to": effect.new, "seeds": len(effect.gains)}
    return change | _interval(effect.gain) | tests | {"verdict": effect.verdict, "remark": effect.remark}


def write_table(result: Ablation) -> None:
    rows = [{"task": effect.env, "option": effect.option} | _row(effect) for effect in result.effects]
    cells = ([spelled(cell) if isinstance(cell, list | bool) else cell for cell in row.values()] for row in rows)
    write_file(result.table_file, csv_bytes([rows[0], *cells]))


def draw(result: Ablation) -> None:
    """A panel for each task, on its own scale."""
    options = [*dict.fromkeys(effect.option for effect in result.effects if effect.gains)]
    options.sort(key=lambda option: (option == REST, option == ALL))
    across = min(len(result.levels), _PANELS_A_ROW)
    down = -(-len(result.levels) // across)
    with drawing(result.picture_file, (2.2 + 3.2 * across, (1.3 + 0.3 * len(options)) * down)) as figure:
        panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
        for axes, env in zip(panels, result.levels):
            axes.axvline(0, color="black", linewidth=0.8)
            for effect in result.effects_on(env):
                if (gain := effect.gain) is not None:
                    row, colour = options.index(effect.option), _COLOURS.get(effect.verdict, "grey")
                    axes.hlines(row, gain.low, gain.high, color=colour)
                    axes.plot(gain.value, row, "o", color=colour, markersize=5)
            axes.set(title=env, yticks=range(len(options)), yticklabels=options, ylim=(len(options) - 0.5, -0.5))
        for axes in panels[len(result.levels) :]:
            axes.set_visible(False)
        figure.suptitle(f"From {result.start} to {result.end}")
        words = "with 95% intervals.\nIn colour: different after Holm's correction"
        figure.supxlabel(f"Change in the {SCORES[result.score]}, {words}", fontsize="small")

"""The `wandb` format: Weights & Biases."""

import functools
import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, as_picture, dashboard_values, histogram
from canter.log.marks import Mark
from canter.log.media import Figure, HParam, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes

STEP = "global_step"
"""The x axis, named as in a run that syncs TensorBoard. W&B's own step drops every row that does not raise it."""


class WandbOutputFormat(KVWriter):
    """Logs to the active run or, if there is none, to one of its own that is named after `folder` and kept there.

    `run` is that run. `close` finishes only one of its own.
    """

    _not_state = (
        *("run", "_wandb", "_owns_run", "_folder", "_mark", "_plotted", "_is_closed"),
        *("_rows", "_rows_there", "_must_number"),
    )

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._wandb = wandb = require("wandb", "wandb", purpose="logging to Weights & Biases")
        self._owns_run = wandb.run is None
        self._folder = os.path.abspath(folder)
        self._mark = Mark(os.path.join(folder, "wandb"))
        self._plotted = {STEP}
        self._rows = self._rows_there = 0
        self._must_number = self._is_closed = False
        if not self._owns_run:
            self.run = wandb.run
        elif not self._mark.was_set:  # or else `learn` is about to say which run to go on with
            self.run  # noqa: B018

    @functools.cached_property
    def run(self) -> Any:
        self._mark.check_free()
        return self._start(name=os.environ.get("WANDB_NAME") or Path(self._folder).name)

    def _start(self, **options: Any) -> Any:
        """It does not become the active run, or the next logger would add to it."""
        return self._wandb.init(dir=self._folder, reinit="create_new", **options)

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise ValueError("This Weights & Biases output is closed; configure a new logger.")
        row = {}
        for key, value in dashboard_values(key_values, key_excluded, "wandb"):
            if isinstance(value, HParam):
                self.run.config.update(dict(value.hparam_dict), allow_val_change=True)
                continue
            row[key] = self._converted(value)
            if key not in self._plotted and "*" not in key:  # which W&B would take for a pattern
                self.run.define_metric(key, step_metric=STEP)
                self._plotted.add(key)
        if not row:
            return
        if self._rows >= self._rows_there:  # W&B cannot take a row back, so one that comes again is not sent again
            numbering = {"step": self._rows, "commit": True} if self._must_number else {}
            self.run.log({STEP: int(step)} | row, **numbering)
            self._must_number = False
        self._rows += 1

    def close(self) -> None:
        if self._owns_run and not self._is_closed and "run" in vars(self):
            self.run.finish()
        self._mark.release()
        self._is_closed = True

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        run = self.run
        self._mark.take(folder)
        # Rows can be counted off against W&B's own step only if nobody else has logged to the run.
        is_counted = self._owns_run and not self._is_closed and self._own_step() in (self._rows, self._rows_there)
        return {
            "run": {"id": run.id, "name": run.name, "project": run.project or None, "entity": run.entity or None},
            "rows": self._rows if is_counted or self._must_number else None,
            "attributes": capture_attributes(self, folder),
        }

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        self._mark.take(folder)
        restore_attributes(self, state["attributes"], folder)
        saved = {name: state["run"][name] for name in ("id", "name", "project", "entity")}
        if not self._owns_run:
            if self.run.id != saved["id"]:
                warnings.warn(
                    f"The rows before the checkpoint are in the W&B run {saved['id']}, and the script has started "
                    f"another. To keep to one, call wandb.init(id=..., resume='allow') with an id of your own.",
                    ResumeWarning,
                    stacklevel=2,
                )
            return
        if "run" not in vars(self) or self.run.id != saved["id"]:
            if "run" in vars(self):
                self.run.finish()
            self.run, self._plotted = self._start(**saved, resume="allow"), {STEP}
        if state["rows"] is not None:
            self._rows, self._rows_there = state["rows"], self._own_step()
            self._must_number = self._rows > self._rows_there  # as offline, where each process counts from 0

    def _own_step(self) -> int:
        """The number that W&B would give the next row, or -1 where it has none."""
        return -1 if self.run.disabled or self.run.settings.mode == "shared" else self.run.step

    def _converted(self, value: Any) -> Any:
        match value:
            case np.ndarray():
                return self._wandb.Histogram(np_histogram=histogram(value))
            case Image() | Figure():
                return self._wandb.Image(as_picture(value, "wandb"))
            case Video():
                return self._wandb.Video(io.BytesIO(as_gif(value, "wandb")[0]), format="gif")
        return value

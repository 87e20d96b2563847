"""The `wandb` format: Weights & Biases."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, as_picture, dashboard_values, histogram
from canter.log.media import Figure, HParam, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter

STEP = "global_step"
"""The x axis, named as in a run that syncs TensorBoard. W&B's own step drops every row that does not raise it."""


class WandbOutputFormat(KVWriter):
    """Logs to the active run or, if there is none, to one of its own that is named after `folder` and kept there.

    `run` is that run. `close` finishes only one of its own.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._wandb = wandb = require("wandb", "wandb", purpose="logging to Weights & Biases")
        self._owns_run = wandb.run is None
        self.run = wandb.run
        if self._owns_run:  # it does not become the active run, or the next logger would add to it
            name = os.environ.get("WANDB_NAME") or Path(os.path.abspath(folder)).name
            self.run = wandb.init(dir=os.fspath(folder), name=name, reinit="create_new")
        self._plotted = {STEP}
        self._is_closed = False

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
        if row:
            self.run.log({STEP: int(step)} | row)

    def close(self) -> None:
        if self._owns_run and not self._is_closed:
            self.run.finish()
        self._is_closed = True

    def _converted(self, value: Any) -> Any:
        match value:
            case np.ndarray():
                return self._wandb.Histogram(np_histogram=histogram(value))
            case Image() | Figure():
                return self._wandb.Image(as_picture(value, "wandb"))
            case Video():
                return self._wandb.Video(io.BytesIO(as_gif(value, "wandb")[0]), format="gif")
        return value

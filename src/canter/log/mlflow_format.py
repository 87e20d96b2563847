"""The `mlflow` format."""

import io
import json
import os
import re
import tempfile
import time
import warnings
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, as_picture, dashboard_values, histogram
from canter.log.media import HParam, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter

_LONGEST_NAME = 250
_NOT_IN_A_NAME = re.compile(r"[^\w.\- ]|^\.|^$")


class MLflowOutputFormat(KVWriter):
    """Logs to the active run or, if there is none, to one of its own that is named after `folder`.

    Numbers become metrics and an `HParam` parameters. Anything else is an artifact, `KEY/STEP.EXTENSION`.
    `client` and `run_id` reach the run. `close` ends only one of its own.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._mlflow = mlflow = require("mlflow", "mlflow", purpose="logging to MLflow")
        self.client = mlflow.MlflowClient()
        run, self._end = mlflow.active_run(), None
        if run is None:
            # Only `start_run` knows the chosen experiment. The run must not stay active, or the next logger would join.
            run = mlflow.start_run(
                run_name=None if "MLFLOW_RUN_ID" in os.environ else Path(os.path.abspath(folder)).name
            )
            mlflow.end_run("RUNNING")
            self._end = weakref.finalize(self, self.client.set_terminated, run.info.run_id)
        self.run_id = run.info.run_id
        self._keys: dict[str, str] = {}
        self._is_closed = False

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise ValueError("This MLflow output is closed; configure a new logger.")
        metrics, now = [], int(time.time() * 1000)
        for key, value in dashboard_values(key_values, key_excluded, "mlflow"):
            if isinstance(value, float):
                metrics.append(self._mlflow.entities.Metric(self._name(key), value, now, int(step)))
            elif isinstance(value, HParam):
                self._log_parameters(value)
            else:
                extension, contents = _as_file(value)
                with tempfile.TemporaryDirectory() as scratch:
                    (file := Path(scratch, f"{int(step)}.{extension}")).write_bytes(contents)
                    self.client.log_artifact(self.run_id, str(file), self._name(key))
        if metrics:
            self.client.log_batch(self.run_id, metrics=metrics)

    def close(self) -> None:
        if self._end is not None:
            self._end()
        self._is_closed = True

    def _name(self, key: str) -> str:
        """MLflow uses names as paths, and refuses most punctuation in them."""
        name = "/".join(_NOT_IN_A_NAME.sub("_", part) for part in key.split("/"))[:_LONGEST_NAME].rstrip("/")
        if self._keys.setdefault(name, key) != key:
            raise ValueError(f"The keys {self._keys[name]!r} and {key!r} are both {name!r} in MLflow. Rename one.")
        return name

    def _log_parameters(self, hparam: HParam) -> None:
        given = {self._name(key): str(value) for key, value in hparam.hparam_dict.items()}
        kept = self.client.get_run(self.run_id).data.params
        if changed := [name for name in given if kept.get(name, given[name]) != given[name]]:
            warnings.warn(f"MLflow cannot change a parameter, so the run keeps its first {changed}.", stacklevel=4)
        new = [self._mlflow.entities.Param(name, value) for name, value in given.items() if name not in kept]
        self.client.log_batch(self.run_id, params=new)


def _as_file(value: Any) -> tuple[str, bytes]:
    """An artifact's extension and contents."""
    if isinstance(value, str):
        return "txt", value.encode(errors="backslashreplace")
    if isinstance(value, np.ndarray):
        counts, edges = histogram(value)
        return "json", json.dumps({"counts": counts.tolist(), "edges": edges.tolist()}).encode()
    if isinstance(value, Video):
        return "gif", as_gif(value, "mlflow")[0]
    png = io.BytesIO()
    as_picture(value, "mlflow").save(png, "PNG")
    return "png", png.getvalue()

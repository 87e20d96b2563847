"""The `mlflow` format."""

import functools
import io
import json
import os
import re
import tempfile
import time
import warnings
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, as_picture, dashboard_values, histogram
from canter.log.marks import Mark
from canter.log.media import HParam, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes

_LONGEST_NAME = 250
_NOT_IN_A_NAME = re.compile(r"[^\w.\- ]|^\.|^$")


class MLflowOutputFormat(KVWriter):
    """Logs to the active run or, if there is none, to one of its own that is named after `folder`.

    Numbers become metrics and an `HParam` parameters. Anything else is an artifact, `KEY/STEP.EXTENSION`.
    `client` and `run_id` reach the run. `close` ends only one of its own.
    """

    _not_state = ("run_id", "client", "_mlflow", "_owns_run", "_end", "_folder", "_mark", "_is_closed")

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._mlflow = mlflow = require("mlflow", "mlflow", purpose="logging to MLflow")
        self.client = mlflow.MlflowClient()
        self._folder = Path(os.path.abspath(folder))
        self._mark = Mark(self._folder / "mlflow")
        self._keys: dict[str, str] = {}
        self._last_time = 0
        self._ahead: Counter[tuple[str, int]] = Counter()
        """The names and steps of metrics that a killed process sent after its checkpoint. MLflow cannot drop them."""
        self._end: weakref.finalize | None = None
        self._is_closed = False
        active = mlflow.active_run()
        self._owns_run = active is None
        if active is not None:
            self.run_id = active.info.run_id
        elif not self._mark.was_set:  # or else `learn` is about to say which run to go on with
            self.run_id  # noqa: B018

    @functools.cached_property
    def run_id(self) -> str:
        self._mark.check_free()
        # Only `start_run` knows the chosen experiment. The run must not stay active, or the next logger would join.
        name = None if "MLFLOW_RUN_ID" in os.environ else self._folder.name
        run = self._mlflow.start_run(run_name=name, nested=self._mlflow.active_run() is not None)
        self._mlflow.end_run("RUNNING")
        self._end = weakref.finalize(self, self.client.set_terminated, run.info.run_id)
        return run.info.run_id

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise ValueError("This MLflow output is closed; configure a new logger.")
        metrics = []
        now = self._last_time = max(int(time.time() * 1000), self._last_time + 1)
        for key, value in dashboard_values(key_values, key_excluded, "mlflow"):
            if isinstance(value, float):
                if (place := (self._name(key), int(step))) in self._ahead:
                    self._ahead[place] -= 1
                    if not self._ahead[place]:
                        del self._ahead[place]
                else:
                    metrics.append(self._mlflow.entities.Metric(place[0], value, now, place[1]))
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
        self._mark.release()
        self._is_closed = True

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        run_id = self.run_id
        self._mark.take(folder)
        return {"run": run_id, "attributes": capture_attributes(self, folder)}

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        self._mark.take(folder)
        restore_attributes(self, state["attributes"], folder)
        if vars(self).get("run_id") != state["run"] and (obstacle := self._go_on_with(state["run"])):
            self._ahead.clear()
            message = f"The rows before the checkpoint stay in the MLflow run {state['run']}, and {obstacle}."
            warnings.warn(message, ResumeWarning, stacklevel=2)
            return
        since = self._last_time
        for name in self.client.get_run(self.run_id).data.metrics:
            for metric in self.client.get_metric_history(self.run_id, name):
                self._last_time = max(self._last_time, metric.timestamp)
                if metric.timestamp > since:
                    self._ahead[name, metric.step] += 1

    def _go_on_with(self, run_id: str) -> str | None:
        """Why it cannot, if so."""
        if not self._owns_run:
            return "the script has started another. To keep to one, call mlflow.start_run(run_id=...)"
        try:
            self.client.update_run(run_id, status="RUNNING")
        except self._mlflow.exceptions.MlflowException as error:
            return f"the rest go to a new one, since that cannot be opened: {error}"
        if self._end is not None:
            self._end()
        self.run_id, self._end = run_id, weakref.finalize(self, self.client.set_terminated, run_id)
        return None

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

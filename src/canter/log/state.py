"""A logger's state: the values that wait for the next dump, and where each output has got to."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.log.dashboards import as_picture
from canter.log.kept import KeptFile, keep_open_file
from canter.log.media import Figure, HParam, Image, Video
from canter.store.state import ResumeWarning, capture, capture_attributes, restore, restore_attributes

_MEDIA = {kind.__name__: kind for kind in (Image, Video, HParam)}
_DASHBOARDS = ("tensorboard", "wandb", "mlflow")
_NOT_WALKED = ("name_to_value", "name_to_excluded", "output_formats", "dir", "_dir", "_dir_is_pending", "_numbered")
_DEEPEST = 8


def capture_logger(logger: Any, folder: Path) -> dict[str, Any]:
    """It goes by behaviour, so the logger and its outputs may be Stable-Baselines3's."""
    excluded, pending = dict(logger.name_to_excluded), []
    for key, value in logger.name_to_value.items():
        kind, data = _as_data(value)
        if kind == "text":  # which a dashboard would show, where it passes over the object
            excluded[key] = (*(excluded.get(key) or ()), *_DASHBOARDS)
        pending.append([key, kind, data, excluded.get(key)])
    outputs = _named_outputs(logger)
    return {
        "pending": pending,
        "attributes": capture_attributes(logger, folder, skip=_NOT_WALKED, apart=outputs.values()),
        "outputs": {name: capture(output, folder, apart=[logger]) for name, output in outputs.items()},
        "numbered": vars(logger).get("_numbered"),
    }


def restore_logger(logger: Any, state: dict[str, Any], folder: Path) -> None:
    """An output that the checkpoint does not know starts here."""
    outputs = _named_outputs(logger)
    restore_attributes(logger, state["attributes"], folder, apart=outputs.values())
    logger.name_to_value.clear()
    logger.name_to_excluded.clear()
    for key, kind, data, excluded in state["pending"]:
        logger.name_to_value[key] = _MEDIA[kind](*data) if kind in _MEDIA else data
        if excluded is not None:
            logger.name_to_excluded[key] = excluded
    for name, output in outputs.items():
        if name in state["outputs"]:
            restore(output, state["outputs"][name], folder, apart=[logger])
            if hasattr(getattr(output, "__dict__", {}).get("writer"), "add_scalar") and not _has_hooks(output):
                warnings.warn(
                    f"The events that {name} wrote after the checkpoint will be doubled. Use canter's own "
                    "TensorBoardOutputFormat, whose files are cut back.",
                    ResumeWarning,
                    stacklevel=2,
                )


def _has_hooks(output: Any) -> bool:
    return hasattr(type(output), "_capture_state")


def _named_outputs(logger: Any) -> dict[str, Any]:
    """By class and file, since the next script may have them in another order, or print where this one did not."""
    named: dict[str, Any] = {}
    for output in logger.output_formats:
        if not _has_hooks(output):
            keep_open_file(output, "file")
        kept = getattr(output, "__dict__", {}).get("_kept")
        name = type(output).__name__ + (f" {kept.name}" if isinstance(kept, KeptFile) else "")
        while name in named:
            name += "'"
        named[name] = output
    return named


def _as_data(value: Any) -> tuple[str, Any]:
    """What cannot be stored becomes what the outputs would make of it: a figure a picture, and an object its text."""
    if isinstance(value, Figure):
        value = Image(np.array(as_picture(Figure(value.figure, close=False), "plot").convert("RGB")), "HWC")
    for name, kind in _MEDIA.items():
        if isinstance(value, kind):
            return name, [_plain(getattr(value, field.name)) for field in dataclasses.fields(kind)]
    data = _plain(value)
    return "text" if type(data) is str and not isinstance(value, str) else "plain", data


def _plain(value: Any, depth: int = 0) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, np.generic | np.ndarray):
        return _plain(value.tolist(), depth + 1) if value.dtype.hasobject else value.copy()
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        items = [_plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "items") and hasattr(value, "keys") and depth < _DEEPEST:
        return {_plain(key, depth + 1): _plain(item, depth + 1) for key, item in value.items()}
    return next((kind(value) for kind in (int, float) if isinstance(value, kind)), str(value))

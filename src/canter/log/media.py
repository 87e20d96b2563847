"""Values that only a dashboard can show: TensorBoard, Weights & Biases or MLflow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import matplotlib.figure
    import numpy as np
    import torch


@dataclass(eq=False)
class Video:
    """A clip. `frames` is `[clip, time, channel, height, width]`, as `uint8` or as floats from 0 to 1."""

    frames: torch.Tensor | np.ndarray
    fps: float


@dataclass(eq=False)
class Figure:
    """A matplotlib figure; with `close`, pyplot lets go of it once it is written."""

    figure: matplotlib.figure.Figure
    close: bool


@dataclass(eq=False)
class Image:
    """A picture. `dataformats` names its axes: `"HWC"`, `"CHW"`, `"HW"`, `"NCHW"` and so on."""

    image: torch.Tensor | np.ndarray | str
    dataformats: str


@dataclass(eq=False)
class HParam:
    """A run's settings, and the logged keys to compare runs by, for TensorBoard's HPARAMS tab."""

    hparam_dict: Mapping[str, bool | str | float | None]
    metric_dict: Mapping[str, float]

    def __post_init__(self) -> None:
        if not self.metric_dict:
            raise ValueError("`metric_dict` must not be empty: TensorBoard hides settings that have no metric.")


MEDIA = (Video, Figure, Image, HParam)


class FormatUnsupportedError(NotImplementedError):
    """A video, figure, image or set of hyperparameters was sent to a format that holds only text and numbers."""

    def __init__(self, unsupported_formats: Sequence[str], value_description: str) -> None:
        super().__init__(list(unsupported_formats), value_description)  # as `args`, so that it can be pickled

    def __str__(self) -> str:
        formats, description = self.args
        return (
            f"A logged {description} is not supported by {' or '.join(formats)} output. "
            'Record it with exclude=("stdout", "log", "json", "csv").'
        )

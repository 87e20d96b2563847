"""What TensorBoard, Weights & Biases and MLflow share: sorting values by kind, and turning media into pictures."""

import io
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from canter.log.media import MEDIA, Figure, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, filter_excluded_keys

_BINS = 64


def dashboard_values(key_values: dict[str, Any], key_excluded: Exclusions, name: str) -> Iterator[tuple[str, Any]]:
    """The entries for the format `name`, each as text, a float, media, or a flat array of finite numbers.

    Values of any other type, such as lists and `None`, have no place on a dashboard and are skipped.
    """
    for key, value in filter_excluded_keys(key_values, key_excluded, name).items():
        if isinstance(value, (str, *MEDIA)):
            yield key, value
        elif isinstance(value, numbers.Real | np.bool_):
            yield key, float(value)
        elif isinstance(value, np.ndarray | torch.Tensor) and (array := _to_numpy(value)).dtype.kind in "biuf":
            if array.ndim == 0:
                yield key, float(array)
            elif (finite := array[np.isfinite(array)]).size:
                yield key, finite.astype(np.float64)


def histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Counts, and the edges of their bins. NumPy's own choice of edges fails for values that barely differ."""
    return np.histogram(values, np.linspace(values.min(), values.max(), _BINS + 1))


def as_picture(value: Image | Figure, extra: str) -> Any:
    """A Pillow image. `extra` is the one to advise if Pillow is missing."""
    pillow = require("PIL.Image", extra, purpose="logging pictures")
    if isinstance(value, Figure):
        png = io.BytesIO()
        value.figure.savefig(png, format="png")
        if value.close:
            require("matplotlib.pyplot", "plot").close(value.figure)
        return pillow.open(png)
    if isinstance(value.image, str):
        with pillow.open(value.image) as opened:
            return opened.copy()
    pixels, axes = _to_numpy(value.image), value.dataformats.upper()
    if len(axes) != pixels.ndim or len(set(axes)) != len(axes) or not {*"HW"} <= set(axes) <= {*"NCHW"}:
        raise ValueError(f"dataformats={axes!r} must name each axis of the shape {pixels.shape}, from N, C, H and W.")
    absent = "".join(axis for axis in "NTC" if axis not in axes)
    clips = np.einsum(f"{axes}{absent}->NTCHW", pixels.reshape(pixels.shape + (1,) * len(absent)))
    if clips.shape[2] not in (1, 3, 4):
        raise ValueError(f"An image has 1, 3 or 4 channels, but dataformats={axes!r} gives it {clips.shape[2]}.")
    return pillow.fromarray(_tile_clips(clips)[0])


def as_gif(video: Video, extra: str) -> tuple[bytes, int, int]:
    """An animated GIF, with its height and width."""
    pillow = require("PIL.Image", extra, purpose="logging videos")
    first, *rest = (pillow.fromarray(frame) for frame in _tile_clips(_to_numpy(video.frames)))
    gif = io.BytesIO()
    milliseconds = max(20, round(100 / video.fps) * 10)  # GIF counts hundredths; browsers slow down anything under two
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return gif.getvalue(), first.height, first.width


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _tile_clips(clips: np.ndarray) -> np.ndarray:
    """Lay `[clip, time, channel, height, width]` out in a grid, as `uint8` `[time, height, width, 3]`."""
    if clips.ndim != 5 or clips.shape[2] not in (1, 3, 4) or not clips.size:
        raise ValueError(f"Video frames must be [clip, time, channel, height, width], but the shape is {clips.shape}")
    if clips.dtype != np.uint8:
        clips = (np.clip(clips, 0, 1) * 255).round().astype(np.uint8)
    count, time, _, height, width = clips.shape
    columns = math.ceil(math.sqrt(count))
    grid = np.zeros((time, math.ceil(count / columns) * height, columns * width, 3), np.uint8)
    for number, clip in enumerate(clips):
        top, left = number // columns * height, number % columns * width
        grid[:, top : top + height, left : left + width] = clip[:, :3].transpose(0, 2, 3, 1)
    return grid

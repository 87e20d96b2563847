"""The `tensorboard` format: scalars, text, histograms and media."""

import io
import math
import numbers
import os
from typing import Any

import numpy as np
import torch

from canter.log.media import Figure, HParam, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter, filter_excluded_keys

_PURPOSE = "logging to TensorBoard"


class TensorBoardOutputFormat(KVWriter):
    """Writes an event file in `folder`. `writer` is PyTorch's `SummaryWriter`, for anything not covered here."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard", purpose=_PURPOSE)
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(log_dir=os.fspath(folder))
        self._is_closed = False

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise AssertionError("This TensorBoard output is closed; configure a new logger.")
        for key, value in filter_excluded_keys(key_values, key_excluded, "tensorboard").items():
            self._add(key, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
        self._is_closed = True

    def _add(self, key: str, value: Any, step: int) -> None:
        """Values of any other type, such as lists and `None`, have no place in TensorBoard and are skipped."""
        match value:
            case str():
                self.writer.add_text(key, value, step)
            case numbers.Real() | np.bool_():
                self.writer.add_scalar(key, float(value), step)
            case np.ndarray() | torch.Tensor():
                self._add_array(key, _to_numpy(value), step)
            case Image():
                self.writer.add_image(key, value.image, step, dataformats=value.dataformats)
            case Figure():
                self.writer.add_figure(key, value.figure, step, close=value.close)
            case Video():
                self._add_summary(_video_summary(key, value), step)
            case HParam():
                from torch.utils.tensorboard.summary import hparams

                # `add_hparams` would start a second run, apart from the curves that the metrics refer to.
                for summary in hparams(dict(value.hparam_dict), dict(value.metric_dict)):
                    self._add_summary(summary, None)

    def _add_array(self, key: str, array: np.ndarray, step: int) -> None:
        if array.dtype.kind not in "biuf":
            return
        if array.ndim == 0:
            self.writer.add_scalar(key, float(array), step)
        elif (finite := array[np.isfinite(array)]).size:
            self.writer.add_histogram(key, finite.astype(np.float64), step)

    def _add_summary(self, summary: Any, step: int | None) -> None:
        self.writer._get_file_writer().add_summary(summary, step)


def _to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _video_summary(key: str, video: Video) -> Any:
    """TensorBoard plays a video as an animated GIF. PyTorch's `add_video` drops it unless moviepy is older than 2."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    pillow = require("PIL.Image", "tensorboard", purpose=_PURPOSE)
    first, *rest = (pillow.fromarray(frame) for frame in _tile_clips(_to_numpy(video.frames)))
    gif = io.BytesIO()
    milliseconds = max(20, round(100 / video.fps) * 10)  # GIF counts hundredths; browsers slow down anything under two
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    image = Summary.Image(height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue())
    return Summary(value=[Summary.Value(tag=key, image=image)])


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

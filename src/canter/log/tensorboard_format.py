"""The `tensorboard` format: scalars, text, histograms and media."""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, dashboard_values
from canter.log.event_files import EventFiles
from canter.log.media import Figure, HParam, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter
from canter.store.state import capture_attributes, restore_attributes


class TensorBoardOutputFormat(KVWriter):
    """Writes an event file in `folder`. `writer` is PyTorch's `SummaryWriter`, for anything not covered here.

    Args:
        folder: Where the event file goes.
        writer: One that is open on `folder` already.
        flush: Flush after each dump.
    """

    _not_state = ("writer", "_folder", "_events", "_is_closed", "_flushes")

    def __init__(self, folder: str | os.PathLike[str], *, writer: Any = None, flush: bool = True) -> None:
        require("tensorboard", "tensorboard", purpose="logging to TensorBoard")
        self._folder, self._events = os.fspath(folder), EventFiles(folder)
        self._is_closed, self._flushes = False, flush
        if writer is not None:
            self.writer = writer
        elif not self._events.mark.was_set:  # TensorBoard would leave a live run's file for a newer one
            self.writer  # noqa: B018

    @functools.cached_property
    def writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        self._events.mark.check_free()
        return SummaryWriter(log_dir=self._folder, filename_suffix=self._events.suffix)

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise AssertionError("This TensorBoard output is closed; configure a new logger.")
        for key, value in dashboard_values(key_values, key_excluded, "tensorboard"):
            self._add(key, value, step)
        if self._flushes:
            self.writer.flush()

    def close(self) -> None:
        if "writer" in vars(self):
            self.writer.close()
        self._events.mark.release()
        self._is_closed = True

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        subfolders = []
        if "writer" in vars(self):
            self.writer.flush()
            subfolders = [Path(name).name for name in self.writer.all_writers or () if name != self.writer.log_dir]
        return {"events": self._events.capture(folder, subfolders), "attributes": capture_attributes(self, folder)}

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        if "writer" in vars(self):
            self.writer.close()  # a callback may hold it by now. It opens a new file when it is next used
        self._events.restore(state["events"], folder)
        if "writer" in vars(self):
            self.writer.filename_suffix = self._events.suffix
        restore_attributes(self, state["attributes"], folder)

    def _add(self, key: str, value: Any, step: int) -> None:
        match value:
            case str():
                self.writer.add_text(key, value, step)
            case float():
                self.writer.add_scalar(key, value, step)
            case np.ndarray():
                self.writer.add_histogram(key, value, step)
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

    def _add_summary(self, summary: Any, step: int | None) -> None:
        self.writer._get_file_writer().add_summary(summary, step)


def _video_summary(key: str, video: Video) -> Any:
    """TensorBoard plays a video as an animated GIF. PyTorch's `add_video` drops it unless moviepy is older than 2."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    gif, height, width = as_gif(video, "tensorboard")
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
    return Summary(value=[Summary.Value(tag=key, image=image)])

"""The `tensorboard` format: scalars, text, histograms and media."""

import os
from typing import Any

import numpy as np

from canter.log.dashboards import as_gif, dashboard_values
from canter.log.media import Figure, HParam, Image, Video
from canter.log.optional import require
from canter.log.writers import Exclusions, KVWriter


class TensorBoardOutputFormat(KVWriter):
    """Writes an event file in `folder`. `writer` is PyTorch's `SummaryWriter`, for anything not covered here."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard", purpose="logging to TensorBoard")
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(log_dir=os.fspath(folder))
        self._is_closed = False

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self._is_closed:
            raise AssertionError("This TensorBoard output is closed; configure a new logger.")
        for key, value in dashboard_values(key_values, key_excluded, "tensorboard"):
            self._add(key, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
        self._is_closed = True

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

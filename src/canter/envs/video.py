"""Filming a vector environment."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.base import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper
from canter.log.optional import require, require_installed
from canter.store.state import capture_attributes, restore_attributes
from canter.store.state.kinds import outside

# FFmpeg's stock GIF palette turns black lines yellow. One for each frame needs no frames held back.
_OWN_PALETTES = ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"]


class VideoFile:
    """Encodes RGB frames as they come. The first one sets the size, and there is no file before it."""

    def __init__(self, path: str | os.PathLike, frames_per_sec: float, codec: str = "libx264") -> None:
        self._path, self._frames_per_sec, self._codec = os.fspath(path), frames_per_sec, codec
        self._encoder: Any = None

    def write(self, frame: Any) -> None:
        frame = np.asarray(frame, np.uint8)
        # Most players want H.264 in 4:2:0, which has no odd sizes.
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)])
        if self._encoder is None:
            writer = require("moviepy.video.io.ffmpeg_writer", "video").FFMPEG_VideoWriter
            size, options = (frame.shape[1], frame.shape[0]), _OWN_PALETTES if self._codec == "gif" else None
            self._encoder = writer(self._path, size, self._frames_per_sec, self._codec, ffmpeg_params=options)
        self._encoder.write_frame(frame)

    def close(self) -> None:
        if self._encoder is not None:
            self._encoder.close()


class VecVideoRecorder(VecEnvWrapper):
    """Writes clips of the environments, tiled, as `<name_prefix>-step-<first>-to-step-<last>.mp4`.

    Frames go to the encoder as they come, so a long clip takes no more memory than a short one.

    :param video_folder: where the clips go.
    :param record_video_trigger: given the number of steps so far, says whether to start a clip.
    :param video_length: how many steps a clip covers. `close` ends one early.
    """

    _not_state = ("env", "_encoder", "video_folder", "video_path", "name_prefix", "video_name")

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        video_folder: str | os.PathLike,
        record_video_trigger: Callable[[int], bool],
        video_length: int = 200,
        name_prefix: str = "rl-video",
    ) -> None:
        self.recording = False
        self._encoder: Any = None
        self._first_frame: np.ndarray | None = None
        """Held back until the second, so that a script which is about to resume does not film over its first clip."""
        super().__init__(venv)
        if self.render_mode != "rgb_array":
            raise AssertionError(f"The render_mode must be 'rgb_array' to record videos, not {self.render_mode!r}.")
        require_installed("moviepy", "video", purpose="recording videos")
        self.env = self.venv
        self.record_video_trigger = record_video_trigger
        self.video_length = video_length
        self.name_prefix = name_prefix
        self.frames_per_sec = self.metadata.get("render_fps") or 30
        self.step_id = 0
        self._frame_count = 0
        self.video_folder = os.path.abspath(video_folder)
        os.makedirs(self.video_folder, exist_ok=True)

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        if not self.recording and self._video_enabled():
            self._start_video_recorder()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self.step_id += 1
        if self.recording:
            self._capture_frame()
        elif self._video_enabled():
            self._start_video_recorder()
        return result

    def close(self) -> None:
        self._stop_recording()
        self.venv.close()

    def _video_enabled(self) -> bool:
        return self.record_video_trigger(self.step_id)

    def _start_video_recorder(self) -> None:
        self.recording, self._frame_count = True, 0
        self._name_clip(self.video_length)
        self._capture_frame()

    def _name_clip(self, steps: int) -> None:
        self.video_name = f"{self.name_prefix}-step-{self.step_id}-to-step-{self.step_id + steps}.mp4"
        self.video_path = os.path.join(self.video_folder, self.video_name)

    def _open_clip(self) -> None:
        self._encoder = VideoFile(self.video_path, self.frames_per_sec)
        first, self._first_frame = self._first_frame, None
        if first is not None:
            self._encoder.write(first)

    def _capture_frame(self) -> None:
        frame = self.venv.render()
        if self._frame_count == 0 and self.video_length > 0:
            self._first_frame = np.array(frame, np.uint8)
        else:
            if self._encoder is None:
                self._open_clip()
            self._encoder.write(frame)
        self._frame_count += 1
        if self._frame_count > self.video_length:
            self._stop_recording()

    def _stop_recording(self) -> None:
        if vars(self).get("_first_frame") is not None and not os.path.exists(self.video_path):
            self._open_clip()
        self._first_frame = None
        encoder, self._encoder, self.recording = vars(self).get("_encoder"), None, False
        if encoder is not None:
            encoder.close()

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        if id(self.venv) not in outside.get():  # the whole stack is wanted, and not this layer of it
            return super()._capture_state(folder)
        return capture_attributes(self, folder, skip=("venv", "observation_space", "action_space"))

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        """An encoder's state cannot be kept, so the rest of a clip that was under way is a clip of its own."""
        if id(self.venv) not in outside.get():
            super()._restore_state(state, folder)
            return
        self._first_frame = None
        self._stop_recording()
        restore_attributes(self, state, folder)
        if self.recording:
            self._name_clip(self.video_length + 1 - self._frame_count)

    def __del__(self) -> None:
        self._first_frame = None  # no encoder can be started while Python shuts down
        self._stop_recording()

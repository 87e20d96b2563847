"""Observation messages, and the arrays that they become."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from canter.envs.brain_spec import ObservationSpec
from canter.envs.unity_protocol.errors import DamagedMessage
from canter.envs.unity_protocol.images import PngReader, png_layout
from canter.envs.unity_protocol.wire import Fields

MOST_VALUES = 1 << 26
"""In one observation."""
_PNG, _GOAL = 1, 1
_CHANNELS_LAST_BY_PROPERTIES = {(2, 2, 1): True, (1, 2, 2): False}
"""Height and width are the axes that Unity marks as translation-equivariant."""


class Observation(NamedTuple):
    """One message. `content` is PNG files or float32."""

    shape: tuple[int, ...]
    is_png: bool
    content: bytes
    mapping: tuple[int, ...]
    properties: tuple[int, ...]
    is_goal: bool
    name: str


def read_observation(data: bytes) -> Observation:
    fields = Fields(data)
    if (compression := fields.integer(2)) not in (0, _PNG):
        raise DamagedMessage(f"an observation has compression type {compression}, and only PNG is known")
    content = fields.blob(3) if compression else fields.message(4).reals(1)
    shape, mapping, properties = fields.integers(1), fields.integers(5), fields.integers(6)
    is_goal = fields.integer(7) == _GOAL
    return Observation(shape, compression == _PNG, content, mapping, properties, is_goal, fields.text(8))


def has_channels_last(observations: Sequence[Observation], package_version: str) -> bool:
    """Whether a player declares images as `[height, width, channel]`, as Unity's package did before 3.0."""
    images = [each for each in observations if len(each.shape) == 3]
    for image in images:
        if image.is_png:
            size = png_layout(image.content)[1:]
            if (image.shape[:2] == size) != (image.shape[1:] == size):
                return image.shape[:2] == size
    for image in images:
        if image.properties in _CHANNELS_LAST_BY_PROPERTIES:
            return _CHANNELS_LAST_BY_PROPERTIES[image.properties]
    return re.match(r"[0-2]\.", package_version) is not None


class Sensor:
    """Reads the observations that are like `sample`. Images come out as `[channel, height, width]`."""

    def __init__(self, sample: Observation, channels_last: bool) -> None:
        shape = sample.shape
        self.name = f"sensor {sample.name}" if sample.name else "a sensor"
        if not 1 <= len(shape) <= 3 or min(shape) < len(shape) // 2 or math.prod(shape) > MOST_VALUES:
            raise DamagedMessage(
                f"{self.name} has shape {list(shape[:8])}. It needs 1 to 3 axes, and at most {MOST_VALUES:,} values"
            )
        if sample.is_png and len(shape) != 3:
            raise DamagedMessage(f"{self.name} sends PNG files, but its shape {list(shape)} is not an image's")
        self._sample = sample._replace(content=b"")
        self._is_turned = channels_last and len(shape) == 3
        ours = (shape[2], shape[0], shape[1]) if self._is_turned else shape
        self._png = PngReader(ours, sample.mapping, sample.content) if sample.is_png else None
        is_exact = self._png is not None and self._png.is_exact
        self.spec = ObservationSpec(ours, sample.name, "uint8" if is_exact else "float32", sample.is_goal)

    def content_of(self, observation: Observation) -> bytes:
        """Checks that it is this sensor's."""
        sample = self._sample
        if observation.shape != sample.shape:
            raise DamagedMessage(
                f"{self.name} has shape {list(observation.shape[:8])} for one agent and {list(sample.shape)} for "
                "another. All agents of a behavior need the same sensors"
            )
        if (observation.is_png, observation.mapping) != (sample.is_png, sample.mapping):
            raise DamagedMessage(f"{self.name} is compressed in another way for some agents of the behavior")
        if not sample.is_png and len(observation.content) != 4 * math.prod(sample.shape):
            raise DamagedMessage(f"{self.name} has {len(observation.content) // 4} values for {list(sample.shape)}")
        return observation.content

    def read(self, contents: Sequence[bytes]) -> np.ndarray:
        """A new array, with a row for each."""
        if self._png is not None:
            try:
                return self._png.read(list(contents))
            except DamagedMessage as error:
                raise DamagedMessage(f"in {self.name}, {error}") from None
        values = np.frombuffer(bytearray().join(contents), "<f4").reshape(len(contents), *self._sample.shape)
        return np.ascontiguousarray(values.transpose(0, 3, 1, 2)) if self._is_turned else values

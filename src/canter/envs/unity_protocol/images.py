"""Compressed observations: PNG files back to back, and the channels that their planes make."""

import io
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from canter.envs.unity_protocol.errors import DamagedMessage
from canter.log.optional import require

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_PLANES = {0: 1, 2: 3, 4: 2, 6: 4}
"""By PNG colour type. Unity writes RGB, and a custom sensor may write the others."""


def png_layout(file: bytes) -> tuple[int, int, int]:
    """Planes, height and width, from the header alone."""
    if not file.startswith(_SIGNATURE) or len(file) < 33 or file[12:16] != b"IHDR":
        raise DamagedMessage("a compressed observation is not a PNG file")
    width, height, depth, colour = struct.unpack_from(">IIBB", file, 16)
    if depth != 8 or colour not in _PLANES:
        raise DamagedMessage(f"a PNG has colour type {colour} and {depth} bits. Send 8-bit RGB")
    return _PLANES[colour], height, width


def split_files(data: bytes) -> Iterator[bytes]:
    start = 0
    while data.startswith(_SIGNATURE, start):
        end, kind = start + len(_SIGNATURE), b""
        while kind != b"IEND":
            if end + _CHUNK.size > len(data):
                raise DamagedMessage("a PNG file is cut short")
            size, kind = _CHUNK.unpack_from(data, end)
            end += _CHUNK.size + size + 4
        yield data[start:end]
        start = end


def plane_groups(mapping: tuple[int, ...], channels: int, first_file_planes: int) -> list[list[int]]:
    """For each channel, the planes whose mean it is."""
    if not mapping:
        return [list(range(first_file_planes))] if channels == 1 else [[plane] for plane in range(channels)]
    if set(mapping) - {-1} != set(range(channels)):
        raise DamagedMessage(f"the channel mapping {list(mapping[:40])} does not make {channels} channels")
    groups: list[list[int]] = [[] for _ in range(channels)]
    for plane, channel in enumerate(mapping):
        if channel >= 0:
            groups[channel].append(plane)
    return groups


class PngReader:
    """Reads the images of one sensor, as uint8 unless some channel is a mean.

    :param shape: `[channel, height, width]`.
    :param sample: one of its observations.
    """

    def __init__(self, shape: tuple[int, ...], mapping: tuple[int, ...], sample: bytes) -> None:
        self._open = require("PIL.PngImagePlugin", "unity", purpose="Unity's camera observations").PngImageFile
        self._shape, self._mapped = shape, len(mapping)
        self._groups = plane_groups(mapping, shape[0], png_layout(sample)[0])
        self._needed = len(mapping) or 1 + self._groups[-1][-1]
        self._firsts = [group[0] for group in self._groups]
        self.is_exact = all(len(group) == 1 for group in self._groups)

    def read(self, observations: list[bytes]) -> np.ndarray:
        images = np.empty((len(observations), *self._shape), np.uint8 if self.is_exact else np.float32)
        for image, data in zip(images, observations):
            planes = self._planes(data)
            if self.is_exact:
                image[:] = [planes[first] for first in self._firsts]
                continue
            for channel, group in zip(image, self._groups):
                channel[:] = planes[group[0]]
                for plane in group[1:]:
                    channel += planes[plane]
                channel /= 255 * len(group)
        return images

    def _planes(self, data: bytes) -> list[np.ndarray]:
        planes: list[np.ndarray] = []
        for file in split_files(data):
            count, height, width = png_layout(file)
            if (height, width) != self._shape[1:]:  # before decoding, since a small file can claim any size
                raise DamagedMessage(f"a PNG is {width}x{height}, and should be {self._shape[2]}x{self._shape[1]}")
            if self._mapped and len(planes) + count > self._mapped:
                raise DamagedMessage(f"its PNG files have more planes than the {self._mapped} of its channel mapping")
            try:
                pixels = np.frombuffer(self._open(io.BytesIO(file)).tobytes(), np.uint8).reshape(height, width, count)
            except (OSError, SyntaxError, ValueError, zlib.error, struct.error) as error:
                raise DamagedMessage(f"a PNG file is damaged ({error})") from None
            planes.extend(pixels.transpose(2, 0, 1))
            if not self._mapped and len(planes) >= self._needed:
                break
        if len(planes) < self._needed:
            raise DamagedMessage(f"its PNG files have {len(planes)} planes, and {self._needed} are needed")
        return planes

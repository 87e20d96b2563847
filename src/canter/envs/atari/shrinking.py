"""Shrinking one frame after another to exactly what OpenCV gives, without redoing the parts that have not changed."""

import math

import numpy as np


class Shrinker:
    """From 210 rows to 84, each band of five rows alone decides two. In most games few bands change in a step."""

    def __init__(self) -> None:
        self._grey: np.ndarray = np.empty((0, 0), np.uint8)
        self._small: np.ndarray = self._grey

    def __call__(self, frame: np.ndarray, width: int, height: int) -> np.ndarray:
        """A colour frame as a new grey array, [height, width]."""
        import cv2

        grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
        rows, columns = grey.shape
        bands = math.gcd(rows, height)
        tall, short = rows // bands, height // bands
        # With that ratio OpenCV's weights are exact binary fractions, and so the same for every band.
        has_bands = (tall, short) == (5, 2) and columns >= width
        if has_bands and (grey.shape, grey.dtype, (height, width)) == (
            self._grey.shape,
            self._grey.dtype,
            self._small.shape,
        ):
            small = self._small.copy()
            changed = (grey != self._grey).reshape(bands, -1).any(1).nonzero()[0]
            if len(changed):
                part = grey.reshape(bands, -1).take(changed, 0).reshape(-1, columns)
                part = cv2.resize(part, (width, short * len(changed)), interpolation=cv2.INTER_AREA)
                small.reshape(bands, -1)[changed] = part.reshape(len(changed), -1)
        else:
            small = cv2.resize(grey, (width, height), interpolation=cv2.INTER_AREA)
        self._grey, self._small = grey, small
        return small.copy()

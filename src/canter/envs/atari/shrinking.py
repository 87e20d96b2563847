"""Shrinking one frame after another to exactly what OpenCV gives, without redoing the parts that have not changed."""

import math

import numpy as np


class Shrinker:
    """From 210 rows to 84, each band of five rows alone decides two. In most games few bands change in a step."""

    def __init__(self) -> None:
        self._grey: np.ndarray = np.empty((0, 0), np.uint8)  # the last image, even in colour: checkpoints use this name
        self._small: np.ndarray = self._grey

    def __call__(self, image: np.ndarray, width: int, height: int) -> np.ndarray:
        """A new array, [height, width] or [height, width, colour]. `image` is kept, and must not be written to."""
        import cv2

        rows, columns, *colours = image.shape
        bands = math.gcd(rows, height)
        tall, short = rows // bands, height // bands
        # With that ratio OpenCV's weights are exact binary fractions, and so the same for every band.
        has_bands = (tall, short) == (5, 2) and columns >= width
        last = self._grey.shape, self._grey.dtype, self._small.shape[:2]
        if has_bands and (image.shape, image.dtype, (height, width)) == last:
            small = self._small.copy()
            changed = (image != self._grey).reshape(bands, -1).any(1).nonzero()[0]
            if len(changed):
                part = image.reshape(bands, -1).take(changed, 0).reshape(-1, columns, *colours)
                part = cv2.resize(part, (width, short * len(changed)), interpolation=cv2.INTER_AREA)
                small.reshape(bands, -1)[changed] = part.reshape(len(changed), -1)
        else:
            small = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        self._grey, self._small = image, small
        return small.copy()

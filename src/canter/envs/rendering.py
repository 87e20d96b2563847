"""Putting the frames of several environments into one picture, and on the screen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from canter.log.optional import require


def tile_images(images_nhwc: Sequence[Any]) -> np.ndarray:
    """Lay out [height, width, channel] frames in a grid that is nearly square, row by row; spare cells are black."""
    frames = np.asarray(images_nhwc)
    count, height, width, channels = frames.shape
    rows = math.ceil(math.sqrt(count))
    columns = math.ceil(count / rows)
    sheet = np.zeros((rows * height, columns * width, channels), frames.dtype)
    for index, frame in enumerate(frames):
        top, left = index // columns * height, index % columns * width
        sheet[top : top + height, left : left + width] = frame
    return sheet


def show(frame: np.ndarray) -> None:
    """Draw an RGB frame in a window, which the next call reuses."""
    pygame = require("pygame", "video", purpose="showing frames in a window")
    pygame.display.init()
    picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
    window = pygame.display.get_surface()
    if window is None or window.get_size() != picture.get_size():
        window = pygame.display.set_mode(picture.get_size())
    window.blit(picture, (0, 0))
    pygame.event.pump()
    pygame.display.flip()

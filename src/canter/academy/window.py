"""The window in which an Academy is shown at real speed, and the keys that are pressed in it."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.envs.rendering import show
from canter.experiment.errors import RunError, described
from canter.log.optional import require

_FRAME_SECONDS = 1 / 75
"""Drawing more often than a screen can show would only slow a sped-up game."""


class WindowClosed(KeyboardInterrupt):
    """The user has closed the window. Like Ctrl-C, that stops a run in good order."""


def load_pygame() -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    return require("pygame", "video", purpose="showing or playing a game in a window")


def start_display() -> Any:
    """pygame, ready for a window."""
    pygame = load_pygame()
    if not pygame.display.get_init():
        try:
            pygame.display.init()
        except pygame.error as error:
            raise RunError(f"Cannot open a window: {described(error)}.") from error
        if pygame.display.get_driver() in ("offscreen", "dummy") and not os.environ.get("SDL_VIDEODRIVER"):
            pygame.display.quit()  # SDL has fallen back to a window that nobody could see, or close
            raise RunError("Cannot open a window: there is no display. To run unseen, set SDL_VIDEODRIVER=dummy.")
        CONTROLS.release()
    return pygame


class Controls:
    """What the events so far say of the keyboard and joysticks. pygame has one queue, so a process has one of these.

    :ivar presses: how often each key has gone down, which shows a tap that is over before anyone looks.
    """

    def __init__(self) -> None:
        self.held: set[int] = set()
        self.presses: Counter[int] = Counter()
        self.axes: dict[int, float] = {}
        self.claimed: set[int] = set()
        self._joysticks: list[Any] = []

    def release(self) -> None:
        self.held.clear()
        self.axes.clear()

    def tapped_since(self, presses: Mapping[int, int]) -> set[int]:
        """The keys that have gone down since `presses` was a copy of this one's, however briefly."""
        return {code for code, count in self.presses.items() if count > presses.get(code, 0)}

    def poll(self) -> None:
        pygame = start_display()
        is_closed = False
        for event in pygame.event.get():
            if event.type == pygame.KEYDOWN:
                self.held.add(event.key)
                self.presses[event.key] += 1
                is_closed |= event.key == pygame.K_ESCAPE and event.key not in self.claimed
            elif event.type == pygame.KEYUP:
                self.held.discard(event.key)
            elif event.type == pygame.JOYAXISMOTION:
                self.axes[event.axis] = event.value
            elif event.type == pygame.JOYDEVICEADDED:
                self._joysticks.append(pygame.joystick.Joystick(event.device_index))  # only an open one sends events
            elif event.type == pygame.JOYDEVICEREMOVED:
                self.axes.clear()
            is_closed |= event.type == pygame.QUIT
        if is_closed:
            self.release()
            raise WindowClosed


CONTROLS = Controls()


class Window:
    def __init__(self, title: str, step_seconds: float) -> None:
        start_display().display.set_caption(title)
        self._step_seconds = step_seconds
        self._due = self._drawn = -math.inf

    def show(self, picture: Callable[[], np.ndarray]) -> None:
        """Draws, and waits until the next fixed step is due. Time lost to a pause is not made up for."""
        if (now := time.monotonic()) - self._drawn >= _FRAME_SECONDS:
            self._drawn = now
            start_display()
            show(picture())
        self._due = (
            max(self._due, now - 0.1) + self._step_seconds if self._due > -math.inf else now + self._step_seconds
        )
        if (wait := self._due - time.monotonic()) > 0:
            time.sleep(wait)
        CONTROLS.poll()

    def close(self) -> None:
        load_pygame().display.quit()
        CONTROLS.release()


def as_frame(picture: Any) -> np.ndarray:
    if hasattr(picture, "get_size"):
        return np.ascontiguousarray(load_pygame().surfarray.array3d(picture).swapaxes(0, 1))
    frame = np.asarray(picture)
    if frame.ndim != 3 or frame.shape[2] != 3 or frame.dtype.kind not in "fiu":
        what = f"an array of shape {frame.shape}" if frame.ndim else type(picture).__name__
        raise RunError(f"render must return an RGB array [height, width, 3] or a pygame Surface, and not {what}.")
    return (frame * 255 if frame.dtype.kind == "f" else frame).clip(0, 255).astype(np.uint8)

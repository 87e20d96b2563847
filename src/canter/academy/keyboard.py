"""A person who plays a Gymnasium environment."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.academy.window import CONTROLS, Window, as_frame, start_display
from canter.demonstrations.recording import checked_action
from canter.envs.make import make_env
from canter.envs.structure import map_space
from canter.errors import RunError, shown

_USUAL_RATE = 30


class Keyboard:
    """For `record`. It shows the environment in a window; closing that, or Escape, ends the recording.

    :param keys: `{"left": 0, "right": 1, "up+left": 2}`, with pygame's names or codes, and tuples for several at once.
        Of the entries that are held, or were tapped since the last step, the one with most keys counts. By default
        the environment's `get_keys_to_action()`, which Atari games have.
    :param idle: the action when no entry counts. By default the first option, and the number nearest to 0.
    :param fps: steps a second. By default the environment's `render_fps`.
    :param wait: take a step only when a key is pressed, as suits a puzzle.
    """

    def __init__(
        self, keys: Mapping[Any, Any] | None = None, *, idle: Any = None, fps: float | None = None, wait: bool = False
    ) -> None:
        if fps is not None and not fps > 0:
            raise RunError(f"fps must be above 0, and not {fps}.")
        if wait and idle is not None:
            raise RunError("A keyboard that waits for a key has no idle action.")
        self.keys, self.idle, self.fps, self.wait = keys, idle, fps, wait
        self._env: Any = None

    @contextlib.contextmanager
    def attached(self, env: Any) -> Iterator[gym.Env]:
        """Opens the window, for an environment or its id."""
        with contextlib.ExitStack() as opened:
            if isinstance(env, str):
                opened.callback((env := make_env(env)).close)
            if not isinstance(env, gym.Env) or env.render_mode != "rgb_array":
                raise RunError('A person plays one Gymnasium environment, which was made with render_mode="rgb_array".')
            actions = {
                chord: self._checked(env.action_space, action, f"The key {shown(chord)}")
                for chord, action in self._keys_of(env).items()
            }
            idle = map_space(_nothing, env.action_space) if self.idle is None else self.idle
            self._idle = self._checked(env.action_space, idle, "The idle action")
            title = env.spec.id if env.spec else type(env.unwrapped).__name__
            self._window = Window(title, 1 / (self.fps or env.metadata.get("render_fps") or _USUAL_RATE))
            opened.callback(self._window.close)
            self._chords = {_codes(chord): action for chord, action in actions.items()}
            if self.idle is not None:
                self._chords.pop(frozenset(), None)
            claimed = set().union(*self._chords) - CONTROLS.claimed
            CONTROLS.claimed |= claimed
            opened.callback(CONTROLS.claimed.difference_update, claimed)
            self._env, self._presses = env, dict(CONTROLS.presses)
            opened.callback(setattr, self, "_env", None)
            yield env

    def _keys_of(self, env: gym.Env) -> Mapping[Any, Any]:
        if self.keys:
            return self.keys
        if not env.has_wrapper_attr("get_keys_to_action"):
            raise RunError("This environment has no keys of its own. Name some, such as left=0 and right=1.")
        return env.get_wrapper_attr("get_keys_to_action")()

    @staticmethod
    def _checked(space: gym.Space, action: Any, what: str) -> Any:
        try:
            return checked_action(space, action)
        except RunError:
            raise RunError(f"{what} stands for {shown(action)}, which is not an action of {space}.") from None

    def __call__(self, observation: Any) -> Any:
        if self._env is None:
            raise RunError("Pass a Keyboard to `record`, which opens its window.")
        while True:
            self._window.show(lambda: as_frame(self._env.render()))
            tapped, self._presses = CONTROLS.tapped_since(self._presses), dict(CONTROLS.presses)
            down = CONTROLS.held | tapped
            if chords := [each for each in self._chords if each <= down and (each & tapped or not self.wait)]:
                return self._chords[max(chords, key=lambda each: (len(each), len(each & tapped)))]
            if not self.wait:
                return self._idle


def _nothing(leaf: Any) -> Any:
    if isinstance(leaf, spaces.Box):
        return np.zeros(leaf.shape).clip(leaf.low, leaf.high)
    return np.zeros(leaf.shape) + getattr(leaf, "start", 0)


def _codes(chord: Any) -> frozenset[int]:
    """Gymnasium's own maps have the code None for no key."""
    pygame = start_display()
    keys = (
        chord if isinstance(chord, tuple) else chord.split("+") if isinstance(chord, str) and chord != "+" else [chord]
    )
    try:
        return frozenset(
            key if isinstance(key, int) else pygame.key.key_code(key.lower().strip() or "space")
            for key in keys
            if key is not None
        )
    except (ValueError, AttributeError):
        raise RunError(f'There is no key {shown(chord)}. Keys are named like "left", "w" or "space".') from None

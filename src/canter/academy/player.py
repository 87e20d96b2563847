"""The brain that a person is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.academy.actions import branch_starts
from canter.academy.brains import Brain
from canter.academy.records import Actions, Decisions
from canter.academy.rows import Life
from canter.academy.subclassing import finite_number
from canter.academy.window import CONTROLS, start_display
from canter.experiment.errors import RunError, shown


class PlayerBrain(Brain):
    """Gives all its agents the action that the keys say, and 0 where none does. The other arguments are `Brain`'s.

    A key is a name of pygame's, such as "left", "w" or "space", or its code. One that was tapped since the last
    decision counts as held. Where a mask forbids the option, the first that it allows is taken.

    :param keys: `{key: (index, value)}`: the option to choose in a branch or, if the brain has no branches, the value
        to add to a continuous action. With one branch or one number, the value alone will do.
    :param continuous_keys: the same for the continuous actions of a brain that has both kinds.
    :param axes: `{joystick axis: (index, scale)}`, for continuous actions.
    """

    def __init__(
        self,
        name: str,
        vector_size: int = 0,
        *,
        keys: Mapping[str | int, Any] | None = None,
        continuous_keys: Mapping[str | int, Any] | None = None,
        axes: Mapping[int, Any] | None = None,
        **sizes: Any,
    ) -> None:
        super().__init__(name, vector_size, **sizes)
        if not (keys or continuous_keys or axes):
            raise RunError(f'{name} has no keys. Pass some, such as keys={{"left": (0, 1)}}.')
        if not self.options:
            keys, continuous_keys = None, {**(keys or {}), **(continuous_keys or {})}
        self._options = {key: self._option(key, slot) for key, slot in (keys or {}).items()}
        self._pushes = {key: self._push(key, slot) for key, slot in (continuous_keys or {}).items()}
        self._axes = {axis: self._push(axis, slot) for axis, slot in (axes or {}).items()}
        self._codes: dict[str | int, int] = {}
        self._presses: dict[int, int] = {}

    def _slot(self, key: Any, slot: Any, count: int, kind: str) -> tuple[int, float]:
        pair = (0, slot) if count == 1 and np.ndim(slot) == 0 else slot
        if np.shape(pair) != (2,) or pair[0] not in range(count):
            raise RunError(f"{self.name} has {count} {kind}, so {shown(slot)} is no (index, value) for {shown(key)}.")
        return int(pair[0]), finite_number(pair[1], f"The value of {shown(key)} in {self.name}")

    def _option(self, key: Any, slot: Any) -> tuple[int, int]:
        branch, option = self._slot(key, slot, len(self.spec.branches), "branches")
        if option not in range(self.spec.branches[branch]):
            raise RunError(f"Branch {branch} of {self.name} has no option {option:g} for {shown(key)}.")
        return branch, int(option)

    def _push(self, key: Any, slot: Any) -> tuple[int, float]:
        index, value = self._slot(key, slot, self.spec.continuous, "continuous actions")
        if abs(value) > 1:
            raise RunError(f"The value of {shown(key)} in {self.name} must be from -1 to 1, and not {value:g}.")
        return index, value

    def restart(self, seed: int | None) -> None:
        self._presses = dict(CONTROLS.presses)

    def _pressed(self) -> set[str | int]:
        pygame = start_display()
        if pygame.display.get_surface() is None:  # keys go only to a window
            pygame.display.set_mode((320, 120))
        if self._axes and not pygame.joystick.get_init():
            pygame.joystick.init()
        if not self._codes:
            self._codes = {key: self._code(pygame, key) for key in (*self._options, *self._pushes)}
            CONTROLS.claimed.update(self._codes.values())
        CONTROLS.poll()
        down, self._presses = CONTROLS.held | CONTROLS.tapped_since(self._presses), dict(CONTROLS.presses)
        return {key for key, code in self._codes.items() if code in down}

    def _code(self, pygame: Any, key: str | int) -> int:
        try:
            return key if isinstance(key, int) else pygame.key.key_code(key.lower())
        except (ValueError, AttributeError) as error:
            raise RunError(
                f'{self.name} has the key {shown(key)}. Keys are named like "left", "w" or "space".'
            ) from error

    def choose(self, decisions: Decisions, lives: list[Life]) -> Actions:
        pressed, rows = self._pressed(), len(lives)
        continuous = discrete = None
        if self.spec.continuous:
            continuous = np.zeros((rows, self.spec.continuous), np.float32)
            for key in pressed & self._pushes.keys():
                index, value = self._pushes[key]
                continuous[:, index] += value
            for axis, (index, scale) in self._axes.items():
                continuous[:, index] += scale * CONTROLS.axes.get(axis, 0.0)
            continuous = continuous.clip(-1, 1)
        if decisions.masks is not None:
            allowed = np.split(decisions.masks, branch_starts(self.spec.branches)[1:], axis=1)
            discrete = np.stack([options.argmax(axis=1) for options in allowed], axis=1).astype(np.int64)
            for key, (branch, option) in self._options.items():
                if key in pressed:
                    discrete[allowed[branch][:, option], branch] = option
        return Actions(continuous, discrete)

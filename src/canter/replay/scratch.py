"""Attributes that only carry tensors from one method to the next within a step.

Writing an ordinary attribute makes a step unsafe to replay, because the program would not write it again. A scratch
attribute may be written: it belongs to the thread, and a program that replaces the write also clears the old value,
so nobody reads a stale one.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from canter.replay.current import active_recording

Self = TypeVar("Self", bound="HasScratch")
REFILL = "<refill>"


class HasScratch:
    """Base of a class with `Scratch` attributes."""

    _scratch: threading.local

    def __new__(cls: type[Self], *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance._scratch = threading.local()
        return instance

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_scratch"}

    def snapshot(self: Self) -> Self:
        """A shallow copy that keeps this thread's present values, whatever happens to the original."""
        if recording := active_recording():
            with recording.inspecting():
                recording.inspector.read_everything(self)
        twin = type(self).__new__(type(self))
        vars(twin).update(HasScratch.__getstate__(self))
        vars(twin._scratch).update(vars(self._scratch))
        return twin

    __copy__ = snapshot

    def refill_on_demand(self, refill: Callable[[], object]) -> None:
        """Names an eager computation that sets the values again, should anyone ask for those a program skipped."""
        vars(self._scratch)[REFILL] = refill


class NotSet(AttributeError, AssertionError):
    """A scratch attribute was read before it was written. Stable-Baselines3's distributions raise either base."""


class Scratch:
    """Declares a scratch attribute on a subclass of `HasScratch`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: HasScratch, value: Any) -> None:
        if recording := active_recording():
            recording.scratch_written.add((instance._scratch, self.name))
        vars(instance._scratch)[self.name] = value

    def __get__(self, instance: HasScratch | None, owner: type | None = None) -> Any:
        if instance is None:
            return self
        values = vars(instance._scratch)
        if self.name not in values and REFILL in values:
            values.pop(REFILL)()
        if self.name not in values:
            raise NotSet(
                f"{type(instance).__name__}.{self.name} holds a value only after an eager call in this thread. "
                "Ask the policy for one with policy.get_distribution(observations)."
            )
        return values[self.name]

"""What a callback is, and the callbacks that only hold others.

Children are used by behaviour and never by `isinstance`, so that subclasses of another library's base class work.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from canter.log.logger import Logger

Locals = MutableMapping[str, Any]
StepFunction = Callable[[Any, dict[str, Any]], Any]


class BaseCallback(ABC):
    """Subclass this and define `_on_step`, plus any of the other `_on_...` hooks.

    Attributes:
        model: The model in training, from `_init_callback` on.
        n_calls: How many times `on_step` has run.
        num_timesteps: The model's step count, over all environments, at the last call.
        locals: The training loop's variables at this step. Edits reach the loop.
        globals: The training loop's globals.
        parent: The `EventCallback` that triggers this one, if any.
        verbose: 0 is silent; the built-in callbacks print more at 1 and 2.
    """

    model: Any
    _reads_locals = True
    _not_state: tuple[str, ...] = ("model", "locals", "globals", "parent", "verbose", "_reads_locals")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_reads_locals" not in vars(cls):  # a class can vouch for its own code, but not for a subclass's
            cls._reads_locals = True

    def __init__(self, verbose: int = 0) -> None:
        super().__init__()
        self.verbose = verbose
        self.n_calls = 0
        self.num_timesteps = 0
        self.locals: Locals = {}
        self.globals: dict[str, Any] = {}
        self.parent: Any = None

    @property
    def training_env(self) -> Any:
        """The `VecEnv` that the model trains on."""
        env = self.model.get_env()
        if env is None:
            raise AssertionError("The model has no environment; give it one with set_env before using callbacks.")
        return env

    @property
    def logger(self) -> Logger:
        """The model's logger."""
        return self.model.logger

    def init_callback(self, model: Any) -> None:
        """Attach to `model`. Each call of `learn` begins with this."""
        self.model = model
        self._init_callback()

    def on_training_start(self, locals_: Locals, globals_: dict[str, Any]) -> None:
        self.locals, self.globals = locals_, globals_
        self.num_timesteps = self.model.num_timesteps
        self._on_training_start()

    def on_rollout_start(self) -> None:
        self._on_rollout_start()

    def update_locals(self, locals_: Locals) -> None:
        """Take a step's variables. A plain dict is merged in; the loop's own lazy mapping is kept, unread."""
        if isinstance(locals_, dict):
            self.locals.update(locals_)
        else:
            self.locals = locals_
        self.update_child_locals(locals_)

    def update_child_locals(self, locals_: Locals) -> None:  # noqa: B027
        """Hand a step's variables to any callbacks that this one holds."""

    def on_step(self) -> bool:
        self.n_calls += 1
        self.num_timesteps = self.model.num_timesteps
        return self._on_step()

    def on_rollout_end(self) -> None:
        self._on_rollout_end()

    def on_training_end(self) -> None:
        self._on_training_end()

    def on_training_aborted(self) -> None:  # noqa: B027
        """Runs when an exception ends training, Ctrl-C included, perhaps before `on_training_start` has run."""

    def _init_callback(self) -> None:  # noqa: B027
        """Runs once `self.model` is set."""

    def _on_training_start(self) -> None:  # noqa: B027
        """Runs before the first rollout."""

    def _on_rollout_start(self) -> None:  # noqa: B027
        """Runs before each stretch of collection."""

    @abstractmethod
    def _on_step(self) -> bool:
        """Runs after each `env.step`, before the transition is stored. Return `True` to go on training."""
        return True

    def _on_rollout_end(self) -> None:  # noqa: B027
        """Runs after each stretch of collection, before the update."""

    def _on_training_end(self) -> None:  # noqa: B027
        """Runs when `learn` finishes, or a callback stops it."""

    def _child_callbacks(self) -> Sequence[Any]:
        return ()


class ConvertCallback(BaseCallback):
    """Calls `callback(locals, globals)` at every step, and goes on training while it returns true."""

    def __init__(self, callback: StepFunction | None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = callback

    def _on_step(self) -> bool:
        return True if self.callback is None else self.callback(self.locals, self.globals)


class CallbackList(BaseCallback):
    """Runs `callbacks` in order. Training stops if any of them says so, once all have seen the step."""

    _reads_locals = False

    def __init__(self, callbacks: Sequence[Any]) -> None:
        super().__init__()
        if not isinstance(callbacks, list | tuple):
            raise AssertionError(f"CallbackList takes a list of callbacks, not a {type(callbacks).__name__}")
        ready = [coerce_callback(callback) for callback in callbacks if callback is not None]
        # The caller's own list is kept where it can be, so that what they append to it later runs too.
        self.callbacks: list[Any] = callbacks if isinstance(callbacks, list) and callbacks == ready else ready

    def update_child_locals(self, locals_: Locals) -> None:
        for child in self.callbacks:
            child.update_locals(locals_)

    def on_training_aborted(self) -> None:
        _abort_all(self.callbacks)

    def _init_callback(self) -> None:
        for child in self.callbacks:
            child.parent = self.parent  # a list is transparent: its members answer to the event that holds it
            child.init_callback(self.model)

    def _on_training_start(self) -> None:
        for child in self.callbacks:
            child.on_training_start(self.locals, self.globals)

    def _on_rollout_start(self) -> None:
        for child in self.callbacks:
            child.on_rollout_start()

    def _on_step(self) -> bool:
        go_on: Any = True
        for child in self.callbacks:
            if not (answer := child.on_step()) and go_on is not False:
                go_on = answer if answer is None else False  # ARS tells no answer from a refusal
        return go_on

    def _on_rollout_end(self) -> None:
        for child in self.callbacks:
            child.on_rollout_end()

    def _on_training_end(self) -> None:
        for child in self.callbacks:
            child.on_training_end()

    def _child_callbacks(self) -> Sequence[Any]:
        return self.callbacks


class EventCallback(BaseCallback):
    """A base for callbacks that step the child `callback` only when something happens, by calling `_on_event`."""

    _reads_locals = False
    _not_state = ("_started_children",)
    _started_children: Sequence[Any] = ()  # a subclass may replace `_on_training_start` and so start none

    def __init__(self, callback: Any = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.callback = self._adopt(callback)

    def init_callback(self, model: Any) -> None:
        super().init_callback(model)
        for child in self._child_callbacks():
            child.init_callback(model)

    def update_child_locals(self, locals_: Locals) -> None:
        if self.callback is not None:
            self.callback.update_locals(locals_)

    def on_training_aborted(self) -> None:
        _abort_all(self._child_callbacks())

    def _on_training_start(self) -> None:
        self._started_children = self._child_callbacks()
        for child in self._started_children:
            child.on_training_start(self.locals, self.globals)

    def _on_step(self) -> bool:
        return True

    def _on_event(self) -> bool:
        """Step the child, and return whether it wants training to go on."""
        return True if self.callback is None else self.callback.on_step()

    def _on_training_end(self) -> None:
        for child in self._started_children:
            child.on_training_end()

    def _child_callbacks(self) -> Sequence[Any]:
        return () if self.callback is None else (self.callback,)

    def _adopt(self, callback: Any) -> Any:
        if callback is None:
            return None
        child = coerce_callback(callback)
        child.parent = self
        return child


def coerce_callback(callback: Any) -> Any:
    """A list or a function as a callback. What already behaves as one is returned as it is."""
    if isinstance(callback, type):
        raise TypeError(f"Got the class {callback.__name__} as a callback; pass an instance: {callback.__name__}(...)")
    if hasattr(callback, "on_step") and hasattr(callback, "init_callback"):
        return callback
    if isinstance(callback, list | tuple):
        return CallbackList(callback)
    if callable(callback):
        return ConvertCallback(callback)
    raise TypeError(f"Expected a callback, a function of (locals, globals) or a list of them, not {callback!r}")


def reads_locals(callback: Any) -> bool:
    """Whether `callback` or one that it holds may look at `self.locals`. False only where that is certain."""
    if callback is None:
        return False
    if not isinstance(callback, BaseCallback) or callback._reads_locals:
        return True
    patched = any(callable(getattr(type(callback), name, None)) for name in vars(callback))
    return patched or any(map(reads_locals, callback._child_callbacks()))


def _abort_all(children: Sequence[Any]) -> None:
    """Tell every child, in order, even if one of them raises. Another library's callbacks have no such hook."""
    with contextlib.ExitStack() as stack:
        for child in reversed(children):
            if hasattr(child, "on_training_aborted"):
                stack.callback(child.on_training_aborted)

"""Gymnasium's `AsyncVectorEnv`, made to fail as `SubprocVecEnv` does, as far as that can be done from outside."""

import contextlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from canter.envs.processes import (
    LIVENESS_PERIOD_S,
    Child,
    Family,
    WorkerTraceback,
    at_end,
    leave_signals_to_parent,
    wait_until,
)

_CLOSE_TIMEOUT_S = 5.0
_ERROR_TIMEOUT_S = 2.0


def supervise(env: AsyncVectorEnv) -> None:
    """Changes `env` in place, since its wrappers and its maker hold it too."""
    if "close_extras" in vars(env) or env.closed:
        return
    supervisor = _Supervisor(env)
    for name in ("reset", "step", "call", "set_attr"):
        setattr(env, name, partial(supervisor.run, getattr(type(env), name)))
    vars(env).update(close_extras=supervisor.close, _raise_if_errors=supervisor.raise_if_errors)
    env.call("has_wrapper_attr", _LeavesSignals())


def _name_after_leaving_signals() -> str:
    leave_signals_to_parent()
    return "spec"


class _LeavesSignals:
    """Gymnasium's workers have no command that runs a function, but unpickling an argument does."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _name_after_leaving_signals, ()


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Gymnasium's pipes cannot be brought back in step after an interruption. A second Ctrl-C does not wait."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[tuple[Any, ...]] = []

    def defer(*arguments: Any) -> None:
        if pending:
            handler(*pending.pop())
            handler(*arguments)
        else:
            pending.append(arguments)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending.pop())


class _Pipe:
    """A `Connection` that tells of its worker's death."""

    _not_state = ("_connection", "_child", "owes_reply")

    def __init__(self, connection: Any, child: Child) -> None:
        self._connection, self._child = connection, child
        self.owes_reply = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def send(self, message: Any) -> None:
        try:
            self._connection.send(message)
        except ConnectionError:
            raise self._child.death() from None
        self.owes_reply = True

    def recv(self) -> Any:
        while not self._connection.poll(LIVENESS_PERIOD_S):
            if self._child.has_ended() and not self._connection.poll():
                raise self._child.death()
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            raise self._child.death() from None
        self.owes_reply = False
        return reply

    def ask_to_close(self) -> None:
        with contextlib.suppress(OSError):
            if sys.platform != "win32":  # a full pipe must not hold us up
                os.set_blocking(self._connection.fileno(), False)
            self._connection.send(("close", None))


class _Supervisor:
    def __init__(self, env: AsyncVectorEnv) -> None:
        self._env = weakref.proxy(env)  # so that dropping it still ends its workers
        self._errors, self._family = env.error_queue, Family()
        children = [self._family.adopt(process, index) for index, process in enumerate(env.processes)]
        self._pipes = [_Pipe(*pair) for pair in zip(env.parent_pipes, children)]
        env.parent_pipes = list(self._pipes)  # type: ignore[arg-type]
        self._fault: str | None = None
        at_end(env, self._family.end)

    def run(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if self._fault is not None:
            raise RuntimeError(
                f"This AsyncVectorEnv cannot go on after {self._fault}. Close it, and give the model a new one with "
                "set_env. SubprocVecEnv can go on after exceptions and interruptions, and can restart workers."
            )
        with _ctrl_c_deferred():
            try:
                return method(self._env.unwrapped, *args, **kwargs)
            except BaseException as error:
                if any(pipe.owes_reply for pipe in self._pipes) or not self._is_whole():
                    self._fault = repr(error)
                raise

    def _is_whole(self) -> bool:
        return not any(pipe.closed for pipe in self._pipes) and not any(map(Child.has_ended, self._family.children))

    def raise_if_errors(self, successes: Iterable[bool]) -> None:
        """A worker that has raised puts its exception in a queue, where it never arrives unless it can be pickled."""
        failed = [index for index, success in enumerate(successes) if not success]
        if not failed:
            return
        for index in failed:
            self._pipes[index].close()
        try:
            index, _, error, trace = self._errors.get(timeout=_ERROR_TIMEOUT_S)
        except Exception:
            raise RuntimeError(
                f"env {failed[0]} raised an exception that Gymnasium could not bring out of its worker process. "
                "SubprocVecEnv and DummyVecEnv would show it."
            ) from None
        raise error from WorkerTraceback.of(index, trace)

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        if os.getpid() != self._family.owner:
            return
        try:
            if not terminate:
                for pipe in self._pipes:
                    pipe.ask_to_close()
                wait_until(self._family.have_ended, _CLOSE_TIMEOUT_S if timeout is None else timeout)
        finally:
            self._family.end()
            for pipe in self._pipes:
                pipe.close()

"""One environment in a process of its own: the loop that runs there, and the parent's handle on it."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium import spaces

from canter.envs.contract import require_gymnasium
from canter.envs.lookup import is_wrapped
from canter.envs.stepping import ObservationBuffer, reset_env, step_env

_LIVENESS_PERIOD_S = 0.5
_ORPHAN_GRACE_S = 2.0


class CloudpickleWrapper:
    """Holds `var`, and pickles it with cloudpickle, so that lambdas and local classes can reach another process."""

    def __init__(self, var: Any) -> None:
        self.var = var

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.var)

    def __setstate__(self, var: bytes) -> None:
        self.var = pickle.loads(var)


class WorkerTraceback(Exception):
    """The cause attached to an exception from a worker: which environment raised it, and where."""


class WorkerDiedError(EOFError):
    """A worker process ended without answering."""


def _encode(message: Any) -> bytes:
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(message)


class _Host:
    """The worker's side: each public method is a command that the parent can send."""

    env: gym.Env
    buffer: ObservationBuffer

    def __init__(self, index: int, make_env: CloudpickleWrapper) -> None:
        self.index = index
        self.make_env = make_env.var

    def make(self) -> tuple[spaces.Space, spaces.Space, int | None]:
        self.env = require_gymnasium(self.make_env())
        return self.env.observation_space, self.env.action_space, self.env.metadata.get("render_fps")

    def attach(self, name: str, space: spaces.Space, num_envs: int) -> None:
        self.memory = SharedMemory(name)
        self.buffer = ObservationBuffer(space, num_envs, self.memory.buf)

    def reset(self, seed: int | None, options: dict[str, Any]) -> tuple[Any, ...]:
        observation, info = reset_env(self.env, self.index, seed, options)
        return self._publish(observation), info

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, *rest = step_env(self.env, self.index, action, self.buffer)
        return self._publish(observation), *rest

    def has_attr(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.get_attr(name)(*args, **kwargs)

    def is_wrapped(self, wrapper_class: type[gym.Wrapper]) -> bool:
        return is_wrapped(self.env, wrapper_class)

    def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")  # the parent's filters decide
            result = function(self.env, *arguments)
        return result, [(str(warning.message), warning.category) for warning in caught]

    def _publish(self, observation: Any) -> list[Any]:
        """Write an observation to shared memory; returns its shapeless leaves, which travel by pipe."""
        self.buffer.write(self.index, observation, self.env)
        return [self.buffer.arrays[path][self.index] for path in self.buffer.shapeless]


def _failure(error: Exception) -> bytes:
    trace = traceback.format_exc()
    try:
        reply = _encode((error, trace))
        pickle.loads(reply)  # an exception with its own __init__ often pickles, and then fails to load
    except Exception:
        reply = _encode((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return reply


def _exit_with_parent() -> None:
    """End a worker whose parent is gone, even if its environment is stuck in a step."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)


def _serve(index: int, pipe: Any, parent_pipe: Any, make_env: CloudpickleWrapper) -> None:
    """Answer each (command, arguments) with (result, None) or (exception, traceback), until told to close."""
    parent_pipe.close()
    # Ctrl-C reaches the whole process group, and the parent decides what it means. A handler, because
    # SIG_IGN would be inherited by any simulator that the environment starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    host = _Host(index, make_env)
    with contextlib.suppress(EOFError, OSError):
        while request := pipe.recv_bytes():
            try:
                command, arguments = pickle.loads(request)
                reply = _encode((getattr(host, command)(*arguments), None))
            except Exception as error:
                reply = _failure(error)
            pipe.send_bytes(reply)
    if hasattr(host, "env"):
        host.env.close()


class Worker:
    """The parent's side. At most one command is in flight, so a reply cannot be taken for another's."""

    def __init__(self, context: Any, index: int, make_env: Callable[[], gym.Env]) -> None:
        self.index = index
        self.pipe, far_end = context.Pipe()
        arguments = (index, far_end, self.pipe, CloudpickleWrapper(make_env))
        self.process = context.Process(target=_serve, args=arguments, name=f"canter-env-{index}", daemon=True)
        with far_end:
            self.process.start()
        self._owes_reply = False
        self._poller = None
        if hasattr(select, "poll"):  # Connection.poll builds a selector on every call, which costs more than a step
            self._poller = select.poll()
            self._poller.register(self.pipe, select.POLLIN)

    def send(self, command: str, *arguments: Any) -> None:
        """Start a command, first dropping the reply to one that an error or Ctrl-C abandoned."""
        if self._owes_reply:
            self._read()
        request = _encode((command, arguments))
        try:
            self.pipe.send_bytes(request)
        except OSError:
            raise self._death() from None
        self._owes_reply = True

    def receive(self) -> Any:
        """The result of the last command. If it raised, the same exception is raised here."""
        result, trace = pickle.loads(self._read())
        if trace is not None:
            raise result from WorkerTraceback(f"env {self.index} raised this in its worker process:\n\n{trace}")
        return result

    def _read(self) -> bytes:
        # The end of the pipe is not sign enough: a process that the environment forked may hold it open.
        while not self._readable():
            if not self.process.is_alive() and not self._readable():
                raise self._death()
        try:
            reply = self.pipe.recv_bytes()
        except (EOFError, OSError):
            raise self._death() from None
        self._owes_reply = False
        return reply

    def _readable(self) -> bool:
        if self._poller is None:
            return self.pipe.poll(_LIVENESS_PERIOD_S)
        return bool(self._poller.poll(1000 * _LIVENESS_PERIOD_S))

    def _death(self) -> WorkerDiedError:
        self.process.join(1.0)
        code = self.process.exitcode
        cause = f"exit code {code}"
        if code is not None and code < 0:
            cause += f", {next((known.name for known in signal.Signals if known == -code), 'a signal')}"
        return WorkerDiedError(
            f"The worker process of env {self.index} died ({cause}). Use DummyVecEnv to debug the environment; "
            "if this happened at start-up, make sure the script has an `if __name__ == '__main__':` guard."
        )


def stop_workers(workers: Sequence[Worker], timeout: float, owner: int) -> None:
    """Ask workers to close their environments, and kill any still there after `timeout` seconds."""
    if os.getpid() != owner:  # a forked copy of the parent
        return
    for worker in workers:
        with contextlib.suppress(OSError):
            if hasattr(select, "poll"):  # a full pipe must not hold us up
                os.set_blocking(worker.pipe.fileno(), False)
            worker.pipe.send_bytes(b"")
        worker.pipe.close()
    deadline = time.monotonic() + timeout
    try:
        for worker in workers:
            while worker.process.is_alive() and time.monotonic() < deadline:
                worker.process.join(min(_LIVENESS_PERIOD_S, timeout))
    finally:
        for worker in workers:
            if worker.process.is_alive():
                worker.process.kill()
                worker.process.join(1.0)

"""What runs in a worker process: one environment, and the loop that answers the parent's commands."""

import contextlib
import pickle
import socket
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium import spaces

from canter.envs.calls import call_env, set_env_attr
from canter.envs.channel import Channel
from canter.envs.contract import require_gymnasium
from canter.envs.lookup import is_wrapped, unwrap_wrapper
from canter.envs.monitor import Monitor, continuing_files
from canter.envs.processes import leave_signals_to_parent
from canter.envs.stepping import ObservationBuffer, reset_env, step_env
from canter.envs.structure import Path

Leaves = dict[Path, Any]
"""The parts of an observation that are not in shared memory."""
Tally = tuple[int, list[float]]
"""How many of the rewards that a `Monitor` had already reported are still in its episode, and those that follow."""


class CloudpickleWrapper:
    """Holds `var`, and pickles it with cloudpickle, so that lambdas and local classes can reach another process."""

    def __init__(self, var: Any) -> None:
        self.var = var

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self.var)

    def __setstate__(self, var: bytes) -> None:
        self.var = pickle.loads(var)


class Recipe(CloudpickleWrapper):
    """A function that makes an environment. If it cannot be loaded, calling it raises why, for the parent to hear."""

    def __setstate__(self, var: bytes) -> None:
        self.var = lambda: pickle.loads(var)()


def place(buffer: ObservationBuffer, index: int, leaves: Leaves) -> None:
    for path, value in leaves.items():
        buffer.arrays[path][index] = value


def encode(message: Any) -> bytes:
    try:
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(message)


class Failure(NamedTuple):
    """An exception, in a form that always reaches the parent."""

    pickled: bytes
    summary: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        if isinstance(error, Exception):  # SystemExit would end the parent without a word
            with contextlib.suppress(Exception):
                pickled = encode(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(pickled, summary, "".join(traceback.format_exception(error)))

    def rebuild(self) -> Exception:
        with contextlib.suppress(Exception):  # an exception with its own __init__ often pickles, and fails to load
            if isinstance(error := pickle.loads(self.pickled), Exception):
                return error
        return RuntimeError(self.summary)


class _Host:
    """Each public method is a command that the parent can send."""

    env: gym.Env
    buffer: ObservationBuffer

    def __init__(self, index: int, make_env: Recipe) -> None:
        self.index = index
        self.make_env = make_env.var
        self.is_closed = False
        self.told: tuple[list[float], int] = [], 0

    def make(self, is_successor: bool = False) -> tuple[spaces.Space, spaces.Space, int | None]:
        with continuing_files() if is_successor else contextlib.nullcontext():
            self.env = require_gymnasium(self.make_env())
        self.monitor = unwrap_wrapper(self.env, Monitor)
        return self.env.observation_space, self.env.action_space, self.env.metadata.get("render_fps")

    def attach(self, name: str | None, space: spaces.Space, num_envs: int) -> None:
        """Without the name of a shared block, whole observations travel with the replies."""
        self.memory = None if name is None else SharedMemory(name)
        self.buffer = ObservationBuffer(space, num_envs, None if self.memory is None else self.memory.buf)
        self.travelling = list(self.buffer.arrays) if name is None else self.buffer.shapeless

    def reset(self, seed: int | None, options: dict[str, Any]) -> tuple[Any, ...]:
        observation, info = reset_env(self.env, self.index, seed, options)
        return self._publish(observation), info

    def step(self, action: Any, options: dict[str, Any] | None = None) -> tuple[Any, ...]:
        observation, *rest = step_env(self.env, self.index, action, self.buffer, options)
        return self._publish(observation), *rest

    def tallied(self, command: str, *arguments: Any) -> tuple[Any, Tally]:
        """A command's result, and the Monitor's own rewards: wrappers further out may change them, or end episodes."""
        result = getattr(self, command)(*arguments)
        rewards = [] if self.monitor is None else self.monitor.rewards
        kept = self.told[1] if self.told[0] is rewards else 0
        self.told = rewards, len(rewards)
        return result, (kept, rewards[kept:])

    def end_lost_episode(self, rewards: list[float], info: dict[str, Any]) -> dict[str, Any] | None:
        """Has the Monitor record the episode in which this worker's predecessor died."""
        monitor = self.monitor
        if not isinstance(monitor, Monitor):
            return None
        monitor.rewards = rewards
        return monitor._end_episode(dict.fromkeys(monitor.info_keywords) | info)

    def has_attr(self, name: str) -> bool:
        return self.env.has_wrapper_attr(name)

    def get_attr(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def set_attr(self, name: str, value: Any) -> None:
        set_env_attr(self.env, name, value)

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_env(self.env, name, args, kwargs)

    def is_wrapped(self, wrapper_class: type[gym.Wrapper]) -> bool:
        return is_wrapped(self.env, wrapper_class)

    def apply(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, list[Any]]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")  # the parent's filters decide
            result = function(self.env, *arguments)
        return result, [(str(warning.message), warning.category) for warning in caught]

    install = apply
    """The same, under a name that tells the parent to repeat it after a restart."""

    def close(self) -> None:
        was_closed, self.is_closed = self.is_closed, True
        if hasattr(self, "env") and not was_closed:
            self.env.close()

    def _publish(self, observation: Any) -> Leaves:
        self.buffer.write(self.index, observation, self.env)
        return {path: self.buffer.arrays[path][self.index] for path in self.travelling}


def serve(index: int, end: socket.socket, make_env: Recipe) -> None:
    """Answers each (command, arguments) with (result, None) or (None, failure), until told to close or orphaned."""
    leave_signals_to_parent()
    end.set_inheritable(False)
    channel, host = Channel(end), _Host(index, make_env)
    while not channel.has_ended and not (host.is_closed and channel.is_flushed):
        if not channel.is_flushed or (message := channel.take()) is None:
            channel.exchange(None)
            continue
        try:
            command, arguments = pickle.loads(message[1])
            reply = encode((getattr(host, command)(*arguments), None))
        except BaseException as error:
            reply = encode((None, Failure.of(error)))
        channel.post(message[0], reply)
    host.close()

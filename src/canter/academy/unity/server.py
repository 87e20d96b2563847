"""The gRPC server that one player calls. Each call is held open until its answer is ready."""

import errno
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from canter.academy.unity.errors import UnityError
from canter.envs.unity_protocol.messages import GOODBYE
from canter.experiment.errors import described
from canter.log.optional import require

LARGEST_MESSAGE = 1 << 30
_METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
_OLD_METHOD = "/communicator_objects.UnityToExternal/Exchange"
_LOOPBACK = ("127.0.0.1", "::1")
_THREADS = 2
"""One holds the player's call, and the other turns away a second caller."""
_STOP_S = 1.0


class Call(NamedTuple):
    """:param data: None if the caller speaks the protocol of ML-Agents 0.x."""

    server: "Server"
    data: bytes | None


class _Workers:
    """An executor of daemon threads. Python would wait at exit for a `ThreadPoolExecutor`'s, and so for an answer."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name="canter-unity", daemon=True) for _ in range(_THREADS)]
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future:
        future: Future = Future()
        self._jobs.put((future, function, arguments))
        return future

    def _work(self) -> None:
        for future, function, arguments in iter(self._jobs.get, None):
            try:
                future.set_result(function(*arguments))
            except Exception as error:
                future.set_exception(error)

    def stop(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # the garbage collector may close a world from any thread
                thread.join(_STOP_S)


class Server:
    """Puts each call in `inbox`.

    :param port: 0 takes any that is free.
    :param host: None is loopback, on IPv4 and IPv6.
    """

    def __init__(self, port: int, host: str | None, inbox: "queue.SimpleQueue[Call]") -> None:
        self._grpc = grpc = require("grpc", "unity", purpose="talking to Unity")
        hosts, self.port = _free_addresses(host, port)
        self._inbox = inbox
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._is_leaving = False
        self._handler = grpc.unary_unary_rpc_method_handler(self._exchange)
        self._workers = _Workers()
        # With SO_REUSEPORT, which is gRPC's default, two runs would share a port and each other's players.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_MESSAGE)]
        self._server = grpc.server(self._workers, [self], options=options)
        try:
            for each in hosts:
                self._server.add_insecure_port(f"[{each}]:{self.port}" if ":" in each else f"{each}:{self.port}")
        except RuntimeError:
            self._server.start()  # or it would keep the address that it did get
            self.stop()
            raise _in_use(self.port) from None
        self._server.start()

    def service(self, details: Any) -> Any:
        """gRPC asks here who handles a call."""
        if details.method == _OLD_METHOD:
            self._inbox.put(Call(self, None))
        return self._handler if details.method == _METHOD else None

    def _exchange(self, data: bytes, context: Any) -> bytes:
        if not self._turn.acquire(blocking=False):
            context.abort(self._grpc.StatusCode.FAILED_PRECONDITION, "Another player is using this port.")
        try:
            if self._is_leaving:
                return GOODBYE
            self._inbox.put(Call(self, data))
            return self._answers.get()
        finally:
            self._turn.release()

    def answer(self, data: bytes) -> None:
        self._answers.put(data)

    def say_goodbye(self) -> None:
        """To the call that is held, and to any that follows."""
        self._is_leaving = True
        self._answers.put(GOODBYE)

    def stop(self) -> None:
        self.say_goodbye()
        self._server.stop(_STOP_S).wait(2 * _STOP_S)
        self._workers.stop()


def _free_addresses(host: str | None, port: int) -> tuple[list[str], int]:
    """Tries them first, because gRPC does not say why it cannot listen."""
    hosts: list[str] = []
    for each in _LOOPBACK if host is None else [host.strip("[]")]:
        try:
            with socket.socket(socket.AF_INET6 if ":" in each else socket.AF_INET) as probe:
                if os.name == "posix":  # on Windows this would mean taking the port from its owner
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((each, port))
                port = probe.getsockname()[1]
        except (OSError, OverflowError, TypeError) as error:
            code = getattr(error, "errno", None)
            if code == errno.EADDRINUSE or (sys.platform == "win32" and getattr(error, "winerror", 0) == 10048):
                raise _in_use(port) from None
            if host is None and hosts:  # this machine has no IPv6
                continue
            raise UnityError(f"Cannot listen for Unity on {each}, port {port}: {described(error)}.") from None
        hosts.append(each)
    return hosts, port


def _in_use(port: int) -> UnityError:
    return UnityError(
        f"Port {port} is in use, probably by another run or by a world that was not closed. "
        "End that one, or choose another port with --base-port (base_port=; 0 takes any that is free)."
    )

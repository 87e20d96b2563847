"""Connecting to Ray: the user's own session, a cluster at an address, or a private instance on loopback."""

import builtins
import contextlib
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from canter.experiment.errors import RunError, described, shown
from canter.log.optional import require

PRIVATE_RESOURCES = {"TPU": 0}
"""A node that finds a TPU asks its cloud's metadata server about it."""
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, and seek no route to a public DNS server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # a job sees the GPUs, as under the other launchers
    "RAY_enable_worker_prestart": "0",  # no idle process for each CPU
    "RAY_prestart_worker_first_driver": "0",
    "RAY_REDIS_ADDRESS": None,  # these two are meant for some other cluster
    "RAY_GCS_SERVER_PORT": None,
}
_OBJECT_STORE_BYTES = 1 << 29
"""It holds only messages on their way. Ray's default is 30% of the memory."""
_LONGEST_TEMP = 38
"""Ray puts Unix sockets deep inside its folder, and their paths have at most 103 bytes."""
_PORT, _CLIENT_PORT = 6379, 10001
_CONNECT_SECONDS = 5


def load_ray() -> Any:
    return require("ray", "ray", purpose="the ray launcher")


def checked_address(address: str) -> str:
    """`auto`, `host:port` or `ray://host:port`, with the usual port if none is given."""
    text = str(address).strip()
    if text.lower() == "auto":
        return "auto"
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"//{text}")
        if url.hostname and url.scheme in ("", "ray") and not (url.path.strip("/") or url.query or url.username):
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            return f"ray://{host}:{url.port or _CLIENT_PORT}" if url.scheme else f"{host}:{url.port or _PORT}"
    raise RunError(
        f"{shown(address)} is not the address of a Ray cluster. Give HOST:PORT as `ray start` prints it, "
        "ray://HOST:PORT, or auto."
    )


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Nodes that start in this block listen on loopback only, and contact nothing else."""
    from canter.experiment.launch.conditions import set_variable  # with PyTorch

    load_ray()
    from ray._private import node, ray_constants

    replacements = [
        (ray_constants, "ENABLE_RAY_CLUSTER", False),  # it read its variable when it was imported
        # Even with no dashboard and no usage statistics, that process asks three clouds' metadata servers where it is.
        (node.Node, "start_api_server", lambda *_, **__: None),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        for name, value in _VARIABLES.items():
            undo.callback(set_variable, name, os.getenv(name))
            set_variable(name, value)
        yield


@contextlib.contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[Any]:
    """Ray, connected. `cpus` are those of a private instance."""
    from canter.store.state import global_generators_kept

    ray = load_ray()
    if ray.is_initialized():
        _check_is_at(ray, address)
        yield ray
        return
    with contextlib.ExitStack() as stack:
        options = _private_options(stack, cpus) if address is None else {"address": _reachable(address)}
        stack.callback(setattr, builtins, "print", print)  # Ray replaces it when it shows its first message
        stack.callback(_shut_down, ray)
        with on_loopback(), global_generators_kept(), _hooks_kept():  # Ray draws its ports from `random`
            try:
                ray.init(**options, logging_level=logging.ERROR, log_to_driver=False)
            except Exception as error:
                action = "start Ray" if address is None else f"join the Ray cluster at {address}"
                raise RunError(f"Cannot {action}: {described(error)}.{_hint(error)}") from error
        yield ray


def _private_options(stack: contextlib.ExitStack, cpus: int) -> dict[str, Any]:
    prefix = "canter-"
    is_short = len(os.fsencode(os.path.join(tempfile.gettempdir(), f"{prefix}12345678"))) <= _LONGEST_TEMP
    folder = tempfile.mkdtemp(prefix=prefix, dir=None if is_short or sys.platform == "win32" else "/tmp")
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return {
        "address": "local",  # with none, Ray would join whatever RAY_ADDRESS names or `ray start` has left
        "num_cpus": cpus,
        "resources": dict(PRIVATE_RESOURCES),
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": folder,
    }


def _reachable(address: str) -> str:
    """Ray itself would keep trying for minutes."""
    if address != "auto":
        url = urlsplit(address if "://" in address else f"//{address}")
        try:
            socket.create_connection((url.hostname, url.port or _PORT), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise RunError(
                f"No Ray cluster answers at {address} ({described(error)}). Start one with `ray start --head`, "
                "or leave out the address to use this machine."
            ) from error
    return address


def _hint(error: Exception) -> str:
    if "No node info found" in f"{error}{error.__cause__}":
        return " Run this on one of its nodes, or use a ray://HOST:PORT address."
    return ""


def _check_is_at(ray: Any, address: str | None) -> None:
    if address in (None, "auto") or str(address).startswith("ray://"):
        return
    present = ray.get_runtime_context().gcs_address
    asked, actual = (urlsplit(f"//{each}") for each in (address, present))
    if asked.port != actual.port or (asked.hostname not in ("localhost", "127.0.0.1") and not _is_same(asked, actual)):
        raise RunError(
            f"Ray is already connected to {present}, and not to {address}. Leave out the address to use that "
            "cluster, or call ray.shutdown() first."
        )


def _is_same(asked: Any, actual: Any) -> bool:
    with contextlib.suppress(OSError):
        return actual.hostname in {asked.hostname, *(each[4][0] for each in socket.getaddrinfo(asked.hostname, None))}
    return False


@contextlib.contextmanager
def _hooks_kept() -> Iterator[None]:
    """`ray.init` sets a handler for SIGTERM, which would outlast it."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _shut_down(ray: Any) -> None:
    with _hooks_kept():
        ray.shutdown()

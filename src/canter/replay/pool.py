"""The threads that help programs with their large kernels: one set for the process, started when first needed.

OpenMP's threads spin while they wait and hold each other at barriers, so two processes that share cores slow each
other many times over. These offer their core to others, and nobody waits for one that has not begun a task.
`emit.scheduler` has the protocol. A worker enters native code once and stays there, so it never needs the GIL again.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from typing import Any

import numpy as np
import torch

from canter.replay import jit
from canter.replay.emit import scheduler
from canter.replay.emit.scheduler import LINE, MOST_THREADS, POOL_WORDS, Seat, Word
from canter.replay.memory import Slot


def _held_lock() -> int | None:
    """One of CPython's plain locks, which native code can wait for and release without the GIL."""
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
        ("PyThread_acquire_lock", ctypes.pythonapi)
    )
    lock = allocate()
    return lock if lock and acquire(lock, 0) else None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


def _openmp_function(name: str) -> Any:
    """From PyTorch's own OpenMP library; None if it has no such function."""
    try:
        return ctypes.CDLL(torch._C.__file__)[name]  # a search from here covers the libraries that it depends on
    except (OSError, AttributeError):
        return None


def _openmp_functions() -> list[int]:
    """How to run a function on OpenMP's threads; zeros if there is no such interface."""
    functions = [_openmp_function("GOMP_parallel"), _openmp_function("omp_get_thread_num")]
    return [_address(function) if all(functions) else 0 for function in functions]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    def __init__(self) -> None:
        target = jit.host_target()
        self._code, _ = jit.load(scheduler.module_text(target), target)
        self._share = self._code.address(scheduler.SHARE)
        memory = np.zeros(POOL_WORDS + LINE, np.uint64)
        self._words = memory[-memory.ctypes.data // 8 % LINE :][:POOL_WORDS]
        self._words[Word.YIELD] = _address(_yield_function())
        self._words[Word.ACQUIRE_LOCK] = _address(ctypes.pythonapi.PyThread_acquire_lock)
        self._words[Word.RELEASE_LOCK] = _address(ctypes.pythonapi.PyThread_release_lock)
        self._words[[Word.OPENMP_PARALLEL, Word.OPENMP_THREAD]] = _openmp_functions()
        self._seated = 1
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # workers outlive the interpreter's own clean-up

    def connect(self, table: np.ndarray, threads: int, beside_openmp: bool) -> None:
        """Lets the program with this address table use up to so many threads, the calling one included.

        :param beside_openmp: the program also calls operators that leave OpenMP's threads spinning on the other
            cores. A worker would get half of a core at best, so those threads take the tasks instead.
        """
        threads = min(threads, usable_cores(), MOST_THREADS)
        use_openmp = beside_openmp and not _forks and bool(self._words[Word.OPENMP_PARALLEL])
        if not use_openmp:
            self._start_workers(threads)
        table[Slot.SHARE], table[Slot.POOL] = self._share, self._words.ctypes.data
        table[Slot.THREADS], table[Slot.USE_OPENMP] = threads, use_openmp

    def _start_workers(self, threads: int) -> None:
        with _lock:
            for seat in range(self._seated, threads):
                self._seated = seat + 1  # first, so that Ctrl-C may leave a seat empty but never taken twice
                if not (lock := _held_lock()):
                    return
                self._words[Word.SEATS + seat * LINE + Seat.LOCK] = lock
                arguments = self._words.ctypes.data, seat
                worker = threading.Thread(target=self._code.run, args=arguments, name=f"canter-{seat}", daemon=True)
                with contextlib.suppress(RuntimeError):  # at a limit on threads, or at exit: others take its tasks
                    worker.start()

    def forget_threads(self) -> None:
        self._words[Word.BUSY :] = 0
        self._seated = 1


_pool: Pool | None = None
_lock = threading.RLock()
_forks = 0


def shared_pool() -> Pool:
    global _pool
    with _lock:
        _pool = _pool or Pool()
        return _pool


_pause_openmp = None if _openmp_function("__kmpc_fork_call") else _openmp_function("omp_pause_resource_all")
"""Only for GNU's library. LLVM's and Intel's, which have the first function, look after a fork themselves."""
_SOFT_PAUSE = 1


def _before_fork() -> None:
    """Ends this thread's OpenMP helpers, which start again when needed. The child would wait for them for ever."""
    if _pause_openmp:
        _pause_openmp(_SOFT_PAUSE)


def _after_fork() -> None:
    """Only the forking thread lives on."""
    global _lock, _forks
    _lock, _forks = threading.RLock(), _forks + 1
    if _pool is not None:
        _pool.forget_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class Membership:
    """One program's use of the pool. It follows `torch.set_num_threads` from one run to the next."""

    def __init__(self, table: np.ndarray, most_threads: int, beside_openmp: bool) -> None:
        self._pool = shared_pool()
        self._table, self._most_threads, self._beside_openmp = table, most_threads, beside_openmp
        self._connected_for = (0, 0)

    def __call__(self) -> None:
        now = torch.get_num_threads(), _forks
        if now != self._connected_for:
            self._pool.connect(self._table, min(now[0], self._most_threads), self._beside_openmp)
            self._connected_for = now

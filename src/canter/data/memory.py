"""Whether a buffer will fit. Its pages are taken only as it fills, so otherwise a run would be killed hours later."""

import contextlib
import ctypes
import math
import mmap
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from canter.replay.tree import leaves_of

_NEVER_TOO_MUCH = 64 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # named from Python 3.13
_GROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
}
"""The limits of a control group, what it uses, and how much of that is only cached files."""


def available_memory(root: Path = Path("/")) -> int | None:
    """The bytes that this process can still take without swapping, or None where there is no way to tell."""
    rooms = [*_room_in_groups(root), *(kb << 10 for kb in _numbers(root / "proc/meminfo", r"^MemAvailable:\s*(\d+)"))]
    for limit in _numbers(root / "proc/self/limits", r"^Max address space\s*(\d+)"):  # as `ulimit -v` sets it
        rooms.append(limit - (sum(_numbers(root / "proc/self/status", r"^VmSize:\s*(\d+)")) << 10))
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, all physical memory, what is available, ...
        if ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            rooms.append(status[2])
    else:
        with contextlib.suppress(OSError, ValueError):
            if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
                rooms.append(pages * mmap.PAGESIZE)
    return max(min(rooms), 0) if rooms else None


def _room_in_groups(root: Path) -> Iterator[int]:
    """A container, a Slurm job or a systemd unit may have its limit on the process's group or on any above it."""
    groups = _text(root / "proc/self/cgroup")
    for top, place, kind, options in re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .*- (cgroup2?) \S+ (\S+)$", _text(root / "proc/self/mountinfo"), re.MULTILINE
    ):
        ours = re.search(r"^0::(.*)" if kind == "cgroup2" else r"^\d+:(?:\w+,)*memory[\w,]*:(.*)", groups, re.MULTILINE)
        if not ours or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        group, (limits, usage, cached) = PurePosixPath(ours[1]), _GROUP_FILES[kind]
        inside = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
        for folder in (root / place.lstrip("/") / part for part in (inside, *inside.parents)):
            used = sum(_numbers(folder / usage)) - sum(_numbers(folder / "memory.stat", cached))
            yield from (limit - max(used, 0) for name in limits for limit in _numbers(folder / name))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(path: Path, pattern: str = r"^(\d+)$") -> list[int]:
    return [int(number) for number in re.findall(pattern, _text(path), re.MULTILINE)]


def reserve(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.zeros`, even beyond the machine's memory where Linux allows it: a model may never fill its buffer."""
    try:
        return np.zeros(shape, dtype)
    except MemoryError:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                size, flags = math.prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | _NO_RESERVE
                return np.frombuffer(mmap.mmap(-1, size, flags), dtype).reshape(shape)
        raise


def bytes_in(values: Iterable[Any]) -> int:
    """Of the arrays among these values, or in their lists and dicts."""
    arrays = {id(leaf): leaf for leaf in leaves_of(list(values)) if type(leaf) is np.ndarray}
    return sum(array.nbytes for array in arrays.values())


def fits(needed: int) -> bool:
    return needed <= _NEVER_TOO_MUCH or (available := available_memory()) is None or needed <= available


def warn_unless_it_fits(what: str, needed: int, options: str, when: str = "when full") -> None:
    if not fits(needed):
        warnings.warn(_shortage(what, needed, options, when), stacklevel=_first_frame_outside())


@contextlib.contextmanager
def allocating(what: str, needed: int, options: str, when: str = "when full") -> Iterator[None]:
    """Warns first if this much will not fit, and says the same if the block is refused its memory."""
    warn_unless_it_fits(what, needed, options, when)
    try:
        yield
    except MemoryError as error:
        raise MemoryError(_shortage(what, needed, options, when)) from error


@contextlib.contextmanager
def allocating_rollout(buffer: Any) -> Iterator[None]:
    """For the block that first makes a rollout buffer's arrays."""
    what, options = "the rollout buffer", "Lower n_steps or the number of environments, or use smaller observations"
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"There is not enough memory for {what}: {error}. {options}.") from error
    copied = bytes_in([getattr(buffer, "observations", None)]) if buffer.n_envs > 1 else 0  # by `swap_and_flatten`
    warn_unless_it_fits(what, bytes_in(vars(buffer).values()) + copied, options, "during an update")


def _shortage(what: str, needed: int, options: str, when: str) -> str:
    room = "" if (available := available_memory()) is None else f", and {available / 1e9:.2f} GB are available"
    return f"There is not enough memory for {what}: it takes {needed / 1e9:.2f} GB {when}{room}. {options}."


def _first_frame_outside() -> int:
    """The `stacklevel` of the user's line, for a warning from this function's caller."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("canter", "contextlib"):
        level, frame = level + 1, frame.f_back
    return level

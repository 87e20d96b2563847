"""Whether a buffer will fit. Its pages are taken only as it fills, so otherwise a run would be killed hours later."""

import contextlib
import os
import re
import warnings
from pathlib import Path

_NEVER_TOO_MUCH = 64 << 20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int | None:
    """Bytes, or None where there is no way to tell."""
    limits = []
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(OSError):
        limits += [int(kb) << 10 for kb in re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    if not limits:
        with contextlib.suppress(ImportError):
            import psutil  # type: ignore[import-untyped]

            limits.append(psutil.virtual_memory().available)
    return min((limit for limit in limits if limit > 0), default=None)


def warn_unless_it_fits(needed: int, could_halve: bool) -> None:
    if needed > _NEVER_TOO_MUCH and (available := available_memory()) is not None and needed > available:
        advice = ", or pass optimize_memory_usage=True" if could_halve else ""
        warnings.warn(
            f"There is not enough memory for the replay buffer: it takes {needed / 1e9:.2f} GB when full, "
            f"and {available / 1e9:.2f} GB are available. Lower buffer_size{advice}.",
            stacklevel=4,
        )

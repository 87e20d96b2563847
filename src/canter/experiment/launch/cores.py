"""How many cores this process can keep busy."""

import contextlib
import math
from pathlib import Path


def available_cores() -> int:
    """Those that it may run on, or fewer where a container or a scheduler rations their time."""
    from canter.replay.pool import usable_cores  # with PyTorch

    return max(1, round(min(usable_cores(), cpu_quota())))


def cpu_quota(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest limit of this process's control groups and those above them, in cores. Infinite if there is none."""
    quotas = [math.inf]
    with contextlib.suppress(OSError, ValueError):
        for _, controllers, group in (line.split(":", 2) for line in groups.read_text().splitlines()):
            if not controllers or "cpu" in controllers.split(","):
                inner = Path(group.lstrip("/"))
                quotas += [_quota_in(root / controllers / folder) for folder in (inner, *inner.parents)]
    return min(quotas)


def _quota_in(folder: Path) -> float:
    """No limit is written as `max` in version 2 of control groups, and as -1 in version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf

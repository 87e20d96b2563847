"""The one way in which every library is timed."""

import gc
import os
import re
import resource
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import Workload

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Work(NamedTuple):
    """What a library has done so far, by its own counters. None where it has none to read."""

    steps: int
    updates: int | None = None
    """The steps of the optimizer that has taken most."""
    parameters: int | None = None
    """How many numbers the optimizers train."""


class Lap(NamedTuple):
    seconds: float
    speed: float
    updates_per_step: float | None
    parameters: int | None


class Timing(NamedTuple):
    first: float
    """Seconds from the start of the process to the end of the first update."""
    megabytes: float = 0.0
    """The peak at the end of the warm-up, which is the same number of steps for all."""
    speed: float = 0.0
    threads: int = 0
    updates_per_step: float | None = None
    parameters: int | None = None


class Stopwatch:
    """Tells a library how many steps to take, lap after lap, and keeps the result in `timing`.

    :param started: `time.time()` just before this process was started.
    :param seconds: about how long the lap that counts is. With 0, only the first update is timed.
    :param compiles: whether the library may still compile after that. If not, a long enough warm-up counts as a lap.
    """

    timing: Timing

    def __init__(self, workload: Workload, started: float, seconds: float, compiles: bool) -> None:
        self.workload, self.started, self.seconds, self.compiles = workload, started, seconds, compiles

    def laps(self, work: Callable[[], Work], use_threads: Callable[[int], object] | None = None) -> Iterator[int]:
        """With `use_threads`, all cores and one are both timed, and the better counts."""
        workload = self.workload
        yield workload.first
        self.timing = Timing(time.time() - self.started)
        if not self.seconds:
            return
        lap = yield from _lap(workload.warm_up - workload.first, work)
        first, megabytes, counts = self.timing.first, peak_megabytes(), not self.compiles
        for threads in dict.fromkeys([CORES, 1]) if use_threads else [CORES]:
            if use_threads:
                use_threads(threads)
            while not counts or lap.seconds < 0.6 * self.seconds:
                cycles = max(1, round(lap.speed * self.seconds / workload.cycle))
                lap, counts = (yield from _lap(cycles * workload.cycle, work)), True
            if lap.speed > self.timing.speed:
                self.timing = Timing(first, megabytes, lap.speed, threads, lap.updates_per_step, lap.parameters)
            counts = False


def _lap(steps: int, work: Callable[[], Work]) -> Generator[int, None, Lap]:
    before, start = work(), time.perf_counter()
    yield steps
    seconds, after = time.perf_counter() - start, work()
    taken = after.steps - before.steps
    rate = None if after.updates is None or before.updates is None else (after.updates - before.updates) / taken
    return Lap(seconds, taken / seconds, rate, after.parameters)


def peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # Linux's ru_maxrss starts from that of the parent process
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def torch_work(steps: Callable[[], int]) -> Callable[[], Work]:
    """Reads the state of every PyTorch optimizer in the process, whichever library made it."""
    import torch

    optimizers: list[torch.optim.Optimizer] = []

    def work() -> Work:
        if not optimizers:
            optimizers.extend(each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
        states = {weight: state for each in optimizers for weight, state in each.state.items() if state}
        if not states:
            return Work(steps())
        return Work(steps(), max(int(state["step"]) for state in states.values()), sum(map(torch.numel, states)))

    return work

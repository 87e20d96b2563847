"""One library on one workload, in a process of its own. Takes its job as JSON, and writes its result as JSON."""

import importlib
import importlib.metadata
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.proof.libraries import LIBRARIES
from benchmarks.proof.stopwatch import Stopwatch, Work, torch_work
from benchmarks.workloads import Workload, build


def fill(buffer: Any) -> None:
    """Repeats the stored steps until the buffer is full, so that its memory is in use and samples miss the cache."""
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        array, filled = getattr(buffer, name), buffer.pos
        while filled < len(array):
            count = min(filled, len(array) - filled)
            array[filled : filled + count] = array[:count]
            filled += count
    buffer.full = True


def run_torch(library: str, watch: Stopwatch) -> None:
    import torch

    model, callback = build(library, watch.workload)
    use_threads = None if library == "canter" else torch.set_num_threads
    for steps in watch.laps(torch_work(lambda: model.num_timesteps), use_threads):
        model.learn(steps, callback, reset_num_timesteps=False)
        if watch.workload.variant == "full buffer" and not model.replay_buffer.full:
            fill(model.replay_buffer)


def run_sbx(watch: Stopwatch) -> None:
    import jax
    from flax.training.train_state import TrainState

    model, _ = build("sbx", watch.workload)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []

    def states() -> list[TrainState]:
        return [each for each in (vars(model) | vars(model.policy)).values() if isinstance(each, TrainState)]

    def work() -> Work:
        parameters = sum(leaf.size for state in states() for leaf in jax.tree.leaves(state.params))
        return Work(model.num_timesteps, max(int(state.step) for state in states()), parameters)

    def use_cores(count: int) -> None:
        """XLA's thread pool cannot be resized, so its threads are confined."""
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cores[:count])

    for steps in watch.laps(work, use_cores if cores else None):
        model.learn(steps, reset_num_timesteps=False)
        jax.block_until_ready([state.params for state in states()])


def versions(library: str) -> dict[str, str]:
    """Imports the library too, so that no timed process is the first to read its files."""
    importlib.import_module(LIBRARIES[library].module)
    return {package: importlib.metadata.version(package) for package in LIBRARIES[library].packages}


def run(library: str, watch: Stopwatch) -> None:
    if library in ("canter", "sb3"):
        run_torch(LIBRARIES[library].module, watch)
    elif library == "sbx":
        run_sbx(watch)
    else:
        importlib.import_module(f"benchmarks.proof.{library}_trial").run(watch)


def main() -> None:
    job = json.loads(sys.argv[1])
    if "workload" in job:
        compiles = LIBRARIES[job["library"]].compiles
        watch = Stopwatch(Workload(*job["workload"]), job["started"], job["seconds"], compiles)
        run(job["library"], watch)
        result = watch.timing._asdict()
    else:
        result = versions(job["library"])
    Path(job["result"]).write_text(json.dumps(result))
    os._exit(0)  # unloading takes some libraries a second


if __name__ == "__main__":
    main()

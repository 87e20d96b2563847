"""Jobs for the tests, in a module that workers can import."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from canter.envs.watchdog import is_running


@dataclass
class Call:
    function: Callable
    name: str = "job"
    folder: Path | None = None

    def run(self, folder, link):
        return self.function(folder, link)


def run(launcher, *functions, **options):
    jobs = [each if isinstance(each, Call) else Call(each, f"job-{index}") for index, each in enumerate(functions)]
    return launcher.run(jobs, **{"show_progress": False} | options)


def results(launcher, *functions, **options):
    outcomes = run(launcher, *functions, **options)
    assert [each.traceback or each.error for each in outcomes if each.error] == []
    return [each.result for each in outcomes]


def fingerprint(model):
    weights = b"".join(value.numpy().tobytes() for value in model.policy.state_dict().values())
    return hashlib.sha256(weights).hexdigest()


def contents(folder):
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != "lock"]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def wait_for_end(pids, seconds=10):
    wait_for(lambda: not any(map(is_running, pids)), seconds)

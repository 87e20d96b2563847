"""Starts the trials that are not stored yet, each in a new process, and keeps what they measure."""

import hashlib
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.proof.libraries import LIBRARIES
from benchmarks.proof.stopwatch import CORES
from benchmarks.workloads import Workload

ROOT = Path(__file__).parents[2]
_WITHHELD = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "CANTER_BACKEND", "PYTHONDONTWRITEBYTECODE")


class TrialError(Exception):
    """A process ended without a result."""


class Cell(NamedTuple):
    """The medians of a library's rounds on one workload. `Timing` explains the fields."""

    speed: float
    first: float
    first_cached: float | None
    megabytes: float
    updates_per_step: float | None
    parameters: int | None
    rounds: int


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", listing.read_text(), re.MULTILINE)) if listing.exists() else {}
    name = fields.get("model name", platform.processor())
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    return (
        f"{name}, {CORES} {'core' if CORES == 1 else 'cores'}, {platform.system()}, Python {platform.python_version()}"
    )


def _as_run_by(library: str, workload: Workload) -> Workload:
    """A peer steps Gymnasium's own environment where canter steps a tensor one."""
    return workload._replace(variant="") if workload.variant == "tensor" and library != "canter" else workload


class Results:
    """A folder of JSON files, one for each library and workload. A changed workload is measured anew.

    :param peers: a folder with a virtual environment for each peer that needs its own, under the peer's name.
    """

    def __init__(self, folder: Path, peers: Path | None = None, seconds: float = 1.0) -> None:
        self.folder, self.peers, self.seconds = folder, peers, seconds
        self.failures: list[str] = []
        self._present: dict[str, bool] = {}

    def read(self, name: str, default: Any = None) -> Any:
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else default

    def write(self, name: str, value: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{name}.draft"
        draft.write_text(json.dumps(value, indent=1))
        draft.replace(self.folder / f"{name}.json")

    @staticmethod
    def name(library: str, workload: Workload) -> str:
        digest = hashlib.sha256(json.dumps(_as_run_by(library, workload), sort_keys=True).encode()).hexdigest()
        return f"{library}-{workload.algorithm}-{workload.env}-{digest[:8]}"

    def cell(self, library: str, workload: Workload) -> Cell | None:
        rounds = self.read(self.name(library, workload), [])
        if not rounds:
            return None
        columns = ([each[field] for each in rounds if each.get(field) is not None] for field in Cell._fields[:-1])
        return Cell(*(statistics.median(column) if column else None for column in columns), len(rounds))

    def forget(self, library: str, workload: Workload) -> None:
        (self.folder / f"{self.name(library, workload)}.json").unlink(missing_ok=True)

    def measure(self, label: str, library: str, workload: Workload, rounds: int, *, cached: bool = False) -> None:
        """Adds a round if fewer than `rounds` are stored. With `cached`, a second process starts on its cache."""
        name = self.name(library, workload)
        stored = self.read(name, [])
        if len(stored) >= rounds or not self._has(library):
            return
        job, start = {"workload": _as_run_by(library, workload), "seconds": self.seconds}, time.perf_counter()
        try:
            with tempfile.TemporaryDirectory() as cache:
                result = self._start(library, job, cache)
                if cached and LIBRARIES[library].compiles:
                    result["first_cached"] = self._start(library, job | {"seconds": 0}, cache)["first"]
        except TrialError as error:
            self.failures.append(f"{label} in {library}")
            print(f"{label} in {library} failed:\n{error}", flush=True)
            return
        self.write(name, [*stored, job | result])
        print(
            f"{label:20} {library:9} {result['speed']:11,.0f} steps/s ({time.perf_counter() - start:.0f} s)", flush=True
        )

    def setup(self, libraries: list[str]) -> str:
        """A sentence on the machine and versions that the stored figures come from."""
        found = self.read("setup", {})
        versions = (
            ", ".join(f"{name} {version}" for name, version in found[library].items())
            for library in libraries
            if library in found
        )
        return f"Measured on {found.get('processor', 'no machine yet')}, with {'; '.join(versions)}."

    def _has(self, library: str) -> bool:
        if library not in self._present:
            found, machine = self.read("setup", {}), processor()
            if found.setdefault("processor", machine) != machine:
                raise SystemExit(f"{self.folder} has figures from {found['processor']}. Name another with --results.")
            try:
                with tempfile.TemporaryDirectory() as cache:
                    self.write("setup", found | {library: self._start(library, {}, cache)})
                self._present[library] = True
            except TrialError as error:
                print(f"{library} is missing: {str(error).splitlines()[-1]}", flush=True)
                self._present[library] = False
        return self._present[library]

    def _python(self, library: str) -> Path:
        if library in ("canter", "sb3"):
            return Path(sys.executable)
        if self.peers is None:
            raise TrialError("it needs an environment of its own, in the folder that --peers names")
        python = self.peers.absolute() / library / "bin" / "python"
        if not python.exists():
            raise TrialError(f"there is no {python}")
        return python

    def _start(self, library: str, job: dict[str, Any], cache: str) -> dict[str, Any]:
        """Every library keeps what it compiles under `cache`. RLtools does so in the temporary folder."""
        variables = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
        variables |= dict.fromkeys(
            ("CANTER_CACHE_DIR", "JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR", "TMPDIR"), cache
        )
        variables |= {
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PLATFORMS": "cpu",
            "PYTHONPATH": str(ROOT),
        }
        result = Path(cache, "result.json")
        job = job | {"library": library, "result": str(result), "started": time.time()}
        command = [self._python(library), "-m", "benchmarks.proof.trial", json.dumps(job)]
        done = subprocess.run(command, cwd=cache, env=variables, capture_output=True, text=True)
        if done.returncode:
            raise TrialError(done.stderr[-3000:].strip() or f"exit status {done.returncode}")
        return json.loads(result.read_text())

"""Measures the figures of docs/performance.md, and writes its tables and plots: python -m benchmarks.proof [PART ...]

What is stored already is not measured again, so an interrupted run goes on where it stopped. Use an idle machine.
"""

import argparse
import importlib
import subprocess
import sys
from pathlib import Path

from benchmarks.proof import scaling, speed
from benchmarks.proof.libraries import LIBRARIES
from benchmarks.proof.page import rewrite
from benchmarks.proof.results import ROOT, Results, processor
from benchmarks.workloads import WORKLOADS, Workload

PARTS = ("speed", "scaling", "shares", "kernels", "learning")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.proof", description=__doc__)
    rows = [*WORKLOADS, *scaling.WORKLOADS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default")
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows, metavar="ROW", help=", ".join(rows))
    parser.add_argument("--libraries", nargs="+", choices=list(LIBRARIES), default=list(LIBRARIES))
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="holds each peer's environment, under its name")
    parser.add_argument("--rounds", type=int, default=1, help="how many runs a figure is the median of; 0 only writes")
    parser.add_argument("--seconds", type=float, default=1.0, help="about how long a run is timed for")
    parser.add_argument("--again", action="store_true", help="first drop what is stored for the chosen timings")
    parser.add_argument("--results", type=Path, default=ROOT / "runs" / "proof", metavar="FOLDER")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the plots go beside it")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(sorted(unknown))}. There are {', '.join(PARTS)}.")
    if arguments.seconds <= 0:
        parser.error("--seconds must be above 0.")
    if not arguments.page.is_file():
        parser.error(f"there is no page {arguments.page} to write to.")
    return arguments


def measure(results: Results, cells: list[tuple[str, str, Workload]], arguments: argparse.Namespace) -> None:
    """A row's libraries run one after another, so that they meet the same state of the machine."""
    cells = [cell for cell in cells if cell[0] in arguments.rows and cell[1] in arguments.libraries]
    if arguments.again:
        for _, library, workload in cells:
            results.forget(library, workload)
    for rounds in range(1, arguments.rounds + 1):
        for row, library, workload in cells:
            results.measure(row, library, workload, rounds, cached=row in speed.CACHED)


def write_profile(name: str, results: Results, arguments: argparse.Namespace) -> None:
    """`name` is that of a script that prints a table, and of the table's place on the page."""
    if arguments.rounds and (arguments.again or not results.read(name)):
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        text = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
        results.write(name, {"table": text.strip(), "processor": processor()})
    if stored := results.read(name):
        rewrite(arguments.page, name, f"{stored['table']}\n\nMeasured on {stored['processor']}.")


def main() -> None:
    arguments = parse()
    results, page, parts = (
        Results(arguments.results, arguments.peers, arguments.seconds),
        arguments.page,
        arguments.parts or PARTS,
    )
    if "speed" in parts:
        cells = [(row, name, WORKLOADS[row]) for row in WORKLOADS for name in LIBRARIES if row in LIBRARIES[name].rows]
        measure(results, cells, arguments)
        speed.write(results, page)
    if "scaling" in parts:
        cells = [(row, name, workload) for row, workload in scaling.WORKLOADS.items() for name in scaling.COMPARED]
        measure(results, cells, arguments)
        scaling.write(results, page)
    for name in ("shares", "kernels"):
        if name in parts:
            write_profile(name, results, arguments)
    if "learning" in parts:
        zoo = importlib.import_module("benchmarks.zoo")
        rewrite(page, "learning", zoo.section(arguments.results / "learning", page.parent))
    if results.failures:
        raise SystemExit(f"Failed: {', '.join(results.failures)}.")


if __name__ == "__main__":
    main()

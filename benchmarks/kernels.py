"""Where a training step's time goes, kernel by kernel: python -m benchmarks.kernels [WORKLOAD ...] [--list 10]

Each kernel is compiled between two readings of the processor's clock, which add about 20 ns to it. "The rest" is the
environment, Python and calls into ATen. The rate counts only the time of the products, with the activations that they
include. Run it on an idle x86-64 machine.
"""

import argparse
import ctypes
import os
import tempfile
import time
from collections import Counter

import numpy as np
import torch

from benchmarks.workloads import WORKLOADS, build
from canter.replay import emit, jit
from canter.replay.emit.maths import COSTS
from canter.replay.graph import Loop

DEFAULT = ["ppo", "ppo-tensor", "ppo-tensor-256", "a2c", "dqn", "sac", "td3", "tqc", "atari-ppo", "atari-dqn"]
DECLARATION, READ_CLOCK = "declare i64 @llvm.readcyclecounter()", "call i64 @llvm.readcyclecounter()"
tallies: list[tuple[Loop, np.ndarray]] = []
"""For each kernel, its ticks and its calls. The machine code holds these arrays' addresses."""


class TimingWriter(emit._Writer):
    def _call_kernel(self, loop: Loop) -> None:
        tally = np.zeros(2, np.int64)
        tallies.append((loop, tally))
        self.code.declarations.add(DECLARATION)
        start = self._value(READ_CLOCK)
        super()._call_kernel(loop)
        for position, amount in enumerate([self._value(READ_CLOCK) - start, 1]):
            pointer = f"inttoptr (i64 {tally[position:].ctypes.data} to ptr)"
            self.code.store(self.code.load(pointer, torch.int64) + amount, pointer)


def ticks() -> int:
    body = f"%now = {READ_CLOCK}\nstore i64 %now, ptr %out\nret i32 0"
    code, _ = jit.load(f"{DECLARATION}\ndefine i32 @{emit.ENTRY}(ptr %out, i32) {{\n{body}\n}}", jit.host_target())
    now = ctypes.c_int64()
    code.run(ctypes.addressof(now), 0)
    return now.value


def describe(loop: Loop) -> str:
    shape = " x ".join(map(str, loop.shape())) or "scalar"
    kind = f"product of depth {loop.product.left.shape[1]}" if loop.product else f"loop of {len(loop.ops)} operations"
    return ", ".join([shape, kind, *sorted({op.code for op in loop.ops} & COSTS.keys())])


def report(name: str, seconds: float, listed: int) -> None:
    workload, first = WORKLOADS[name], len(tallies)
    with tempfile.TemporaryDirectory() as cache:  # this code is of no use to any other model
        os.environ["CANTER_CACHE_DIR"] = cache
        model, callback = build("canter", workload)
        model.learn(workload.warm_up, callback)
        for _, tally in tallies:
            tally.fill(0)
        steps, length = 0, workload.cycle
        first_tick, start = ticks(), time.perf_counter()
        while (whole := time.perf_counter() - start) < seconds:
            model.learn(length, callback, reset_num_timesteps=False)
            steps, length = steps + length, 2 * length
        tick = whole / (ticks() - first_tick)

    spent: Counter[str] = Counter()
    products = flops = 0.0
    for loop, (count, calls) in tallies[first:]:
        spent[describe(loop)] += count * tick
        if loop.product:
            products, flops = products + count * tick, flops + 2.0 * calls * loop.size * loop.product.left.shape[1]
    native = sum(spent.values())
    shares = " | ".join(f"{part / whole:.0%}" for part in (products, native - products, whole - native))
    print(f"| `{name}` | {whole / steps * 1e6:,.1f} | {shares} | {flops / products / 1e9:.0f} |", flush=True)
    for kernel, part in spent.most_common(listed):
        print(f"    {part / whole:5.1%} {kernel}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=DEFAULT, help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=0.7, help="of training for each, at least")
    parser.add_argument("--list", type=int, default=0, help="how many of the slowest kernels to name")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    emit._Writer = TimingWriter  # type: ignore[misc]
    print("| Workload | µs a step | Products | Other kernels | The rest | Products, GFLOP/s |\n|---|" + "--:|" * 5)
    for name in arguments.workloads:
        report(name, arguments.seconds, arguments.list)


if __name__ == "__main__":
    main()

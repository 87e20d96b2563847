"""How near wide updates come to the hardware, alone and two at once: python benchmarks/update_rate.py [WORKLOAD ...]

An update's rate counts only the multiply-adds of its layers, over the whole time of `model.train`. `torch.mm` gets its
best square size, on all threads. The two take turns, and a row is the median of `--rounds`. Run it on an idle machine.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import canter


class Passes(NamedTuple):
    """How many batches go through one network in a gradient step, on average."""

    network: str
    forward: float
    to_weights: float = 0
    """Backward passes that find the weights' gradients."""
    to_inputs: float = 0
    """Backward passes that only find the inputs'."""


class Workload(NamedTuple):
    algorithm: str
    passes: list[Passes]
    env: str = "Pendulum-v1"
    options: dict[str, Any] = {}


SOFT = [Passes("actor", 2, 1), Passes("critic", 3, 1, 1)]
WORKLOADS = {
    "sac": Workload("SAC", SOFT),
    "td3": Workload("TD3", [Passes("actor", 1.5, 0.5), Passes("critic", 2.25, 1, 0.25)]),
    "tqc": Workload("TQC", SOFT),
    "dqn": Workload(
        "DQN", [Passes("q_net", 2, 1)], "CartPole-v1", {"batch_size": 64, "policy_kwargs": {"net_arch": [256, 256]}}
    ),
    "crossq": Workload("CrossQ", [Passes("actor", 4 / 3, 1 / 3), Passes("critic", 7 / 3, 2, 1 / 3)]),
}
STEPS = 6
"""In one call of `train`: a whole number of any policy delay."""


def flops(model: Any, workload: Workload) -> float:
    total = 0.0
    for name, forward, to_weights, to_inputs in workload.passes:
        layers = [layer for layer in getattr(model.policy, name).modules() if isinstance(layer, torch.nn.Linear)]
        weights = sum(layer.weight.numel() for layer in layers)
        first = sum(layer.weight.numel() for layer in layers if layer.in_features == layers[0].in_features)
        total += weights * (forward + to_inputs) + (2 * weights - first) * to_weights
    return 2 * model.batch_size * total


def seconds(function: Callable[[], object]) -> float:
    """The median of a fifth of a second of calls, once the previous measurement's threads have gone to sleep."""
    time.sleep(0.03)
    times, end = [], time.perf_counter() + 0.2
    while (start := time.perf_counter()) < end:
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def sgemm_rate(size: int) -> float:
    left, right, out = torch.randn(3, size, size)
    return 2 * size**3 / seconds(lambda: torch.mm(left, right, out=out))


def report_rate(name: str, rounds: int) -> None:
    workload = WORKLOADS[name]
    algorithm = getattr(canter, workload.algorithm)
    model = algorithm("MlpPolicy", workload.env, learning_starts=500, backend="replay", seed=0, **workload.options)
    model.learn(500).train(STEPS, model.batch_size)
    work, times, peaks = flops(model, workload), [], []
    for _ in range(rounds):
        times.append(seconds(lambda: model.train(STEPS, model.batch_size)) / STEPS)
        peaks.append(max(map(sgemm_rate, (256, 1024))))
    each, peak = statistics.median(times), statistics.median(peaks)
    rates = f"{work / each / 1e9:.0f} | {peak / 1e9:.0f} | {work / each / peak:.0%}"
    print(f"| {name} | {work / 1e9:.3f} | {each * 1e3:.2f} | {rates} |", flush=True)


def train_when_told(steps: int) -> None:
    model = canter.SAC("MlpPolicy", "Pendulum-v1", seed=0).learn(110)
    print("ready", flush=True)
    for _ in sys.stdin:
        model.learn(steps, reset_num_timesteps=False)
        print("done", flush=True)


def report_two_at_once(steps: int, rounds: int) -> None:
    """Leaves out importing and compiling, which use one core and so would flatter the result."""
    command = [sys.executable, __file__, "--child", "--steps", str(steps)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def wait(*children: Any) -> None:
        if not all(child.stdout.readline() for child in children):
            raise RuntimeError("a training process has ended")

    def run(*children: Any) -> float:
        start = time.perf_counter()
        for child in children:
            print(file=child.stdin, flush=True)
        wait(*children)
        return time.perf_counter() - start

    with subprocess.Popen(command, **pipes) as one, subprocess.Popen(command, **pipes) as two:
        wait(one, two)
        pairs = [(run(one) + run(two), run(one, two)) for _ in range(rounds)]
    in_turn, at_once = map(statistics.median, zip(*pairs))
    print(f"Two SAC trainings of {steps} steps: {in_turn:.2f} s in turn, {at_once:.2f} s at once", end="")
    print(f" ({at_once / in_turn:.2f} times as long)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*WORKLOADS, "two"]
    parser.add_argument("workloads", nargs="*", default=known, help=f"any of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200, help="of each training in `two`")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(known):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    if arguments.child:
        return train_when_told(arguments.steps)
    if names := [name for name in arguments.workloads if name in WORKLOADS]:
        print(f"{torch.get_num_threads()} threads\n")
        print("| update | GFLOP | ms | GFLOP/s | `torch.mm` | share |\n|---|---|---|---|---|---|")
    for name in names:
        report_rate(name, arguments.rounds)
    if "two" in arguments.workloads:
        report_two_at_once(arguments.steps, arguments.rounds)


if __name__ == "__main__":
    main()

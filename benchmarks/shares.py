"""Where a training step's time goes: python -m benchmarks.shares [WORKLOAD ...]

Two timers run beside an ordinary `learn`. One is around each environment's `step` and `reset`, below canter's Monitor.
The other is around each program, with its random numbers and calls into ATen. The rest, less the timers' own cost, is
Python: canter's, and any callback. The ceiling is Stable-Baselines3's time for a step over the environment's alone.
"""

import argparse
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.workloads import WORKLOADS, Workload, build
from canter.envs.lookup import vec_layers
from canter.envs.monitor import Monitor
from canter.replay.program import Program

LEFT_OUT = ("trpo", "ars", "crossq")
STRETCHES, STRETCH_SECONDS, PEER_SECONDS = 5, 0.1, 0.4


class Timer:
    def __init__(self) -> None:
        self.seconds, self.calls = 0.0, 0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            self.calls += 1
            return result

        return timed

    def take(self, cost: "Cost") -> tuple[float, float]:
        """The seconds in the function since this was last asked, and those that timing it has added."""
        seconds, calls, self.seconds, self.calls = self.seconds, self.calls, 0.0, 0
        return seconds - calls * cost.counted, calls * cost.whole


class Cost(NamedTuple):
    """Of timing one call, in seconds."""

    whole: float
    counted: float
    """The part that falls between the two readings of the clock."""


def timing_cost(calls: int = 2000) -> Cost:
    def nothing(_: Any) -> None:
        pass

    def seconds(function: Callable[..., Any]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function(None)
        return (time.perf_counter() - start) / calls

    bare, timers = min(seconds(nothing) for _ in range(9)), [Timer() for _ in range(9)]
    whole = min(seconds(timer.around(nothing)) for timer in timers)
    return Cost(whole - bare, min(timer.seconds for timer in timers) / calls - bare)


@contextlib.contextmanager
def timing(timer: Timer, cls: type, *names: str) -> Iterator[None]:
    """On the class, since canter takes a method that is set on an environment for the user's code, and checks more."""
    with mock.patch.multiple(cls, **{name: timer.around(getattr(cls, name)) for name in names}):
        yield


def steps_for(seconds: float, model: Any, callback: Any, workload: Workload) -> tuple[int, float]:
    """A number of whole cycles that takes at least so long, in steps, and how long it took."""
    steps = workload.cycle
    while True:
        start = time.perf_counter()
        model.learn(steps, callback, reset_num_timesteps=False)
        if (taken := time.perf_counter() - start) >= seconds:
            return steps, taken
        steps *= min(int(1.2 * seconds / taken) + 1, 16)


class Shares(NamedTuple):
    """Seconds for each step."""

    whole: float
    environment: float
    native: float


def measure(workload: Workload, cost: Cost) -> Shares:
    """The median of a few stretches."""
    environment, native, stretches = Timer(), Timer(), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(timing(native, Program, "run"))
        model, callback = build("canter", workload)
        if workload.variant != "tensor":
            env = vec_layers(model.env)[-1].envs[0]
            stack.enter_context(timing(environment, type(env.env if type(env) is Monitor else env), "step", "reset"))
        model.learn(workload.warm_up, callback)
        steps, _ = steps_for(STRETCH_SECONDS, model, callback, workload)
        while len(stretches) < STRETCHES:
            environment.take(cost), native.take(cost)
            compiled, start = model.backend_report().compile_seconds, time.perf_counter()
            model.learn(steps, callback, reset_num_timesteps=False)
            whole = time.perf_counter() - start
            parts, added = zip(environment.take(cost), native.take(cost))
            if model.backend_report().compile_seconds == compiled:
                stretches.append(Shares(*[seconds / steps for seconds in (whole - sum(added), *parts)]))
    return sorted(stretches)[STRETCHES // 2]


def peer_seconds(workload: Workload) -> float:
    """For each step, on Stable-Baselines3's default threads."""
    model, callback = build("stable_baselines3", workload)
    if workload.first > workload.cycle:  # past the steps that come before learning starts
        model.learn(workload.first, callback)
    steps, seconds = steps_for(PEER_SECONDS, model, callback, workload)
    return seconds / steps


def row(name: str, cost: Cost) -> str:
    whole, environment, native = measure(workload := WORKLOADS[name], cost)
    rest = f"{native / whole:.0%} | {1 - (environment + native) / whole:.0%}"
    if workload.variant == "tensor":  # whose steps are a part of the programs
        return f"| `{name}` | {whole * 1e6:,.1f} | - | {rest} | - |"
    ceiling = peer_seconds(workload) / environment
    return f"| `{name}` | {whole * 1e6:,.1f} | {environment / whole:.0%} | {rest} | {ceiling:,.0f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    names = parser.parse_args().names or [name for name in WORKLOADS if name not in LEFT_OUT]
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    cost = timing_cost()
    print("| Workload | µs a step | Environment | Native code and ATen | Python | Ceiling, over SB3 |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        print(row(name, cost), flush=True)


if __name__ == "__main__":
    main()

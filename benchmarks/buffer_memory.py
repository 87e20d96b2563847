"""The memory and time that replay buffers take.

python benchmarks/buffer_memory.py memory [STEPS]   fills an Atari-sized buffer, saves it and loads it (Linux)
python benchmarks/buffer_memory.py time             `add` and `sample`, beside Stable-Baselines3's
python benchmarks/buffer_memory.py checkpoints KIND STEPS   incremental saves of `mujoco`, `prioritised` or `atari`
"""

import itertools
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter import replay
from canter.common import buffers
from canter.common.envs import BitFlippingEnv
from canter.common.vec_env import DummyVecEnv
from canter.data.replay import load_buffer, save_buffer
from canter.data.replay.increments import BufferCheckpoints
from canter.her import HerReplayBuffer

VECTOR, SCREENS = spaces.Box(-1, 1, (17,)), spaces.Box(0, 255, (4, 84, 84), np.uint8)
ACTIONS = spaces.Discrete(4)
EPISODE = 30
"""Steps; about one life of Breakout under random play."""


def step(obs: Any, next_obs: Any, done: bool) -> tuple[Any, ...]:
    return obs, next_obs, np.array([1]), np.ones(1, np.float32), np.array([done]), [{"TimeLimit.truncated": False}]


def vector_steps() -> Iterator[tuple[Any, ...]]:
    states = np.random.default_rng(0).random((EPISODE + 1, 1, 17), np.float32)
    return itertools.cycle([step(states[t], states[t + 1], t == EPISODE - 1) for t in range(EPISODE)])


def screen_steps(transposed: bool = True) -> Iterator[tuple[Any, ...]]:
    """As `VecFrameStack` under `VecTransposeImage` gives them, or contiguous. No two frames in a row are equal."""
    frames = np.random.default_rng(0).integers(0, 256, (1, 84, 84, EPISODE + 4), np.uint8)
    frames[..., :3] = 0
    stacks = [frames[..., t : t + 4].copy().transpose(0, 3, 1, 2) for t in range(EPISODE + 1)]
    stacks = stacks if transposed else [stack.copy() for stack in stacks]
    return itertools.cycle([step(stacks[t], stacks[t + 1], t == EPISODE - 1) for t in range(EPISODE)])


def gigabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def measure_memory(steps: int) -> None:
    before = gigabytes("VmRSS")
    buffer = buffers.ReplayBuffer(steps, SCREENS, ACTIONS, "cpu", frame_stack=4)
    for transition in itertools.islice(screen_steps(transposed=False), steps + steps // 20):
        buffer.add(*transition)
    print(f"{steps:,} steps take {gigabytes('VmRSS') - before:.2f} GB")
    with tempfile.TemporaryDirectory() as folder:
        path, start = Path(folder, "buffer.pkl"), time.perf_counter()
        save_buffer(buffer, path)
        print(f"saved {path.stat().st_size / 1e9:.2f} GB in {time.perf_counter() - start:.1f} s", flush=True)
        del buffer
        start = time.perf_counter()
        load_buffer(path, device="cpu").sample(32)
        print(f"loaded in {time.perf_counter() - start:.1f} s; the peak was {gigabytes('VmHWM') - before:.2f} GB")


def measure_checkpoints(kind: str, steps: int, between: int = 5000) -> None:
    def build() -> Any:
        if kind == "atari":
            return buffers.ReplayBuffer(steps, SCREENS, ACTIONS, "cpu", frame_stack=4)
        observations, actions = spaces.Box(-1, 1, (17,), np.float64), spaces.Box(-1, 1, (6,))  # HalfCheetah's
        return buffers.ReplayBuffer(steps, observations, actions, "cpu", prioritized=kind == "prioritised")

    def add(count: int) -> None:
        for obs, next_obs, action, *rest in itertools.islice(stream, count):
            buffer.add(obs, next_obs, action if kind == "atari" else rng.random((1, 6)), *rest)
        if buffer.prioritized:
            buffer.update_priorities(rng.integers(steps, size=between), rng.random(between))

    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        return time.perf_counter() - start, result

    buffer, rng = build(), np.random.default_rng(0)
    stream = screen_steps(transposed=False) if kind == "atari" else vector_steps()
    add(steps)
    with tempfile.TemporaryDirectory() as name:
        checkpoints, times = BufferCheckpoints(folder := Path(name)), []
        first, data = timed(checkpoints.save, buffer)
        for _ in range(12):
            add(between)
            older, (seconds, data) = data, timed(checkpoints.save, buffer)
            times.append(seconds + timed(checkpoints.prune, [older, data])[0])
        sizes = [path.stat().st_size for path in folder.iterdir()]
        print(
            f"all at once {first:.2f} s; after {between:,} steps {np.median(times):.3f} s, at most {max(times):.3f} s"
        )
        thorough, data = timed(checkpoints.save, buffer, thorough=True)
        print(f"{len(sizes)} files of {sum(sizes) / 1e9:.2f} GB; a thorough save {thorough:.3f} s")
        buffer = build()
        verify, restore = timed(checkpoints.verify, data)[0], timed(checkpoints.restore, buffer, data)[0]
        print(f"verify {verify:.2f} s, restore {restore:.2f} s")


def microseconds(function: Callable[[], Any], calls: int) -> float:
    """The best of five runs."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            function()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return min(times)


def in_a_program(sampler: Any, state: Any, size: int) -> Any:
    batch = sampler.sample(state, size)
    if batch.indices is not None:
        sampler.update_priorities(state, batch.indices, batch.rewards + batch.indices[:, None])
    return tuple(field.flatten()[:: field[0].numel()] for field in batch[:5])  # keeps the gathers, and skips a copy


def time_buffer(buffer: Any, stream: Iterator[tuple[Any, ...]], fill: int, size: int) -> list[float]:
    for transition in itertools.islice(stream, fill):
        buffer.add(*transition)
    figures = [microseconds(lambda: buffer.add(*next(stream)), 600), microseconds(lambda: buffer.sample(size), 100)]
    if isinstance(buffer, buffers.ReplayBuffer) and not isinstance(sampler := buffer.sampler(), str):
        program = replay.Runtime("replay").step("sample", in_a_program, noise=replay.Noise(0))
        figures.append(microseconds(lambda: program(sampler, buffer.sampler_state(), size), 100))
    return figures


def measure_time() -> None:
    from stable_baselines3 import HerReplayBuffer as PeerHer
    from stable_baselines3.common import buffers as peer

    def row(name: str, make: Callable[[Any], Any], steps: Any, fill: int, size: int, compare: bool = True) -> None:
        ours = time_buffer(make(buffers), steps(), fill, size)
        theirs = time_buffer(make(peer), steps(), fill, size) if compare else []
        print(f"{name:28}", *(f"{x:8.1f}" for x in ours), "  SB3" * compare, *(f"{x:8.1f}" for x in theirs), flush=True)

    def screens(module: Any) -> Any:
        return module.ReplayBuffer(10_000, SCREENS, ACTIONS, "cpu", **{"frame_stack": 4} if module is buffers else {})

    def hindsight(module: Any) -> Any:
        cls = HerReplayBuffer if module is buffers else PeerHer
        return cls(100_000, bits.observation_space, ACTIONS, bits, "cpu")

    bits = DummyVecEnv([lambda: BitFlippingEnv(15)])
    goal_steps = [step(bits.reset(), bits.reset(), t == 14) for t in range(15)]
    vector, once = (100_000, VECTOR, ACTIONS, "cpu"), (1, True, False)
    print(f"{'microseconds':28}      add   sample  in a program")
    row("17 floats, batch 256", lambda m: m.ReplayBuffer(*vector), vector_steps, 100_000, 256)
    row("  stored once", lambda m: m.ReplayBuffer(*vector, *once), vector_steps, 100_000, 256)
    row("  3 steps", lambda m: m.NStepReplayBuffer(*vector), vector_steps, 100_000, 256)
    row("  prioritised", lambda m: m.PrioritizedReplayBuffer(*vector), vector_steps, 100_000, 256, compare=False)
    row("4x84x84, batch 32", screens, screen_steps, 10_000, 32)
    row("  from contiguous stacks", screens, lambda: screen_steps(False), 10_000, 32)
    row("HER on 15 bits, batch 256", hindsight, lambda: itertools.cycle(goal_steps), 100_000, 256)
    buffer = buffers.ReplayBuffer(*vector)
    print(
        f"sampler() {microseconds(buffer.sampler, 2000):.1f}, its state {microseconds(buffer.sampler_state, 2000):.1f}"
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["time"]:
        measure_time()
    elif sys.argv[1:2] == ["memory"]:
        measure_memory(int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
    elif sys.argv[1:2] == ["checkpoints"] and len(sys.argv) == 4:
        measure_checkpoints(sys.argv[2], int(sys.argv[3]))
    else:
        sys.exit(__doc__)

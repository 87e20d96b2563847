"""What long and rough use does to a process (Linux). tests/process runs the same checks briefly.

python benchmarks/endurance.py long [STEPS]         memory, threads and files over ten runs of STEPS
python benchmarks/endurance.py many [MODELS]        the same over models, environments and loggers made and dropped
python benchmarks/endurance.py interrupts [ROUNDS]  SIGINT at random moments, each followed by `save` and `learn`
"""

import contextlib
import ctypes
import gc
import io
import itertools
import math
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from canter import DQN, PPO, SAC, HerReplayBuffer, RecurrentPPO
from canter.common.env_util import make_vec_env
from canter.common.logger import configure
from canter.common.vec_env import SubprocVecEnv

KINDS = ("PPO", "RecurrentPPO", "DQN", "SAC+HER")
ROUND = 64
"""Steps in which each of these models updates at least once."""


class Track(gym.Env):
    """Observes its episode's random name and its step, so that a transition shows whether it really happened."""

    observation_space: spaces.Space = spaces.Box(-1, 1, (2,))
    action_space: spaces.Space = spaces.Discrete(2)

    def observe(self) -> Any:
        return np.array([self.name, self.t / 16], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.name, self.t, self.length = self.np_random.random(), 0, self.np_random.integers(3, 12)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.t += 1
        is_over = bool(self.t >= self.length)
        return self.observe(), float(np.sum(action)), is_over and self.t % 2 == 0, is_over and self.t % 2 == 1, {}


class GoalTrack(Track):
    observation_space = spaces.Dict(
        dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Track.observation_space)
    )
    action_space = spaces.Box(-1, 1, (1,))

    def observe(self) -> Any:
        place = super().observe()
        return {"observation": place, "achieved_goal": place, "desired_goal": np.float32([self.name, 1])}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, _: Any) -> np.ndarray:
        return -np.abs(achieved - desired).sum(-1)


def make_model(kind: str, in_workers: bool = False, monitor_dir: Any = None, **options: Any) -> Any:
    workers: Any = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if in_workers else {}
    env = make_vec_env(GoalTrack if kind == "SAC+HER" else Track, 2, 0, monitor_dir=monitor_dir, **workers)
    options = {"seed": 0, "batch_size": 16, "policy_kwargs": {"net_arch": [16]}} | options
    if kind == "RecurrentPPO":
        options["policy_kwargs"] = options["policy_kwargs"] | {"lstm_hidden_size": 8}
        return RecurrentPPO("MlpLstmPolicy", env, n_steps=16, n_epochs=2, **options)
    if kind == "PPO":
        return PPO("MlpPolicy", env, n_steps=16, n_epochs=2, **options)
    options |= {"buffer_size": 400, "learning_starts": 30, "train_freq": 2}
    if kind == "DQN":
        return DQN("MlpPolicy", env, target_update_interval=20, **options)
    return SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options)


def weights(model: Any) -> torch.Tensor:
    return torch.cat([parameter.detach().flatten() for parameter in model.policy.parameters()])


class Footprint(NamedTuple):
    megabytes: float
    threads: int
    files: int
    mappings: int
    objects: int


def footprint() -> Footprint:
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)  # what is free should not count
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    counts = [len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")]
    return Footprint(
        round(resident, 1), *counts, Path("/proc/self/maps").read_text().count("\n"), len(gc.get_objects())
    )


def settings() -> dict[str, Any]:
    """What belongs to the user, and a library must leave as it found it."""
    tiny = np.float32(1e-38)
    return {
        "threads": torch.get_num_threads(),
        "keeps denormals": bool(tiny * np.float32(0.01) > 0),
        "rounding": float(np.float32(1) / np.float32(3)),
        "dtype": torch.get_default_dtype(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "validation": torch.distributions.Distribution._validate_args,
        "numpy errors": np.geterr(),
        "collects garbage": gc.isenabled(),
        "hooks": (sys.gettrace(), sys.getprofile()),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
    }


def live_and_die(kind: str, folder: Path, in_workers: bool, **options: Any) -> None:
    """One model's whole life, with files open. Nothing is closed: the user just lets go of it."""
    model = make_model(kind, in_workers, folder, **options)
    model.set_logger(configure(str(folder), ["csv", "json", "log"]))
    model.learn(ROUND).predict(model.env.reset())
    model.save(folder / "model.zip")


_SENDER = """
import os, select, signal, time
while (order := os.read(0, 64)):
    time.sleep(float(order))
    os.kill(os.getppid(), signal.SIGINT)
    while not select.select([0], [], [], 10)[0]:  # Python drops an exception that is raised in a finaliser
        os.kill(os.getppid(), signal.SIGINT)
    os.read(0, 1)
"""


@contextlib.contextmanager
def interrupter() -> Iterator[Callable[[Callable[[], Any], float], str]]:
    """Gives a function that repeats some work until SIGINT comes after a delay, and returns where it landed."""
    sender = subprocess.Popen([sys.executable, "-S", "-c", _SENDER], bufsize=0, stdin=subprocess.PIPE)
    orders: Any = sender.stdin

    def interrupt(work: Callable[[], Any], delay: float) -> str:
        try:
            orders.write(b"%64f" % delay)
            while True:
                work()
        except KeyboardInterrupt:
            orders.write(b".")
            return traceback.format_exc()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield interrupt
    finally:
        with sender:
            sender.kill()
        signal.signal(signal.SIGINT, previous)


def check_transitions(model: Any) -> None:
    batch = model.replay_buffer.sample(2000)
    before, after = batch.observations, batch.next_observations
    if isinstance(before, dict):
        goal, before, after = before["desired_goal"], before["observation"], after["observation"]
        assert (goal[:, 0] == before[:, 0]).all() and (goal[:, 1] > before[:, 1]).all(), "a goal of another episode"
    assert (after - before == torch.tensor([0, 1 / 16])).all(), "a transition that never happened"


def check_goes_on(model: Any) -> None:
    """It saves, and trains on as fast as before, from experience that is real."""
    before, steps = weights(model), model.num_timesteps
    model.save(file := io.BytesIO())
    file.seek(0)
    assert torch.equal(weights(type(model).load(file)), before), "the saved weights differ"
    model.learn(ROUND, reset_num_timesteps=False)
    assert model.num_timesteps >= steps + ROUND
    assert weights(model).isfinite().all() and not torch.equal(weights(model), before), "it does not learn"
    if hasattr(model, "replay_buffer"):
        check_transitions(model)
    if model.backend != "eager":
        report = model.backend_report()
        assert all(piece.backend == "replay" for piece in report.pieces.values() if piece.recordings), report


def survive_interrupts(kind: str, in_workers: bool, delays: list[float], **options: Any) -> None:
    model = make_model(kind, in_workers, **options)
    with interrupter() as interrupt, contextlib.closing(model.env):
        expected = settings()
        for delay in delays:
            landing = interrupt(partial(model.learn, 100_000, reset_num_timesteps=False), delay)
            try:
                assert settings() == expected, {key: now for key, now in settings().items() if now != expected[key]}
                check_goes_on(model)
            except Exception as error:
                raise AssertionError(f"{kind} does not go on after this:\n{landing}") from error


def measure_long_runs(steps: int) -> None:
    for kind in KINDS:
        model, marks = make_model(kind), []
        for _ in range(10):
            model.learn(steps, reset_num_timesteps=False)
            marks.append(footprint())
        print(f"{kind}\n  after {steps:>9,}: {marks[0]}\n  after {10 * steps:>9,}: {marks[-1]}", flush=True)


def measure_many_models(count: int) -> None:
    """Every tenth has workers, and every tenth a shape of its own, which needs new machine code."""
    with tempfile.TemporaryDirectory() as folder:
        for number, kind in zip(range(1, count + 1), itertools.cycle(KINDS)):
            width = 16 + number // 10 if number % 10 == 3 else 16
            live_and_die(kind, Path(folder), number % 10 == 1, policy_kwargs={"net_arch": [width]})
            if number % max(1, count // 8) == 0:
                print(f"after {number:>4}: {footprint()}", flush=True)


def measure_interrupts(rounds: int) -> None:
    """Each round is a new process, so that its first SIGINT may land in an import, a recording or the compiler."""
    rng, failures, each = random.Random(), 0, 25
    cases = itertools.cycle(itertools.product(("auto", "auto", "eager"), (False, True), KINDS))
    for backend, in_workers, kind in itertools.islice(cases, rounds):
        delays = [math.exp(rng.uniform(-5, 0.5)), *(rng.uniform(0, 0.02) for _ in range(each - 1))]
        work = partial(survive_interrupts, kind, in_workers, delays, backend=backend)
        process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        process.join()
        failures += process.exitcode != 0
    print(f"{rounds} processes, {each} interruptions each: {failures} failed")


if __name__ == "__main__":
    forms = {"long": (measure_long_runs, 100_000), "many": (measure_many_models, 400)}
    forms["interrupts"] = measure_interrupts, 48
    if len(sys.argv) < 2 or sys.argv[1] not in forms:
        sys.exit(__doc__)
    measure, size = forms[sys.argv[1]]
    measure(int(sys.argv[2]) if len(sys.argv) > 2 else size)

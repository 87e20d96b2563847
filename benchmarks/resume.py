"""Whether a killed run ends as if it never had been, and what checkpoints cost.

python benchmarks/resume.py kills [RUN ...] [--kills 10]
python benchmarks/resume.py cost [RUN ...] [--seconds 45]
"""

import argparse
import contextlib
import csv
import multiprocessing
import random
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

import canter
from canter.common.callbacks import EvalCallback
from canter.common.env_util import make_vec_env
from canter.common.envs import BitFlippingEnv
from canter.common.logger import configure
from canter.common.vec_env import VecNormalize
from canter.training.resume import run as resuming

WALL_CLOCK = ("time/fps", "time/time_elapsed", "t")


class Job(NamedTuple):
    algorithm: str
    policy: str
    env: Any
    steps: int
    options: dict[str, Any] = {}
    n_envs: int = 1
    normalize: bool = False
    evaluate: bool = False


def bit_flipping() -> BitFlippingEnv:
    return BitFlippingEnv(8, continuous=True, max_steps=8)


def falling_rate(progress_remaining: float) -> float:
    return 1e-3 * progress_remaining


HINDSIGHT = {"replay_buffer_class": canter.HerReplayBuffer, "buffer_size": 1500}
JOBS = {
    "ppo": Job(
        "PPO", "MlpPolicy", "LunarLander-v3", 40_000, {"n_steps": 256, "learning_rate": falling_rate}, 4, True, True
    ),
    "recurrent-ppo": Job("RecurrentPPO", "MlpLstmPolicy", "CartPole-v1", 6000, {"n_epochs": 4}, 2),
    "dqn": Job("DQN", "MlpPolicy", "CartPole-v1", 100_000, {"buffer_size": 30_000}),
    "sac": Job("SAC", "MlpPolicy", "Hopper-v5", 3000, evaluate=True),
    "sac-her": Job("SAC", "MultiInputPolicy", bit_flipping, 2500, HINDSIGHT),
}


def build(job: Job, folder: Path) -> tuple[Any, Any]:
    """What a user's script does before `learn`, each time that it is started."""

    def environment(n_envs: int, seed: int, monitor_dir: str | None) -> Any:
        env = make_vec_env(job.env, n_envs, seed=seed, monitor_dir=monitor_dir)
        return VecNormalize(env) if job.normalize else env

    env = environment(job.n_envs, 0, str(folder))
    model = getattr(canter, job.algorithm)(job.policy, env, seed=0, device="cpu", **job.options)
    model.set_logger(configure(str(folder), ["csv"]))
    if not job.evaluate:
        return model, None
    return model, EvalCallback(environment(1, 100, None), None, None, 2, job.steps // job.n_envs // 7, verbose=0)


def train(job: Job, folder: Path, every: int | None, progress: Any) -> None:
    model, callback = build(job, folder)

    def report() -> None:
        while True:
            progress.value = model.num_timesteps
            time.sleep(0.002)

    threading.Thread(target=report, daemon=True).start()
    model.learn(job.steps, callback, **({"checkpoint_dir": folder / "run", "checkpoint_every": every} if every else {}))
    model.save(folder / "model.zip")


def outcome(job: Job, folder: Path) -> dict[str, Any]:
    """The weights and optimizer state as bytes, and each log's rows without the wall-clock columns."""
    found: dict[str, Any] = {}
    for part, state in getattr(canter, job.algorithm).load(folder / "model.zip").get_parameters().items():
        leaves = torch.utils._pytree.tree_leaves(state)
        found[part] = [leaf.numpy().tobytes() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    for log in sorted(folder.glob("*.csv")):
        rows = csv.DictReader(line for line in log.read_text().splitlines() if not line.startswith("#"))
        found[log.name] = [{key: value for key, value in row.items() if key not in WALL_CLOCK} for row in rows]
    return found


def with_kills(job: Job, folder: Path, kills: int, context: Any, seed: int = 0) -> tuple[list[int], list[str], int]:
    """The steps at which SIGKILL came, what then differs from a run without checkpoints, and the rows compared."""
    chance, progress, killed_at = random.Random(seed), context.RawValue("q"), []

    def start(name: str, every: int | None) -> Any:
        progress.value = -1
        process = context.Process(target=train, args=(job, folder / name, every, progress))
        process.start()
        return process

    def finish(process: Any) -> None:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"The run ended with status {process.exitcode}.")

    finish(start("whole", None))
    every = job.steps // 40
    for number, step in enumerate(sorted(chance.uniform(0, 0.85 * job.steps) for _ in range(kills))):
        process = start("killed", every)
        while process.is_alive() and progress.value < (0 if number % 4 == 3 else step):  # some while it resumes
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.03))
        if not process.is_alive():
            finish(process)
            break
        process.kill()
        process.join()
        killed_at.append(progress.value)
    finish(start("killed", every))
    whole, killed = outcome(job, folder / "whole"), outcome(job, folder / "killed")
    rows = sum(len(rows) for name, rows in whole.items() if name.endswith(".csv"))
    return killed_at, [name for name in whole | killed if whole.get(name) != killed.get(name)], rows


def cost(job: Job, folder: Path, seconds: float) -> str:
    """The share of a run, at the default interval, that goes on writing checkpoints."""
    usual = {name: value for name, value in job.options.items() if name != "buffer_size"}
    model = build(job._replace(options=usual), folder)[0]
    model.learn(job.steps // 4)
    began = time.perf_counter()
    model.learn(job.steps // 4, reset_num_timesteps=False)
    steps = int(job.steps // 4 / (time.perf_counter() - began) * seconds)
    save, saves = resuming.CheckpointedRun._save, []

    def timed(*args: Any, **kwargs: Any) -> None:
        began = time.perf_counter()
        save(*args, **kwargs)
        saves.append(time.perf_counter() - began)

    with contextlib.ExitStack() as stack:
        resuming.CheckpointedRun._save = timed
        stack.callback(setattr, resuming.CheckpointedRun, "_save", save)
        began = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False, checkpoint_dir=folder / "run")
    whole = time.perf_counter() - began
    longest = f"the longest {max(saves) * 1e3:.0f} ms"
    return f"{steps:,} steps in {whole:.0f} s; {len(saves)} checkpoints, {longest}: {sum(saves) / whole:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "cost"])
    parser.add_argument("runs", nargs="*", metavar="RUN", help=", ".join(JOBS))
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    arguments, failed = parser.parse_args(), False
    for name in arguments.runs or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            if arguments.what == "cost":
                print(f"{name:14} {cost(JOBS[name], Path(folder), arguments.seconds)}", flush=True)
                continue
            context = multiprocessing.get_context("spawn")
            steps, differing, rows = with_kills(JOBS[name], Path(folder), arguments.kills, context, arguments.seed)
        verdict = f"DIFFERENT in {differing}" if differing else f"the same weights, and the same {rows:,} rows"
        print(f"{name:14} killed at steps {steps}: {verdict}", flush=True)
        failed |= bool(differing) or len(steps) < arguments.kills
    raise SystemExit(failed)


if __name__ == "__main__":
    main()

"""Ten seeds of PPO on CartPole beside one on Stable-Baselines3: python benchmarks/seeds.py [tuned] [no-tuned]

Each time is that of a whole command, from the start of its process to the end. canter's begins with an empty code
cache, and includes its checkpoints, evaluations and plot. Stable-Baselines3 only trains, with the settings that canter
recorded, and gets the better of one thread and all threads. Run it on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

ENV = "CartPole-v1"
SHARED = ("n_steps", "batch_size", "n_epochs", "gamma", "gae_lambda", "learning_rate", "clip_range", "ent_coef")
PEER = """
import json, sys
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule

env, steps, n_envs, threads, options = json.loads(sys.argv[1])
torch.set_num_threads(threads)
for name, value in options.items():
    if isinstance(value, str):
        options[name] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
PPO("MlpPolicy", make_vec_env(env, n_envs, 0), seed=0, device="cpu", **options).learn(steps)
"""


def timed(command: list[str], folder: str) -> tuple[float, str]:
    start, variables = time.perf_counter(), os.environ | {"CANTER_CACHE_DIR": os.path.join(folder, "cache")}
    done = subprocess.run([sys.executable, *command], cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start, done.stdout


def ours(settings: str, steps: int, seeds: int) -> tuple[float, dict, str]:
    """Seconds, the settings that were used, and the line with the mean test return."""
    line = f"-m canter train ppo {ENV} --steps {steps} --seeds {seeds} --seed 0 --{settings} --out all"
    with tempfile.TemporaryDirectory() as folder:
        seconds, out = timed(line.split(), folder)
        used = yaml.safe_load(Path(folder, "all", "seed_0", "settings.yml").read_text(encoding="utf-8"))
    return seconds, used, next(" ".join(line.split()) for line in out.splitlines() if "test return" in line)


def peers(used: dict, threads: int) -> float:
    options = {name: used["options"][name] for name in SHARED}
    with tempfile.TemporaryDirectory() as folder:
        return timed(["-c", PEER, json.dumps([ENV, used["steps"], used["n_envs"], threads, options])], folder)[0]


def main() -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=["tuned", "no-tuned"], help="tuned, no-tuned, or both")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=1, help="a time is the median of this many")
    parser.add_argument("--peer-threads", type=int, nargs="+", default=sorted({1, cores}))
    given = parser.parse_args()
    print(f"{cores} cores, {given.steps:,} steps a run")
    is_sooner = True
    for settings in given.settings:
        rounds = [ours(settings, given.steps, given.seeds) for _ in range(given.rounds)]
        seconds, (_, used, score) = statistics.median(each[0] for each in rounds), rounds[0]
        print(f"{settings}: canter, {given.seeds} seeds in {seconds:.1f} s; {score}", flush=True)
        peer = min(statistics.median(peers(used, n) for _ in range(given.rounds)) for n in given.peer_threads)
        print(f"{settings}: Stable-Baselines3, 1 seed in {peer:.1f} s, which is {peer / seconds:.2f} times as long")
        is_sooner &= seconds < peer
    sys.exit(not is_sooner)


if __name__ == "__main__":
    main()

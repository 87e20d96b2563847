"""canter beside Stable-Baselines3 on a GPU: python -m benchmarks.gpu

The aims are 5x on SAC's whole training loop and 3x on PPO's update for Atari, which leaves the emulator out. It exits
with 1 if one is missed or a piece has run eagerly, and with 2 if there is no GPU.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def sac(library: str, device: str, steps: int = 500) -> tuple[Any, Callable[[], object]]:
    model = importlib.import_module(library).SAC("MlpPolicy", "Pendulum-v1", seed=0, device=device).learn(150)
    return model, partial(model.learn, steps, reset_num_timesteps=False)


def atari_update(library: str, device: str, n_steps: int = 128) -> tuple[Any, Callable[[], object]]:
    importlib.import_module("ale_py")
    makers, wrappers = (importlib.import_module(f"{library}.common.{name}") for name in ("env_util", "vec_env"))
    env = wrappers.VecFrameStack(makers.make_atari_env("PongNoFrameskip-v4", 8, seed=0), 4)
    options = {"n_steps": n_steps, "batch_size": 2 * n_steps, "n_epochs": 4, "clip_range": 0.1, "ent_coef": 0.01}
    model = importlib.import_module(library).PPO("CnnPolicy", env, seed=0, device=device, **options).learn(8 * n_steps)
    return model, model.train


AIMS = {"SAC, 500 steps of Pendulum": (sac, 5), "PPO, one update on Pong": (atari_update, 3)}


def seconds(turn: Callable[[], object]) -> float:
    """Each library ends a turn by reading its losses, which waits for the device."""
    start = time.perf_counter()
    turn()
    return time.perf_counter() - start


def compare(device: str, turns: int) -> bool:
    """Prints the table, and says whether all is as it should be."""
    print("| Work | canter, ms | Stable-Baselines3, ms | Speed-up | Aim |\n|---|--:|--:|--:|--:|")
    is_met, reports = True, []
    for name, (build, aim) in AIMS.items():
        (model, ours), (_, theirs) = build("canter", device), build("stable_baselines3", device)
        times = [(seconds(ours), seconds(theirs)) for _ in range(turns + 1)][1:]
        fast, slow = map(statistics.median, zip(*times))
        print(f"| {name} | {fast * 1e3:.1f} | {slow * 1e3:.1f} | {slow / fast:.2f}x | {aim}x |", flush=True)
        reports.append(report := model.backend_report())
        is_met &= slow / fast >= aim and all(piece.backend != "eager" for piece in report.pieces.values())
    print("", *reports, sep="\n")
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        print(f"Nothing was measured: PyTorch {torch.__version__} finds no GPU.", file=sys.stderr)
        raise SystemExit(2)
    print(f"{torch.cuda.get_device_name(arguments.device)}, PyTorch {torch.__version__}\n")
    raise SystemExit(not compare(arguments.device, arguments.turns))


if __name__ == "__main__":
    main()

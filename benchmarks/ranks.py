"""PPO's steps a second on one process and on several ranks, each with the same environments and minibatch size.

python benchmarks/ranks.py --ranks 2
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from canter import PPO, distributed
from canter.common.env_util import make_vec_env

CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "CartPole, defaults": ("CartPole-v1", 1, {}),
    "Acrobot, 8 environments, batch 2,048, 4 epochs": (
        "Acrobot-v1",
        8,
        {"n_steps": 1024, "batch_size": 2048, "n_epochs": 4},
    ),
}
ROLLOUTS = 4


def speed(env_id: str, n_envs: int, options: dict[str, Any]) -> float:
    model = PPO("MlpPolicy", make_vec_env(env_id, n_envs), seed=0, **options).learn(1)  # which compiles
    began = time.perf_counter()
    model.learn(ROLLOUTS * model.n_steps * n_envs * distributed.world_size())
    return model.num_timesteps / (time.perf_counter() - began)


def as_rank(rank: int, size: int, store: Path) -> None:
    torch.set_num_threads(1)  # as under torchrun
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=size)
    if is_first := rank == 0:
        print(f"| PPO | One process | {size} ranks | Ratio |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        shared = speed(*case)
        if is_first:
            with distributed.alone():
                single = speed(*case)
            print(f"| {name} | {single:,.0f} | {shared:,.0f} | {shared / single:.2f} |", flush=True)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    size = parser.parse_args().ranks
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (size, Path(folder, "store")), size)


if __name__ == "__main__":
    main()

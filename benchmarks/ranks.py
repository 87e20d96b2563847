"""PPO's steps a second on one process and on several ranks, each with the same environments and minibatch size.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/ranks.py
"""

import time
from typing import Any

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


def main() -> None:
    size, is_first = distributed.world_size(), distributed.rank() == 0
    if size == 1:
        raise SystemExit(__doc__)
    if is_first:
        print(f"| PPO | One process | {size} ranks | Ratio |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        shared = speed(*case)
        if is_first:
            with distributed.alone():
                single = speed(*case)
            print(f"| {name} | {single:,.0f} | {shared:,.0f} | {shared / single:.2f} |", flush=True)


if __name__ == "__main__":
    main()

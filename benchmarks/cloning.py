"""Whether cloning 10 expert episodes solves CartPole: python -m benchmarks.cloning [--seeds N] [--first-seed N]

For each seed, a PPO expert is trained and recorded, and a new policy is cloned with `pretrain`'s defaults but for the
number of epochs. It is scored on 100 episodes that neither has seen. `--speed` times an epoch instead.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np

from canter import PPO
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.demonstrations import record

TASK, GOAL, EPISODES, EPOCHS = "CartPole-v1", 475, 10, 20
_EXPERT = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}


def by_rule(observation: np.ndarray) -> int:
    """An expert that needs no training."""
    return int(observation @ [0.1, 0.5, 3.0, 1.0] > 0)


def trained_expert(seed: int) -> PPO:
    schedules: dict[str, Any] = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    return PPO("MlpPolicy", make_vec_env(TASK, 8), seed=seed, **_EXPERT, **schedules).learn(100_000)


def mean_return(model: PPO, seed: int, episodes: int, deterministic: bool = True) -> float:
    env = make_vec_env(TASK, min(episodes, 20), seed=seed)
    return float(np.mean(evaluate_policy(model, env, episodes, deterministic, return_episode_rewards=True)[0]))


def clone(seed: int, expert: Any) -> tuple[PPO, float]:
    """Also returns the demonstrations' mean return."""
    demonstrations, model = record(expert, TASK, EPISODES, seed=10_000 + 100 * seed), PPO("MlpPolicy", TASK, seed=seed)
    model.pretrain(demonstrations, EPOCHS)
    return model, float(demonstrations.returns.mean())


def cloned_return(seed: int, evaluations: int = 100) -> float:
    """The short form, with the rule as the expert."""
    return mean_return(clone(seed, by_rule)[0], 50_000 + 100 * seed, evaluations)


def time_epochs() -> None:
    demonstrations = record(by_rule, TASK, EPISODES, seed=0)
    for backend in ("eager", "replay"):
        model = PPO("MlpPolicy", TASK, seed=0, backend=backend)
        model.pretrain(demonstrations, 1)
        began = time.process_time()
        model.pretrain(demonstrations, EPOCHS)
        print(f"{backend}: {(time.process_time() - began) / EPOCHS * 1e3:.1f} ms of CPU for an epoch")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--speed", action="store_true")
    options = parser.parse_args()
    if options.speed:
        time_epochs()
        return 0
    scores = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        model, shown = clone(seed, trained_expert(1000 + seed))
        unseen = 50_000 + 100 * seed
        scores.append(mean_return(model, unseen, 100))
        sampling, later = mean_return(model, unseen, 100, False), mean_return(model.learn(10_000), unseen, 100)
        print(
            f"seed {seed}: expert {shown:.1f}, clone {scores[-1]:.1f}, when sampling {sampling:.1f}, "
            f"after 10,000 steps of PPO {later:.1f}",
            flush=True,
        )
    print(f"{sum(score >= GOAL for score in scores)} of {len(scores)} clones reach {GOAL}")
    return int(min(scores) < GOAL)


if __name__ == "__main__":
    sys.exit(main())

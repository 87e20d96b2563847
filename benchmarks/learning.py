"""Whether the algorithms learn: python benchmarks/learning.py [TASK ...] [--seeds N]

Settings are the defaults or the RL Zoo's. A score is the mean return of deterministic episodes on other seeds.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import canter
from canter.common.callbacks import EvalCallback
from canter.common.env_util import make_vec_env
from canter.common.envs import BitFlippingEnv
from canter.common.evaluation import evaluate_policy
from canter.common.noise import NormalActionNoise

BITS = 15


class Task(NamedTuple):
    algorithm: str
    env: Any
    steps: int
    options: dict[str, Any] = {}
    seeds: int = 5
    evaluate_every: int = 0
    """If set, the score is that of the best evaluation, and not of the last weights."""


def bit_flipping() -> BitFlippingEnv:
    return BitFlippingEnv(BITS, max_steps=BITS)


DQN_CARTPOLE = {
    **{"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000},
    **{"target_update_interval": 10, "train_freq": 256, "gradient_steps": 128},
    **{"exploration_fraction": 0.16, "exploration_final_eps": 0.04, "policy_kwargs": {"net_arch": [256, 256]}},
}
TD3_PENDULUM = {"gamma": 0.98, "buffer_size": 200_000, "learning_starts": 10_000}
TD3_PENDULUM |= {"action_noise": NormalActionNoise(np.zeros(1), np.full(1, 0.1))}
DQN_BITS = {"learning_rate": 1e-3, "gamma": 0.9, "batch_size": 128, "target_update_interval": 200}
DQN_BITS |= {"exploration_final_eps": 0.1, "policy_kwargs": {"net_arch": [256]}}
SMALL = {"learning_rate": 1e-3, "batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
RAINBOW = SMALL | {"learning_starts": 1000, "target_update_interval": 500, "policy_kwargs": {"v_min": 0, "v_max": 100}}
TASKS = {
    "ppo": Task("PPO", "CartPole-v1", 100_000, seeds=10),
    "dqn": Task("DQN", "CartPole-v1", 50_000, DQN_CARTPOLE, evaluate_every=2500),
    "rainbow": Task("Rainbow", "CartPole-v1", 50_000, RAINBOW, evaluate_every=2500),
    "sac-discrete": Task("SAC", "CartPole-v1", 50_000, SMALL, evaluate_every=2500),
    "her": Task("DQN", bit_flipping, 40_000, DQN_BITS | {"replay_buffer_class": canter.HerReplayBuffer}),
    "no-her": Task("DQN", bit_flipping, 40_000, DQN_BITS),
    "sac": Task("SAC", "Pendulum-v1", 20_000, {"learning_rate": 1e-3}),
    "td3": Task("TD3", "Pendulum-v1", 20_000, TD3_PENDULUM),
    "tqc": Task("TQC", "Pendulum-v1", 20_000, {"learning_rate": 1e-3}),
}


def success_rate(model: Any, env: Any, episodes: int) -> float:
    _, lengths = evaluate_policy(model, env, episodes, return_episode_rewards=True, callback=(ends := Ends()))
    return sum(ends.successes) / len(lengths)


class Ends:
    def __init__(self) -> None:
        self.successes: list[bool] = []

    def __call__(self, variables: dict[str, Any], _: dict[str, Any]) -> None:
        if variables["done"]:
            self.successes.append(bool(variables["info"]["is_success"]))


def score(task: Task, seed: int) -> float:
    algorithm: Callable[..., Any] = getattr(canter, task.algorithm)
    policy = "MlpPolicy" if isinstance(task.env, str) else "MultiInputPolicy"
    model = algorithm(policy, make_vec_env(task.env), seed=seed, **task.options)
    trial = make_vec_env(task.env, 4, seed=10_000 + 4 * seed)
    if task.evaluate_every:
        best = EvalCallback(trial, n_eval_episodes=20, eval_freq=task.evaluate_every, verbose=0)
        model.learn(task.steps, best)
        return best.best_mean_reward
    model.learn(task.steps)
    return success_rate(model, trial, 100) if task.env is bit_flipping else evaluate_policy(model, trial, 100)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TASKS):
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    print("| Task | Steps | Median | Each seed |\n|---|--:|--:|---|")
    for name in arguments.names or TASKS:
        task = TASKS[name]
        scores = [score(task, seed) for seed in range(arguments.seeds or task.seeds)]
        digits = 2 if task.env is bit_flipping else 0
        each = ", ".join(f"{value:.{digits}f}" for value in scores)
        print(f"| `{name}` | {task.steps:,} | {statistics.median(scores):.{digits}f} | {each} |", flush=True)


if __name__ == "__main__":
    main()

"""Whether default PPO solves CartPole: python benchmarks/learning.py [--seeds 10] [--steps 100000]"""

import argparse

from canter import PPO
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy

SOLVED = 475
EPISODES = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    solved = 0
    for seed in range(arguments.seeds):
        model = PPO("MlpPolicy", "CartPole-v1", seed=seed).learn(arguments.steps)
        score, _ = evaluate_policy(model, make_vec_env("CartPole-v1", 4, seed=10_000 + 4 * seed), EPISODES)
        solved += score >= SOLVED
        print(f"seed {seed}: mean return {score:.1f} over {EPISODES} deterministic episodes", flush=True)
    print(f"{solved} of {arguments.seeds} seeds reach {SOLVED}")


if __name__ == "__main__":
    main()

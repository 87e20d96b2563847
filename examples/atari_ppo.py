"""Trains PPO on one Atari game with one seed, and scores it: one run of a study that compares libraries.

    python examples/atari_ppo.py Atlantis --seed 1 --steps 1e7

It uses only what Stable-Baselines3 has too. `canter compare` reads the folders that it writes.
"""

import argparse
import json
import statistics
from pathlib import Path

from canter import PPO
from canter.common.env_util import make_atari_env
from canter.common.evaluation import evaluate_policy
from canter.common.logger import configure
from canter.common.torch_layers import NatureCNN
from canter.common.utils import get_linear_fn
from canter.common.vec_env import VecFrameStack

PREPROCESSING = {
    "noop_max": 30,
    "frame_skip": 4,
    "screen_size": 84,
    "terminal_on_life_loss": True,
    "clip_reward": True,
    "action_repeat_probability": 0.0,
}


def count(text: str) -> int:
    """A whole number above 0, which may be written as 1e7."""
    if not (number := float(text)).is_integer() or number < 1:
        raise ValueError(text)
    return int(number)


def parse(args: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train PPO on an Atari game, and score it.")
    parser.add_argument("game", help="a name such as Breakout, or a whole id")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=count, default=10_000_000, help="steps of four frames, over all environments")
    parser.add_argument("--envs", type=count, default=8, help="copies of the game")
    parser.add_argument("--episodes", type=count, default=100, help="whole games to score the agent on")
    parser.add_argument("--out", type=Path, help="by default runs/atari_ppo/ID/seed_SEED")
    options = parser.parse_args(args)
    options.env_id = options.game if "-v" in options.game else f"{options.game}NoFrameskip-v4"
    options.out = options.out or Path("runs", "atari_ppo", options.env_id.replace("/", "-"), f"seed_{options.seed}")
    if (options.out / "progress.csv").exists():
        parser.error(f"{options.out} already holds a run")
    return options


def main(args: list[str] | None = None) -> None:
    options = parse(args)
    games = make_atari_env(
        options.env_id,
        options.envs,
        options.seed,
        monitor_dir=str(options.out),
        wrapper_kwargs=PREPROCESSING,
        env_kwargs={"frameskip": 1},  # or an id such as ALE/Pong-v5 would skip frames twice
    )
    envs = VecFrameStack(games, n_stack=4)
    model = PPO(
        "CnnPolicy",
        envs,
        learning_rate=get_linear_fn(2.5e-4, 0.0, 1.0),
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        clip_range=0.1,
        clip_range_vf=0.1,
        ent_coef=0.01,
        vf_coef=0.5,
        max_grad_norm=float("inf"),
        policy_kwargs={"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 512}},
        seed=options.seed,
    )
    model.set_logger(configure(str(options.out), ["csv"]))
    model.learn(options.steps, progress_bar=True)
    model.save(options.out / "model.zip")

    # The monitors are inside the wrappers, so these are the unclipped scores of whole games.
    scores, _ = evaluate_policy(model, envs, options.episodes, deterministic=False, return_episode_rewards=True)
    mean = statistics.fmean(scores)
    result = {"game": options.env_id, "seed": options.seed, "steps": model.num_timesteps, "mean": mean}
    (options.out / "evaluation.json").write_text(json.dumps(result | {"scores": [float(one) for one in scores]}))
    print(f"{options.env_id}, seed {options.seed}: a mean of {mean:.1f} in {len(scores)} games. See {options.out}")
    envs.close()


if __name__ == "__main__":
    main()

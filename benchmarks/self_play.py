"""Self-play on PettingZoo's tic-tac-toe, from the repository's root: python -m benchmarks.self_play

Each seed trains from nothing, only ever against its own past. Then it plays a random player, in each seat for half of
the games. The exit status is 1 if any seed, taking its likeliest moves, loses 2% of them or more.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pettingzoo.classic.tictactoe.tictactoe import raw_env as tictactoe

from canter import MaskablePPO
from canter.academy import SelfPlayCallback, SelfPlayVecEnv, learn

CONFIG = Path(__file__).parents[1] / "examples" / "academy" / "tictactoe_self_play.yaml"
MOST_LOST = 0.02
COPIES = 32


def by_config(seed: int, config: Any = CONFIG) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return learn(config, tictactoe, verbose=0, seed=seed, num_envs=COPIES, results_dir=folder).models["player"]


def by_callback(seed: int) -> Any:
    options: Any = {"n_steps": 32, "batch_size": 256, "n_epochs": 8, "learning_rate": 3e-3, "ent_coef": 0.1}
    network = {"net_arch": [128, 128], "activation_fn": torch.nn.SiLU}
    model = MaskablePPO("MlpPolicy", SelfPlayVecEnv(tictactoe, COPIES), policy_kwargs=network, seed=seed, **options)
    return model.learn(50_000, SelfPlayCallback(save_steps=5000, swap_steps=200, window=20))


def against_chance(model: Any, games: int, deterministic: bool, seed: int = 0) -> np.ndarray:
    """The results, `[seat, game]`, on the game itself and through none of the code that trained the model."""
    random, results = np.random.default_rng(seed), np.zeros((2, games // 2))
    tables = {(seat, number): tictactoe() for seat, number in np.ndindex(results.shape)}
    for table in tables.values():
        table.reset()
    while tables:
        ours = []
        for (seat, number), table in list(tables.items()):
            if any(table.terminations.values()):
                results[seat, number] = tables.pop((seat, number)).rewards[table.possible_agents[seat]]
            elif table.agent_selection == table.possible_agents[seat]:
                ours.append((table, table.last()[0]))
            else:
                table.step(int(random.choice(np.flatnonzero(table.last()[0]["action_mask"]))))
        if ours:
            boards = np.array([seen["observation"].ravel() for _, seen in ours], np.float32)
            masks = np.array([seen["action_mask"] for _, seen in ours], bool)
            moves, _ = model.policy.predict(boards, deterministic=deterministic, action_masks=masks)
            for (table, _), move in zip(ours, moves.ravel().tolist()):
                table.step(move)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callback", action="store_true", help="train by model.learn, and not by canter learn")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--games", type=int, default=2000)
    args = parser.parse_args()
    print("| Seed | CPU seconds | Won | Lost | Lost, moving first | Lost, moving second | Lost, sampling its moves |")
    print("|--:" * 7 + "|")
    losses = []
    for seed in args.seeds:
        began = time.process_time()
        model = by_callback(seed) if args.callback else by_config(seed)
        seconds = time.process_time() - began
        likeliest, sampled = (against_chance(model, args.games, each, seed) for each in (True, False))
        losses.append(np.mean(likeliest < 0))
        shares = np.mean(likeliest > 0), losses[-1], *np.mean(likeliest < 0, 1), np.mean(sampled < 0)
        print(f"| {seed} | {seconds:.0f} | {' | '.join(f'{share:.2%}' for share in shares)} |", flush=True)
    return int(max(losses) >= MOST_LOST)


if __name__ == "__main__":
    sys.exit(main())

"""`canter eval`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from canter.cli.environment import EnvKwargs, Imports
from canter.cli.output import counted, number, say, say_facts
from canter.cli.parameters import (
    AgentArgument,
    Best,
    Deterministic,
    Env,
    Episodes,
    MaxSteps,
    Seed,
    Statistics,
    Trust,
    optional_count,
)
from canter.experiment.saved import find_saved
from canter.experiment.values import as_count, as_seed, parse_env_kwargs

if TYPE_CHECKING:
    from canter.experiment import playing

LONGEST_EPISODE = 30_000
"""For an environment with no time limit. An Atari game ends by itself after 27,000 steps."""


def evaluate(
    agent: AgentArgument,
    env: Env = None,
    statistics: Statistics = None,
    episodes: Episodes = "10",
    deterministic: Deterministic = True,
    seed: Seed = "0",
    max_steps: MaxSteps = None,
    trust: Trust = False,
    best: Best = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
) -> None:
    """Measure the return of a trained agent."""
    count, first_seed = as_count("--episodes", episodes), as_seed("--seed", seed)
    limit = optional_count("--max-steps", max_steps)
    saved = find_saved(agent, env, statistics, best=best, env_kwargs=parse_env_kwargs(env_kwargs), imports=imports)

    from canter.experiment.playing import open_player

    with open_player(saved, first_seed, trust=trust, max_steps=limit, fallback_limit=LONGEST_EPISODE) as player:
        report(player, player.play(count, deterministic), deterministic)


def report(player: playing.Player, played: playing.Episodes, deterministic: bool) -> None:
    import numpy as np

    returns, lengths = np.array(played.returns), played.lengths
    say(
        f"{type(player.model).__name__} on {player.env_id}, trained for "
        f"{counted(player.model.num_timesteps, 'step')}: {counted(len(returns), 'episode')} "
        f"with {'deterministic' if deterministic else 'sampled'} actions."
    )
    spread = f" +/- {number(returns.std())}, from {number(returns.min())} to {number(returns.max())}"
    facts = {
        "return": number(returns.mean()) + (spread if len(returns) > 1 else ""),
        "length": f"{number(float(np.mean(lengths)))} steps",
    }
    if player.added_limit is not None and (cut := lengths.count(player.added_limit)):
        facts["cut short"] = f"{counted(cut, 'episode')}, at {player.added_limit:,} steps (see --max-steps)"
    say_facts(facts)

"""`canter push`."""

from typing import Annotated

import typer

from canter.cli.environment import EnvKwargs, Imports
from canter.cli.evaluate import LONGEST_EPISODE
from canter.cli.output import say
from canter.cli.parameters import AgentArgument, Best, Deterministic, Env, Episodes, Seed, Statistics, Trust
from canter.experiment.errors import RunError, described
from canter.experiment.saved import find_saved
from canter.experiment.values import as_count, as_seed, parse_env_kwargs


def push(
    agent: AgentArgument,
    repository: Annotated[str, typer.Argument(metavar="OWNER/NAME", help="It is made if it does not exist.")],
    private: Annotated[bool, typer.Option("--private", help="Keep the repository to yourself.")] = False,
    to: Annotated[str, typer.Option(metavar="FORMAT", help="canter, or sb3 for Stable-Baselines3's.")] = "canter",
    env: Env = None,
    statistics: Statistics = None,
    episodes: Episodes = "10",
    deterministic: Deterministic = True,
    seed: Seed = "0",
    trust: Trust = False,
    best: Best = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
) -> None:
    """Evaluate an agent and publish it on the Hugging Face Hub."""
    count, first_seed = as_count("--episodes", episodes), as_seed("--seed", seed)
    saved = find_saved(agent, env, statistics, best=best, env_kwargs=parse_env_kwargs(env_kwargs), imports=imports)

    from canter.experiment.playing import open_player

    with open_player(saved, first_seed, trust=trust, fallback_limit=LONGEST_EPISODE) as player:
        try:
            address = player.model.push_to_hub(
                repository,
                env_id=player.env_id,
                eval_env=player.env,
                n_eval_episodes=count,
                deterministic=deterministic,
                to=to,
                private=private or None,
            )
        except ImportError:
            raise
        except Exception as error:
            raise RunError(f"Cannot push to {repository}: {described(error)}.") from error
    say(f"Pushed as {address}")

"""Loading a run's model with an environment like the one that it was trained in, and playing episodes."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from canter.envs.normalize import VecNormalize
from canter.experiment.algorithms import algorithm_class
from canter.experiment.environments import ATARI_FRAME_SKIP, make_envs, names_a_module, resolve_env, time_limit
from canter.experiment.errors import RunError, described, shown
from canter.experiment.folder import Run
from canter.store.errors import ArchiveError, UntrustedError
from canter.training.evaluation import evaluate_policy

_IF_TRUSTED = "If you trust where the run came from, add --trust."


class Episodes(NamedTuple):
    returns: list[float]
    lengths: list[int]


@dataclass(frozen=True)
class Player:
    model: Any
    env: Any
    added_limit: int | None
    """The steps after which an episode is cut short, if that is not the environment's own limit."""
    frames_a_step: int = 1
    """What the environment's monitor and time limit count on each of the agent's steps."""

    def play(self, episodes: int, deterministic: bool, on_step: Callable[[bool], None] | None = None) -> Episodes:
        """`on_step` is told whether the step ended an episode, in which case the next has already been set up."""
        callback = None if on_step is None else lambda step, _: on_step(bool(step["done"]))
        played: Any = evaluate_policy(
            self.model, self.env, episodes, deterministic, callback=callback, return_episode_rewards=True, warn=False
        )
        return Episodes(played[0], [math.ceil(frames / self.frames_a_step) for frames in played[1]])


@contextlib.contextmanager
def open_player(
    run: Run, seed: int, *, trust: bool = False, max_steps: int | None = None, fallback_limit: int | None = None
) -> Iterator[Player]:
    """The run's model and one environment, both seeded.

    :param trust: let the run import the module that its environment's id names, and its model run code.
    :param max_steps: cut episodes short here, in place of the environment's own limit.
    :param fallback_limit: the limit for an environment that has none, in which a poor policy may never finish.
    """
    if names_a_module(run.settings.env) and not trust:
        raise RunError(f"{run.folder} uses {shown(run.settings.env)}, which imports that module. {_IF_TRUSTED}")
    if not run.model_file.is_file():
        raise RunError(f"{run.folder} has no {run.model_file.name}: it is still training, or was killed.")
    algorithm, env_id = algorithm_class(run.settings.algorithm), resolve_env(run.settings.env)
    limit = max_steps or (None if time_limit(env_id) else fallback_limit)
    frames_a_step = ATARI_FRAME_SKIP if run.settings.atari else 1
    env_kwargs = {"max_episode_steps": limit and limit * frames_a_step}
    with contextlib.closing(make_envs(env_id, 1, seed, atari=run.settings.atari, env_kwargs=env_kwargs)) as env:
        try:
            if run.settings.normalize:
                env = _with_statistics(run, env)
            model = algorithm.load(run.model_file, env, trust=trust, verbose=0)
        except UntrustedError as error:
            raise RunError(f"{error} {_IF_TRUSTED}") from error
        except ArchiveError as error:
            raise RunError(str(error)) from error
        except Exception as error:
            raise RunError(f"Cannot load {run.folder} to play {env_id}: {described(error)}.") from error
        model.set_random_seed(seed)
        yield Player(model, env, limit, frames_a_step)


def _with_statistics(run: Run, env: Any) -> VecNormalize:
    if not run.statistics_file.is_file():
        raise RunError(f"it was trained with normalize, and its {run.statistics_file.name} is missing")
    return VecNormalize.load(run.statistics_file, env)

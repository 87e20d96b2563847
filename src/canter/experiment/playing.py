"""Loading a saved agent with an environment like the one that it was trained in, and playing episodes."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.envs.structure import leaves
from canter.experiment.algorithms import ALGORITHMS, algorithm_class
from canter.experiment.environments import (
    ATARI_FRAME_SKIP,
    ATARI_SHAPE,
    is_atari,
    make_envs,
    names_a_module,
    resolve_env,
    time_limit,
)
from canter.experiment.errors import RunError, described, shown
from canter.experiment.saved import Saved
from canter.store.archive import open_archive
from canter.store.errors import ArchiveError, UntrustedError
from canter.training.evaluation import evaluate_policy
from canter.training.sharing import adopt_statistics, with_statistics
from canter.training.statistics import statistics_unchecked

_IF_TRUSTED = "If you trust where it came from, add --trust."


class Episodes(NamedTuple):
    returns: list[float]
    lengths: list[int]


@dataclass(frozen=True)
class Player:
    model: Any
    env: Any
    env_id: str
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
    saved: Saved, seed: int, *, trust: bool = False, max_steps: int | None = None, fallback_limit: int | None = None
) -> Iterator[Player]:
    """The agent's model and one environment, both seeded.

    :param trust: let a run import the module that its environment's id names, and the model run code.
    :param max_steps: cut episodes short here, in place of the environment's own limit.
    :param fallback_limit: the limit for an environment that has none, in which a poor policy may never finish.
    """
    env_id = _env_id(saved, trust)
    model = load_model(saved, trust=trust)
    limit = max_steps or (None if time_limit(env_id) else fallback_limit)
    atari = _has_atari_wrappers(saved, model, env_id)
    frames_a_step = ATARI_FRAME_SKIP if atari else 1
    env_kwargs = {"max_episode_steps": limit and limit * frames_a_step}
    with contextlib.closing(make_envs(env_id, 1, seed, atari=atari, env_kwargs=env_kwargs)) as env:
        with _explained(f"Cannot load {saved.place} to play {env_id}"):
            env = with_statistics(model, env)
            with statistics_unchecked():  # `load_model` has said what is missing, and rewards are left unscaled
                model.set_env(env)
        model.set_random_seed(seed)
        yield Player(model, env, env_id, limit, frames_a_step)


def load_model(saved: Saved, *, trust: bool = False) -> Any:
    """The model with no environment, and with the statistics that it needs as its `normalization`."""
    if not saved.model_file.is_file():
        raise RunError(f"{saved.place} has no {saved.model_file.name}: it is still training, or was killed.")
    if saved.env is not None and names_a_module(saved.env) and (trust or saved.chosen_env):
        resolve_env(saved.env)  # the module may define the model's classes too
    with _explained(f"Cannot load {saved.place}"):
        algorithm = algorithm_class(saved.run.settings.algorithm if saved.run else _algorithm_in(saved.model_file))
        model = algorithm.load(saved.model_file, trust=trust, verbose=0)
        if saved.chosen_statistics is not None:
            adopt_statistics(model, saved.chosen_statistics)
        elif model.normalization is None and saved.statistics_beside is not None:
            adopt_statistics(model, saved.statistics_beside)
        elif model.normalization is None and saved.run is None:
            _warn_of_unused_statistics(saved.model_file, model._statistics_apart)
    return model


def raw_observation_space(saved: Saved, model: Any, *, trust: bool = False) -> spaces.Space | None:
    """What the agent's environment gives, if it is known and there may be images, whose layout only it can tell."""
    if saved.env is None or all(len(leaf.shape or ()) != 3 for _, leaf in leaves(model.observation_space)):
        return None
    env_id = _env_id(saved, trust)
    with contextlib.closing(make_envs(env_id, 1, 0, atari=_has_atari_wrappers(saved, model, env_id))) as env:
        return env.observation_space


def _env_id(saved: Saved, trust: bool) -> str:
    if saved.env is None:
        raise RunError(f"A model file does not name its environment. Add --env, as in: {saved.place} --env CartPole-v1")
    if saved.chosen_env is None and names_a_module(saved.env) and not trust:
        raise RunError(f"{saved.place} uses {shown(saved.env)}, which imports that module. {_IF_TRUSTED}")
    return resolve_env(saved.env)


def _has_atari_wrappers(saved: Saved, model: Any, env_id: str) -> bool:
    return saved.run.settings.atari if saved.run else is_atari(env_id) and model.observation_space.shape == ATARI_SHAPE


def _algorithm_in(file: Path) -> str:
    """The algorithm that saved a file or, if that was a user's subclass, the nearest of ours that it derives from."""
    with open_archive(file, "model") as archive:
        lineage = archive.read(":algorithm")
    for name in lineage:
        if name in ALGORITHMS.values():
            if name != lineage[0]:
                warnings.warn(
                    f"{file} is from the subclass {shown(lineage[0])}, and acts here as a plain {name}.", stacklevel=2
                )
            return name
    raise RunError(f"it is not from any of canter's algorithms, but from {shown(lineage[0] if lineage else 'another')}")


def _warn_of_unused_statistics(model_file: Path, are_expected: bool) -> None:
    """Stable-Baselines3 keeps them apart, and only the user knows which file goes with which model."""
    nearby = [*model_file.parent.glob("*.pkl"), *model_file.with_suffix("").glob("*.pkl")]  # the second is the Zoo's

    def likeness(file: Path) -> tuple[bool, bool]:
        """A checkpoint NAME_N_steps.zip has NAME_vecnormalize_N_steps.pkl."""
        stem = re.sub(r"_?vec_?normalize", "", file.stem, flags=re.IGNORECASE) or file.parent.name
        return stem == model_file.stem, re.findall(r"\d+", stem) == re.findall(r"\d+", model_file.stem)

    if found := sorted(file for file in nearby if "normalize" in file.name.lower()):
        likeliest = max(found, key=likeness)
        warnings.warn(f"{likeliest} is not being used. If it is this model's, add it with --statistics.", stacklevel=2)
    elif are_expected:
        warnings.warn(f"{model_file} was trained under a VecNormalize. Add its file with --statistics.", stacklevel=2)


@contextlib.contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except UntrustedError as error:
        raise RunError(f"{error} {_IF_TRUSTED}") from error
    except ArchiveError as error:
        raise RunError(str(error)) from error
    except Exception as error:
        raise RunError(f"{failure}: {described(error)}.") from error

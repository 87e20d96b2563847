"""Loading a saved agent with an environment like the one that it was trained in, and playing episodes."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gymnasium import spaces

from canter.envs.atari.limit import USUAL_LIMIT
from canter.envs.masks import mask_size
from canter.envs.structure import leaves
from canter.experiment.algorithms import algorithm_class, saved_class
from canter.experiment.brain_view import BrainView, as_brain_sees, has_brain_networks
from canter.experiment.config.entries import merged
from canter.experiment.environments import bare_id, import_modules, is_atari, resolve_env
from canter.experiment.errors import RunError, described, shown
from canter.experiment.saved import Saved
from canter.experiment.settings import IF_TRUSTED, Settings, check_trusted, needs_trust
from canter.experiment.wrapping import ATARI_SHAPE, Stack, scope_of, time_limit_of, without_window
from canter.store.archive import open_archive
from canter.store.errors import ArchiveError, UntrustedError
from canter.training.evaluation import evaluate_policy
from canter.training.sharing import adopt_statistics, with_statistics
from canter.training.statistics import statistics_unchecked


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

    :param trust: let a run import the modules and run the Python config file that it names, and the model run code.
    :param max_steps: cut episodes short here, in place of the environment's own limit.
    :param fallback_limit: the limit for an environment that has none, in which a poor policy may never finish.
    """
    _check_playable(saved, trust)
    model = load_model(saved, trust=trust)
    stack = _stack(saved, model, trust)
    env_id = stack.settings.env
    outlasts_games = (fallback_limit or 0) * stack.frames_a_step >= USUAL_LIMIT  # and so is not meant to end one
    has_limit = time_limit_of(stack.settings) or (outlasts_games and stack.has_longer_games)
    limit = max_steps or (None if has_limit else fallback_limit)
    explained = partial(_explained, f"Cannot load {saved.place} to play {env_id}")

    def scale(env: Any) -> Any:
        with explained():
            return with_statistics(model, env)

    with contextlib.closing(stack.make(1, seed, scale, max_steps=limit)) as env:
        with (
            explained(),
            statistics_unchecked(),
        ):  # `load_model` has said what is missing, and rewards are left unscaled
            model.set_env(env)
        if stack.outermost and all(env.env_is_wrapped(BrainView)) and mask_size(model.action_space):
            model.use_masking = True  # a brain is always given its masks
        model.set_random_seed(seed)
        yield Player(model, env, env_id, limit, stack.frames_a_step)


def load_model(saved: Saved, *, trust: bool = False) -> Any:
    """The model with no environment, and with the statistics that it needs as its `normalization`."""
    if not saved.model_file.is_file():
        raise RunError(f"{saved.place} has no {saved.model_file.name}: it is still training, or was killed.")
    _load_code(saved, trust)
    with _explained(f"Cannot load {saved.place}"):
        algorithm = algorithm_class(saved.run.settings.algorithm) if saved.run else _algorithm_in(saved.model_file)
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
    _check_playable(saved, trust)
    with contextlib.closing(_stack(saved, model, trust).make(1, 0, lambda env: env)) as env:
        return env.observation_space


def _left_to_trust(saved: Saved, settings: Settings) -> Settings:
    """The run's settings, less what the user has just let in by naming it."""
    chosen = import_modules(saved.imports)
    module = settings.env.rpartition(":")[0]
    env = bare_id(settings.env) if saved.chosen_env or module in chosen else settings.env

    def is_chosen(name: str) -> bool:
        return any(f"{name}.".startswith(f"{one}.") for one in chosen)

    parts: dict[str, Any] = {
        key: [part for part in getattr(settings, key) if not any(map(is_chosen, part))]
        for key in ("env_wrapper", "vec_env_wrapper")
    }
    imports = [name for name in settings.imports if name not in chosen]
    return replace(settings, env=env, imports=imports, callback=[], **parts)


def _check_playable(saved: Saved, trust: bool) -> None:
    if saved.env is None:
        raise RunError(f"A model file does not name its environment. Add --env, as in: {saved.place} --env CartPole-v1")
    if saved.run is not None:
        check_trusted(_left_to_trust(saved, saved.run.settings), saved.place, trust)


def _load_code(saved: Saved, trust: bool) -> None:
    """Whatever may be loaded of the modules and Python config file, since they may define the model's classes too."""
    import_modules(saved.imports)
    if saved.chosen_env is not None and ":" in saved.chosen_env:
        resolve_env(saved.chosen_env)
    if trust and saved.run is not None and needs_trust(saved.run.settings):
        scope_of(replace(saved.run.settings, env=saved.env or ""), trust=True)


def _stack(saved: Saved, model: Any, trust: bool) -> Stack:
    """The run's environment and wrappers, with what the user has chosen in place of its own."""
    env_id = resolve_env(saved.env or "")
    if saved.run is None:
        atari = is_atari(env_id) and model.observation_space.shape == ATARI_SHAPE
        settings = Settings("", env_id, 1, 0, 1, False, {}, {}, atari=atari)
    else:
        settings = replace(saved.run.settings, env=env_id)
    settings = replace(settings, env_kwargs=merged(settings.env_kwargs, saved.env_kwargs, is_exact=True))
    scope = scope_of(settings, trust=trust)
    view = partial(as_brain_sees, model) if saved.run is None and has_brain_networks(model) else None
    return Stack(without_window(settings), scope.letting_in(import_modules(saved.imports)), view)


def _algorithm_in(file: Path) -> Any:
    """The algorithm that saved a file or, if that was a user's subclass, the nearest of ours that it derives from."""
    with open_archive(file, "model") as archive:
        lineage = archive.read(":algorithm")
    for name in lineage:
        if (algorithm := saved_class(name)) is not None:
            if name != lineage[0]:
                warnings.warn(
                    f"{file} is from the subclass {shown(lineage[0])}, and acts here as a plain {name}.", stacklevel=2
                )
            return algorithm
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
        raise RunError(f"{error} {IF_TRUSTED}") from error
    except ArchiveError as error:
        raise RunError(str(error)) from error
    except Exception as error:
        raise RunError(f"{failure}: {described(error)}.") from error

"""Recording demonstrations in any kind of environment (docs/demonstrations.md)."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from canter import demonstrations
from canter.academy.adapters.gymnasium import GymnasiumWorld
from canter.academy.adapters.pettingzoo import PettingZooWorld
from canter.academy.demonstrators import RANDOM, Demonstrator, demonstrator
from canter.academy.player import PlayerBrain
from canter.academy.records import Actions, BrainRecord, BrainSpec, Records, total_rewards
from canter.academy.unity import PlayerStopped
from canter.academy.world import World
from canter.data.collecting.actor import random_actions
from canter.demonstrations import DemonstrationError, Demonstrations, Episode
from canter.demonstrations.fitting import nested_actions
from canter.demonstrations.recording import NAME, Take, check_amounts, collected
from canter.envs.make import make_env
from canter.envs.masks import option_counts
from canter.envs.structure import unstack
from canter.envs.translation import Translator
from canter.errors import RunError
from canter.experiment.errors import suggestion

_MOST_IDLE_STEPS = 100_000


def record(
    actor: Any,
    env: Any,
    n_episodes: int | None = 10,
    *,
    brain: str | None = None,
    others: Mapping[str, Any] | None = None,
    deterministic: bool = True,
    seed: int | None = None,
    max_steps: int | None = None,
    on_episode: Callable[[Episode], Any] | None = None,
) -> Demonstrations:
    """`canter.demonstrations.record`, for worlds too, and for models that are still in their files.

    In a world, each episode is one agent's, and those recorded are the first to begin.

    :param actor: a model, its file or an ONNX file, a function, a `Keyboard` or "random". None records an Academy's
        brain that decides by itself, such as a `PlayerBrain` or a `HeuristicBrain`.
    :param env: an Academy, a `UnityWorld`, a PettingZoo environment, or a Gymnasium id, environment or VecEnv.
    :param brain: the one to record, where there are several.
    :param others: an actor for each other brain that is controlled, by name.
    """
    check_amounts(n_episodes, max_steps)
    options: dict[str, Any] = {"deterministic": deterministic, "seed": seed, "max_steps": max_steps}
    options["on_episode"] = on_episode
    if isinstance(env, World):
        return _in_world(actor, env, n_episodes, brain, dict(others or {}), **options)
    if callable(getattr(env, "observation_space", None)):
        return _in_world(actor, PettingZooWorld(env), n_episodes, brain, dict(others or {}), **options)
    if brain is not None or others:
        raise RunError("A Gymnasium environment has one agent, so there is no brain to name.")
    if actor is None:
        raise RunError("Nothing decides in this environment. Name a model, a heuristic or some keys.")
    with contextlib.ExitStack() as opened:
        if isinstance(env, str):
            opened.callback((env := make_env(env)).close)
        actor, is_a_brain = _for_gymnasium(actor, env, seed)
        if not is_a_brain:
            return demonstrations.record(actor, env, n_episodes, **options)
        recorded = _in_world(actor, GymnasiumWorld(env), n_episodes, None, {}, **options)
        return recorded.fitted(env.observation_space, env.action_space, owner="its environment")


def _for_gymnasium(actor: Any, env: Any, seed: int | None) -> tuple[Any, bool]:
    """Something that acts, and whether it does so in a brain's layout, as what `canter learn` trains does."""
    if isinstance(actor, str) and actor == RANDOM:
        env.action_space.seed(seed)
        return lambda _, mask=None: _sample(env.action_space, mask), False
    if isinstance(actor, str | os.PathLike):
        if (path := Path(actor).expanduser()).suffix.lower() == ".onnx":
            return _from_onnx(path, env)
        from canter.experiment.playing import load_model
        from canter.experiment.saved import find_saved

        actor = load_model(find_saved(os.fspath(actor)))
    if not (hasattr(actor, "predict") and hasattr(actor, "action_space") and isinstance(env, gym.Env)):
        return actor, False
    spec = Translator(env.observation_space, env.action_space).spec
    return actor, (actor.observation_space, actor.action_space) == (spec.observation_space, spec.action_space)


def _sample(space: Any, mask: np.ndarray | None) -> Any:
    masks = None if mask is None or not option_counts(space) else mask[None]
    return unstack(space, random_actions(space, 1, masks), 1)[0]


def _from_onnx(path: Path, env: Any) -> tuple[Any, bool]:
    from canter.academy.inference import open_session
    from canter.export.running import OnnxPolicy

    session = open_session(path, None)
    if any(output.name == "version_number" for output in session.get_outputs()):
        if not isinstance(env, gym.Env):
            raise RunError(f"{path} was made for Unity, and plays a world or one Gymnasium environment.")
        return path, True
    return OnnxPolicy(session, path, env.observation_space, env.action_space), False


def _in_world(
    actor: Any,
    world: World,
    n_episodes: int | None,
    brain: str | None,
    others: dict[str, Any],
    deterministic: bool,
    seed: int | None,
    max_steps: int | None,
    on_episode: Callable[[Episode], Any] | None,
) -> Demonstrations:
    records = world.reset(seed=seed)
    brain = _chosen(world, brain, actor, others)
    _show_if_played(world)
    actors = others if actor is None else {**others, brain: actor}
    cast = _Cast(world, actors, deterministic, seed)

    def gather(episodes: list[Episode]) -> Demonstrations:
        if (spec := world.specs.get(brain)) is None:
            raise DemonstrationError(f"The world has never named a brain {brain}.")
        return Demonstrations(spec.observation_space, spec.action_space, episodes, name=NAME, layout="brain")

    return collected(_play(world, records, brain, cast, n_episodes, max_steps), gather, on_episode, PlayerStopped)


def _chosen(world: World, brain: str | None, actor: Any, others: Mapping[str, Any]) -> str:
    """Only a Unity scene can have brains that it has not named yet."""
    names, is_complete = list(world.specs), not hasattr(world, "lockstep")
    for name in [*others, *([] if brain is None else [brain])]:
        if name not in names and is_complete:
            raise RunError(f"There is no brain {name}. {suggestion(name, names)}")
        if name in others and (name == brain or not world.is_controlled(name)):
            raise RunError(f"{name} is being recorded or decides by itself, so it cannot be among the others.")
    if brain is None:
        fitting = [name for name in names if world.is_controlled(name) == (actor is not None) and name not in others]
        if len(fitting) > 1:
            raise RunError(f"Name the brain to record, one of {', '.join(fitting)}.")
        if not (fitting or names):
            raise RunError("No agent has asked for a decision yet. Name the brain to record.")
        brain = (fitting or names)[0]
    if world.is_controlled(brain) and actor is None:
        raise RunError(f"Nothing decides for {brain}. Name a model, a heuristic or some keys.")
    if not world.is_controlled(brain) and actor is not None:
        raise RunError(f"{brain} decides by itself, so record it with no model, heuristic or keys.")
    return brain


def _show_if_played(world: Any) -> None:
    brains = world.broadcast_hub.brains.values() if hasattr(world, "broadcast_hub") else ()
    if any(isinstance(each, PlayerBrain) for each in brains) and world._academy_state.window is None:
        world.show()


class _Cast:
    """Answers for every controlled brain."""

    def __init__(self, world: World, actors: Mapping[str, Any], deterministic: bool, seed: int | None) -> None:
        self._world, self._actors, self._deterministic, self._seed = world, actors, deterministic, seed
        self._made: dict[str, Demonstrator] = {}

    def answer(self, records: Records) -> dict[str, Actions]:
        answers = {}
        for name, told in records.items():
            is_asked = len(told.decisions.ids) > 0
            if not self._world.is_controlled(name) or not (is_asked or name in self._made):
                continue
            if name not in self._actors:
                raise RunError(
                    f"Nothing decides for {name}. Give it a model or {RANDOM}, with `others` or --other {name}=..."
                )
            if name not in self._made:
                seed = None if self._seed is None else self._seed + len(self._made)
                self._made[name] = demonstrator(self._actors[name], self._world, name, self._deterministic, seed)
            actions = self._made[name](told)
            if is_asked:
                answers[name] = actions
        return answers


def _play(
    world: World, records: Records, brain: str, cast: _Cast, n_episodes: int | None, max_steps: int | None
) -> Iterator[Episode]:
    follower, idle = _Follower(n_episodes, max_steps), 0
    while True:
        if (told := records.get(brain)) is not None:
            yield from follower.outcomes(world.specs[brain], told)
        if follower.is_finished:
            yield from follower.unfinished(world.specs[brain])
            return
        answers = cast.answer(records)
        if told is not None and len(told.decisions.ids):
            follower.choices(world.specs[brain], told, answers.get(brain, told.decisions.actions))
            idle = 0
        elif (idle := idle + 1) > _MOST_IDLE_STEPS:
            raise RunError(f"No agent of {brain} has shown a decision in {_MOST_IDLE_STEPS:,} steps of the world.")
        records = world.step(answers)


class _Follower:
    """Follows one brain's agents. A step is whole once the agent's next row has told what it earned."""

    def __init__(self, n_episodes: int | None, max_steps: int | None) -> None:
        self._to_begin, self._steps_left = n_episodes or 2**62, max_steps or 2**62
        self._takes: dict[int, Take] = {}
        self._pending: dict[int, tuple[Any, Any, np.ndarray | None]] = {}
        self._latest: dict[int, Any] = {}
        self._passed_over: set[int] = set()
        """Agents in the middle of an episode that is not being recorded."""

    @property
    def is_finished(self) -> bool:
        return not (self._steps_left and (self._to_begin or self._takes))

    def outcomes(self, spec: BrainSpec, told: BrainRecord) -> Iterator[Episode]:
        for agent in told.lost:
            self._passed_over.discard(agent)
            self._pending.pop(agent, None)
            self._to_begin += self._takes.pop(agent, None) is not None
        self._passed_over.difference_update(told.endings.ids.tolist())
        for rows in (told.endings, told.decisions):
            rewards = total_rewards(rows)
            for row, agent in enumerate(rows.ids.tolist()):
                if agent not in self._pending or not self._steps_left:
                    continue
                observation, action, mask = self._pending.pop(agent)
                self._takes[agent].add(observation, action, float(rewards[row]), mask)
                self._latest[agent] = _row(spec, rows.observations, row)
                self._steps_left -= 1
                if rows is told.endings:
                    yield self._finished(spec, agent, not told.endings.truncated[row])

    def choices(self, spec: BrainSpec, told: BrainRecord, actions: Any) -> None:
        decisions = told.decisions
        for row, agent in enumerate(decisions.ids.tolist()):
            if agent not in self._takes:
                if not self._to_begin or agent in self._passed_over:
                    self._passed_over.add(agent)
                    continue
                self._takes[agent], self._to_begin = Take(), self._to_begin - 1
            parts = [None if values is None else np.array(values[row]) for values in actions[:2]]
            mask = None if decisions.masks is None else decisions.masks[row].copy()
            action = nested_actions(spec, Actions(parts[0], parts[1]))
            self._pending[agent] = _row(spec, decisions.observations, row), action, mask

    def unfinished(self, spec: BrainSpec) -> list[Episode]:
        return [self._finished(spec, agent, False) for agent, take in list(self._takes.items()) if take.rewards]

    def _finished(self, spec: BrainSpec, agent: int, terminated: bool) -> Episode:
        last = self._latest.pop(agent)
        return self._takes.pop(agent).finished(last, terminated, spec.observation_space, spec.action_space)


def _row(spec: BrainSpec, observations: tuple[np.ndarray, ...], row: int) -> Any:
    return spec.as_observation(tuple(values[row].copy() for values in observations))

"""Whoever chooses a brain's actions while a world is recorded."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.academy.actions import checked_actions, random_actions
from canter.academy.keyboard import Keyboard
from canter.academy.player import PlayerBrain
from canter.academy.records import Actions, BrainRecord, BrainSpec
from canter.academy.world import World
from canter.demonstrations.fitting import brain_actions
from canter.demonstrations.recording import choices_of
from canter.errors import RunError, shown

RANDOM = "random"
Demonstrator = Callable[[BrainRecord], Actions]
"""It is shown every record of its brain that has decisions or endings."""


def demonstrator(actor: Any, world: World, brain: str, deterministic: bool, seed: int | None) -> Demonstrator:
    spec = world.specs[brain]
    if isinstance(actor, str) and actor == RANDOM:
        rng = np.random.default_rng(seed)
        return lambda record: random_actions(spec, record.decisions, rng)
    if isinstance(actor, Keyboard):
        return _person(actor, world, brain)
    if isinstance(actor, str | os.PathLike) or hasattr(actor, "predict"):
        from canter.academy import inference

        load: Any = inference.decider_for if hasattr(actor, "predict") else inference.load_decider
        return _Remembering(load(actor, spec, deterministic=deterministic, seed=seed))
    if not callable(actor):
        raise RunError(f"{brain} needs a model, its file, a function, a Keyboard or {RANDOM!r}, not {shown(actor)}.")
    return _rule(actor, spec, brain)


def _rule(function: Callable[..., Any], spec: BrainSpec, brain: str) -> Demonstrator:
    choose = choices_of(function, spec.observation_space, spec.action_space)

    def decide(record: BrainRecord) -> Actions:
        decisions = record.decisions
        if not len(decisions.ids):
            return Actions()
        seen = spec.as_observation(tuple(values.copy() for values in decisions.observations))
        chosen = choose(seen, decisions.masks, len(decisions.ids))
        return checked_actions(brain_actions(spec, chosen), decisions, spec, brain)

    return decide


def _person(keyboard: Keyboard, world: Any, brain: str) -> Demonstrator:
    if not getattr(world, "can_render", False):
        raise RunError(
            "A person can play a Gymnasium environment, or an Academy that has a render method. In Unity, use its "
            "own Demonstration Recorder: canter reads those files."
        )
    if keyboard.idle is not None or keyboard.wait:
        raise RunError("An idle action, and waiting for a key, are for a Gymnasium environment.")
    player = PlayerBrain(brain, keys=keyboard.keys, like=world.broadcast_hub[brain])
    player.restart(None)
    world.show(keyboard.fps * world.fixed_delta_time if keyboard.fps else 1.0)
    return lambda record: player.choose(record.decisions, list(record.decisions.ids))


class _Remembering:
    """A trained model, with a memory for each agent."""

    def __init__(self, decider: Any) -> None:
        self._decider = decider
        self._memories: dict[int, np.ndarray] = {}

    def __call__(self, record: BrainRecord) -> Actions:
        for agent in (*record.endings.ids.tolist(), *record.lost):
            self._memories.pop(agent, None)
        decisions, memory = record.decisions, None
        agents, size = decisions.ids.tolist(), self._decider.memory_size
        if size and agents:
            memory = np.stack([self._memories.get(agent, np.zeros(size, np.float32)) for agent in agents])
        actions, memory = self._decider.decide(decisions.observations, decisions.masks, memory)
        if size:
            self._memories.update(zip(agents, memory))
        return actions

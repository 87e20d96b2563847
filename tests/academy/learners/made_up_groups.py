"""An MA-POCA learner, and the segments that it gets from groups of agents that see noise and come and go."""

from collections import defaultdict

import numpy as np

from canter.academy.learners.poca import POCALearner
from canter.academy.records import BrainRecord, Decisions, Endings
from canter.academy.settings.schema import (
    BehaviorSettings,
    MemorySettings,
    NetworkSettings,
    PPOSettings,
    SignalSettings,
)
from canter.academy.training.experience import Experience
from tests.academy.learners.made_up import GAMMA, MEMORY, SPECS, STRENGTH, WINDOW, sensed


def poca_for(kind, *, memory=False, backend="eager", seed=0, network=None, signals=None, **hyperparameters):
    """What it reports is in its `reported`."""
    usual = dict(batch_size=16, buffer_size=50, num_epoch=2, learning_rate=0.01, beta=0.1, epsilon=0.15, lambd=0.8)
    remembers = MemorySettings(WINDOW, MEMORY) if memory else None
    settings = BehaviorSettings(
        trainer_type="poca",
        hyperparameters=PPOSettings(**usual | hyperparameters),
        network_settings=NetworkSettings(**dict(hidden_units=8, memory=remembers) | (network or {})),
        reward_signals={"extrinsic": SignalSettings(GAMMA, STRENGTH)} | (signals or {}),
        max_steps=400,
    )
    reported = defaultdict(list)
    spec = SPECS.get(kind, kind)
    learner = POCALearner(spec, settings, lambda tag, value: reported[tag].append(value), seed, backend=backend)
    learner.reported = reported
    return learner


def group_segments(learner, size=4, horizon=6, seed=0):
    """Without end, from two groups that begin with `size` agents."""
    generator, spec = np.random.default_rng(seed), learner.spec
    experience = Experience(spec, horizon, learner.memory_size, with_mates=True)
    groups, is_in = np.repeat([1, 2], size), np.zeros(2 * size, bool)
    while True:
        is_over = generator.random(3) < 0.08
        ends = is_in & ((generator.random(2 * size) < 0.15) | is_over[groups])
        is_in &= ~ends
        is_empty = np.bincount(groups, is_in) == 0
        is_in |= is_empty[groups] | (generator.random(2 * size) < 0.1)
        shared, ended, asking = np.float32(generator.normal(size=3)), np.flatnonzero(ends), np.flatnonzero(is_in)
        rewards = [np.float32(generator.normal(size=len(ids))) for ids in (ended, asking)]
        last, truncated = sensed(spec, generator, len(ended))[0], generator.random(len(ended)) < 0.25
        endings = Endings(ended, last, rewards[0], truncated, None, groups[ended], shared[groups[ended]])
        seen, masks = sensed(spec, generator, len(asking))
        decisions = Decisions(asking, seen, rewards[1], masks, None, groups[asking], shared[groups[asking]])
        experience.add(BrainRecord(decisions, endings))
        experience.note(learner.decide(seen, masks, experience.memory()))
        if (harvest := experience.harvest()) is not None:
            yield from harvest.segments


def teach(learner, updates, segments=None):
    """Returns the segments that it took."""
    taken, segments = [], segments or group_segments(learner)
    updates += len(learner.reported["Losses/Value Loss"])
    while len(learner.reported["Losses/Value Loss"]) < updates:
        taken.append(next(segments))
        learner.take(taken[-1])
        learner.update(learner.model.num_timesteps / learner.settings.max_steps)
    return taken

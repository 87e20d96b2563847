"""A PPO learner, and segments of noise on which it has acted."""

from collections import defaultdict

import numpy as np

from canter.academy.learners.base import Segment
from canter.academy.learners.ppo import PPOLearner
from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings.schema import (
    BehaviorSettings,
    MemorySettings,
    NetworkSettings,
    PPOSettings,
    SignalSettings,
)

SPECS = {
    "continuous": BrainSpec((ObservationSpec((5,)),), 3),
    "branched": BrainSpec((ObservationSpec((5,)),), 0, (3, 2)),
    "hybrid": BrainSpec((ObservationSpec((3,)), ObservationSpec((2,))), 2, (3, 2)),
}
GAMMA, STRENGTH, WINDOW, MEMORY = 0.9, 1.5, 4, 8


def learner_for(kind, *, memory=False, backend="eager", seed=0, network=None, **hyperparameters):
    """What it reports is in its `reported`."""
    usual = dict(batch_size=16, buffer_size=50, num_epoch=2, learning_rate=0.01, beta=0.1, epsilon=0.15, lambd=0.8)
    remembers = MemorySettings(WINDOW, MEMORY) if memory else None
    settings = BehaviorSettings(
        hyperparameters=PPOSettings(**usual | hyperparameters),
        network_settings=NetworkSettings(**dict(hidden_units=8, memory=remembers) | (network or {})),
        reward_signals={"extrinsic": SignalSettings(GAMMA, STRENGTH)},
        max_steps=400,
    )
    reported = defaultdict(list)
    spec = SPECS.get(kind, kind)
    learner = PPOLearner(spec, settings, lambda tag, value: reported[tag].append(value), seed, backend=backend)
    learner.reported = reported
    return learner


def sensed(spec, generator, rows):
    """Observations, and masks that leave an option in each branch."""
    observations = tuple(generator.normal(1, 2, (rows, *each.shape)).astype(each.dtype) for each in spec.observations)
    blocks = [generator.random((rows, size)) < 0.6 for size in spec.branches]
    for block in blocks:
        block[np.arange(rows), generator.integers(block.shape[1], size=rows)] = True
    return observations, np.concatenate(blocks, 1) if blocks else None


def segments(learner, agents=3, longest=9, endings=("goes on", "terminated", "truncated"), seed=0):
    """Without end. Each is acted out, by the weights of the moment, when it is asked for."""
    generator, spec, going = np.random.default_rng(seed), learner.spec, {}
    while True:
        agent, steps = int(generator.integers(agents)), int(generator.integers(1, longest + 1))
        ending, (observations, masks) = generator.choice(endings), sensed(spec, generator, steps + 1)
        memories = [np.zeros((1, learner.memory_size), np.float32)]
        if (before := going.pop(agent, None)) is not None:
            memories = [before[1]]
            for sensor, last in zip(observations, before[0]):
                sensor[0] = last[-1]
        notes = []
        for rows in [slice(row, row + 1) for row in range(steps)] if learner.memory_size else [slice(steps)]:
            seen = tuple(sensor[rows] for sensor in observations)
            choice = learner.decide(
                seen, masks if masks is None else masks[rows], memories[-1] if learner.memory_size else None
            )
            notes.append(choice.notes[0])
            memories.append(choice.memory)
        if ending == "goes on":
            going[agent] = observations, memories[-1]
        yield Segment(
            agent,
            observations,
            masks,
            (np.concatenate(notes),),
            np.concatenate(memories[:-1]) if learner.memory_size else None,
            generator.normal(size=steps).astype(np.float32),
            starts_episode=before is None,
            terminated=ending == "terminated",
            ends_episode=ending != "goes on",
        )

"""What PPO's critic makes of segments. Each function here is one program, whatever their number and lengths."""

from typing import Any

import numpy as np
from torch import Tensor

from canter import replay
from canter.nets.memory import run_sequences
from canter.nets.mlagents import memory_to_state, state_to_memory
from canter.nets.policies import BasePolicy
from canter.ops.returns import generalized_advantage
from canter.replay.tree import leaves_of, map_leaves

_ROWS, _STEPS, _ADVANTAGES = 64, 16, 1024
"""What one call takes: of a critic without memory, of one with, and of advantage estimation."""


def _chunks(batch: Any, size: int) -> list[Any]:
    """The last is filled up with its last row."""
    rows = len(leaves_of(batch)[0])
    indices = np.minimum(np.arange(rows + -rows % size), rows - 1).reshape(-1, size)
    return [map_leaves(lambda leaf, index=index: leaf.take(index, 0), batch) for index in indices]  # type: ignore[misc]


def values_of(model: Any, observations: Any) -> np.ndarray:
    """`[row, signal]`."""
    step = model._runtime.step("values", model._estimate_values, noise=model._runtime.noise)
    parts = [step(chunk, device=model.device) for chunk in _chunks(observations, _ROWS)]
    return np.concatenate(parts)[: len(leaves_of(observations)[0])]


def remembered_values_of(model: Any, observations: Any, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive steps of one agent: the values, and the critic's memory before each step."""
    step, rows = model._runtime.step("values", _walk), len(leaves_of(observations)[0])
    values, memories = [], [memory[None]]
    for chunk in _chunks(observations, _STEPS):
        value, following = step(model.policy, chunk, memories[-1][-1:], device=model.device)
        values.append(value)
        memories.append(following)
    return np.concatenate(values)[:rows], np.concatenate(memories)[:rows]


def _walk(policy: Any, observations: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
    features = BasePolicy.extract_features(policy, observations, policy.vf_features_extractor)
    lstm, goes_on = policy.lstm_actor if policy.shared_critic else policy.lstm_critic, features.new_zeros(1)

    def one_step(before: Tensor, row: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, state = run_sequences(row[None], memory_to_state(before), goes_on, lstm)
        after = state_to_memory(state)
        return after, (output[0], after[0])

    outputs, memories = replay.scan(one_step, memory, features)[1]
    return policy.value_net(policy.mlp_extractor.forward_critic(outputs)), memories


def advantages_of(
    model: Any, rewards: np.ndarray, values: np.ndarray, ends: np.ndarray, gammas: np.ndarray
) -> np.ndarray:
    """GAE over segments laid end to end. The arrays are `[row, signal]`, and `gammas` has one for each signal.

    :param ends: `[row, 1]`, 1 at each segment's last row. What came after that belongs in `rewards`.
    """
    step, factor = model._runtime.step("advantages", generalized_advantage), np.array(model.gae_lambda, np.float32)
    parts, later = [], np.zeros_like(values[0])
    for chunk_rewards, chunk_values, chunk_ends in reversed(_chunks((rewards, values, ends), _ADVANTAGES)):
        parts.append(step(chunk_rewards, chunk_values, later, chunk_ends, gammas, factor))
        later = chunk_values[0] + factor * parts[-1][0]  # the next row's value, and all that its advantage adds
    return np.concatenate(parts[::-1])[: len(values)]

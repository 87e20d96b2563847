"""What PPO's critic makes of segments. Each function here is one program, whatever their number and lengths."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from canter import replay
from canter.data.chunks import by_chunks, chunks_of, count_rows
from canter.nets.memory import run_sequences
from canter.nets.mlagents import memory_to_state, state_to_memory
from canter.nets.policies import BasePolicy
from canter.ops.returns import generalized_advantage

_ROWS, _STEPS, _ADVANTAGES = 64, 16, 1024
"""What one call takes: of a critic without memory, of one with, and of advantage estimation."""


def values_of(model: Any, observations: Any) -> np.ndarray:
    """`[row, signal]`."""
    return estimated(
        model, model._runtime.step("values", model._estimate_values, noise=model._runtime.noise), observations
    )


def estimated(model: Any, step: Callable[..., np.ndarray], batch: Any) -> np.ndarray:
    """By a critic without memory."""
    return by_chunks(partial(step, device=model.device), batch, _ROWS)


def remembered_values_of(model: Any, observations: Any, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For consecutive steps of one agent: the values, and the critic's memory before each step."""
    return remembered(model, model._runtime.step("values", _walk), observations, memory)


def remembered(model: Any, walk: replay.Step, steps: Any, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By a critic with memory. `walk(policy, chunk, memory)` gives the estimates, and the memory after each step."""
    estimates, memories, rows = [], [memory[None]], count_rows(steps)
    for chunk in chunks_of(steps, _STEPS):
        estimate, following = walk(model.policy, chunk, memories[-1][-1], device=model.device)
        estimates.append(estimate)
        memories.append(following)
    return np.concatenate(estimates)[:rows], np.concatenate(memories)[:rows]


def _walk(policy: Any, observations: Any, memory: Tensor) -> tuple[Tensor, Tensor]:
    features = BasePolicy.extract_features(policy, observations, policy.vf_features_extractor)
    lstm, goes_on = policy.lstm_actor if policy.shared_critic else policy.lstm_critic, features.new_zeros(1)

    def one_step(before: Tensor, row: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, state = run_sequences(row[None], memory_to_state(before), goes_on, lstm)
        after = state_to_memory(state)
        return after, (output[0], after[0])

    outputs, memories = replay.scan(one_step, memory[None], features)[1]
    return policy.value_net(policy.mlp_extractor.forward_critic(outputs)), memories


def advantages_of(
    model: Any, rewards: np.ndarray, values: np.ndarray, ends: np.ndarray, gammas: np.ndarray
) -> np.ndarray:
    """GAE over segments laid end to end. The arrays are `[row, signal]`, and `gammas` has one for each signal.

    :param ends: `[row, 1]`, 1 at each segment's last row. What came after that belongs in `rewards`.
    """
    step, factor = model._runtime.step("advantages", generalized_advantage), np.array(model.gae_lambda, np.float32)
    parts, later = [], np.zeros_like(values[0])
    for chunk_rewards, chunk_values, chunk_ends in reversed([*chunks_of((rewards, values, ends), _ADVANTAGES)]):
        parts.append(step(chunk_rewards, chunk_values, later, chunk_ends, gammas, factor))
        later = chunk_values[0] + factor * parts[-1][0]  # the next row's value, and all that its advantage adds
    return np.concatenate(parts[::-1])[: len(values)]

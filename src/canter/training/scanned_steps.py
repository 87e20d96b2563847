"""Many steps of a policy in a `TensorEnv`, as one function of tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.envs.spaces import get_action_dim
from canter.envs.structure import leaves, nest
from canter.envs.tensor import MOVED_BY_TRAINING, Outcome, TensorEnv, choose_rows
from canter.envs.tensor_checks import DTYPES, bounds_of
from canter.nets.actions import stretch_of
from canter.replay.repeating import refuse_reading, without_effects
from canter.replay.tree import leaves_of

_LARGEST = float(np.finfo(np.float32).max)


class Manner(NamedTuple):
    """What is constant in a program."""

    length: int
    bootstraps: bool
    """Whether the reward of a step that cuts an episode short gains the value of where it had got to."""
    checks: bool
    """Whether the environment is to stay as it was if it returns anything that is not finite."""
    only_if_recorded: bool


class Fitting(NamedTuple):
    """What `to_env_actions` reads, as inputs, since a curriculum may change it."""

    stretch: Any
    """An offset and a factor for each entry of a flat action, or neither."""
    bounds: Any
    """The lowest and the highest values of each part of an action."""


class Steps(NamedTuple):
    """All are [time, env, ...]."""

    actions: Any
    values: Any
    log_probs: Any
    outcome: Outcome


def fitting_of(policy: Any) -> Fitting:
    space = policy.action_space
    parts = [leaf for _, leaf in leaves(space)]
    limit = 1.0 if policy.squash_output and isinstance(space, spaces.Box) else policy.action_limit
    stretches = limit and any(isinstance(leaf, spaces.Box) for leaf in parts)
    return Fitting(stretch_of(space, limit) if stretches else (), tuple(map(bounds_of, parts)))


def _fitted(actions: Tensor, space: spaces.Space, fitting: Fitting) -> Any:
    """What `BasePolicy.to_env_actions` gives, in tensors."""
    flat, parts, used = actions.reshape(len(actions), -1), [], 0
    if fitting.stretch:
        flat = fitting.stretch[0] + fitting.stretch[1] * flat
    for (_, leaf), (low, high) in zip(leaves(space), fitting.bounds):
        width = get_action_dim(leaf)
        part = flat[:, used : used + width].reshape(len(flat), *leaf.shape).to(DTYPES[leaf.dtype])  # type: ignore[index, misc]
        if isinstance(leaf, spaces.Box):
            part = part.clamp(low, high)
        else:
            replay.require((low <= part) & (part <= high), ValueError, "The policy chose an action outside its space.")
        parts.append(part)
        used += width
    return nest(space, parts)


def take_steps(
    advance: Any,
    act: Callable[[Any], tuple[Tensor, ...]],
    estimate: Callable[[Any], Tensor],
    manner: Manner,
    obs: Any,
    gamma: Tensor,
    fitting: Fitting,
) -> tuple[Any, ...] | None:
    """Moves an env on by `manner.length` steps from `obs`. None, with nothing done, if that is left to Python.

    `advance` is its `_advance`. Programs are found by equal arguments, and two envs that are dataclasses may be equal.
    Returns the fields of `Steps`, then whether all is finite. A program hands back plain tuples the soonest.
    """
    if manner.only_if_recorded and not replay.is_recording():
        return None
    env: TensorEnv = advance.__self__

    def step(carry: tuple[Any, Any], _: Tensor) -> tuple[Any, Steps]:
        episodes, seen = carry
        actions, values, log_probs = act(seen)
        episodes, outcome = advance(episodes, _fitted(actions, env.action_space, fitting))
        # Where an episode has terminated, its last observation need not be one that the critic can take.
        valued = choose_rows(outcome.cut_short, outcome.finals, seen) if manner.bootstraps else seen
        with without_effects("has the critic draw noise or change a tensor in place"):
            worth = estimate(valued).flatten()  # a program leaves this out unless it bootstraps
        if manner.bootstraps:
            rewards = torch.where(outcome.cut_short, outcome.rewards + gamma * worth, outcome.rewards)
            outcome = outcome._replace(rewards=rewards.float())
        return (episodes, outcome.obs), Steps(actions, values, log_probs, outcome)

    with without_effects("changes a tensor in place that is not part of the state", may_draw=True):
        clock = torch.zeros(manner.length, device=gamma.device)
        (episodes, _), steps = replay.scan(step, (env._in_progress(), obs), clock, draws_ahead=True)
    refuse_reading(MOVED_BY_TRAINING)
    is_sound = None
    if manner.checks:
        numbers = leaves_of((steps.outcome.obs, steps.outcome.finals, steps.outcome.rewards))
        is_sound = torch.stack(
            [(x.abs() <= min(_LARGEST, torch.finfo(x.dtype).max)).all() for x in numbers if x.is_floating_point()]
        ).all()
    env._keep(episodes, is_sound)
    return *steps[:3], tuple(steps.outcome), is_sound

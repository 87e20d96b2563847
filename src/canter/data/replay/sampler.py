"""Drawing and gathering transitions, as tensor code that can be recorded into an update."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from canter import replay
from canter.data.replay.columns import Column, wrapped
from canter.data.replay.priorities import PriorityTrees
from canter.data.samples import Transitions
from canter.replay.tree import map_leaves

COUNT, FIRST, END, GAMMA, BETA, ALPHA, EPS = range(7)
"""Places in a buffer's `sampler_state()`. `COUNT` steps from `FIRST` on may be drawn; the next write is at `END`."""


class LookAhead(NamedTuple):
    """The n-step returns of a batch."""

    steps: Tensor
    """[batch, n_steps]. Beyond the end of a return, its first step again."""
    powers: Tensor
    """What the reward of each of those is multiplied by: a power of gamma, or 0."""
    last: Tensor
    returns: Tensor
    discounts: Tensor


@dataclass(frozen=True, eq=False)
class Sampler:
    """Tensors on the memory of a buffer's arrays. A step's index is `row * n_envs + env`."""

    observations: Any
    next_observations: Any
    actions: Column
    rewards: Tensor
    """[step, 1], like the next two."""
    dones: Tensor
    timeouts: Tensor
    action_masks: Column | None
    next_action_masks: Column | None
    trees: PriorityTrees | None
    n_envs: int
    size: int
    n_steps: int | None
    """None for one step with no `discounts`."""

    def sample(self, state: Tensor, batch_size: int) -> Transitions:
        uniforms = replay.draw("uniform", (batch_size,), like=state)
        if self.trees is not None:
            indices, weights = self.draw_by_priority(state, uniforms)
        else:
            replay.require(state[COUNT] > 0, ValueError, "The replay buffer has nothing to sample yet.")
            indices, weights = wrapped((uniforms * state[COUNT]).long() + state[FIRST].long(), self.size), None
        return self.gather(indices, self.look_ahead(state, indices), weights)

    def draw_by_priority(self, state: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        assert self.trees is not None
        return self.trees.draw(uniforms, state[BETA])

    def update_priorities(self, state: Tensor, indices: Tensor, errors: Tensor) -> None:
        if self.trees is None:
            raise ValueError("This replay buffer has no priorities.")
        self.trees.update(indices, errors, state[ALPHA], state[EPS])

    def gather(self, indices: Tensor, ahead: LookAhead | None, weights: Tensor | None = None) -> Transitions:
        """The transitions that start at `indices`. `ahead` is what `look_ahead` says of them."""
        last = indices if ahead is None else ahead.last
        terminated = self.dones.index_select(0, last).float() * (1 - self.timeouts.index_select(0, last).float())
        return Transitions(
            map_leaves(lambda column: column.take(indices), self.observations),
            self.actions.take(indices),
            map_leaves(lambda column: column.take(last), self.next_observations),
            terminated,
            self.rewards.index_select(0, indices).float() if ahead is None else ahead.returns,
            None if ahead is None else ahead.discounts,
            weights,
            None if weights is None else indices,
            None if self.action_masks is None else self.action_masks.take(indices),
            None if self.next_action_masks is None else self.next_action_masks.take(last),
        )

    def look_ahead(self, state: Tensor, indices: Tensor) -> LookAhead | None:
        """A return stops early at the end of its episode, whatever the cause, and at the newest step."""
        if self.n_steps is None:
            return None
        lags = torch.arange(self.n_steps, device=indices.device)
        room = wrapped(state[END].long() - 1 + self.size - indices, self.size)[:, None]
        ahead = lags * self.n_envs
        steps = wrapped(indices[:, None] + torch.where(ahead <= room, ahead, 0), self.size)
        stops = (_at(self.dones, steps) != 0) | (_at(self.timeouts, steps) != 0) | (ahead + self.n_envs > room)
        last_lag = torch.where(stops, lags, self.n_steps - 1).amin(1, keepdim=True)
        log_gamma, counted = state[GAMMA].log(), lags <= last_lag
        powers = torch.where(lags > 0, (lags * log_gamma).exp(), 1) * counted
        steps = torch.where(counted, steps, indices[:, None])
        returns = (powers * _at(self.rewards, steps)).sum(1, keepdim=True)
        discounts = ((last_lag + 1) * log_gamma).exp()
        return LookAhead(steps, powers, steps.gather(1, last_lag).flatten(), returns.float(), discounts.float())


def _at(column: Tensor, steps: Tensor) -> Tensor:
    return column.index_select(0, steps.flatten()).view(steps.shape)

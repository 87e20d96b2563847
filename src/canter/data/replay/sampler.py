"""Drawing and gathering transitions, as tensor code that can be recorded into an update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from canter import replay
from canter.data.replay.columns import Column, wrapped
from canter.data.replay.priorities import PriorityTrees
from canter.data.samples import Transitions
from canter.replay.tree import map_leaves

COUNT, FIRST, END, GAMMA, BETA, ALPHA, EPS = range(7)
"""Places in a buffer's `sampler_state()`. `COUNT` steps from `FIRST` on may be drawn; the next write is at `END`."""

RewardsOf = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Sampler:
    """Tensors on the memory of a buffer's arrays. A step's index is `row * n_envs + env`."""

    observations: Any
    next_observations: Any
    actions: Column
    rewards: Tensor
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
            indices, weights = self.trees.draw(uniforms, state[BETA])
            return self.gather(state, indices, weights=weights)
        replay.require(state[COUNT] > 0, ValueError, "The replay buffer has nothing to sample yet.")
        return self.gather(state, wrapped((uniforms * state[COUNT]).long() + state[FIRST].long(), self.size))

    def update_priorities(self, state: Tensor, indices: Tensor, errors: Tensor) -> None:
        if self.trees is None:
            raise ValueError("This replay buffer has no priorities.")
        self.trees.update(indices, errors, state[ALPHA], state[EPS])

    def gather(
        self, state: Tensor, indices: Tensor, *, weights: Tensor | None = None, rewards_of: RewardsOf | None = None
    ) -> Transitions:
        """:param rewards_of: gives the rewards of steps [batch, n_steps], in place of the stored ones."""
        if self.n_steps is None:
            last, discounts = indices, None
            rewards = rewards_of(indices[:, None]) if rewards_of else self.rewards.index_select(0, indices)
        else:
            last, rewards, discounts = self._look_ahead(state, indices, self.n_steps, rewards_of or self.stored_rewards)
        terminated = self.dones.index_select(0, last).float() * (1 - self.timeouts.index_select(0, last).float())
        return Transitions(
            map_leaves(lambda column: column.take(indices), self.observations),
            self.actions.take(indices),
            map_leaves(lambda column: column.take(last), self.next_observations),
            terminated.view(-1, 1),
            rewards.float().view(-1, 1),
            discounts,
            weights,
            None if weights is None else indices,
            None if self.action_masks is None else self.action_masks.take(indices),
            None if self.next_action_masks is None else self.next_action_masks.take(last),
        )

    def stored_rewards(self, steps: Tensor) -> Tensor:
        return _at(self.rewards, steps)

    def _look_ahead(
        self, state: Tensor, indices: Tensor, n_steps: int, rewards_of: RewardsOf
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The last step of each return, the return, and the discount after it.

        A return stops early at the end of its episode, whatever the cause, and at the newest step.
        """
        lags = torch.arange(n_steps, device=indices.device)
        room = wrapped(state[END].long() - 1 + self.size - indices, self.size)[:, None]
        ahead = lags * self.n_envs
        steps = wrapped(indices[:, None] + torch.where(ahead <= room, ahead, 0), self.size)
        stops = (_at(self.dones, steps) != 0) | (_at(self.timeouts, steps) != 0) | (ahead + self.n_envs > room)
        last_lag = torch.where(stops, lags, n_steps - 1).amin(1, keepdim=True)
        log_gamma, counted = state[GAMMA].log(), lags <= last_lag
        powers = torch.where(lags > 0, (lags * log_gamma).exp(), 1)
        rewards = rewards_of(torch.where(counted, steps, indices[:, None]))
        returns = torch.where(counted, powers * rewards, 0).sum(1)
        return steps.gather(1, last_lag).flatten(), returns, ((last_lag + 1) * log_gamma).exp().float()


def _at(column: Tensor, steps: Tensor) -> Tensor:
    return column.index_select(0, steps.flatten()).view(steps.shape)

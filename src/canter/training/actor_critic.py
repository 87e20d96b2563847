"""The base of off-policy algorithms that train an actor against an ensemble of critics."""

import functools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter.data.samples import Transitions
from canter.ops.learning_rate import update_learning_rate
from canter.ops.losses import batch_mean
from canter.ops.schedules import Schedule, value_at
from canter.training.hyper import Hyper, check_count
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.updates import Descent, Turn


def lowest(values: Sequence[Tensor]) -> Tensor:
    """The smallest of the critics' values, element by element."""
    return functools.reduce(torch.minimum, values)


class OffPolicyActorCritic(OffPolicyAlgorithm):
    """`actor`, `critic` and `critic_target` are the policy's.

    :ivar critic_learning_rate: assign a number or a schedule to give the critics a rate of their own.
    """

    _schedule_names: ClassVar[tuple[str, ...]] = ("critic_learning_rate",)
    _assigned_options: ClassVar[tuple[str, ...]] = ("critic_learning_rate",)
    critic_learning_rate: float | Schedule | None = None

    @property
    def actor(self) -> Any:
        return self.policy.actor

    @actor.setter
    def actor(self, value: Any) -> None:
        self.policy.actor = value

    @property
    def critic(self) -> Any:
        return self.policy.critic

    @critic.setter
    def critic(self, value: Any) -> None:
        self.policy.critic = value

    @property
    def critic_target(self) -> Any:
        return self.policy.critic_target

    @critic_target.setter
    def critic_target(self, value: Any) -> None:
        self.policy.critic_target = value

    def estimate(self, batch: Transitions) -> Tensor:
        """What each critic makes of the actions that were taken, [batch, critic]."""
        return torch.cat(self.critic(batch.observations, batch.actions), dim=-1)

    @abstractmethod
    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """What `estimate` should have been. It runs without gradients."""

    @abstractmethod
    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch] or [batch, 1], over all the critics."""

    def priorities(self, estimate: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        """How much each sample still has to teach, [batch]."""
        return (estimate - target).abs().mean(1)

    def _fit_critic(
        self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper, descend: Descent
    ) -> tuple[Tensor, Tensor | None]:
        """Takes a step. Returns the loss, and the new priorities if the batch has any."""
        losses = self.critic_loss(batch, estimate, target, hyper)
        loss = batch_mean(losses, batch.weights)
        descend(loss, self.critic.optimizer, name="critic_loss")
        return loss, None if batch.indices is None else self.priorities(estimate.detach(), target, losses.detach())

    def _fit_actor(self, batch: Transitions, losses: Tensor, descend: Descent) -> Tensor:
        loss = batch_mean(losses, batch.weights)
        descend(loss, self.actor.optimizer, name="actor_loss")
        return loss

    def _optimizers(self) -> list[Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _update_learning_rate(self, optimizers: Optimizer | Iterable[Optimizer]) -> None:
        super()._update_learning_rate(optimizers)
        if self.critic_learning_rate is not None:
            self._follow_own_rate(self.critic.optimizer, self.critic_learning_rate)

    def _follow_own_rate(self, optimizer: Optimizer, rate: float | Schedule) -> None:
        update_learning_rate(optimizer, value_at(rate, self._current_progress_remaining))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *(name for name in vars(self) if "batch_norm_stats" in name)]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer", *self._signal_parts()], []


class DelayedActorCritic(OffPolicyActorCritic):
    """`hyper.updates_actor` is true in one of every `policy_delay` gradient steps."""

    policy_delay: int

    def _turn(self, gradient_step: int) -> Turn:
        return (("updates_actor", self._n_updates % check_count("policy_delay", self.policy_delay) == 0),)

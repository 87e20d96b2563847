"""What SAC, TQC and CrossQ share: an entropy bonus whose weight is learned, and the order of an update."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor
from torch.optim import Optimizer

from canter.data.samples import Transitions
from canter.envs.spaces import get_action_dim
from canter.ops.dynamo import without_dynamo
from canter.ops.losses import batch_mean
from canter.ops.schedules import Schedule
from canter.ops.targets import follow, get_parameters_by_name, td_target
from canter.sac.actors import DiscreteActor
from canter.sac.mixed import ActionLayout, BaseMixedActor, MixedChoice
from canter.training.actor_critic import OffPolicyActorCritic, lowest
from canter.training.hyper import Hyper, check_count, present_value
from canter.training.updates import Descent, Outcome, Turn

DISCRETE_ENTROPY_SHARE = 0.5
"""The default target entropy for Discrete actions, as a share of the largest possible. Christodoulou (2019) has 0.98,
which asks for an almost uniform policy: on CartPole the coefficient then passes 60,000 within 20,000 steps."""


class Choice(NamedTuple):
    """What the actor would do in each state of a batch: one sampled action or, if they are Discrete, all of them."""

    actions: Any
    """[batch, action_dim]; None for all."""
    log_prob: Tensor
    """[batch, 1], or [batch, action] for all."""

    def average(self, values: Tensor) -> Tensor:
        """The policy's expectation of `values`, which is shaped like `log_prob`. [batch, 1]."""
        return values if self.actions is not None else (self.log_prob.exp() * values).sum(-1, keepdim=True)


class BaseSAC(OffPolicyActorCritic):
    """The arguments not listed here are `OffPolicyAlgorithm`'s.

    :param ent_coef: the weight of the entropy. "auto" learns it from 1, and "auto_0.1" from 0.1.
    :param target_update_interval: gradient steps between updates of the target, counted from each update's first.
    :param target_entropy: what a learned `ent_coef` steers the entropy to. "auto" is minus the number of action
        entries or, for Discrete actions, a share of the log of how many are allowed. An action of several parts has a
        coefficient for its continuous entries and one for each branch: a number is then for the continuous entries
        or, if there are none, for each branch.
    :ivar branch_entropy_share: that share, for the branches of such an action.
    :ivar ent_coef_learning_rate: assign a number or a schedule to give a learned `ent_coef` a rate of its own.
    """

    _schedule_names = ("ent_coef", "target_entropy", "ent_coef_learning_rate")
    _assigned_options = (*OffPolicyActorCritic._assigned_options, "ent_coef_learning_rate")
    branch_entropy_share: float = DISCRETE_ENTROPY_SHARE
    ent_coef_learning_rate: float | Schedule | None = None
    ent_coef: Any
    log_ent_coef: Any = None
    ent_coef_optimizer: Any = None

    def __init__(
        self,
        policy: Any,
        env: Any,
        ent_coef: str | float | Schedule,
        target_update_interval: int,
        target_entropy: str | float,
        **options: Any,
    ) -> None:
        super().__init__(policy, env, support_multi_env=True, **options)
        self.ent_coef = ent_coef
        self.target_update_interval = target_update_interval
        self.target_entropy: Any = target_entropy

    def _setup_model(self) -> None:
        super()._setup_model()
        if hasattr(self.policy, "critic_target"):
            self.batch_norm_stats = get_parameters_by_name(self.critic, ["running_"])
            self.batch_norm_stats_target = get_parameters_by_name(self.critic_target, ["running_"])
        self._setup_ent_coef(self.ent_coef)
        self.target_entropy = self.target_entropy  # now it takes its working form

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "target_update_interval":
            value = check_count(name, value)
        elif name == "ent_coef" and "policy" in vars(self):
            if not (isinstance(value, str) and value == self.ent_coef and self.ent_coef_optimizer is not None):
                self._setup_ent_coef(value)
        elif name == "target_entropy" and "policy" in vars(self) and not callable(value):
            value = self._default_entropy() if isinstance(value, str) and value == "auto" else _number(name, value)
        super().__setattr__(name, value)

    def _layout(self) -> ActionLayout | None:
        """None for an actor with one Box or one Discrete action, and so one coefficient."""
        actor = getattr(self.policy, "actor", None)
        return actor.layout if isinstance(actor, BaseMixedActor) else None

    def _default_entropy(self) -> float | str:
        if layout := self._layout():
            return -float(layout.continuous) if layout.continuous else "auto"
        if not isinstance(self.action_space, spaces.Discrete):
            return -float(get_action_dim(self.action_space))
        return "auto" if self.use_masking else DISCRETE_ENTROPY_SHARE * math.log(self.action_space.n)

    def _setup_ent_coef(self, value: Any) -> None:
        is_learned = isinstance(value, str) and value.partition("_")[0] == "auto"
        first = _number("ent_coef", value.partition("_")[2] or 1 if is_learned else 0 if callable(value) else value)
        if is_learned and not first > 0:
            raise AssertionError(f"The initial value of ent_coef must be greater than 0, unlike in {value!r}.")
        self.log_ent_coef = self.ent_coef_optimizer = None
        if is_learned:
            parts = layout.parts if (layout := self._layout()) else 1
            self.log_ent_coef = torch.full((parts,), math.log(first), device=self.device, requires_grad=True)
            with without_dynamo():
                self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], lr=self.lr_schedule(1))
        else:
            self.ent_coef_tensor = torch.tensor(first, device=self.device)

    def _hyperparameters(self) -> dict[str, Any]:
        hyper, progress, wanted = super()._hyperparameters(), self._current_progress_remaining, self.target_entropy
        hyper["target_entropy"] = None if isinstance(wanted, str) else present_value("target_entropy", wanted, progress)
        hyper["ent_coef"] = None
        if self._layout():
            hyper["branch_entropy_share"] = float(self.branch_entropy_share)
        if callable(self.ent_coef):
            hyper["ent_coef"] = present_value("ent_coef", self.ent_coef, progress)
        elif self.ent_coef_optimizer is None:
            hyper["ent_coef"] = float(self.ent_coef_tensor)
        return hyper

    def _optimizers(self) -> list[Optimizer]:
        return super()._optimizers() + ([] if self.ent_coef_optimizer is None else [self.ent_coef_optimizer])

    def _update_learning_rate(self, optimizers: Optimizer | Iterable[Optimizer]) -> None:
        super()._update_learning_rate(optimizers)
        if self.ent_coef_learning_rate is not None and self.ent_coef_optimizer is not None:
            self._follow_own_rate(self.ent_coef_optimizer, self.ent_coef_learning_rate)

    def _turn(self, gradient_step: int) -> Turn:
        return (("updates_target", gradient_step % self.target_update_interval == 0),)

    def choose(self, observations: Any, action_masks: Tensor | None = None) -> Any:
        """The actor's present `Choice` or `MixedChoice`, differentiable in its weights."""
        if isinstance(self.actor, BaseMixedActor):
            return self.actor.choice(observations, action_masks)
        if isinstance(self.actor, DiscreteActor):
            return Choice(None, self.actor.log_probs(observations, action_masks))
        actions, log_prob = self.actor.action_log_prob(observations)
        return Choice(actions, log_prob.reshape(-1, 1))

    def soft_value(self, critic: Any, observations: Any, choice: Choice, hyper: Hyper) -> Tensor:
        """A state's value with its entropy bonus, [batch, 1] (Haarnoja et al. 2018, eq. 3)."""
        if isinstance(choice, MixedChoice):  # a critic may trade value between branches, so only whole ones compare
            expected = [choice.average(table) for table in critic.tables(observations, choice.actions)]
            return lowest(expected) + choice.bonus(hyper.ent_coef)
        return choice.average(lowest(critic(observations, choice.actions)) - hyper.ent_coef * choice.log_prob)

    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """[batch, 1]."""
        following = self.choose(batch.next_observations, batch.next_action_masks)
        return td_target(batch, self.soft_value(self.critic_target, batch.next_observations, following, hyper))

    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        return 0.5 * (estimate - target).square().sum(-1)

    def actor_loss(self, batch: Transitions, choice: Choice, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch, 1] (eq. 9)."""
        return -self.soft_value(self.critic, batch.observations, choice, hyper)

    def ent_coef_loss(self, batch: Transitions, choice: Choice, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch, coefficients]: eq. 18, on the log of the coefficient."""
        wanted = hyper.target_entropy
        if isinstance(choice, MixedChoice):
            wanted = choice.layout.target_entropies(wanted, hyper.branch_entropy_share, batch.action_masks)
            return -self.log_ent_coef * (choice.log_prob + wanted).detach()
        if wanted is None:
            assert batch.action_masks is not None
            wanted = DISCRETE_ENTROPY_SHARE * batch.action_masks.sum(1, keepdim=True).log()
        return -self.log_ent_coef * (choice.average(choice.log_prob) + wanted).detach()

    def _prepare(self, hyper: Hyper) -> dict[str, Tensor]:
        """Draws gSDE's weights, and fixes the entropy coefficient for this step. Returns the first statistics."""
        if self.use_sde:
            self._reset_noise(self.actor.action_dist.exploration_matrices.shape[0])
        if layout := self._layout():
            return self._prepare_parts(hyper, layout)
        if hyper.ent_coef is None:
            hyper.ent_coef = self.log_ent_coef.detach().exp().reshape(())
        return {"ent_coef": hyper.ent_coef}

    def _prepare_parts(self, hyper: Hyper, layout: ActionLayout) -> dict[str, Tensor]:
        is_learned = hyper.ent_coef is None
        hyper.ent_coef = self.log_ent_coef.detach().exp() if is_learned else hyper.ent_coef.expand(layout.parts)
        statistics = {"ent_coef": hyper.ent_coef[0]} if layout.continuous else {}
        if layout.branches:
            statistics["branch_ent_coef"] = hyper.ent_coef[-len(layout.branches) :].mean()
        return statistics

    def _fit_ent_coef(self, batch: Transitions, choice: Choice, hyper: Hyper, descend: Descent) -> dict[str, Tensor]:
        if self.ent_coef_optimizer is None:
            return {}
        loss = batch_mean(self.ent_coef_loss(batch, choice, hyper), batch.weights)
        descend(loss, self.ent_coef_optimizer, name="ent_coef_loss")
        return {"ent_coef_loss": loss.detach()}

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        statistics = self._prepare(hyper)
        choice = self.choose(batch.observations, batch.action_masks)
        with torch.no_grad():
            target = self.compute_target(batch, hyper)
        estimate = self.estimate(batch)
        statistics["critic_loss"], errors = self._fit_critic(batch, estimate, target, hyper, descend)
        if isinstance(choice, MixedChoice):
            each = 0.5 * (estimate.detach() - target).square().flatten(0, -2).mean(0)
            statistics |= {f"q{number + 1}_loss": loss for number, loss in enumerate(each.unbind())}
            statistics["entropy"] = choice.entropy()
        statistics |= self._fit_ent_coef(batch, choice, hyper, descend)  # after the loss that most often fails
        losses = self.actor_loss(batch, choice, hyper)
        statistics["actor_loss"] = self._fit_actor(batch, losses, descend)
        if batch.rewards.dim() == 3:
            values = -losses.detach().flatten(1).mean(1)
            statistics |= {f"{name}_value": value for name, value in zip(hyper.signal_names, values.unbind())}
        if hyper.updates_target:
            follow(self.critic, self.critic_target, hyper.tau)
        return Outcome(statistics, errors)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        super().train(gradient_steps, batch_size)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        parts, _ = super()._get_torch_save_params()
        return (parts, []) if self.ent_coef_optimizer is None else ([*parts, "ent_coef_optimizer"], ["log_ent_coef"])

    def _as_data(self, values: dict[str, Any]) -> dict[str, Any]:
        """A fixed coefficient is saved as `ent_coef` alone, so that `load` can be given another."""
        tensor = values.pop("ent_coef_tensor", None)
        is_fixed = self.ent_coef_optimizer is None and not callable(self.ent_coef)
        if is_fixed and tensor is not None and (isinstance(self.ent_coef, str) or tensor != self.ent_coef):
            values["ent_coef"] = float(tensor)
        return super()._as_data(values)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f'{name} must be a number, a schedule or "auto", not {value!r}.') from None

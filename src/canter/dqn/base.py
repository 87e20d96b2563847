"""What DQN and its distributional relatives share: epsilon-greedy acting, a target network, and one optimizer."""

import math
import warnings
from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.data.samples import Transitions
from canter.dqn.networks import best_actions, expected, exploring
from canter.envs.masks import checked_masks
from canter.legacy import guided
from canter.nets.distributions.discrete import RULED_OUT
from canter.nets.observations import as_batch, refuse_reset_result
from canter.ops.losses import batch_mean
from canter.ops.schedules import LinearSchedule, Schedule
from canter.ops.targets import follow, get_parameters_by_name
from canter.training.hyper import Hyper, check_interval, present_value
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.updates import Descent, Outcome, Turn

_EXPLORATION = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")


class BaseDQN(OffPolicyAlgorithm):
    """The arguments not listed here are `OffPolicyAlgorithm`'s.

    :param target_update_interval: steps, over all environments, between updates of the target network.
    :param exploration_fraction: the share of training over which the chance of a random action falls from
        `exploration_initial_eps` to `exploration_final_eps`.
    :param max_grad_norm: gradients are scaled down to this joint norm; None for no limit.
    :param double_q: the online network chooses the next action, and the target only values it (van Hasselt et al.
        2016).
    :ivar target_update_freq: assign it to update the target network after every so many gradient steps, in place of
        `target_update_interval`. With 1, there is in effect no target network.
    """

    coefficients = ("max_grad_norm", "double_q")
    _schedule_names: ClassVar[tuple[str, ...]] = ("exploration_schedule",)
    _is_epsilon_greedy = True
    _assigned_options: ClassVar[tuple[str, ...]] = ("target_update_freq",)
    target_update_freq: int | None = None
    exploration_schedule: Schedule

    def __init__(
        self,
        policy: Any,
        env: Any,
        target_update_interval: int,
        exploration_fraction: float,
        exploration_initial_eps: float,
        exploration_final_eps: float,
        max_grad_norm: float | Schedule | None,
        double_q: bool,
        **options: Any,
    ) -> None:
        super().__init__(
            policy,
            env,
            sde_support=False,
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete,),
            **options,
        )
        self.target_update_interval = target_update_interval
        self.exploration_fraction = exploration_fraction
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        self.max_grad_norm = max_grad_norm
        self.double_q = double_q
        self.exploration_rate = 0.0
        self._n_calls = 0

    @property
    @abstractmethod
    def _online_network(self) -> Any:
        """The one that acts and learns."""

    @property
    @abstractmethod
    def _target_network(self) -> Any:
        """Its slow copy."""

    def _setup_model(self) -> None:
        super()._setup_model()
        self._first_action = int(getattr(self.action_space, "start", 0))
        self.batch_norm_stats = get_parameters_by_name(self._online_network, ["running_"])
        self.batch_norm_stats_target = get_parameters_by_name(self._target_network, ["running_"])
        if "exploration_schedule" not in vars(self):  # a loaded model has the one that it was saved with
            self._schedule_exploration()
        if self.n_envs > self.target_update_interval:
            warnings.warn(
                f"The number of environments used is greater than target_update_interval ({self.n_envs} against "
                f"{self.target_update_interval}), so the target network is updated only every {self.n_envs} steps.",
                stacklevel=3,
            )

    def _schedule_exploration(self) -> None:
        self.exploration_schedule = LinearSchedule(*[getattr(self, name) for name in _EXPLORATION])

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "target_update_interval" or (name == "target_update_freq" and value is not None):
            value = check_interval(name, value)
        super().__setattr__(name, bool(value) if name == "double_q" else value)
        if name in _EXPLORATION and "exploration_schedule" in vars(self):
            self._schedule_exploration()

    # Acting

    def set_eps(self, eps: float) -> None:
        """From now on, explores with this constant chance of a random action, in place of the schedule."""
        if not 0 <= eps <= 1:
            raise ValueError(f"eps is a chance, from 0 to 1, and cannot be {eps!r}.")
        self.exploration_initial_eps = self.exploration_final_eps = self.exploration_rate = float(eps)

    def _on_step(self) -> None:
        state, progress = self.__dict__, self._current_progress_remaining
        state["_n_calls"] = calls = self._n_calls + 1
        if calls % (self.target_update_interval // self.n_envs or 1) == 0 and self.target_update_freq is None:
            tau = np.array(present_value("tau", self.tau, progress), np.float32)
            self._runtime.step("target", self._update_target)(tau, device=self.device)
        state["exploration_rate"] = rate = self.exploration_schedule(progress)
        self.logger.record("rollout/exploration_rate", rate)

    def _idle_steps(self) -> int:
        """Just after `_on_step`, how many more calls would only add to `_n_calls`, with progress going forwards."""
        schedule = self.exploration_schedule
        if type(schedule) is not LinearSchedule or 1 - self._current_progress_remaining < schedule.end_fraction:
            return 0
        return -(self._n_calls + 1) % (self.target_update_interval // self.n_envs or 1)

    def _update_target(self, tau: Tensor) -> None:
        follow(self._online_network, self._target_network, tau)

    @guided
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The best action or, unless `deterministic`, a random one with the chance `exploration_rate`."""
        if deterministic or self.param_noise or np.random.random() >= self.exploration_rate:
            return super().predict(observation, state, episode_start, deterministic, action_masks=action_masks)
        refuse_reset_result(observation, self.observation_space)
        _, rows, vectorized = as_batch(observation, self.observation_space)
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space, rows)
        actions = self._random_actions(rows, masks)
        return actions if vectorized else actions[0, ...], state

    def _acting_network(self) -> nn.Module:
        return self._online_network

    def _action_distance(self, plain: Tensor, perturbed: Tensor, batch: Any) -> tuple[float, float | None]:
        """The divergence of softmax policies, and that of an epsilon-greedy one (Plappert et al. 2018, sec. C.1)."""
        masks, epsilon = getattr(batch, "action_masks", None), self.exploration_rate
        values = torch.stack([expected(self._online_network, outputs) for outputs in (plain, perturbed)])
        before, after = (values if masks is None else values.masked_fill(~masks, RULED_OUT)).log_softmax(2)
        divergence = (before.exp() * (before - after)).sum(1).mean().item()
        return divergence, -math.log(1 - epsilon + epsilon / values.shape[2])

    # Learning

    @abstractmethod
    def estimate(self, batch: Transitions) -> Tensor:
        """What the online network makes of the actions that were taken, [batch, any]."""

    @abstractmethod
    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """What `estimate` should have been. It runs without gradients."""

    @abstractmethod
    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch] or [batch, 1]."""

    def priorities(self, estimate: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        """How much each sample still has to teach, [batch]. For a distribution, that is its loss."""
        return losses

    def _taken(self, batch: Transitions) -> Tensor:
        """The column of each sample's action, [batch]."""
        return batch.actions.long().flatten() - self._first_action

    def _next_actions(self, batch: Transitions, target_values: Tensor, hyper: Hyper) -> Tensor:
        """The column of the best allowed action in each next state, [batch]."""
        online = self._online_network
        values = expected(online, exploring(online, batch.next_observations)) if hyper.double_q else target_values
        return best_actions(values, batch.next_action_masks)

    def _turn(self, gradient_step: int) -> Turn:
        every = self.target_update_freq
        return () if every is None or self._n_updates % every else (("updates_target", True),)

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        with torch.no_grad():
            target = self.compute_target(batch, hyper)
        estimate = self.estimate(batch)
        losses = self.critic_loss(batch, estimate, target, hyper)
        loss = batch_mean(losses, batch.weights)
        descend(loss, self.policy.optimizer, hyper.max_grad_norm)
        errors = None if batch.indices is None else self.priorities(estimate.detach(), target, losses.detach())
        if hasattr(hyper, "updates_target"):
            self._update_target(hyper.tau)
        return Outcome({"loss": loss}, errors)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "batch_norm_stats", "batch_norm_stats_target"]

    def _as_data(self, values: dict[str, Any]) -> dict[str, Any]:
        """The usual schedule is left out, so that `load` makes it from options that may have been changed."""
        schedule, options = self.exploration_schedule, [getattr(self, name) for name in _EXPLORATION]
        if type(schedule) is LinearSchedule and [schedule.start, schedule.end, schedule.end_fraction] == options:
            values.pop("exploration_schedule", None)
        return super()._as_data(values)


def of_actions(outputs: Tensor, columns: Tensor) -> Tensor:
    """From [batch, width, action], the part for one action in each row: [batch, width]."""
    return outputs.gather(2, columns.view(-1, 1, 1).expand(-1, outputs.shape[1], 1)).squeeze(2)

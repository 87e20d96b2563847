"""Trust Region Policy Optimization (Schulman et al. 2015)."""

import copy
import itertools
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.data.rollout import RolloutBuffer
from canter.data.samples import RolloutBufferSamples
from canter.distributed.tensors import average
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.distributions import Distribution, kl_divergence
from canter.ops.gradients import BadLossError
from canter.ops.losses import value_error
from canter.ops.natural_gradient import Product, conjugate_gradient_solver, flat_grad, join
from canter.ops.returns import explained_variance, standardize
from canter.ops.schedules import Schedule
from canter.replay.tree import map_leaves
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper, HyperLayout, check_count
from canter.training.minibatches import Loss, fit
from canter.training.on_policy import ACTION_SPACES, OnPolicyAlgorithm
from canter.training.reporting import safe_mean
from canter.training.resume import Folder
from canter.training.safeguards import Backup, explain_update
from canter.training.sealing import is_stock_method
from canter.trpo.region import fisher_product, line_search

Self = TypeVar("Self", bound="TRPO")


class _Plan(NamedTuple):
    """What is constant in the program of the actor's step."""

    hyper: HyperLayout
    cg_steps: int
    tries: int
    stock_product: bool
    backup: Backup | None
    ranks: int


class TRPO(OnPolicyAlgorithm):
    """Takes one natural-gradient step on each rollout, as long as a limit on the KL divergence allows.

    The arguments not listed here are those of `OnPolicyAlgorithm` and `BaseAlgorithm`. The optimizer and its learning
    rate are the critic's alone, and a features extractor that the two share is trained by the actor alone.

    :param batch_size: steps in a minibatch of the critic's.
    :param cg_max_steps: the most conjugate-gradient iterations spent on finding the direction.
    :param cg_damping: added to the diagonal of the Fisher matrix.
    :param line_search_shrinking_factor: what a step that is refused is multiplied by.
    :param line_search_max_iter: how many steps to try before leaving the actor as it was.
    :param n_critic_updates: the critic's passes over each rollout.
    :param normalize_advantage: standardise the advantages.
    :param target_kl: the limit on the mean divergence between the new policy and the old.
    :param sub_sampling_factor: the actor learns from a random one in this many steps.
    """

    coefficients = ("cg_damping", "line_search_shrinking_factor", "target_kl", "normalize_advantage")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 2048,
        batch_size: int = 128,
        gamma: float | Schedule = 0.99,
        cg_max_steps: int = 15,
        cg_damping: float | Schedule = 0.1,
        line_search_shrinking_factor: float | Schedule = 0.8,
        line_search_max_iter: int = 10,
        n_critic_updates: int = 10,
        gae_lambda: float | Schedule = 0.95,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = True,
        target_kl: float | Schedule = 0.01,
        sub_sampling_factor: int = 1,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        backend: replay.Backend | None = None,
        reward_signals: Any = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda,
            ent_coef=0.0,
            vf_coef=0.0,
            max_grad_norm=0.0,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            rollout_buffer_class=rollout_buffer_class,
            rollout_buffer_kwargs=rollout_buffer_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=ACTION_SPACES,
            backend=backend,
            reward_signals=reward_signals,
        )
        self.batch_size = batch_size
        self.cg_max_steps = cg_max_steps
        self.cg_damping = cg_damping
        self.line_search_shrinking_factor = line_search_shrinking_factor
        self.line_search_max_iter = line_search_max_iter
        self.n_critic_updates = n_critic_updates
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self.sub_sampling_factor = sub_sampling_factor
        self._check_options(self._hyperparameters())
        self._check_rollout_size(batch_size, normalize_advantage)
        if _init_setup_model:
            self._setup_model()

    def _check_options(self, hyper: dict[str, Any]) -> None:
        for name in ("batch_size", "sub_sampling_factor"):
            check_count(name, getattr(self, name))
        for name in ("cg_max_steps", "line_search_max_iter", "n_critic_updates"):
            if getattr(self, name) != 0:
                check_count(name, getattr(self, name))
        for name in ("cg_damping", "line_search_shrinking_factor", "target_kl"):
            if hyper[name] is None or not 0 <= hyper[name] < math.inf:
                raise ValueError(f"{name} must be a finite number that is not negative, not {hyper[name]!r}.")
        if self.use_masking or getattr(self.policy_class, "is_recurrent", False):
            raise ValueError("TRPO takes neither a recurrent policy nor action masks. PPO and A2C take both.")
        if hasattr(self, "_compute_actor_grad"):
            raise TypeError("canter's TRPO does not call `_compute_actor_grad`. Override `train` to change its update.")
        if not is_stock_method(self.extra_loss):
            raise TypeError("TRPO descends no loss that `extra_loss` could add to. PPO and A2C take one.")

    def _signal_passes(self) -> tuple[int, int | None]:
        return max(self.n_critic_updates, 1), self.batch_size

    def hessian_vector_product(
        self, params: list[nn.Parameter], grad_kl: Tensor, vector: Tensor, retain_graph: bool = True
    ) -> Tensor:
        """The damped Hessian of the divergence times `vector`, from its differentiable flat gradient `grad_kl`.

        Updates call this if it is overridden, or if the policy's distribution is of an unknown kind.
        """
        damping = self._hyperparameters()["cg_damping"] if callable(self.cg_damping) else self.cg_damping
        return flat_grad(grad_kl @ vector, params, retain_graph=retain_graph) + damping * vector

    def _curvature(self, new: Distribution, old: Distribution, actor: list[Any], plan: _Plan, hyper: Hyper) -> Product:
        divergence = kl_divergence(new, old)
        if plan.stock_product and (fisher := fisher_product(new, divergence.numel(), actor)):
            return lambda vector: fisher(vector) + hyper.cg_damping * vector
        slope = flat_grad(divergence.mean(), actor, create_graph=True, retain_graph=True)
        return lambda vector: self.hessian_vector_product(actor, slope, vector)

    def _improve_actor(
        self, plan: _Plan, values: Tensor, batch: RolloutBufferSamples
    ) -> tuple[Tensor, tuple[bool, ...]]:
        """Returns what `line_search` does, and which of the policy's parameters are the actor's."""
        hyper, policy = plan.hyper.unpack(values), self.policy
        if plan.backup is not None:
            plan.backup.take()
        actions = batch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
        advantages = standardize(batch.advantages, 1, plan.ranks) if hyper.normalize_advantage else batch.advantages

        def agreed(own: Tensor) -> Tensor:
            return average(own) if plan.ranks > 1 else own

        def surrogate(distribution: Distribution) -> Tensor:
            return ((distribution.log_prob(actions).flatten() - batch.old_log_prob).exp() * advantages).mean()

        def judge() -> tuple[Tensor, Tensor]:
            moved = policy.get_distribution(batch.observations)
            return agreed(surrogate(moved)), agreed(kl_divergence(moved, old).mean())

        with torch.no_grad():
            shown = policy.get_distribution(batch.observations)  # a custom policy may fill this same object again
            old = shown.snapshot() if isinstance(shown, Distribution) else copy.copy(shown)
        present = policy.get_distribution(batch.observations)
        objective = surrogate(present)
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        if not objective.requires_grad:  # only the critic is being trained
            return torch.nn.functional.pad(agreed(objective)[None], (0, 2)), (False,) * len(trainable)
        slopes = torch.autograd.grad(objective, trainable, retain_graph=True, allow_unused=True)
        actor = [parameter for parameter, slope in zip(trainable, slopes) if slope is not None]
        gradient = agreed(join([slope for slope in slopes if slope is not None]))
        replay.require(gradient.isfinite(), BadLossError, "The policy_objective's gradient is not finite")

        own_curvature = self._curvature(present, old, actor, plan, hyper)

        def curvature(vector: Tensor) -> Tensor:
            return agreed(own_curvature(vector))

        direction = conjugate_gradient_solver(curvature, gradient, plan.cg_steps, agreed=agreed)
        step = direction * (2 * hyper.target_kl / (direction * curvature(direction)).sum()).sqrt()  # appendix C
        with torch.no_grad():
            limits = hyper.target_kl, hyper.line_search_shrinking_factor, plan.tries
            outcome = line_search(actor, agreed(step), judge, agreed(objective), *limits)
        return outcome, tuple([slope is not None for slope in slopes])

    def _critic_loss(self, batch: RolloutBufferSamples, hyper: Hyper) -> Loss:
        loss = value_error(self.policy.predict_values(batch.observations).flatten(), batch.returns).mean()
        return Loss(loss, loss.detach()[None])

    def _fit_critic(self, actor: list[nn.Parameter]) -> np.ndarray:
        """Returns each minibatch's loss. The actor is frozen meanwhile, or it would leave the trust region."""
        if not self.n_critic_updates:
            return np.empty(0)
        try:
            for parameter in actor:
                parameter.requires_grad_(False)
            work = self.rollout_buffer, {"max_grad_norm": None}, self.n_critic_updates, self.batch_size, self.device
            return fit(
                self._runtime, self._critic_loss, 1, self.policy.optimizer, *work, self, ["value_loss"]
            ).statistics
        finally:
            for parameter in actor:
                parameter.requires_grad_(True)

    def train(self) -> None:
        engine, policy, buffer, hyper = self._runtime, self.policy, self.rollout_buffer, self._hyperparameters()
        self._check_options(hyper)
        engine.set_training_mode(policy, True)
        self._update_learning_rate(policy.optimizer)
        layout, is_stock = HyperLayout.of(hyper), is_stock_method(self.hessian_vector_product)
        backup = engine.safeguards.backup(self)
        plan = _Plan(layout, self.cg_max_steps, self.line_search_max_iter, is_stock, backup, self._ranks)
        if engine.team is not None:
            counts = ("cg_max_steps", "line_search_max_iter", "n_critic_updates", "sub_sampling_factor")
            engine.team.agree_on_update(policy.optimizer, buffer, **hyper, **{n: getattr(self, n) for n in counts})
        values = np.array([hyper[name] for name in layout.names], np.float32)
        improve = engine.step("trust region", self._improve_actor, grad=True, noise=engine.noise, borrow=True)

        outcomes = []
        for batch in buffer.get(None):
            if self.sub_sampling_factor > 1:
                batch = map_leaves(lambda column: column[:: self.sub_sampling_factor].contiguous(), batch)
            try:
                outcome, is_actors = improve(plan, values, batch, device=self.device)
            except ValueError as error:
                if (clearer := explain_update(error, self, plan.backup, buffer)) is None:
                    raise
                raise clearer from None
            outcomes.append(outcome)
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        value_losses = self._fit_critic(list(itertools.compress(trainable, is_actors)))
        self._n_updates += 1

        record = self.logger.record
        for name, column in zip(("policy_objective", "kl_divergence_loss", "is_line_search_success"), zip(*outcomes)):
            record(f"train/{name}", safe_mean(column))
        record("train/value_loss", safe_mean(value_losses))
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if hasattr(policy, "log_std"):
            record("train/std", policy.log_std.exp().mean().item())

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "TRPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)

"""The base of algorithms that learn from each rollout and then drop it."""

import math
import warnings
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.data.buffers import BaseBuffer
from canter.data.rollout import DictRolloutBuffer, RolloutBuffer
from canter.data.samples import RolloutBufferSamples, row_weights
from canter.data.sequences import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer
from canter.envs.masks import mask_size
from canter.nets.actor_critic import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.nets.adopt import adopt_policy
from canter.nets.policies import BasePolicy, masking
from canter.nets.recurrent import RECURRENT_POLICIES, RNNStates, paired
from canter.ops.losses import batch_mean
from canter.ops.returns import explained_variance
from canter.ops.schedules import Schedule, value_at
from canter.replay.tree import map_leaves
from canter.signals.critic import SignalCritic
from canter.training.callbacks import BaseCallback, MaybeCallback
from canter.training.engine import is_small
from canter.training.hyper import Hyper, check_count, discount_value
from canter.training.informed_rollouts import InformedRollout
from canter.training.minibatches import Fit, Loss, fit
from canter.training.resume import Folder
from canter.training.rollouts import Rollout
from canter.training.scanned_rollouts import collect_in_scans, is_tensor_env
from canter.training.sealing import on_policy_is_sealed
from canter.training.signalled import Signalled

Self = TypeVar("Self", bound="OnPolicyAlgorithm")
_SHARED_STATISTICS = ("entropy_loss", "loss", "extra_loss")
ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_WATCHED = frozenset({"gamma", "gae_lambda", "n_steps", "n_envs", "normalize_advantage", "rollout_buffer"})


class Evaluation(NamedTuple):
    """What the policy now makes of a minibatch. All shapes are [batch]."""

    values: Tensor
    log_prob: Tensor
    """With PPO's `ratio="per_entry"`, this and the minibatch's `old_log_prob` are [batch, entries]."""
    entropy: Tensor
    """Estimated as `-log_prob` where the distribution has no formula for it."""


class OnPolicyAlgorithm(Signalled):
    """The arguments not listed here are `BaseAlgorithm`'s. Each coefficient may be a schedule, like the learning rate.

    :param n_steps: steps of each environment in one rollout.
    :param gamma: the discount.
    :param gae_lambda: how far advantages look ahead, from 0 (one step) to 1 (the whole return).
    :param ent_coef: the weight of the entropy bonus.
    :param vf_coef: the weight of the value loss.
    :param max_grad_norm: gradients are scaled down to this joint norm.
    :param rollout_buffer_class: built with `rollout_buffer_kwargs`; the default suits the observation space.
    :param use_masking: take only the actions that the environment allows, and learn from their probabilities alone.
    :param reward_signals: what to learn from, if not just the environment's reward: see `canter.signals`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ActorCriticPolicy,
        "CnnPolicy": ActorCriticCnnPolicy,
        "MultiInputPolicy": MultiInputActorCriticPolicy,
        **RECURRENT_POLICIES,
    }
    coefficients: ClassVar[tuple[str, ...]] = ("ent_coef", "vf_coef", "max_grad_norm")
    _schedule_names: ClassVar[tuple[str, ...]] = ("gamma", "gae_lambda")
    _statistics: ClassVar[tuple[str, ...]] = ()
    """The names of what `_policy_and_value_losses` reports."""
    rollout_buffer: Any
    signal_critic: Any = None
    """Estimates each reward signal but the first, which the policy's own critic does."""
    use_masking = False
    _shares_training = True
    _last_told: dict[str, Any] | None = None
    """What the latest step since a reset said about action masks."""
    _buffer_is_stale = False
    _default_buffers: ClassVar[tuple[type[RolloutBuffer], ...]] = (RolloutBuffer, DictRolloutBuffer)
    """For a policy without memory: with any other observations, and with a Dict."""

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule,
        n_steps: int,
        gamma: float | Schedule,
        gae_lambda: float | Schedule,
        ent_coef: float | Schedule,
        vf_coef: float | Schedule,
        max_grad_norm: float | Schedule | None,
        use_sde: bool,
        sde_sample_freq: int,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        monitor_wrapper: bool = True,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        supported_action_spaces: tuple[type[spaces.Space], ...] | None = None,
        *,
        use_masking: bool = False,
        backend: replay.Backend | None = None,
        reward_signals: Any = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            policy_kwargs,
            stats_window_size,
            tensorboard_log,
            verbose,
            device,
            True,
            monitor_wrapper,
            seed,
            use_sde,
            sde_sample_freq,
            supported_action_spaces,
            backend=backend,
        )
        self.n_steps = n_steps
        self.gamma = gamma
        self.gae_lambda = gae_lambda
        self.ent_coef = ent_coef
        self.vf_coef = vf_coef
        self.max_grad_norm = max_grad_norm
        self.use_masking = use_masking
        self.reward_signals = reward_signals
        self.rollout_buffer_class: Any = rollout_buffer_class
        self.rollout_buffer_kwargs = dict(rollout_buffer_kwargs or {})
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        self._begin_setup()
        if self.use_masking and not mask_size(self.action_space):
            raise AssertionError(
                "The algorithm only supports masks for Discrete, MultiDiscrete and MultiBinary actions, "
                f"and {self.action_space} was provided."
            )
        self.policy = self._make_policy()
        adopt_policy(self.policy)
        self._place_policy()
        self._maybe_recommend_cpu()
        self._forget()
        self._make_buffer()
        self._make_signals()
        self._signals_changed()

    def _make_policy(self) -> BasePolicy:
        # The maskable policies, canter's and sb3-contrib's, are for discrete actions and do not know the argument.
        is_maskable = any(
            base.__name__ == "MaskableActorCriticPolicy" for base in getattr(self.policy_class, "__mro__", ())
        )
        noise = {} if is_maskable else {"use_sde": self.use_sde}
        return self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **noise, **self.policy_kwargs
        )

    def _make_buffer(self) -> None:
        remembers = self.policy.is_recurrent
        if self.rollout_buffer_class is None:
            classes = (RecurrentRolloutBuffer, RecurrentDictRolloutBuffer) if remembers else self._default_buffers
            self.rollout_buffer_class = classes[isinstance(self.observation_space, spaces.Dict)]
        elif remembers and not issubclass(self.rollout_buffer_class, RecurrentRolloutBuffer):
            name = self.rollout_buffer_class.__name__
            raise TypeError(
                f"A recurrent policy needs a buffer that derives from RecurrentRolloutBuffer, unlike {name}."
            )
        self.rollout_buffer = self.rollout_buffer_class(
            self.n_steps,
            self.observation_space,
            self.action_space,
            *([(self.n_steps, *self._last_lstm_states.pi[0].shape)] if remembers else []),
            device=self.device,
            gamma=discount_value("gamma", self.gamma, self._current_progress_remaining),
            gae_lambda=discount_value("gae_lambda", self.gae_lambda, self._current_progress_remaining),
            n_envs=self.n_envs,
            **self.rollout_buffer_kwargs,
        )

    def _check_rollout_size(self, batch_size: int, normalises: bool, stacklevel: int = 4) -> None:
        rows = 0 if self.env is None else self.n_steps * self.n_envs
        if normalises and rows == 1:
            raise AssertionError("`n_steps * n_envs` must be greater than 1: one advantage alone cannot be normalised.")
        if (rest := rows % batch_size) and not getattr(self.policy_class, "is_recurrent", False):
            warnings.warn(
                f"A rollout has n_steps * n_envs = {rows} steps, which batch_size={batch_size} does not "
                f"divide: in each epoch there will be a truncated mini-batch of size {rest}.",
                stacklevel=stacklevel,
            )

    def _maybe_recommend_cpu(self, mlp_class_name: str = "ActorCriticPolicy") -> None:
        if self.device.type != "cpu" and self.policy_class.__name__ == mlp_class_name and is_small(self.policy):
            warnings.warn(
                f"You are trying to run {type(self).__name__} on the GPU. "
                'A network this small is faster compiled for the CPU: pass device="cpu" or "auto".',
                stacklevel=2,
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self._assigning(name, value) if name in _WATCHED else value)

    def _assigning(self, name: str, value: Any) -> Any:
        """Checks an option that is about to be assigned, tells the buffer, and returns the value to keep."""
        buffer = vars(self).get("rollout_buffer")
        if name == "rollout_buffer":
            self._attach(value)
            self._buffer_is_stale = False
        elif name in ("n_steps", "n_envs"):
            value = check_count(name, value)
            if buffer is not None and value != getattr(self, name):
                self._buffer_is_stale = True  # it may be half full, so it cannot be resized yet
        elif name == "normalize_advantage":
            value = bool(value)
        elif buffer is not None:
            setattr(buffer, name, discount_value(name, value, self._current_progress_remaining))
        return value

    # Reward signals

    def _signals_changed(self) -> None:
        others = () if self.signals is None or self._has_head_for_each_signal() else self.signals.names[1:]
        if not others:
            vars(self).pop("signal_critic", None)
        elif self.signal_critic is None or self.signal_critic.names != others:
            self.signal_critic = SignalCritic(others, self.observation_space, self.device)

    def _has_head_for_each_signal(self) -> bool:
        return len(vars(self.policy).get("value_heads") or ()) > 1

    def _signal_parts(self) -> list[str]:
        return super()._signal_parts() + ["signal_critic", "signal_critic.optimizer"] * (self.signal_critic is not None)

    def _signal_passes(self) -> tuple[int, int | None]:
        """The epochs and the minibatch size with which the signals learn from each rollout."""
        return getattr(self, "n_epochs", 1), getattr(self, "batch_size", None)

    def _before_learning(self) -> None:
        if self._has_head_for_each_signal():
            raise ValueError(
                "This policy has a value head for each of several reward signals, which only `canter learn` trains. "
                "Go on with its --resume or --initialize-from."
            )
        super()._before_learning()

    # Collecting

    def _forget(self) -> None:
        if self.policy.is_recurrent:
            self._last_lstm_states = RNNStates(*(self.policy.initial_state(self.n_envs) for _ in range(2)))

    def _start_episodes(self) -> None:
        super()._start_episodes()
        self._last_told = None
        self._forget()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_last_lstm_states", "signal_critic"]

    def _act(self, obs: Any, masks: Tensor | None = None, *memory: Tensor) -> tuple[Tensor, ...]:
        """Actions, values and log-likelihoods. `memory` is the episode starts and the states' parts, which move on."""
        if not memory:
            return self.policy(obs, **masking(masks))
        *results, states = self.policy(obs, paired(memory[1:]), memory[0], **masking(masks))
        return *results, *states.pi, *states.vf

    def _estimate_values(self, obs: Any, *memory: Tensor) -> Tensor:
        return self.policy.predict_values(obs, memory[1:], memory[0]) if memory else self.policy.predict_values(obs)

    def _reset_noise(self, n_envs: int) -> None:
        self.policy.reset_noise(n_envs)

    def _attach(self, buffer: Any) -> None:
        if isinstance(buffer, BaseBuffer):
            buffer.attach(self._runtime, self._runtime.noise)

    def _refresh_buffer(self) -> None:
        """Brings the buffer up to date with the options, between two rollouts."""
        buffer = self.rollout_buffer
        if self._buffer_is_stale:
            buffer.buffer_size, buffer.n_envs, self._buffer_is_stale = self.n_steps, self.n_envs, False
        if callable(self.gamma):
            buffer.gamma = value_at(self.gamma, self._current_progress_remaining)
        if callable(self.gae_lambda):
            buffer.gae_lambda = value_at(self.gae_lambda, self._current_progress_remaining)

    def collect_rollouts(self, env: Any, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        """Fills `rollout_buffer` with this many steps of each environment. False if the callback stopped it first."""
        if self._last_obs is None:
            raise AssertionError("There is no observation to act on yet: `_setup_learn` resets the environment.")
        self._runtime.set_training_mode(self.policy, False)
        if rollout_buffer is self.rollout_buffer:
            self._refresh_buffer()
        else:
            self._attach(rollout_buffer)
        rollout_buffer.reset()
        work = env, callback, rollout_buffer, n_rollout_steps
        rollout = self._runtime.rollout_plan(self._make_rollout, *work)
        return (rollout if rollout.can_run(*work) else self._make_rollout(*work)).run()

    def _make_rollout(self, env: Any, *work: Any) -> Rollout:
        rollout = self._rollout_class()(self, env, *work)
        if is_tensor_env(env):
            rollout.collect = collect_in_scans
        return rollout

    def _rollout_class(self) -> type[Rollout]:
        return InformedRollout if self.use_masking or self.policy.is_recurrent else Rollout

    # Updating

    def extra_loss(self, batch: RolloutBufferSamples, evaluation: Evaluation, hyper: Hyper) -> Tensor | float | None:
        """Override this to add a term to the loss. Return a scalar, or one value for each sample, to be averaged.

        It is replayed with the rest of the update, and logged as `train/extra_loss`. Name any weight that changes
        during the run in `coefficients`, and read it from `hyper`.
        """
        return None

    def _policy_and_value_losses(self, batch: RolloutBufferSamples, evaluation: Evaluation, hyper: Hyper) -> Loss:
        """The algorithm's own loss without the entropy bonus, with a statistic for each of `_statistics`."""
        raise NotImplementedError(f"{type(self).__name__} must define `train` or `_policy_and_value_losses`")

    def _loss(self, batch: Any, hyper: Hyper) -> Loss:
        actions = batch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else batch.actions
        memory = (batch.lstm_states, batch.episode_starts) if self.policy.is_recurrent else ()
        masks = masking(getattr(batch, "action_masks", None))
        values, log_prob, entropy = self.policy.evaluate_actions(batch.observations, actions, *memory, **masks)
        log_prob = log_prob.flatten()  # a column would broadcast against the advantages without any error
        evaluation = Evaluation(values.flatten(), log_prob, -log_prob if entropy is None else entropy)
        judged, evaluation = self._as_judged(batch, evaluation, hyper)
        if hyper.padded:  # by a buffer of the user's, as sb3-contrib's does
            real, states = batch.mask > 0, batch.lstm_states
            evaluation, rows = map_leaves(lambda column: column[real], (evaluation, judged._replace(lstm_states=())))
            return self._total_loss(rows._replace(lstm_states=states), evaluation, hyper)
        return self._total_loss(judged, evaluation, hyper)

    def _as_judged(self, batch: Any, evaluation: Evaluation, hyper: Hyper) -> tuple[Any, Evaluation]:
        """The two as the losses take them. The policy's `action_dist` still holds this minibatch."""
        return batch, evaluation

    def _total_loss(self, batch: Any, evaluation: Evaluation, hyper: Hyper) -> Loss:
        own, statistics, stop = self._policy_and_value_losses(batch, evaluation, hyper)
        weights = row_weights(batch)
        entropy_loss = -batch_mean(evaluation.entropy, weights)
        total = own + hyper.ent_coef * entropy_loss
        extra = self.extra_loss(batch, evaluation, hyper)
        if extra is not None:
            if isinstance(extra, Tensor):
                extra = batch_mean(extra, weights if extra.dim() else None)
            else:
                extra = torch.full_like(total, extra)
            total = total + extra
        with torch.no_grad():
            shared = torch.stack([entropy_loss, total, torch.full_like(total, torch.nan) if extra is None else extra])
            return Loss(total, torch.cat([statistics, shared]), stop)

    def _fit(self, hyper: dict[str, Any], epochs: int, batch_size: int | None, **manner: Any) -> Fit:
        """Learns from the rollout. The keywords are those of `fit`."""
        policy, count = self.policy, len(self._statistics) + len(_SHARED_STATISTICS)
        self._runtime.set_training_mode(policy, True)
        self._update_learning_rate(policy.optimizer)
        result = fit(
            self._runtime,
            self._loss,
            count,
            policy.optimizer,
            self.rollout_buffer,
            hyper,
            epochs,
            batch_size,
            self.device,
            model=self,
            names=self._statistics + _SHARED_STATISTICS,
            **manner,
        )
        vars(self)["_n_updates"] += result.epochs  # which spares three `__setattr__`s
        if (meter := self._runtime.meter) is not None:
            meter.minibatches += len(result.statistics) - result.stopped
        return result

    def _log_fit(self, result: Fit) -> dict[str, list[float]]:
        """Records what all algorithms do about an update, and returns each statistic's column by name."""
        policy, buffer, record = self.policy, self.rollout_buffer, self.logger.record
        names = self._statistics + _SHARED_STATISTICS
        columns = self._runtime.last_statistics = dict(zip(names, result.statistics.T.tolist()))
        for name, column in columns.items():
            if name != "loss" and not (name == "extra_loss" and math.isnan(column[0])):  # NaN means that there is none
                record(f"train/{name}", sum(column) / len(column))
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if (log_std := policy._parameters.get("log_std", vars(policy).get("log_std"))) is not None:
            record("train/std", float(np.exp(log_std.numpy(force=True)).sum()) / log_std.numel())
        return columns

    def train(self) -> None:
        """Learns from the rollout in `rollout_buffer`."""
        raise NotImplementedError

    def dump_logs(self, iteration: int = 0) -> None:
        if iteration > 0:
            self.logger.record("time/iterations", iteration, exclude="tensorboard")
        super().dump_logs()

    def _collect(self, callback: BaseCallback) -> bool:
        return self.collect_rollouts(self.env, callback, self.rollout_buffer, n_rollout_steps=self.n_steps)

    def _iterate(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        self._runtime.renew_seal(on_policy_is_sealed, self, callback)
        if self._last_obs is None:  # a callback has called `set_env`
            self._start_episodes()
        self._refresh_buffer()  # an overriding `collect_rollouts` does not
        signals, self._runtime.has_signalled = self.signals, False
        team = getattr(self._runtime, "team", None)
        if not (self._collect(callback) if team is None else team.collect(callback)):
            return False
        if signals is not None and self.signals is not None and not self._runtime.has_signalled:
            raise TypeError(
                f"{type(self).__name__} collects rollouts in its own way, so it cannot have reward_signals."
            )
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if log_interval and iteration % log_interval == 0:
            self.dump_logs(iteration)
        is_read = self.num_timesteps >= min(self._total_timesteps, self._runtime.interlude_step)
        self._runtime.skips_next_log = not is_read and not (log_interval and (iteration + 1) % log_interval == 0)
        self._runtime.timed(self.train)()
        return True

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "OnPolicyAlgorithm",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)

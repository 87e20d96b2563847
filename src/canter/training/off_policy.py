"""The base of algorithms that keep their experience in a replay buffer, and learn from it again and again."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch.optim import Optimizer

from canter import replay
from canter.data.buffers import BaseBuffer
from canter.data.replay import ReplayBuffer, adopt
from canter.data.samples import Transitions
from canter.envs.base import finished
from canter.envs.masks import final_mask, read_masks
from canter.envs.unscaled import as_model_sees, ending_in, unscaled_final
from canter.nets.adopt import adopt_policy
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.training.action_noise import ActionNoise, noise_as_data, noise_from_data
from canter.training.callbacks import BaseCallback, MaybeCallback
from canter.training.datasets import model_for_dataset
from canter.training.exploration import Exploring
from canter.training.hyper import Hyper, check_count, discount_value
from canter.training.off_policy_buffer import BufferKeeping
from canter.training.off_policy_engine import OffPolicyEngine
from canter.training.off_policy_signals import Rewarding, SignalUpdater
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder
from canter.training.sealed_run import SealedRun, can_run_sealed
from canter.training.sealing import is_constant, off_policy_is_sealed
from canter.training.transitions import MaskedStretch, RolloutReturn, Stretch, TrainFreq, as_train_freq
from canter.training.updates import Descent, Outcome, Report, Turn, Updater, means_of

Self = TypeVar("Self", bound="OffPolicyAlgorithm")
_BUFFER_OPTIONS = ("buffer_size", "optimize_memory_usage", "prioritized_replay", "use_masking")


class OffPolicyAlgorithm(BufferKeeping, Exploring, Rewarding):
    """The arguments not listed here are `BaseAlgorithm`'s. Each coefficient may be a schedule, like the learning rate.

    :param buffer_size: how many transitions are kept, over all environments.
    :param learning_starts: steps of random actions before the first update.
    :param batch_size: transitions in one gradient step.
    :param tau: the share of the way that a target network moves towards its original in one update.
    :param gamma: the discount.
    :param train_freq: how much to collect between updates: steps of each environment, or `(n, "episode")`.
    :param gradient_steps: in each update; -1 is one for every transition collected.
    :param action_noise: added to Box actions, scaled to [-1, 1], while collecting.
    :param replay_buffer_class: built with `replay_buffer_kwargs`; the default suits the other options.
    :param optimize_memory_usage: store an observation once, and not again as the one that follows the step before.
    :param n_steps: how many rewards a target adds up before it trusts a value.
    :param use_sde_at_warmup: with gSDE, use the policy and not random actions before `learning_starts` too.
    :param sde_support: whether the policy takes `use_sde`.
    :param prioritized_replay: sample transitions by the size of their last error (Schaul et al. 2016).
    :param use_masking: take only the discrete actions that the environment allows, and assume the same in targets.
    :param param_noise: explore with perturbed weights; True or an `AdaptiveParamNoiseSpec`.
    :param reward_signals: what to learn from in place of the environment's reward alone; see `canter.signals`.
    :param reward_signal_steps_per_update: steps between updates of their networks. None is one each gradient step.
    """

    coefficients: ClassVar[tuple[str, ...]] = ("gamma", "tau")
    _expected_classes: ClassVar[Mapping[str, type]] = {
        **Exploring._expected_classes,
        "replay_buffer_class": BaseBuffer,
        "noise_class": ActionNoise,
    }
    train_freq: Any

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float | Schedule = 0.005,
        gamma: float | Schedule = 0.99,
        train_freq: int | tuple[int, str] = (1, "step"),
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        device: torch.device | str = "auto",
        support_multi_env: bool = False,
        monitor_wrapper: bool = True,
        seed: int | None = None,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        sde_support: bool = True,
        supported_action_spaces: tuple[type[spaces.Space], ...] | None = None,
        *,
        prioritized_replay: bool = False,
        use_masking: bool = False,
        param_noise: bool | AdaptiveParamNoiseSpec | None = None,
        reward_signals: Any = None,
        reward_signal_steps_per_update: float | None = None,
        backend: replay.Backend | None = None,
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
            support_multi_env,
            monitor_wrapper,
            seed,
            use_sde,
            sde_sample_freq,
            supported_action_spaces,
            backend=backend,
        )
        self._runtime = OffPolicyEngine(backend, device)
        self.buffer_size = buffer_size
        self.learning_starts = learning_starts
        self.batch_size = batch_size
        self.tau = tau
        self.gamma = gamma
        self.train_freq = train_freq
        self.gradient_steps = gradient_steps
        self.action_noise = action_noise
        self.replay_buffer_class = replay_buffer_class
        self._default_buffer_class = None
        self.replay_buffer_kwargs = dict(replay_buffer_kwargs or {})
        self.optimize_memory_usage = optimize_memory_usage
        self.n_steps = n_steps
        self.use_sde_at_warmup = use_sde_at_warmup
        self.prioritized_replay = prioritized_replay
        self.use_masking = use_masking
        self.param_noise = param_noise
        self.reward_signals = reward_signals
        if reward_signal_steps_per_update is not None:
            self.reward_signal_steps_per_update = reward_signal_steps_per_update
        self.replay_buffer = None
        if sde_support:
            self.policy_kwargs["use_sde"] = use_sde
        if env is not None:
            self._check_exploration()

    @classmethod
    def from_dataset(cls: type[Self], policy: str | type[BasePolicy], dataset: Any, **options: Any) -> Self:
        """A model with a dataset's spaces and no environment, whose replay buffer holds that dataset.

        :param dataset: whatever `canter.demonstrations.as_demonstrations` takes.
        :param options: the constructor's. By default the buffer is just large enough, and `learning_starts` is 0.
        """
        return model_for_dataset(cls, policy, dataset, options)

    def _setup_model(self) -> None:
        self._begin_setup()
        self._convert_train_freq()
        if self.replay_buffer is None:
            self.replay_buffer = self._make_buffer()
        self.policy = self._make_policy()
        adopt_policy(self.policy)
        self._place_policy()
        self.replay_buffer.device = self.device
        self._make_signals()
        self._check_signals(self.replay_buffer)
        self._create_aliases()

    def _create_aliases(self) -> None:
        """Runs once the policy is made. A subclass may name its parts here."""

    def _convert_train_freq(self) -> None:
        self.train_freq = self.train_freq  # assigning converts

    def __setattr__(self, name: str, value: Any) -> None:
        buffer = vars(self).get("replay_buffer")
        if name == "train_freq":
            value = as_train_freq(value)
        elif name in ("batch_size", "n_steps"):
            value = check_count(name, value)
        elif name == "replay_buffer" and value is not None:
            adopt(value).attach(self._runtime, self._runtime.noise)
        is_fixed = name in _BUFFER_OPTIONS or (name == "n_steps" and not hasattr(buffer, name))
        if is_fixed and buffer is not None and value != getattr(self, name):
            warnings.warn(f"The replay buffer exists already, and keeps the {name} it was made with.", stacklevel=2)
        if name in ("gamma", "n_steps") and hasattr(buffer, name):
            progress = self._current_progress_remaining
            setattr(buffer, name, value if name == "n_steps" else discount_value(name, value, progress))
            if name == "n_steps" and isinstance(buffer, ReplayBuffer) and "gamma" not in self.replay_buffer_kwargs:
                buffer.gamma = discount_value("gamma", self.gamma, progress)  # an assigned one had no use for it so far
        super().__setattr__(name, value)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._fit_buffer_to_env()
        self._fit_exploration_to_env()

    # Collecting

    def _start_episodes(self) -> None:
        if self.replay_buffer is not None:
            self.replay_buffer.end_episodes()
        super()._start_episodes()
        if self._vec_normalize_env is not None:
            self._last_original_obs = as_model_sees(self.env, self._vec_normalize_env, self._last_original_obs)
        if self.action_noise is not None:
            self.action_noise.reset()
        self._last_action_masks, self._runtime.perturbation.is_due = None, True
        self._masks()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._runtime.awaits_buffer = False
        if self.env is None and self.replay_buffer is not None and self.replay_buffer.size():
            raise AssertionError(
                "The model has no environment to learn in: call set_env, or learn from its replay buffer alone with "
                "canter.experiment.OfflineTrainer(model, max_epoch=..., step_per_epoch=...).run()."
            )
        if self.env is not None:
            self._check_exploration()
            self._fit_exploration_to_env()
            if hasattr(self.replay_buffer, "set_env") and self.replay_buffer.env is None:  # as in a copy
                self.replay_buffer.set_env(self.env)
            if self._vec_normalize_env is not None and self._last_original_obs is None:
                self._last_original_obs = self._last_obs  # which came before any scaling, if the episode goes on
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def collect_rollouts(
        self,
        env: Any,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Adds `train_freq` of experience to `replay_buffer`, and logs after every `log_interval` episodes."""
        if self._last_obs is None:
            raise AssertionError("There is no observation to act on yet: `_setup_learn` resets the environment.")
        self._runtime.set_training_mode(self.policy, False)
        kind = MaskedStretch if self.use_masking else Stretch
        stretch = self._runtime.rollout_plan(
            kind, self, env, callback, replay_buffer, action_noise, learning_starts, log_interval
        )
        return stretch.run(train_freq if type(train_freq) is TrainFreq else as_train_freq(train_freq))

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
        **more: Any,
    ) -> None:
        """Stores a step as it was before any `VecNormalize`, and makes `new_obs` the present observation.

        :param more: for the buffer's `add`.
        """
        state, normalizer = self.__dict__, self._vec_normalize_env
        obs, following, ended = state["_last_obs"], new_obs, finished(dones)
        if normalizer is not None:
            obs, reward = state["_last_original_obs"], normalizer.get_original_reward()
            state["_last_original_obs"] = following = as_model_sees(self.env, normalizer, normalizer.get_original_obs())
        if ended:
            finals = {i: final for i in ended if (final := infos[i].get("terminal_observation")) is not None}
            for i, final in finals.items() if normalizer is not None else ():
                finals[i] = as_model_sees(self.env, normalizer, unscaled_final(normalizer, i, final))
            following = ending_in(self.observation_space, following, finals)
        if state["use_masking"]:
            masks, state["_last_action_masks"] = self._masks(), read_masks(self.env, {"dones": dones, "infos": infos})
            allowed = state["_last_action_masks"].copy()
            for index in ended:
                allowed[index] = final_mask(infos[index])
            more.update(action_masks=masks, next_action_masks=allowed)
        if more:
            replay_buffer.add(obs, following, buffer_action, reward, dones, infos, **more)
        else:
            replay_buffer.add(obs, following, buffer_action, reward, dones, infos)
        state["_last_obs"] = new_obs

    # Updating

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        """One gradient step. `batch.discounts` is always there."""
        raise NotImplementedError(f"{type(self).__name__} must define `train` or `_update`")

    def _optimizers(self) -> list[Optimizer]:
        """Those that `_update` steps. All follow the learning rate."""
        return [self.policy.optimizer]

    def _turn(self, gradient_step: int) -> Turn:
        """The switches that `hyper` has for this step of an update. `_n_updates` counts the step already."""
        return ()

    def _plan_update(self) -> Updater:
        stepped = self._optimizers()
        self._update_learning_rate(stepped[0] if len(stepped) == 1 else stepped)
        hyper = self._hyperparameters()
        buffer = self._runtime.whole_buffer or self.replay_buffer
        kind = Updater if self.signals is None else SignalUpdater
        return kind(self._runtime, self._update, hyper, stepped, buffer, self._vec_normalize_env, model=self)

    def _steady_rate(self) -> float | None:
        """The learning rate, if neither it nor any coefficient of the update follows a schedule."""
        names = set(self._schedule_names) - {"exploration_schedule"}
        return self.lr_schedule(1.0) if all(is_constant(getattr(self, name, None)) for name in names) else None

    def _follow_schedules(self, updater: Updater) -> None:
        """Under a seal, the updater may have been made for an earlier update. Only schedules can have moved since."""
        if (rate := self._runtime.steady_rate(self._steady_rate)) is None:
            self._update_learning_rate(updater.optimizers)
            updater.set_numbers(self._hyperparameters())
        else:
            self.logger.record("train/learning_rate", rate)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Takes this many gradient steps, each on a new batch from the replay buffer."""
        if not self.replay_buffer.can_sample():
            self.replay_buffer.sample(batch_size)  # which says why not
        self._runtime.set_training_mode(self.policy, True)
        updater = self._runtime.update_plan(self._plan_update)
        self._record_update(self._take_gradient_steps(updater, gradient_steps, batch_size))

    def _take_gradient_steps(self, updater: Updater, count: int, batch_size: int) -> list[Report]:
        state, buffer, progress = self.__dict__, self.replay_buffer, self._current_progress_remaining
        if replay.is_sealed():
            self._follow_schedules(updater)
        buffer.progress_remaining = progress
        if callable(self.gamma) and hasattr(buffer, "gamma"):
            buffer.gamma = discount_value("gamma", self.gamma, progress)
        reports = []
        for gradient_step in range(count):
            state["_n_updates"] += 1
            reports.append(updater.step(batch_size, self._turn(gradient_step), self.device))
            if self.param_noise and self._n_updates % self.param_noise.interval == 0:
                self._adapt_param_noise(buffer.sample(batch_size, env=self._vec_normalize_env))
        return reports

    def _record_update(self, reports: list[Report]) -> None:
        record = self.logger.record
        record("train/n_updates", self._n_updates, "tensorboard")
        for key, mean in means_of(reports):
            record(key, mean)

    def dump_logs(self) -> None:
        if replay.is_sealed() and not self.logger.output_formats:  # nobody would see it, and episodes can be short
            self.logger.dump(self.num_timesteps)
            return
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        if self.use_sde:
            self.logger.record("train/std", self.policy.actor.get_std().mean().item())
        if self.param_noise:
            self.logger.record("rollout/param_noise_stddev", self.param_noise.current_stddev)
        super().dump_logs()

    def _iterate(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        engine = self._runtime
        engine.renew_seal(off_policy_is_sealed, self, callback)
        if self._last_obs is None:  # a callback has called `set_env`
            self._start_episodes()
        collected = self.collect_rollouts(
            self.env,
            callback=callback,
            train_freq=self.train_freq,
            replay_buffer=self.replay_buffer,
            action_noise=self.action_noise,
            learning_starts=self.learning_starts,
            log_interval=log_interval,
        )
        if not collected.continue_training:
            return False
        if (steps := self.gradient_steps) < 0:
            steps = collected.episode_timesteps and max(round(collected.episode_timesteps * engine.updates_per_step), 1)
        if steps and self.num_timesteps > self.learning_starts and self.replay_buffer.can_sample():
            engine.timed(self.train)(gradient_steps=steps, batch_size=self.batch_size)
            if self.signals is not None:
                self._warn_if_signals_unused()
            if replay.is_sealed() and can_run_sealed(self):
                SealedRun(self, self.env, callback, self.replay_buffer, None, 0, log_interval).iterate(steps)
        return True

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        """See `BaseAlgorithm.learn`. Here `log_interval` counts episodes."""
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)

    # Saving

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "replay_buffer", "_default_buffer_class"]

    def _as_data(self, values: dict[str, Any]) -> dict[str, Any]:
        plain = {"action_noise": noise_as_data(self.action_noise), "replay_buffer_class": self._given_buffer_class()}
        plain["train_freq"] = (self.train_freq.frequency, self.train_freq.unit.value)
        plain["param_noise"] = self.param_noise and dataclasses.asdict(self.param_noise)
        return {name: plain.get(name, value) for name, value in values.items()}

    def _from_data(self) -> None:
        self.action_noise, self.param_noise = noise_from_data(self.action_noise), self.param_noise
        if self.replay_buffer is not None:  # it was saved with `include`
            self.replay_buffer = self.replay_buffer

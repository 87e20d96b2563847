"""What every algorithm has: an environment, a policy, a logger, and the loop that trains it."""

import copy
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.optim import Optimizer

from canter import replay
from canter.data.buffers import BaseBuffer
from canter.distributed.group import choose_gpu
from canter.distributed.launch import rank, refuse_ranks
from canter.envs.adapt import as_vec_env
from canter.envs.base import VecEnv
from canter.envs.lookup import introduce_to_peer
from canter.envs.normalize import VecNormalize, unwrap_vec_normalize
from canter.envs.spaces import check_for_correct_spaces
from canter.envs.structure import leaves
from canter.legacy import Guided, guided, hint
from canter.log.logger import configure_logger
from canter.nets.device import get_device
from canter.nets.policies import BasePolicy
from canter.ops.learning_rate import update_learning_rate
from canter.ops.schedules import FloatSchedule, Schedule
from canter.training.autograd_modes import able_to_train
from canter.training.callbacks import BaseCallback, CallbackList, MaybeCallback, as_callback
from canter.training.cloning.method import Pretrainable
from canter.training.engine import Engine
from canter.training.hyper import present_value
from canter.training.loop import Loop
from canter.training.persistence import Persistent
from canter.training.ranks import teamed
from canter.training.reporting import Reporting
from canter.training.resume import Folder, Run, checkpointed
from canter.training.seeding import Seeded
from canter.training.sharing import Shareable

Self = TypeVar("Self", bound="BaseAlgorithm")


class BaseAlgorithm(Persistent, Shareable, Pretrainable, Reporting, Seeded, Guided, ABC):
    """The base of all algorithms. Its options are its attributes, and assigning one takes effect.

    :param policy: a policy class, or its name in `policy_aliases`.
    :param env: a Gymnasium id, `Env` or `VectorEnv`, or a `VecEnv`. None only when loading.
    :param learning_rate: a number, or a function of the progress remaining, which falls from 1 to 0.
    :param policy_kwargs: for the policy's constructor.
    :param stats_window_size: how many episodes the logged means cover.
    :param tensorboard_log: a folder for TensorBoard runs.
    :param verbose: 0 is silent, and 1 prints the set-up and a table for each log.
    :param device: "auto" takes a GPU only for a network that is large enough to be faster there.
    :param support_multi_env: whether the algorithm can use several environments.
    :param monitor_wrapper: wrap a plain environment in a `Monitor`.
    :param seed: for the global generators, the environment and the model's own noise.
    :param use_sde: explore with state-dependent noise (gSDE).
    :param sde_sample_freq: steps between new gSDE matrices; -1 draws them once for each rollout.
    :param supported_action_spaces: the kinds of space that each part of an action may have.
    :param backend: "auto" replays what it can, "eager" nothing, and "replay" raises where "auto" would fall back.
        The default comes from `CANTER_BACKEND`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {}
    _expected_classes: ClassVar[Mapping[str, type]] = {
        "policy_class": BasePolicy,
        "rollout_buffer_class": BaseBuffer,
        "features_extractor_class": nn.Module,
        "activation_fn": nn.Module,
        "optimizer_class": Optimizer,
    }
    coefficients: ClassVar[tuple[str, ...]] = ()
    """Attributes that the loss gets in `hyper`. A subclass lists only those that it adds."""
    _all_coefficients: ClassVar[tuple[str, ...]] = ()
    _later_options: ClassVar[Mapping[str, Any]] = {}
    """The defaults of arguments that older checkpoints lack. At its default, such an option is as good as absent."""
    _shares_training = False
    """Whether several ranks can train it together."""
    check_finite = True
    """Whether training stops at an observation, reward, loss or gradient that is not finite, or at a wrong shape."""
    _not_state: ClassVar[tuple[str, ...]] = (
        *("_runtime", "_logger", "_custom_logger", "env", "_vec_normalize_env", "_normalization", "device"),
        *("rollout_buffer", "replay_buffer", "verbose", "tensorboard_log", "start_time"),
    )
    """What a checkpoint holds elsewhere, or what belongs to the process."""
    policy: Any
    observation_space: spaces.Space
    action_space: spaces.Space
    n_envs: int
    lr_schedule: Schedule

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)

        def gathered(attribute: str) -> tuple[str, ...]:
            return tuple({name: None for base in reversed(cls.__mro__) for name in vars(base).get(attribute, ())})

        cls._all_coefficients = gathered("coefficients")
        cls._schedule_names = gathered("_schedule_names") + cls._all_coefficients

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: Any,
        learning_rate: float | Schedule,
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
        supported_action_spaces: tuple[type[spaces.Space], ...] | None = None,
        *,
        backend: replay.Backend | None = None,
    ) -> None:
        choose_gpu()
        self._runtime = Engine(backend, device)
        self.policy_class = self._get_policy_from_name(policy) if isinstance(policy, str) else policy
        if isinstance(policy, nn.Module) or not callable(self.policy_class):
            raise TypeError(f'policy must be a name such as "MlpPolicy" or a class, not a {type(policy).__name__}.')
        self.policy_kwargs = dict(policy_kwargs or {})
        self.learning_rate = learning_rate
        self.tensorboard_log = tensorboard_log
        self.verbose = 0 if rank() else verbose
        self.device = get_device(device)
        self.seed = seed
        self.use_sde = use_sde
        self.sde_sample_freq = sde_sample_freq
        self._stats_window_size = stats_window_size
        self._support_multi_env = support_multi_env
        self.action_noise: Any = None

        self.num_timesteps = self._total_timesteps = self._num_timesteps_at_start = 0
        self._n_updates = self._episode_num = 0
        self._current_progress_remaining = 1.0
        self.start_time = 0
        self.ep_info_buffer: Any = None
        self.ep_success_buffer: Any = None
        self._last_obs: Any = None
        self._last_original_obs: Any = None
        self._last_episode_starts: Any = None
        self._custom_logger = False

        self.env: Any = None
        self._vec_normalize_env: VecNormalize | None = None
        if env is not None:
            env = self._wrap_env(env, self.verbose, monitor_wrapper)
            self._use_env(env)
            self.observation_space, self.action_space = env.observation_space, env.action_space
            self._check_env(policy, supported_action_spaces)

    def _check_env(self, policy: Any, action_kinds: tuple[type[spaces.Space], ...] | None) -> None:
        name = type(self).__name__
        if action_kinds and not all(isinstance(leaf, action_kinds) for _, leaf in leaves(self.action_space)):
            kinds = ", ".join(kind.__name__ for kind in action_kinds)
            raise AssertionError(f"{name} supports actions that are {kinds}, but {self.action_space} was provided.")
        if policy in ("MlpPolicy", "CnnPolicy") and isinstance(self.observation_space, spaces.Dict):
            raise ValueError(f"You must use `MultiInputPolicy` when working with dict observation space, not {policy}.")
        if self.use_sde and not isinstance(self.action_space, spaces.Box):
            raise ValueError(f"gSDE (use_sde=True) can only be used with continuous actions, not {self.action_space}.")
        for _, leaf in leaves(self.action_space):
            if isinstance(leaf, spaces.Box) and not np.isfinite([leaf.low, leaf.high]).all():
                raise AssertionError(
                    f"Continuous action space must have a finite lower and upper bound, unlike {leaf}."
                )

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        if policy_name not in self.policy_aliases:
            names = f" The names are {', '.join(self.policy_aliases)}."
            advice = hint(["policy names"], policy_name, self.policy_aliases) or names
            raise ValueError(f"Policy {policy_name} unknown.{advice}")
        return self.policy_aliases[policy_name]

    @abstractmethod
    def _setup_model(self) -> None:
        """Makes the networks, the optimizers and the buffer."""

    def _begin_setup(self) -> None:
        if "observation_space" not in vars(self):
            raise ValueError(
                f"{type(self).__name__} needs an environment. To use a saved model without one, `load` it."
            )
        self.verbose = 0 if rank() else self.verbose  # again, for a loaded model
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)

    def _place_policy(self) -> None:
        """Moves a new policy to its device, and has it share the model's back end."""
        self.device = self._runtime.place(self.policy, self.device)
        self.policy = self.policy.to(self.device)
        if self.verbose >= 1:
            print(self._describe_device())

    def _describe_device(self) -> str:
        reason = self._runtime.device_reason
        return f"Using {self.device} device" + (f" ({reason})" if reason else "")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy":
            self._share_runtime(vars(self).get(name), value)
        object.__setattr__(self, name, value)
        if name == "learning_rate" and "lr_schedule" in vars(self):
            self._setup_lr_schedule()

    def _share_runtime(self, old_policy: Any, new_policy: Any) -> None:
        """A runtime holds one policy's `predict`. Two policies that took turns on it would record on every call."""
        if isinstance(old_policy, BasePolicy) and old_policy._runtime is self._runtime:
            old_policy._runtime = replay.Runtime(self.backend)
        if isinstance(new_policy, BasePolicy):
            new_policy._runtime = self._runtime

    def __getstate__(self) -> dict[str, Any]:
        """A copy, like a loaded model, makes a logger of its own: open files cannot be copied."""
        return {name: value for name, value in vars(self).items() if name != "_logger"} | {"_custom_logger": False}

    def _copy_to_fill(self: Self) -> Self:
        """For a checkpoint that holds a second model, such as an opponent: one without environment or experience."""
        left_out = [vars(self).get(name) for name in ("env", "_vec_normalize_env", "_normalization", "replay_buffer")]
        return copy.deepcopy(self, {id(part): None for part in left_out})

    # The back end

    @property
    def backend(self) -> replay.Backend:
        return self._runtime.backend

    @backend.setter
    def backend(self, backend: replay.Backend | None) -> None:
        self._runtime.backend = replay.resolve_backend(backend)

    def backend_report(self) -> replay.BackendReport:
        """How each piece of the work last ran: replayed, or eagerly and why. Print it, or read its `pieces`."""
        heading = f'backend="{self.backend}". {self._describe_device()}.'
        return replay.BackendReport(heading, self._runtime.pieces(), self._runtime.compile_seconds)

    @property
    def in_training_step(self) -> bool:
        """The policy's: whether it is exploring and learning, and not being tested."""
        return self.policy.in_training_step

    @in_training_step.setter
    def in_training_step(self, value: bool) -> None:
        self.policy.in_training_step = value

    is_within_training_step = in_training_step

    @property
    def deterministic_eval(self) -> bool:
        """The policy's: whether a `Collector` takes the likeliest action outside a training step."""
        return self.policy.deterministic_eval

    @deterministic_eval.setter
    def deterministic_eval(self, value: bool) -> None:
        self.policy.deterministic_eval = value

    # The environment

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return as_vec_env(env, verbose=verbose, monitor_wrapper=monitor_wrapper)

    def _use_env(self, env: VecEnv) -> None:
        if env.num_envs > 1 and not self._support_multi_env:
            raise ValueError(f"{type(self).__name__} does not support multiple envs, and was given {env.num_envs}.")
        self.env, self.n_envs, self._vec_normalize_env = env, env.num_envs, unwrap_vec_normalize(env)

    def _start_episodes(self) -> None:
        self._seed_episodes()
        watch = self._runtime.safeguards.watch(self, self.env, anew=True)
        self._last_obs, self._last_episode_starts = watch.reset(), np.ones(self.env.num_envs, bool)
        if self._vec_normalize_env is not None:
            self._last_original_obs = self._vec_normalize_env.get_original_obs()

    def get_env(self) -> VecEnv | None:
        return self.env

    def get_vec_normalize_env(self) -> VecNormalize | None:
        return self._vec_normalize_env

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        """Trains on `env` from now on. It needs the same spaces, and may have another number of environments.

        :param force_reset: start new episodes at the next `learn`, and not go on from the last observation.
        """
        env = self._wrap_env(env, self.verbose)
        check_for_correct_spaces(env, self.observation_space, self.action_space)
        resized = env.num_envs != self.n_envs
        self._use_env(env)
        if force_reset or resized:
            self._last_obs = None
        self._check_statistics()
        if self._runtime.on_new_env is not None:
            self._runtime.on_new_env()

    # Schedules

    def _setup_lr_schedule(self) -> None:
        self.lr_schedule = FloatSchedule(self.learning_rate)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """The last rollout may overshoot, and a schedule must not be driven past its end."""
        progress = 1.0 - num_timesteps / total_timesteps  # this runs on every step of an off-policy model
        self.__dict__["_current_progress_remaining"] = 0.0 if progress < 0 else 1.0 if progress > 1 else progress

    def _hyperparameters(self) -> dict[str, Any]:
        """The present value of each coefficient, as a float, or as it is if it is None or a switch."""
        progress = self._current_progress_remaining
        return {name: present_value(name, getattr(self, name), progress) for name in self._all_coefficients}

    @property
    def _ranks(self) -> int:
        """How many are training it now."""
        return 1 if (team := self._runtime.team) is None else team.group.size

    def _update_learning_rate(self, optimizers: Optimizer | Iterable[Optimizer]) -> None:
        if not replay.is_sealed():  # every `train` comes by here, also in a loop of the user's
            self._refuse_unshared()
        rate = self.lr_schedule(self._current_progress_remaining)
        self.logger.record("train/learning_rate", rate)
        for optimizer in [optimizers] if isinstance(optimizers, Optimizer) else optimizers:
            nominal = self.lr_schedule(1.0) if len(optimizer.param_groups) > 1 else None
            update_learning_rate(optimizer, rate, nominal=nominal)

    # Training

    def _refuse_unshared(self) -> None:
        if self._runtime.team is None:
            refuse_ranks("Training that does not go through `BaseAlgorithm.learn`")

    def _init_callback(self, callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback:
        introduce_to_peer(self.env)  # again, for a callback that was imported after the environment was made
        ready = as_callback(callback, progress_bar)
        ready = CallbackList([]) if ready is None else ready
        ready.init_callback(self)
        return ready

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        """Readies counters, environment, logger and callback. Returns the step count to stop at, and the callback."""
        if self.env is None:
            raise AssertionError("The model has no environment to learn in: pass env= to load, or call set_env.")
        self._refuse_unshared()
        self._before_learning()
        self.start_time = time.time_ns()
        if reset_num_timesteps:
            self.num_timesteps = self._episode_num = 0
        if reset_num_timesteps or self.ep_info_buffer is None:
            self.ep_info_buffer, self.ep_success_buffer = (deque(maxlen=self._stats_window_size) for _ in range(2))
        self._num_timesteps_at_start = self.num_timesteps
        self._total_timesteps = self.num_timesteps + total_timesteps
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps or 1)
        self._seed_learning()
        if (reset_num_timesteps and not self._runtime.keeps_episodes) or self._last_obs is None:
            self._start_episodes()
        if not self._custom_logger:
            self.logger.close()
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        return self._total_timesteps, self._init_callback(callback, progress_bar)

    def _iterate(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        """Collects, logs and updates once. False if a callback has stopped training."""
        raise NotImplementedError(f"{type(self).__name__} must define `learn` or `_iterate`")

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        """Trains for at least `total_timesteps` steps, counted over all environments, and returns the model.

        :param callback: a callback, a function of `(locals, globals)`, or a list of those.
        :param log_interval: iterations between logs.
        :param tb_log_name: the name of the run's folder under `tensorboard_log`.
        :param reset_num_timesteps: start counting from 0, with new episodes. If false, carry on.
        :param progress_bar: show steps, return, speed and time left.
        :param checkpoint_dir: save the whole run there now and then, and on SIGTERM or Ctrl-C. If the folder holds
            this run already, go on from where that was, to the same result as without the interruption.
        :param checkpoint_every: steps between checkpoints; by default they are taken by the clock.
        """
        arguments = {"total_timesteps": total_timesteps, "log_interval": log_interval}
        arguments["reset_num_timesteps"] = reset_num_timesteps
        with (
            able_to_train(self.policy),
            teamed(
                self, arguments | {"checkpoint_every": checkpoint_every, "checkpointing": checkpoint_dir is not None}
            ),
            checkpointed(self, checkpoint_dir, checkpoint_every, arguments, callback) as run,
        ):
            if not run.is_past:
                total_timesteps, callback = self._setup_learn(
                    total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
                )
                variables = locals() | {"iteration": 0}
                del variables["run"], variables["arguments"]
                self._train_until(total_timesteps, callback, log_interval, run, variables)
        return self

    def _train_until(
        self, last_step: int, callback: BaseCallback, log_interval: int | None, run: Run, variables: dict[str, Any]
    ) -> None:
        loop = Loop(self, callback, log_interval, run)
        loop.run_until(loop.begin(last_step, variables, globals()))
        loop.end()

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
        """The action for an observation, or actions for a batch, and `state`. See `BasePolicy.predict`."""
        if action_masks is None:
            return self.policy.predict(observation, state, episode_start, deterministic)
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks=action_masks)

    @guided
    def action_probability(
        self,
        observation: Any,
        actions: Any = None,
        logp: bool = False,
        *,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        action_masks: Any = None,
    ) -> Any:
        """How likely `actions` are, or with none given the whole distribution. See `BasePolicy.action_probability`."""
        return self.policy.action_probability(
            observation, actions, logp, state=state, episode_start=episode_start, action_masks=action_masks
        )

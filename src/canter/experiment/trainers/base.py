"""What all trainers share: their arguments, and running the model's own loop one epoch at a time."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from canter.data.collecting import AsyncCollector
from canter.data.collecting.modes import policy_within_training_step
from canter.data.collecting.stats import CollectStats
from canter.envs.drivers import simulators
from canter.experiment.trainers.buffers import WholeBuffer, given_buffer
from canter.experiment.trainers.epochs import Epochs, Standing
from canter.experiment.trainers.plan import Default, Plan, refuse
from canter.experiment.trainers.progress import EpochBar
from canter.experiment.trainers.stats import EpochStats, InfoStats
from canter.experiment.trainers.testing import RewardMetric, give_model, training_scale
from canter.log.trainer_loggers import LazyLogger, restart_intervals
from canter.training.autograd_modes import able_to_train
from canter.training.base import BaseAlgorithm
from canter.training.callbacks import CallbackList, MaybeCallback
from canter.training.engine import Meter
from canter.training.hyper import check_interval
from canter.training.loop import Iterate, Loop
from canter.training.resume import Folder, checkpointed

_HOOKS = ("train_fn", "test_fn", "stop_fn", "save_best_fn", "save_checkpoint_fn", "reward_metric")
_TIANSHOUS_STEPS = {
    "training_step": "Use train_fn or a callback",
    "policy_update_fn": "Override the model's train",
    "test_step": "Use test_fn, or subclass the test collector",
}


class BaseTrainer(ABC):
    """Trains a model by epoch. Call `run`, or iterate over it to get each epoch's `EpochStats`.

    Settings that are given are assigned to the model when a run begins, and those left out stay the model's own. One
    that the algorithm cannot honour is a `ValueError`.

    :param policy: a model, such as `PPO(...)`.
    :param max_epoch: how many epochs to train for. Schedules run over all of them together.
    :param batch_size: transitions in one gradient step; None for all that there are.
    :param train_collector: gives the environment and any buffer, and gets the counts. By default those are the model's.
    :param test_collector: plays the test episodes, before the first epoch and after each.
    :param buffer: the data for offline training: a replay buffer, or a dataset.
    :param step_per_epoch: the least number of steps in an epoch, over all environments. Offline, gradient steps.
    :param repeat_per_collect: on-policy, how many times an update goes over its rollout.
    :param episode_per_test: episodes in one test.
    :param update_per_step: off-policy, gradient steps for each step collected.
    :param step_per_collect: steps between updates, over all environments.
    :param episode_per_collect: off-policy, episodes between updates instead.
    :param train_fn: called as `train_fn(epoch, env_step)` before each collection.
    :param test_fn: called as `test_fn(epoch, env_step)` before each test.
    :param stop_fn: ends training if it is true of the best mean test return.
    :param save_best_fn: called with the model after the first test, and after each that is the best so far.
    :param save_checkpoint_fn: called by the logger as `save_checkpoint_fn(epoch, env_step, gradient_step)` after an
        epoch's training.
    :param resume_from_log: start from the epoch and the counts that the logger saved with that call.
    :param reward_metric: turns an array of episodes' returns into their scores.
    :param logger: a `BaseLogger`, such as a `TrainerLogger`.
    :param verbose: print each epoch's test result.
    :param show_progress: show a bar for each epoch.
    :param test_in_train: also test when training episodes satisfy `stop_fn`, and stop at once if the test does too.
    :param callback: any that `learn` takes.
    :param checkpoint_dir: as for `learn`: save the whole run there, and go on exactly from what is there.
    :param checkpoint_every: steps between checkpoints; by default they are taken by the clock.
    """

    def __init__(
        self,
        policy: Any,
        max_epoch: int,
        batch_size: int | Default | None = Default.MODEL,
        train_collector: Any = None,
        test_collector: Any = None,
        buffer: Any = None,
        step_per_epoch: int | None = None,
        repeat_per_collect: int | None = None,
        episode_per_test: int | None = None,
        update_per_step: float | None = None,
        step_per_collect: int | None = None,
        episode_per_collect: int | None = None,
        train_fn: Callable[[int, int], Any] | None = None,
        test_fn: Callable[[int, Any], Any] | None = None,
        stop_fn: Callable[[float], Any] | None = None,
        save_best_fn: Callable[[Any], Any] | None = None,
        save_checkpoint_fn: Callable[[int, int, int], Any] | None = None,
        resume_from_log: bool = False,
        reward_metric: RewardMetric | None = None,
        logger: Any = None,
        verbose: bool = True,
        show_progress: bool = True,
        test_in_train: bool = True,
        *,
        callback: MaybeCallback = None,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        self.policy, self.max_epoch, self.step_per_epoch = policy, max_epoch, step_per_epoch
        self.train_collector, self.test_collector, self.buffer = train_collector, test_collector, buffer
        self.batch_size, self.repeat_per_collect, self.update_per_step = batch_size, repeat_per_collect, update_per_step
        self.step_per_collect, self.episode_per_collect = step_per_collect, episode_per_collect
        self.episode_per_test, self.test_in_train, self.reward_metric = episode_per_test, test_in_train, reward_metric
        self.train_fn, self.test_fn, self.stop_fn, self.callback = train_fn, test_fn, stop_fn, callback
        self.save_best_fn, self.save_checkpoint_fn = save_best_fn, save_checkpoint_fn
        self.logger, self.resume_from_log = LazyLogger() if logger is None else logger, resume_from_log
        self.verbose, self.show_progress = verbose, show_progress
        self.checkpoint_dir, self.checkpoint_every = checkpoint_dir, checkpoint_every
        self._epochs, self._bar = Epochs(self, Standing()), EpochBar()
        self._loop: Loop | None = None
        """There is one from the beginning of a run until it ends or fails."""
        self._has_begun = self._is_fresh = self._has_failed = self._is_active = False
        self._check()

    # Where the run is

    @property
    def epoch(self) -> int:
        """The one in progress, or else the last. The first is number 1."""
        return self._epochs.standing.epoch + (self._is_active and self._epochs.ended is None)

    @property
    def env_step(self) -> int:
        return int(self.policy.num_timesteps) if self._has_begun else 0

    @property
    def gradient_step(self) -> int:
        return self._epochs.standing.gradient_step

    @property
    def best_reward(self) -> float:
        return self._epochs.standing.best_reward

    @property
    def best_reward_std(self) -> float:
        return self._epochs.standing.best_reward_std

    @property
    def best_epoch(self) -> int:
        return self._epochs.standing.best_epoch

    @property
    def stop_fn_flag(self) -> bool:
        """Whether `stop_fn` has ended the run."""
        return self._epochs.standing.goal_is_met

    # Running

    def run(self, reset_prior_to_run: bool = True) -> InfoStats:
        """Trains to the end.

        :param reset_prior_to_run: `reset` first. Otherwise go on from where the trainer and its collectors are.
        """
        if reset_prior_to_run:
            self.reset()
        while self._next_epoch() is not None:
            pass
        self._epochs.note_counts()
        return self._epochs.standing.info()

    def __iter__(self) -> "BaseTrainer":
        """Begins a new run, unless `reset` has just done so."""
        if not self._is_fresh:
            self.reset()
        return self

    def __next__(self) -> EpochStats:
        if (stats := self._next_epoch()) is None:
            raise StopIteration
        return stats

    def reset(
        self, reset_collectors: bool = True, reset_collector_buffers: bool = False, *, reset_buffer: bool = False
    ) -> None:
        """Begins a run with the present weights: counts from 0, and makes the first test.

        :param reset_collectors: start new episodes, and clear the collectors' counts.
        :param reset_collector_buffers: empty the replay buffer as well. `reset_buffer` is another name for it.
        """
        if (empties := reset_collector_buffers or reset_buffer) and not reset_collectors:
            raise ValueError("reset_collector_buffers=True needs reset_collectors=True.")
        self._check()
        if self._loop is not None:
            loop, self._loop = self._loop, None
            loop.callback.on_training_aborted()
        self._prepare(reset_collectors, empties)
        if self.test_collector is not None:
            give_model(self.test_collector, self.policy)
        for name, value in self._plan.options.items():
            setattr(self.policy, name, value)
        for collector in (self.train_collector, self.test_collector) if reset_collectors else ():
            if collector is not None:
                collector.reset_stat()
        restart_intervals(self.logger)
        epoch, env_step, gradient_step = map(int, self.logger.restore_data()) if self.resume_from_log else (0, 0, 0)
        self._begin(Standing(epoch=epoch, gradient_step=gradient_step), env_step if self._collects else gradient_step)

    def _begin(self, standing: Standing, first_step: int) -> None:
        """Begins what is one call of `learn` to the model and its checkpoints."""
        model, epoch, self._epochs, self._bar = self.policy, standing.epoch, Epochs(self, standing), EpochBar()
        self._has_begun, self._has_failed, self._last_epoch = True, False, self.max_epoch
        steps = max(self.max_epoch - epoch, 0) * self._steps_per_epoch
        defaults = inspect.signature(BaseAlgorithm.learn).parameters | inspect.signature(model.learn).parameters
        log_interval, name = defaults["log_interval"].default, defaults["tb_log_name"].default
        callback: Any = CallbackList([self._epochs, self.callback, self._bar])
        with self._training(), checkpointed(model, *self._checkpoints(), callback) as run:
            if not run.is_past:
                model.num_timesteps = first_step
                model._runtime.keeps_episodes = True  # `_prepare` has ended those that are not to go on
                steps, callback = model._setup_learn(steps, callback, not epoch, name, False)
                self._loop = Loop(model, callback, log_interval, run, self._iteration())
                self._loop.begin(steps, {"self": model, "callback": callback, "trainer": self}, globals())
                self._end_if_stopped()
        self._epochs.give_counts()
        self._is_fresh, self._start_time, self._paused_at = True, model.start_time, model.num_timesteps

    def _next_epoch(self) -> EpochStats | None:
        if self._has_failed:
            raise RuntimeError("An error or Ctrl-C has ended this run. Call run() or reset() to begin again.")
        if not self._has_begun:
            self.reset(reset_collectors=False)
        if self._loop is None and self._last_epoch <= self.epoch < self.max_epoch and not self.stop_fn_flag:
            self._begin(self._epochs.standing, self.policy.num_timesteps)  # `max_epoch` has been raised
        self._is_fresh, loop, epochs = False, self._loop, self._epochs
        if loop is None:
            return None
        if self.policy.start_time != self._start_time:
            raise RuntimeError("`learn` or another trainer has begun a run on this model since the last epoch.")
        with self._training(), loop.run.continued():
            self._last_epoch = min(self._last_epoch, self.max_epoch)  # which may have been lowered
            loop.goes_on = loop.goes_on and self.epoch < self._last_epoch
            self._is_active = True
            epochs.go_on(self.policy.num_timesteps - self._paused_at)
            shown = self.epoch, epochs.standing.epoch_began, self._steps_per_epoch
            with self._bar.showing(*shown) if self.show_progress else contextlib.nullcontext():
                self._train_epoch(loop, epochs)
            self._end_if_stopped()
        self._paused_at = self.policy.num_timesteps
        return epochs.ended

    def _train_epoch(self, loop: Loop, epochs: Epochs) -> None:
        while loop.goes_on and epochs.ended is None:
            if self.train_fn is not None:
                with loop.guarded():
                    self.train_fn(self.epoch, self.env_step)
            loop.run_until(epochs.epoch_end if self.train_fn is None else self.policy.num_timesteps + 1, is_pause=True)

    def _end_if_stopped(self) -> None:
        loop, epochs = self._loop, self._epochs
        if loop is None or loop.goes_on:
            return
        if self.policy.num_timesteps > epochs.standing.epoch_began:  # a callback has cut the epoch short
            with loop.guarded():
                epochs.end_epoch(*epochs.look(), None)
        self._loop = None
        loop.end()

    @contextlib.contextmanager
    def _training(self) -> Iterator[None]:
        """Nothing of this lasts between two epochs, so a trainer can be dropped there, or take turns with another."""
        model, engine = self.policy, self.policy._runtime
        try:
            with able_to_train(model.policy), policy_within_training_step(model), self._equipped():
                if hasattr(engine, "whole_buffer"):
                    engine.updates_per_step = self._plan.updates_per_step
                    engine.whole_buffer = WholeBuffer(model, self._collects) if self._plan.takes_all_data else None
                yield
        except BaseException:
            self._loop, self._has_failed, self._is_fresh = None, True, False
            raise
        finally:
            engine.meter, engine.keeps_episodes, self._is_active = None, False, False
            if hasattr(engine, "whole_buffer"):
                engine.updates_per_step, engine.whole_buffer = 1.0, None

    def _checkpoints(self) -> tuple[Folder | None, int | None, dict[str, Any]]:
        """The folder, the interval, and the arguments that bear on the result and are not the model's options."""
        arguments = {
            "the trainer": type(self),
            "reset_num_timesteps": True,
            "max_epoch": self.max_epoch,
            "step_per_epoch": self.step_per_epoch,
            "episode_per_test": self._test_episodes,
            "the number of test environments": self.test_collector and self.test_collector.env.num_envs,
            "update_per_step": self._plan.updates_per_step,
            "batch_size=None": self._plan.takes_all_data,
        }
        return self.checkpoint_dir, self.checkpoint_every, arguments

    # Arguments

    def _check(self) -> None:
        if not isinstance(self.policy, BaseAlgorithm):
            raise TypeError(f"policy must be a canter model, such as PPO(...), not a {type(self.policy).__name__}.")
        for name, advice in _TIANSHOUS_STEPS.items():
            if hasattr(self, name):
                raise TypeError(f"{type(self).__name__}.{name} would never be called. {advice}.")
        for name in _HOOKS:
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise TypeError(f"{name} must be a function, not {hook!r}.")
        if not hasattr(self.logger, "log_train_data"):
            advice = "A model's Logger can be wrapped: TrainerLogger(logger)"
            raise TypeError(f"logger must be a BaseLogger, not a {type(self.logger).__name__}. {advice}.")
        if self.resume_from_log and (type(self.logger) is LazyLogger or self.checkpoint_dir is not None):
            raise ValueError("resume_from_log needs the logger of the earlier run, and no checkpoint_dir.")
        if self.checkpoint_every is not None and self.checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a checkpoint_dir to save into.")
        for name in ("train_collector", "test_collector"):
            collector = getattr(self, name)
            if collector is not None and not hasattr(collector, "collect_step"):
                raise TypeError(f"{name} must be a Collector(model, env), not a {type(collector).__name__}.")
            if isinstance(collector, AsyncCollector):
                refuse(self, name, "it steps all environments together. Use a Collector, not an AsyncCollector")
        self.max_epoch = check_interval("max_epoch", self.max_epoch)
        self._plan = self._make_plan()
        self._steps_per_epoch = self._plan.steps_in(check_interval("step_per_epoch", self.step_per_epoch))
        self._check_tests()

    def _check_tests(self) -> None:
        collector, model = self.test_collector, self.policy
        self._test_episodes, self._tests_in_training_env = 0, False
        if collector is None:
            for name in ("test_fn", "stop_fn", "save_best_fn"):
                refuse(self, name, "without a test_collector there are no tests")
            return
        self._test_episodes = check_interval("episode_per_test", self.episode_per_test)
        used = [self.buffer, given_buffer(self.train_collector)]
        used += [vars(model).get(name) for name in ("replay_buffer", "rollout_buffer")]
        if collector.buffer is not None and any(collector.buffer is buffer for buffer in used):
            raise ValueError("The test collector has the training buffer, which each test would empty. Give it none.")
        env = model.env if self.train_collector is None else self.train_collector.env
        self._tests_in_training_env = self._collects and not simulators(env).isdisjoint(simulators(collector.env))
        if env is model.env:
            training_scale(model, collector.env)

    # What the kinds of trainer differ in

    _collects = True

    @abstractmethod
    def _make_plan(self) -> Plan:
        """Checks the arguments that are this kind's own. It changes nothing."""

    @abstractmethod
    def _prepare(self, reset_collectors: bool, empty_buffers: bool) -> None:
        """Readies the environment and the buffer for a run."""

    @abstractmethod
    def _equipped(self) -> contextlib.AbstractContextManager[None]:
        """Lends the model what it needs for as long as it is training."""

    @abstractmethod
    def _count_collection(self, meter: Meter, steps: int, seconds: float) -> CollectStats:
        """Adds these steps to the train collector's counts, and describes them."""

    def _iteration(self) -> Iterate | None:
        """What stands in for the model's own iteration."""
        return None

"""What a trainer does between two iterations, and what it must remember to go on from a checkpoint."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.data.collecting.modes import policy_within_training_step
from canter.data.collecting.stats import CollectStats
from canter.envs.resume import capture_env, restore_env, track
from canter.experiment.trainers.stats import EpochStats, InfoStats, TimingStats, TrainingStats
from canter.experiment.trainers.testing import scored, test_episode
from canter.log.trainer_loggers import LazyLogger
from canter.store.state import capture, capture_attributes, restore, restore_attributes
from canter.training.engine import Meter
from canter.training.interludes import Interlude, drawing_apart

if TYPE_CHECKING:
    from canter.experiment.trainers.base import BaseTrainer

SMOOTHED_STEPS = 100
log = logging.getLogger("canter.experiment.trainers")


@dataclass
class Counts:
    """A collector's, under its names."""

    collect_step: int = 0
    collect_episode: int = 0
    collect_time: float = 0.0

    @classmethod
    def of(cls, collector: Any) -> Counts:
        return cls(collector.collect_step, collector.collect_episode, collector.collect_time)

    def give_to(self, collector: Any) -> None:
        for name, value in asdict(self).items():
            setattr(collector, name, value)


@dataclass
class Standing:
    """Where a run is. Steps are the model's `num_timesteps`."""

    epoch: int = 0
    """The number of the last one that has ended."""
    epoch_began: int = 0
    gradient_step: int = 0
    best_reward: float = 0.0
    best_reward_std: float = 0.0
    best_epoch: int = 0
    was_tested: bool = False
    goal_is_met: bool = False
    seconds: float = 0.0
    update_seconds: float = 0.0
    train: Counts = field(default_factory=Counts)
    test: Counts = field(default_factory=Counts)

    looked_at_step: int = 0
    looked_at_updates: int = 0
    meter: Meter = field(default_factory=Meter)
    losses: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    """The latest, each with its gradient step."""

    def info(self) -> InfoStats:
        train, test = self.train, self.test
        train_time = max(self.seconds - test.collect_time, 0.0)
        timing = TimingStats(
            total_time=self.seconds,
            train_time=train_time,
            train_time_collect=train.collect_time,
            train_time_update=self.update_seconds,
            test_time=test.collect_time,
            update_speed=train.collect_step / train_time if train_time else 0.0,
        )
        return InfoStats(
            gradient_step=self.gradient_step,
            best_reward=self.best_reward,
            best_reward_std=self.best_reward_std,
            train_step=train.collect_step,
            train_episode=train.collect_episode,
            test_step=test.collect_step,
            test_episode=test.collect_episode,
            timing=timing,
        )


class Epochs(Interlude):
    """Takes a turn only where something would be logged, reported or decided, so that the loop stays sealed between."""

    _not_state = ("trainer", "ended", "_clock")

    def __init__(self, trainer: BaseTrainer, standing: Standing) -> None:
        super().__init__(None, at_start=True)
        self.trainer, self.standing = trainer, standing
        self.ended: EpochStats | None = None
        """An epoch that the trainer has yet to hand out."""
        self._clock = time.perf_counter()

    # Turns

    def is_due(self) -> bool:
        meter = self.standing.meter
        return super().is_due() or (meter.wakes_at_episodes and bool(meter.returns))

    def on_interlude(self) -> None:
        trainer, standing = self.trainer, self.standing
        self.n_calls += 1
        if self.n_calls == 1:
            self._begin()
        else:
            collected, updated = self.look()
            if self._meets_goal_early(collected):
                standing.goal_is_met = True
                self.end_epoch(collected, updated, None)
            elif self.model.num_timesteps >= self.epoch_end:
                self.end_epoch(collected, updated, self._test_epoch())
        self.has_stopped = standing.goal_is_met or standing.epoch >= min(trainer.max_epoch, trainer._last_epoch)
        self.due_step = self._next_turn()
        self.note_counts()
        self._tick()

    @property
    def epoch_end(self) -> int:
        return self.standing.epoch_began + self.trainer._steps_per_epoch

    def _next_turn(self) -> float:
        """One comes just before the epoch's last iteration, since `EpochStats` tells of that one alone."""
        step, stride, logger = self.model.num_timesteps, self.trainer._plan.stride, self.trainer.logger
        if stride is None or step >= self.epoch_end - stride:
            return step + 1
        if type(logger) is LazyLogger:
            return self.epoch_end - stride
        interval = min(getattr(logger, name, 1) for name in ("train_interval", "update_interval"))
        return min(step + max(interval, 1), self.epoch_end - stride)

    def go_on(self, skipped: int) -> None:
        """After a pause, in which a collector of the user's has added `skipped` steps to the model's count."""
        self.standing.epoch_began += skipped
        self.standing.looked_at_step += skipped
        self.due_step += skipped
        self.model._runtime.meter, self.ended, self._clock = self.standing.meter, None, time.perf_counter()

    def _tick(self) -> float:
        """Counts the seconds since the last call, and returns them."""
        last, self._clock = self._clock, time.perf_counter()
        self.standing.seconds += self._clock - last
        return self._clock - last

    def _begin(self) -> None:
        standing, trainer = self.standing, self.trainer
        standing.looked_at_step = standing.epoch_began = self.model.num_timesteps
        standing.looked_at_updates = self.model._n_updates
        standing.meter.wakes_at_episodes = trainer.test_in_train and trainer.stop_fn is not None
        if trainer.test_collector is not None and not standing.was_tested:
            self._test(standing.epoch)

    # Training

    def look(self) -> tuple[CollectStats, TrainingStats | None]:
        """Counts and logs all that has happened since the last look."""
        trainer, standing, model, meter = self.trainer, self.standing, self.model, self.standing.meter
        steps, updates = model.num_timesteps - standing.looked_at_step, model._n_updates - standing.looked_at_updates
        standing.looked_at_step, standing.looked_at_updates = model.num_timesteps, model._n_updates
        standing.gradient_step += meter.minibatches or updates
        standing.update_seconds += meter.update_seconds
        seconds = max(self._tick() - meter.update_seconds, 1e-9)
        collected = scored(trainer._count_collection(meter, steps, seconds), trainer.reward_metric)
        updated = self._latest_update(meter.update_seconds) if updates else None
        meter.returns, meter.lengths, meter.update_seconds, meter.minibatches = [], [], 0.0, 0
        if collected.n_collected_episodes:
            trainer.logger.log_train_data(asdict(collected), trainer.env_step)
        if updated is not None:
            trainer.logger.log_update_data(updated.for_logging(), standing.gradient_step)
        return collected, updated

    def _latest_update(self, seconds: float) -> TrainingStats:
        standing, recorded = self.standing, self.model.logger.name_to_value
        values = {
            key.removeprefix("train/"): float(value)
            for key, value in recorded.items()
            if key.startswith("train/") and isinstance(value, Real | np.number)
        }
        stats, step = TrainingStats(train_time=seconds, values=values), standing.gradient_step
        losses = stats.get_loss_stats_dict()
        standing.losses = [*(old for old in standing.losses if old[0] > step - SMOOTHED_STEPS), (step, losses)]
        stats.smoothed_loss = {key: fmean([old[key] for _, old in standing.losses if key in old]) for key in losses}
        return stats

    # Testing

    def _test(self, epoch: int) -> CollectStats:
        """Plays the test episodes, and keeps the model if it is the best so far."""
        trainer, standing = self.trainer, self.standing
        where = trainer.logger, trainer.env_step
        with drawing_apart(self.model), policy_within_training_step(self.model, enabled=False):
            result = test_episode(
                trainer.test_collector, trainer.test_fn, epoch, trainer._test_episodes, *where, trainer.reward_metric
            )
            score = result.returns_stat
            assert score is not None
            is_first, standing.was_tested = not standing.was_tested, True
            if is_first or score.mean > standing.best_reward or math.isnan(standing.best_reward):
                standing.best_reward, standing.best_reward_std, standing.best_epoch = score.mean, score.std, epoch
                if trainer.save_best_fn is not None:
                    trainer.save_best_fn(self.model)
        if trainer._tests_in_training_env:
            self.model._last_obs = None
        return result

    def _meets_goal_early(self, collected: CollectStats) -> bool:
        """Whether the training episodes that have just ended satisfy `stop_fn`, and a test then does too."""
        stop_fn = self.trainer.stop_fn
        if stop_fn is None or not self.trainer.test_in_train or collected.returns_stat is None:
            return False
        if not stop_fn(collected.returns_stat.mean):
            return False
        return bool(stop_fn(fmean(self._test(self.standing.epoch + 1).returns)))

    def _test_epoch(self) -> CollectStats | None:
        trainer, standing, epoch = self.trainer, self.standing, self.standing.epoch + 1
        with drawing_apart(self.model):
            trainer.logger.save_data(epoch, trainer.env_step, standing.gradient_step, trainer.save_checkpoint_fn)
        if trainer.test_collector is None:
            return None
        result = self._test(epoch)
        line = (
            f"Epoch #{epoch}: test return {np.mean(result.returns):.6g} +/- {np.std(result.returns):.4g}, "
            f"best {standing.best_reward:.6g} +/- {standing.best_reward_std:.4g} in epoch #{standing.best_epoch}"
        )
        log.info(line)
        if trainer.verbose:
            print(line, flush=True)
        standing.goal_is_met = trainer.stop_fn is not None and bool(trainer.stop_fn(standing.best_reward))
        return result

    def end_epoch(self, collected: CollectStats, updated: TrainingStats | None, tested: CollectStats | None) -> None:
        standing = self.standing
        standing.epoch, standing.epoch_began = standing.epoch + 1, self.model.num_timesteps
        self.note_counts()
        self._tick()
        info = standing.info()
        self.trainer.logger.log_info_data(asdict(info), standing.epoch)
        self.ended = EpochStats(
            epoch=standing.epoch,
            train_collect_stat=collected,
            test_collect_stat=tested,
            training_stat=updated,
            info_stat=info,
        )

    # Checkpoints

    def _collectors(self) -> dict[str, Any]:
        pairs = ("train", self.trainer.train_collector), ("test", self.trainer.test_collector)
        return {name: collector for name, collector in pairs if collector is not None}

    def note_counts(self) -> None:
        for name, collector in self._collectors().items():
            setattr(self.standing, name, Counts.of(collector))

    def give_counts(self) -> None:
        for name, collector in self._collectors().items():
            getattr(self.standing, name).give_to(collector)

    def _test_env(self) -> Any:
        collector = self.trainer.test_collector
        return None if collector is None or self.trainer._tests_in_training_env else collector.env

    def _init_callback(self) -> None:
        self.note_counts()
        if self.trainer.checkpoint_dir is not None and (env := self._test_env()) is not None:
            track(env)

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        env = self._test_env()
        return {
            "attributes": capture_attributes(self, folder),
            "env": None if env is None else capture_env(env, folder),
            "logger": capture(self.trainer.logger, folder),
        }

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        if state["env"] is not None and (env := self._test_env()) is not None:
            restore_env(env, state["env"], folder)
        restore(self.trainer.logger, state["logger"], folder)
        restore_attributes(self, state["attributes"], folder)
        self.give_counts()
        self._clock = time.perf_counter()

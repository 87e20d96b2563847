"""One brain in a run: its learner, its agents' experience, and how far it has come."""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from canter.academy.learners.base import Learner, Report, Segment
from canter.academy.records import Actions, Decisions
from canter.academy.self_play.sides import Side
from canter.academy.settings.schema import BehaviorSettings
from canter.academy.training.checks import RecordCheck
from canter.academy.training.experience import Experience, Harvest
from canter.academy.training.folder import MODEL
from canter.academy.training.results import BrainResult
from canter.academy.training.status import Best, BrainStatus
from canter.academy.training.summaries import BrainLog, Tally

RECENT = 100
"""The episodes that a brain's score is the mean of."""
_TELLING = 10
"""A mean of fewer episodes is the best only until there is one of this many."""


class Member:
    """:param make_learner: None for a brain that is only watched.
    :param trains: False in inference, where a learner only decides.
    """

    def __init__(
        self,
        name: str,
        status: BrainStatus,
        settings: BehaviorSettings,
        make_learner: Callable[[Report], Learner] | None,
        trains: bool,
    ) -> None:
        self.name, self.status, self.settings, self.tally = name, status, settings, Tally()
        self.learner = None if make_learner is None else make_learner(self.tally.report)
        self.trains = trains and self.learner is not None
        self.student: Any = self.learner if self.trains and hasattr(self.learner, "watch") else None
        """The learner, if it imitates, and so learns from each exchange and not from segments."""
        memory_size = 0 if self.learner is None else self.learner.memory_size
        with_mates = self.trains and self.learner is not None and self.learner.wants_mates
        self.experience = Experience(status.spec, settings.time_horizon, memory_size, self.trains, with_mates)
        self._group_returns = deque[float](maxlen=RECENT if with_mates else 0)
        """All that a group has earned, by each of its members that stayed to the end."""
        self.check = RecordCheck(name, status.spec)
        self.log: BrainLog | None = None
        self.side: Side | None = None
        """With self-play. Then all else here is of the learning team alone."""
        self.counts_exchanges = settings.step_unit == "exchanges"
        self.is_finished = self.reached_target = self.has_group = False
        self.due: list[Segment] = []
        """What the learner has yet to take."""
        self._window = max(RECENT, settings.target_episodes)
        self.summarized_at = status.steps
        self.next_summary = _after(status.steps, settings.summary_freq)
        self.next_checkpoint = _after(status.steps, settings.checkpoint_interval) if self.trains else math.inf
        self.last_step = math.inf if self.learner is None else settings.max_steps

    @property
    def progress(self) -> float:
        return min(self.status.steps / max(self.settings.max_steps, 1), 1.0)

    @property
    def is_waiting(self) -> bool:
        """For a team of its own to be the one that learns."""
        return self.side is not None and not self.side.is_learning

    def decide(self, decisions: Decisions) -> Actions:
        return self._decide(decisions) if self.side is None else self.side.decide(self._decide)

    def _decide(self, decisions: Decisions) -> Actions:
        assert self.learner is not None
        choice = self.learner.decide(decisions.observations, decisions.masks, self.experience.memory())
        self.experience.note(choice)
        return choice.actions

    def take_in(self, harvest: Harvest) -> None:
        if self.is_finished:
            return
        status, episodes = self.status, harvest.episodes
        self.due += harvest.segments
        if not self.counts_exchanges:
            status.steps += harvest.steps
        if episodes:
            self.has_group = self.has_group or any(episode.group_reward for episode in episodes)
            signal = self.settings.reward_signals.get("extrinsic") if self.trains else None
            self.tally.add_episodes(episodes, None if signal is None else signal.strength, self.has_group)
            status.episodes += len(episodes)
            status.episodes_in_lesson += len(episodes)
            status.recent += [episode.reward for episode in episodes]
            del status.recent[: -self._window]
            if self._group_returns.maxlen:
                self._group_returns.extend(episode.earned for episode in episodes if not episode.is_outlived)
            if self.side is not None:
                returns = self.side.returns.setdefault(self.side.learning_team, [])
                returns += [episode.reward for episode in episodes]
                del returns[: -self._window]

    def learn(self) -> None:
        if self.due and self.learner is not None:
            due, self.due = self.due, []
            for segment in due:
                self.learner.take(segment)
            self.learner.update(self.progress)

    def drop_episodes(self) -> None:
        self.experience.drop_all()
        if self.student is not None:
            self.student.forget_episodes()
        if self.side is not None:
            self.side.drop_games()

    def finish(self) -> None:
        """Its agents still act, for the sake of the others."""
        self.is_finished, self.experience.keeps = True, False

    def pass_summary(self) -> int:
        """Returns the step to log it at. As in ML-Agents that is a multiple of `summary_freq`, but for a last one."""
        steps, period = self.status.steps, self.settings.summary_freq
        step = steps - steps % period if steps >= self.next_summary else steps
        self.summarized_at, self.next_summary = steps, _after(steps, period)
        return step

    def pass_checkpoint(self) -> None:
        """A `keep_checkpoints` of 0 or less keeps them all."""
        status = self.status
        status.checkpoints = sorted({*status.checkpoints, status.steps})[-max(self.settings.keep_checkpoints, 0) :]
        self.next_checkpoint = _after(status.steps, self.settings.checkpoint_interval)

    def result(self, folder: Path, onnx_file: Path | None) -> BrainResult:
        return BrainResult(
            model=None if self.learner is None else self.learner.model,
            steps=self.status.steps,
            episodes=self.status.episodes,
            mean_reward=self.mean_reward(),
            best_reward=None if self.status.best is None else self.status.best.reward,
            reached_target=self.reached_target,
            elo=None if self.side is None else self.side.pool.latest.rating,
            model_file=folder / self.status.stem / MODEL if self.trains else None,
            onnx_file=onnx_file,
        )

    # Scores. Those of different lessons cannot be compared.

    def mean_reward(self, episodes: int = RECENT) -> float | None:
        recent = self.status.recent[-episodes:]
        return sum(recent) / len(recent) if recent else None

    def begin_lesson(self) -> None:
        if not self.is_finished:
            self.status.episodes_in_lesson = 0
            self.status.lesson_changes += 1
            self._group_returns.clear()
            if self.side is not None:
                self.side.returns.clear()

    def meets_target(self) -> bool:
        target, count = self.settings.target_reward, self.settings.target_episodes
        if target is None or not self.trains or min(self.status.episodes_in_lesson, len(self.status.recent)) < count:
            return False
        return (mean := self.mean_reward(count)) is not None and mean >= target

    def becomes_best(self) -> bool:
        status, count = self.status, min(self.status.episodes_in_lesson, RECENT)
        if not (self.trains and count) or (mean := self.mean_reward(count)) is None:
            return False
        now = Best(mean, status.steps, count, status.lesson_changes, self._merit())
        if status.best is not None and _rank(now) < _rank(status.best):
            return False
        status.best = now
        return True

    def _merit(self) -> float | None:
        """Returns against changing opponents cannot be compared. A rating can, if it was won from the brain's own past.
        One that was won from another brain says which has the easier part, so there the latest model is the best.
        Under MA-POCA an agent's own return may well fall as its group's rises.
        """
        if self.side is None or not self.side.has_rivals:
            return sum(self._group_returns) / len(self._group_returns) if self._group_returns else None
        return self.side.pool.latest.rating if len(self.side.teams) > 1 else float(self.status.steps)


def _rank(best: Best) -> tuple[int, bool, bool, float]:
    has_merit = best.merit is not None
    return best.lesson_changes, best.episodes >= _TELLING, has_merit, best.reward if best.merit is None else best.merit


def _after(steps: int, period: int) -> float:
    return (steps // period + 1) * period if period > 0 else math.inf

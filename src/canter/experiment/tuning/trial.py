"""One trial as a job: it trains each seed in turn, keeps no files, and asks the driver whether to go on."""

import contextlib
import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canter.experiment.errors import RunError
from canter.experiment.evaluating import evaluate_on_test_envs
from canter.experiment.launch.jobs import Link, Progress
from canter.experiment.settings import Settings
from canter.experiment.training import build_callbacks, make_model
from canter.training.interludes import Interlude, drawing_apart

_REPORTS_A_RUN = 50


class Standing(NamedTuple):
    """What a trial asks the driver with. Every trial does so at the same steps, whatever the length of its rollouts.

    Within the first seed, `score` is that of the latest evaluation. After it, `step` runs on over the seeds, and
    `score` is the mean of those that are done. So two trials at one step have had the same seeds and test episodes.
    """

    step: int
    score: float


class TrialResult(NamedTuple):
    scores: list[float]
    """Those of the seeds that were trained to the end."""
    seconds: float


@dataclasses.dataclass(frozen=True)
class TrialJob:
    """`settings` are from the user's own command, so a worker may import what they name."""

    number: int
    settings: Settings
    seeds: list[int]
    evaluate_every: int
    folder = None

    @property
    def name(self) -> str:
        return f"trial {self.number}"

    def run(self, folder: Path | None, link: Link) -> TrialResult:
        start, attempt = time.perf_counter(), _Attempt(self, link)
        for seed in self.seeds:
            if not attempt.is_pruned:
                attempt.train(seed)
        return TrialResult(attempt.scores, time.perf_counter() - start)


class _Attempt:
    def __init__(self, job: TrialJob, link: Link) -> None:
        self.job, self.link, self.steps = job, link, job.settings.steps
        self.scores: list[float] = []
        self.is_pruned = False
        self._marks = [*range(job.evaluate_every, self.steps, job.evaluate_every)]
        self._latest: float | None = None

    def train(self, seed: int) -> None:
        quiet = self.job.settings.options | {"verbose": 0, "tensorboard_log": None}
        settings = dataclasses.replace(self.job.settings, seed=seed, options=quiet)
        callbacks = [
            *build_callbacks(settings, trust=True),
            _Call(max(self.steps // _REPORTS_A_RUN, 1), self._show),
            _Call(self.job.evaluate_every, lambda model: self._check(model, settings)),
        ]
        model = make_model(settings, trust=True)
        with contextlib.closing(model.env):
            model.learn(self.steps, callbacks)
            if self.is_pruned:
                return
            with drawing_apart(model):
                self.scores.append(self._score(model, settings))
        self._marks.append(len(self.scores) * self.steps)
        self._ask_up_to(math.inf, statistics.fmean(self.scores))

    def _check(self, model: Any, settings: Settings) -> bool:
        if self._marks and model.num_timesteps < self.steps:
            self._ask_up_to(model.num_timesteps, self._score(model, settings))
        return not self.is_pruned

    def _score(self, model: Any, settings: Settings) -> float:
        score = evaluate_on_test_envs(model, settings, trust=True).mean
        if not math.isfinite(score):
            raise RunError(f"The mean return in evaluation is {score} at step {model.num_timesteps:,}.")
        return score

    def _ask_up_to(self, step: float, score: float) -> None:
        """One long rollout may pass several marks."""
        self._latest = score
        while self._marks and self._marks[0] <= step and not self.is_pruned:
            self.is_pruned = not self.link.ask(Standing(self._marks.pop(0), score))

    def _show(self, model: Any) -> None:
        step = len(self.scores) * self.steps + min(model.num_timesteps, self.steps)
        self.link.report(Progress(step, len(self.job.seeds) * self.steps, self._latest))


class _Call(Interlude):
    def __init__(self, every: int, function: Callable[[Any], bool | None]) -> None:
        super().__init__(every)
        self._function = function

    def _on_interlude(self) -> bool | None:
        return self._function(self.model)

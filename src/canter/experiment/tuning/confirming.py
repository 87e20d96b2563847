"""Training the leading trials again on further seeds, since the highest of many noisy scores is often only lucky."""

import time
from collections import deque
from typing import Any

from canter.experiment.launch import Pool
from canter.experiment.seeds import seeds_for
from canter.experiment.tuning.results import TrialRecord
from canter.experiment.tuning.space import Space
from canter.experiment.tuning.study import Home
from canter.experiment.tuning.trial import TrialJob

_LEADERS = 5
_SCORES, _ROUND = "canter further scores", "canter confirmed"
"""Attributes of the study, because Optuna lets nothing be added to a finished trial."""


def confirmed_scores(study: Any) -> dict[int, list[float]]:
    """By trial, those of the last whole round. Empty, if trials have been added since."""
    notes = study.user_attrs
    if (last := notes.get(_ROUND)) is None or last["trials"] != len(study.get_trials(deepcopy=False)):
        return {}
    known = notes.get(_SCORES, {})
    scores = {number: [known.get(f"{number}/{index}") for index in range(last["seeds"])] for number in last["leaders"]}
    return {number: each for number, each in scores.items() if None not in each}  # a run that failed leaves a gap


def further_seeds_used(study: Any) -> int:
    return max((int(key.partition("/")[2]) + 1 for key in study.user_attrs.get(_SCORES, {})), default=0)


class Confirmation:
    """One round: the base settings and the best few others, each on `count` seeds that follow the trials' `seeds`."""

    def __init__(self, home: Home, space: Space, trials: list[TrialRecord], seeds: int, count: int) -> None:
        self._home, self._space, self._seeds, self._count = home, space, seeds, count
        complete = sorted((trial for trial in trials if trial.state == "complete"), key=lambda one: -(one.score or 0))
        others = {str(trial.options): trial for trial in reversed(complete) if trial.options}  # the first of its kind
        best = [trial for trial in complete if others.get(str(trial.options)) is trial][:_LEADERS]
        self._leaders = [*(trial for trial in complete if trial.is_base), *best]
        self._round = {"trials": len(trials), "seeds": count, "leaders": [trial.number for trial in self._leaders]}
        self._scores = home.study.user_attrs.get(_SCORES, {})
        runs = ((trial, index) for trial in self._leaders for index in range(count))
        self.missing = deque((trial, index) for trial, index in runs if f"{trial.number}/{index}" not in self._scores)

    def run(self, pool: Pool, deadline: float) -> None:
        keys, total = {}, len(self._leaders) * self._count
        while True:
            while self.missing and pool.unfinished < max(pool.capacity, 1) and time.monotonic() < deadline:
                trial, index = self.missing.popleft()
                settings = self._space.settings_with(trial.options)
                seed = seeds_for(settings, self._seeds + self._count)[self._seeds + index]
                keys[trial.number, seed] = f"{trial.number}/{index}"
                pool.submit(TrialJob(trial.number, settings, [seed], settings.steps))
            pool.set_heading(f"Confirming the leaders: {total - len(self.missing) - pool.unfinished}/{total} runs")
            if not pool.unfinished:
                return
            outcome: Any = pool.next_outcome()
            self._home.check_driver()
            if outcome.error is None:
                self._scores[keys[outcome.job.number, outcome.job.seeds[0]]] = outcome.result.scores[0]
                self._home.study.set_user_attr(_SCORES, dict(self._scores))
            else:
                pool.note(f"Trial {outcome.job.number} fails on seed {outcome.job.seeds[0]}: {outcome.error}")

    def conclude(self) -> None:
        if not self.missing and self._home.study.user_attrs.get(_ROUND) != self._round:
            self._home.study.set_user_attr(_ROUND, self._round)

"""The driver of a search. It alone reads and writes the study; trials run elsewhere, and only ask it things."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.trial import TrialState

from canter.experiment.errors import RunError
from canter.experiment.launch import Launcher, Outcome, Pool
from canter.experiment.seeds import seeds_for
from canter.experiment.settings import Settings
from canter.experiment.text import number
from canter.experiment.tuning.built_in import setting
from canter.experiment.tuning.confirming import Confirmation, confirmed_scores, further_seeds_used
from canter.experiment.tuning.methods import make_pruner, make_sampler
from canter.experiment.tuning.results import SearchResult, TrialRecord, write_best, write_table
from canter.experiment.tuning.space import Space
from canter.experiment.tuning.study import ERRORS, Home, Terms
from canter.experiment.tuning.trial import Standing, TrialJob
from canter.store.atomic import write_file

_FAILURES_AT_FIRST, _FAILURES_LATER = 5, 10
"""So many in a row are put down to the environment or the machine, and not to the settings that were drawn."""


class Search:
    """`sampler` and `pruner` are names, or Optuna's own objects."""

    def __init__(self, home: Home, terms: Terms, space: Space, sampler: Any, pruner: Any) -> None:
        self.home, self.terms, self.space, self.base = home, terms, space, terms.base
        self.seeds = seeds_for(self.base, terms.seeds)
        self._every = -(-self.base.steps // terms.evaluations)
        if isinstance(pruner, str):
            pruner = make_pruner(pruner, self.base.steps, self._every)
        self.study, self._sampler = home.begin(terms, pruner), sampler
        if not isinstance(sampler, str) and self._trials():
            sampler.reseed_rng()  # or one that is seeded would draw the first trials again
        self._left_over = deque(trial.number for trial in self._trials(TrialState.RUNNING))
        self._running: dict[int, optuna.Trial] = {}
        self._failed: list[optuna.Trial] = []
        """The latest failures in a row. They stay open until it is known whether their settings were to blame."""
        self._written: TrialRecord | None = None
        self._settings: Settings | None = None

    def result(self) -> SearchResult:
        confirmed, used = confirmed_scores(self.study), len(self.seeds) + further_seeds_used(self.study)
        records = [TrialRecord.of(trial, confirmed.get(trial.number, [])) for trial in self._trials()]
        fresh_seed = seeds_for(self._settings or self.base, used + 1)[-1]
        return SearchResult(self.home.folder, records, self.seeds, fresh_seed, self._settings, self.study)

    @property
    def done(self) -> int:
        return len(self._trials(TrialState.COMPLETE, TrialState.PRUNED)) + len(self._failed)

    def run(self, trials: int, confirm: int, launcher: Launcher, timeout: float | None, show_progress: bool) -> None:
        """Goes on until the study has `trials` trials, then gives the leaders `confirm` more seeds each.

        After `timeout` seconds it starts nothing more.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with self._files_kept_up():
            if self.done < trials:
                with launcher.open(answer=self._answer, show_progress=show_progress, total=trials - self.done) as pool:
                    self._run_trials(pool, trials, deadline)
                self._close()
            if confirm and self.done >= trials:
                last = Confirmation(self.home, self.space, self.result().trials, self.terms.seeds, confirm)
                if last.missing:
                    with launcher.open(lambda *_: True, show_progress, total=len(last.missing)) as pool:
                        last.run(pool, deadline)
                last.conclude()

    def _run_trials(self, pool: Pool, trials: int, deadline: float) -> None:
        self._start(pool)
        while True:
            while self._has_room(pool, trials) and time.monotonic() < deadline:
                self._start(pool)
            pool.set_heading(self._heading(trials))
            if not self._running:
                return
            self._finish(pool.next_outcome(), pool)

    def _trials(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        return self.study.get_trials(deepcopy=False, states=states or None)

    def _has_room(self, pool: Pool, trials: int) -> bool:
        running = len(self._running)
        return running < max(pool.capacity, 1) and self.done + running < trials and not self._is_hopeless()

    def _heading(self, trials: int) -> str:
        best = self.result().best
        return f"{self.done:,}/{trials:,} trials" + ("" if best is None else f", best {number(best.score or 0.0)}")

    # Starting a trial

    def _start(self, pool: Pool) -> None:
        trial = self._next_trial()
        try:
            options = self.space.place_base(trial) if trial.user_attrs.get("base") else self.space.draw(trial)
        except optuna.TrialPruned:
            self.study.tell(trial, state=TrialState.PRUNED)
            return
        trial.set_user_attr("options", options)
        for twin in self._trials(TrialState.COMPLETE):
            if twin.user_attrs.get("options") == options:  # on the same seeds, it would only score the same again
                trial.set_user_attr("scores", twin.user_attrs["scores"])
                self._tell(trial, twin.value)
                return
        try:
            settings = self.space.settings_with(options)
        except RunError as error:
            self._fail(trial, str(error), None)
            return
        self._running[trial.number] = trial
        pool.submit(TrialJob(trial.number, settings, seeds_for(settings, self.terms.seeds), self._every))

    def _next_trial(self) -> optuna.Trial:
        """One that an earlier process left running, under its own number and with its own draws, or else a new one."""
        self.home.check_driver()
        if self._left_over:
            self._seed_sampler(self._left_over[0])
            trial = self.home.reopen(self._left_over.popleft())
            if trial.user_attrs.get("error"):
                trial.set_user_attr("error", None)
            return trial
        if not any(trial.user_attrs.get("base") and trial.state != TrialState.FAIL for trial in self._trials()):
            self.study.enqueue_trial(self.space.base_parameters(), user_attrs={"base": True})
        self._seed_sampler(len(self._trials()) - len(self._trials(TrialState.WAITING)))
        return self.study.ask()

    def _seed_sampler(self, trial: int) -> None:
        named = isinstance(self._sampler, str)
        self.study.sampler = make_sampler(self._sampler, self.base.seed, trial) if named else self._sampler

    # Hearing from a trial

    def _answer(self, job: Any, standing: Standing) -> bool:
        """Whether the trial is to go on. One that is run again repeats its first steps, which were judged then."""
        trial = self._running[job.number]
        reported = self._trials()[job.number].intermediate_values
        if standing.step not in reported:
            trial.report(standing.score, standing.step)
        elif standing.step < max(reported):
            return True
        return not trial.should_prune() or bool(trial.user_attrs.get("base"))

    def _finish(self, outcome: Outcome, pool: Pool) -> None:
        self.home.check_driver()
        job: Any = outcome.job
        trial = self._running.pop(job.number)
        if outcome.error is not None:
            self._fail(trial, outcome.error, outcome.traceback)
        else:
            scores, seconds = outcome.result
            trial.set_user_attr("scores", scores)
            trial.set_user_attr("seconds", round(seconds, 2))
            self._tell(trial, math.fsum(scores) / len(scores) if len(scores) == self.terms.seeds else None)
        if (best := self._write_files()) is not None and best.number == trial.number:
            whose = "the base settings" if best.is_base else "the best so far"
            pool.note(f"Trial {best.number} scores {number(best.score or 0.0)}: {whose}.")

    def _tell(self, trial: optuna.Trial, score: float | None) -> None:
        self._blame_settings()
        self.study.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)

    # Failures

    def _fail(self, trial: optuna.Trial, error: str, traceback: str | None) -> None:
        trial.set_user_attr("error", error)
        self._failed.append(trial)
        if traceback:
            (errors := self.home.folder / ERRORS).mkdir(exist_ok=True)
            write_file(errors / f"trial-{trial.number}.txt", traceback.encode(errors="backslashreplace"))

    def _blame_settings(self) -> None:
        """Optuna's samplers pass over a failed trial, and would draw its like again. They avoid a pruned one."""
        while self._failed:
            self.study.tell(self._failed.pop(0), state=TrialState.PRUNED)

    def _is_hopeless(self) -> bool:
        return len(self._failed) >= (_FAILURES_LATER if self._trials(TrialState.COMPLETE) else _FAILURES_AT_FIRST)

    def _close(self) -> None:
        has_best = bool(self._trials(TrialState.COMPLETE))
        if not self._failed or (has_best and not self._is_hopeless()):
            self._blame_settings()
            return
        failed, self._failed = sorted(self._failed, key=lambda trial: trial.number), []
        for trial in failed:
            self.study.tell(trial, state=TrialState.FAIL)
        first, which = failed[0], f"The last {len(failed)} trials have all" if has_best else "Every trial has"
        report = self.home.folder / ERRORS / f"trial-{first.number}.txt"
        raise RunError(
            f"{which} failed, so the search has stopped. Trial {first.number}: {first.user_attrs['error']} "
            "Once that is put right, the same command goes on, and does not count these trials."
            + (f" The traceback is in {report}" if report.exists() else "")
        )

    # Files

    @contextlib.contextmanager
    def _files_kept_up(self) -> Iterator[None]:
        self._write_files()  # a kill may have come between the study and the files
        try:
            yield
        finally:
            self._write_files()

    def _write_files(self) -> TrialRecord | None:
        result = self.result()
        if (best := result.best) is not None and best != self._written:
            self._settings = self.space.settings_with(best.options)
            write_best(result, best, self._settings)
            self._written = best
        keys = dict.fromkeys([*self.space.ranges, *(key for trial in result.trials for key in trial.options)])
        write_table(result, {key: setting(self.base, key) for key in keys})
        return best

"""A run's side of the collection loop. One turn of that is an exchange with the world."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any

from canter import replay
from canter.academy.curriculum import Change, Curriculum
from canter.academy.records import Actions, Records
from canter.academy.settings.schema import RunSettings
from canter.academy.training.changes import name_run_changes, run_facts
from canter.academy.training.folder import ResultsFolder, Save
from canter.academy.training.idleness import Idleness
from canter.academy.training.keeper import Keeper
from canter.academy.training.members import Member
from canter.academy.training.results import Result
from canter.academy.training.rivalry import Rivalry
from canter.academy.training.roster import Roster, derived_seed
from canter.academy.training.status import Status
from canter.academy.training.summaries import summary_line
from canter.academy.unity import PlayerStopped
from canter.academy.world import World
from canter.data.collector import Variables, collect
from canter.experiment.errors import RunError, described
from canter.training.engine import set_random_seed
from canter.training.resume.signals import DeferredSignals


class Run:
    """The loop's agent, its environment and its watch.

    :param settings: with the seed drawn.
    :param save: that which it goes on from, or in inference takes its models and lessons from.
    """

    def __init__(
        self, settings: RunSettings, world: World, folder: ResultsFolder, save: Save | None, say: Callable[[str], None]
    ) -> None:
        self._settings, self._world, self._folder, self._say = settings, world, folder, say
        self._seed, trains = settings.env_settings.seed, not settings.checkpoint_settings.inference
        self._roster, self._curriculum = Roster(settings, save), Curriculum(settings, self._seed)
        self._members, self._present = self._roster.members, dict[str, Member]()
        self._rivalry = Rivalry(self._seed)
        self._keeper = Keeper(folder, settings, say) if trains else None
        self._resumed = save if trains else None
        if save is not None:
            self._curriculum.restore(save.status.curriculum)
        self._has_lessons = trains and bool(self._curriculum.brains)
        self._exchanges = self._resumed.status.exchanges if self._resumed else 0
        self._earlier_seconds = self._resumed.status.seconds if self._resumed else 0.0
        self._began, self._idleness = perf_counter(), Idleness(self._exchanges, settings.env_settings.timeout_wait)
        self._timers = dict.fromkeys(("env_step", "decide", "update", "save"), 0.0)
        self._records: Records = {}
        self._summarized: list[str] = []
        self._onnx_files: dict[str, Any] = {}
        self._signals = DeferredSignals(lambda: not self._is_at_rest)
        self._is_at_rest = True
        """Whether the models and the counts agree, so that an exception may be raised now and the run be saved."""
        self._has_begun = self._is_over = self._needs_save = self._has_summary = False
        self._worker: ThreadPoolExecutor | None = None
        self._update: Future[None] | None = None
        self._seals = not getattr(world, "runs_user_code", True)
        self.watch: Any = self

    def go(self) -> Result:
        with self._signals, contextlib.ExitStack() as stack:
            stack.callback(self._close)
            try:
                self._begin()
                collect(self, self, self._turns(), None)
            except BaseException as error:
                if not (self._rescue() and isinstance(error, PlayerStopped)):
                    raise
                self._say(str(error))
            else:
                self._end()
        return self._result()

    def _begin(self) -> None:
        seed = self._seed
        if self._resumed is not None:
            name_run_changes(self._resumed, self._settings, self._lessons())
            self._roster.restore()
            self._rivalry.restore(self._members.values(), self._resumed.folder)
        if self._exchanges:  # or the episodes of the start would come again
            seed = derived_seed(seed, self._exchanges)
        set_random_seed(seed)
        records = self._world.reset(seed=seed, parameters=self._curriculum.parameters or None)
        self.passes(records)
        self._is_at_rest = False
        if self._keeper is not None:
            self._keeper.begin(self._resumed, self._members.values())
        self._has_begun = True
        for member in self._members.values() if self._resumed else ():
            self._say(f"{member.name} goes on from step {member.status.steps}.")
        for line in self._curriculum.describe():
            self._say(line)
        for member in self._members.values():
            self._check_target(member)
        self._absorb(records)
        if self._resumed is None:
            self._save()

    def _turns(self) -> Iterator[int]:
        for index in itertools.count():
            if self._signals.pending is not None:
                self._is_at_rest = True
                self._signals.deliver()
                self._is_at_rest = False
            if self._is_over:
                return
            yield index

    # One exchange, in the order in which the loop asks.

    def decide(self, index: int) -> tuple[dict[str, Actions], Variables]:
        if self._seals and not replay.is_sealed():  # until the next update or save
            replay.seal()
        began, actions = perf_counter(), {}
        for name, record in self._records.items():
            if len(record.decisions.ids) and (member := self._present[name]).learner is not None:
                actions[name] = member.decide(record.decisions)
                if not member.is_finished and (member.side is None or member.side.asks_learner):
                    self._idleness.since = self._exchanges, began
        self._timers["decide"] += perf_counter() - began
        return actions, {}

    def step(self, actions: dict[str, Actions]) -> tuple[Records, None, None, None]:
        if late := [member for member in self._members.values() if member.due]:
            self._worker = self._worker or ThreadPoolExecutor(1, "canter-update")
            replay.unseal()
            self._update = self._worker.submit(_learn, late)
        self._rest()
        began, records = perf_counter(), self._world.step(actions)
        self._timers["env_step"] += perf_counter() - began
        return records, None, None, None

    def _rest(self) -> None:
        """Before a wait for the world, which a signal must be able to end."""
        self._is_at_rest = True
        if self._signals.pending is not None:
            self._signals.deliver()

    def count(self) -> None:
        if self._update is not None:
            began = perf_counter()
            self._update.result()
            self._update = None
            self._timers["update"] += perf_counter() - began

    def passes(self, records: Records, *_: Any) -> bool:
        for name, record in records.items():
            if (member := self._present.get(name)) is None:
                if not len(record.decisions.ids):
                    continue
                member = self._admit(name)
            member.check(record, member.status.steps)
        self._idleness.check(self._exchanges, self._members)
        return True

    passes_sealed = passes

    def explain_acting(self, error: ValueError) -> None:
        """The observations were checked when they came, so there is nothing to add."""

    def stop(self, error: BaseException, is_counted: bool) -> None:
        """`go` sees to that."""

    def store(self, step: Variables) -> None:
        self._is_at_rest = False
        if self._keeper is not None and perf_counter() >= self._keeper.due_time:
            self._save()  # here no update is owed, so the clock has no say in the results
        self._exchanges += 1
        self._rivalry.league.fixtures.clock += 1
        for member in self._members.values():
            if member.counts_exchanges and not (member.is_finished or member.is_waiting):
                member.status.steps += 1
        self._absorb(step["new_obs"])
        if self._has_lessons and not self._is_over:
            self._check_lessons()
        if self._rivalry.members and not self._is_over and self._rivalry.keep_up():
            self._reset_world(None)
        if self._needs_save and not self._is_over:
            self._save()

    def _absorb(self, records: Records) -> None:
        self._records, members = records, self._members.values()
        for name, record in records.items():
            if (member := self._present.get(name)) is not None:
                member.experience.add(record if member.side is None else self._rivalry.own_part(member, record))
        for member in members:
            self._harvest(member)
        for stat in self._world.take_stats():
            for member in members:
                member.tally.add_stat(stat)
        for member in members:
            if member.student is not None and not member.is_finished:
                began = perf_counter()
                member.student.watch(records, member.progress)
                self._timers["update"] += perf_counter() - began
            if member.due and not member.settings.threaded:
                self._learn(member)
            if not member.is_finished:
                self._check_end(member)

    def _harvest(self, member: Member) -> None:
        if (harvest := member.experience.harvest()) is None:
            return
        member.take_in(harvest)
        if harvest.episodes:
            if self._has_lessons:
                self._curriculum.add_returns(member.name, [episode.reward for episode in harvest.episodes])
            self._check_target(member)
        for other in self._members.values() if harvest.newcomers else ():
            if other is not member and (moved := other.experience.under_way(harvest.newcomers)):
                self._move(moved, other, member)

    def _move(self, agents: list[int], old: Member, new: Member) -> None:
        """For a world that gives an agent another brain, and no ending under the first."""
        if old.name in self._records and (twice := set(agents) & set(self._records[old.name].decisions.ids.tolist())):
            raise RunError(f"{old.name} and {new.name} both have an agent {min(twice)}. Each needs an id of its own.")
        old.experience.lose(agents)
        message = f"An agent's id went from {old.name} to {new.name} with no ending, so its episode is cut short there."
        warnings.warn(message, stacklevel=2)

    def _learn(self, member: Member) -> None:
        began = perf_counter()
        replay.unseal()
        member.learn()
        self._timers["update"] += perf_counter() - began

    # What happens now and then.

    def _admit(self, name: str) -> Member:
        is_new = name not in self._members
        replay.unseal()
        member = self._roster.admit(name, self._world.specs[name], self._world.is_controlled(name))
        if member.student is not None:
            member.student.meet(self._world, name)
        if is_new and self._has_begun and self._keeper is not None:
            self._keeper.open_log(member)
        self._present[name] = member
        self._rivalry.join(member)
        role = "is watched" if member.learner is None else "trains" if member.trains else "runs"
        self._say(f"{name} {role}" + ("." if member.learner is None else f" with {member.settings.trainer_type}."))
        return member

    def _check_target(self, member: Member) -> None:
        if member.reached_target or not member.meets_target() or self._curriculum.waiting(member.name):
            return
        if self._rivalry.bears_out_target(member):
            member.reached_target = True
            self._say(f"{member.name} has reached its target reward of {member.settings.target_reward:g}.")

    def _check_end(self, member: Member) -> None:
        steps = member.status.steps
        is_done = steps >= member.last_step or member.reached_target
        if steps >= member.next_summary or (is_done and steps > member.summarized_at):
            self._summarize(member)
        if member.trains and (is_done or steps >= member.next_checkpoint):
            member.pass_checkpoint()
            self._needs_save = True
        if is_done:
            member.finish()
            self._is_over = all(each.is_finished for each in self._members.values() if each.learner is not None)

    def _summarize(self, member: Member) -> None:
        self._learn(member)
        step, values, seconds = member.pass_summary(), member.tally.take(), self._seconds()
        values |= self._curriculum.lessons(member.name)
        if member.log is not None:
            member.log.write(values, step, seconds, member.mean_reward())
        state = "Training" if member.trains else "Watched" if member.learner is None else "Not Training"
        self._say(summary_line(member.name, step, seconds, values, state))
        self._rivalry.warn_if_alone()
        if member.trains and self._has_lessons:
            self._summarized.append(member.name)
        if self._keeper is not None and member.becomes_best():
            self._keeper.keep_best(member)
        if member.learner is not None and not self._has_summary:
            self._has_summary = True
            self._roster.name_absent(self._curriculum.brains, self._say)

    def _check_lessons(self) -> None:
        progress = {name: member.progress for name, member in self._members.items() if member.trains}
        if change := self._curriculum.advance(progress):
            self._begin_lesson(change)
        while self._summarized:
            for line in self._curriculum.waiting(self._summarized.pop(0)):
                self._say(line)

    def _begin_lesson(self, change: Change) -> None:
        for member in self._members.values():
            member.begin_lesson()
        self._save()
        for line in change.lines:
            self._say(line)
        if change.reset:
            self._reset_world(change.parameters)
            return
        self._rest()
        self._world.set_parameters(change.parameters)
        self._is_at_rest = False

    def _reset_world(self, parameters: Any) -> None:
        self._rest()
        for member in self._members.values():
            member.drop_episodes()
        records = self._world.reset(parameters=parameters)
        self.passes(records)
        self._is_at_rest = False
        self._absorb(records)

    def _save(self) -> None:
        self._needs_save = False
        if self._keeper is None:
            return
        for member in self._members.values():
            self._learn(member)
        began = perf_counter()
        logged = [each for each in self._members.values() if each.log]
        self._keeper.save(logged, self._status, self._lessons(), self._rivalry.league)
        self._timers["save"] += perf_counter() - began

    def _status(self, number: int) -> Status:
        brains = {name: member.status for name, member in self._members.items() if member.log is not None}
        counts = number, self._seed, self._exchanges, self._seconds()
        return Status(*counts, brains, self._curriculum.state(), run_facts(self._settings))

    def _lessons(self) -> dict[str, int]:
        curriculum = self._curriculum
        old = {name: curriculum.lessons(name)["Environment/Lesson"] for name in self._settings.curriculum}
        tags, names = curriculum.lessons(), self._settings.environment_parameters
        return old | {name: tags[f"Environment/Lesson Number/{name}"] for name in names}

    def _seconds(self) -> float:
        return self._earlier_seconds + perf_counter() - self._began

    # The end.

    def _end(self) -> None:
        self._is_at_rest = False
        for member in self._members.values():
            if member.trains:
                member.pass_checkpoint()
            elif self._is_over and member.status.steps > member.summarized_at:
                self._summarize(member)
        self._save()
        if self._keeper is not None:
            self._onnx_files = {name: self._keeper.deliver(each) for name, each in self._members.items() if each.trains}
            self._keeper.write_timers(perf_counter() - self._began, self._timers)
        self._roster.warn_of_absent()
        if self._keeper is not None:
            self._curriculum.check_brains([name for name, member in self._members.items() if member.trains])

    def _rescue(self) -> bool:
        """Saves a run that an exception is ending, unless that has left an update or the counts half done."""
        if not (self._has_begun and self._is_at_rest):
            return False
        self._is_at_rest = False
        if self._update is not None and self._update.exception() is not None:
            return False
        try:
            self._end()
        except Exception as error:  # the first error is the one to raise
            warnings.warn(f"The run could not be saved as it stopped: {described(error)}.", stacklevel=2)
            return False
        if self._keeper is not None:
            self._say(f"The run is saved in {self._folder.path}. To go on with it, add --resume.")
        return True

    def _close(self) -> None:
        replay.unseal()
        if self._worker is not None:
            self._worker.shutdown()
        for member in self._members.values():
            if member.log is not None:
                member.log.close()

    def _result(self) -> Result:
        members = self._members.items()
        brains = {name: member.result(self._folder.path, self._onnx_files.get(name)) for name, member in members}
        return Result(self._folder.path, self._seed, brains, self._lessons(), self._seconds())


def _learn(members: list[Member]) -> None:
    for member in members:
        member.learn()

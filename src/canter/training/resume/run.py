"""One call of `learn` with a checkpoint folder: where it starts from, and when it saves."""

import contextlib
import math
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from canter import replay
from canter.distributed import rank, world_size
from canter.envs.resume import restore_env, track
from canter.log.resume import reopen_logger
from canter.store.archive import save_archive
from canter.store.encode import Encoder
from canter.store.errors import building
from canter.store.state import ResumeWarning, capture, global_generators_kept, restore, restore_global_generators
from canter.training.callbacks import as_callback
from canter.training.hyper import check_interval
from canter.training.interludes import interludes_in
from canter.training.resume.folder import (
    HEAD,
    STATE,
    VERSION,
    CheckpointFolder,
    Folder,
    Saved,
    newest_checkpoint,
    read_head,
)
from canter.training.resume.lock import FolderLock
from canter.training.resume.settings import (
    ResumeError,
    Settings,
    callback_settings,
    conditions_of,
    differences,
    settings_of,
)
from canter.training.resume.signals import DeferredSignals
from canter.training.resume.snapshot import Snapshots
from canter.training.sealing import is_plain_schedule

INTERVAL = 15.0
"""Seconds between checkpoints, unless they would then take more than `SHARE` of the time."""
SHARE = 0.01


class Run:
    """A call of `learn` that saves nothing."""

    is_past = False
    """Whether an earlier process finished this call, and went on to another."""
    is_between_iterations = False

    def begin(self, callback: Any) -> None:
        """Runs before the callback is told that training starts."""

    def start(self, last_step: int) -> tuple[int, int]:
        """Runs after that. Returns the number of the first iteration, and the step to stop at."""
        return 1, last_step

    def reach(self, iteration: int) -> None:
        """Runs before each further iteration."""

    def finish(self, iteration: int, is_complete: bool) -> None:
        """Runs when the steps are all taken, or a callback has stopped training."""

    def continued(self) -> contextlib.AbstractContextManager[None]:
        """Holds the folder again, for a run that left `checkpointed` before it had finished."""
        return contextlib.nullcontext()


@contextlib.contextmanager
def checkpointed(
    model: Any, folder: Folder | None, every: int | None, arguments: Mapping[str, Any], callback: Any
) -> Iterator[Run]:
    """Holds the folder while `learn` runs. `arguments` are those of `learn` that bear on the result."""
    if every is not None:
        every = check_interval("checkpoint_every", every)
        if folder is None:
            raise ValueError("checkpoint_every needs a checkpoint_dir to save into.")
    if folder is None or model.env is None:  # for which `_setup_learn` has an error
        yield Run()
        return
    kind = CheckpointedRun
    if (team := model._runtime.team) is not None:
        from canter.training.resume.shared import SharedRun, folder_of_rank

        kind, folder = SharedRun, folder_of_rank(Path(folder), team.group.rank)
    with FolderLock(folder):
        run = kind(model, Path(folder).resolve(), every, arguments, callback)
        with run.signals, run.running():
            yield run


@dataclass
class _Memory:
    """What one model has done in one folder, in this process."""

    calls: int = 0
    """Of `learn`, that have returned."""
    folder: CheckpointFolder | None = None
    """As the last of them left it."""
    settings: tuple[Settings, Settings] | None = None
    """At the start and at the end of a call that raised, or was paused."""
    environments: dict[int, tuple[Any, Saved, Any]] = field(default_factory=dict)
    """By id, each that past calls used, with its state after the last of those. A later call may come back to it."""


class CheckpointedRun(Run):
    def __init__(self, model: Any, path: Path, every: int | None, arguments: Mapping[str, Any], callback: Any) -> None:
        self.model, self.engine, self.every, self.arguments = model, model._runtime, every, arguments
        self.memory: _Memory = self.engine.run_folders.setdefault(path, _Memory())
        self.call, self.signals = self.memory.calls + 1, DeferredSignals(self._can_wait)
        known, self.memory.folder = self.memory.folder, None
        is_unchanged = known is not None and known.last is not None and known.last.path == newest_checkpoint(path)
        self.folder = known if known is not None and is_unchanged else CheckpointFolder(path)
        self.due_step = self.due_time = math.inf
        self.saved_iteration = self.iteration = 0
        self.iteration_began, self.is_slow, self.is_finished = math.inf, False, False
        self.unsaveable: set[str] = set()
        with global_generators_kept():
            self.settings = self._first_settings(self._present_settings())
        found, call = self._find(is_unchanged)
        self.resumed = found if call >= self.call else None
        self.state: dict[str, Any] | None = None
        if call > self.call:
            self._pass_over(callback)
            return
        if self.resumed is not None:
            with _reading(self.resumed):
                self._compare(self.resumed)
                self.state = self.resumed.state()
        track(model.env)
        _, result, episodes = self.memory.environments.pop(id(model.env), (None, None, None))
        if result is not None and self.resumed is None:
            with _reading(result), global_generators_kept():
                if restore_env(model.env, episodes, self.folder.parts) is not None:
                    model._last_obs = None

    def _find(self, is_unchanged: bool) -> tuple[Saved | None, int]:
        """The checkpoint to go on from, and the call of `learn` that the run had got to."""
        found = self.folder.last if is_unchanged else self.folder.find_whole()
        return found, 0 if found is None else found.head["call"]

    def _present_settings(self) -> Settings:
        with self._schedules_kept():
            return settings_of(self.model, self.arguments, is_first_call=self.call == 1)

    @contextlib.contextmanager
    def _schedules_kept(self) -> Iterator[None]:
        """Schedules are sampled to be compared and to be saved, and one of the user's may remember its calls."""
        model = self.model
        given = [vars(model).get(name) for name in model._schedule_names]
        held = SimpleNamespace(schedules=[each for each in given if not is_plain_schedule(each)])
        options: dict[str, Any] = {"apart": [model, model.policy, model.env, model.logger], "landmarks": {}}
        state = capture(held, self.folder.parts, **options)
        yield
        restore(held, state, self.folder.parts, **options)

    def _first_settings(self, settings: Settings) -> Settings:
        """Where this very model is at the same call again, as after Ctrl-C, callbacks may have changed it since."""
        if self.memory.settings is None:
            return settings
        first, last = self.memory.settings
        untouched = {name for name in settings | first if last.get(name) == settings.get(name)}
        edited = {name: text for name, text in settings.items() if name not in untouched}
        return {name: text for name, text in first.items() if name in untouched} | edited

    def _compare(self, saved: Saved) -> None:
        self._refuse(differences(saved.head["settings"], self.settings))
        if (then := saved.head.get("ranks", 1)) != (now := world_size()) and rank() == 0:
            warnings.warn(
                f"The run in {self.folder.path} goes on, but the number of ranks was {then} and is now {now}, so its "
                "rollouts and minibatches have another size.",
                ResumeWarning,
                stacklevel=2,
            )
        if changed := differences(saved.head["conditions"], conditions_of(self.model)):
            warnings.warn(
                f"The run in {self.folder.path} goes on, but its last bits may differ: {'; '.join(changed)}.",
                ResumeWarning,
                stacklevel=2,
            )

    def _refuse(self, changed: list[str]) -> None:
        if changed:
            raise ResumeError(
                f"{self.folder.path} holds a run with other settings: {'; '.join(changed)}. Put them back to go on "
                "with it, or choose another folder. To train on under new settings, `load` its newest checkpoint."
            )

    def _pass_over(self, callback: Any) -> None:
        self.is_past = True
        if not (path := self.folder.result_path(self.call)).exists():
            raise ResumeError(f"The run is past this call of `learn`, whose result was in {path}, and that is gone.")
        result = read_head(path)
        with _reading(result):
            self._refuse(differences(result.head["settings"], self.settings))
            self.model._before_learning()
            state, env = result.state(), self.model.env
            Snapshots(self.model, as_callback(callback), self.folder.parts).put_result(state)
            if state["env"] is not None:
                self.memory.environments[id(env)] = env, result, state["env"]
            restore_global_generators(state["generators"])
        self.model._last_obs, self.engine.awaits_buffer = None, True  # these come back with the last call

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Keeps `_setup_learn` from making a new logger, with a TensorBoard folder of its own."""
        model = self.model
        self.reopens_logger = self.resumed is not None and not self.is_past and not model._custom_logger
        if self.reopens_logger and self.resumed is not None and self.state is not None:
            model.logger.close()
            with _reading(self.resumed):
                logger = reopen_logger(self.state["logger"], model.verbose, tensorboard_log=model.tensorboard_log)
            model.set_logger(logger)
        try:
            yield
            if self.is_past or self.is_finished:
                self.memory.calls, self.memory.folder, self.memory.settings = self.call, self.folder, None
        finally:
            if self.memory.calls != self.call:
                with contextlib.suppress(Exception), global_generators_kept():
                    self.memory.settings = self.settings, self._present_settings()
            self.engine.seal_limit = math.inf
            self._free_logger()

    @contextlib.contextmanager
    def continued(self) -> Iterator[None]:
        path = self.folder.path
        with FolderLock(path):
            if self.folder.last is None or self.folder.last.path != newest_checkpoint(path):
                raise ResumeError(f"The checkpoints in {path} have changed while this run was paused.")
            self.engine.seal_limit, self.iteration_began = self.due_step, time.monotonic()
            with self.signals, self.running():
                yield

    def _free_logger(self) -> None:
        if self.reopens_logger:
            self.model._custom_logger = self.reopens_logger = False

    def begin(self, callback: Any) -> None:
        self._free_logger()
        self.listeners = interludes_in(callback)
        self.snapshots = Snapshots(self.model, callback, self.folder.parts, self.memory.settings is not None)
        self.callback_settings = callback_settings(self.snapshots.callbacks.named)
        self.folder.buffers.apart = self.snapshots.others(vars(self.model).get("replay_buffer"))
        if self.resumed is not None:
            with _reading(self.resumed):
                self._refuse(differences(self.resumed.head["callbacks"], self.callback_settings, in_both=True))

    def start(self, last_step: int) -> tuple[int, int]:
        self.last_step = last_step
        self.snapshots.callbacks.note_start()
        if self.resumed is None or self.state is None:
            self._save(1)
            return 1, last_step
        model, state, head, self.state = self.model, self.state, self.resumed.head, None
        with _reading(self.resumed):
            self.last_step = head["last_step"]
            goes_on = self.snapshots.put(state)
            if head["buffer"] is not None:
                self.folder.buffers.restore(model.replay_buffer, head["buffer"])
            self.engine.continue_from(state["programs"])
            restore_global_generators(state["generators"])
        if not goes_on:
            model.set_env(model.env)
            for callback in self.snapshots.callbacks.named.values():
                if hasattr(callback, "_on_episodes_lost"):  # one that has set something in the environments
                    callback._on_episodes_lost()
        if model.verbose >= 1:
            print(f"Resuming from step {head['step']:,}, in {self.resumed.path}")
        self._plan(head["iteration"], 0.0)
        return head["iteration"], self.last_step

    def reach(self, iteration: int) -> None:
        now, self.iteration = time.monotonic(), iteration
        self.is_slow, self.iteration_began = now - self.iteration_began > INTERVAL, now
        if self._is_due(now):
            self._save(iteration, may_be_last=self.signals.pending is not None)

    def _is_due(self, now: float) -> bool:
        return now >= self.due_time or self.model.num_timesteps >= self.due_step

    def finish(self, iteration: int, is_complete: bool) -> None:
        """A stop by a callback is in the middle of an iteration. The next process goes on from before it."""
        self.is_slow = False
        with global_generators_kept() as generators:
            state = self.snapshots.take_result() | {"generators": generators}
            self._write(self.folder.result_path(self.call), self._head(iteration, None), state)
        if is_complete and iteration != self.saved_iteration:
            self._save(iteration, may_be_last=True)
        self.is_finished = True

    def _can_wait(self) -> bool:
        """A scheduler kills soon after its SIGTERM. A slow iteration that began at a checkpoint is given up."""
        self.due_time = self.engine.seal_expires = 0
        return not (self.is_slow and self.iteration == self.saved_iteration)

    def _head(self, iteration: int, buffer: Any) -> dict[str, Any]:
        return {
            "version": VERSION,
            "call": self.call,
            "step": int(self.model.num_timesteps),
            "last_step": math.ceil(min(self.last_step, sys.maxsize)),
            "iteration": iteration,
            "settings": self.settings,
            "callbacks": self.callback_settings,
            "conditions": conditions_of(self.model),
            "buffer": buffer,
        }

    def _save(self, iteration: int, may_be_last: bool = False) -> None:
        began, buffer = time.monotonic(), vars(self.model).get("replay_buffer")
        replay.unseal()  # a user's `_capture_state` or schedule may run
        with global_generators_kept() as generators:
            stored = None if buffer is None else self.folder.buffers.save(buffer, thorough=may_be_last)
            saved = Saved(self.folder.next_path(), self._head(iteration, stored))
            state = self.snapshots.take() | {"generators": generators, "programs": self.engine.history()}
            self._write(saved.path, saved.head, state)
        self.folder.keep(saved)
        for listener in self.listeners:
            listener.on_checkpoint(saved.path)
        self._plan(iteration, time.monotonic() - began)

    def _plan(self, iteration: int, cost: float) -> None:
        self.saved_iteration = self.iteration = iteration
        self.iteration_began = time.monotonic()
        if self.every is None:
            self.due_time = self.iteration_began + max(INTERVAL, cost / SHARE)
        else:
            self.due_time, self.due_step = math.inf, (self.model.num_timesteps // self.every + 1) * self.every
        self.engine.seal_expires, self.engine.seal_limit = 0, self.due_step
        self.is_between_iterations = True
        self.signals.deliver()
        self.is_between_iterations = False

    def _write(self, path: Path, head: dict[str, Any], state: dict[str, Any]) -> None:
        """A model file with two more keys. An attribute that `save` would refuse is left out, and ends no run."""
        model = self.model
        values = model._saved_values(self.unsaveable, None)
        try:
            with self._schedules_kept():
                save_archive(path, "model", values | {HEAD: head, STATE: state}, schedules=model._schedule_names)
        except TypeError:
            refused = {name for name, value in values.items() if not _can_encode(name, value)}
            if refused <= self.unsaveable:
                raise
            self.unsaveable |= refused
            self._write(path, head, state)
        except ValueError:  # past the limits of a file
            if not self.snapshots.callbacks.drop_largest(state["callbacks"]):
                raise
            self._write(path, head, state)


def _reading(saved: Saved) -> contextlib.AbstractContextManager[None]:
    return building(saved.path, "the run", ResumeError)


def _can_encode(name: str, value: Any) -> bool:
    try:
        Encoder().top(name, value, False)
    except TypeError:
        return False
    return True

"""Brains that learn from demonstrations: `behavioral_cloning` beside any trainer, and the trainer `offline_bc`."""

import functools
import warnings
from abc import abstractmethod
from pathlib import Path
from typing import Any

from canter.academy.learners.base import Learner, Report, Segment
from canter.academy.learners.ppo import PPOLearner
from canter.academy.records import BrainSpec, Records
from canter.academy.settings.schema import BehaviorSettings, CloningSettings, PPOSettings, SACSettings
from canter.academy.world import World
from canter.demonstrations import DemonstrationError, Demonstrations, as_demonstrations
from canter.experiment.errors import RunError, described
from canter.ops.gradients import BadLossError
from canter.store.archive import open_archive, save_archive
from canter.store.errors import ArchiveError, building
from canter.training.cloning.cloner import Cloner
from canter.training.cloning.examples import Examples, examples_of
from canter.training.cloning.fading import Rehearsal, faded

STATE_FILE, _KIND, _VERSION = "cloning.zip", "cloning", 1
"""Beside the model in a save that a run goes on from."""
DEFAULT_EPOCHS = 3
"""ML-Agents' documentation says that it is the trainer's `num_epoch`. Its code has this."""


def _read(path: str, spec: BrainSpec) -> Demonstrations:
    try:
        return as_demonstrations(path).fitted_to_brain(spec)
    except (DemonstrationError, OSError) as error:
        raise RunError(f"demo_path cannot be used: {str(error).rstrip('.')}.") from error


def _sequence_length(settings: BehaviorSettings) -> int:
    memory = settings.network_settings.memory
    return memory.sequence_length if memory else 1


class _KeepsCloningState(Learner):
    """Goes before a learner among a class's bases."""

    _cloner: Cloner

    def _cloning_state(self) -> dict[str, Any]:
        return {"adam": self._cloner.state()}

    def _restore_cloning(self, saved: dict[str, Any]) -> None:
        self._cloner.restore(saved["adam"])

    def save(self, path: Path, with_buffer: bool = False) -> None:
        super().save(path, with_buffer)  # type: ignore[safe-super]
        if with_buffer:
            save_archive(Path(path).with_name(STATE_FILE), _KIND, {"version": _VERSION, **self._cloning_state()})

    def load(self, path: Path, resume: bool) -> None:
        super().load(path, resume)  # type: ignore[safe-super]
        side = Path(path).with_name(STATE_FILE)
        if not (resume and side.exists()):  # the run may not have cloned so far
            return
        try:
            with open_archive(side, _KIND) as archive, building(side, "the state of cloning"):
                if (version := archive.read("version")) != _VERSION:
                    raise ValueError(f"it has version {version}, and this canter reads {_VERSION}")
                self._restore_cloning({name: archive.read(name) for name in archive.names})
        except (OSError, ArchiveError) as error:
            raise RunError(f"Cannot go on from {side}: {described(error)}. Move it away to do without it.") from error


class _Rehearses(_KeepsCloningState):
    """After each update of the learner's, which for SAC is one gradient step."""

    def __init__(self, spec: BrainSpec, settings: BehaviorSettings, report: Report, *more: Any, **named: Any) -> None:
        own, hyper, length = settings.behavioral_cloning, settings.hyperparameters, _sequence_length(settings)
        assert own is not None
        dataset, batch_size = _read(own.demo_path, spec), own.batch_size or hyper.batch_size
        super().__init__(spec, settings, report, *more, **named)  # type: ignore[call-arg]
        sizes = max(batch_size // length, 1), length, own.num_epoch or DEFAULT_EPOCHS, own.samples_per_update
        self._rehearsal = Rehearsal(self.model, dataset, *sizes, masked=True)
        self._cloner, self._report_cloning = self._rehearsal.cloner, report
        self._first_cloning_rate, self._cloning_steps = own.strength * hyper.learning_rate, own.steps

    def update(self, progress: float) -> None:
        model, settings = self.model, self.settings
        before = model._n_updates
        super().update(progress)  # type: ignore[safe-super]
        if not (updates := model._n_updates - before):
            return
        step = progress * settings.max_steps if settings.step_unit == "exchanges" else model.num_timesteps
        rate = faded(self._first_cloning_rate, step, self._cloning_steps)
        times = updates if isinstance(settings.hyperparameters, SACSettings) else 1
        try:
            self._report_cloning("Losses/Pretraining Loss", self._rehearsal.run(rate, times) if rate > 0 else 0.0)
        except BadLossError as error:
            raise RunError(f"{error}. Lower the strength of behavioral_cloning.") from error


@functools.cache
def with_cloning(learner: type) -> type:
    return type(learner.__name__, (_Rehearses, learner), {"__module__": __name__})


class Student(PPOLearner):
    """Acts, and is saved, as PPO's learner is, so that a PPO run can start from it. Inference needs no more."""

    def __init__(self, spec: BrainSpec, settings: BehaviorSettings, report: Report, *more: Any, **named: Any) -> None:
        hyper = settings.hyperparameters
        if not isinstance(hyper, CloningSettings):
            raise RunError(f"trainer_type is {settings.trainer_type}, but the hyperparameters are another trainer's.")
        size = max(hyper.batch_size, 2)
        as_ppo = BehaviorSettings(
            hyperparameters=PPOSettings(batch_size=size, buffer_size=size, learning_rate=hyper.learning_rate),
            network_settings=settings.network_settings,
        )
        super().__init__(spec, as_ppo, report, *more, **named)
        self.settings, self._hyper = settings, hyper

    def take(self, segment: Segment) -> None:
        vars(self.model)["num_timesteps"] += len(segment.rewards)

    def update(self, progress: float) -> None:
        """Its own experience teaches it nothing."""


class LearningStudent(_KeepsCloningState, Student):
    """Takes up to `batches_per_epoch` gradient steps after every exchange, as ML-Agents 0.6 does."""

    def __init__(self, spec: BrainSpec, settings: BehaviorSettings, report: Report, *more: Any, **named: Any) -> None:
        unusable = [f"reward_signals.{name}" for name in settings.reward_signals if name != "extrinsic"]
        if unusable := unusable + [name for name in ("behavioral_cloning", "self_play") if getattr(settings, name)]:
            raise RunError(f"{settings.trainer_type} only imitates, and cannot use {', '.join(unusable)}. Use ppo.")
        super().__init__(spec, settings, report, *more, **named)
        self._length = _sequence_length(settings)
        size = max(self._hyper.batch_size // self._length, 1)
        self._cloner = Cloner(self.model, "cloning", size, longest_run=self._hyper.batches_per_epoch)

    def meet(self, world: World, name: str) -> None:
        """The run calls this when the brain of that name shows up."""

    @abstractmethod
    def watch(self, records: Records, progress: float) -> None:
        """The run calls this with every exchange."""

    def forget_episodes(self) -> None:
        """The world is about to be reset, and those under way get no endings."""

    def _study(self, examples: Examples) -> None:
        model, hyper, size, windows = self.model, self._hyper, self._cloner.size, len(examples.windows)
        count = min(windows // size, hyper.batches_per_epoch) * size or windows
        try:
            loss = self._cloner.fit(
                examples, model._runtime.noise.generator.choice(windows, count, False), hyper.learning_rate
            )
        except BadLossError as error:
            raise RunError(f"{error}. Lower learning_rate, or set normalize.") from error
        vars(model)["_n_updates"] += 1
        self._report("Losses/Cloning Loss", loss)
        self._report("Policy/Learning Rate", hyper.learning_rate)


class OfflineStudent(LearningStudent):
    def __init__(self, spec: BrainSpec, settings: BehaviorSettings, report: Report, *more: Any, **named: Any) -> None:
        super().__init__(spec, settings, report, *more, **named)
        dataset = _read(str(self._hyper.demo_path), spec)
        self._examples = examples_of(self.model.policy, dataset, self._length, masked=True)
        self._digest, self._normalized_by = dataset.digest(), ""

    def watch(self, records: Records, progress: float) -> None:
        if self._normalized_by != self._digest:  # only now, since `load` replaces the statistics
            self.model.policy.update_normalization(self._examples.observations)
            self._normalized_by = self._digest
        self._study(self._examples)

    def _cloning_state(self) -> dict[str, Any]:
        return super()._cloning_state() | {"digest": self._normalized_by}

    def _restore_cloning(self, saved: dict[str, Any]) -> None:
        super()._restore_cloning(saved)
        self._normalized_by = saved.get("digest", "")
        if self._normalized_by not in ("", self._digest):
            warnings.warn(
                f"The demonstrations in {self._hyper.demo_path} are not those of the saved run.", stacklevel=2
            )

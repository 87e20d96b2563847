"""The brains of a run: making each when it first shows up, or from a save."""

import warnings
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from canter.academy.learners import learner_class
from canter.academy.learners.base import Learner, Report
from canter.academy.records import BrainSpec
from canter.academy.self_play.sides import Side
from canter.academy.settings.schema import BehaviorSettings, RunSettings, SettingsWarning
from canter.academy.training.changes import behavior_facts, name_changes
from canter.academy.training.folder import MODEL, Save
from canter.academy.training.members import Member
from canter.academy.training.names import stem_for
from canter.academy.training.sources import first_weights
from canter.academy.training.status import BrainStatus
from canter.demonstrations import DemonstrationError, as_demonstrations
from canter.experiment.errors import RunError, described, shown
from canter.nets.device import get_device
from canter.store.state import global_generators_kept


class Roster:
    """:param save: that which the run goes on from, or in inference takes its models from."""

    def __init__(self, settings: RunSettings, save: Save | None) -> None:
        self.members: dict[str, Member] = {}
        self._settings, self._save, self._device = settings, save, _device(settings.torch_settings.device)
        self._trains = not settings.checkpoint_settings.inference

    def restore(self) -> None:
        """All that were saved, since one that shows up late must not drop out of the next save."""
        for name, status in self._save.status.brains.items() if self._save else ():
            self.members[name] = self._member(name, status, self._saved_model(name), is_saved=True)

    def admit(self, name: str, spec: BrainSpec, is_controlled: bool) -> Member:
        """The brain of that name, which has just shown up."""
        if (member := self.members.get(name)) is not None:
            if member.status.is_watched == is_controlled:
                then, now = ("watched", "controlled") if is_controlled else ("controlled", "only watched")
                raise RunError(f"The brain {name} was {then} in the saved run, and is now {now}. Start another run.")
            if member.status.spec.outline() != spec.outline():
                raise RunError(
                    f"The saved model of {name} does not fit its agents: they had {member.status.spec.outline()}, and "
                    f"now have {spec.outline()}. Start another run."
                )
            member.status.spec = spec
            return member
        stem = stem_for(name, [each.status.stem for each in self.members.values()])
        status = BrainStatus(stem, spec, is_watched=not is_controlled)
        member = self.members[name] = self._member(name, status, self._saved_model(name), is_saved=False)
        return member

    def name_absent(self, of_lessons: Iterable[str], say: Callable[[str], None]) -> None:
        """Early in a run. They may yet come, unless a brain that has the default settings makes a slip likely."""
        listed = self._settings.behaviors
        if absent := sorted({*listed, *of_lessons} - self.members.keys()):
            say(f"No agent of {', '.join(absent)} has asked for a decision yet.")
            if any(name not in listed for name, member in self.members.items() if member.learner is not None):
                self.warn_of_absent()

    def warn_of_absent(self) -> None:
        listed = self._settings.behaviors
        self._settings.check_brains([name for name, each in self.members.items() if each.learner or name in listed])

    def _saved_model(self, name: str) -> Path | None:
        saved = None if self._save is None else self._save.status.brains.get(name)
        return (
            None if self._save is None or saved is None or saved.is_watched else self._save.folder / saved.stem / MODEL
        )

    def _member(self, name: str, status: BrainStatus, saved_model: Path | None, is_saved: bool) -> Member:
        if status.is_watched:
            return Member(name, status, self._watching(name), None, trains=False)
        settings = self._settings.behavior(name)
        check_trainable(name, settings, self._trains)
        if is_saved:
            name_changes(name, status.settings, behavior_facts(settings))
        status.settings = behavior_facts(settings)
        source = saved_model or first_weights(name, settings, self._settings.checkpoint_settings)
        if source is None and not self._trains:
            message = f"{name} has no trained model, and acts at random. Give --resume, --initialize-from or init_path."
            warnings.warn(message, SettingsWarning, stacklevel=2)
        seed = derived_seed(self._settings.env_settings.seed, zlib.crc32(name.encode(errors="backslashreplace")))

        def make_learner(report: Report) -> Learner:
            cls = learner_class(settings, self._trains)
            try:
                with global_generators_kept():  # a model seeds them, and the world may be drawing from them
                    learner = cls(status.spec, settings, report, seed=seed, device=self._device)
                    if source is not None:
                        learner.load(source, resume=is_saved)
            except RunError as error:
                raise RunError(f"{name}: {error}") from error
            return learner

        def make_ghost(number: int) -> Learner:
            cls = learner_class(settings, False)
            with global_generators_kept():
                return cls(status.spec, settings, _unheard, seed=seed + number, device=self._device)

        member = Member(name, status, settings, make_learner, self._trains)
        if settings.self_play is not None and member.learner is not None and self._trains:
            member.side = Side(settings.self_play, member.learner, make_ghost)
        return member

    def _watching(self, name: str) -> BehaviorSettings:
        """Only the period of its summaries matters."""
        run = self._settings
        if name in run.behaviors and self._trains:
            message = f"{name} is only watched, so it is logged and not trained, though the config has settings for it."
            warnings.warn(message, SettingsWarning, stacklevel=2)
        first = next(iter(run.behaviors.values()), None)
        return run.behaviors.get(name) or first or run.default_settings or BehaviorSettings()


def derived_seed(*entropy: int) -> int:
    """It has 30 bits, which leaves room to count on from it in Unity's 32-bit integers."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 2)


def check_trainable(name: str, settings: BehaviorSettings, trains: bool) -> None:
    """Raises for what would stop training later, by when an old run may have been replaced."""
    if trains and (gail := settings.reward_signals.get("gail")) is not None:
        try:
            as_demonstrations(vars(gail)["demo_path"])
        except DemonstrationError as error:
            raise RunError(f"Cannot use the demo_path of {name}'s reward signal gail: {error}") from error


def _unheard(tag: str, value: float) -> None:
    """An opponent has nothing to log."""


def _device(name: str | None) -> str:
    if name is None or name == "auto":
        return "auto"
    try:
        device = torch.device(name)
        if get_device(device).type != device.type:
            raise RuntimeError("PyTorch finds no such device")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RunError(f"The device {shown(name)} cannot be used: {described(error).splitlines()[0]}.") from error
    return name

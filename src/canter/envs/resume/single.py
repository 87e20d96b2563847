"""Tracking, capturing and restoring one Gymnasium environment, in whichever process it lives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from canter.envs.calls import JOURNAL
from canter.envs.lookup import is_kind
from canter.envs.monitor import Monitor
from canter.envs.resume.copies import hushed, put_copy, take_copy
from canter.envs.resume.journal import Journal, Mark
from canter.envs.resume.outside import is_stock
from canter.envs.resume.playback import Diverged, Player, is_unstarted
from canter.envs.resume.survey import Survey, layers_of
from canter.envs.resume.tape import RESET, Tape, digest
from canter.store.state import capture_global_generators, global_generators_kept, restore_global_generators


class Outcome(NamedTuple):
    """Each completes a sentence about the environment."""

    failure: str | None = None
    """Why its episode cannot go on."""
    caveat: str | None = None
    """Why it may yet stray from the run that was interrupted."""
    is_another: bool = False


def track_one(env: Any, share: int) -> bool:
    """Returns whether it has a journal. One that is known to be nothing but its attributes needs none."""
    if JOURNAL not in vars(env):
        survey = Survey(layers_of(env))
        if survey.sealed or not (survey.self_saving or is_stock(survey)):
            Journal(env, share)
    return JOURNAL in vars(env)


def capture_one(env: Any, folder: Path, has_own_process: bool) -> dict[str, Any]:
    layers, journal = layers_of(env), vars(env).get(JOURNAL)
    survey = Survey(layers) if journal is None else journal.look_around()
    return {
        "classes": [type(layer).__name__ for layer in layers],
        "copy": take_copy(layers, survey, folder),
        "sealed": sorted({type(each).__name__ for each in survey.sealed}),
        "functions": survey.function_names,
        "is_unstarted": is_unstarted(layers),
        "journal": None if journal is None else journal.as_data(),
        "generators": capture_global_generators() if has_own_process else None,
    }


def restore_one(env: Any, data: dict[str, Any], folder: Path, share: int) -> Outcome:
    layers = layers_of(env)
    if (classes := [type(layer).__name__ for layer in layers]) != data["classes"]:
        return Outcome(
            f"is now {' around '.join(classes)}, and was {' around '.join(data['classes'])}", is_another=True
        )
    with global_generators_kept():
        if data["journal"] is None:
            outcome = _restore_by_copy(layers, data, folder)
        else:
            outcome = _Recovery(vars(env).get(JOURNAL) or Journal(env, share), data, folder).run()
    if data["generators"] is not None:
        restore_global_generators(data["generators"])
    return outcome


def abandon_episode(env: Any) -> None:
    """Prepares for the reset that follows a failure, of this environment or of another."""
    for layer in layers_of(env):
        if is_kind(layer, Monitor):
            layer.needs_reset = True
        if "was_real_done" in vars(layer):
            layer.was_real_done = True
    if JOURNAL in vars(env):
        vars(env)[JOURNAL].begin()


def _restore_by_copy(layers: list[Any], data: dict[str, Any], folder: Path) -> Outcome:
    problems = _put_last_copy(layers, data, folder)
    if data["sealed"]:
        return Outcome(f"holds a {data['sealed'][0]}, which cannot be copied")
    return Outcome(f"cannot be copied whole: {'; '.join(problems)}" if problems else None)


def _put_last_copy(layers: list[Any], data: dict[str, Any], folder: Path, emulators: bool = True) -> list[str]:
    try:
        problems = put_copy(layers, data["copy"], folder, emulators=emulators)
    except ValueError as error:
        return [str(error)]
    if not problems and (missing := set(data["functions"]) - set(Survey(layers).function_names)):
        return [f"it had been given {min(missing)}, and a checkpoint holds no code"]
    return problems


class _Recovery:
    """Tries one way after another. Each raises `Diverged` unless the environment returns what it returned before."""

    def __init__(self, journal: Journal, data: dict[str, Any], folder: Path) -> None:
        self.journal, self.layers, self.data, self.folder = journal, journal.layers, data, folder
        self.past = data["journal"]
        self.tape = Tape.from_data(self.past["tape"])
        self.marks = {name: Mark(**fields) for name, fields in self.past["marks"].items()}
        self.player = Player(journal, self.tape)

    def run(self) -> Outcome:
        self.journal.is_busy = True
        try:
            outcome = self._first_that_works()
        finally:
            self.journal.is_busy = False
        if outcome.failure is None:
            self.journal.go_on_from(self.past)
        return outcome

    def _first_that_works(self) -> Outcome:
        # State that no copy holds is right only in a fresh environment, so any other attempt would spoil the first.
        ways: list[Callable[[], bool]] = [self._whole_history, self._last_episodes, self._copy]
        reasons = []
        for way in ways:
            try:
                with hushed(self.layers):
                    if not way():
                        continue
            except Diverged as error:
                reasons.append(str(error))
                continue
            except Exception as error:
                reasons.append(f"raised {error!r} when its steps were played again")
                continue
            problems = _put_last_copy(self.layers, self.data, self.folder, emulators=False)
            if problems and way == self._copy:
                reasons.append(f"cannot be copied whole: {'; '.join(problems)}")
            elif problems:
                return Outcome(caveat=f"lacks a part: {'; '.join(problems)}")
            elif self.past["doubts"] and way != self._whole_history:
                return Outcome(caveat=f"uses {', '.join(self.past['doubts'][:3])}, whose state no checkpoint holds")
            else:
                return Outcome()
        _put_last_copy(self.layers, self.data, self.folder)
        if reasons:
            return Outcome(reasons[-1])
        return Outcome(f"holds a {self.data['sealed'][0]}, and its episode is too long to be played again")

    def _whole_history(self) -> bool:
        if (origin := self.marks.get("origin")) is None:
            return False
        live = self.journal.tape
        if not self.tape.calls and self.data["sealed"]:
            self._require_untouched(origin)
        elif self._is_on_course(origin, live):
            self.player.play((0, 0), self.tape.end, live.end)
        else:
            self.player.play_from(origin, self.tape.end)
        return True

    def _is_on_course(self, origin: Mark, live: Tape) -> bool:
        """Whether this process has so far done just what the first did, as when both began with a seeded reset."""
        own = self.journal.marks.get("origin")
        if own is None or not live.calls or not self.tape.begins_with(live):
            return False
        resets = [arguments or {} for name, arguments in live.read((0, 0), live.end) if name == RESET]
        return any(each.get("seed") is not None for each in resets) or _same(origin.copy, own.copy)

    def _require_untouched(self, origin: Mark) -> None:
        """With nothing on the tape there is nothing to compare but the attributes."""
        now = take_copy(self.layers, Survey(self.layers), None)
        if not (self.data["is_unstarted"] or _same(origin.copy, now)):
            raise Diverged(f"holds a {self.data['sealed'][0]}, and its episode began before checkpoints were asked for")

    def _last_episodes(self) -> bool:
        if (mark := self.marks.get("episode")) is not None:
            self.player.play_from(mark, self.tape.end)
        return mark is not None

    def _copy(self) -> bool:
        """Makes sure that the attributes were all that a recent reset and a recent step depended on."""
        if self.data["sealed"]:
            return False
        for name in ("step", "episode"):
            if (mark := self.marks.get(name)) is not None:
                self.player.play_from(mark, mark.checked)
        return True


def _same(first: Any, second: Any) -> bool:
    return digest(_plain(first)) == digest(_plain(second))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return [_plain(part) for key, part in value.items() if key != "shared"]
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value.bit_generator.state) if hasattr(value, "bit_generator") else value

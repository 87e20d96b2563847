"""Copying the attributes of an environment's layers, and of the simulators that they hold."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gymnasium.wrappers import PassiveEnvChecker, RecordVideo

from canter.envs.calls import JOURNAL
from canter.envs.lookup import is_kind
from canter.envs.monitor import Monitor, capture_monitor, restore_monitor
from canter.envs.resume.simulators import is_emulator, set_simulator_state, simulator_state
from canter.envs.resume.survey import Survey, is_monitor, left_out, saves_itself
from canter.store.state import ResumeWarning, capture, capture_attributes, restore, restore_attributes

Copy = dict[str, Any]

_HUSHED_MONITOR = {"results_writer": None, "allow_early_resets": True}
_HUSHED_VIDEO = {"episode_trigger": None, "step_trigger": None, "recording": False}
_NOWHERE = Path()


def take_copy(layers: Sequence[Any], survey: Survey, folder: Path | None) -> Copy:
    """With no folder, a copy to play from: it leaves out what monitors and recorders have collected."""
    apart = survey.apart if folder else [*survey.apart, *survey.self_saving]
    states: list[Any] = []
    for layer in layers:
        if type(layer) is PassiveEnvChecker or (folder is None and isinstance(layer, RecordVideo)):
            states.append(None)
        elif folder and saves_itself(layer):
            states.append(capture(layer, folder, apart=apart))
        elif folder and is_monitor(layer):  # Stable-Baselines3's
            states.append(capture_monitor(layer, folder))
        else:
            skip = [*left_out(layer), *(_HUSHED_MONITOR if is_monitor(layer) else ())]
            skip += ["step", "reset"] if JOURNAL in vars(layer) else []
            states.append(capture_attributes(layer, folder or _NOWHERE, skip=skip, apart=apart))
    simulators = {place: simulator_state(simulator) for place, simulator in survey.simulators.items()}
    return {"layers": states, "simulators": simulators}


def put_copy(
    layers: Sequence[Any], copy: Copy, folder: Path | None, *, others: Sequence[Any] = (), emulators: bool = True
) -> list[str]:
    """Returns what could not be put back."""
    survey = Survey(layers, others)
    held = [(layer, name, vars(layer).get(name)) for layer, name in survey.holders]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        for layer, state in reversed(list(zip(layers, copy["layers"], strict=True))):
            if folder and is_monitor(layer) and not saves_itself(layer):
                restore_monitor(layer, state, folder)
            elif state is not None:
                put = restore if folder and saves_itself(layer) else restore_attributes
                put(layer, state, folder or _NOWHERE, apart=survey.apart)
    for layer, name, value in held:  # the next reset has to find the bodies that it is to destroy
        if vars(layer).get(name, value) is None:
            vars(layer)[name] = value
    for place, simulator in sorted(survey.simulators.items(), key=lambda item: type(item[1]).__name__ == "MjData"):
        if place in copy["simulators"] and (emulators or not is_emulator(simulator)):
            set_simulator_state(simulator, copy["simulators"][place])
    problems = [str(each.message) for each in caught if issubclass(each.category, ResumeWarning)]
    return [problem.removeprefix("The run goes on, but not exactly: ").rstrip(".") for problem in problems]


@contextlib.contextmanager
def hushed(layers: Sequence[Any]) -> Iterator[None]:
    """Keeps monitors and video recorders from writing, and lets episodes be cut short."""
    changes = [(layer, _HUSHED_MONITOR) for layer in layers if is_kind(layer, Monitor)]
    changes += [(layer, _HUSHED_VIDEO) for layer in layers if isinstance(layer, RecordVideo)]
    before = [(layer, {name: vars(layer).get(name) for name in values}) for layer, values in changes]
    for layer, values in changes:
        vars(layer).update(values)
    try:
        yield
    finally:
        for layer, values in before:
            vars(layer).update(values)

"""`learn`. All that can be refused is refused before PyTorch is loaded, and a Unity build starts while that happens."""

import contextlib
import dataclasses
import os
import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.academy.opening import adopt_world, is_maker, open_world
from canter.academy.settings import load_settings
from canter.academy.settings.schema import RunSettings, SettingsWarning
from canter.academy.training.folder import ResultsFolder, Save
from canter.academy.training.results import Result
from canter.academy.training.sources import donor_of
from canter.distributed.launch import refuse_ranks
from canter.experiment.errors import RunError
from canter.experiment.importing import importing_pytorch
from canter.experiment.text import printable
from canter.ops.dynamo import without_dynamo

_SEEDS = 10_000


def learn(
    settings: RunSettings | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    world: Any = None,
    *,
    verbose: int = 1,
    **flags: Any,
) -> Result:
    """Trains each controlled brain of a world to its `max_steps`, as `canter learn` does.

    After Ctrl-C, SIGTERM or an error in the world, the run is saved and then the exception is raised.

    :param settings: a config file, the dict that one would hold, or what `load_settings` made of either.
    :param world: an Academy or other `World`, a PettingZoo or Gymnasium environment, or a class or function that makes
        one. A world that is given ready-made is left open. By default it is the one that `env` names.
    :param verbose: 0 prints nothing.
    :param flags: those of the command, such as `run_id="first"` or `resume=True`.
    """
    refuse_ranks("`canter learn`")
    if not isinstance(settings, RunSettings):
        settings = load_settings(Path(settings) if isinstance(settings, os.PathLike) else settings, **flags)
    elif flags:
        raise TypeError(f"These settings are resolved already. Give {', '.join(flags)} to load_settings.")
    runs = _repeated(settings)
    for each in runs if not settings.checkpoint_settings.inference else ():
        _check_start(each, _folder_of(each))  # before the first has taken hours, and without leaving a folder
    first, *repeats = (_learn_once(each, world, verbose) for each in runs)
    return dataclasses.replace(first, repeats=tuple(repeats))


def _folder_of(settings: RunSettings) -> ResultsFolder:
    return ResultsFolder.of_run(settings.checkpoint_settings.results_dir, settings.checkpoint_settings.run_id)


def _repeated(settings: RunSettings) -> list[RunSettings]:
    """The settings of `<run-id>-0`, `<run-id>-1` and so on, whose seeds are consecutive."""
    asked, env = settings.checkpoint_settings, settings.env_settings
    if asked.num_runs == 1:
        return [settings]
    runs = []
    for number in range(asked.num_runs):
        own = dataclasses.replace(asked, run_id=f"{asked.run_id}-{number}", num_runs=1)
        if number and not (asked.inference or ResultsFolder.of_run(own.results_dir, own.run_id).has_saves()):
            own = dataclasses.replace(own, resume=False)  # it had not begun when the others stopped
        seeded = dataclasses.replace(env, seed=env.seed + number) if env.seed >= 0 else env
        runs.append(dataclasses.replace(settings, checkpoint_settings=own, env_settings=seeded))
    return runs


def _learn_once(settings: RunSettings, world: Any, verbose: int) -> Result:
    asked, folder = settings.checkpoint_settings, _folder_of(settings)
    with contextlib.ExitStack() as stack:
        if asked.inference:
            save = _save_to_run(settings, folder)
        else:
            stack.enter_context(folder.locked())
            _check_start(settings, folder)  # another process may have just taken it
            save = folder.find_save() if asked.resume and folder.has_saves() else None
        settings = _with_seed(settings, save)
        log_folder = None if asked.inference else folder.run_logs
        with importing_pytorch():
            opened = open_world(settings, log_folder) if world is None else adopt_world(world, settings)
            if world is None or is_maker(world):
                stack.enter_context(opened)

            from canter.academy.training.run import Run

        stack.enter_context(without_dynamo())
        return Run(settings, opened, folder, save, _say if verbose else lambda line: None).go()


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal or pipe is no reason to end a run
        print(f"[INFO] {printable(line)}", flush=True)


def _check_start(settings: RunSettings, folder: ResultsFolder) -> None:
    asked = settings.checkpoint_settings
    if asked.resume:
        was_killed_at_once = folder.run_logs.is_dir() and not folder.is_used()
        if not (folder.has_saves() or was_killed_at_once):
            raise RunError(f"Cannot resume. {folder.missing_run()}")
        return
    if folder.is_used() and not asked.force:
        raise RunError(
            f"{folder.path} already holds a run. Add --resume to go on with it or --force to replace it, or choose "
            "another --run-id."
        )
    donor = donor_of(asked)
    sources = _init_paths(settings)
    for source in [*sources, donor.path] if donor else sources:
        if source.resolve().is_relative_to(folder.path.resolve()):
            raise RunError(f"The run cannot start from {source}, which it would replace. Choose another --run-id.")


def _init_paths(settings: RunSettings) -> list[Path]:
    behaviors = [*settings.behaviors.values(), settings.default_settings]
    return [Path(each.init_path).expanduser() for each in behaviors if each is not None and each.init_path]


def _save_to_run(settings: RunSettings, folder: ResultsFolder) -> Save | None:
    """Inference writes nothing, and so needs no leave to use a run that exists."""
    asked = settings.checkpoint_settings
    if asked.force:
        warnings.warn("--force has no effect in inference, which writes nothing.", SettingsWarning, stacklevel=3)
    if asked.resume and not folder.has_saves():
        raise RunError(f"Cannot load the models. {folder.missing_run()}")
    has_source = donor_of(asked) is not None or _init_paths(settings)
    return folder.find_save() if asked.resume or (folder.has_saves() and not has_source) else None


def _with_seed(settings: RunSettings, save: Save | None) -> RunSettings:
    if settings.env_settings.seed >= 0:
        return settings
    is_resumed = save is not None and not settings.checkpoint_settings.inference
    seed = save.status.seed if save is not None and is_resumed else secrets.randbelow(_SEEDS)
    return dataclasses.replace(settings, env_settings=dataclasses.replace(settings.env_settings, seed=seed))

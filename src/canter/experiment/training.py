"""Training a run: settling its settings, building its model, and saving what was learned.

Without `trust`, nothing here imports a module or runs a Python config file that the settings name: this process must
have done so already, as `resolve_settings` does.
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

from canter.experiment import building
from canter.experiment.folder import Run
from canter.experiment.resolving import resolve_settings, revised
from canter.experiment.settings import Settings, needs_trust
from canter.experiment.wrapping import Stack, scope_of, without_frames, without_window
from canter.log.csv_format import CSVOutputFormat
from canter.log.logger import Logger, configure_logger, configure_numbered, get_latest_run_id
from canter.store.atomic import write_file

__all__ = ["build_callbacks", "build_model", "make_model", "make_test_envs", "needs_trust"]
__all__ += ["resolve_settings", "revised", "save_model"]


def make_model(settings: Settings, *, trust: bool = False, monitor_dir: Path | None = None) -> Any:
    """The untrained model, in its environments."""
    scope = scope_of(settings, trust=trust)
    return building.construct(settings, scope, building.training_envs(settings, scope, monitor_dir))


def build_model(run: Run, *, trust: bool = False) -> Any:
    """The run's untrained model, which logs into the run's folder."""
    model = make_model(run.settings, trust=trust, monitor_dir=run.logs)
    logger = configure_logger(model.verbose) if model.tensorboard_log is None else _with_tensorboard(run, model)
    logger.output_formats.append(CSVOutputFormat(run.progress_file))
    model.set_logger(logger)
    return model


def build_callbacks(settings: Settings, *, trust: bool = False) -> list[Any]:
    """Those that the settings name, made anew."""
    return building.callbacks(settings, scope_of(settings, trust=trust))


def make_test_envs(
    settings: Settings, n_envs: int, seed: int, *, max_steps: int | None = None, trust: bool = False
) -> Any:
    """Environments like those of training, which write no monitor files and leave rewards unscaled.

    Their VecNormalize, if the run has one, learns nothing: `sync_envs_normalization` gives it the model's statistics.

    :param max_steps: cut episodes short here, in place of the environment's own limit.
    """
    scope = scope_of(settings, trust=trust)
    stack = Stack(without_frames(without_window(settings)), scope)
    scale = partial(building.normalized, settings, training=False, norm_reward=False)
    return stack.make(n_envs, seed, scale, max_steps=max_steps)


def _with_tensorboard(run: Run, model: Any) -> Logger:
    """The run notes which numbered folder is its own, so that it goes on in the same one."""
    note = run.logs / "tensorboard.txt"
    match = re.fullmatch(r"([^/\\]*)_([0-9]+)", note.read_text("utf-8", "replace").strip()) if note.is_file() else None
    if match:
        return configure_numbered(model.verbose, model.tensorboard_log, match[1], int(match[2]))
    name = run.folder.resolve().name
    number = get_latest_run_id(model.tensorboard_log, name) + 1
    logger = configure_numbered(model.verbose, model.tensorboard_log, name, number)
    write_file(note, f"{name}_{number}\n".encode(errors="replace"))
    return logger


def save_model(run: Run, model: Any) -> None:
    """The statistics go first, so that a folder with a model has all that the model needs."""
    if run.settings.normalize:
        model.get_vec_normalize_env().save(run.statistics_file)
    model.save(run.model_file)

"""Loggers for the trainers, which log by scope and at intervals. The names and methods are Tianshou 1.1's."""

import dataclasses
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from canter.log.logger import Logger, configure
from canter.log.media import MEDIA, Figure
from canter.log.mlflow_format import MLflowOutputFormat
from canter.log.reading import LogError, has_logs, read_rows, restore_logged_data
from canter.log.reading.rows import COUNTERS, RESUMED, SAVED, back_to_last_save, standing
from canter.log.table_format import HumanOutputFormat
from canter.log.tensorboard_format import TensorBoardOutputFormat

SaveCheckpoint = Callable[[int, int, int], Any]
_TEXT_FORMATS = ("stdout", "log", "csv", "json")
_LONGEST_KEY = 120


class DataScope(str, Enum):
    TRAIN = "train"
    TEST = "test"
    UPDATE = "update"
    INFO = "info"

    def __str__(self) -> str:
        return self.value


class BaseLogger(ABC):
    """What a trainer logs to. A subclass defines `write`, and may override `prepare_dict_for_logging`.

    Args:
        train_interval: Environment steps between rows of training episodes.
        test_interval: Environment steps between rows of test episodes.
        update_interval: Gradient steps between rows of losses.
        info_interval: Epochs between rows of totals.
        exclude_arrays: Leave arrays out.
    """

    def __init__(
        self,
        train_interval: int = 1000,
        test_interval: int = 1,
        update_interval: int = 1000,
        info_interval: int = 1,
        exclude_arrays: bool = True,
    ) -> None:
        self.train_interval, self.test_interval = train_interval, test_interval
        self.update_interval, self.info_interval = update_interval, info_interval
        self.exclude_arrays = exclude_arrays
        self.last_log_train_step = self.last_log_test_step = self.last_log_update_step = self.last_log_info_step = -1

    @abstractmethod
    def write(self, step_type: str, step: int, data: dict[str, Any]) -> None:
        """Writes one row. `step_type` is its scope and what `step` counts, as in `train/env_step`."""

    def prepare_dict_for_logging(
        self,
        input_dict: Mapping[str, Any],
        parent_key: str = "",
        delimiter: str = "/",
        exclude_arrays: bool | None = None,
    ) -> dict[str, Any]:
        """What `write` gets: by default the numbers in `input_dict`, with nested keys joined by `delimiter`."""
        keeps_arrays = not (self.exclude_arrays if exclude_arrays is None else exclude_arrays)
        return _flattened(
            input_dict, parent_key, delimiter, (numbers.Number, np.ndarray) if keeps_arrays else numbers.Number
        )

    def log_train_data(self, log_data: Any, step: int) -> None:
        """Logs a dict or dataclass of statistics from training episodes, if the interval has passed."""
        self._log_if_due(DataScope.TRAIN, log_data, step)

    def log_test_data(self, log_data: Any, step: int) -> None:
        """The same for test episodes."""
        self._log_if_due(DataScope.TEST, log_data, step)

    def log_update_data(self, log_data: Any, step: int) -> None:
        """The same for an update. `step` counts gradient steps."""
        self._log_if_due(DataScope.UPDATE, log_data, step)

    def log_info_data(self, log_data: Any, step: int) -> None:
        """The same for the totals after an epoch. `step` counts epochs."""
        self._log_if_due(DataScope.INFO, log_data, step)

    def _log_if_due(self, scope: DataScope, data: Any, step: int) -> None:
        last = f"last_log_{scope}_step"
        if step - getattr(self, last) >= getattr(self, f"{scope}_interval"):
            plain = data if isinstance(data, Mapping) else dataclasses.asdict(data)
            self.write(COUNTERS[scope.value], step, self.prepare_dict_for_logging(plain))
            setattr(self, last, step)

    def save_data(
        self, epoch: int, env_step: int, gradient_step: int, save_checkpoint_fn: SaveCheckpoint | None = None
    ) -> None:
        """Has the user's function save a checkpoint. A logger with files also notes where the trainer stands."""
        if save_checkpoint_fn is not None:
            save_checkpoint_fn(epoch, env_step, gradient_step)

    def restore_data(self) -> tuple[int, int, int]:
        """The epoch, environment step and gradient step that `save_data` noted last, or zeros."""
        return 0, 0, 0

    def finalize(self) -> None:  # noqa: B027
        """Closes whatever is open."""

    @staticmethod
    def restore_logged_data(log_path: str | os.PathLike[str]) -> dict[str, Any]:
        """See `canter.log.restore_logged_data`."""
        return restore_logged_data(log_path)


def restart_intervals(logger: Any) -> None:
    """For a run that counts from 0 again, and would log and save nothing until it had overtaken the one before."""
    for name in (*(f"last_log_{scope}_step" for scope in DataScope), "last_save_step"):
        if hasattr(logger, name):
            setattr(logger, name, -1)


def _flattened(nested: Mapping[str, Any], prefix: str, delimiter: str, kinds: Any) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = f"{prefix}{delimiter}{name}" if prefix else str(name)
        if isinstance(value, Mapping):
            flat |= _flattened(value, key, delimiter, kinds)
        elif isinstance(value, kinds):
            flat[key] = value
    return flat


class LazyLogger(BaseLogger):
    """Writes nothing."""

    def write(self, step_type: str, step: int, data: dict[str, Any]) -> None:
        """Nothing is kept."""

    def _log_if_due(self, scope: DataScope, data: Any, step: int) -> None:
        if type(self) is not LazyLogger:  # a subclass may have something to write
            super()._log_if_due(scope, data, step)


class TrainerLogger(BaseLogger):
    """Writes to any of the log formats. `logger` is the `Logger` underneath.

    Args:
        logger: A folder, which is continued if it has logs, or a `Logger`.
        formats: For a folder, any of `stdout`, `log`, `csv`, `json`, `tensorboard`, `wandb` and `mlflow`.
        save_interval: Epochs between the checkpoints of `save_data`.
    """

    def __init__(
        self,
        logger: Logger | str | os.PathLike[str],
        formats: Sequence[str] = ("csv",),
        *,
        train_interval: int = 1000,
        test_interval: int = 1,
        update_interval: int = 1000,
        info_interval: int = 1,
        save_interval: int = 1,
        exclude_arrays: bool = True,
    ) -> None:
        super().__init__(train_interval, test_interval, update_interval, info_interval, exclude_arrays)
        if isinstance(logger, str | os.PathLike):
            logger = configure(logger, formats)
            for output in logger.output_formats:
                if isinstance(output, HumanOutputFormat):
                    output.max_length = _LONGEST_KEY  # a key that is shortened cannot be read back
        self.logger = logger
        self.save_interval, self.last_save_step = save_interval, -1
        self._resumed_epoch: int | None = None

    def write(self, step_type: str, step: int, data: dict[str, Any]) -> None:
        if (epoch := self._resumed_epoch) is not None:  # which tells readers that the rows since then are done again
            self._resumed_epoch = None
            self.logger.record(RESUMED, epoch)
            self.logger.dump(epoch)
        scope = step_type.partition("/")[0]
        self.logger.record(step_type, step)
        for key, value in data.items():
            if hasattr(value, "savefig"):
                value = Figure(value, close=True)
            self.logger.record(f"{scope}/{key}", value, _TEXT_FORMATS if isinstance(value, MEDIA) else None)
        self.logger.dump(step)

    def save_data(
        self, epoch: int, env_step: int, gradient_step: int, save_checkpoint_fn: SaveCheckpoint | None = None
    ) -> None:
        if save_checkpoint_fn is not None and epoch - self.last_save_step >= self.save_interval:
            save_checkpoint_fn(epoch, env_step, gradient_step)
            self.last_save_step = epoch
            for key, count in zip(SAVED, (epoch, env_step, gradient_step)):
                self.write(key, count, {})

    def restore_data(self) -> tuple[int, int, int]:
        """The intervals go on from where they stood, and the next row takes the place of those logged since."""
        folder = Path(self.logger.dir or "")
        if self.logger.dir is None or not has_logs(folder):
            if any(isinstance(output, MLflowOutputFormat) for output in self.logger.output_formats):
                raise LogError("A trainer cannot resume from MLflow alone. Log to csv as well.")
            return 0, 0, 0
        logged = standing(read_rows(folder, episodes=False))
        rows, counts = back_to_last_save(logged)
        for scope, row in rows:
            if scope in COUNTERS and COUNTERS[scope] in row.values:
                setattr(self, f"last_log_{scope}_step", row.step)
            elif SAVED[0] in row.values:
                self.last_save_step = row.values[SAVED[0]]
        self._resumed_epoch = counts[0] if len(rows) < len(logged) else None
        return counts

    def finalize(self) -> None:
        self.logger.close()


class TensorboardLogger(TrainerLogger):
    """Writes to TensorBoard.

    Args:
        writer: A folder, or PyTorch's `SummaryWriter`. Only a folder's events are cut back to a checkpoint.
        write_flush: Flush after every row.
    """

    def __init__(
        self,
        writer: Any,
        train_interval: int = 1000,
        test_interval: int = 1,
        update_interval: int = 1000,
        info_interval: int = 1,
        save_interval: int = 1,
        write_flush: bool = True,
    ) -> None:
        is_folder = isinstance(writer, str | os.PathLike)
        folder = os.fspath(writer if is_folder else writer.get_logdir())
        self._output = TensorBoardOutputFormat(folder, writer=None if is_folder else writer, flush=write_flush)
        super().__init__(
            Logger(folder, [self._output]),
            train_interval=train_interval,
            test_interval=test_interval,
            update_interval=update_interval,
            info_interval=info_interval,
            save_interval=save_interval,
        )

    @property
    def writer(self) -> Any:
        return self._output.writer

    def save_data(
        self, epoch: int, env_step: int, gradient_step: int, save_checkpoint_fn: SaveCheckpoint | None = None
    ) -> None:
        super().save_data(epoch, env_step, gradient_step, save_checkpoint_fn)
        self.writer.flush()

"""The logger, which gathers named values and hands them to its output formats, and the ways to set one up."""

import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from canter.distributed import rank
from canter.legacy import Guided, guided
from canter.log.csv_format import CSVOutputFormat
from canter.log.json_format import JSONOutputFormat
from canter.log.mlflow_format import MLflowOutputFormat
from canter.log.state import capture_logger, restore_logger
from canter.log.table_format import HumanOutputFormat
from canter.log.tensorboard_format import TensorBoardOutputFormat
from canter.log.wandb_format import WandbOutputFormat
from canter.log.writers import KVWriter

DEBUG = 10
INFO = 20
WARN = 30
ERROR = 40
DISABLED = 50

FORMATS = ("stdout", "log", "csv", "json", "tensorboard", "wandb", "mlflow")

_DASHBOARDS = {"tensorboard": TensorBoardOutputFormat, "wandb": WandbOutputFormat, "mlflow": MLflowOutputFormat}
_NOT_EXCLUDED = ("",)


class Logger(Guided):
    """Keeps the latest value recorded under each key until `dump` writes them all as one row.

    Args:
        folder: Where the outputs keep their files.
        output_formats: The outputs. Those with a `write_sequence` method also get messages.
    """

    _dir_is_pending = False
    _numbered: tuple[str, str, int] | None = None
    """The `tensorboard_log`, name and number that `configure_logger` made the folder from."""

    def __init__(self, folder: str | None, output_formats: list[KVWriter]) -> None:
        self.name_to_value: dict[str, Any] = defaultdict(float)
        self.name_to_count: dict[str, int] = defaultdict(int)
        self.name_to_excluded: dict[str, tuple[str, ...]] = {}
        self.level = INFO
        self.dir = folder
        self.output_formats = output_formats

    @property
    def dir(self) -> str | None:
        """The log folder. A temporary one that no output needs is made only when someone asks for it."""
        if self._dir_is_pending and self._dir is not None:
            os.makedirs(self._dir, exist_ok=True)
            self._dir_is_pending = False
        return self._dir

    @dir.setter
    def dir(self, folder: str | None) -> None:
        self._dir, self._dir_is_pending = folder, False

    def get_dir(self) -> str | None:
        """The log folder."""
        return self.dir

    @staticmethod
    def to_tuple(string_or_tuple: str | Sequence[str] | None) -> tuple[str, ...]:
        """An `exclude` argument as a tuple of format names."""
        if isinstance(string_or_tuple, str):
            return (string_or_tuple,)
        return _NOT_EXCLUDED if string_or_tuple is None else tuple(string_or_tuple)

    def record(self, key: str, value: Any, exclude: str | tuple[str, ...] | None = None) -> None:
        """Set `key` for the next dump, replacing any earlier value. The formats named in `exclude` skip it."""
        self.name_to_value[key] = value
        # Runs several times an environment step, so the two usual cases make no further call.
        if exclude is None:
            self.name_to_excluded[key] = _NOT_EXCLUDED
        else:
            self.name_to_excluded[key] = (exclude,) if type(exclude) is str else self.to_tuple(exclude)

    def record_mean(self, key: str, value: float | None, exclude: str | tuple[str, ...] | None = None) -> None:
        """Like `record`, but the dump gets the mean of the values given since the last one. `None` is ignored."""
        if value is None:
            return
        self.name_to_count[key] = count = self.name_to_count[key] + 1
        # A weighted sum, not `mean += (value - mean) / count`, which would turn an infinite mean into NaN.
        earlier = self.name_to_value[key] * ((count - 1) / count) if count > 1 else 0.0
        self.name_to_value[key] = earlier + value / count
        self.name_to_excluded[key] = self.to_tuple(exclude)

    def dump(self, step: int = 0) -> None:
        """Write what was recorded to every output, at `step` on a dashboard's axis, and forget it."""
        if self.level == DISABLED:
            return
        for output in self.output_formats:
            if hasattr(output, "write"):
                output.write(self.name_to_value, self.name_to_excluded, step)
        for pending in (self.name_to_value, self.name_to_count, self.name_to_excluded):
            pending.clear()

    def log(self, *args: Any, level: int = INFO) -> None:
        """Write `args`, joined by spaces, to the console and the log file, unless `level` is below the logger's."""
        if level >= self.level:
            self._do_log(args)

    def debug(self, *args: Any) -> None:
        """Write a message at level `DEBUG`, which is hidden by default."""
        self.log(*args, level=DEBUG)

    def info(self, *args: Any) -> None:
        """Write a message at level `INFO`."""
        self.log(*args, level=INFO)

    def warn(self, *args: Any) -> None:
        """Write a message at level `WARN`."""
        self.log(*args, level=WARN)

    def error(self, *args: Any) -> None:
        """Write a message at level `ERROR`."""
        self.log(*args, level=ERROR)

    def set_level(self, level: int) -> None:
        """Hide messages below `level`. `DISABLED` also turns `dump` off."""
        self.level = level

    def close(self) -> None:
        """Close every output."""
        for output in self.output_formats:
            output.close()

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_logger(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_logger(self, state, folder)

    def _do_log(self, args: tuple[Any, ...]) -> None:
        parts = [str(part) for part in args]
        for output in self.output_formats:
            if hasattr(output, "write_sequence"):
                output.write_sequence(parts)


def make_output_format(_format: str, log_dir: str | os.PathLike[str], log_suffix: str = "") -> KVWriter:
    """The output called `_format`, with its file in `log_dir` and `log_suffix` before the file's extension."""
    _check_format(_format)
    if _format == "stdout":
        return HumanOutputFormat(sys.stdout)
    os.makedirs(log_dir, exist_ok=True)
    if _format in _DASHBOARDS:
        return _DASHBOARDS[_format](log_dir)
    if _format == "log":
        return HumanOutputFormat(os.path.join(log_dir, f"log{log_suffix}.txt"))
    path = os.path.join(log_dir, f"progress{log_suffix}.{_format}")
    return CSVOutputFormat(path) if _format == "csv" else JSONOutputFormat(path)


@guided
def configure(folder: str | os.PathLike[str] | None = None, format_strings: Sequence[str] | None = None) -> Logger:
    """A logger for `model.set_logger`. Files that are already in the folder are continued, not replaced.

    Args:
        folder: Where to write. The default is `$SB3_LOGDIR`, or else a new temporary folder.
        format_strings: Any of `stdout`, `log`, `csv`, `json`, `tensorboard`, `wandb` and `mlflow`. The default is the
            comma-separated `$SB3_LOG_FORMAT`, or else `stdout`, `log` and `csv`.
    """
    if format_strings is None:
        format_strings = os.environ.get("SB3_LOG_FORMAT", "stdout,log,csv")
    if isinstance(format_strings, str):
        format_strings = format_strings.split(",")
    names = list(dict.fromkeys(name.strip() for name in format_strings if name))
    for name in names:
        _check_format(name)
    if rank():  # rank 0 alone logs
        names = []

    chosen = os.environ.get("SB3_LOGDIR") if folder is None else os.fspath(folder)
    if chosen:
        os.makedirs(chosen, exist_ok=True)
    path = chosen or os.path.join(tempfile.gettempdir(), f"canter-{datetime.now():%Y-%m-%d-%H-%M-%S-%f}-{os.getpid()}")
    logger = Logger(path, [make_output_format(name, path) for name in names])
    logger._dir_is_pending = not chosen
    if set(names) - {"stdout"}:
        for output in logger.output_formats:
            if isinstance(output, HumanOutputFormat):
                output.greet(f"Logging to {path}")
    return logger


def configure_logger(
    verbose: int = 0,
    tensorboard_log: str | os.PathLike[str] | None = None,
    tb_log_name: str = "",
    reset_num_timesteps: bool = True,
) -> Logger:
    """The logger of a model that was not given one.

    Args:
        verbose: From 1 up, tables are printed.
        tensorboard_log: A folder of TensorBoard runs, or `None` for no TensorBoard.
        tb_log_name: The run's folder is this name followed by `_1`, `_2` and so on.
        reset_num_timesteps: Start the next numbered run. If false, the latest is continued.
    """
    if tensorboard_log is None or rank():
        return configure(None, ["stdout"] if verbose >= 1 else [])
    run_id = get_latest_run_id(tensorboard_log, tb_log_name) + bool(reset_num_timesteps)
    return configure_numbered(verbose, tensorboard_log, tb_log_name, run_id)


def configure_numbered(verbose: int, tensorboard_log: str | os.PathLike[str], name: str, number: int) -> Logger:
    """The logger for one numbered folder of TensorBoard runs."""
    formats = ["stdout", "tensorboard"] if verbose >= 1 else ["tensorboard"]
    logger = configure(os.path.join(tensorboard_log, f"{name}_{number}"), formats)
    logger._numbered = os.fspath(tensorboard_log), str(name), number
    return logger


def get_latest_run_id(log_path: str | os.PathLike[str] = "", log_name: str = "") -> int:
    """The largest `n` for which `log_path` holds a `{log_name}_{n}`, or 0 if it holds none."""
    folder, name = os.path.split(os.path.join(log_path, f"{log_name}_"))  # the name may itself have folders in it
    if not os.path.isdir(folder or "."):
        return 0
    matches = (re.fullmatch(re.escape(name) + "([0-9]+)", entry) for entry in os.listdir(folder or "."))
    return max((int(match[1]) for match in matches if match), default=0)


def _check_format(name: str) -> None:
    if name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}; the log formats are {', '.join(FORMATS)}.")

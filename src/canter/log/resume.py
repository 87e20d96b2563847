"""The logger of a run that goes on from a checkpoint."""

import os
from pathlib import Path
from typing import Any

from canter.log.event_files import event_files_in
from canter.log.logger import Logger, configure_logger, configure_numbered
from canter.log.state import capture_logger, restore_logger


def reopen_logger(
    logger_state: dict[str, Any], verbose: int, *, tensorboard_log: str | os.PathLike[str] | None = ""
) -> Logger:
    """The logger that `configure_logger` made for the run, in the same numbered folder. `restore` it afterwards.

    Args:
        logger_state: What `capture` gave for it.
        verbose: From 1 up, tables are printed.
        tensorboard_log: The model's present option. By default it is as it was.
    """
    state = logger_state["nodes"][0].get("state") or {}
    if tensorboard_log is None or not state.get("numbered"):
        return configure_logger(verbose, tensorboard_log or None, "run")
    root, name, number = state["numbered"]
    root = tensorboard_log or root
    found = event_files_in(Path(root, f"{name}_{number}"))
    suffixes = tuple(node["state"]["events"]["suffix"] for node in _tensorboard_nodes(state))
    if found and not any(file.endswith(suffixes) for file in found):
        return configure_logger(verbose, root, name)  # another run has the number, and the checkpoint has the history
    return configure_numbered(verbose, root, name, number)


def _tensorboard_nodes(state: dict[str, Any]) -> list[dict[str, Any]]:
    return [saved["nodes"][0] for name, saved in state["outputs"].items() if name == "TensorBoardOutputFormat"]


def resumable(logger: Any) -> Any:
    """What to give `capture` and `restore` for a logger, which may be another library's."""
    return (
        logger if hasattr(type(logger), "_capture_state") or not hasattr(logger, "output_formats") else _Other(logger)
    )


class _Other:
    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_logger(self._logger, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_logger(self._logger, state, folder)

"""The logger, its output formats, the trainers' loggers, reading logs back, and plots."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["BaseLogger", "DataScope", "LazyLogger", "TensorboardLogger", "TrainerLogger"]
__all__ += ["LogError", "restore_logged_data", "restore_series"]

if TYPE_CHECKING:
    from canter.log.reading import LogError, restore_logged_data, restore_series
    from canter.log.trainer_loggers import BaseLogger, DataScope, LazyLogger, TensorboardLogger, TrainerLogger
else:

    def __getattr__(name: str) -> object:
        """The loggers import PyTorch, which several modules here have no need of."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "trainer_loggers" if name.endswith(("Logger", "Scope")) else "reading"
        return getattr(importlib.import_module(f"{__name__}.{home}"), name)

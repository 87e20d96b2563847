"""The logger, its output formats, the trainers' loggers, reading logs back, and plots."""

from typing import TYPE_CHECKING

from canter.legacy import lazy_names

__all__ = ["BaseLogger", "DataScope", "LazyLogger", "TensorboardLogger", "TrainerLogger"]
__all__ += ["LogError", "restore_logged_data", "restore_series"]

if TYPE_CHECKING:
    from canter.log.reading import LogError, restore_logged_data, restore_series
    from canter.log.trainer_loggers import BaseLogger, DataScope, LazyLogger, TensorboardLogger, TrainerLogger
else:
    # The loggers import PyTorch, which several modules here have no need of.
    _HOMES = {name: "trainer_loggers" if name.endswith(("Logger", "Scope")) else "reading" for name in __all__}
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

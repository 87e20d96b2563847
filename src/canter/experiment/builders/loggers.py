"""Making the logger of an experiment's trainer."""

from abc import ABC, abstractmethod
from typing import Any

from canter.experiment.builders.parts import Part
from canter.experiment.errors import RunError, shown, suggestion
from canter.log.optional import require
from canter.log.trainer_loggers import BaseLogger, TrainerLogger

_FORMATS = ("csv", "json", "stdout", "tensorboard", "wandb", "mlflow")


class LoggerFactory(Part, ABC):
    @abstractmethod
    def create_logger(
        self, log_dir: str, experiment_name: str, run_id: str | None, config_dict: dict[str, Any] | None = None
    ) -> BaseLogger:
        """A logger that keeps its files in `log_dir`. `config_dict` describes the experiment in plain data."""

    def get_logger_class(self) -> type[BaseLogger]:
        """The class whose `restore_logged_data` reads those files."""
        return BaseLogger


class LoggerFactoryDefault(LoggerFactory):
    """Logs to `progress.csv`, and to `logger_type` as well. The rest but for `save_interval` is for W&B.

    :param logger_type: "csv", "json", "stdout", "tensorboard", "wandb" or "mlflow".
    """

    def __init__(
        self,
        logger_type: str = "tensorboard",
        wand_entity: str | None = None,
        wandb_project: str | None = None,
        group: str | None = None,
        job_type: str | None = None,
        save_interval: int = 1,
        *,
        wandb_entity: str | None = None,
    ) -> None:
        self.logger_type = "csv" if logger_type == "pandas" else logger_type
        if self.logger_type not in _FORMATS:
            raise RunError(f"There is no logger_type {shown(logger_type)}. {suggestion(str(logger_type), _FORMATS)}")
        if logger_type == "wandb" and wandb_project is None:
            raise RunError('logger_type="wandb" needs a wandb_project.')
        self.wandb_entity, self.wandb_project = wandb_entity or wand_entity, wandb_project
        self.group, self.job_type, self.save_interval = group, job_type, save_interval

    def create_logger(
        self, log_dir: str, experiment_name: str, run_id: str | None, config_dict: dict[str, Any] | None = None
    ) -> BaseLogger:
        has_log_file = (config_dict or {}).get("config", {}).get("log_file_enabled", False)
        formats = list(dict.fromkeys(["csv", self.logger_type, *["log"] * has_log_file]))
        if self.logger_type != "wandb":
            return TrainerLogger(log_dir, formats, save_interval=self.save_interval)
        run = require("wandb", "wandb", purpose="logging to Weights & Biases").init(
            entity=self.wandb_entity,
            project=self.wandb_project,
            group=self.group,
            job_type=self.job_type,
            name=experiment_name.replace("/", "__"),
            id=run_id,
            resume="allow",
            config=config_dict,
            dir=log_dir,
        )
        return _WandbLogger(run, log_dir, formats, save_interval=self.save_interval)

    def get_logger_class(self) -> type[BaseLogger]:
        return TrainerLogger


class _WandbLogger(TrainerLogger):
    """Finishes its run, so that the next experiment in the process has another."""

    _not_state = ("run",)

    def __init__(self, run: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.run = run

    def finalize(self) -> None:
        super().finalize()
        self.run.finish()

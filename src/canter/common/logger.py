"""The logger and its output formats."""

from canter.legacy import guide_module
from canter.log.csv_format import CSVOutputFormat, read_csv
from canter.log.json_format import JSONOutputFormat, read_json
from canter.log.logger import DEBUG, DISABLED, ERROR, INFO, WARN, Logger, configure, make_output_format
from canter.log.media import Figure, FormatUnsupportedError, HParam, Image, Video
from canter.log.mlflow_format import MLflowOutputFormat
from canter.log.table_format import HumanOutputFormat
from canter.log.tensorboard_format import TensorBoardOutputFormat
from canter.log.wandb_format import WandbOutputFormat
from canter.log.writers import KVWriter, SeqWriter, filter_excluded_keys

__all__ = [
    "DEBUG",
    "DISABLED",
    "ERROR",
    "INFO",
    "WARN",
    "CSVOutputFormat",
    "Figure",
    "FormatUnsupportedError",
    "HParam",
    "HumanOutputFormat",
    "Image",
    "JSONOutputFormat",
    "KVWriter",
    "Logger",
    "MLflowOutputFormat",
    "SeqWriter",
    "TensorBoardOutputFormat",
    "Video",
    "WandbOutputFormat",
    "configure",
    "filter_excluded_keys",
    "make_output_format",
    "read_csv",
    "read_json",
]

guide_module(__name__)

"""Helpers for saving and loading."""

from canter.store.attributes import recursive_getattr, recursive_setattr
from canter.store.paths import open_path
from canter.store.paths import open_path as open_path_pathlib
from canter.store.paths import open_path as open_path_str
from canter.training.plain_files import (
    data_to_json,
    is_json_serializable,
    json_to_data,
    load_from_pkl,
    load_from_zip_file,
    save_to_pkl,
    save_to_zip_file,
)

__all__ = [
    "data_to_json",
    "is_json_serializable",
    "json_to_data",
    "load_from_pkl",
    "load_from_zip_file",
    "open_path",
    "open_path_pathlib",
    "open_path_str",
    "recursive_getattr",
    "recursive_setattr",
    "save_to_pkl",
    "save_to_zip_file",
]

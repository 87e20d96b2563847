"""Helpers for saving and loading."""

from canter.store.attributes import recursive_getattr, recursive_setattr
from canter.store.paths import open_path

__all__ = ["open_path", "recursive_getattr", "recursive_setattr"]

"""Attributes by dotted name, as in ``"policy.optimizer"``."""

from typing import Any


def recursive_getattr(obj: Any, attr: str, *args: Any) -> Any:
    """`getattr` through each part of ``attr``. A default, if given, is the answer when any part is missing."""
    for name in attr.split("."):
        if args and not hasattr(obj, name):
            return args[0]
        obj = getattr(obj, name)
    return obj


def recursive_setattr(obj: Any, attr: str, val: Any) -> None:
    """`setattr` of the last part of ``attr``, on the object that the parts before it lead to."""
    owner, _, name = attr.rpartition(".")
    setattr(recursive_getattr(obj, owner) if owner else obj, name, val)

"""What goes wrong when a stored file is read, and how each error comes by the file's name."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from gymnasium.error import DependencyNotInstalled, DeprecatedEnv, UnregisteredEnv

_LONGEST_CAUSE = 4000
_NAMED = ("Cannot load ", "Cannot use ")
_NOT_THE_FILES_DOING = (Warning, OSError, ImportError, UnregisteredEnv, DeprecatedEnv, DependencyNotInstalled)


class ArchiveError(ValueError):
    """The file cannot be loaded: it is damaged, of another kind or version, or past a limit."""


class UntrustedError(ArchiveError):
    """A value in the file needs ``custom_objects`` or ``trust=True``."""


class NewerFormatError(ArchiveError):
    """The file may well be whole, but only a later release of canter can read it."""


# Programs written for Stable-Baselines3 catch these types around `load`.


class _WrongKey(ArchiveError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would put it in quotes


class _WrongType(ArchiveError, TypeError):
    pass


class _WrongWeights(ArchiveError, RuntimeError):
    pass


class _WrongOption(ArchiveError, AssertionError):
    pass


_ALSO = {KeyError: _WrongKey, TypeError: _WrongType, RuntimeError: _WrongWeights, AssertionError: _WrongOption}


def name_of(source: Any) -> str:
    """What messages call a path or a file object."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else f"the {type(source).__name__} given"


@contextlib.contextmanager
def reporting(name: str, where: str = "") -> Iterator[None]:
    """Put a file's name on every error. Bad bytes can upset zipfile, NumPy, torch or Gymnasium in any way."""
    try:
        yield
    except Warning:
        raise
    except Exception as error:
        raise _named(error, name, f"it is damaged{where}", ArchiveError) from _origin(error)


@contextlib.contextmanager
def building(source: Any, what: str, *clear: type[Exception]) -> Iterator[None]:
    """Like `reporting`, while an object is made from a file's values, which may be whole and still not fit.

    :param source: the path or file object, or its name.
    :param what: the object, as in "a PPO".
    :param clear: errors that say enough as they are.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (*_NOT_THE_FILES_DOING, *clear)):
            raise
        kind = _ALSO.get(type(error), ArchiveError)
        raise _named(error, name_of(source), f"{what} cannot be made from it", kind) from _origin(error)


def _named(error: Exception, name: str, failure: str, kind: type[ArchiveError]) -> ArchiveError:
    cause = text if len(text := str(error)) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."
    if isinstance(error, ArchiveError):
        return error if text.startswith(_NAMED) else type(error)(f"Cannot load {name}: {cause}")
    if isinstance(error, MemoryError):
        failure = "it needs more memory than this machine gives"
    return kind(f"Cannot load {name}: {failure} ({type(error).__name__}: {cause})")


def _origin(error: Exception) -> BaseException | None:
    return error.__cause__ if isinstance(error, ArchiveError) else error

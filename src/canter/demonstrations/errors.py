"""What can be wrong with demonstrations."""

import contextlib
from collections.abc import Iterator

from canter.errors import RunError
from canter.store.errors import ArchiveError


class DemonstrationError(RunError):
    """Demonstrations are damaged, cannot be stored as asked, or do not fit a model. The message says where."""


class NotFound(DemonstrationError, FileNotFoundError):
    pass


class AlreadyThere(DemonstrationError, FileExistsError):
    pass


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Puts a file's name on every error. Bad bytes can upset NumPy, Pillow, HDF5 or Arrow in any way."""
    try:
        yield
    except (Warning, ImportError, PermissionError):
        raise
    except Exception as error:
        if isinstance(error, DemonstrationError) and str(name) in str(error):
            raise
        raise DemonstrationError(f"Cannot read {name}: {_cause(error)}.") from error


@contextlib.contextmanager
def inside(place: str) -> Iterator[None]:
    """Says which part of a file an error is about."""
    try:
        yield
    except (Warning, ImportError, PermissionError):
        raise
    except Exception as error:
        raise DemonstrationError(f"in {place}, {_cause(error)}") from error


def _cause(error: Exception) -> str:
    text = str(error)[:1000].strip().rstrip(".")
    return text if isinstance(error, RunError | ArchiveError) else f"it is damaged ({type(error).__name__}: {text})"

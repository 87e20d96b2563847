"""Faults that the user can put right, and the wording that helps with that."""

import contextlib
import difflib
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any


class RunError(ValueError):
    """A run cannot be made or opened as asked. The message is all that the user needs to see."""

    path: tuple[Any, ...] = ()
    """The keys that lead to the value at fault, from which its line in a file is found."""


@contextlib.contextmanager
def at(*keys: Any) -> Iterator[None]:
    """Notes on a `RunError` that it is about the value under these keys."""
    try:
        yield
    except RunError as error:
        error.path = (*keys, *error.path)
        raise


def folded(key: Any) -> str:
    """The usual spelling of a key, such as `n_steps` for `N-Steps`."""
    return re.sub(r"[-\s]", "_", unicodedata.normalize("NFKC", str(key)).strip().lower())


def keeps_case(key: Any) -> bool:
    """Whether the names under `key` are arguments of the user's own class, to which `m` and `M` may be two."""
    return folded(key) in ("env_kwargs", "features_extractor_kwargs", "env_wrapper", "vec_env_wrapper", "callback")


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` is most likely a slip for, whatever the letter case, if any is close."""
    by_lower = {name.lower(): name for name in names}
    matches = difflib.get_close_matches(word.lower(), by_lower, 1)
    return by_lower[matches[0]] if matches else None


def suggestion(word: str, names: Iterable[str]) -> str:
    """A sentence that offers the nearest of `names` or, if none is near, all of them."""
    names = list(names)
    match = nearest(word, names)
    return f"Did you mean {match}?" if match else f"Choose from {', '.join(names)}."


def shown(value: Any) -> str:
    """`repr`, kept short: a few lines of YAML can stand for a billion values."""
    brief = reprlib.Repr()
    brief.maxstring, brief.maxlevel = 80, 2
    return brief.repr(value)


def described(error: BaseException) -> str:
    """An exception from elsewhere, as part of a sentence of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.strerror}: {error.filename}"
    return str(error).strip().rstrip(".") or type(error).__name__

"""Faults that the user can put right, and the wording that helps with that."""

import contextlib
import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from canter.errors import RunError as RunError
from canter.errors import shown as shown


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


def described(error: BaseException) -> str:
    """An exception from elsewhere, as part of a sentence of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.strerror}: {error.filename}"
    return str(error).strip().rstrip(".") or type(error).__name__


def with_option(options: Mapping[str, Any], name: str, value: Any) -> dict[str, Any]:
    """`options`, and one that can also be given by itself, such as the seed. None means that it was not."""
    if value is None:
        return dict(options)
    if name in map(folded, options):
        raise RunError(f"The {name} is given twice: by itself (--{name}), and among the options (--set). Keep one.")
    return {**options, name: value}

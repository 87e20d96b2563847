"""Which file a user means by the name given to ``save`` or ``load``."""

import io
import os
import re
import warnings
from pathlib import Path
from typing import IO, Any

PathOrFile = str | os.PathLike[str] | IO[bytes] | io.BufferedIOBase

# ".zip", ".pt2" and ".my_ext" are extensions; the ends of "lr_0.001", "lr_2.5e-4" and "run.seed-1" are not.
_EXTENSION = re.compile(r"\.[A-Za-z]\w*")
_MODES = {"r": "r", "read": "r", "w": "w", "write": "w"}


def path_for_saving(path: PathOrFile, suffix: str | None = "zip") -> PathOrFile:
    """``path``, with ``suffix`` added unless the name has an extension already. A file object is returned as it is."""
    return _with_suffix(Path(path), suffix) if isinstance(path, str | os.PathLike) else path


def path_for_loading(path: PathOrFile, suffix: str | None = "zip") -> PathOrFile:
    """The file that saving to ``path`` writes or, failing that, the one with or without ``suffix`` that exists."""
    return _existing(Path(path), suffix) if isinstance(path, str | os.PathLike) else path


def _with_suffix(path: Path, suffix: str | None) -> Path:
    return path if not suffix or _EXTENSION.fullmatch(path.suffix) else Path(f"{path}.{suffix}")


def _existing(path: Path, suffix: str | None) -> Path:
    candidates = [_with_suffix(path, suffix), path]
    if suffix:
        candidates += [Path(f"{path}.{suffix}"), Path(str(path).removesuffix(f".{suffix}"))]
    return next((file for file in candidates if file.exists() and not file.is_dir()), candidates[0])


def check_file(file: Any, mode: str) -> IO[bytes]:
    """Return ``file`` if it is an open binary file that can be read (``mode`` "r") or written ("w")."""
    if not hasattr(file, "closed") or isinstance(file, io.TextIOBase):
        raise TypeError(f"Expected a path or a binary file, not {type(file).__name__}")
    if mode not in _MODES:
        raise ValueError(f"The mode must be one of {list(_MODES)}, not {mode!r}")
    if file.closed:
        raise ValueError("The file is closed")
    ability = "readable" if _MODES[mode] == "r" else "writable"
    if not getattr(file, ability)():
        raise ValueError(f"The file is not {ability}")
    return file


def open_path(path: PathOrFile, mode: str, verbose: int = 0, suffix: str | None = None) -> IO[bytes]:
    """Open the binary file that ``path`` stands for. Writing through it is not atomic, unlike ``save``.

    :param mode: "r" or "read", "w" or "write".
    :param verbose: from 2, warn on reading a file of another name and on overwriting one.
    :param suffix: the extension, without its dot, that a name may leave out.
    """
    if not isinstance(path, str | os.PathLike):
        return check_file(path, mode)
    if mode not in _MODES:
        raise ValueError(f"The mode must be one of {list(_MODES)}, not {mode!r}")
    if _MODES[mode] == "r":
        file = _existing(Path(path), suffix)
        if verbose >= 2 and file != Path(path):
            warnings.warn(f"Reading '{file}' for '{path}'.", stacklevel=2)
        return file.open("rb")

    file = _with_suffix(Path(path), suffix)
    while file.is_dir():
        warnings.warn(f"'{file}' is a folder, so '{file}_2' is written instead.", stacklevel=2)
        file = Path(f"{file}_2")
    if not file.parent.exists():
        warnings.warn(f"'{file.parent}' does not exist, and is being made.", stacklevel=2)
        file.parent.mkdir(parents=True, exist_ok=True)
    if verbose >= 2 and file.exists():
        warnings.warn(f"Overwriting '{file}'.", stacklevel=2)
    return file.open("wb")

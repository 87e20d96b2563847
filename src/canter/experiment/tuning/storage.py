"""Where a study is kept: a journal file, or any database that Optuna can use."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

import filelock
import optuna
from optuna.storages.journal import JournalFileBackend

from canter.experiment.errors import RunError, described

_ENTRY_START = b'{"op_code"'
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):\S*@|(?i:(password|pwd))=[^&\s]*")


def without_password(text: str) -> str:
    return _PASSWORD.sub(lambda match: f"{match[2]}=***" if match[2] else f"{match[1]}:***@", text)


def open_storage(place: str | os.PathLike[str]) -> optuna.storages.BaseStorage:
    """`place` is a database's URL, an SQLite file by its suffix, or else a journal file. A file is made if need be."""
    try:
        if "://" in str(place):
            return optuna.storages.get_storage(str(place))
        path = Path(place).expanduser().absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() in _SQLITE_SUFFIXES:
            return optuna.storages.get_storage(f"sqlite:///{path}")
        return _open_journal(path)
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, ImportError) else error
        words = described(cause).splitlines()[0]
        if isinstance(error, LookupError | AssertionError | TypeError | ValueError) and not isinstance(error, RunError):
            words = f"it is damaged or is not Optuna's ({words})"
        raise RunError(without_password(f"Cannot open the storage {place}: {words}.")) from error


def _open_journal(path: Path) -> optuna.storages.BaseStorage:
    """Optuna's own lock outlives a killed process by 30 seconds, or in 4.0 for good. The system lets go of this one."""
    if path.is_dir():
        raise RunError("it is a folder, and not a file")
    lock: Any = filelock.FileLock(path.with_name(f".{path.name}.lock"))
    with lock:
        if path.exists():
            _drop_unfinished_entry(path)
    return optuna.storages.JournalStorage(JournalFileBackend(str(path), lock))


def _drop_unfinished_entry(path: Path) -> None:
    """Optuna would append to half a line, and could then read nothing after it."""
    with path.open("rb") as file:
        if not _ENTRY_START.startswith(file.read(32).removeprefix(codecs.BOM_UTF8)[: len(_ENTRY_START)]):
            raise RunError(f"it is not an Optuna journal in UTF-8, and an SQLite file ends in {_SQLITE_SUFFIXES[0]}")
        file.seek(0)
        whole = sum(len(line) for line in file if line.endswith(b"\n"))
    if whole < path.stat().st_size:
        os.truncate(path, whole)

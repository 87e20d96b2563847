"""A replay buffer in a run's checkpoints, each of which writes only what has changed (docs/buffers.md).

`anatomy` takes a buffer apart into arrays, `changes` finds which of their `blocks` differ from those on disk, and
`journal` writes these to new files.
"""

import math
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from canter import replay
from canter.data.replay.anatomy import Anatomy
from canter.data.replay.blocks import Ledger, blocks_of
from canter.data.replay.changes import Cursor, mark_changes, note_reach
from canter.data.replay.journal import Journal, delete_others
from canter.store.archive import reporting
from canter.store.errors import ArchiveError, NewerFormatError
from canter.store.state import capture, capture_attributes, restore, restore_attributes

VERSION = 1
SEARCH_SHARE = 0.01
"""Of the time since the last save, how much may go on looking for edits in the old rows of large arrays."""
_NOT_STATE = ("device", "env", "_runtime", "_noise", "_reader", "_drawn")

Data = dict[str, Any]


class BufferCheckpoints:
    """Saves a buffer again and again into one folder, in which nobody else may write files called `buffer-*`.

    The generator that a model has attached to the buffer is the model's to save.

    :param apart: objects that a subclass's attributes may refer to and that are saved elsewhere, such as the model.
    """

    def __init__(self, folder: Path, *, apart: Iterable[object] = ()) -> None:
        self.folder, self.apart = Path(folder), list(apart)
        self._journal = Journal(self.folder)
        self._ledgers: dict[str, Ledger] = {}
        self._cursor: Cursor | None = None
        self._saved_at = time.monotonic()

    def save(self, buffer: Any, *, thorough: bool = False) -> Data:
        """Writes and syncs what is new, and returns the small plain data from which `restore` finds all the rest.

        :param thorough: look for edits in all old rows, however long that takes.
        """
        anatomy, ledgers = Anatomy(buffer), {}
        for name, array in anatomy.arrays.items():
            known = self._ledgers.get(name)
            fits = known is not None and known.form == (array.shape, array.dtype)
            ledgers[name] = known if known and fits else Ledger(f"{name}@{self._journal.last + 1}", array)
        arrays = {name: blocks_of(anatomy.arrays[name], ledger, self.folder) for name, ledger in ledgers.items()}
        cursor, earlier, self._cursor = Cursor(buffer, anatomy), self._cursor, None  # in case this is interrupted
        self._ledgers = ledgers
        seconds = math.inf if thorough else SEARCH_SHARE * (time.monotonic() - self._saved_at)
        mark_changes(arrays, anatomy, cursor, earlier, seconds)
        self._journal.write(arrays.values())
        for blocks in arrays.values():
            blocks.ledger.array = weakref.ref(blocks.array)
        self._cursor, self._saved_at = cursor, time.monotonic()
        return {
            "version": VERSION,
            "class": type(buffer).__qualname__,
            "last_file": self._journal.last,
            "files": [list(piece) for piece in self._journal.pieces],
            "arrays": {name: ledger.as_data() for name, ledger in ledgers.items()},
            "nodes": anatomy.nodes,
            "pools": anatomy.pool_states(),
            "attributes": self._capture_rest(buffer, anatomy),
        }

    def _capture_rest(self, buffer: Any, anatomy: Anatomy) -> Data:
        skip = [*_NOT_STATE, *anatomy.nodes]
        apart = [*self.apart, *anatomy.arrays.values(), *map(vars(buffer).get, skip)]
        if hasattr(buffer, "_capture_state"):
            return capture(buffer, self.folder, apart=apart)
        return capture_attributes(buffer, self.folder, skip=skip, apart=apart)

    def verify(self, data: Data) -> None:
        """Reads all that `data` needs, and raises `ArchiveError`, with the file's name, unless it is whole."""
        self._journal_of(data).read()

    def restore(self, buffer: Any, data: Data) -> None:
        """Makes a buffer of the same class what the saved one was, in its own arrays wherever they fit."""
        journal, anatomy = self._journal_of(data), Anatomy(buffer)
        with self._reporting():
            if data["class"] != type(buffer).__qualname__:
                raise ArchiveError(
                    f"it is a {data['class']}, and the model has a {type(buffer).__qualname__}. "
                    "Give the model one of that class before `learn`."
                )
            arrays = {}
            for name, (key, shape, dtype, *rest) in data["arrays"].items():
                array = anatomy.room_for(name, tuple(shape), np.dtype(object) if dtype is None else dtype)
                arrays[name] = blocks_of(array, Ledger(key, array, *rest), self.folder)
        self._cursor, self._ledgers, self._journal = None, {}, Journal(self.folder)
        note_reach({name: arrays[name] for name in arrays.keys() & anatomy.arrays}, anatomy, Cursor(buffer, anatomy))
        journal.read(arrays.values())
        with self._reporting():
            for blocks in arrays.values():
                blocks.settle()
                blocks.ledger.array = weakref.ref(blocks.array)
            anatomy.assemble(data["nodes"], {name: blocks.array for name, blocks in arrays.items()}, data["pools"])
        restore_rest = restore if hasattr(buffer, "_restore_state") else restore_attributes
        restore_rest(buffer, data["attributes"], self.folder, apart=self.apart)
        vars(buffer).pop("_reader", None)
        replay.unseal()  # whoever keeps a sampler for as long as a seal lasts must ask for it again
        self._journal, self._ledgers = journal, {name: blocks.ledger for name, blocks in arrays.items()}
        self._cursor, self._saved_at = Cursor(buffer, Anatomy(buffer)), time.monotonic()

    def prune(self, kept: Iterable[Data | None]) -> None:
        """Deletes the files that none of these checkpoints needs."""
        delete_others(self.folder, {piece.name for data in kept if data for piece in self._journal_of(data).pieces})

    def _journal_of(self, data: Data) -> Journal:
        with self._reporting():
            if data["version"] > VERSION:
                raise NewerFormatError(f"it is in format {data['version']}, from a newer canter: upgrade this one.")
            return Journal(self.folder, data["files"], data["last_file"])

    def _reporting(self) -> Any:
        return reporting(f"the replay buffer in {self.folder}")

"""Reading a zip so that no damage to it goes unseen, and no member expands past the limits."""

import contextlib
import zipfile
from collections.abc import Iterator
from typing import IO

from canter.store.errors import ArchiveError
from canter.store.limits import FREE_EXPANSION, MAX_EXPANSION

_CHUNK = 1 << 22
_ENTRY, _END, _END_BYTES = b"PK\x01\x02", b"PK\x05\x06", 22


class Members:
    """The members of the zip that `file` holds from its present position. The zip's directory has no checksum.

    :param size: the bytes on disk that answer for it.
    :ivar sizes: each member's, by name.
    """

    def __init__(self, file: IO[bytes], size: int) -> None:
        start, head = file.tell(), file.read(2)
        try:
            self._zip = zipfile.ZipFile(file)
        except zipfile.BadZipFile:
            causes = {b"": "it is empty", b"P": "it is truncated", b"PK": "it is truncated, or its end is damaged"}
            raise ArchiveError(f"it wasn't a zip-file: {causes.get(head, 'canter did not write it')}") from None
        entries = self._zip.infolist()
        self.sizes = {entry.filename: entry.file_size for entry in entries}
        first = min((entry.header_offset for entry in entries), default=start)
        if head == b"PK" and first > start and not _follows_a_zip(file, first):
            raise ArchiveError("it is truncated")  # what zipfile found is the end of another zip inside it
        _check_expansion(entries, size)
        for entry in entries:
            if _ENTRY in entry.comment + entry.extra:  # a wrong length there swallows the entries that follow
                raise ArchiveError("it is damaged: its directory has lost some members")
            self._zip.open(entry).close()  # which compares the name with the one before the member's data
        if len(self.sizes) != len(entries):
            raise ArchiveError("it has two members of one name")

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """What is read in the block counts only once it ends, since the checksum comes with the last byte."""
        if name not in self.sizes:
            raise ArchiveError(f"it has no member {name!r}")
        with self._zip.open(name) as stream:
            yield stream
            while stream.read(_CHUNK):
                pass

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read(self.sizes[name])  # `read()` would inflate past a false size

    def verify(self, name: str) -> None:
        with self.open(name):
            pass


def _follows_a_zip(file: IO[bytes], position: int) -> bool:
    """Saving twice to one file object puts two zips end to end."""
    file.seek(max(position - _END_BYTES, 0))
    return file.read(len(_END)) == _END


def _check_expansion(entries: list[zipfile.ZipInfo], size: int) -> None:
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise ArchiveError("it was compressed again by a method other than deflate")  # those expand without bound
    if any(entry.compress_type == zipfile.ZIP_STORED and entry.compress_size != entry.file_size for entry in entries):
        raise ArchiveError("it is damaged: its directory gives a member two sizes")
    expanded, limit = sum(entry.file_size for entry in entries), max(FREE_EXPANSION, MAX_EXPANSION * size)
    if expanded > limit:
        raise ArchiveError(f"its {size:,} bytes would expand to {expanded:,}, past the limit of {limit:,}")

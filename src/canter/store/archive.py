"""canter's one file format: a zip of a JSON manifest, a safetensors stream and optional pickles (docs/files.md)."""

import contextlib
import functools
import io
import json
import math
import os
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from canter.store.atomic import atomic_write
from canter.store.decode import Decoder, Ledger
from canter.store.encode import Encoder
from canter.store.errors import ArchiveError, NewerFormatError, name_of
from canter.store.errors import reporting as reporting
from canter.store.limits import FREE_ROOM, Allowance
from canter.store.paths import PathOrFile, check_file
from canter.store.tensors import Entries, read_entries, spans_of
from canter.store.zips import Members
from canter.version import __version__

FORMAT_VERSION = 1
MAX_JSON_BYTES = 64 << 20
MAX_JSON_ITEMS = 4_000_000
MAX_JSON_DEPTH = 128

_MANIFEST, _TENSORS, _PICKLE = "canter.json", "tensors.safetensors", "pickles/{:d}.pkl"
_PICKLE_HEADS = [bytes([0x80, protocol]) for protocol in range(2, 6)]
_PICKLED_KINDS = frozenset(("replay buffer", "VecNormalize", "object"))
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def save_archive(target: PathOrFile, kind: str, values: Mapping[str, Any], *, schedules: Collection[str] = ()) -> None:
    """Write ``values`` to a binary file object, or atomically to exactly that path, making its folder if need be.

    :param kind: what the file holds ("model", "policy"); loading asks for the same word.
    :param schedules: the keys where a function is a schedule, to be stored as a table of its values.
    """
    encoder = Encoder()
    nodes = {key: encoder.top(key, value, key in schedules) for key, value in values.items()}
    head = {"format": "canter", "version": FORMAT_VERSION, "kind": kind, "written_by": __version__}
    manifest = json.dumps({**head, "values": nodes}, allow_nan=False).encode()
    if excess := _past_limits(manifest):
        largest = max(nodes, key=lambda key: len(json.dumps(nodes[key])))
        raise ValueError(
            f"Nothing was saved, because the file could not be loaded again: its JSON {excess}. "
            f"The largest value is {largest!r}: make it a NumPy array, or exclude it."
        )

    with writing(target) as file, zipfile.ZipFile(file, "w") as members:
        members.writestr(_member(_MANIFEST), manifest)
        with members.open(_member(_TENSORS), "w", force_zip64=True) as stream:
            encoder.tensors.write(stream)
        for number, pickled in enumerate(encoder.pickles):
            members.writestr(_member(_PICKLE.format(number)), pickled)


@contextlib.contextmanager
def writing(target: PathOrFile) -> Iterator[IO[bytes]]:
    """A binary file object as it is, or a file that becomes exactly that path, whose folder is made if need be."""
    if isinstance(target, str | os.PathLike):
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file:
            yield file
    else:
        yield check_file(target, "w")


def load_archive(
    source: PathOrFile,
    kind: str,
    *,
    trust: bool = False,
    custom_objects: Mapping[str, Any] | None = None,
    expected: Mapping[str, type] | None = None,
) -> dict[str, Any]:
    """Read what `save_archive` wrote, with every tensor on the CPU.

    :param trust: allow the file to run code: its pickles, and classes of any base.
    :param custom_objects: values to use in place of the file's, which are then not decoded. A key is a top-level
        name, a dotted place (``"policy_kwargs.activation_fn"``), or any other name, which matches at every depth.
    :param expected: the base that a class must derive from, by the name of the key that holds it, at any depth.
        Elsewhere a class must be a torch module, an optimizer or a number type.
    """
    with open_archive(source, kind, trust=trust) as archive:
        return {key: archive.read(key, custom_objects, expected) for key in archive.names}


@contextlib.contextmanager
def open_archive(source: PathOrFile, *kinds: str, trust: bool = False, padded: bool = False) -> Iterator["Archive"]:
    """Open a file, be it Stable-Baselines3's, in order to read only some of its values, or in a certain order.

    :param kinds: what it may hold; with none, anything.
    :param padded: the file may hold `PartlyFilled` arrays, and so ask for more memory than its size.
    """
    with contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            file: IO[bytes] = stack.enter_context(open(source, "rb"))
        else:
            file = check_file(source, "r")
        with reporting(name := name_of(file)):
            archive = _open(file if file.seekable() else io.BytesIO(file.read()), name, kinds, trust, padded)
            if kinds and archive.kind not in kinds:
                raise ArchiveError(f"it holds a {archive.kind}, not a {kinds[0]}")
        yield archive


def verify_archive(source: PathOrFile, *kinds: str) -> None:
    """`Archive.verify` for a file that is not open. One that is missing raises `FileNotFoundError`."""
    with open_archive(source, *kinds) as archive:
        archive.verify()


def _open(file: IO[bytes], name: str, kinds: tuple[str, ...], trust: bool, padded: bool) -> "Archive":
    from canter.store.pickled import archives as peers  # which builds on this module

    start, size = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(start := start if start < size else 0)
    head = file.read(4)
    file.seek(start)
    if kinds and head[:2] in _PICKLE_HEADS:
        if "policy" in kinds and head == b"\x80\x02\x8a\x0a":  # torch.save, before torch 1.6
            return peers.open_torch_file(file, size, name, trust)
        if _PICKLED_KINDS.isdisjoint(kinds):
            raise ArchiveError("it wasn't a zip-file: it looks like a pickle")
        archive = peers.open_pickle(file, size, name, trust)
        if archive.kind not in kinds:
            raise ArchiveError(f"it looks like a pickle of something other than a {kinds[0]}")
        return archive
    members = Members(file, size)
    names = members.sizes.keys()
    if _MANIFEST in names:
        return Archive(members, size, name, trust, padded)
    if "_stable_baselines3_version" in names or {"data", "policy.pth"} <= names:
        return peers.PeerModel(members, size, name, trust)
    if {"data", "parameters"} <= names:
        raise ArchiveError("it holds the TensorFlow model of Stable-Baselines 2, which has to be trained again")
    if not any(member.endswith("/data.pkl") for member in names):
        raise ArchiveError(f"it is a zip with no {_MANIFEST}, so canter did not write it")
    if kinds and "policy" not in kinds:
        raise ArchiveError(f"it is a pickle from torch.save (as a Stable-Baselines3 policy is), not a {kinds[0]}")
    return peers.open_torch_file(file, size, name, trust)


class Archive:
    """An open file whose manifest has been checked. Values are decoded when they are asked for.

    :ivar name: the file's name, for messages.
    :ivar names: the top-level keys.
    :ivar is_foreign: whether Stable-Baselines3 wrote it.
    :ivar size: the file's, in bytes.
    :ivar padded: the top-level keys under which there may be `PartlyFilled` arrays. A reader can narrow them.
    """

    is_foreign = False
    kind: str
    padded: Collection[str] = ()

    def __init__(self, members: Members, size: int, name: str, trust: bool, padded: bool) -> None:
        self.name, self.size, self.trust, self._members = name, size, trust, members
        with members.open(_MANIFEST) as stream:
            manifest = read_json(stream, members.sizes[_MANIFEST])
        if not isinstance(manifest, dict) or manifest.get("format") != "canter":
            raise ArchiveError("it was not written by canter")
        if manifest["version"] > FORMAT_VERSION:
            raise NewerFormatError(
                f"it is in format version {manifest['version']}, from a newer canter "
                f"({manifest.get('written_by')}). This one ({__version__}) reads up to version {FORMAT_VERSION}: "
                "upgrade it."
            )
        self.kind, self._nodes = manifest["kind"], dict(manifest["values"])
        self.names: Collection[str] = self._nodes.keys()
        self.padded = self.names if padded else ()
        self._ledger = Ledger(self.allowance(FREE_ROOM))

    def allowance(self, free: float) -> Allowance:
        """A new account of the memory that this file may ask for, which has no limit if the file is trusted."""
        return Allowance(self.size, math.inf if self.trust else free)

    def verify(self) -> None:
        """Raise `ArchiveError` unless every byte is as it was written. It builds nothing, and takes a few MB."""
        with reporting(self.name):
            with self._members.open(_TENSORS) as stream:
                spans_of(*self._tensor_header(stream))
            for name in self._members.sizes.keys() - {_MANIFEST, _TENSORS}:
                self._members.verify(name)

    def read(
        self, key: str, custom_objects: Mapping[str, Any] | None = None, expected: Mapping[str, type] | None = None
    ) -> Any:
        """Decode one top-level value, which can be done once. The options are those of `load_archive`."""
        if custom_objects and key in custom_objects:
            return custom_objects[key]
        if key not in self.names:
            raise ArchiveError(f"Cannot load {self.name}: it has no {key!r}")
        with reporting(self.name, f" at {key!r}"):
            return self._decode(key, custom_objects or {}, expected or {})

    def _decode(self, key: str, custom_objects: Mapping[str, Any], expected: Mapping[str, type]) -> Any:
        decoder = Decoder(
            entries=lambda: self._entries,
            copy=lambda number: self._members.read(_PICKLE.format(number)),
            ledger=self._ledger,
            padded=key in self.padded,
            trust=self.trust,
            custom_objects=custom_objects,
            expected=expected,
            top_keys=self._nodes,
        )
        return decoder.decode(self._nodes[key], (key,))

    @functools.cached_property
    def _entries(self) -> Entries:
        with self._members.open(_TENSORS) as stream:
            return read_entries(stream, *self._tensor_header(stream), bool(self.padded))

    def _tensor_header(self, stream: IO[bytes]) -> tuple[dict[str, Any], int]:
        """The header, and how many bytes follow it."""
        header_size = int.from_bytes(stream.read(8), "little")
        return read_json(stream, header_size), self._members.sizes[_TENSORS] - 8 - header_size


def _member(name: str) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(name)  # undated and uncompressed: weights hardly shrink, and deflating them is slow
    info.external_attr = 0o100644 << 16
    return info


def read_json(stream: IO[bytes], size: int) -> Any:
    if size > MAX_JSON_BYTES:
        raise ArchiveError(f"its JSON is longer than the limit of {MAX_JSON_BYTES:,} bytes")
    text = stream.read(size)
    if excess := _past_limits(text):
        raise ArchiveError(f"its JSON {excess}")
    return json.loads(text.decode())


def _past_limits(text: bytes) -> str | None:
    """Which limit the JSON passes, found without parsing it: parsing is what takes the memory and the stack."""
    if len(text) > MAX_JSON_BYTES:
        return f"is longer than the limit of {MAX_JSON_BYTES:,} bytes"
    marks = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    opens, closes = (marks == ord("[")) | (marks == ord("{")), (marks == ord("]")) | (marks == ord("}"))
    if len(marks) - np.count_nonzero(closes) > MAX_JSON_ITEMS:
        return f"has more than the limit of {MAX_JSON_ITEMS:,} items"
    steps = opens.view(np.int8) - closes.view(np.int8)
    if steps[steps != 0].cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        return f"nests deeper than the limit of {MAX_JSON_DEPTH} levels"
    return None

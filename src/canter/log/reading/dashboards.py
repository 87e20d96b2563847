"""Rows from what TensorBoard, Weights & Biases and MLflow keep on disk. Only single numbers are read."""

import functools
import json
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from canter.log.optional import require
from canter.log.reading.rows import STEP_KEYS, LogError, Row

_EVENT_FRAME = 16
"""Bytes around each event: its length, and two checksums."""
_EVENT_HEAD = struct.Struct("<QI")
_WANDB_HEAD, _WANDB_BLOCK = b":W&B\xe1\xbe\x00", 32768
_PIECE = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


def _gathered(scalars: Iterable[tuple[Any, int, str, float]]) -> list[Row]:
    """Rows from `(moment, step, key, value)`. A row ends where the moment or step changes, or a key comes again."""
    rows: list[Row] = []
    last = None
    for moment, step, key, value in scalars:
        if (moment, step) != last or key in rows[-1].values:
            rows.append(Row({}, step))
            last = moment, step
        rows[-1].values[key] = step if key in STEP_KEYS else value  # the value may have been rounded to a float32
    return rows


def tensorboard_rows(paths: list[Path], wanted: Collection[str] | None = None) -> list[Row]:
    """With `wanted`, events that have none of those keys may be passed over, and are then not checked."""
    sought = re.compile(b"" if wanted is None else "|".join(map(re.escape, {*wanted, *STEP_KEYS})).encode())

    def scalars() -> Iterator[tuple[Path, int, str, float]]:
        for path in paths:
            for event in _events(path, sought):
                for value in event.summary.value:
                    tensor = value.tensor
                    if value.HasField("simple_value"):
                        yield path, event.step, value.tag, value.simple_value
                    elif not tensor.tensor_shape.dim and (numbers := tensor.float_val or tensor.double_val):
                        yield path, event.step, value.tag, numbers[0]

    return _gathered(scalars())


def _events(path: Path, sought: re.Pattern[bytes]) -> Iterator[Any]:
    """TensorBoard's own reader stops in silence at a damaged event, and checks every byte in Python."""
    purpose = "reading TensorBoard logs"
    checksum = require(
        "tensorboard.compat.tensorflow_stub.pywrap_tensorflow", "tensorboard", purpose=purpose
    ).masked_crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    checksum_of_length, size, at = functools.cache(checksum), path.stat().st_size, 0
    with path.open("rb") as file:
        while len(head := file.read(_EVENT_HEAD.size)) == _EVENT_HEAD.size:
            length, expected = _EVENT_HEAD.unpack(head)
            is_sound = checksum_of_length(head[:8]) == expected
            if is_sound and at + length + _EVENT_FRAME > size:  # half written
                return
            record, expected = file.read(length if is_sound else 0), int.from_bytes(file.read(4), "little")
            is_sought = sought.search(record)
            if not is_sound or (is_sought and checksum(record) != expected):
                raise LogError(f"{path} is damaged at byte {at:,}, or is no event file.")
            if is_sought:
                yield Event.FromString(record)
            at += length + _EVENT_FRAME


def wandb_rows(paths: list[Path]) -> list[Row]:
    """Offline, a resumed run has a file for each process, and a row that came again has the same two steps in both."""
    messages = require("wandb.proto.wandb_internal_pb2", "wandb", purpose="reading Weights & Biases logs")
    rows: dict[tuple[str, int, int], Row] = {}
    for path in paths:
        for record in map(messages.Record.FromString, _wandb_records(path)):
            if not record.HasField("history"):
                continue
            named = {item.key or item.nested_key[0]: item for item in record.history.item if len(item.nested_key) < 2}
            values = {key: json.loads(item.value_json) for key, item in named.items()}
            own_step = values.get("_step", record.history.step.num)
            step = int(values.pop("global_step", own_step))
            numbers = {key: value for key, value in values.items() if key[:1] != "_" and type(value) in (int, float)}
            rows[path.name, own_step, step] = Row(numbers | dict.fromkeys(STEP_KEYS & numbers.keys(), step), step)
    return list(rows.values())


def _wandb_records(path: Path) -> Iterator[bytes]:
    """The file is a LevelDB log: records in pieces that never cross a block, each with a checksum."""
    data = path.read_bytes()
    if not _WANDB_HEAD.startswith(data[: len(_WANDB_HEAD)]):
        raise LogError(f"{path} is not a Weights & Biases run, or is in a later version of their format.")
    at, record = len(_WANDB_HEAD), b""
    while at + _PIECE.size <= len(data):
        checksum, size, kind = _PIECE.unpack_from(data, at)
        end = at + _PIECE.size + size
        if end > len(data) or not (kind or data[at:].strip(b"\0")):  # half written, or only padding is left
            return
        if zlib.crc32(data[at + _PIECE.size - 1 : end]) != checksum:
            raise LogError(f"{path} is damaged at byte {at:,}.")
        record += data[at + _PIECE.size : end]
        if kind in (_WHOLE, _LAST):
            yield record
            record = b""
        room = -end % _WANDB_BLOCK
        at = end + (room if room < _PIECE.size else 0)


def mlflow_rows(run: Path) -> list[Row]:
    """A run in MLflow's file store has a file for each metric, with lines of time, value and step."""
    scalars = []
    for path in sorted(filter(Path.is_file, (run / "metrics").rglob("[!.]*"))):
        key = path.relative_to(run / "metrics").as_posix()
        *lines, _ = path.read_text("utf-8", "replace").split("\n")  # MLflow ends every line that it finishes
        for number, line in enumerate(lines, start=1):
            try:
                moment, value, step = line.split()[:3]
                scalars.append((int(moment), int(step), key, float(value)))
            except ValueError as error:
                raise LogError(f"{path}, line {number}: expected a time, a value and a step.") from error
    return _gathered(sorted(scalars, key=lambda scalar: scalar[:2]))

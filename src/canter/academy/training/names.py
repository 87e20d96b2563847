"""File names from users' text, such that they stay in their folder and apart, on any file system."""

import re
import unicodedata
import zlib
from collections.abc import Iterable

from canter.experiment.errors import RunError, shown

_LONGEST = 120
"""Bytes. A step number and an extension must still fit in 255."""
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\<>:"|?*\ud800-\udfff]|^[. ]|[. ]$')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)
_TAKEN = ("run_logs", "configuration.yaml")


def is_stem(name: str) -> bool:
    return bool(name) and not _UNSAFE.search(name) and _folded(name) not in _TAKEN


def stem_for(brain: str, others: Iterable[str]) -> str:
    """The brain's name where that will do. `others` are the stems in use, each of a folder and of an ONNX file."""
    stem = _UNSAFE.sub("_", brain).encode()[:_LONGEST].decode(errors="ignore")
    stem = f"_{stem}" if _DEVICE.fullmatch(stem) else stem
    taken = {_folded(name) for other in others for name in (other, f"{other}.onnx")}
    mark = zlib.crc32(brain.encode(errors="backslashreplace"))
    chosen = stem if stem == brain else f"{stem}-{mark:08x}"
    while not is_stem(chosen) or not taken.isdisjoint((_folded(chosen), _folded(f"{chosen}.onnx"))):
        chosen, mark = f"{stem}-{mark:08x}", mark + 1
    return chosen


def check_run_id(run_id: str) -> None:
    if not run_id or _UNSAFE.search(run_id) or _DEVICE.fullmatch(run_id) or len(run_id.encode()) > 255:
        raise RunError(
            f"The run id {shown(run_id)} cannot be the name of a folder. It may have up to 255 bytes, none of "
            '/ \\ < > : " | ? *, and no dot or space at either end. To put the run elsewhere, use --results-dir.'
        )


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()

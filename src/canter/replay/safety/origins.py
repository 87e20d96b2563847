"""Whose code is whose: what is trusted to be a pure function of its arguments, and what has to be inspected."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import numpy
import torch

Function = TypeVar("Function", bound=Callable[..., Any])

LIBRARIES = frozenset(
    """abc builtins cmath collections contextlib enum functools itertools math numbers numpy operator torch types typing
    _abc _collections _collections_abc _functools _operator""".split()  # noqa: SIM905
)
IMPURE_NAMES = {
    "numpy": {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save", "savez", "savetxt", "empty"},
    "torch": {"save", "load", "compile", "distributed", "from_file", "initial_seed", "Generator"},
    "operator": {"attrgetter", "methodcaller"},
}
"""What those libraries have that reads or changes the world, or reads attributes out of our sight."""

PURE_BUILTINS = frozenset(
    """abs all any bin callable chr divmod format getattr hasattr hash hex isinstance issubclass iter len max min next
    ord pow repr round sorted sum""".split()  # noqa: SIM905
)


class Origin(enum.Enum):
    TRUSTED = enum.auto()
    STANDARD = enum.auto()
    """The rest of the standard library, and what PyTorch depends on: trusted only when trusted code calls it."""
    CANTER = enum.auto()
    USER = enum.auto()


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_installed(self) -> bool:
        return "site-packages" in self.file or "dist-packages" in self.file


_REPLAY = Path(__file__).parents[1]
_TRUSTED_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (*torch.__path__, *numpy.__path__, _REPLAY))
_STANDARD_FOLDER = f"{sysconfig.get_path('stdlib')}{os.sep}"
_HELPERS_OF_TORCH = frozenset({"typing_extensions.py", "sympy", "mpmath", "opt_einsum"})
_trusted_code: dict[int, CodeType] = {}
"""By `id`, since hashing a code object takes microseconds."""


@functools.cache
def _origin_of_file(file: str) -> Origin:
    if file.startswith(_TRUSTED_FOLDERS):
        return Origin.TRUSTED
    if file.startswith(f"{_REPLAY.parent}{os.sep}"):
        return Origin.CANTER
    if not _HELPERS_OF_TORCH.isdisjoint(Path(file).parts):
        return Origin.STANDARD
    name = file.removeprefix(_STANDARD_FOLDER).removeprefix("<frozen ")
    if name == file or name.startswith(("site-packages", "dist-packages")):
        return Origin.USER
    return Origin.TRUSTED if Path(name.rstrip(">")).parts[0].removesuffix(".py") in LIBRARIES else Origin.STANDARD


def origin_of(code: CodeType) -> Origin:
    return Origin.TRUSTED if id(code) in _trusted_code else _origin_of_file(code.co_filename)


def library_of(thing: Any) -> str | None:
    """The trusted library that defines a class or a built-in function, if any does."""
    module = getattr(thing, "__module__", None) or ""
    is_adopted = module in ("abc", "types") and isinstance(thing, type)
    if is_adopted and vars(sys.modules[module]).get(thing.__name__) is not thing:
        return None  # a user's class from `type(name, bases, ...)` or `make_dataclass` names the module that made it
    library = module.partition(".")[0]
    return library if library in LIBRARIES and not module.startswith("numpy.random") else None


def trusted(function: Function) -> Function:
    """Exempts a function from inspection. It must `watch` whatever it reads that could change."""
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        _trusted_code[id(code)] = code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return function


def responsible_site(frame: FrameType | None) -> Site | None:
    """The innermost line of the user's that led to `frame`, within the recording; failing that, of canter's."""
    fallback = None
    while frame is not None and frame.f_globals.get("__name__") != "canter.replay.step":
        origin = origin_of(frame.f_code)
        if origin is Origin.USER:
            return Site(frame.f_code.co_filename, frame.f_lineno)
        if origin is Origin.CANTER and fallback is None:
            fallback = Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return fallback

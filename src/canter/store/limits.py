"""How much memory a file may ask for, by its size (docs/files.md)."""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from canter.store.errors import ArchiveError

MAX_EXPANSION = 20  # a file may ask for this many times its size, or for one of these if that is more:
FREE_EXPANSION = 16 << 20  # as it is unpacked,
FREE_NETWORKS = 64 << 20  # for the networks that its options describe,
FREE_OWN_NETWORKS = 1 << 30  # for those that a user's classes make, which they need not save,
FREE_ROOM = 256 << 20  # and for what else its values stand for

FREE_OBJECTS = 100_000
BYTES_PER_OBJECT = 4  # counting each place where a pickle remembers one too
MAX_STEPS = 1 << 27
"""Of a buffer. Its arrays take no memory until they are written."""
MAX_ENVS = 1 << 20
IF_TRUSTED = "If you trust the file, pass trust=True"

_TENSOR_BYTES = 4096  # with the Python objects of its layer
_BYTES_PER_ENV = 1 << 16  # a recurrent policy's state
_SHAPED = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)
_SHAPED_METHODS = (Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.repeat)
_PASSED_THROUGH = frozenset(("torch", *sys.stdlib_module_names))


class Allowance:
    """What one file of `size` bytes may ask for, in all.

    :param free: what it may have however small it is. Infinity lifts the limit.
    """

    def __init__(self, size: int, free: float = FREE_EXPANSION) -> None:
        self.size, self.spent, self.objects = size, 0, 0
        self._most_bytes = max(free, MAX_EXPANSION * size)
        self._most_objects = FREE_OBJECTS + size // BYTES_PER_OBJECT

    def spend(self, count: int, on: str | None = None, way_on: str = IF_TRUSTED) -> None:
        """:param on: what takes the bytes, where that is not the unpacking itself."""
        self.spent += max(count, 0)
        if self.spent > self._most_bytes:
            cause = f"its {self.size:,} bytes would expand past the limit of {self._most_bytes:,}"
            raise ArchiveError(f"{cause} with {on}. {way_on}." if on else cause)

    def count_object(self) -> None:
        self.objects += 1
        if self.objects > self._most_objects:
            raise ArchiveError(f"its {self.size:,} bytes make more than the limit of {self._most_objects:,} objects")


def check_count(name: str, count: int, most: int, way_on: str = IF_TRUSTED) -> None:
    if abs(count) > most:
        shown = f"{count:,}" if abs(count) < 1 << 64 else "vast"
        raise ArchiveError(f"its {name} is {shown}, past the limit of {most:,}. {way_on}.")


@contextlib.contextmanager
def networks_limited(allowance: Callable[[float], Allowance], n_envs: int = 0) -> Iterator[None]:
    """Refuse, before they are made, tensors far beyond what the file holds: an honest one has all its weights.

    :param allowance: the file's `Archive.allowance`.
    :param n_envs: how many environments the caller has brought.
    """
    with _Metered(allowance(FREE_NETWORKS + n_envs * _BYTES_PER_ENV), allowance(FREE_OWN_NETWORKS)):
        yield


class _Metered(TorchFunctionMode):
    def __init__(self, ours: Allowance, users: Allowance) -> None:
        super().__init__()
        self._ours, self._users = ours, users

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (count := _items_made(func, args, kwargs)) is not None and str(kwargs.get("device")) != "meta":
            usual = args[0].dtype if func in _SHAPED_METHODS else torch.get_default_dtype()
            size = count * (kwargs.get("dtype") or usual).itemsize
            allowance = self._ours if _asking_package() == "canter" else self._users
            allowance.spend(size + _TENSOR_BYTES, "the networks that its options and spaces describe")
        return func(*args, **kwargs)


def _items_made(func: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    """For the functions that make a tensor out of mere numbers. Any other's result goes by the size of a tensor."""
    with contextlib.suppress(TypeError, ValueError, LookupError, ArithmeticError):  # torch will say what is wrong
        if func in _SHAPED_METHODS:
            copies = args[0].numel() if func is Tensor.repeat else 1
            return copies * _items_in(args[1:], kwargs)
        if func in _SHAPED:
            return _items_in(args, kwargs)
        if func in (torch.linspace, torch.logspace):
            return operator.index(args[2] if args[2:] else kwargs["steps"])
        if func is torch.eye:
            return operator.index(args[0]) * operator.index(args[-1])
        if func is torch.arange:
            start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, kwargs.get("step", 1))[:3]
            return math.ceil((stop - start) / step)
    return None


def _items_in(args: Any, kwargs: dict[str, Any]) -> int:
    """A shape comes as one argument or as many."""
    first = args[0] if args else kwargs["size"]
    return math.prod(map(operator.index, first if isinstance(first, tuple | list) else args))


def _asking_package() -> str:
    """Whose code wants the tensor, by way of torch's layers or not."""
    frame: Any = sys._getframe(2)
    while (package := str(frame.f_globals.get("__name__")).partition(".")[0]) in _PASSED_THROUGH and frame.f_back:
        frame = frame.f_back
    return package

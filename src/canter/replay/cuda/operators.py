"""Runs recorded operators on a device's memory, for real or under capture."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from canter.replay.aten import flatten_results, with_grad_mode
from canter.replay.graph import Buffer, Call, Node, Place, View

_INDICES = frozenset({"index", "indices", "target"})
_ASSERTING = {"multinomial", "bernoulli", "bernoulli_", "poisson", "binary_cross_entropy", "_assert_async"}
"""On CUDA these assert that the values they read are in range, which 1 is for each."""


def tensor_on(storage: UntypedStorage, view: View) -> Tensor:
    return torch.empty(0, dtype=view.dtype, device=storage.device).set_(storage, view.offset, view.shape, view.strides)


def words_of(storage: UntypedStorage) -> Tensor:
    """All of it, whatever it holds."""
    dtype = torch.uint8 if storage.nbytes() % 4 or storage.data_ptr() % 4 else torch.int32
    return tensor_on(storage, View.allocate((storage.nbytes() // dtype.itemsize,), dtype))


class Operators:
    """A buffer that one segment makes and is done with is whatever memory its operator returns, until its last use.

    Every other has memory of its own, since segments repeat and so do not run in the order of their capture.

    :param segments: the nodes, in stretches that always run from first to last.
    :param placed: the memory of inputs and results.
    """

    def __init__(
        self, segments: Iterable[Sequence[Node]], placed: dict[Buffer, UntypedStorage], device: torch.device
    ) -> None:
        self._device, self.storages = device, dict(placed)
        homes: dict[Buffer, int | None] = {}
        last_users: dict[Buffer, Node] = {}
        for number, segment in enumerate(segments):
            for node in segment:
                made = {view.buffer for view in node.results if view} if isinstance(node, Call) else set()
                for buffer in node.reads() + node.writes():
                    first = number if buffer in made and buffer.place is Place.TEMPORARY else None
                    homes[buffer] = number if homes.get(buffer, first) == number else None
                    last_users[buffer] = node
        self.nbytes = 0
        self._released: dict[Node, list[Buffer]] = defaultdict(list)
        for buffer, home in homes.items():
            if home is not None:
                self._released[last_users[buffer]].append(buffer)
            elif buffer.storage is not None:
                self.storages[buffer] = buffer.storage
            elif buffer not in self.storages:
                self.storages[buffer] = self._allocate(buffer)
                self.nbytes += buffer.nbytes

    def _allocate(self, buffer: Buffer) -> UntypedStorage:
        return torch.empty(buffer.nbytes, dtype=torch.uint8, device=self._device).untyped_storage()

    def tensor(self, view: View) -> Tensor:
        return tensor_on(self.storages[view.buffer], view)

    def _real(self, value: Any) -> Any:
        if isinstance(value, View):
            return self.tensor(value)
        return [self._real(item) for item in value] if type(value) is list else value

    def call(self, call: Call, counts: Sequence[Tensor] = ()) -> None:
        """:param counts: flags. If one is false, indices are 0 and probabilities 1: a bad one would end the process."""
        lasting = call.results[0] if call.results and call.results[0] else None
        if lasting and lasting.buffer in self.storages:
            if "empty" in call.operator._schema.name:  # rows that earlier iterations have stacked there must stay
                return
            if call.operator is torch.ops.aten.clone.default:
                self.tensor(lasting).copy_(self.tensor(call.args[0]))
                return
        args, kwargs = self._real(list(call.args)), {key: self._real(value) for key, value in call.kwargs.items()}
        name = call.operator._schema.name.removeprefix("aten::")
        if counts and "pool" not in name:
            for position, argument in enumerate(call.operator._schema.arguments[: len(args)]):
                if name in _ASSERTING and isinstance(args[position], Tensor) and argument.alias_info is None:
                    for flag in counts:
                        args[position] = args[position].masked_fill(~flag, 1)
                elif argument.name in _INDICES:
                    args[position] = _zero_unless(counts, args[position])
        returned = with_grad_mode(call.grad_enabled, call.operator, *args, **kwargs)
        for view, result in zip(call.results, flatten_results(returned)):
            if view is not None:
                self._keep(view, result)

    def _keep(self, view: View, result: Tensor) -> None:
        if view.buffer not in self.storages:
            storage = result.untyped_storage()
            fits = (result.storage_offset(), result.shape, result.stride()) == view[2:]
            is_whole = fits and storage.nbytes() >= view.buffer.nbytes
            self.storages[view.buffer] = storage if is_whole else self._allocate(view.buffer)
        if (target := self.tensor(view)).data_ptr() != result.data_ptr():
            target.copy_(result)

    def release(self, node: Node) -> None:
        """Lets go of what this node was the last to use."""
        for buffer in self._released.get(node, ()):
            self.storages.pop(buffer, None)

    def release_all(self) -> None:
        for node in self._released:
            self.release(node)


def _zero_unless(flags: Sequence[Tensor], index: Any) -> Any:
    if type(index) is list:
        return [_zero_unless(flags, part) for part in index]
    if isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32):
        for flag in flags:
            index = index * flag
    return index


class Snapshot:
    """A copy of many storages. They are handled as one vector, which takes a few kernels however many there are."""

    def __init__(self, storages: Iterable[UntypedStorage]) -> None:
        words = [words_of(storage) for storage in storages if storage.nbytes()]
        groups = [[part for part in words if part.dtype is dtype] for dtype in (torch.int32, torch.uint8)]
        self._groups = [(live, torch.cat(live)) for live in groups if live]
        self.nbytes = sum(kept.nbytes for _, kept in self._groups)

    def take(self, only_if: Tensor | None = None) -> None:
        for live, kept in self._groups:
            if only_if is None:
                torch.cat(live, out=kept)
            else:
                torch.where(only_if, torch.cat(live), kept, out=kept)

    def put_back(self) -> None:
        for live, kept in self._groups:
            torch._foreach_copy_(live, kept.split([len(part) for part in live]))

"""A recording on a GPU. It keeps the host's tensors out of the graph, which could not follow a change to them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from canter.replay.cuda.driver import driver_for
from canter.replay.graph import Place
from canter.replay.record import Recording
from canter.replay.safety.reach import Unsafe
from canter.replay.tree import leaves_of

_aten = torch.ops.aten


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class DeviceRecording(Recording):
    """What the step computes on the host from literals alone, such as `torch.arange(4)`, becomes a constant."""

    def __init__(self, strict: bool, device: torch.device) -> None:
        super().__init__(strict)
        self.device = self.inspector.reach.device = torch.empty(0, device=device).device  # which has an index
        self.driver = driver_for(self.device)
        self._constants: dict[int, StorageWeakRef] = {}
        self._fills = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):  # or backward passes would run out of our sight
            return super().run(*args, **kwargs)

    def generator_undo(self) -> Callable[[], object]:
        return functools.partial(self.driver.set_random_state, self.driver.random_state())

    def record_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Tensor)]
        is_on_host = all(t.is_cpu for t in tensors) and torch.device(kwargs.get("device") or "cpu").type == "cpu"
        with self.inspecting():
            if operator.namespace not in ("aten", "prims"):  # on the CPU it is called each time
                raise Unsafe(f"runs {operator.overloadpacket}, whose code on the host a graph would skip")
            if operator._schema.is_mutable and tensors and tensors[0].is_cpu:
                raise Unsafe("changes a tensor on the CPU")
            if is_on_host and torch.Tag.nondeterministic_seeded in operator.tags:
                raise Unsafe("draws random numbers on the CPU")
            if operator is not _aten.lift_fresh.default and not all(map(self._may_read, tensors)):
                raise Unsafe(f"reads a tensor that stays on the CPU; as a buffer it would move to {self.device}")
        if self.refusal is not None:
            return operator(*args, **kwargs)
        if not is_on_host:
            if "index_put" in operator._schema.name and any(map(_is_mask, args[1])):
                return self._assign_through_mask(operator, args, kwargs)
            self._fills = "fill" in operator._schema.name
            return super().record_operator(operator, args, kwargs)
        returned = operator(*args, **kwargs)
        for leaf in leaves_of(returned):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                self._constants[leaf.untyped_storage()._cdata] = StorageWeakRef(leaf.untyped_storage())
        return returned

    def _assign_through_mask(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """PyTorch would have the host count the mask's elements, which `x[mask] = number` does not need."""
        target, (mask, *more), value, *adds = args
        is_plain = operator is _aten.index_put_.default and not (more or value.dim() or any([*adds, *kwargs.values()]))
        if not (is_plain and mask.dtype is torch.bool and not mask.is_cpu and mask.shape == target.shape[: mask.dim()]):
            self.refuse("assigns through a mask, which waits for the device; torch.where does not")
            return operator(*args, **kwargs)
        self._fills, record = False, super().record_operator
        wide = mask[(..., *[None] * (target.dim() - mask.dim()))]
        return record(_aten.copy_.default, (target, record(_aten.where.self, (wide, value, target), {})), {})

    def _may_read(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu or (
            tensor.layout == torch.strided and tensor.untyped_storage()._cdata in self._constants
        )

    def _operand(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_cpu):
            return super()._operand(value)
        if self._fills and not value.dim():  # these take a number by value, and would fetch it from the device
            return value.detach().clone()
        view = self.adopt(value.detach().to(self.device), Place.OUTSIDE)
        self._read_only.add(view.buffer)
        return view

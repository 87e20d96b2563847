"""Runs a function for real, once, and writes down the operators that it runs."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from canter.replay.aten import flatten_results
from canter.replay.current import current
from canter.replay.disturbances import HeldSignals
from canter.replay.graph import Buffer, Call, Draw, Graph, Node, Place, Scan, View
from canter.replay.modes import OperatorMode, ValueReadMode
from canter.replay.noise import Kind, Noise
from canter.replay.safety.guards import IMMUTABLE
from canter.replay.safety.inspector import Inspector
from canter.replay.safety.origins import Origin, Site, origin_of, responsible_site
from canter.replay.safety.reach import Unsafe
from canter.replay.tree import leaves_of, map_leaves

_UNDECLARED_WRITES = {f"aten::{library}_batch_norm": (3, 4) for library in ("native", "cudnn", "miopen")}
_UNDECLARED_WRITES["aten::batch_norm_update_stats"] = (1, 2)
"""Running statistics that these update although their schemas do not say so."""


@dataclass(frozen=True)
class Refusal:
    reason: str
    site: Site | None = None
    may_pass: bool = False
    """Whether a second try could succeed, as it does after a cache has been filled."""

    def __str__(self) -> str:
        return f"{self.site} {self.reason}" if self.site else self.reason


class Abandoned(BaseException):
    """Unwinds a refused recording that cannot simply carry on. No `except Exception` of the user's can stop it."""


class Recording:
    """A refused recording carries on eagerly, unless it is `strict` or `ahead`; then it is abandoned."""

    device = torch.device("cpu")

    def __init__(self, strict: bool = False) -> None:
        self.graph = Graph()
        self.inspector = Inspector()
        self.refusal: Refusal | None = None
        self.strict = strict
        self.ahead = False
        """Whether the state has left the eager path, as it does when iterations of a scan are skipped."""
        self.signals = HeldSignals()
        self.busy = False
        """Whether what runs now is the recorder's own work."""
        self.in_backward = False
        self.was_restored = False
        self.stops = 0
        self.effects = 0
        """Counts random operators and writes to outside memory."""
        self.gradients: dict[Tensor, Tensor | None] = {}
        """What each parameter's `.grad` is after a run."""
        self.scratch_written: set[tuple[Any, str]] = set()
        self.written: list[Buffer] = []
        self._blocks: list[list[Node]] = [self.graph.nodes]
        self._buffers: dict[int, tuple[Buffer, StorageWeakRef]] = {}
        self._read_only: set[Buffer] = set()
        self._undo: list[Callable[[], object]] = []
        self._saved: set[Any] = set()
        self._draws_in_order = False

    @property
    def active(self) -> bool:
        return self.refusal is None and not self.busy

    @property
    def finishes_eagerly(self) -> bool:
        """Whether it has been refused, and carries on with no way back."""
        return self.refusal is not None and not (self.strict or self.ahead)

    # Running

    def run(self, function: Callable[..., Any], args: Sequence[Any], largest_copied: float = math.inf) -> Any:
        """Returns what `function(*args)` does. The tensors in `args` are inputs, which change from run to run.

        :param largest_copied: bytes. The program reads a larger input where it lies, and may not change it.
        """
        roots = [leaf for leaf in leaves_of(args) if not isinstance(leaf, Tensor)]
        for tensor in (leaf for leaf in leaves_of(args) if isinstance(leaf, Tensor)):
            small = tensor.nbytes <= largest_copied
            view = self.adopt(tensor, Place.PINNED if small else Place.OUTSIDE)
            self.graph.inputs.append(view)
            if not small:
                self._read_only.add(view.buffer)
        with self.inspecting():
            for root in (function, *roots):
                self.inspector.reach.add(root)
        outer, profiler = current.recording, sys.getprofile()
        current.recording = self
        try:
            with ValueReadMode(self), OperatorMode(self):
                sys.setprofile(self._observe)
                try:
                    result = function(*args)
                    self.verify()
                    if self.active:
                        map_leaves(self._add_output, result)
                finally:
                    sys.setprofile(profiler if callable(profiler) else None)
                    if hasattr(profiler, "enable"):  # cProfile's is not a function
                        profiler.enable()  # type: ignore[union-attr]
        finally:
            current.recording = outer
        return result

    def _add_output(self, leaf: Any) -> None:
        if isinstance(leaf, Tensor):
            copy = leaf.detach().clone(memory_format=torch.contiguous_format)
            with self.inspecting():
                self.graph.outputs.append(self.view(copy))
                self.graph.outputs[-1].buffer.place = Place.PINNED
        elif not isinstance(leaf, IMMUTABLE):
            self.refuse(f"returns a {type(leaf).__name__} where a tensor is expected")

    def _observe(self, frame: FrameType, event: str, arg: Any) -> None:
        if self.busy or self.refusal is not None:
            return
        self.busy = True
        try:
            self.inspector.observe(frame, event, arg)
        except Unsafe as finding:
            is_users = origin_of(frame.f_code) is Origin.USER
            site = Site(frame.f_code.co_filename, self.inspector.line) if is_users else responsible_site(frame)
            self.refuse(str(finding), site)
        finally:
            self.busy = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What runs inside is neither recorded nor inspected, nor undone."""
        if self.busy:
            yield
            return
        self.busy, observing = True, sys.getprofile() == self._observe
        try:
            if observing:
                sys.setprofile(None)  # the recorder's own calls outnumber the step's ten to one
            yield
        finally:
            self.busy = False
            if observing:
                sys.setprofile(self._observe)

    @contextlib.contextmanager
    def inspecting(self) -> Iterator[None]:
        """Like `paused`, and an `Unsafe` raised inside refuses the recording."""
        with self.paused():
            try:
                yield
            except Unsafe as finding:
                self.refuse(str(finding))

    def refuse(self, reason: str, site: Site | None = None, may_pass: bool = False) -> None:
        """`reason` completes a sentence about the line at fault."""
        if self.refusal is None:
            with self.paused():
                site = site or responsible_site(sys._getframe()) or self.inspector.last_user_site
                self.refusal = Refusal(reason, site, may_pass)
            if not self.finishes_eagerly:
                raise Abandoned

    def verify(self) -> None:
        """Refuses the recording if it has changed any Python state so far."""
        guards = self.inspector.reach.guards
        with self.paused():
            if self.refusal is None and (change := guards.first_change()):
                name, what = change
                site = self.inspector.write_sites.get(name) or self.inspector.last_user_site
                hint = "" if site else ", as the hooks of pruning and of the older weight_norm do"
                self.refuse(f"changes Python state ({what}){hint}", site, may_pass=True)

    def on_restore(self, key: Any, make_undo: Callable[[], Callable[[], object]]) -> None:
        """The first time that `key` is about to change, notes how to change it back."""
        if key not in self._saved:
            self._saved.add(key)
            self._undo.append(make_undo())

    def generator_undo(self) -> Callable[[], object]:
        """A function that puts PyTorch's generator back as it is now."""
        return functools.partial(torch.set_rng_state, torch.get_rng_state())

    def restore(self) -> None:
        """Puts tensors and generators back as they were before the recording."""
        self.was_restored = True
        while self._undo:
            self._undo.pop()()
        for values, name in self.scratch_written:
            vars(values).pop(name, None)

    # Building the graph

    def add(self, node: Node) -> None:
        self._blocks[-1].append(node)

    @contextlib.contextmanager
    def scanning(self, length: int, reverse: bool) -> Iterator[Tensor]:
        """What runs inside is the body of a scan, on its first iteration. Gives the counter, of shape [1]."""
        with self.paused():
            counter = torch.full((1,), length - 1 if reverse else 0, device=self.device)
            node = Scan(length, reverse, self.adopt(counter, Place.TEMPORARY))
        self.add(node)
        self._blocks.append(node.body)
        try:
            yield counter
        finally:
            self._blocks.pop()

    def draw(self, noise: Noise, kind: Kind, shape: tuple[int, ...], dtype: type) -> Tensor:
        with self.paused():
            source = self.inspector.reach.guards.entry(vars(noise), "generator").bit_generator
            self.on_restore(source, lambda: lambda state=source.state: setattr(source, "state", state))  # type: ignore[misc]
            array: np.ndarray = np.empty(shape, dtype)
            noise.filler(kind, array)()
            tensor = torch.tensor(array, device=self.device)
            self._draws_in_order |= len(self._blocks) > 1
            node = Draw(noise, kind, self.adopt(tensor, Place.TEMPORARY if self._draws_in_order else Place.PINNED))
            self.add(node) if self._draws_in_order else self.graph.draws.append(node)
        self.effects += 1
        return tensor

    def adopt(self, tensor: Tensor, place: Place) -> View:
        """Gives a tensor's memory a buffer. Only an outside one is kept alive."""
        storage = tensor.untyped_storage()
        buffer = Buffer(storage.nbytes(), place, storage if place is Place.OUTSIDE else None)
        self._buffers[storage._cdata] = buffer, StorageWeakRef(storage)  # which stops the key from being used again
        return self.view(tensor)

    def view(self, tensor: Tensor) -> View:
        plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        plain &= tensor.device == self.device
        if not plain or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested:
            raise Unsafe(f"uses a tensor that is not a dense one on {self.inspector.reach.place}")
        storage = tensor.untyped_storage()
        if storage._cdata not in self._buffers:
            if storage._cdata not in self.inspector.reach.storages and storage.nbytes():
                raise Unsafe("uses a tensor that it reaches in a way that cannot be watched")
            return self.adopt(tensor, Place.OUTSIDE)
        buffer = self._buffers[storage._cdata][0]
        if storage.nbytes() > buffer.nbytes:
            raise Unsafe("resizes a tensor")
        return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.view(value)
        return [self._operand(item) for item in value] if isinstance(value, list | tuple) else value

    def record_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs one ATen operator, and adds it to the graph."""
        if operator is torch.ops.aten.lift_fresh.default:
            return self._constant(args[0])
        call = None
        with self.inspecting():
            call = self._before(operator, args, kwargs)
        returned = operator(*args, **kwargs)
        if call is not None:
            with self.inspecting():
                self._after(call, returned)
        return returned

    def _constant(self, tensor: Tensor) -> Tensor:
        """`torch.tensor([1, 2])` and the like. The program copies it on each run, since it may be changed in place."""
        with self.inspecting():
            kept = tensor.clone()
            source = self.adopt(kept, Place.OUTSIDE)
            target = self.adopt(tensor, Place.TEMPORARY)
            if not tensor.untyped_storage().resizable():  # the memory is a NumPy array's
                self._read_only.add(target.buffer)
            self.add(Call(torch.ops.aten.clone.default, (source,), {}, [target], []))
        return tensor

    def _before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        tags, schema = operator.tags, operator._schema
        if torch.Tag.dynamic_output_shape in tags and not _has_fixed_shape(operator, args, kwargs):
            raise Unsafe(f"runs {operator.overloadpacket}, the shape of whose result depends on values")
        if schema.name in ("aten::set_", "aten::resize_", "aten::resize_as_") or kwargs.get("generator") is not None:
            raise Unsafe(f"runs {operator.overloadpacket} in a way that cannot be replayed")
        operands = {name: self._operand(value) for name, value in kwargs.items()}
        call = Call(operator, tuple(map(self._operand, args)), operands, [], [], torch.is_grad_enabled())
        if call.grad_enabled and any(buffer.place is Place.OUTSIDE for buffer in call.reads()):
            self.inspector.reach.depends_on_autograd = True
        call.removable = operator.namespace == "aten" and (bool(schema.returns) or schema.is_mutable)
        if torch.Tag.nondeterministic_seeded in tags:
            call.removable = False
            self.effects += 1
            self.on_restore("torch", self.generator_undo)
        if torch.Tag.inplace_view not in tags:
            for position, argument in enumerate(schema.arguments):
                declared = argument.alias_info is not None and argument.alias_info.is_write
                if declared or position in _UNDECLARED_WRITES.get(schema.name, ()):
                    value = call.args[position] if position < len(args) else operands.get(argument.name)
                    call.mutated += [view for view in (value if type(value) is list else [value]) if view is not None]
        for view in call.mutated:
            self._about_to_write(view.buffer)
        return call

    def _about_to_write(self, buffer: Buffer) -> None:
        if buffer in self._read_only:
            raise Unsafe("changes its input, or a NumPy array, in place")
        storage = buffer.storage
        if storage is not None:
            self.effects += 1
            if buffer not in self._saved:
                self.written.append(buffer)
            self.on_restore(buffer, lambda: lambda old=storage.clone(): storage.copy_(old))  # type: ignore[misc]  # noqa: B008

    def _after(self, call: Call, returned: Any) -> None:
        fresh = set()  # several results may be parts of one new storage
        for result in flatten_results(returned):
            if isinstance(result, Tensor):
                is_new = result.layout == torch.strided and result.untyped_storage()._cdata not in self._buffers
                view = self.adopt(result, Place.TEMPORARY) if is_new else self.view(result)
                if is_new:
                    fresh.add(view.buffer)
                call.results.append(view if view.buffer in fresh else None)
            elif result is None:
                call.results.append(None)
            elif call.operator is not torch.ops.aten.is_same_size.default:
                raise Unsafe(f"takes a tensor's value ({call.operator.overloadpacket})")
        if any(call.results) or call.mutated or not call.removable:
            self.add(call)


def _has_fixed_shape(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1])
    return kwargs.get("output_size") is not None

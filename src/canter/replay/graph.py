"""The typed graph that a recording becomes.

A graph is a list of nodes that read and write buffers, in order. PyTorch's views leave no node behind: each operand
says where it lies in its buffer. A fresh recording holds one `Call` for each operator; lowering turns most of them
into `Loop`s, and simplification merges those.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from canter.replay.noise import Kind, Noise

Shape = tuple[int, ...]
Walk = tuple[tuple[int, int], ...]
"""The elements that a loop visits, as (count, stride) from outermost to innermost, merged wherever possible."""


class Place(enum.Enum):
    TEMPORARY = enum.auto()
    """In the program's arena, whose memory others reuse before and after."""
    PINNED = enum.auto()
    """In the arena, and used from Python between runs: small inputs, noise and results."""
    OUTSIDE = enum.auto()
    """Somebody else's memory, found through the address table: weights, optimizer state, large inputs."""


@dataclass(eq=False)
class Buffer:
    nbytes: int
    place: Place = Place.TEMPORARY
    storage: torch.UntypedStorage | None = None


class View(NamedTuple):
    """A tensor without its data. The offset and the strides count elements."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def allocate(cls, shape: Sequence[int], dtype: torch.dtype, place: Place = Place.TEMPORARY) -> View:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(Buffer(math.prod(shape) * dtype.itemsize, place), dtype, 0, tuple(shape), strides)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def unsqueeze(self, dim: int) -> View:
        shape, strides = self.shape, self.strides
        return self._replace(shape=(*shape[:dim], 1, *shape[dim:]), strides=(*strides[:dim], 0, *strides[dim:]))

    def narrow(self, dim: int, start: int, length: int) -> View:
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self._replace(offset=self.offset + start * self.strides[dim], shape=shape)

    def permute(self, *dims: int) -> View:
        return self._replace(shape=tuple(self.shape[d] for d in dims), strides=tuple(self.strides[d] for d in dims))

    def strides_in(self, shape: Shape) -> Shape:
        """The strides of this view when it is broadcast to `shape`."""
        own = tuple(0 if count == 1 else stride for count, stride in zip(self.shape, self.strides))
        return (0,) * (len(shape) - len(own)) + own


def merged_walk(steps: Sequence[tuple[int, int]]) -> Walk:
    """The one spelling of a walk, so that two walks over the same elements in the same order are equal."""
    walk: list[tuple[int, int]] = []
    for count, stride in steps:
        if count == 1:
            continue
        if walk and walk[-1][1] == stride * count:
            walk[-1] = (walk[-1][0] * count, stride)
        else:
            walk.append((count, stride))
    return tuple(walk)


class Access(NamedTuple):
    """Which element a loop touches on each of its iterations."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    walk: Walk

    def byte_range(self) -> tuple[int, int]:
        last = self.offset + sum((count - 1) * stride for count, stride in self.walk)
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def overlaps(self, other: Access) -> bool:
        """Whether the two, in one buffer, may touch the same byte."""
        if self.walk and (self.dtype, self.walk) == (other.dtype, other.walk) and (period := self.walk[0][1]):
            width = 1 + sum((count - 1) * stride for count, stride in self.walk[1:])
            if width <= (other.offset - self.offset) % period <= period - width:  # other columns of the same rows
                return False
        (start, end), (other_start, other_end) = self.byte_range(), other.byte_range()
        return start < other_end and other_start < end


class Failure(NamedTuple):
    """What a failed check raises."""

    error: type[Exception]
    message: str


class Op(NamedTuple):
    """One scalar operation in a loop's body. `args` are positions of earlier operations.

    | code | args | attr |
    |---|---|---|
    | load | none, or an extra offset | `Access` |
    | store | the value, then perhaps an extra offset | `Access` |
    | reduce_sum, reduce_max, reduce_min | the value | `Access`, with stride 0 where it reduces |
    | check | a condition that must hold | `Failure` |
    | const, iota, product | none | the number; the `Walk` that it counts along; none |
    | arithmetic | its operands | none |
    """

    code: str
    dtype: torch.dtype
    args: tuple[int, ...] = ()
    attr: Any = None


REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min"})
WRITES = REDUCTIONS | {"store"}


NEAR_BYTES = 32 << 10
"""An operand of a product that is no larger stays in the first-level cache."""


class Product(NamedTuple):
    """A matrix product, whose elements a loop reads as the operation `product`."""

    left: View
    right: View
    across_rows: bool
    """Whether vectors run down the columns of `left`; otherwise along the rows of `right`.

    Unless that stride is 1, the kernel has to copy the operand as it goes.
    """
    padded: bool
    """Whether that operand may be read up to the next whole vector."""


class DotProduct(Product):
    """With vectors along the depth of both operands. Its loop only stores it, densely, and merges with no other."""


@dataclass(eq=False)
class Loop:
    """Runs `ops` `size` times. It has no shape of its own: that follows from the walks of its accesses."""

    size: int
    ops: list[Op]
    product: Product | None = None

    def reads(self) -> list[Buffer]:
        operands = [self.product.left.buffer, self.product.right.buffer] if self.product else []
        return operands + [op.attr.buffer for op in self.ops if op.code == "load"]

    def writes(self) -> list[Buffer]:
        return [op.attr.buffer for op in self.ops if op.code in WRITES]

    def cuts(self) -> set[int]:
        """The iteration counts at which some walk turns a corner."""
        cuts = {1, self.size}
        if self.product:
            cuts.add(self.product.right.shape[1])
        for op in self.ops:
            if op.code == "iota" or isinstance(op.attr, Access):
                span = 1
                for count, _ in reversed(op.attr if op.code == "iota" else op.attr.walk):
                    span *= count
                    cuts.add(span)
        return cuts

    def shape(self) -> Shape:
        if self.product:
            return self.product.left.shape[0], self.product.right.shape[1]
        cuts = sorted(self.cuts(), reverse=True)
        return tuple(outer // inner for outer, inner in itertools.pairwise(cuts))


def strides_of(walk: Walk, shape: Shape) -> Shape:
    """The stride of `walk` along each dimension of a loop's shape."""
    strides, steps = [], list(walk)
    for size in reversed(shape):
        if size == 1:
            strides.append(0)
            continue
        count, stride = steps.pop()
        strides.append(stride)
        if count > size:
            steps.append((count // size, stride * size))
    return tuple(reversed(strides))


@dataclass(eq=False)
class Call:
    """An ATen operator. Tensors in `args` and `kwargs` are `View`s, alone or in lists."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[View | None]
    """Where each tensor that it returns goes, or None for one that needs no copying."""
    mutated: list[View]
    grad_enabled: bool = False
    removable: bool = True
    """False if it matters even when nothing reads its results, as a random operator does."""
    number: int = 0
    """Its place in the recording."""

    def reads(self) -> list[Buffer]:
        flat = [item for arg in (*self.args, *self.kwargs.values()) for item in (arg if type(arg) is list else [arg])]
        return [item.buffer for item in flat if isinstance(item, View)]

    def writes(self) -> list[Buffer]:
        return [view.buffer for view in (*self.results, *self.mutated) if view is not None]


@dataclass(eq=False)
class Draw:
    """Fills `target` from a `Noise`."""

    noise: Noise
    kind: Kind
    target: View
    number: int = 0

    def reads(self) -> list[Buffer]:
        return []

    def writes(self) -> list[Buffer]:
        return [self.target.buffer]


@dataclass(eq=False)
class _Test:
    condition: View

    def reads(self) -> list[Buffer]:
        return [self.condition.buffer]

    def writes(self) -> list[Buffer]:
        return []


@dataclass(eq=False)
class Require(_Test):
    """Raises unless all of `condition` is true."""

    failure: Failure


class StopIf(_Test):
    """Leaves every enclosing scan if `condition` is true."""


@dataclass(eq=False)
class Scan:
    """Runs `body` once for each value of `counter` below `length`."""

    length: int
    reverse: bool
    counter: View
    body: list[Node] = field(default_factory=list)
    allocated_before: list[Buffer] = field(default_factory=list)
    """Memory from `empty`. No node before the scan need touch it, yet it lasts from one iteration to the next."""

    def reads(self) -> list[Buffer]:
        return [self.counter.buffer]

    writes = reads


Node = Loop | Call | Draw | Require | StopIf | Scan


@dataclass
class Graph:
    nodes: list[Node] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    """Noise that is drawn before the first node runs."""
    inputs: list[View] = field(default_factory=list)
    outputs: list[View] = field(default_factory=list)


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Scan):
            yield from every_node(node.body)


def rewrite_blocks(nodes: list[Node], rewrite: Callable[[list[Node]], list[Node]]) -> list[Node]:
    """Applies `rewrite` to each scan's body, and then to `nodes`."""
    for node in nodes:
        if isinstance(node, Scan):
            node.body = rewrite_blocks(node.body, rewrite)
    return rewrite(nodes)

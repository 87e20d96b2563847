"""A recorded graph as CUDA graphs. The host launches them all, waits once, and only then looks at what happened.

| node | on the device |
|---|---|
| `Scan` | Its body is a graph of its own, launched once for each iteration. The counter is a tensor. |
| `Draw` | The host draws all the noise first, in order. Each iteration reads its row. |
| `StopIf` | Keeps a copy of all that the scan changes. The scan runs to its end, and the copy is put back. |
| `Require` | Clears a flag. If the host finds it so, it undoes the call and repeats it operator by operator. |
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from canter.replay.cuda.driver import Driver, Work
from canter.replay.cuda.operators import Operators, Snapshot, tensor_on, words_of
from canter.replay.cuda.transfers import Parcel
from canter.replay.graph import Buffer, Call, Draw, Graph, Node, Place, Require, Scan, StopIf, View, every_node
from canter.replay.simplify import remove_dead_code


class _Repeat(NamedTuple):
    times: int
    parts: list[Any]
    """Each is another `_Repeat`, or what to do."""


def _unrolled(parts: Sequence[Any]) -> Iterator[Any]:
    for part in parts:
        if type(part) is _Repeat:
            for _ in range(part.times):
                yield from _unrolled(part.parts)
        else:
            yield part


def _contains(nodes: Sequence[Node], kind: Any) -> bool:
    return any(isinstance(node, kind) for node in every_node(nodes))


def _segments(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    segment: list[Node] = []
    for node in nodes:
        segment.append(node)
        if isinstance(node, Scan):
            yield segment
            yield from _segments(node.body)
            segment = []
    yield segment


def _draws(nodes: Sequence[Node]) -> list[Any]:
    parts = [_Repeat(node.length, _draws(node.body)) if isinstance(node, Scan) else node for node in nodes]
    return [part for part in parts if isinstance(part, Draw) or (type(part) is _Repeat and part.parts)]


def _counts(parts: Sequence[Any], times: int = 1) -> Iterator[tuple[Draw, int]]:
    for part in parts:
        yield from _counts(part.parts, times * part.times) if type(part) is _Repeat else [(part, times)]


class GraphProgram:
    """Takes the place of a `Program` under a `Replayer`. One thread at a time may use it.

    :param is_on_device: for each input, whether it comes as a tensor that is there already.
    """

    def __init__(self, graph: Graph, driver: Driver, is_on_device: Sequence[bool]) -> None:
        remove_dead_code(graph)
        self._driver, self._nodes, device = driver, graph.nodes, driver.device
        nodes = list(every_node(graph.nodes))
        calls = [node for node in nodes if isinstance(node, Call)]
        outline = [(str(call.operator), [view and view[1:] for view in call.results]) for call in calls]
        self.key = hashlib.sha256(repr(outline).encode()).hexdigest()
        self.is_stepwise = False
        """Whether to leave the graphs aside, and launch operators one by one."""

        self._draws = _draws(graph.nodes)
        self._tables = {
            draw: View.allocate((count, draw.target.size), draw.target.dtype, Place.PINNED)
            for draw, count in _counts(self._draws)
        }
        sent = [view for view, is_there in zip(graph.inputs, is_on_device) if not is_there]
        flags = View.allocate((3,), torch.bool, Place.PINNED)
        self._in = Parcel([*sent, *(draw.target for draw in graph.draws), *self._tables.values()], driver)
        self._out = Parcel([*graph.outputs, flags], driver)
        placed = self._in.storages | self._out.storages
        for buffer in (view.buffer for view in graph.inputs):
            buffer.storage = None  # a large input has that of the call that was recorded
            if buffer not in placed:
                placed[buffer] = torch.empty(buffer.nbytes, dtype=torch.uint8, device=device).untyped_storage()
        self._operators = operators = Operators(_segments(graph.nodes), placed, device)
        self.inputs = [self._in.arrays[view] if view in sent else operators.tensor(view) for view in graph.inputs]
        self.outputs = [self._out.arrays[view] for view in graph.outputs]
        self._preludes = [draw.noise.filler(draw.kind, self._in.arrays[draw.target]) for draw in graph.draws]

        self._flags, self._flags_here = operators.tensor(flags), self._out.arrays[flags]
        self._passed, self._running, self._never_stopped = self._flags.unbind()
        self._cursors = torch.zeros(len(self._tables), 1, dtype=torch.int64, device=device)
        self._may_stop = _contains(nodes, StopIf)
        self._sources = list(dict.fromkeys(draw.noise.generator.bit_generator for draw in self._tables))
        self._is_random = any(torch.Tag.nondeterministic_seeded in call.operator.tags for call in calls)
        written = dict.fromkeys(view.buffer for call in calls for view in call.mutated)
        changed = [operators.storages[buffer] for buffer in written if buffer.place is not Place.TEMPORARY]
        self._before = Snapshot(changed if _contains(nodes, Require | Scan) else ())
        self._bound: dict[Buffer, tuple[Tensor, Tensor]] = {}
        self.nbytes = self._in.nbytes + self._out.nbytes + operators.nbytes + self._before.nbytes

        self._works: list[list[Work]] = [[functools.partial(self._flags.fill_, True)]]
        self._works[0] += [self._cursors.zero_] if self._tables else []
        self._was_tested = False
        self._at_stops: list[Snapshot] = []
        """A graph does not keep the memory that it uses alive."""
        try:
            self._order = [0, *self._plan(graph.nodes, None)]
            works = [functools.partial(_do_all, work) for work in self._works]
        finally:
            del self._works  # which refer to the program, so its memory would wait for the garbage collector
        self._launches = driver.capture([*works, self._before.take] if self._before.nbytes else works)
        self._summary = f"{len(calls)} operators in {len(works)} CUDA graph{'s' * (len(works) > 1)}"

    def describe(self) -> str:
        return self._summary

    # What is captured

    def _plan(self, nodes: Sequence[Node], at_stop: Snapshot | None) -> list[Any]:
        """Adds to the last of `_works` and begins others. Returns the order of launch of those that it began."""
        order: list[Any] = []
        for node in nodes:
            if isinstance(node, Scan):
                order += self._plan_scan(node, at_stop)
            else:
                flags = (self._passed, self._running)[: 1 + (at_stop is not None)] if self._was_tested else ()
                self._works[-1].append(functools.partial(self._launch, node, flags, at_stop))
                self._was_tested |= isinstance(node, Require | StopIf)
        return order

    def _plan_scan(self, scan: Scan, outer: Snapshot | None) -> list[Any]:
        counter, at_stop = self._operators.tensor(scan.counter), outer
        if outer is None and _contains(scan.body, StopIf):
            at_stop = Snapshot(self._operators.storages[buffer] for buffer in self._lasting_writes(scan))
            self._at_stops.append(at_stop)
            self.nbytes += at_stop.nbytes
        self._was_tested |= _contains(scan.body, Require | StopIf)
        self._works[-1].append(functools.partial(counter.fill_, scan.length - 1 if scan.reverse else 0))
        self._works.append([])
        body = [len(self._works) - 1, *self._plan(scan.body, at_stop)]
        self._works[-1].append(functools.partial(counter.add_, -1 if scan.reverse else 1))
        self._works.append([functools.partial(self._end_stoppable, at_stop)] if at_stop and not outer else [])
        if not self._works[-1] and scan is self._nodes[-1]:  # PyTorch warns of an empty graph
            self._works.pop()
            return [_Repeat(scan.length, body)]
        return [_Repeat(scan.length, body), len(self._works) - 1]

    def _lasting_writes(self, scan: Scan) -> list[Buffer]:
        inside = dict.fromkeys(every_node(scan.body))
        outside = {b for node in every_node(self._nodes) if node not in inside for b in node.reads() + node.writes()}
        written = dict.fromkeys(buffer for node in inside for buffer in node.writes())
        return [buffer for buffer in written if buffer.place is not Place.TEMPORARY or buffer in outside]

    def _launch(self, node: Node, flags: Sequence[Tensor], at_stop: Snapshot | None) -> None:
        operators = self._operators
        if isinstance(node, Call):
            operators.call(node, flags)
        elif isinstance(node, Draw):
            cursor, table = self._cursors[list(self._tables).index(node)], operators.tensor(self._tables[node])
            torch.index_select(table, 0, cursor, out=operators.tensor(node.target).view(1, -1))
            cursor.add_(1)
        elif isinstance(node, Require):
            holds = operators.tensor(node.condition)
            holds = holds.reshape(()) if holds.numel() == 1 else holds.all()
            self._passed.logical_and_(holds if at_stop is None else holds.logical_or(~self._running))
        elif isinstance(node, StopIf) and at_stop is not None:
            at_stop.take(only_if=self._running)
            self._running.logical_and_(~operators.tensor(node.condition).reshape(()))
        operators.release(node)

    def _end_stoppable(self, at_stop: Snapshot) -> None:
        at_stop.take(only_if=self._running)
        at_stop.put_back()
        self._never_stopped.logical_and_(self._running)
        self._running.fill_(True)

    # Running

    def bind(self, buffer: Buffer, storage: UntypedStorage) -> None:
        """A graph's addresses are fixed, so what it writes to `buffer` is copied to `storage` after each run."""
        if buffer in self._operators.storages:
            whole = View.allocate((buffer.nbytes,), torch.uint8)
            own = words_of(self._operators.storages[buffer])
            self._bound[buffer] = tensor_on(storage, whole).view(own.dtype), own

    def run(self) -> None:
        for prelude in self._preludes:
            prelude()
        generators = [source.state for source in self._sources]
        torchs = self._driver.random_state() if self._is_random else None
        if self._draws:
            rows = {draw: iter(self._in.arrays[table]) for draw, table in self._tables.items()}
            for draw in _unrolled(self._draws):
                draw.noise.filler(draw.kind, next(rows[draw]))()
        try:
            self._in.upload()
            if self._bound and self._may_stop:
                theirs, own = zip(*self._bound.values())
                torch._foreach_copy_(own, theirs)
            if self._before.nbytes:
                self._launches[-1]()
            if not self.is_stepwise and self._run_graphs():
                return
            self._before.put_back()
            for source, state in zip(self._sources, generators):
                source.state = state
            if torchs is not None:
                self._driver.set_random_state(torchs)
            try:
                self._step_through(self._nodes, is_inside=False)
            finally:
                self._operators.release_all()
                self._hand_over()
        except BaseException:
            self._driver.wait()  # the next call will write to the pinned memory
            raise

    def _run_graphs(self) -> bool:
        """Whether the result stands. After a stop, it has used more random numbers than it should."""
        try:
            for number in _unrolled(self._order):
                self._launches[number]()
            self._hand_over()
        except BaseException:  # Ctrl-C: what has run may have been past a stop or a failed check
            self._before.put_back()
            raise
        passed, _, never_stopped = self._flags_here.tolist()
        return passed and (never_stopped or not (self._draws or self._is_random))

    def _hand_over(self) -> None:
        if self._bound:
            theirs, own = zip(*self._bound.values())
            torch._foreach_copy_(theirs, own)
        self._out.download()
        self._driver.wait()

    def _step_through(self, nodes: Sequence[Node], is_inside: bool) -> bool:
        """Runs `nodes` as eager code would, with the host reading each condition. Returns whether one has stopped."""
        operators = self._operators
        for node in nodes:
            if isinstance(node, Call):
                operators.call(node)
            elif isinstance(node, Draw):
                target = operators.tensor(node.target)
                noise: np.ndarray = np.empty(target.shape, self._in.arrays[self._tables[node]].dtype)
                node.noise.filler(node.kind, noise)()
                target.copy_(torch.from_numpy(noise))
            elif isinstance(node, Require) and not operators.tensor(node.condition).all():
                raise node.failure.error(node.failure.message)
            elif isinstance(node, StopIf) and operators.tensor(node.condition):
                operators.release_all()
                return True
            elif isinstance(node, Scan):
                for position in range(node.length)[:: -1 if node.reverse else 1]:
                    operators.tensor(node.counter).fill_(position)
                    if self._step_through(node.body, is_inside=True):
                        if is_inside:
                            return True
                        break
            operators.release(node)
        return False


def _do_all(works: Sequence[Work]) -> None:
    for work in works:
        work()

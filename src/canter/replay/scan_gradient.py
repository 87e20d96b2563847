"""The gradient of a recorded scan: a second scan, the other way, that runs the body again on the carries it saved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from canter.replay.control import Body, refuse_changed_carry, scan, tensors_of, with_tensors
from canter.replay.graph import Buffer, Call, Node, Place, View, every_node

if TYPE_CHECKING:
    from canter.replay.record import Recording


def differentiable_scan(
    recording: Recording, body: Body, carry: Any, xs: Any, reverse: bool, parameters: Sequence[Tensor]
) -> tuple[Any, Any]:
    recording.ahead = True  # running the body twice is not what eager code does, so a refusal has to start again
    trainable = list({id(parameter): parameter for parameter in parameters if parameter.requires_grad}.values())
    if _derive_from_each_other(trainable):
        recording.refuse("has a scan among whose `parameters` one is computed from another")
    passes = _Passes(recording, body, carry, xs, reverse, trainable)

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            ctx.set_materialize_grads(False)  # zero times the infinite slope of an unused result would be NaN
            results, saved = passes.forward()
            ctx.save_for_backward(*saved)
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                recording.refuse("needs second derivatives of a scan")
            found = passes.backward(list(ctx.saved_tensors), grads)
            return tuple(grad if needed else None for grad, needed in zip(found, ctx.needs_input_grad))

    results = Scan.apply(*tensors_of(carry), *tensors_of(xs), *trainable)
    return with_tensors(carry, results[: passes.carry_count]), with_tensors(passes.y, results[passes.carry_count :])


class _Passes:
    """The two scans, on flat lists of tensors."""

    def __init__(
        self, recording: Recording, body: Body, carry: Any, xs: Any, reverse: bool, trainable: list[Tensor]
    ) -> None:
        self.recording, self.body, self.reverse = recording, body, reverse
        self.carry, self.xs, self.trainable = carry, xs, trainable
        self.carry_count = len(tensors_of(carry))
        self.y: Any = None
        self._x_needs_grad = [tensor.requires_grad for tensor in tensors_of(xs)]
        self._first_run: list[Any] | None = None

    def forward(self) -> tuple[list[Tensor], list[Tensor]]:
        """The last carry and the stacked results, and what `backward` needs."""

        def step(state: list[Tensor], x: list[Tensor]) -> tuple[Any, Any]:
            outputs = [tensor.detach() for tensor in self._run_body(state, x)[1]]
            return outputs[: self.carry_count], (state, outputs[self.carry_count :])

        final, (states, ys) = scan(step, tensors_of(self.carry), tensors_of(self.xs), reverse=self.reverse)
        return final + ys, states + tensors_of(self.xs)

    def backward(self, saved: list[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the first carry, the sequences and the parameters."""
        count = self.carry_count
        reached: list[bool] = []

        def step(totals: Any, item: Any) -> tuple[Any, Any]:
            (carry_grads, sums), (state, x, y_grads) = totals, item
            inputs, outputs = self._run_body(state, x)
            found = _gradients(outputs, carry_grads + y_grads, inputs + self.trainable)
            own, added = found[: len(inputs)], found[len(inputs) :]
            reached.extend(grad is not None for grad in added)
            sums = [total if grad is None else total + grad for total, grad in zip(sums, added)]
            return (_or_zeros(own[:count], state), sums), own[count:]

        states, zeros = saved[:count], [torch.zeros_like(parameter) for parameter in self.trainable]
        start = _or_zeros(grads[:count], [rows[0] for rows in states]), zeros
        items = states, saved[count:], list(grads[count:])
        (carry_grads, sums), x_grads = scan(step, start, items, reverse=not self.reverse)
        return [*carry_grads, *x_grads, *(total if used else None for total, used in zip(sums, reached))]

    def _run_body(self, state: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """One iteration's inputs and outputs, with autograd's graph between them."""
        recording, effects = self.recording, self.recording.effects + self.recording.stops
        needs_grad = [tensor.is_floating_point() for tensor in state] + self._x_needs_grad
        inputs = [tensor.detach().requires_grad_(needed) for tensor, needed in zip(state + x, needs_grad)]
        carry = with_tensors(self.carry, inputs[: self.carry_count])
        with recording.paused():
            start = len(list(every_node(recording.graph.nodes)))
        with torch.enable_grad():
            following, self.y = self.body(carry, with_tensors(self.xs, inputs[self.carry_count :]))
        outputs = tensors_of(following) + tensors_of(self.y)
        refuse_changed_carry(recording, carry, following)
        if recording.effects + recording.stops > effects:
            recording.refuse("needs the gradient of a scan whose body is random, may stop, or changes a tensor")
        with recording.paused():
            if _reaches_other_leaves(outputs, inputs + self.trainable):
                recording.refuse("needs gradients from a scan for tensors that are not among its `parameters`")
            run = _summary(list(every_node(recording.graph.nodes)), start, [recording.view(t).buffer for t in inputs])
            if self._first_run is None:
                self._first_run = run
            elif run != self._first_run:
                recording.refuse("changes what the body of a scan reads before taking its gradient")
        return inputs, outputs


def _or_zeros(grads: Sequence[Tensor | None], likes: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(like) if grad is None else grad for grad, like in zip(grads, likes)]


def _gradients(outputs: list[Tensor], grads: list[Tensor | None], inputs: list[Tensor]) -> list[Tensor | None]:
    pairs = [(out, grad) for out, grad in zip(outputs, grads) if out.requires_grad and grad is not None]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    ends, end_grads = zip(*pairs)
    found = iter(torch.autograd.grad(ends, wanted, end_grads, retain_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def _summary(nodes: list[Node], start: int, arguments: list[Buffer]) -> list[Any]:
    """What the nodes from `start` on compute. Two runs of a body differ in it if they see different surroundings."""
    calls = [node for node in nodes[start:] if isinstance(node, Call)]
    own = {*arguments, *(buffer for node in nodes[start:] for buffer in node.writes())}
    last_writer = {buffer: node for node in nodes[:start] for buffer in node.writes()}

    def describe(value: Any) -> Any:
        if isinstance(value, View):
            return value.shape if value.buffer in own else (value, last_writer.get(value.buffer))
        return [describe(item) for item in value] if type(value) is list else repr(value)

    def describe_call(call: Call) -> Any:
        source = call.args[0] if call.operator is torch.ops.aten.clone.default else None
        if source and source.buffer.place is Place.OUTSIDE and source.buffer.storage is not None:
            return source[1:], source.buffer.storage.tolist()  # a literal tensor, which each run makes anew
        return call.operator, describe([*call.args, *call.kwargs.values()])

    return [describe_call(call) for call in calls]


def _ancestors(nodes: list[Any], stops: set[Any]) -> Iterator[Any]:
    """The nodes of autograd's graph at and behind `nodes`, short of `stops`."""
    seen = stops | {None}
    while nodes:
        node = nodes.pop()
        if node not in seen:
            seen.add(node)
            yield node
            nodes += [following for following, _ in node.next_functions]


def _reaches_other_leaves(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    nodes = _ancestors([tensor.grad_fn for tensor in outputs], {tensor.grad_fn for tensor in inputs})
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    leaves += [tensor for tensor in outputs if tensor.requires_grad and tensor.is_leaf]
    return not {id(tensor) for tensor in leaves} <= {id(tensor) for tensor in inputs}


def _derive_from_each_other(tensors: list[Tensor]) -> bool:
    """If so, a gradient would be counted twice: once inside the scan and once after it."""
    makers = {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}
    ids = {id(tensor) for tensor in tensors}
    behind = _ancestors([following for node in makers for following, _ in node.next_functions], set())
    return any(node in makers or id(getattr(node, "variable", None)) in ids for node in behind)

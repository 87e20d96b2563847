"""What a step function calls by name so that it can be recorded. Eagerly, each is the plain Python that it seems."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from canter.replay.current import active_recording, current
from canter.replay.draws_ahead import hoist_draws
from canter.replay.graph import Failure, Place, Require, Scan, StopIf
from canter.replay.tree import leaves_of, map_leaves

if TYPE_CHECKING:
    from canter.replay.record import Recording

Body = Callable[[Any, Any], tuple[Any, Any]]


class _Stop(BaseException):
    pass


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raises `error(message)` unless every element of `condition` is true."""
    if torch.compiler.is_exporting():  # a tensor has no value yet, so the check goes into the exported graph
        torch._assert_async(condition.all(), message)
        return
    with unrecorded():
        if not condition.all():
            raise error(message)
    if recording := active_recording():
        with recording.inspecting():
            recording.add(Require(recording.view(condition), Failure(error, message)))


def refuse(reason: str) -> None:
    """Has a step that is being recorded run eagerly. `reason` completes a sentence about the line at fault."""
    if recording := active_recording():
        recording.refuse(reason)


def stop_if(condition: Tensor) -> None:
    """Leaves every enclosing `scan` if the one element of `condition` is true.

    The outermost scan then returns the carry of its last whole iteration. It must have nothing to stack.
    """
    if not current.scan_depth:
        raise RuntimeError("stop_if() works only inside the body of a scan()")
    condition = condition.bool()
    with unrecorded():
        stops = bool(condition)
    if recording := active_recording():
        with recording.inspecting():
            recording.add(StopIf(recording.view(condition)))
    if recording := active_recording():  # the rest of the body has to be recorded whatever the condition is now
        recording.ahead |= stops
        recording.stops += 1
    elif stops:
        raise _Stop


def scan(
    body: Body,
    carry: Any,
    xs: Any,
    *,
    reverse: bool = False,
    parameters: Sequence[Tensor] = (),
    draws_ahead: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = body(carry, x)` for each `x` along the first axis of `xs`; returns the carry and every `y`.

    Each of the three is a tensor, None, or tuples and dicts of them; the `y` come stacked. A recording holds the body
    once, whatever the length, so it must do the same each time, and change neither Python state nor its arguments.

    :param reverse: go from the last `x` to the first. The `y` stay in the order of `xs`.
    :param parameters: the tensors outside `carry` and `xs` that gradients have to reach.
    :param draws_ahead: a program may draw the noise of all iterations at once. The numbers are the same, but after an
        error its generators have moved further than the scan has.
    """
    length = len(tensors_of(xs)[0])
    order = range(length)[:: -1 if reverse else 1]
    recording = active_recording()
    if recording and length and torch.is_grad_enabled():
        tensors = [*tensors_of(carry), *tensors_of(xs), *parameters]
        if any(tensor.requires_grad for tensor in tensors):
            from canter.replay.scan_gradient import differentiable_scan

            return differentiable_scan(recording, body, carry, xs, reverse, parameters)
    ys: list[Any] = []
    current.scan_depth += 1
    try:
        if recording and length:
            carry, y = _record_scan(recording, body, carry, xs, order, draws_ahead)
            if recording.active:
                return carry, y
            ys.append(y)
        columns = [tensor.unbind() for tensor in tensors_of(xs)]
        for position in order[len(ys) :]:
            carry, y = body(carry, with_tensors(xs, [column[position] for column in columns]))
            ys.append(y)
    except _Stop:
        if current.scan_depth > 1:
            raise
        return carry, None
    finally:
        current.scan_depth -= 1
    stacked = [torch.stack(column[::-1] if reverse else column) for column in zip(*map(tensors_of, ys))]
    return carry, with_tensors(ys[0], stacked) if ys else None


def tensors_of(tree: Any) -> list[Tensor]:
    return [tree] if type(tree) is Tensor else [leaf for leaf in leaves_of(tree) if leaf is not None]


def with_tensors(tree: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(lambda leaf: None if leaf is None else next(remaining), tree)


def _outline(tree: Any) -> Any:
    if isinstance(tree, dict):
        return [(key, _outline(value)) for key, value in tree.items()]
    if isinstance(tree, tuple | list):
        return [_outline(item) for item in tree]
    return None if tree is None else (tree.shape, tree.dtype)


def refuse_changed_carry(recording: Recording, carry: Any, following: Any) -> None:
    """A program hands the carry on by position, so even the order of a dict's keys has to stay."""
    if _outline(following) != _outline(carry):
        recording.refuse("has a scan whose carry changes its structure, shape or dtype")


def _record_scan(
    recording: Recording, body: Body, carry: Any, xs: Any, order: range, draws_ahead: bool
) -> tuple[Any, Any]:
    """Returns the whole scan's results or, if the recording is refused on the way, those of the first iteration."""
    state, stops = [tensor.clone() for tensor in tensors_of(carry)], recording.stops
    with recording.scanning(len(order), order.step < 0) as counter:
        x = with_tensors(xs, [tensor.index_select(0, counter).squeeze(0) for tensor in tensors_of(xs)])
        following, y = body(with_tensors(carry, state), x)
        recording.verify()
        results = tensors_of(following)
        if any(tensor.requires_grad for tensor in results + tensors_of(y)):
            recording.refuse("needs gradients from a scan for tensors that are not among its `parameters`")
        refuse_changed_carry(recording, carry, following)
        if recording.stops > stops and tensors_of(y):
            recording.refuse("stacks the results of a scan that may stop early")
        if not recording.active:
            return following, y
        recording.ahead |= len(order) > 1
        stacked = [row.new_empty((len(order), *row.shape)) for row in tensors_of(y)]
        for rows, row in zip(stacked, tensors_of(y)):
            with recording.paused():  # what follows in the recording should see plausible numbers
                rows.copy_(row)
            rows.index_copy_(0, counter, row.unsqueeze(0))
        for old, new in zip(state, [tensor.clone() for tensor in results]):
            old.copy_(new)
    if draws_ahead and isinstance(node := recording.graph.nodes[-1], Scan) and current.scan_depth == 1:
        with recording.paused():
            hoist_draws(recording.graph, node)
    return with_tensors(following, state), with_tensors(y, stacked)


def backward(loss: Tensor, parameters: Sequence[Tensor]) -> None:
    """Sets each parameter's `.grad` to the gradient of `loss`, or to None where there is none. Nothing accumulates."""
    recording = active_recording()
    before = [parameter.grad for parameter in parameters]
    if recording:
        with recording.paused():
            for parameter, old in zip(parameters, before):
                recording.on_restore((id(parameter), "grad"), partial(partial, setattr, parameter, "grad", old))
            recording.in_backward = True
    for parameter in parameters:
        parameter.grad = None
    if trainable := [parameter for parameter in parameters if parameter.requires_grad]:
        loss.backward(inputs=trainable)
    if recording and recording.active:
        recording.in_backward = False
        for parameter, old in zip(parameters, before):
            _publish_gradient(recording, parameter, old)


def _publish_gradient(recording: Recording, parameter: Tensor, old: Tensor | None) -> None:
    """Moves a gradient to memory that outlasts the run."""
    fresh, lasting = parameter.grad, recording.gradients.get(parameter)
    if fresh is not None:
        if lasting is None:
            with recording.paused():
                lasting = torch.zeros_like(parameter)
                if old is not None and old.layout == torch.strided:
                    lasting.copy_(old)  # a program that stops before its backward pass leaves `.grad` as it was
                recording.adopt(lasting, Place.OUTSIDE)
        parameter.grad = lasting.copy_(fresh)
    recording.gradients[parameter] = parameter.grad


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For set-up inside a step, such as creating optimizer state. A program does not repeat it."""
    recording = current.recording
    with recording.paused() if recording else contextlib.nullcontext():
        yield


def watch(mapping: dict[Any, Any], key: Any, *, deep: bool = True) -> None:
    """Lets a `trusted` function depend on `mapping[key]`: on all that it holds or, if not `deep`, on its own items."""
    if recording := active_recording():
        with recording.inspecting():
            reach = recording.inspector.reach
            value = reach.guards.entry(mapping, key)
            reach.add(value) if deep else reach.guards.contents(value)

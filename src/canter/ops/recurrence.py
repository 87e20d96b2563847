"""One recurrent layer over sequences of a fixed shape, in which a mask clears the state where an episode starts.

A layer is a cell and two products. That of the inputs, the *drive*, is one large product for all steps. That of the
last output, the *echo*, is all that has to be done step by step. The cell combines the two, element by element.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from canter import replay

State = tuple[Tensor, ...]
"""Each part is [sequence, hidden], and the first is the layer's output."""
Cell = Callable[..., State]
"""`cell(drive, echo, state, *own_parameters)` is the next state."""


def _gate(gates: Tensor, cell_state: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM's output gate and next cell state, with the gates in PyTorch's order."""
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    return emit.sigmoid(), forget.sigmoid() * cell_state + admit.sigmoid() * candidate.tanh()


def lstm_cell(drive: Tensor, echo: Tensor, state: State) -> State:
    """Hochreiter and Schmidhuber 1997, with a forget gate. Both biases belong in `drive`."""
    emit, cell_state = _gate(drive + echo, state[1])
    return emit * cell_state.tanh(), cell_state


def normalised_lstm_cell(
    drive: Tensor, echo: Tensor, state: State, echo_gain: Tensor, cell_gain: Tensor, cell_bias: Tensor
) -> State:
    """Ba et al. 2016, eq. 20 to 22. `drive` is normalised already, and holds the gates' bias."""
    emit, cell_state = _gate(drive + functional.layer_norm(echo, echo_gain.shape, echo_gain), state[1])
    return emit * functional.layer_norm(cell_state, cell_gain.shape, cell_gain, cell_bias).tanh(), cell_state


def gru_cell(drive: Tensor, echo: Tensor, state: State, echo_bias: Tensor) -> State:
    """Cho et al. 2014, with the reset gate after the product, as PyTorch has it."""
    (reset, update, candidate), echoes = drive.chunk(3, dim=1), (echo + echo_bias).chunk(3, dim=1)
    candidate = (candidate + (reset + echoes[0]).sigmoid() * echoes[2]).tanh()
    return (candidate + (update + echoes[1]).sigmoid() * (state[0] - candidate),)


def cleared(state: State, starts: Tensor) -> State:
    """Zeros in the rows where `starts`, bool [sequence, 1], is true."""
    return tuple([torch.where(starts, 0, part) for part in state])


def unroll(
    cell: Cell, drives: Tensor, starts: Tensor, state: State, weight: Tensor, *own: Tensor
) -> tuple[Tensor, State]:
    """The output at every step, [time, sequence, hidden], and the last state.

    :param drives: [time, sequence, gates * hidden].
    :param starts: bool [time, sequence, 1].
    :param weight: of the echo, [gates * hidden, hidden].
    """
    if len(drives) > 1 and replay.is_recording():
        outputs, *last = _Unroll.apply(cell, len(state), drives, starts, weight, *state, *own)
        return outputs, tuple(last)
    steps = []
    for drive, start in zip(drives.unbind(), starts.unbind()):
        state = cleared(state, start)
        state = cell(drive, state[0] @ weight.t(), state, *own)
        steps.append(state[0])
    return torch.stack(steps), state


class _Unroll(torch.autograd.Function):
    """Back-propagation through time that reads the weight twice a step, where autograd would go over it four times.

    The echoes are kept and not worked out again, and the weight's gradient is one product at the end.
    """

    @staticmethod
    def forward(ctx: Any, cell: Cell, parts: int, drives: Tensor, starts: Tensor, weight: Tensor, *rest: Tensor) -> Any:
        own, columns = rest[parts:], weight.t().contiguous()

        def step(state: State, now: tuple[Tensor, Tensor]) -> tuple[State, Any]:
            state = cleared(state, now[1])
            echo = state[0] @ columns
            following = cell(now[0], echo, state, *own)
            return following, (following[0], echo, state)

        last, (outputs, echoes, states) = replay.scan(step, rest[:parts], (drives, starts))
        ctx.save_for_backward(drives, starts, weight, echoes, *states, *own)
        ctx.cell, ctx.parts = cell, parts
        return outputs, *last

    @staticmethod
    def backward(ctx: Any, d_outputs: Tensor, *d_last: Tensor) -> Any:
        if torch.is_grad_enabled():
            replay.refuse("needs second derivatives of a recurrent layer")
        cell, parts, (drives, starts, weight, echoes, *rest) = ctx.cell, ctx.parts, ctx.saved_tensors
        states, own = tuple(rest[:parts]), rest[parts:]

        def step(totals: tuple[State, State], now: Any) -> tuple[Any, Any]:
            (d_state, d_own), (drive, echo, state, start, d_output) = totals, now
            inputs = [tensor.detach().requires_grad_() for tensor in (drive, echo, *state, *own)]
            with torch.enable_grad():
                following = cell(*inputs[:2], tuple(inputs[2 : 2 + parts]), *inputs[2 + parts :])
            d_following = (d_state[0] + d_output, *d_state[1:])
            d_drive, d_echo, d_direct, *found = torch.autograd.grad(following, inputs, d_following, allow_unused=True)
            d_hidden = d_echo @ weight if d_direct is None else torch.addmm(d_direct, d_echo, weight)
            d_own = tuple([total + more for total, more in zip(d_own, found[parts - 1 :])])
            return (cleared((d_hidden, *found[: parts - 1]), start), d_own), (d_drive, d_echo)

        totals = d_last, tuple([torch.zeros_like(parameter) for parameter in own])
        steps = drives, echoes, states, starts, d_outputs
        (d_first, d_own), (d_drives, d_echoes) = replay.scan(step, totals, steps, reverse=True)
        d_weight = d_echoes.flatten(0, 1).t() @ states[0].flatten(0, 1)
        return None, None, d_drives, None, d_weight, *d_first, *d_own

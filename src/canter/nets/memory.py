"""Running recurrent modules over sequences in which episodes start."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from canter import replay
from canter.nets.padding import is_hooked
from canter.ops.recurrence import State, cleared, gru_cell, lstm_cell, normalised_lstm_cell, unroll


class LayerNormLSTM(nn.Module):
    """An LSTM with layer normalisation of both products and of the cell state. It is called as `nn.LSTM` is.

    :param dropout: of the outputs of every layer but the last.
    """

    _row_wise = True

    def __init__(self, input_size: int, hidden_size: int, num_layers: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.num_layers, self.dropout = input_size, hidden_size, num_layers, dropout
        sizes = [input_size] + [hidden_size] * (num_layers - 1)
        self.layers = nn.ModuleList([_NormalisedLayer(size, hidden_size) for size in sizes])

    def forward(self, inputs: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """From `[time, sequence, input_size]`, the outputs and the last state."""
        state = state or (inputs.new_zeros(self.num_layers, inputs.shape[1], self.hidden_size),) * 2
        return _run_layers(self, inputs, inputs.new_zeros((*inputs.shape[:2], 1), dtype=torch.bool), state)


class _NormalisedLayer(nn.Module):
    _row_wise = True

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        gates, bound = 4 * hidden_size, 1 / math.sqrt(hidden_size)
        self.weight_ih = nn.Parameter(torch.empty(gates, input_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(gates, hidden_size).uniform_(-bound, bound))
        # Before the normalisation, which without it would see only the direction of an input, and not its size.
        self.bias_ih = nn.Parameter(torch.empty(gates).uniform_(-bound, bound))
        self.input_norm = nn.LayerNorm(gates)
        self.gain_hh = nn.Parameter(torch.ones(gates))
        self.gain_cell = nn.Parameter(torch.ones(hidden_size))
        self.bias_cell = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, inputs: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
        drives = self.input_norm(functional.linear(inputs, self.weight_ih, self.bias_ih))
        own = self.gain_hh, self.gain_cell, self.bias_cell
        return unroll(normalised_lstm_cell, drives, starts, state, self.weight_hh, *own)


def run_sequences(features: Tensor, state: State, episode_starts: Tensor, module: Any) -> tuple[Tensor, State]:
    """The module's output for each row, and its last state.

    :param features: `[sequence * time, size]`, with the steps of each sequence together.
    :param state: before the first step. Each part is `[layers, sequence, hidden]`; an LSTM has two, and a GRU one.
    :param episode_starts: `[sequence * time]`, not zero where the state is to be cleared first.
    """
    count = state[0].shape[1]
    inputs = features.reshape(count, -1, features.shape[-1]).transpose(0, 1)
    starts = (episode_starts != 0).reshape(count, -1, 1).transpose(0, 1)
    outputs, state = (_run_layers if _is_plain(module) else _call_each_step)(module, inputs, starts, tuple(state))
    return outputs.transpose(0, 1).flatten(0, 1), state


def _is_plain(module: Any) -> bool:
    """Whether nobody could tell that its weights are used and it is not called."""
    if type(module) in (nn.LSTM, nn.GRU):
        return not (module.proj_size or module.bidirectional or is_hooked(module)) and module.bias
    return type(module) is LayerNormLSTM and not is_hooked(module)


def _call_each_step(module: Any, inputs: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
    axis = int(getattr(module, "batch_first", False))

    def step(state: State, now: tuple[Tensor, Tensor]) -> tuple[State, Tensor]:
        state = cleared(state, now[1])
        output, following = module(now[0].unsqueeze(axis), state if len(state) > 1 else state[0])
        return (tuple(following) if len(state) > 1 else (following,)), output.squeeze(axis)

    state, outputs = replay.scan(step, state, (inputs, starts), parameters=list(module.parameters()))
    return outputs, state


def _run_layers(module: Any, inputs: Tensor, starts: Tensor, state: State) -> tuple[Tensor, State]:
    lasts = []
    for index in range(module.num_layers):
        if index and module.dropout:
            inputs = functional.dropout(inputs.contiguous(), module.dropout, module.training)
        first = tuple([part[index] for part in state])
        if isinstance(module, LayerNormLSTM):
            inputs, last = module.layers[index](inputs, starts, first)
        else:
            weights = [getattr(module, f"{name}_l{index}") for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")]
            is_traced = replay.is_recording() or len(inputs) == 1
            inputs, last = (_unrolled if is_traced else _fused)(inputs, starts, first, *weights)
        lasts.append(last)
    return inputs, tuple([torch.stack(parts) for parts in zip(*lasts)])


def _unrolled(inputs: Tensor, starts: Tensor, state: State, *weights: Tensor) -> tuple[Tensor, State]:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    if len(state) == 1:
        return unroll(gru_cell, functional.linear(inputs, weight_ih, bias_ih), starts, state, weight_hh, bias_hh)
    return unroll(lstm_cell, functional.linear(inputs, weight_ih, bias_ih + bias_hh), starts, state, weight_hh)


def _fused(inputs: Tensor, starts: Tensor, state: State, *weights: Tensor) -> tuple[Tensor, State]:
    """The same by PyTorch's own kernel, which eagerly is many times faster. It takes each episode as a sequence."""
    (length, count), state = inputs.shape[:2], cleared(state, starts[0])
    if not starts[1:].any():
        return _kernel(inputs, (), state, weights)
    begins = starts[..., 0].t().contiguous().cpu().index_fill(1, torch.tensor(0), True).flatten().nonzero()[:, 0]
    rows = torch.arange(length * count).view(length, count).t().flatten()
    packed = rnn.pack_sequence(list(rows.tensor_split(begins[1:])), enforce_sorted=False)
    order, first_rows = packed.data.to(inputs.device), begins[packed.sorted_indices].to(inputs.device)
    state = cleared(tuple([part[first_rows // length] for part in state]), (first_rows % length != 0)[:, None])
    outputs, state = _kernel(inputs.flatten(0, 1)[order], (packed.batch_sizes,), state, weights)
    ends = torch.searchsorted(begins, torch.arange(1, count + 1) * length) - 1
    last = packed.unsorted_indices[ends].to(inputs.device)  # type: ignore[index]
    return outputs[order.argsort()].view(length, count, -1), tuple([part[last] for part in state])


def _kernel(inputs: Tensor, packing: tuple[Tensor, ...], state: State, weights: State) -> tuple[Tensor, State]:
    function: Any = torch.lstm if len(state) > 1 else torch.gru
    first = [part[None] for part in state] if len(state) > 1 else state[0][None]
    # With biases, one layer, no dropout, keeping what a backward pass needs, one way; and unless packed, time first.
    options = (True, 1, 0.0, torch.is_grad_enabled(), False, *(() if packing else (False,)))
    outputs, *last = function(inputs, *packing, first, weights, *options)
    return outputs, tuple([part[0] for part in last])

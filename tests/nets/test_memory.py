"""Recurrent layers, against the module called one step at a time under autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from canter import replay
from canter.nets.memory import LayerNormLSTM, run_sequences

MODULES = {
    "lstm": lambda: nn.LSTM(3, 5, 2),
    "gru": lambda: nn.GRU(3, 5, 2),
    "normalised": lambda: LayerNormLSTM(3, 5, 2),
    "no bias, batch first": lambda: nn.LSTM(3, 5, 2, bias=False, batch_first=True),
}


def normalised_step(module, x, state):
    """Ba et al. 2016, eq. 20 to 22."""
    following = []
    for layer, hidden, cell in zip(module.layers, *state):
        echo = functional.layer_norm(hidden @ layer.weight_hh.T, (20,)) * layer.gain_hh
        i, f, g, o = (layer.input_norm(x @ layer.weight_ih.T + layer.bias_ih) + echo).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        x = o.sigmoid() * (functional.layer_norm(cell, (5,)) * layer.gain_cell + layer.bias_cell).tanh()
        following.append((x, cell))
    return x, tuple(map(torch.stack, zip(*following)))


def one_step(module, x, state):
    if isinstance(module, LayerNormLSTM):
        return normalised_step(module, x, state)
    axis = int(module.batch_first)
    output, following = module(x.unsqueeze(axis), state if len(state) == 2 else state[0])
    return output.squeeze(axis), following if len(state) == 2 else (following,)


def by_hand(features, state, starts, module):
    count, outputs = state[0].shape[1], []
    for x, start in zip(features.view(count, -1, 3).unbind(1), starts.view(count, -1, 1).unbind(1)):
        output, state = one_step(module, x, tuple(part * (1 - start) for part in state))
        outputs.append(output)
    return torch.stack(outputs, 1).flatten(0, 1), state


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_outputs_last_states_and_gradients(name, backend):
    torch.manual_seed(0)
    module, runtime = MODULES[name](), replay.Runtime(backend)

    def measured(run):
        def function(features, starts, *state):
            inputs = [tensor.detach().requires_grad_() for tensor in (features, *state)]
            outputs, last = run(inputs[0], tuple(inputs[1:]), starts, module)
            loss = outputs.sin().sum() + sum(part.square().sum() for part in last)
            gradients = torch.autograd.grad(loss, [*inputs, *module.parameters()])
            return outputs.detach(), *[part.detach() for part in last], *gradients

        return function

    step = runtime.step("run", measured(run_sequences), grad=True)
    for chance in (0.3, 0, 1):
        arrays = torch.randn(18, 3), (torch.rand(18) < chance).float(), *torch.randn(1 + (name != "gru"), 2, 3, 5)
        for mine, expected in zip(step(*[a.numpy() for a in arrays]), measured(by_hand)(*arrays), strict=True):
            torch.testing.assert_close(torch.as_tensor(mine), expected, atol=2e-4, rtol=1e-4)

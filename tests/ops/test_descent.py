import numpy as np
import pytest
import torch
from torch import nn

from canter import BadLossError, ReplayError, replay
from canter.ops.descent import descend, settings_of

INPUTS = np.random.default_rng(0).normal(size=(6, 5, 3)).astype(np.float32)


def learner(optimizer_class):
    torch.manual_seed(0)
    network = nn.Linear(3, 2)
    return network, optimizer_class(network.parameters(), lr=0.1)


def step_of(network, optimizer, backend):
    def update(inputs, settings):
        descend(network(inputs).square().mean(), optimizer, settings, 0.3)

    runtime = replay.Runtime(backend)
    return runtime, runtime.step("update", update, grad=True)


@pytest.mark.parametrize(
    ("optimizer_class", "backend", "runs_by"),
    [
        (torch.optim.SGD, "replay", "replay"),
        (torch.optim.Adam, "replay", "replay"),
        (torch.optim.Adam, "eager", "eager"),
        (torch.optim.Adagrad, "auto", "eager"),
    ],
)
def test_steps_are_pytorchs_while_the_rate_changes(optimizer_class, backend, runs_by):
    (network, optimizer), (reference, its_optimizer) = learner(optimizer_class), learner(optimizer_class)
    runtime, update = step_of(network, optimizer, backend)
    for number, inputs in enumerate(INPUTS, 1):
        optimizer.param_groups[0]["lr"] = its_optimizer.param_groups[0]["lr"] = 0.1 / number
        update(inputs, settings_of(optimizer))
        its_optimizer.zero_grad()
        reference(torch.from_numpy(inputs)).square().mean().backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.3)
        its_optimizer.step()
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
    assert runtime.pieces()["update"].backend == runs_by
    assert runtime.recordings <= 1


def test_a_hook_added_later_is_not_skipped():
    network, optimizer = learner(torch.optim.Adam)
    _, update = step_of(network, optimizer, "replay")
    update(INPUTS[0], settings_of(optimizer))
    optimizer.register_step_post_hook(lambda *args: None)
    with pytest.raises(ReplayError, match="Adam has step hooks"):
        update(INPUTS[0], settings_of(optimizer))


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_a_loss_that_is_not_finite_leaves_the_weights(backend):
    network, optimizer = learner(torch.optim.Adam)
    _, update = step_of(network, optimizer, backend)
    update(INPUTS[0], settings_of(optimizer))
    before = network.weight.detach().clone()
    with pytest.raises(BadLossError):
        update(INPUTS[0] * np.nan, settings_of(optimizer))
    assert torch.equal(network.weight, before)


def test_settings_that_are_not_an_argument_are_refused():
    network, optimizer = learner(torch.optim.Adam)
    settings = settings_of(optimizer)
    step = replay.Runtime("replay").step("update", lambda x: descend(network(x).sum(), optimizer, settings), grad=True)
    with pytest.raises(ReplayError, match="as an argument"):
        step(INPUTS[0])

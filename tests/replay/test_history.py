"""No result depends on what the process did before."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from canter import replay
from canter.replay import step as step_module
from tests.replay.oracle import make_step

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def at_offset(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    moved = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@replay.trusted
def alignment(tensor):
    with replay.unrecorded():
        return tensor.data_ptr() % 64


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_where_an_input_lies_changes_no_bit(backend):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(3, 2001)).astype("f"), torch.tensor(rng.normal(size=(5, 2001)).astype("f"))

    def function(x):  # addmv is left to the library
        return F.linear(x, weight), torch.addmv(weight[0, :3], x, weight[0]), x.sum(1), alignment(x)

    step = make_step(function, backend, borrow=True)
    results = [
        step(wrap(at_offset(x, offset))) for offset in (4, 0, 16, 32, 52) for wrap in (np.asarray, torch.from_numpy)
    ]
    for result in results:
        np.testing.assert_equal(result, results[0])


def test_a_step_that_is_refused_late_computes_its_first_call_as_the_others():
    def function(x):
        y = x * (2 if replay.is_recording() else 3)
        return y + x[0, 0].item()

    step = make_step(function, "auto")
    np.testing.assert_array_equal(step(X), step(X))


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = 1.0, torch.zeros(())

    def forward(self, x):
        return x * self.scale + self.shift + self.training


CHANGES = {
    "every call": lambda net, call: setattr(net, "scale", call + 2.0),
    "now and then": lambda net, call: setattr(net, "scale", call // 3 + 2.0),
    "a new tensor": lambda net, call: setattr(net, "shift", torch.ones(())),
    "modes after a burst": lambda net, call: (
        net.train(call % 2 == 0) if call > 2 else setattr(net, "scale", call + 2.0)
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_with_its_history_a_new_runtime_replays_exactly_when_the_old_one_would(monkeypatch, name):
    monkeypatch.setattr(step_module, "MOST_CREDIT", 3.0)
    monkeypatch.setattr(step_module, "CREDIT_PER_EAGER_PASS", 0.3)

    def backends(restarts, carry=True):
        net, runtime, found = Annealed(), replay.Runtime("auto"), []
        for call in range(15):
            CHANGES[name](net, call)
            for _ in range(2 * (call in restarts)):  # the second checkpoint comes before any call
                history, runtime = json.loads(json.dumps(runtime.history())), replay.Runtime("auto")
                runtime.continue_from(history if carry else {})
                runtime.step("f", net)
            np.testing.assert_allclose(runtime.step("f", net)(X), net(torch.tensor(X)), rtol=1e-6)
            found.append(runtime.pieces()["f"].backend)
        return found, runtime.history()["f"]["credit"]

    expected = backends(())
    assert backends((2, 5, 7, 12, 13)) == expected
    assert backends((2, 5, 7, 12, 13), carry=False) != expected


class Talkative(Annealed):
    def forward(self, x):
        if self.scale == 1:
            print("the first call")
        return super().forward(x)


@pytest.mark.parametrize("hook_is_removed", [False, True])
def test_a_refusal_outlasts_a_restart_exactly_when_it_would_have_stood(hook_is_removed):
    def backend(restarts):
        net, runtime = Talkative(), replay.Runtime("auto")
        handle = net.register_forward_hook(lambda *_: None)
        runtime.step("f", net)(X)
        for _ in range(2):
            net.scale = 2.0
            if restarts:
                runtime.continue_from(runtime.history())
            if hook_is_removed:
                handle.remove()
            runtime.step("f", net)(X)
        return runtime.pieces()["f"].backend

    assert backend(restarts=True) == backend(restarts=False) == ("replay" if hook_is_removed else "eager")

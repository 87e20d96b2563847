"""How a step chooses between a program and eager PyTorch, and what the caller can see of that."""

import copy
import cProfile
import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from canter import replay
from canter.replay import replayer
from canter.replay import step as step_module
from canter.replay.safety import probes

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 2), 1.0

    def forward(self, x):
        return self.linear(x) * self.scale


def eagerly(net, x=X):
    with torch.no_grad():
        return net(torch.tensor(x)).numpy()


def backend_of(step):
    return step.runtime.pieces()[step.name].backend


def test_the_backend_comes_from_the_argument_or_else_the_environment(monkeypatch):
    monkeypatch.delenv("CANTER_BACKEND", raising=False)
    assert replay.Runtime().backend == "auto"
    monkeypatch.setenv("CANTER_BACKEND", " Eager")
    assert (replay.Runtime().backend, replay.Runtime("replay").backend) == ("eager", "replay")
    monkeypatch.setenv("CANTER_BACKEND", "repaly")
    with pytest.raises(ValueError, match=r"CANTER_BACKEND .* Did you mean 'replay'"):
        replay.Runtime()


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_nested_arguments_and_results_keep_their_structure_and_results_are_the_callers(backend):
    def function(tree, double):
        return {"sum": tree["a"] + tree["b"][0], "rest": (None, tree["b"][1] * (2 if double else 3))}

    step = replay.Runtime(backend).step("f", function)
    first = step({"a": X, "b": (X[::-1], np.arange(3))}, True)
    second = step({"a": -X, "b": (X, np.arange(3))}, False)
    step({"a": 5 * X, "b": (X, np.ones(3, np.int64))}, True)
    np.testing.assert_array_equal(first["sum"], X + X[::-1])
    assert (first["rest"][0], first["rest"][1].tolist(), second["rest"][1].tolist()) == (None, [0, 2, 4], [0, 3, 6])


@pytest.mark.parametrize("rows", [3, 3000])
@pytest.mark.parametrize("backend", ["eager", "auto"])
def test_a_step_that_changes_its_input_leaves_the_callers_array_alone(backend, rows):
    step = replay.Runtime(backend).step("f", lambda x: x.mul_(2) + 1)
    array = np.ones((rows, 4), np.float32)
    for _ in range(3):
        assert (step(array) == 3).all()
    assert (array == 1).all()


def test_large_inputs_are_read_where_they_lie_and_not_kept():
    step = replay.Runtime("replay").step("f", lambda x: torch.cumsum(x, 0)[-1] + x.sum(0), borrow=True)
    for value in (1, 2, 3):
        array = np.full((3000, 4), value, np.float32)
        array.flags.writeable = value != 2
        assert (step(array[::-1] if value == 3 else array) == 6000 * value).all()
        alive = weakref.ref(array)
        del array
        assert alive() is None


@pytest.mark.parametrize("layout_is_known", [True, False])
@pytest.mark.parametrize("shape", [(4,), (1, 1, 1, 1, 1, 4)])
def test_a_tensor_that_moves_is_followed_whether_or_not_it_can_be_probed(layout_is_known, shape, monkeypatch):
    assert probes.tensor_probes(torch.zeros(4))
    if not layout_is_known:
        monkeypatch.setattr(probes, "_tensor_layout", lambda: None)
    memory = torch.arange(16.0)
    weight = memory[:4].view(shape)
    step = replay.Runtime("replay").step("f", lambda x: x * weight)
    moves = [
        lambda: weight.set_(memory.untyped_storage(), 4, shape),
        lambda: setattr(weight, "data", memory[::2][:4].view(shape)),
        lambda: torch.utils.swap_tensors(weight, torch.full(shape, 9.0)),
    ]
    for move in [lambda: None, *moves]:
        move()
        for _ in range(3):
            np.testing.assert_array_equal(step(X), X * weight.detach().clone().numpy())


def test_going_back_and_forth_between_two_modes_records_each_once():
    net = nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.0))
    step = replay.Runtime("replay").step("f", net)
    for call in range(10):
        net.train(call % 2 == 0)
        step(X)
    assert step.recordings == 2


def test_constant_change_settles_on_eager_and_stays_right():
    net = Scaled()
    step = replay.Runtime("auto").step("f", net)
    for call in range(40):
        net.scale = call + 0.5
        np.testing.assert_allclose(step(X), eagerly(net), rtol=1e-5, atol=1e-6)
    assert step.recordings == step_module.MOST_CREDIT + 1
    assert step.runtime.pieces()["f"][:2] == ("eager", "`scale` changes too often for recording again to pay")


def test_recording_leaves_no_trace_on_tensors_or_generators():
    def results(backend):
        torch.manual_seed(0)
        net, noise = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5)), replay.Noise(1)
        step = replay.Runtime(backend).step("f", lambda x: net(x) + replay.draw("normal", x.shape, like=x), noise=noise)
        return step(X), step(X), net.state_dict(), torch.rand(2), noise.generator.random()

    torch.testing.assert_close(results("replay"), results("eager"))


def test_a_gradient_that_the_user_keeps_is_never_overwritten():
    net = nn.Linear(4, 2)
    parameters = list(net.parameters())
    step = replay.Runtime("replay").step("f", lambda x: replay.backward(net(x).sum(), parameters), grad=True)
    kept = []
    for factor, keep in enumerate([lambda g: g, lambda g: g.view(-1), torch.Tensor.numpy, torch.Tensor.detach] * 2, 1):
        step(X * np.float32(factor))
        kept.append(keep(net.weight.grad))
        step(X * np.float32(100))
    for factor, gradient in enumerate(kept, 1):
        np.testing.assert_allclose(np.asarray(gradient).reshape(2, 4), [factor * X.sum(0)] * 2, rtol=1e-5)


def test_a_gradient_that_is_moved_to_shared_memory_is_still_written():
    net = nn.Linear(4, 2)
    parameters = list(net.parameters())
    step = replay.Runtime("replay").step("f", lambda x: replay.backward(net(x).sum(), parameters), grad=True)
    for factor in (1, 2, 3):
        step(X * np.float32(factor))
        np.testing.assert_allclose(net.weight.grad, [factor * X.sum(0)] * 2, rtol=1e-5)
        net.weight.grad.share_memory_()


def test_autograd_notices_that_a_program_changed_a_weight():
    weight = nn.Parameter(torch.ones(4))
    step = replay.Runtime("replay").step("f", lambda x: weight.add_(x[0]))
    step(X)
    pending = (weight * weight).sum()
    step(X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.backward()


def test_several_threads_get_their_own_answers():
    net = Scaled()
    step = replay.Runtime("replay").step("f", net)
    inputs = [X * np.float32(k) for k in range(400)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(step, inputs))
    np.testing.assert_allclose(results, [eagerly(net, x) for x in inputs], rtol=1e-4, atol=1e-4)
    assert step.recordings == 1


def test_a_step_first_called_in_inference_mode_works_outside_it_too():
    net = nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 2))
    step = replay.Runtime("replay").step("f", net)
    with torch.inference_mode():
        inside = step(X)
    np.testing.assert_allclose([inside, step(X)], [eagerly(net)] * 2, atol=1e-6)


def test_a_mode_that_the_caller_turns_on_sees_the_operators():
    step = replay.Runtime("auto").step("f", Scaled())
    step(X)
    with FlopCounterMode(display=False) as counter:
        step(X)
    assert counter.get_total_flops() == 2 * 3 * 4 * 2
    step(X)
    assert backend_of(step) == "replay"


def test_the_process_is_left_as_it_was_found():
    step = replay.Runtime("replay").step("f", Scaled())
    with cProfile.Profile() as profile:
        step(X)
        eagerly(Scaled())
    assert any(getattr(entry.code, "co_name", "") == "eagerly" for entry in profile.getstats())
    assert (sys.getprofile(), gc.isenabled(), torch.is_grad_enabled()) == (None, True, True)


def test_an_error_in_the_function_is_raised_as_it_is_and_the_step_recovers():
    step = replay.Runtime("replay").step("f", lambda x: torch.distributions.Normal(x, 1.0).log_prob(x))
    for _ in range(2):
        with pytest.raises(ValueError, match="Expected parameter loc"):
            step(X * np.float32("nan"))
        assert np.isfinite(step(X)).all()


def test_a_step_that_fails_to_compile_warns_and_runs_eagerly_once(monkeypatch):
    def broken(graph):
        raise RuntimeError("no code today")

    monkeypatch.setattr(replayer, "Program", broken)
    total = torch.zeros(4)
    step = replay.Runtime("auto").step("f", lambda x: total.add_(x[0]))
    with pytest.warns(RuntimeWarning, match="no code today"):
        step(X)
    np.testing.assert_allclose(step(X), 2 * X[0])
    with pytest.raises(replay.ReplayError, match="no code today"):
        replay.Runtime("replay").step("f", torch.sin)(X)


def test_without_llvmlite_everything_runs_eagerly_with_one_warning():
    program = """
import sys, warnings
sys.modules["llvmlite"] = None
warnings.simplefilter("always")
from canter import PPO
model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1).learn(128)
model.predict(model.observation_space.sample())
print(model.backend_report())
"""
    environment = os.environ | {"CANTER_BACKEND": "auto"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, env=environment)
    assert done.stderr.count("RuntimeWarning: canter runs eagerly") == 1
    assert done.stdout.count("eager   llvmlite cannot compile here") == 5


def test_a_copied_runtime_has_no_programs_and_a_report_survives_pickling():
    runtime = replay.Runtime("replay")
    runtime.step("f", Scaled())(X)
    twin = copy.deepcopy(runtime)
    assert (twin.backend, twin.pieces()) == ("replay", {})
    report = pickle.loads(pickle.dumps(replay.BackendReport("heading", runtime.pieces())))
    assert report.pieces["f"].backend == "replay"
    assert report.splitlines()[1].split()[:2] == ["f", "replay"]

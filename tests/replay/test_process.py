"""What recording and compiling do to the process, and what signals, threads and forks do to them."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from canter import replay
from canter.replay import jit, pool, record
from canter.replay import step as step_module
from canter.replay.current import current
from tests.replay.fences import in_child, needs_fork
from tests.replay.oracle import make_step, threads

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


def settings():
    return {
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "denormals": bool(np.float32(1e-30) * np.float32(1e-10)),
        "modes": (torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()),
        "mode flag": is_in_torch_dispatch_mode(),
        "python": (gc.isenabled(), sys.getprofile(), signal.getsignal(signal.SIGINT)),
        "ours": (current.recording, current.noise, current.scan_depth),
    }


class Learner:
    """A step that changes weights, gradients, statistics and both kinds of generator."""

    def __init__(self, backend="replay"):
        torch.manual_seed(0)
        net = self.net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
        parameters, self.noise = list(net.parameters()), replay.Noise(0)

        def learn(x):
            replay.require(x.isfinite(), ValueError, "not finite")
            replay.backward(net(x + replay.draw("normal", x.shape, like=x)).square().sum(), parameters)
            with torch.no_grad():
                return net[0].weight.mul_(0.9).sum()

        self.step = make_step(learn, backend, grad=True, noise=self.noise)

    def state(self):
        tensors = [*self.net.state_dict().values(), torch.get_rng_state()]
        grads = [p.grad is None or p.grad.tolist() for p in self.net.parameters()]
        return [tensor.numpy().tobytes() for tensor in tensors], grads, self.noise.generator.bit_generator.state


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.fixture
def ctrl_c():
    with handling(signal.SIGINT, signal.default_int_handler):
        yield


def calling_first(patch, owner, name, action, at=1):
    """Has call number `at` of a function start with `action`."""
    original, calls = getattr(owner, name), []

    @replay.trusted
    def wrapper(*args, **kwargs):
        calls.append(None)
        if len(calls) == at:
            action()
        return original(*args, **kwargs)

    patch.setattr(owner, name, wrapper)


MOMENTS = {
    "recording": (record.Recording, "record_operator", 30),
    "checking": (record.Recording, "verify", 1),
    "restoring": (record.Recording, "restore", 1),
    "loading": (jit, "find", 1),
}


@pytest.mark.parametrize(("moment", "presses"), [*((moment, 1) for moment in MOMENTS), ("recording", 2)])
def test_ctrl_c_leaves_weights_generators_and_settings_as_they_were(ctrl_c, monkeypatch, moment, presses):
    expected = Learner()
    expected = expected.step(X), expected.state()
    learner, (owner, name, at) = Learner(), MOMENTS[moment]
    before = learner.state(), settings()
    press = replay.trusted(lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
    calling_first(monkeypatch, owner, name, press, at)
    with pytest.raises(KeyboardInterrupt):
        learner.step(X)
    assert (learner.state(), settings()) == before
    assert (learner.step(X), learner.state()) == expected


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("flush", [False, True])
def test_an_interrupt_or_an_error_at_any_moment_leaves_the_users_settings(flush):
    rng, learner = random.Random(0), Learner()
    with contextlib.ExitStack() as stack:
        stack.enter_context(handling(signal.SIGALRM, signal.default_int_handler))
        stack.enter_context(threads(3))
        stack.enter_context(torch.set_grad_enabled(flush))
        stack.callback(torch.set_flush_denormal, False)
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_flush_denormal(flush)
        torch.set_default_dtype(torch.float64)
        before = settings()
        for attempt in range(400):
            records = attempt < 6
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 0.02 if records else 2e-4), 5)
                while True:  # Python drops an exception that is raised in a finaliser, hence the repeat
                    learner.step(X)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert settings() == before
            if attempt == 6:
                learner.step(X)
        with pytest.raises(ValueError, match="not finite"):
            learner.step(X * np.float32("nan"))
        assert settings() == before


def test_a_signal_handler_is_not_taken_for_part_of_the_step(monkeypatch):
    learner, seen = Learner(), []
    before = learner.state()
    calling_first(monkeypatch, record.Recording, "verify", replay.trusted(lambda: signal.raise_signal(signal.SIGTERM)))
    with handling(signal.SIGTERM, lambda *_: seen.append(learner.state())):
        learner.step(X)
    assert seen == [before] and learner.state() != before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("wait", [lambda x: time.sleep(30), lambda x: [x.sum().item() for _ in range(10**6)]])
def test_a_refused_step_can_be_interrupted_at_once(wait):
    start = time.monotonic()
    with handling(signal.SIGALRM, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        make_step(wait, "auto")(X)
    assert time.monotonic() - start < 10


def test_recordings_that_overlap_leave_the_collector_and_pytorchs_flags_right():
    """The first to begin is the first to end, which is the order that goes wrong."""
    events = first_in, second_in, first_out = [threading.Event() for _ in range(3)]
    collecting, before = [], settings()

    @replay.trusted
    def meet(first):
        with replay.unrecorded():
            events[not first].set()
            assert events[2 - first].wait(30)
            collecting.append(gc.isenabled())

    def run(first):
        assert first or first_in.wait(30)
        result = make_step(lambda x: meet(first) or x + 1)(X)
        first_out.set()
        return result

    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(list(executor.map(run, [True, False])), [X + 1] * 2)
    assert second_in.is_set() and collecting == [False, False] and settings() == before


def test_threads_may_record_compile_run_and_drop_programs_at_once():
    def run(number):
        net = nn.Linear(4, 1 + number % 6)
        step = make_step(net)
        for scale in range(20):
            np.testing.assert_allclose(step(X * scale), net(torch.tensor(X * scale)).detach(), atol=1e-4)
        return step.recordings

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(run, range(16))) == {1}


def test_a_seal_binds_only_its_own_thread():
    net = nn.Linear(4, 2, bias=False)
    shortcut = replay.Shortcut(make_step(net))

    def edit_and_run():
        net.weight = nn.Parameter(torch.zeros(2, 4))
        return replay.is_sealed(), shortcut(X, step_module.CPU).any()

    try:
        for _ in range(2):  # the recording ends the first seal
            replay.seal()
            assert shortcut(X, step_module.CPU).any()
        with ThreadPoolExecutor(1) as executor:
            assert executor.submit(edit_and_run).result() == (False, False)
        assert replay.is_sealed()
    finally:
        replay.unseal()


@needs_fork
@pytest.mark.parametrize("moment", ["recording", "compiling", "freeing"])
def test_a_fork_while_another_thread_holds_the_locks_can_use_the_same_step(monkeypatch, tmp_path, moment):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    step, inside, parent = make_step(lambda x: x * 1.75 + ord(moment[0])), threading.Event(), os.getpid()

    def linger():
        if os.getpid() == parent:
            inside.set()
            time.sleep(0.1)

    def free():
        with jit._llvm().ffi.lib._lock:  # as the finaliser of a program's code does
            linger()

    def child():
        assert gc.isenabled()
        with ThreadPoolExecutor(1) as executor:
            for result in (step(X), executor.submit(step, X[:2]).result()):
                np.testing.assert_allclose(result[:2], X[:2] * 1.75 + ord(moment[0]), rtol=1e-6)

    if moment != "freeing":
        owner, name = (jit, "object_code") if moment == "compiling" else (record.Recording, "record_operator")
        calling_first(monkeypatch, owner, name, linger)
    with ThreadPoolExecutor(1) as executor:
        work = executor.submit(free if moment == "freeing" else lambda: step(X))
        assert inside.wait(30)
        assert in_child(child, 20) == 0
        work.result()


@needs_fork
def test_a_fork_can_record_after_its_parent_has_used_pytorchs_threads(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    x = np.ones(1 << 17, "f")

    def child():
        assert torch.get_num_threads() == 2
        assert (make_step(lambda x: x.asinh().exp())(x) > 2).all()

    with threads(2):
        torch.tensor(x).asinh()
        assert in_child(child, 20) == 0
        assert torch.get_num_threads() == 2 and torch.tensor(x).asinh().all()


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


def footprint():
    """Bytes that malloc has handed out, and bytes of machine code."""
    gc.collect()
    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = _Heap
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if line.split()[1][2] == "x" and len(line.split()) == 5]
    return np.array([measure().used + measure().mapped, sum(int(end, 16) - int(start, 16) for start, end in spans)])


@pytest.mark.skipif(sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
def test_programs_that_are_dropped_leave_nothing_behind():
    def make_and_drop(widths):
        for width in widths:
            weight = torch.ones(width, 1)
            step = make_step(lambda x, weight=weight: weight * x)
            step(X[0]), step(X[0])
        return weakref.ref(weight)

    make_and_drop(range(1, 6))
    before, counts = footprint(), (len(jit._loaded), len(step_module._steps), threading.active_count())
    last = make_and_drop([*range(6, 46), *[7] * 60])
    heap, code = footprint() - before
    assert heap < 100 * 2000 and code <= 0 and last() is None
    assert (len(jit._loaded), len(step_module._steps), threading.active_count()) <= counts

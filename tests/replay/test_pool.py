"""The threads that share large kernels: that they change no bit, help, rest, and survive what a process may do."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from canter import replay
from canter.replay import pool
from canter.replay.memory import Slot
from tests.replay.oracle import make_step, normal, threads, with_gradients

layer = with_gradients(lambda x, w: F.linear(x, w).tanh().square().mean(0))
ARRAYS = normal((256, 200), (160, 200))(np.random.default_rng(0))
needs_thread_clocks = pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs threads' clocks")


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 4)


def bits(step, arrays=ARRAYS):
    results, gradients = step(*arrays)
    return b"".join(array.tobytes() for array in (*results, *gradients))


def worker_seconds():
    workers = [thread for thread in threading.enumerate() if thread.name.startswith("canter-")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in workers)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    step, found = make_step(layer, grad=True), set()
    for count in (1, 2, 4, 3, 1, 9):
        with threads(count):
            found |= {bits(step) for _ in range(20)}
        assert step.outcome.program._table[Slot.THREADS] == min(count, 4)
    assert len(found) == 1


def test_small_networks_leave_the_other_cores_alone():
    step = make_step(layer, grad=True)
    step(*normal((64, 64), (64, 64))(np.random.default_rng(0)))
    assert step.outcome.program.most_threads == 1


@needs_thread_clocks
def test_workers_wake_for_work_and_sleep_without_it():
    step = make_step(layer, grad=True)
    with threads(2):
        bits(step)
        for _ in range(2):
            deadline, before = time.monotonic() + 20, None
            while before != (before := worker_seconds()):
                assert time.monotonic() < deadline, "a worker is still running"
                time.sleep(0.1)
            while worker_seconds() == before:
                assert time.monotonic() < deadline, "no worker woke"
                bits(step)


def test_workers_flush_denormals_too():
    step, x = make_step(torch.mm), np.full((256, 256), 1e-21, "f")
    with threads(4):
        assert not any(step(x, x).any() for _ in range(50))


def test_python_threads_may_run_programs_at_once():
    inputs = [normal((256, 200), (160, 200))(np.random.default_rng(seed)) for seed in range(3)]
    steps = [make_step(layer, grad=True) for _ in inputs]
    expected = [{bits(step, arrays)} for step, arrays in zip(steps, inputs)]

    def repeat(step, arrays):
        return {bits(step, arrays) for _ in range(100)}

    with threads(3), ThreadPoolExecutor(3) as executor:
        assert list(executor.map(repeat, steps, inputs)) == expected


def test_a_check_that_fails_in_a_task_raises_what_one_thread_would():
    def function(x):
        replay.require(x.exp() < 100, ValueError, "too large")
        replay.require(x.exp() > 0.01, KeyError, "too small")
        return x[0]

    step, x = make_step(function, borrow=True), np.zeros(400_000, "f")
    with threads(4):
        step(x)
        assert step.outcome.program.most_threads > 1
        x[-1] = -9
        for first, error in [(0, KeyError), (9, ValueError)] * 10:
            x[90_000] = first
            with pytest.raises(error):
                step(x)
        assert step(np.ones_like(x)) == 1


def test_workers_outlive_the_programs_that_they_helped():
    with threads(4):
        for columns in range(160, 164):
            x, w = np.ones((256, 200), "f"), np.ones((200, columns), "f")
            assert (make_step(torch.mm)(x, w) == 200).all()
            gc.collect(0)


def test_the_largest_blocks_fit_a_small_stack():
    step, x, w = make_step(F.linear), np.ones((600, 2048), "f"), np.ones((256, 2048), "f")
    step(x, w)
    before = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as executor:
            assert (executor.submit(step, x, w).result() == 2048).all()
    finally:
        threading.stack_size(before)


def test_beside_large_aten_calls_the_bits_are_the_same_on_openmps_threads():
    def function(x, w):
        return x.cumprod(1), x @ w.t(), (x * 1e-22) @ (w.t() * 1e-22)

    step = make_step(function)
    expected = step(*ARRAYS)[1]
    with threads(3):
        for _ in range(20):
            _, product, denormal = step(*ARRAYS)
            assert product.tobytes() == expected.tobytes() and not denormal.any()
        assert (torch.full((200_000,), 1e-20) * 1e-20).all()  # those threads have their own mode back
    assert step.outcome.program._table[Slot.USE_OPENMP] or sys.platform != "linux"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and signals")
def test_a_process_may_be_interrupted_forked_and_ended_in_mid_job():
    script = """
        import os, signal, sys, threading, time
        import numpy as np, torch
        from canter import replay
        from canter.replay import pool

        pool.usable_cores = lambda: 3
        torch.set_num_threads(3)
        x = np.eye(256, dtype="f")

        def powers(x, steps):
            return replay.scan(lambda carry, _: (carry @ x, None), x, steps)[0]

        short, long = (replay.Runtime("replay").step("powers", powers) for _ in range(2))
        other = replay.Runtime("replay").step("square", torch.mm)
        assert (short(x, np.zeros(3)) == x).all() and (other(x, x) == x).all()

        def interrupt():
            while long.outcome is None:
                time.sleep(0.01)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        try:
            long(x, np.zeros(1_000_000))
            sys.exit("not interrupted")
        except KeyboardInterrupt:
            assert (short(x, np.zeros(3)) == x).all()

        def keep_busy():
            while True:
                other(x, x)

        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(20)
                is_right = all((short(x, np.zeros(3)) == x).all() for _ in range(5))
                os._exit(0 if is_right and threading.active_count() == 3 else 1)
            assert os.waitpid(child, 0)[1] == 0
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr

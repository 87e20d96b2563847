import contextlib
import gc
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

from canter.common.vec_env import SubprocVecEnv
from tests.envs.troubles import (
    POSIX,
    Faulty,
    be_killed,
    descendants,
    eventually,
    hold_the_gil,
    leave_a_child,
    segfault,
    state_of,
)

pytestmark = POSIX
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
LARGE = 3_000_000
"""Bytes, and more than a socket holds."""


@pytest.fixture
def venv():
    venv = SubprocVecEnv([Faulty] * 2, "fork", close_timeout=0.1)
    venv.reset()
    yield venv
    venv.close()
    assert not any(process.is_alive() for process in venv.processes)


def divide():
    return 1 / 0


def hold_a_lock():
    raise ValueError("with a lock", threading.Lock())


def say_nothing():
    class Mute(Exception):
        def __str__(self):
            raise TypeError

        __reduce__ = None

    raise Mute


def leave():
    sys.exit(4)


@pytest.mark.parametrize("where", ["make", "reset", "step", "method", "close"])
def test_an_exception_has_its_traceback_wherever_it_is_raised(where):
    with pytest.raises(ZeroDivisionError) as caught:
        venv = SubprocVecEnv([Faulty, partial(Faulty, where, divide)], "fork")
        try:
            venv.reset()
            venv.step([0, 0])
            venv.env_method("reach", "method")
        finally:
            venv.close()
    assert "env 1 raised" in str(caught.value.__cause__) and "in divide" in str(caught.value.__cause__)
    assert not [child for child in multiprocessing.active_children() if child.name.startswith("canter-env")]


@pytest.mark.parametrize(
    "trouble, text", [(hold_a_lock, "with a lock"), (say_nothing, "Mute"), (leave, "SystemExit: 4")]
)
def test_an_exception_that_cannot_be_raised_here_is_described(venv, trouble, text):
    with pytest.raises(RuntimeError, match=text) as caught:
        venv.env_method("do", trouble, indices=1)
    assert f"in {trouble.__name__}" in str(caught.value.__cause__)
    assert venv.step([0, 0])[0].tolist() == [[1, 1], [1, 1]]


def test_a_failure_to_close_a_dropped_env_is_a_warning():
    with pytest.warns(RuntimeWarning, match="in divide"):
        SubprocVecEnv([partial(Faulty, "close", divide)], "fork")
        gc.collect()


def test_a_segfault_is_reported_while_another_worker_is_stuck(venv):
    venv.set_attr("where", "step")
    venv.set_attr("trouble", hold_the_gil, indices=0)
    venv.set_attr("trouble", segfault, indices=1)
    with pytest.raises(EOFError, match=r"env 1 died \(exit code -11, SIGSEGV"):
        venv.step([0, 0])


@linux
@pytest.mark.parametrize("moment", ["idle", "in a call", "in a reply"])
def test_a_death_is_reported_while_a_grandchild_holds_the_pipe(venv, tmp_path, moment):
    venv.env_method("do", partial(leave_a_child, tmp_path / "alive"), indices=1)
    worker, pid = venv._workers[1], venv.processes[1].pid
    try:
        with pytest.raises(EOFError, match=r"env 1 died.*SIGKILL"):
            if moment == "idle":
                os.kill(pid, signal.SIGKILL)
                venv.set_attr("load", bytes(LARGE))
            elif moment == "in a call":
                venv.env_method("do", be_killed, indices=1)
            else:
                worker.send("call", "do", (partial(bytes, LARGE),), {})
                assert worker.channel.exchange(20) and worker.channel.take() is None
                os.kill(pid, signal.SIGKILL)
                worker.receive()
        with pytest.raises(EOFError, match=r"env 1 died.*SIGKILL"):
            venv.reset()
    finally:
        (tmp_path / "alive").unlink()


def test_close_ends_a_stopped_worker_whose_pipe_is_full(venv):
    os.kill(venv.processes[0].pid, signal.SIGSTOP)
    assert not venv._workers[0].post("set_attr", "load", bytes(LARGE))
    venv.close()
    assert venv.processes[0].exitcode == -signal.SIGKILL


def test_close_lets_a_worker_with_a_large_unread_reply_close_its_env(tmp_path):
    venv = SubprocVecEnv([partial(Faulty, "close", (tmp_path / "closed").touch)], "fork")
    venv._workers[0].send("call", "do", (partial(bytes, LARGE),), {})
    venv.close()
    venv.close()
    assert (tmp_path / "closed").exists() and venv.processes[0].exitcode == 0


def test_terminate_still_ends_a_worker(venv):
    venv.processes[0].terminate()
    venv.processes[0].join(20)
    assert not venv.processes[0].is_alive()


def test_replies_stay_in_step_wherever_an_interruption_lands(venv):
    rng, load = random.Random(0), np.arange(100_000)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for turn in range(40):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(1e-5, 1e-3))
                while True:
                    venv.step([0, 0])
                    if turn % 2:
                        venv.env_method("do", partial(np.negative, load))
            assert venv.env_method("do", partial(int, turn)) == [turn, turn]
            assert venv.reset()[:, 1].tolist() == [0, 0]
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_a_fork_neither_uses_nor_ends_its_parents_workers(venv):
    def child():
        with pytest.raises(RuntimeError, match="fork does not copy them"):
            venv.step([0, 0])
        venv.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(20)
    assert process.exitcode == 0
    assert venv.step([0, 0])[0].tolist() == [[1, 1], [1, 1]]


def live_dangerously(folder, ending):
    """A script that signals its own group, and then ends with a stuck and a healthy worker of each kind."""
    received = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    venvs = {}

    def make(method):
        def tell():
            open(os.path.join(folder, method), "x").close()

        venvs[method] = SubprocVecEnv([Faulty, partial(Faulty, "close", tell)], method, close_timeout=0.3)

    make("fork")
    for method in ("forkserver", "spawn"):  # Linux's own signal for a parent's death comes when such a thread ends
        (thread := threading.Thread(target=make, args=(method,))).start()
        thread.join()
    for venv in venvs.values():
        venv.reset()
        venv.set_attr("trouble", partial(time.sleep, 0.3), indices=0)
        venv.set_attr("where", "step", indices=0)
        venv.step_async([0, 0])
    if ending == "exit":
        os.killpg(0, signal.SIGTERM)
    os.killpg(0, signal.SIGINT)
    for venv in venvs.values():
        assert venv.step_wait()[0].tolist() == [[1, 1], [1, 1]]
        venv.set_attr("trouble", hold_the_gil, indices=0)
        venv._workers[0].send("step", 0)
    assert len(received) == 1 + (ending == "exit")
    print(*(venv._memory.name for venv in venvs.values()), flush=True)
    sys.stdin.readline()
    return venvs


@linux
def test_workers_outlast_signals_to_the_group_and_nothing_outlasts_the_parent(tmp_path):
    environment, scripts = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, {}
    for ending in ("exit", "kill"):
        (folder := tmp_path / ending).mkdir()
        code = f"from {__name__} import live_dangerously; kept = live_dangerously({str(folder)!r}, {ending!r})"
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        scripts[ending] = subprocess.Popen(
            [sys.executable, "-c", code], env=environment, start_new_session=True, **pipes
        )
    family, blocks = [], []
    try:
        for ending, script in scripts.items():
            blocks += script.stdout.readline().decode().split()
            family += descendants(script.pid)
            script.kill() if ending == "kill" else os.write(script.stdin.fileno(), b"\n")
        endings = [(script.communicate(timeout=30)[1], script.returncode) for script in scripts.values()]
        assert endings == [(b"", 0), (b"", -signal.SIGKILL)]
        assert len(family) >= 16 and eventually(lambda: set(map(state_of, family)) == {"Z"})
    finally:
        for script in scripts.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
    assert len(blocks) == 6 and not set(blocks) & set(os.listdir("/dev/shm"))
    assert len(list(tmp_path.glob("*/*"))) == 6, "each healthy worker has closed its environment"

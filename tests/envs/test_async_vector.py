import gc
import os
import signal
import threading
import time
from functools import partial

import pytest
from gymnasium.vector import AsyncVectorEnv

from canter.envs import async_vector
from canter.envs.gymnasium_vector import from_gymnasium
from tests.envs.troubles import POSIX, Faulty, be_killed, hold_the_gil, leave_a_child

pytestmark = POSIX


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(async_vector, "_CLOSE_TIMEOUT_S", 0.2)
    monkeypatch.setattr(async_vector, "_ERROR_TIMEOUT_S", 0.5)
    previous, made = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def make(trouble):
        made.append(AsyncVectorEnv([Faulty, partial(Faulty, "step", trouble)], context="fork"))
        venv = from_gymnasium(made[-1])
        venv.reset()
        return venv

    yield make
    signal.signal(signal.SIGINT, previous)
    for env in made:
        env.close()
        assert not any(process.is_alive() for process in env.processes)


def test_an_exception_has_its_traceback_and_later_calls_say_what_to_do(make):
    def divide():
        return 1 / 0

    venv = make(divide)
    with pytest.raises(ZeroDivisionError) as caught:
        venv.step([0, 0])
    assert "env 1 raised" in str(caught.value.__cause__) and "in divide" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="cannot go on after ZeroDivisionError"):
        venv.reset()


def test_an_exception_that_cannot_be_pickled_does_not_hang(make):
    def fail():
        raise ValueError(threading.Lock())

    with pytest.raises(RuntimeError, match="env 1 raised an exception"):
        make(fail).step([0, 0])


def test_a_death_is_reported_while_a_grandchild_holds_the_pipe(make, tmp_path):
    venv = make(lambda: leave_a_child(tmp_path / "alive") or be_killed())
    with pytest.raises(EOFError, match=r"env 1 died.*SIGKILL"):
        venv.step([0, 0])
    (tmp_path / "alive").unlink()


def test_ctrl_c_leaves_the_workers_alive_and_in_step(make):
    def signal_all():
        for pid, number in ((os.getpid(), signal.SIGTERM), (os.getpid(), signal.SIGINT), (os.getppid(), signal.SIGINT)):
            os.kill(pid, number)
        time.sleep(0.05)

    venv = make(signal_all)
    with pytest.raises(KeyboardInterrupt):
        venv.step([0, 0])
    assert venv.reset().tolist() == [[2, 0], [2, 0]]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait_for_a_stuck_worker_and_nor_does_close(make):
    def stick():
        for _ in range(2):
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.3)
        hold_the_gil()

    venv = make(stick)
    with pytest.raises(KeyboardInterrupt):
        venv.step([0, 0])
    with pytest.raises(RuntimeError, match="cannot go on after KeyboardInterrupt"):
        venv.reset()


def test_dropping_it_ends_its_workers():
    processes = from_gymnasium(AsyncVectorEnv([Faulty], context="fork")).unwrapped.env.processes
    gc.collect()
    assert not processes[0].is_alive()

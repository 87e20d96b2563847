import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.shared_memory import SharedMemory

import pytest

from canter.common.vec_env import DummyVecEnv, SubprocVecEnv
from tests.envs.samples import Clock, Sampler, assert_close, run

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="forks, and sends signals"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


class Troubled(Clock):
    trouble = None

    def step(self, action):
        if self.trouble:
            self.trouble()
        return super().step(action)


@pytest.fixture
def venv():
    venv = SubprocVecEnv([Troubled] * 2, "fork", close_timeout=0.3)
    venv.reset()
    yield venv
    venv.close()
    assert not any(process.is_alive() for process in venv.processes)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_every_start_method_gives_the_same_run(method):
    venv = SubprocVecEnv([lambda: Sampler()], method)
    assert_close(run(venv, 4), run(DummyVecEnv([Sampler]), 4))
    venv.close()
    assert venv.processes[0].exitcode == 0


def test_an_exception_arrives_with_its_traceback_and_the_envs_go_on(venv):
    def divide():
        return 1 / 0

    venv.set_attr("trouble", divide, indices=0)
    with pytest.raises(ZeroDivisionError) as caught:
        venv.step([0, 0])
    assert "env 0" in str(caught.value.__cause__) and "in divide" in str(caught.value.__cause__)
    assert venv.reset().tolist() == [[2, 0], [2, 0]]


def test_an_exception_that_cannot_be_rebuilt_keeps_its_message(venv):
    def fail():
        raise Awkward("salt", "pepper")

    venv.set_attr("trouble", fail)
    with pytest.raises(RuntimeError, match="Awkward: salt and pepper"):
        venv.step([0, 0])


@pytest.mark.parametrize(
    "die, cause", [(lambda: os._exit(3), "exit code 3"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL")]
)
def test_a_dead_worker_is_reported(venv, die, cause):
    venv.set_attr("trouble", die, indices=1)
    with pytest.raises(EOFError, match=f"env 1 died.*{cause}"):
        venv.step([0, 0])


def test_close_does_not_wait_for_a_stuck_worker(venv):
    venv.set_attr("trouble", lambda: time.sleep(600))
    venv.step_async([0, 0])
    start = time.monotonic()
    venv.close()
    assert time.monotonic() - start < 10
    with pytest.raises(RuntimeError, match="closed"):
        venv.reset()


def test_stepping_goes_on_after_ctrl_c(venv):
    def interrupt():
        for process in venv.processes:
            os.kill(process.pid, signal.SIGINT)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    venv.set_attr("trouble", lambda: time.sleep(1))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            venv.step_async([0, 0])
            threading.Timer(0.1, interrupt).start()
            venv.step_wait()
    finally:
        signal.signal(signal.SIGINT, previous)
    venv.set_attr("trouble", None)
    assert venv.step([0, 0])[0].tolist() == [[1, 2], [1, 2]]


def test_a_question_may_come_between_the_halves_of_a_step(venv):
    venv.step_async([0, 0])
    assert venv.get_attr("length") == [3, 3]
    assert venv.step_wait()[0].tolist() == [[1, 1], [1, 1]]


def test_the_shared_block_has_no_name_to_leak(venv):
    with pytest.raises(FileNotFoundError):
        SharedMemory(venv._memory.name)


def test_no_worker_survives_a_failed_start_or_a_dropped_env():
    before = set(multiprocessing.active_children())
    with pytest.raises(KeyError, match="level"):
        SubprocVecEnv([Clock, lambda: {}["level"]], "fork")
    SubprocVecEnv([Clock], "fork")
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


def test_workers_do_not_outlive_a_killed_parent():
    script = (
        "import os, time; from canter.envs.subproc import SubprocVecEnv; from tests.envs.samples import Clock\n"
        "Clock.step = lambda *_: time.sleep(100)\n"
        "venv = SubprocVecEnv([Clock], 'fork'); venv.step_async([0]); os.kill(os.getpid(), 9)"
    )
    # The worker inherits the pipes, so they reach their end only once it has gone.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60, env=environment)
    assert (ended.returncode, ended.stderr) == (-9, b"")

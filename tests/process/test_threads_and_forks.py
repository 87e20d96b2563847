import faulthandler
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.endurance import KINDS, ROUND, make_model, settings, weights
from tests.envs.troubles import POSIX

pytestmark = POSIX


@pytest.fixture(autouse=True)
def switch_threads_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(usual)


def in_a_fork(function):
    context = multiprocessing.get_context("fork")
    here, there = context.Pipe()

    def child():
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)  # which shows where it hangs
        signal.alarm(30)
        there.send(function())

    process = context.Process(target=child)
    process.start()
    there.close()
    try:
        return here.recv()
    finally:
        process.kill()
        process.join()


def test_models_that_train_at_once_end_as_they_do_alone():
    usual, models = settings(), [make_model(kind) for kind in KINDS]
    with ThreadPoolExecutor(len(models)) as pool:
        together = list(pool.map(lambda model: weights(model.learn(4 * ROUND)), models))
    assert settings() == usual
    for kind, found in zip(KINDS, together):
        assert torch.equal(found, weights(make_model(kind).learn(4 * ROUND))), kind


@pytest.mark.parametrize("backend", ["auto", "eager"])
@pytest.mark.parametrize("kind", ["RecurrentPPO", "SAC+HER", "PPO"])
def test_many_threads_predict_with_one_model(kind, backend):
    model, twin = make_model(kind, backend=backend), make_model(kind, backend=backend)
    model.observation_space.seed(0)
    observations = [model.observation_space.sample() for _ in range(200)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda obs: model.predict(obs, deterministic=True), observations))
    np.testing.assert_equal(found, [twin.predict(obs, deterministic=True) for obs in observations])


def test_a_fork_trains_on_as_its_parent_does_and_changes_nothing_there():
    models = [make_model(kind).learn(ROUND) for kind in KINDS]

    def train_on():
        return [weights(model.learn(ROUND, reset_num_timesteps=False)).numpy() for model in models]

    np.testing.assert_equal(in_a_fork(train_on), train_on())


def test_a_fork_makes_and_trains_models_after_its_parent_has_used_every_core():
    def train():
        return weights(make_model("SAC+HER", policy_kwargs={"net_arch": [256, 256]}, batch_size=256).learn(36)).numpy()

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = train()
        np.testing.assert_allclose(in_a_fork(train), expected, atol=1e-3)
    finally:
        torch.set_num_threads(usual)


def test_a_fork_trains_while_another_thread_of_its_parent_records():
    stop, model = threading.Event(), make_model("PPO").learn(ROUND)

    def keep_recording():  # and not making models: PyTorch's own locks, such as its generator's, do not survive a fork
        while not stop.is_set():
            model._runtime.forget("update")
            model.learn(ROUND)

    def train():
        return make_model("PPO").learn(ROUND).backend_report().pieces["update"].backend, settings()["collects garbage"]

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_recording)
        try:
            assert [in_a_fork(train) for _ in range(3)] == [("replay", True)] * 3
        finally:
            stop.set()
        busy.result()

"""The short form of `benchmarks/resume.py kills`."""

import multiprocessing
from unittest import mock

import pytest

from benchmarks.resume import JOBS, with_kills

NARROW = dict(policy_kwargs=dict(net_arch=[8]), batch_size=16)
SHORT = {
    "ppo": JOBS["ppo"]._replace(steps=4000, options=JOBS["ppo"].options | NARROW | dict(n_steps=32, n_epochs=2)),
    "recurrent-ppo": JOBS["recurrent-ppo"]._replace(
        steps=4000, options=dict(policy_kwargs=dict(net_arch=[], lstm_hidden_size=4), n_steps=32, n_epochs=1)
    ),
    "dqn": JOBS["dqn"]._replace(steps=6000, options=NARROW | dict(buffer_size=2000)),
    "sac": JOBS["sac"]._replace(steps=1500, env="Pendulum-v1", options=NARROW, evaluate=False),
    "sac-her": JOBS["sac-her"]._replace(steps=800, options=JOBS["sac-her"].options | NARROW | dict(buffer_size=300)),
}


@pytest.fixture(scope="module")
def context():
    """New processes, without importing torch in each. A server that another test has started lacks those imports."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        yield multiprocessing.get_context("spawn")
        return
    from multiprocessing import forkserver

    server = forkserver.ForkServer()
    server.set_forkserver_preload(["benchmarks.resume", "torch._dynamo"])
    with mock.patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
        yield multiprocessing.get_context("forkserver")
    server._stop()


@pytest.mark.parametrize("name", SHORT)
def test_a_run_that_is_killed_ends_with_the_same_weights_and_logs(name, context, tmp_path):
    killed_at, differing, rows = with_kills(SHORT[name], tmp_path, 2, context)
    assert killed_at
    assert rows > 5
    assert differing == []

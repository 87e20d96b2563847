"""Ranks on loopback. They are forked, which spares each the import of PyTorch."""

import functools
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from typing import Any, NamedTuple

import numpy as np
import pytest

from canter import PPO
from canter.common.callbacks import BaseCallback
from canter.common.env_util import make_vec_env

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked, and meet on the interface lo")
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CANTER_DISTRIBUTED_TIMEOUT": "120"}


class Raised(NamedTuple):
    kind: str
    message: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return Raised(type(error).__name__, str(error))


def _as_rank(function, number, size, port, pipe):
    os.environ.update(LOOPBACK, MASTER_PORT=str(port), RANK=str(number), LOCAL_RANK=str(number))
    os.environ.update(WORLD_SIZE=str(size), TORCHELASTIC_RUN_ID="test")
    pipe.send(outcome(function, number))
    pipe.recv()  # a rank that has raised stays alive, and rank 0 keeps the store


@functools.cache
def _load_once_for_all():
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            small().learn(16, checkpoint_dir=folder)


def on_ranks(function, size=2, unheard=(), port=None):
    """What `function(rank)` returns or raises on each; None for a rank that has died, or is among the `unheard`."""
    _load_once_for_all()
    context, port, ranks = multiprocessing.get_context("fork"), port or free_port(), []
    try:
        for number in range(size):
            ours, theirs = context.Pipe()
            ranks.append((context.Process(target=_as_rank, args=(function, number, size, port, theirs)), ours))
            ranks[-1][0].start()
            theirs.close()
        return [None if number in unheard else _answer(pipe) for number, (_, pipe) in enumerate(ranks)]
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()


def _answer(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return None


def in_child(function):
    """What `function()` returns or raises in a forked process."""
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(outcome(function)))
    child.start()
    theirs.close()
    answer = _answer(ours)
    child.join()
    return answer


def results(function, size=2):
    answers = on_ranks(function, size)
    assert not [answer for answer in answers if isinstance(answer, Raised)]
    return answers


def small(env: Any = "CartPole-v1", algorithm=PPO, policy="MlpPolicy", **options):
    """With 16 steps in each rank's rollout."""
    env = make_vec_env(env, 2) if isinstance(env, str) else env
    usual = dict(n_steps=8, seed=0, backend="eager", policy_kwargs={"net_arch": [8]})
    usual |= dict(batch_size=16, n_epochs=1) if issubclass(algorithm, PPO) else {}
    return algorithm(policy, env, **usual | options)


def weights(model):
    return np.concatenate([each.numpy(force=True).ravel() for each in model.policy.state_dict().values()])


class At(BaseCallback):
    """Does something at one call, and goes on unless that returns False."""

    _not_state = ("action",)

    def __init__(self, call, action):
        super().__init__()
        self.call, self.action = call, action

    def _on_step(self):
        return self.n_calls != self.call or self.action(self.model) is not False

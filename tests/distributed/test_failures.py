"""Ranks that differ, fail or vanish end in an error on all, and the run goes on from its checkpoints."""

import functools
import multiprocessing
import os
import shutil
import signal
import time
import warnings

import numpy as np
import pytest
import torch

from canter import PPO
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.training.resume import ResumeWarning, newest_checkpoint
from tests.distributed.ranks import At, free_port, needs_fork, on_ranks, outcome, results, small, weights
from tests.distributed.test_updates import OwnUpdate

pytestmark = needs_fork


class Unshared(OwnUpdate):
    averages = False


def spoil(model):
    model.rollout_buffer.observations[0] = np.nan


def fail(model):
    raise OSError("the simulator has gone")


def nudge(model):
    with torch.no_grad():
        model.policy.value_net.bias.add_(0.01)


DIFFERENCES = {
    "n_steps is 8 on rank 0 and 16 on rank 1": lambda rank: small(n_steps=8 + 8 * rank).learn(64),
    "total_timesteps is 32 on rank 0 and 33 on rank 1": lambda rank: small().learn(32 + rank),
    "the shapes of the weights is 4x4": lambda rank: small(policy_kwargs={"net_arch": [4 + rank]}).learn(32),
    "step 32: n_epochs is 1 on rank 0 and 2": lambda rank: small().learn(
        32, At(2, lambda model: setattr(model, "n_epochs", 1 + rank))
    ),
    "the learning rate of the optimizer's group 0 is 0.1 on rank 0 and 0.2": lambda rank: small().learn(
        32, At(2, lambda model: setattr(model, "learning_rate", 0.1 + 0.1 * rank))
    ),
    "weights of rank 1 differ from rank 0's by up to 0.01": lambda rank: small().learn(32, At(2 * rank, nudge)),
    "average_gradients": lambda rank: small(algorithm=Unshared, learning_rate=1e-6).learn(32),
    "while the ranks are training another": lambda rank: small().learn(32, At(2, lambda model: small().learn(32))),
}


@pytest.fixture(scope="module")
def attempts():
    """One after another in the same processes, which so also shows that they can meet again after each."""

    def attempt(rank):
        found = {text: outcome(train, rank) for text, train in DIFFERENCES.items()}
        found["raises"] = outcome(small().learn, 64, At(10 * rank, fail))
        model = small()
        before = weights(model)
        found["NaN"] = outcome(model.learn, 32, At(4 * rank, spoil)), np.array_equal(weights(model), before)
        return found | {"afterwards": weights(model.learn(32)).tolist()}

    return results(attempt)


@pytest.mark.parametrize("text", DIFFERENCES)
def test_every_rank_is_told_how_they_differ(attempts, text):
    assert [(found[text].kind, text in found[text].message) for found in attempts] == [("RankError", True)] * 2


def test_the_others_are_told_what_a_rank_has_raised(attempts):
    first, second = (found["raises"] for found in attempts)
    assert second == ("OSError", "the simulator has gone")
    assert first.kind == "PeerFailed" and "Rank 1 has stopped with OSError: the simulator has gone." in first.message


def test_a_loss_that_is_not_finite_on_one_rank_stops_all_before_the_weights(attempts):
    (first, is_untouched), (second, is_untouched_too) = (found["NaN"] for found in attempts)
    assert first == ("BadLossError", f"On rank 1: {second.message}") and second.kind == "BadLossError"
    assert is_untouched and is_untouched_too and attempts[0]["afterwards"] == attempts[1]["afterwards"]


def test_a_rank_that_hangs_is_named_after_the_time_limit():
    def train(rank):
        os.environ["CANTER_DISTRIBUTED_TIMEOUT"] = "4"
        small().learn(64, At(10 * (rank == 2), lambda model: time.sleep(300)))

    for error in on_ranks(train, 3, unheard=[2])[:2]:
        assert error.kind == "RankError" and "rank 2, which" in error.message and "hang" in error.message


def test_ranks_that_are_started_again_meet_in_the_store_of_the_dead_ones():
    """As `torchrun --max-restarts` has them. While one is late, the other finds only its old entries."""

    def keep_store(port):
        _store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        time.sleep(300)

    def train(rank, late):
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        time.sleep(0.3 * (rank == late))
        return small().learn(32).num_timesteps

    agent = multiprocessing.get_context("fork").Process(target=keep_store, args=[port := free_port()])
    agent.start()
    try:
        for late in (None, 0, 1):
            assert on_ranks(functools.partial(train, late=late), port=port) == [32, 32]
    finally:
        agent.kill()
        agent.join()


def script(folder, ending=None, *, every=32, calls=(160,)):
    """`ending` is a rank, a step of its last call, and the signal that it gets there."""

    def train(rank):
        model = small(VecNormalize(make_vec_env("CartPole-v1", 2)), batch_size=8)
        place = folder / f"machine{rank}"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ResumeWarning)
            for number, steps in enumerate(calls, 1):
                is_hit = ending is not None and ending[0] == rank and number == len(calls)
                callback = At(ending[1] if is_hit else 0, lambda model: os.kill(os.getpid(), ending[2]))
                model.learn(steps, callback, checkpoint_dir=place, checkpoint_every=every)
        state = weights(model).tolist(), model.env.obs_rms.var.tolist(), [each["r"] for each in model.ep_info_buffer]
        return state, (model.num_timesteps, model._n_updates), " ".join(str(each.message) for each in caught)

    return train


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    first, second = results(script(tmp_path_factory.mktemp("whole"), every=1000))
    assert first == second and first[1:] == ((160, 5), "")
    return [first, second]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    return folder, on_ranks(script(folder, (1, 28, signal.SIGKILL)))


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed[0], tmp_path / "run")


def step_in(folder):
    return PPO.load(newest_checkpoint(folder)).num_timesteps


def test_a_killed_rank_is_named_and_the_run_goes_on_to_the_same_bits(killed, folder, uninterrupted):
    error, nothing = killed[1]
    assert nothing is None and error.kind == "RankError" and "Rank 0 has lost rank 1" in error.message
    assert step_in(folder / "machine0") == step_in(folder / "machine1/rank-1") == 96
    assert results(script(folder, (1, 24, signal.SIGKILL))) == uninterrupted, "it must not come by step 24 again"


@pytest.mark.parametrize("behind", ["machine0", "machine1/rank-1"])
def test_ranks_whose_newest_checkpoints_differ_go_back_to_one_in_common(folder, uninterrupted, behind):
    newest_checkpoint(folder / behind).unlink()
    assert results(script(folder, (1, 16, signal.SIGKILL))) == uninterrupted


def test_a_signal_to_one_rank_saves_all(tmp_path, uninterrupted):
    error, ended = on_ranks(script(tmp_path, (1, 11, signal.SIGTERM), every=None))
    assert ended == ("SystemExit", "143") and "Rank 1 has stopped with SystemExit: 143" in error.message
    assert step_in(tmp_path / "machine0") == step_in(tmp_path / "machine1/rank-1") == 64
    assert results(script(tmp_path, every=None)) == uninterrupted


def test_a_new_rank_goes_on_from_rank_0s_model(folder):
    first, second, third = results(script(folder), 3)
    assert first[:2] == second[:2] == third[:2] and first[1] == (96 + 2 * 48, 3 + 2)
    assert "was 2 and is now 3" in first[2] and "Rank 2 has no checkpoint of step 96" in first[2]


def test_one_process_goes_on_from_the_ranks_and_they_from_it(folder):
    interrupted = outcome(script(folder, (0, 28, signal.SIGTERM)), 0)
    assert interrupted.kind == "SystemExit" and step_in(folder / "machine0") == 112
    shutil.rmtree(folder / "machine1")
    first, second = results(script(folder))
    assert first[:2] == second[:2] and first[1] == (112 + 2 * 32, 4 + 2) and "was 1 and is now 2" in first[2]


def test_checkpoints_are_not_given_up_because_rank_0_has_none(folder):
    shutil.rmtree(folder / "machine0")
    for error in on_ranks(script(folder)):
        assert "Rank 1 has checkpoints, and rank 0 has none" in error.message
    assert step_in(folder / "machine1/rank-1") == 96


def test_a_script_with_two_calls_goes_on_in_the_second_even_on_a_new_machine(tmp_path):
    whole = results(script(tmp_path / "whole", calls=(32, 96)))
    on_ranks(script(tmp_path / "run", (0, 12, signal.SIGKILL), calls=(32, 96)))
    shutil.copytree(tmp_path / "run/machine0", tmp_path / "moved/machine0")
    assert results(script(tmp_path / "run", calls=(32, 96))) == whole
    first, second = results(script(tmp_path / "moved", calls=(32, 96)))
    assert first[:2] == second[:2] and first[1] == (96, 4) and "Rank 1 has no checkpoint of step 32" in first[2]

"""Who counts as a rank, and what is refused before any other is met."""

import pytest
import torch

from canter import ARS, DQN, PPO, distributed
from canter.cli import main
from canter.errors import RunError
from tests.distributed.ranks import small


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """With no address to meet at, so whatever tried to would raise another error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in dict(TORCHELASTIC_RUN_ID="test", RANK="0", LOCAL_RANK="0", WORLD_SIZE="4").items():
        monkeypatch.setenv(name, value)
    return monkeypatch


def test_only_torchrun_makes_ranks_and_they_can_opt_out(launched):
    launched.setenv("RANK", "3")
    assert (distributed.rank(), distributed.world_size()) == (3, 4)
    with distributed.alone():
        assert (distributed.rank(), distributed.world_size()) == (0, 1)
    assert with_experience().num_timesteps == 4
    launched.setenv("CANTER_DISTRIBUTED", "0")
    assert small().learn(16).num_timesteps == 16
    launched.setenv("CANTER_DISTRIBUTED", "off")
    with pytest.raises(RunError, match="must be 0 or 1, not 'off'"):
        distributed.rank()


@pytest.mark.parametrize("missing", ["TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"])
def test_a_process_with_only_some_of_the_variables_is_on_its_own(launched, missing):
    launched.delenv(missing)
    assert small().learn(16).num_timesteps == 16 and distributed.average(torch.tensor(3.0)) == 3


def test_an_average_outside_learn_is_not_passed_off_as_one(launched):
    with pytest.raises(distributed.RankError, match="only during `learn`"):
        distributed.average(torch.ones(()))


def with_experience():
    with distributed.alone():
        return DQN("MlpPolicy", "CartPole-v1", buffer_size=8, backend="eager").learn(4)


@pytest.mark.parametrize(
    ("named", "train"),
    [
        ("DQN", lambda: DQN("MlpPolicy", "CartPole-v1", buffer_size=8).learn(8)),
        ("ARS", lambda: ARS("MlpPolicy", "CartPole-v1").learn(8)),
        ("reward_signals", lambda: small(reward_signals={"extrinsic": {}, "curiosity": {}}).learn(8)),
        ("`pretrain`", lambda: small().pretrain("demonstrations.npz")),
        ("BaseAlgorithm.learn`", lambda: small()._setup_learn(8)),
        ("BaseAlgorithm.learn`", lambda: small().train()),
        ("BaseAlgorithm.learn`", lambda: with_experience().train(1)),
    ],
)
def test_what_cannot_be_shared_is_refused(launched, named, train):
    with pytest.raises(RunError, match=f"{named} cannot be shared among 4 ranks.*CANTER_DISTRIBUTED=0"):
        train()


@pytest.mark.parametrize(
    "command", ["train dqn CartPole-v1", "train ppo CartPole-v1 --seeds 2", "tune ppo CartPole-v1"]
)
def test_such_a_command_is_refused_before_it_writes(launched, tmp_path, capsys, command):
    assert main(command.split()) == 1 and "cannot be shared among 4 ranks" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("text", ["0", "soon", "inf"])
def test_the_time_limit_must_be_a_number_of_seconds(launched, text):
    launched.setenv("CANTER_DISTRIBUTED_TIMEOUT", text)
    with pytest.raises(RunError, match="CANTER_DISTRIBUTED_TIMEOUT must be a number of seconds"):
        PPO("MlpPolicy", "CartPole-v1").learn(8)

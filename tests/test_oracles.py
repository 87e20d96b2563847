"""Loading the peers leaves nothing behind that could mislead another test."""

import sys
from types import ModuleType

import gymnasium

from tests import oracles


def test_tianshou_collects_with_no_stand_in_among_the_modules():
    peer = oracles.tianshou()

    class PushLeft(peer.policy.BasePolicy):
        def forward(self, batch, state=None):
            return peer.data.Batch(act=[0] * len(batch.obs))

        def learn(self, batch): ...

    envs = peer.env.DummyVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
    buffer = peer.data.VectorReplayBuffer(100, 2)
    collector = peer.data.Collector(PushLeft(action_space=envs.action_space[0]), envs, buffer)
    stats = collector.collect(n_episode=3, reset_before_collect=True)
    assert stats.n_collected_episodes == 3 and len(buffer.sample(0)[0]) == stats.lens.sum()
    for name in ("h5py", "numba", "overrides", "sensai.util"):
        assert name not in sys.modules or isinstance(sys.modules[name], ModuleType)


def test_the_zoo_neither_patches_gymnasium_nor_stays_imported():
    time_limit = gymnasium.wrappers.TimeLimit
    assert issubclass(oracles.zoo("wrappers").HistoryWrapper, gymnasium.Wrapper)
    assert oracles.zoo("utils").linear_schedule(2.0)(0.5) == 1
    assert (oracles.zoo_hyperparams() / "ppo.yml").is_file()
    assert gymnasium.wrappers.TimeLimit is time_limit
    assert [name for name in sys.modules if name.startswith(("rl_zoo3", "huggingface_sb3"))] == []

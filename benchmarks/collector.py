"""Steps a second of a Collector beside Tianshou's, from the repository's root: python -m benchmarks.collector

Both sample from a 64x64 policy on CartPole into a VectorReplayBuffer. They take turns, and a row is the median of five.
"""

import statistics
import time
import warnings
from functools import partial
from typing import Any

import gymnasium as gym
import torch

from canter import PPO
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv
from canter.data import AsyncCollector, Collector, VectorReplayBuffer
from tests import oracles

make = partial(gym.make, "CartPole-v1")


def ours(n_envs: int) -> Any:
    model = PPO("MlpPolicy", make(), seed=0)
    model.policy.in_training_step = True
    return Collector(model, DummyVecEnv([make] * n_envs), VectorReplayBuffer(100_000, n_envs))


def theirs(n_envs: int) -> Any:
    ts, nets, heads = oracles.tianshou(), oracles.tianshou("utils.net.common"), oracles.tianshou("utils.net.discrete")
    actor = heads.Actor(nets.Net(4, hidden_sizes=[64, 64], activation=torch.nn.Tanh), 2)
    policy = ts.policy.PGPolicy(
        actor=actor,
        optim=torch.optim.Adam(actor.parameters()),
        dist_fn=torch.distributions.Categorical,
        action_space=make().action_space,
        action_scaling=False,
    )
    envs = ts.env.DummyVectorEnv([make] * n_envs)
    return ts.data.Collector(policy, envs, ts.data.VectorReplayBuffer(100_000, n_envs))


class Uneven(gym.Wrapper):
    """One step in ten takes 20 ms, and the others 1 ms."""

    def step(self, action: Any) -> Any:
        time.sleep(0.02 if self.np_random.random() < 0.1 else 0.001)
        return self.env.step(action)


def compare_with_waiting() -> None:
    env = SubprocVecEnv([lambda: Uneven(make())] * 8, "fork")
    for kind in (Collector, AsyncCollector):
        collector = kind(PPO("MlpPolicy", make(), seed=0), env)
        speeds = [collector.collect(n_step=800, reset_before_collect=True).collect_speed for _ in range(3)]
        print(f"{kind.__name__} on 8 uneven workers: {statistics.median(speeds):,.0f} steps a second")
    env.close()


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # which is what suits Tianshou at this size
    print("| Environments | Call | canter | Tianshou | Ratio |\n|---|---|---|---|---|")
    for n_envs, amount in [(1, {"n_step": 1000}), (8, {"n_step": 1000}), (8, {"n_episode": 40})]:
        both = ours(n_envs), theirs(n_envs)
        rounds = [[one.collect(**amount, reset_before_collect=True).collect_speed for one in both] for _ in range(6)]
        mine, other = (statistics.median(speeds[1:]) for speeds in zip(*rounds))
        ((name, count),) = amount.items()
        print(f"| {n_envs} | `{name}={count}` | {mine:,.0f} | {other:,.0f} | {mine / other:.1f} |")
    compare_with_waiting()


if __name__ == "__main__":
    main()

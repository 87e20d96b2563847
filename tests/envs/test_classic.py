"""The tensor versions of the classic control tasks, against Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from scipy import stats

from canter.envs.classic import Acrobot, CartPole, MountainCar, MountainCarContinuous, Pendulum

TASKS = {
    "CartPole-v1": (CartPole, [-2.4, -2, -0.21, -2], [2.4, 2, 0.21, 2]),
    "Pendulum-v1": (Pendulum, [-7, -8], [7, 8]),
    "Acrobot-v1": (Acrobot, [-3.14, -3.14, -6, -12], [3.14, 3.14, 6, 12]),
    "MountainCar-v0": (MountainCar, [-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": (MountainCarContinuous, [-1.2, -0.07], [0.6, 0.07]),
}
"""With the range of states to start from, which is wide enough to reach every wall and goal."""
each_task = pytest.mark.parametrize("name", TASKS)


@each_task
def test_each_step_is_gymnasiums(name):
    (cls, low, high), count, limit, random = TASKS[name], 48, 6, np.random.default_rng(0)
    env = cls(count, max_episode_steps=limit, seed=0, backend="replay")
    peers = [gym.make(name, max_episode_steps=limit, disable_env_checker=True) for _ in range(count)]
    env.reset()
    env.state = torch.tensor(random.uniform(low, high, (count, len(low))), dtype=torch.float32)
    for peer in peers:
        peer.reset(seed=0)
    endings = set()
    for _ in range(2 * limit):
        space, states = env.action_space, env.state.double().numpy()
        is_box = isinstance(space, gym.spaces.Box)
        actions = random.uniform(-3, 3, (count, 1)).astype("f") if is_box else random.integers(space.n, size=count)
        obs, rewards, dones, infos = env.step(actions)
        for index, (peer, info) in enumerate(zip(peers, infos)):
            peer.unwrapped.state = states[index]
            seen, reward, terminated, truncated, _ = peer.step(actions[index])
            np.testing.assert_allclose(info.get("terminal_observation", obs[index]), seen, rtol=2e-5, atol=5e-6)
            assert rewards[index] == pytest.approx(reward, rel=1e-5, abs=1e-6)
            assert dones[index] == (terminated or truncated)
            assert info["TimeLimit.truncated"] == (truncated and not terminated)
            if dones[index]:
                endings.add(bool(terminated))
                peer.reset()
    assert endings == ({False} if cls is Pendulum else {False, True})
    assert "ATen" not in env.backend_report().pieces["step"].detail


@each_task
def test_spaces_limits_and_first_observations_are_gymnasiums(name):
    env, peer = TASKS[name][0](1000, seed=0), gym.make(name)
    assert (env.observation_space, env.action_space) == (peer.observation_space, peer.action_space)
    assert env.max_episode_steps == peer.spec.max_episode_steps
    peer.reset(seed=0)
    theirs = np.array([peer.reset()[0] for _ in range(1000)])
    assert stats.ks_2samp(env.reset(), theirs).pvalue.min() > 0.002


def test_the_acrobots_speeds_are_limited_as_gymnasiums_are():
    env, peer = Acrobot(backend="eager"), gym.make("Acrobot-v1").unwrapped
    for each in (env, peer):
        each.reset()
        each.MAX_VEL_1, each.MAX_VEL_2 = 0.5, 0.25
    env.state, peer.state = torch.tensor([[0.0, 0, 2, -2]]), np.array([0.0, 0, 2, -2])
    assert env.step(np.array([1]))[0][0, 4:].tolist() == peer.step(1)[0][4:].tolist() == [0.5, -0.25]

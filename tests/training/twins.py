"""Trains a model and its Stable-Baselines3 twin on the same actions and minibatch order, and compares the two."""

import copy
import io
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3_vec_env

from canter import PPO
from canter.common import vec_env

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
PUSH = spaces.Box(-1, 1, (2,), np.float32)
CHOICE = spaces.Discrete(3)
BACKENDS = ["replay", "eager"]


class Drift(gym.Env):
    """Random observations of any space, and a reward that depends on the action. Half the episodes are cut short."""

    def __init__(self, observation_space=VECTOR, action_space=CHOICE):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))
        self.episodes, self.actions = 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.episodes += 1
        self.left = self.np_random.integers(2, 6)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(copy.deepcopy(action))
        self.left -= 1
        reward = float(np.sin(self.np_random.normal() + np.sum(action))) if self.action_space.shape is not None else 1.0
        over, cut_short = bool(self.left == 0), self.episodes % 2 == 0
        return self.observation_space.sample(), reward, over and not cut_short, over and cut_short, {}


def drifts(observation_space=VECTOR, action_space=CHOICE, n_envs=2, library=vec_env):
    return library.VecMonitor(library.DummyVecEnv([lambda: Drift(observation_space, action_space)] * n_envs))


def small(algorithm, env=None, policy="MlpPolicy", **options):
    """A model whose rollouts have 16 steps. Tests share its shapes, since each new one has to be compiled."""
    defaults = {"n_steps": 8, "seed": 0, "device": "cpu"}
    if issubclass(algorithm, (PPO, sb3.PPO)):
        defaults |= {"batch_size": 8, "n_epochs": 2}
    if algorithm.__module__.split(".")[0] != "stable_baselines3":
        defaults["backend"] = "replay"
    options["policy_kwargs"] = {"net_arch": [8]} | options.get("policy_kwargs", {})
    return algorithm(policy, drifts() if env is None else env, **defaults | options)


def reloaded(model, **options):
    file = io.BytesIO()
    model.save(file)
    file.seek(0)
    return type(model).load(file, **options)


def weights(model):
    return model.policy.parameters_to_vector()


def logged(model, prefix="train/"):
    return {key: value for key, value in model.logger.name_to_value.items() if key.startswith(prefix)}


def twins(algorithm, observation_space=VECTOR, action_space=CHOICE, *, backend, normalize=False, **options):
    """Our model and the peer's, with the same weights and equal environments."""
    pair = []
    for cls, library in [(algorithm, vec_env), (getattr(sb3, algorithm.__name__), sb3_vec_env)]:
        env = drifts(observation_space, action_space, library=library)
        own = {"backend": backend} if cls is algorithm else {}
        pair.append(small(cls, library.VecNormalize(env) if normalize else env, **copy.deepcopy(options), **own))
    pair[1].policy.load_state_dict(pair[0].policy.state_dict())
    return pair


def learn_alike(ours, peer, steps=48):
    """The peer collects for itself, but is made to take the actions that we took, and to shuffle as we did."""
    actions, shufflers = [], []

    def train(train=ours.train):
        actions.extend(ours.rollout_buffer.actions.copy())
        shufflers.append(copy.deepcopy(ours._runtime.noise.generator))
        train()

    def peer_forward(obs):
        chosen = torch.as_tensor(actions.pop(0)).reshape(-1, *peer.action_space.shape)
        values, log_prob, _ = peer.policy.evaluate_actions(obs, chosen.to(_action_dtype(peer.action_space)))
        return chosen, values, log_prob

    def peer_train(train=peer.train):
        with mock.patch.object(np.random, "permutation", shufflers.pop(0).permutation):
            train()

    with mock.patch.object(ours, "train", train):
        ours.learn(steps)
    with mock.patch.object(peer, "train", peer_train), mock.patch.object(peer.policy, "forward", peer_forward):
        peer.learn(steps)


def _action_dtype(space):
    return torch.int64 if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else torch.float32


def assert_same_optimizer_state(ours, theirs, rtol=2e-3, atol=1e-6):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert {index: list(state) for index, state in ours["state"].items() if state} == {
        index: list(state) for index, state in theirs["state"].items() if state
    }
    for index, state in theirs["state"].items():
        for name, value in state.items():
            mine = ours["state"][index][name]
            torch.testing.assert_close(
                mine, value if torch.is_tensor(value) else float(value) + 0 * mine, rtol=rtol, atol=atol
            )
    for mine, group in zip(ours["param_groups"], theirs["param_groups"], strict=True):
        assert {key: mine[key] for key in group} == group


def assert_alike(ours, peer, atol=2e-6):
    for name in ("actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns"):
        mine, theirs = getattr(ours.rollout_buffer, name), getattr(peer.rollout_buffer, name)
        assert mine.shape == theirs.shape, name
        np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=20 * atol, err_msg=name)
    torch.testing.assert_close(ours.policy.state_dict(), peer.policy.state_dict(), rtol=1e-5, atol=atol)
    assert_same_optimizer_state(ours.policy.optimizer, peer.policy.optimizer, atol=atol)
    assert logged(ours) == pytest.approx(logged(peer), rel=1e-3, abs=10 * atol)
    assert {key: ours.logger.name_to_excluded[key] for key in logged(ours)} == {
        key: peer.logger.name_to_excluded[key] for key in logged(peer)
    }
    assert (ours._n_updates, ours.num_timesteps) == (peer._n_updates, peer.num_timesteps)
    assert [(e["l"], pytest.approx(e["r"], abs=1e-4)) for e in ours.ep_info_buffer] == [
        (e["l"], e["r"]) for e in peer.ep_info_buffer
    ]

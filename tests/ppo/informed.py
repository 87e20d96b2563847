"""Environments with masks, and twins of sb3-contrib's maskable and recurrent PPO."""

import copy
from unittest import mock

import numpy as np
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3_vec_env

from canter.common import vec_env
from canter.envs.masks import option_counts
from tests.training.twins import CHOICE, VECTOR, Drift

SMALL = dict(n_steps=8, batch_size=8, n_epochs=2, seed=0, device="cpu", ent_coef=0.02)


class Fenced(Drift):
    """Rules out one random option of each choice at every step, and fails if that is taken."""

    def observe(self, result):
        self.banned = [int(self.np_random.integers(count)) for count in option_counts(self.action_space)]
        return result

    def reset(self, **options):
        return self.observe(super().reset(**options))

    def step(self, action):
        taken = np.ravel(action["pick"] if isinstance(action, dict) else action)
        assert (taken - np.ravel(getattr(self.action_space, "start", 0)) != self.banned).all()
        return self.observe(super().step(action))

    def action_masks(self):
        return np.concatenate([np.arange(n) != ban for n, ban in zip(option_counts(self.action_space), self.banned)])


def envs(kind=Fenced, observation_space=VECTOR, action_space=CHOICE, n_envs=2, library=vec_env):
    return library.VecMonitor(library.DummyVecEnv([lambda: kind(observation_space, action_space)] * n_envs))


def contrib_twins(algorithm, kind, policy, observation_space=VECTOR, action_space=CHOICE, *, backend, **options):
    options["policy_kwargs"] = {"net_arch": [8]} | options.get("policy_kwargs", {})
    both = kind, observation_space, action_space
    ours = algorithm(policy, envs(*both), backend=backend, **copy.deepcopy(SMALL | options))
    peer = getattr(sb3_contrib, algorithm.__name__)(policy, envs(*both, library=sb3_vec_env), **SMALL | options)
    return ours, peer


def learn_like_contrib(ours, peer, steps=48):
    """The peer takes the actions that we took. Its minibatches have our rows, which it pads by episode itself."""
    actions, shufflers = [], []

    def train(train=ours.train):
        actions.extend(ours.rollout_buffer.actions.copy())
        shufflers.append(copy.deepcopy(ours._runtime.noise.generator))
        train()

    def forward(obs, *memory, forward=peer.policy.forward, **masks):
        chosen = torch.as_tensor(actions.pop(0)).reshape(-1, *peer.action_space.shape)
        chosen = chosen.float() if isinstance(peer.action_space, spaces.Box) else chosen.long()
        values, log_prob, _ = peer.policy.evaluate_actions(obs, chosen, *memory, **masks)
        return chosen, values, log_prob, *forward(obs, *memory, **masks)[3:]

    def sequences(batch_size, get=peer.rollout_buffer.get):
        next(get(batch_size))  # which flattens the arrays
        length = min(peer.n_steps, batch_size)
        rows = np.arange(peer.n_steps * peer.n_envs)
        chosen = rows.reshape(-1, length)[shufflers[0].permutation(len(rows) // length)].ravel()
        for first in range(0, len(rows), batch_size):
            yield peer.rollout_buffer._get_samples(chosen[first : first + batch_size], (rows % length == 0)[:, None])

    def peer_train(train=peer.train):
        if ours.policy.is_recurrent:
            patch = mock.patch.object(peer.rollout_buffer, "get", sequences)
        else:
            patch = mock.patch.object(np.random, "permutation", shufflers[0].permutation)
        with patch:
            train()
        shufflers.pop(0)

    with mock.patch.object(ours, "train", train):
        ours.learn(steps)
    with mock.patch.object(peer, "train", peer_train), mock.patch.object(peer.policy, "forward", forward):
        peer.learn(steps)

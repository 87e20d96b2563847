"""Small off-policy models. Tests share their shapes, since each new one has to be compiled."""

import numpy as np
import torch

from canter import DDPG, DQN, QRDQN, SAC, TD3, TQC, CrossQ, Rainbow
from canter.data.samples import Transitions
from canter.training.hyper import Hyper
from tests.training.twins import CHOICE, PUSH, VECTOR, drifts

VALUE_BASED = (DQN, QRDQN, Rainbow)
ALGORITHMS = (DQN, QRDQN, DDPG, TD3, SAC, TQC, CrossQ)


def action_space_for(algorithm):
    return CHOICE if algorithm.__name__ in ("DQN", "QRDQN") or issubclass(algorithm, VALUE_BASED) else PUSH


def small(algorithm, env=None, policy="MlpPolicy", **options):
    defaults = dict(buffer_size=200, learning_starts=8, batch_size=8, train_freq=1, seed=0, device="cpu")
    if not algorithm.__module__.startswith(("stable_baselines3", "sb3_contrib")):
        defaults["backend"] = "replay"
    network = {"net_arch": [8]} | ({"n_quantiles": 5} if algorithm.__name__ in ("TQC", "QRDQN") else {})
    options["policy_kwargs"] = network | options.get("policy_kwargs", {})
    env = drifts(VECTOR, action_space_for(algorithm), n_envs=1) if env is None else env
    return algorithm(policy, env, **defaults | options)


def hyper_of(model, **more):
    values = model._hyperparameters() | more
    return Hyper(**{name: torch.tensor(value) if type(value) is float else value for name, value in values.items()})


def random_batch(count=6, choices=3, masked=False):
    """Transitions for `VECTOR` observations and Discrete actions."""
    random = np.random.default_rng(1)

    def numbers(*shape):
        return torch.tensor(random.normal(size=shape), dtype=torch.float32)

    def masks():
        allowed = random.random((count, choices)) < 0.5
        allowed[np.arange(count), random.integers(choices, size=count)] = True
        return torch.tensor(allowed) if masked else None

    actions, dones = torch.tensor(random.integers(choices, size=(count, 1))), (torch.arange(count) % 3 == 0).float()
    core = numbers(count, 3), actions, numbers(count, 3), dones[:, None], numbers(count, 1), torch.tensor(0.9)
    return Transitions(*core, action_masks=masks(), next_action_masks=masks())


def scramble(*networks):
    """Weights far from the first ones, and different in each network."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for network in networks:
            for parameter in network.parameters():
                parameter.copy_(0.6 * torch.randn(parameter.shape, generator=generator))

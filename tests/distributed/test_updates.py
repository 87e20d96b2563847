"""Several ranks learn what one process would from all their experience."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from canter import A2C, PPO, TRPO, MaskablePPO, RecurrentPPO, distributed
from canter.common.callbacks import BaseCallback
from canter.common.env_util import make_vec_env
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.vec_env import VecNormalize
from canter.distributed.group import together
from tests.distributed.ranks import At, needs_fork, results, small, weights

pytestmark = needs_fork
COLUMNS = ("observations", "actions", "values", "log_probs", "advantages", "returns", "episode_starts", "action_masks")
STATES = ("hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf")


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.array([True, self.unwrapped.state[0] > 0])


class Keeping(BaseCallback):
    def __init__(self):
        super().__init__()
        self.rollouts = []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        held = vars(self.model.rollout_buffer)
        self.rollouts.append({name: held[name].copy() for name in COLUMNS + STATES if held.get(name) is not None})


class Replacing(Keeping):
    """Gives one process the ranks' rollouts side by side."""

    def _on_rollout_end(self):
        parts = self.rollouts.pop(0)
        for name in parts[0]:
            joined = np.concatenate([part[name] for part in parts], 2 if name in STATES else 1)
            setattr(self.model.rollout_buffer, name, joined)


def falling(progress):
    return 0.02 * (0.1 + progress)


STEEP = dict(learning_rate=falling, max_grad_norm=0.05, batch_size=8, n_epochs=2)
MEMORY = dict(policy="MlpLstmPolicy", policy_kwargs={"net_arch": [], "lstm_hidden_size": 4})
VARIED = dict(advantage_scope="rollout", advantage_std_ddof=0, return_scaling=True, value_clip="max")
CASES = {
    "PPO": (PPO, STEEP | dict(backend="replay", target_kl=0.0002, n_epochs=4)),
    "PPO's options": (PPO, STEEP | VARIED | dict(schedule_timing="before_rollout", update_count="floor")),
    "a stop between epochs": (PPO, STEEP | dict(kl_stop="epoch", target_kl=0.0002, n_epochs=6)),
    "a short last minibatch": (PPO, STEEP | dict(batch_size=6)),
    "an optimizer that steps in Python": (PPO, STEEP | dict(policy_kwargs={"optimizer_class": torch.optim.Adamax})),
    "A2C": (A2C, dict(normalize_advantage=True, learning_rate=falling, max_grad_norm=0.05)),
    "MaskablePPO": (MaskablePPO, STEEP),
    "RecurrentPPO": (RecurrentPPO, STEEP | MEMORY),
    "TRPO": (TRPO, dict(batch_size=8, n_critic_updates=2, cg_max_steps=30, backend="replay")),
}


def build(name, ranks_in_one, seed):
    algorithm, options = CASES[name]
    options = copy.deepcopy(options) | ({"backend": "eager"} if ranks_in_one > 1 else {})
    if "batch_size" in options:
        options["batch_size"] *= ranks_in_one
    env = make_vec_env("CartPole-v1", 2 * ranks_in_one, wrapper_class=Masked if algorithm is MaskablePPO else None)
    return small(env, algorithm, seed=seed, **options)


def train_share(name, rank):
    model, keeping, orders = build(name, 1, seed=rank), Keeping(), []
    shuffle = model.rollout_buffer.shuffled_rows
    model.rollout_buffer.shuffled_rows = lambda *args: orders.append(shuffle(*args)) or orders[-1]
    model.learn(70 if name == "PPO's options" else 64, keeping)
    backends = {piece.backend for piece in model.backend_report().pieces.values()}
    return weights(model), keeping.rollouts, orders, dict(model.logger.name_to_value), backends


@pytest.fixture(scope="module")
def shares():
    return results(lambda rank: {name: train_share(name, rank) for name in CASES})


@pytest.mark.filterwarnings("ignore:A rollout has")
@pytest.mark.parametrize("name", CASES)
def test_two_ranks_make_the_updates_of_one_process_on_the_joined_batches(shares, name):
    (learned, rollouts, orders, logged, backends), other = shares[0][name], shares[1][name]
    assert np.array_equal(learned, other[0]) and len(rollouts) == 2
    assert not np.array_equal(rollouts[0]["observations"], other[1][0]["observations"])
    assert backends == {CASES[name][1].get("backend", "eager")}

    model, replacing = build(name, 2, seed=0), Replacing()
    replacing.rollouts, pairs = list(zip(rollouts, other[1])), zip(orders, other[2])
    size = 1 if name == "RecurrentPPO" else CASES[name][1].get("batch_size")

    def joined_order(*_):
        first, second = next(pairs)
        starts = range(0, first.shape[1], size)
        return np.hstack([part[:, at : at + size] for at in starts for part in (first, second + first.shape[1])])

    model.rollout_buffer.shuffled_rows = joined_order
    before = weights(model)
    model.learn(70 if name == "PPO's options" else 64, replacing)
    share = 0.01 if name == "TRPO" else 0.001  # whose solver starts from noise
    assert np.abs(weights(model) - learned).max() < share * np.abs(learned - before).max()
    for key, value in model.logger.name_to_value.items():
        if key not in ("train/explained_variance", "train/policy_objective") or (name == "TRPO" and "obj" in key):
            assert logged[key] == pytest.approx(value, rel=10 * share, abs=1e-5), key
    if "target_kl" in CASES[name][1]:
        assert 2 <= model._n_updates < 2 * model.n_epochs, "the case must stop early"


def test_small_and_large_values_are_exchanged_alike():
    def exchange(rank):
        with together() as group:
            means = [distributed.average(torch.arange(size) * (1.0 + rank)) for size in (5, 100_000)]
            texts = [group.gather("a test", "x" * size * rank) for size in (5, 5_000, 500_000)]
        return [torch.equal(mean, torch.arange(len(mean)) * 2.0) for mean in means], [[*map(len, t)] for t in texts]

    assert results(exchange, 3) == [([True, True], [[0, size, 2 * size] for size in (5, 5_000, 500_000)])] * 3


class Raw(BaseCallback):
    def _on_training_start(self):
        self.raw, self.seen, self.returns = [self.training_env.get_original_obs()], [], []
        self.running = np.zeros(2)

    def _on_step(self):
        self.raw.append(self.training_env.get_original_obs())
        self.running = self.running * 0.99 + self.training_env.get_original_reward()
        self.returns.append(self.running)
        self.running = self.running * ~self.locals["dones"]
        self.seen.append(self.locals["obs_tensor"].numpy().copy())
        return True


def with_prior(samples, weight):
    """The moments of the samples and of a guess of mean 0 and variance 1."""
    samples = np.concatenate(samples, dtype=np.float64)
    total = len(samples) + weight
    mean = samples.sum(0) / total
    return mean, ((samples**2).sum(0) + weight) / total - mean**2, total


def test_three_ranks_have_the_statistics_of_all_that_they_saw():
    def train(rank):
        env, raw = VecNormalize(make_vec_env("Pendulum-v1", 2, env_kwargs={"max_episode_steps": 5})), Raw()
        options = dict(networks="mlagents", policy_kwargs={"hidden_units": 4}, n_epochs=2)
        model = small(env, recompute_advantage=True, return_scaling=True, **options).learn(96, raw)
        inner = next(each for each in model.policy.modules() if hasattr(each, "variance"))
        found = [(each.mean, each.var, each.count) for each in (env.obs_rms, env.ret_rms)]
        found.append((inner.mean.numpy(), inner.variance.numpy(), int(inner.count)))
        return found, (raw.raw, raw.returns, raw.seen), model._return_moments

    ranks = results(train, 3)
    for place, (weight, tolerance) in enumerate([(1e-4, 1e-10), (1e-4, 1e-6), (1, 1e-4)]):
        expected = with_prior([batch for _, samples, _ in ranks for batch in samples[place]], weight)
        for part, first, *others in zip(expected, *(found[place] for found, _, _ in ranks)):
            np.testing.assert_allclose(first, part, rtol=tolerance, atol=tolerance / 10)
            assert all(np.array_equal(first, other) for other in others)
    assert ranks[0][2] == ranks[1][2] == ranks[2][2] and ranks[0][2][2] == 2 * 96


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.norm, self.rare = nn.BatchNorm1d(4, momentum=1.0), nn.Parameter(torch.zeros(()))
        self.takes_branch = False

    def forward(self, observations):
        return self.norm(observations) + (self.rare if self.takes_branch else 0)


def test_buffers_are_averaged_and_a_weight_that_one_rank_uses_moves_on_all():
    def train(rank):
        model, keeping = small(policy_kwargs={"net_arch": [8], "features_extractor_class": Normed}), Keeping()
        extractor = model.policy.features_extractor
        extractor.takes_branch = rank == 1
        model.learn(32, keeping)
        return weights(model), extractor.norm.running_mean.numpy(), extractor.rare.item(), keeping.rollouts[0]

    first, second = results(train)
    assert np.array_equal(first[0], second[0]) and first[2] != 0
    seen = np.concatenate([each[3]["observations"].reshape(-1, 4) for each in (first, second)])
    np.testing.assert_allclose(first[1], seen.mean(0), atol=1e-6)


class OwnUpdate(PPO):
    averages = True

    def train(self):
        batch = next(self.rollout_buffer.get())
        self.policy.optimizer.zero_grad()
        (self.policy.predict_values(batch.observations).flatten() - batch.returns).square().mean().backward()
        if self.averages:
            distributed.average_gradients(list(self.policy.parameters()))
        self.policy.optimizer.step()


def test_ranks_stay_equal_through_their_own_recordings_back_ends_and_updates():
    def train(rank):
        options = CASES["PPO"][1] | {"backend": "auto"}
        hook = At(9, lambda model: model.policy.value_net.register_forward_hook(lambda *_: None))
        recorded = small(**options).learn(64, hook if rank else None)
        mixed = small(**options | {"backend": "eager" if rank else "auto"}).learn(64)
        own = small(algorithm=OwnUpdate).learn(64)
        return [weights(model) for model in (recorded, mixed, own)], recorded.backend_report().pieces["update"]

    (first, once), (second, twice) = results(train)
    assert all(map(np.array_equal, first, second))
    assert (once.backend, once.recordings, twice.backend, twice.recordings) == ("replay", 1, "replay", 2)
    np.testing.assert_allclose(first[0], first[1], atol=1e-4)

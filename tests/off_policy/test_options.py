"""Each option against its paper's formula, worked out sample by sample."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from canter import A2C, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, CrossQ, Rainbow, replay
from canter.common.noise import AdaptiveParamNoiseSpec
from canter.common.torch_layers import NoisyLinear
from canter.ops.targets import categorical_projection
from tests.off_policy.small import ALGORITHMS, hyper_of, random_batch, scramble, small
from tests.training import twins
from tests.training.twins import CHOICE, VECTOR, drifts, weights

CATEGORICAL = dict(n_atoms=5, v_min=-2.0, v_max=2.0)


def best_allowed(values, mask):
    return max((action for action in range(3) if mask is None or mask[action]), key=lambda action: values[action])


def rows(batch):
    for i in range(len(batch.rewards)):
        mask = None if batch.next_action_masks is None else batch.next_action_masks[i]
        yield i, float(batch.rewards[i]), 0.9 * (1 - float(batch.dones[i])), mask


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
@torch.no_grad()
def test_the_target_values_the_best_allowed_action_of_the_right_network(algorithm, double, masked):
    model, batch = small(algorithm, double_q=double), random_batch(40, masked=masked)
    networks = model.policy.online, model.policy.target
    scramble(*networks)
    online, target = (network(batch.next_observations).reshape(40, -1, 3) for network in networks)
    assert (online.mean(1).argmax(1) != target.mean(1).argmax(1)).any()
    expected = [
        reward + discount * target[i, :, best_allowed((online if double else target)[i].mean(0), mask)]
        for i, reward, discount, mask in rows(batch)
    ]
    torch.testing.assert_close(model.compute_target(batch, hyper_of(model)), torch.stack(expected))


@torch.no_grad()
def test_dueling_adds_centred_advantages_to_the_states_value():
    network, obs = small(DQN, policy_kwargs=dict(dueling=True)).q_net, random_batch().observations
    scramble(network)
    value, advantages = network.value_net(obs), network.q_net(obs)
    torch.testing.assert_close(network(obs), value + advantages - advantages.sum(1, keepdim=True) / 3)


def project(atoms, probs, support):
    """Algorithm 1 of Bellemare et al. 2017, and all the mass to one atom where the return falls right on it."""
    result, low, high = np.zeros(len(support)), float(support[0]), float(support[-1])
    for atom, prob in zip(atoms.tolist(), probs.tolist()):
        place = (min(max(atom, low), high) - low) / (high - low) * (len(support) - 1)
        below, above = math.floor(place), math.ceil(place)
        result[below] += prob * (above - place if above > below else 1)
        result[above] += prob * (place - below)
    return result


def test_the_projection_keeps_returns_that_fall_on_an_atom_or_outside():
    support, atoms = torch.linspace(-2, 2, 5), torch.tensor([[-7.0, -1.0, 0.25, 2.0, 9.0]])
    probs = torch.tensor([[0.1, 0.2, 0.4, 0.2, 0.1]])
    np.testing.assert_allclose(categorical_projection(atoms, probs, support)[0], [0.1, 0.2, 0.3, 0.1, 0.3], atol=1e-6)


@pytest.mark.parametrize("double", [False, True])
@torch.no_grad()
def test_categorical_target_loss_and_priority(double):
    model, batch = small(DQN, double_q=double, policy_kwargs=CATEGORICAL), random_batch(20, masked=True)
    scramble(model.q_net, model.q_net_target)
    support = torch.tensor([-2.0, -1, 0, 1, 2])

    def probs(network, obs):
        return network.q_net(obs).view(-1, 5, 3).softmax(1)

    following = probs(model.q_net_target, batch.next_observations)
    means = support @ probs(model.q_net if double else model.q_net_target, batch.next_observations)
    expected = np.array(
        [
            project(reward + discount * support, following[i, :, best_allowed(means[i], mask)], support)
            for i, reward, discount, mask in rows(batch)
        ]
    )
    target, estimate = model.compute_target(batch, hyper_of(model)), model.estimate(batch)
    np.testing.assert_allclose(target, expected, atol=1e-5)

    present = probs(model.q_net, batch.observations)
    taken = present[torch.arange(20), :, batch.actions[:, 0]].numpy()
    losses = model.critic_loss(batch, estimate, target, hyper_of(model))
    np.testing.assert_allclose(losses, -(expected * np.log(taken)).sum(1), rtol=1e-4)
    divergence = (expected * np.log(np.maximum(expected, 1e-30) / taken)).sum(1)
    np.testing.assert_allclose(model.priorities(estimate, target, losses), divergence, atol=1e-4)
    torch.testing.assert_close(model.q_net(batch.observations), support @ present)


@torch.no_grad()
def test_noisy_layers_use_factorised_noise():
    layer, x = NoisyLinear(4, 3), torch.randn(5, 4)
    assert layer.weight.abs().max() <= 0.5 and (layer.weight_sigma == 0.25).all() and (layer.bias_sigma == 0.25).all()
    scramble(layer)
    with replay.supplying(replay.Noise(7)):
        result = layer(x, noisy=True)
    normal = torch.from_numpy(replay.Noise(7).generator.standard_normal(7, np.float32))
    before, after = (normal.sign() * normal.abs().sqrt()).split([4, 3])
    weight, bias = layer.weight + layer.weight_sigma * torch.outer(after, before), layer.bias + layer.bias_sigma * after
    torch.testing.assert_close(result, x @ weight.T + bias)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)


def test_a_noisy_network_explores_and_learns_its_noise_but_predicts_without_it():
    model = small(Rainbow, learning_rate=1e-2)
    sigma, obs = model.q_net.q_net[0].weight_sigma.clone(), np.zeros(3, np.float32)
    model.learn(30)
    assert model.exploration_rate == 0 and not torch.equal(sigma, model.q_net.q_net[0].weight_sigma)
    assert len({int(model.predict(obs)[0]) for _ in range(60)}) > 1
    assert len({int(model.predict(obs, deterministic=True)[0]) for _ in range(20)}) == 1


def test_rainbow_turns_everything_on_and_yields_to_arguments():
    model = small(Rainbow)
    assert (model.double_q, model.q_net.dueling, model.q_net.noisy, model.q_net.n_atoms) == (True, True, True, 51)
    assert (model.replay_buffer.prioritized, model.replay_buffer.alpha, model.replay_buffer.n_steps) == (True, 0.5, 3)
    model = small(Rainbow, prioritized_replay=False, policy_kwargs=dict(noisy=False, v_max=100.0))
    assert (model.replay_buffer.prioritized, model.q_net.noisy, model.q_net.v_max) == (False, False, 100)


@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_discrete_sac_takes_expectations_over_the_allowed_actions(masked):
    model = small(SAC, drifts(VECTOR, CHOICE, 1), use_masking=masked, ent_coef="auto_0.5")
    batch, hyper = random_batch(masked=masked), hyper_of(model, ent_coef=0.5)
    scramble(model.policy)

    def soft(critic, obs, masks):
        """Christodoulou 2019, eq. 10, and the entropy."""
        logits = model.actor.action_net(model.actor.latent_pi(obs))
        lower = torch.minimum(critic.qf0(obs), critic.qf1(obs))
        values, entropies = [], []
        for i in range(len(obs)):
            allowed = torch.ones(3, dtype=bool) if masks is None else masks[i]
            probs = logits[i, allowed].softmax(0)
            values.append(probs @ (lower[i, allowed] - 0.5 * probs.log()))
            entropies.append(-probs @ probs.log())
        return torch.stack(values)[:, None], torch.stack(entropies)[:, None]

    following, _ = soft(model.critic_target, batch.next_observations, batch.next_action_masks)
    torch.testing.assert_close(model.compute_target(batch, hyper), batch.rewards + 0.9 * (1 - batch.dones) * following)
    value, entropy = soft(model.critic, batch.observations, batch.action_masks)
    choice = model.choose(batch.observations, batch.action_masks)
    torch.testing.assert_close(model.actor_loss(batch, choice, hyper), -value)
    most = batch.action_masks.sum(1, keepdim=True).log() if masked else math.log(3)
    torch.testing.assert_close(model.ent_coef_loss(batch, choice, hyper), math.log(0.5) * (entropy - 0.5 * most))
    tables = [critic(batch.observations).gather(1, batch.actions) for critic in model.critic.q_networks]
    torch.testing.assert_close(model.estimate(batch), torch.cat(tables, 1))


@pytest.mark.parametrize("algorithm", [DQN, TD3])
def test_priorities_weight_the_loss_and_follow_the_errors(algorithm):
    quiet = dict(target_policy_noise=0.0) if algorithm is TD3 else {}
    options = dict(prioritized_replay=True, replay_buffer_kwargs=dict(beta=0.7), learning_starts=100, **quiet)
    model = small(algorithm, **options).learn(30)
    buffer = model.replay_buffer
    buffer.update_priorities(np.arange(30), np.linspace(0.1, 3, 30))
    noise = replay.Noise()
    noise.generator.bit_generator.state = model._runtime.noise.generator.bit_generator.state
    with replay.supplying(noise), torch.no_grad():
        batch = buffer.sampler().sample(torch.from_numpy(buffer.sampler_state()), 8)._replace(discounts=0.99)
        errors = model.estimate(batch) - model.compute_target(batch, hyper_of(model))
    assert batch.weights.std() > 0.05
    model.train(1, 8)

    losses = errors.square() if algorithm is TD3 else torch.where(errors.abs() < 1, errors**2 / 2, errors.abs() - 0.5)
    logged = model.logger.name_to_value["train/critic_loss" if algorithm is TD3 else "train/loss"]
    assert logged == pytest.approx(float((batch.weights * losses).sum() / 8), rel=1e-4)
    np.testing.assert_allclose(
        buffer.get_priorities().ravel()[batch.indices], (errors.abs().mean(1) + 1e-6) ** 0.6, rtol=1e-3
    )


EVERYTHING = dict(prioritized_replay=True, n_steps=2, optimize_memory_usage=True)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (Rainbow, EVERYTHING),
        (QRDQN, EVERYTHING | dict(double_q=True, param_noise=True, policy_kwargs=dict(dueling=True, noisy=True))),
        (DDPG, EVERYTHING | dict(param_noise=AdaptiveParamNoiseSpec(interval=4))),
        (SAC, EVERYTHING | dict(env=lambda: drifts(VECTOR, spaces.Discrete(3, start=-1)))),
        (TQC, EVERYTHING | dict(use_sde=True, sde_sample_freq=2, train_freq=4, env=lambda: drifts(VECTOR, twins.PUSH))),
        (CrossQ, EVERYTHING),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_options_combine_and_replay_as_they_run_eagerly(algorithm, options):
    def trained(backend):
        own = dict(options, env=options.get("env", lambda: None)(), backend=backend, learning_rate=1e-3)
        own["policy_kwargs"] = own.get("policy_kwargs", {}) | {"layer_norm": True, "optimizer_kwargs": {"eps": 1e-3}}
        if isinstance(own.get("param_noise"), AdaptiveParamNoiseSpec):
            own["param_noise"] = AdaptiveParamNoiseSpec(interval=4)
        model = small(algorithm, **own)
        first = weights(model)
        assert np.abs(weights(model.learn(32)) - first).max() > 1e-3
        return model

    replayed, eager = trained("replay"), trained("eager")
    np.testing.assert_allclose(weights(replayed), weights(eager), atol=2e-5)
    assert {piece.backend for piece in replayed.backend_report().pieces.values()} == {"replay"}
    assert max(piece.recordings for piece in replayed.backend_report().pieces.values()) <= 3


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, PPO, A2C])
def test_layer_norm_follows_every_hidden_layer(algorithm):
    make = twins.small if algorithm in (PPO, A2C) else small
    policy = make(algorithm, policy_kwargs=dict(net_arch=[8, 6], layer_norm=True)).policy
    mlps = [module for module in policy.modules() if isinstance(module, nn.Sequential)]
    assert len(mlps) >= 2
    for mlp in mlps:
        layers = list(mlp)
        before = [layers[i - 1] for i, layer in enumerate(layers) if isinstance(layer, nn.LayerNorm)]
        assert [linear.out_features for linear in before] == [8, 6]


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, SAC])
def test_discrete_probabilities_are_a_softmax_over_the_allowed_actions(algorithm):
    policy = small(algorithm, drifts(VECTOR, spaces.Discrete(3, start=5)), backend="eager").policy
    scramble(policy)
    obs = random_batch().observations
    with torch.no_grad():
        logits = policy.actor.log_probs(obs) if algorithm is SAC else policy.online(obs)
    weights = (logits.mean(1) if algorithm is QRDQN else logits).exp().numpy() * [1, 0, 1]
    expected = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(policy.action_probability(obs.numpy(), action_masks=[1, 0, 1]), expected, atol=1e-6)
    last = policy.action_probability(obs.numpy(), np.full(6, 7), action_masks=[1, 0, 1])
    np.testing.assert_allclose(last[:, 0], expected[:, 2], atol=1e-6)


@pytest.mark.parametrize("use_sde", [False, True])
def test_sacs_density_adds_up_to_one_over_the_actions(use_sde):
    env, options = drifts(VECTOR, spaces.Box(-2, 6, (1,), np.float32)), {"log_std_init": -1}
    policy = small(SAC, env, backend="eager", use_sde=use_sde, policy_kwargs=options).policy
    actions = np.linspace(-2, 6, 4001, dtype=np.float32)[1:-1, None]
    density = policy.action_probability(np.ones((len(actions), 3), np.float32), actions)
    assert density.sum() * 8 / 4000 == pytest.approx(1, abs=0.01)

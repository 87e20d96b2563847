"""The `mlagents` variant in `learn`, and its options one at a time."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Independent, MultivariateNormal, Normal

from canter import A2C, PPO, MaskablePPO, RecurrentPPO
from canter.export.agent import Agent
from canter.foreign import NotInPeerError, write_model
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.mlagents import MLAgentsPolicy, MLAgentsRecurrentPolicy
from canter.ppo.variants import preset
from tests.ppo.test_variant_formulas import VALUES, scripted
from tests.ppo.test_variants import IMAGE, WIDE, Masked, eager, pushing
from tests.training.twins import VECTOR, drifts, logged, reloaded, weights

BRANCHES = spaces.MultiDiscrete([3, 2], start=[1, -1])
HYBRID = spaces.Tuple([WIDE, BRANCHES])
SMALL = dict(variant="mlagents", n_steps=8, batch_size=6, seed=0, backend="eager", policy_kwargs=dict(hidden_units=4))


@pytest.mark.parametrize("seen", [VECTOR, IMAGE])
def test_a_model_has_the_preset_and_keeps_it_in_its_file(seen):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = PPO("MlpPolicy", drifts(seen, WIDE, 4), variant="mlagents", device="cpu")
    plain = {key: value for key, value in preset("mlagents", "atari").items() if not str(value).startswith("lin_")}
    plain |= dict(n_steps=2560, policy_head_gain="default", value_head_gain="default")
    for each in (model, reloaded(model)):
        assert type(each.policy) is MLAgentsPolicy and each.policy.normalize
        assert {key: getattr(each, key) for key in plain} == plain
        ends = [getattr(each, name)(left) for name in ("lr_schedule", "clip_range", "ent_coef") for left in (1, 0)]
        assert ends == [3e-4, 1e-10, 0.2, 0.1, 5e-3, 1e-5]


def test_the_networks_follow_the_policys_name_and_give_way_to_other_choices():
    assert type(RecurrentPPO("MlpLstmPolicy", drifts(), **SMALL).learn(16).policy) is MLAgentsRecurrentPolicy
    assert type(MaskablePPO("MlpPolicy", Masked(), **SMALL).learn(8).policy) is MLAgentsPolicy
    choices = [dict(policy_kwargs=dict(net_arch=[4])), dict(use_sde=True), dict(policy=ActorCriticPolicy)]
    for own in choices:
        arguments = dict(policy="MlpPolicy", env=drifts(VECTOR, WIDE), n_steps=8, batch_size=8) | own
        model = PPO(**arguments, variant="mlagents")
        assert (type(model.policy), model.networks, model.action_bounds) == (
            ActorCriticPolicy,
            "default",
            "clip3_rescale",
        )
        with pytest.raises(ValueError, match='networks="mlagents" cannot take effect'):
            PPO(**arguments, networks="mlagents")
    with pytest.raises(TypeError, match=r"hidden_units, for .* has no net_arch"):
        PPO("MlpPolicy", drifts(), variant="mlagents", policy_kwargs=dict(hidden_units=4, net_arch=[4]))
    with pytest.raises(AttributeError, match="only to a new model"):
        reloaded(model, networks="mlagents")


@pytest.mark.parametrize("seen", [VECTOR, spaces.Dict(v=VECTOR, c=spaces.Discrete(3))])
@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_learning_tells_the_normaliser_of_each_observation_once(algorithm, seen):
    env, options = drifts(seen), dict(policy_kwargs=dict(normalize=True, hidden_units=4), n_steps=80, backend="eager")
    model = algorithm(MLAgentsPolicy, env, **options, **dict(batch_size=160, n_epochs=1) if algorithm is PPO else {})
    rows = model.learn(160).rollout_buffer.observations
    normalizer = model.policy.vf_features_extractor.sensors[-1 if seen is VECTOR else list(seen).index("v")][1]
    assert int(normalizer.count) == 161
    np.testing.assert_allclose(normalizer.mean, (rows if seen is VECTOR else rows["v"]).sum(0) / 161, atol=1e-6)


@pytest.mark.parametrize("again", [{}, dict(recompute_advantage=True, n_epochs=3)], ids=["once", "recomputed"])
def test_a_horizon_cuts_advantages_short(again):
    buffer = scripted(time_horizon=1, **again).learn(6).rollout_buffer
    one_step = [1 + 0.9 * 0.4 - 0.5, 0.9 * 2 - 0.4, 2 + 0.9 * 0.2 - 1, -1.2, 0.5 + 0.9 * 0.6 + 0.3, 1 + 0.9 * 0.7 - 0.6]
    assert buffer.advantages.ravel() == pytest.approx(one_step, abs=1e-6)
    assert buffer.returns.ravel() == pytest.approx(np.add(one_step, VALUES[:6]), abs=1e-6)
    assert buffer.episode_starts.ravel().tolist() == [1, 0, 1, 0, 1, 0] and buffer.rewards[0, 0] == 1


def test_a_horizon_counts_from_each_episodes_start():
    model = eager(time_horizon=2, truncation="terminal", n_steps=16, gamma=0.5, gae_lambda=1)
    buffer, checked = model.learn(32).rollout_buffer, 0
    values, returns = (column.reshape(2, 16) for column in (buffer.values, buffer.returns))
    for env, (starts, rewards) in enumerate(zip(buffer.episode_starts.T, buffer.rewards.T)):
        for row in np.flatnonzero(starts[:-2] * (1 - starts[1:-1]) * (1 - starts[2:])):
            assert returns[env, row] == pytest.approx(
                rewards[row] + rewards[row + 1] / 2 + values[env, row + 2] / 4, 1e-4
            )
            checked += row % 2
    assert checked


def test_advantages_are_standardised_once_for_the_rollout():
    seen = []

    class Watching(PPO):
        def _policy_and_value_losses(self, batch, evaluation, hyper):
            loss = super()._policy_and_value_losses(batch, evaluation, hyper)
            seen.append((batch.advantages.numpy().copy(), float(loss.statistics[0])))
            return loss

    eager(Watching, advantage_scope="rollout", advantage_std_ddof=0, learning_rate=0, n_epochs=1).learn(16)
    whole = np.concatenate([advantages for advantages, _ in seen])
    assert (whole.mean(), whole.std()) == pytest.approx((0, 1), abs=1e-6)
    for advantages, loss in seen:
        assert loss == pytest.approx(-advantages.mean(), abs=1e-6) and abs(loss) > 1e-3


def by_entry(policy, space, observations, actions):
    """Log-probabilities and entropies, from the heads alone."""
    outputs = policy.action_net(policy.mlp_extractor.forward_actor(observations))
    if isinstance(space, spaces.MultiBinary):
        on = outputs.sigmoid()
        return torch.where(actions > 0, on, 1 - on).log(), -(on * on.log() + (1 - on) * (1 - on).log()).sum(1)
    terms, entropy = [], 0
    if space is not BRANCHES:
        normal = Normal(outputs[:, :2], policy.log_std.exp())
        terms, entropy = [normal.log_prob(actions[:, :2])], normal.entropy().mean(1)
    if space is not WIDE:
        for logits, column, start in zip(outputs[:, -5:].split([3, 2], 1), actions[:, -2:].T, [1, -1]):
            logs = logits.log_softmax(1)
            terms.append(logs.gather(1, column.long()[:, None] - start))
            entropy = entropy - (logs.exp() * logs).sum(1)
    return torch.cat(terms, 1), entropy


@pytest.mark.parametrize(
    ("space", "more"),
    [
        (WIDE, {}),
        (WIDE, dict(dist_fn=lambda pair: Independent(Normal(*pair), 1))),
        (BRANCHES, {}),
        (spaces.MultiBinary(3), {}),
        (HYBRID, {}),
    ],
)
def test_each_entry_has_its_own_clipped_ratio_and_continuous_entropies_are_averaged(space, more):
    options = dict(ratio="per_entry", entropy_reduction="mean_continuous", normalize_advantage=False, clip_range=0.05)
    model = eager(
        env=drifts(VECTOR, space), learning_rate=0.05, batch_size=16, n_epochs=1, policy_kwargs=more, **options
    )
    before = copy.deepcopy(model.policy)
    buffer = model.learn(16).rollout_buffer
    taken = space, torch.tensor(buffer.observations), torch.tensor(buffer.actions).float()
    with torch.no_grad():
        old, (new, entropy) = by_entry(before, *taken)[0], by_entry(model.policy, *taken)
    np.testing.assert_allclose(buffer.log_probs, old, atol=1e-6)
    model.train()
    ratio, advantages = (new - old).exp(), torch.tensor(buffer.advantages)
    expected = {
        "train/policy_gradient_loss": -torch.minimum(ratio * advantages, ratio.clamp(0.95, 1.05) * advantages).mean(),
        "train/clip_fraction": ((ratio - 1).abs() > 0.05).float().mean(),
        "train/approx_kl": (ratio - 1 - ratio.log()).sum(1).mean(),
        "train/entropy_loss": -entropy.mean(),
    }
    expected = {key: float(value) for key, value in expected.items()}
    assert 0 < expected["train/clip_fraction"] < 1
    assert {key: logged(model)[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_squashed_gsde_has_entries_too():
    model = pushing(ratio="per_entry", use_sde=True, learning_rate=0, policy_kwargs=dict(squash_output=True)).learn(16)
    assert model.rollout_buffer.log_probs.shape == (16, 2) and logged(model)["train/approx_kl"] < 1e-6


def test_a_likelihood_that_is_no_sum_of_entries_is_refused():
    class Tempered(ActorCriticPolicy):
        def evaluate_actions(self, obs, actions):
            values, log_prob, entropy = super().evaluate_actions(obs, actions)
            return values, log_prob / 2, entropy

    with pytest.raises(ValueError, match="the sum of its action_dist's entries"):
        pushing(policy=Tempered, ratio="per_entry").learn(16)
    joint = dict(dist_fn=lambda pair: MultivariateNormal(pair[0], torch.diag_embed(pair[1])))
    with pytest.raises(ValueError, match="needs independent entries"):
        pushing(policy_kwargs=joint, ratio="per_entry").learn(16)


def test_the_variant_replays_as_it_runs_eagerly():
    replayed, reference = (
        PPO("MlpPolicy", drifts(VECTOR, HYBRID), **SMALL | dict(backend=backend, time_horizon=2)).learn(48)
        for backend in ("replay", "eager")
    )
    np.testing.assert_allclose(weights(replayed), weights(reference), atol=2e-6)
    assert {piece.recordings for piece in replayed.backend_report().pieces.values()} == {1}


@pytest.mark.parametrize("space", [WIDE, HYBRID])
def test_three_deviations_are_stretched_to_the_box_wherever_actions_are_taken(space):
    model, seen = eager(env=drifts(VECTOR, space), action_bounds="clip3_rescale"), np.zeros((1, 3), np.float32)
    model.policy.action_net.bias.data[:2] = torch.tensor([1.5, -4])
    model.policy.save(file := io.BytesIO())
    policies = model.policy, reloaded(model).policy, ActorCriticPolicy.load(io.BytesIO(file.getvalue()))
    found = [policy.predict(seen, deterministic=True)[0] for policy in policies]
    found.append(Agent(model.policy, VECTOR, None).requires_grad_(False)(torch.tensor(seen)))
    for actions in found:
        assert (actions if space is WIDE else actions[0]).tolist() == [[0.375, -3]]
        assert space is WIDE or actions[1].tolist() == [[1, -1]]
    action = np.float32([0.375, -1])
    density = model.action_probability(seen[0], action if space is WIDE else (action, np.array([1, 0])))
    expected = np.exp(-8) / (2 * np.pi) * (3 / 0.25) * (3 / 2) / (1 if space is WIDE else 6)
    assert density == pytest.approx(expected, 1e-4)
    model.action_bounds = "clip"
    assert np.ravel(model.predict(seen, deterministic=True)[0][0]).tolist() == [0.5, -3]


def test_stable_baselines3_cannot_have_the_networks_or_the_bounds(tmp_path):
    with pytest.raises(NotInPeerError, match="clip3_rescale"):
        write_model(eager(env=drifts(VECTOR, spaces.Box(-1, 1, (2,))), action_bounds="clip3_rescale"), tmp_path / "a")
    with pytest.raises(NotInPeerError, match="MLAgentsPolicy"):
        write_model(PPO("MlpPolicy", drifts(), 0.1, 8, 8, networks="mlagents"), tmp_path / "b")

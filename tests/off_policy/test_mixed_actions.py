"""SAC on branched and hybrid actions, against sums over every joint action."""

import itertools
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import SAC, TQC
from canter.common.env_util import make_vec_env
from canter.data import Collector
from canter.data.samples import Transitions
from tests.off_policy.small import hyper_of, scramble, small
from tests.training.twins import CHOICE, PUSH, VECTOR, Drift, drifts, reloaded, weights

BRANCHES = spaces.MultiDiscrete([2, 3], start=[4, -1])
WIDE = spaces.Box(np.float32([0, -8]), np.float32([4, -6]))
HYBRID = spaces.Tuple([WIDE, BRANCHES])
CHOICES_FIRST = spaces.Dict({"a": BRANCHES, "b": WIDE})
MASKS = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 0, 1], [1, 1, 0, 0, 1], [1, 0, 0, 1, 1]], dtype=torch.bool)
COEFFICIENTS = torch.tensor([0.3, 0.7, 1.9])


def eager(space, **options):
    return small(SAC, drifts(VECTOR, space, n_envs=1), backend="eager", **options)


class Fenced(Drift):
    def action_masks(self):
        return MASKS[self.left % 4].numpy()

    def step(self, action):
        first, second = action[1] if isinstance(action, tuple) else action
        assert self.action_space.contains(action) and self.action_masks()[[first - 4, second + 3]].all()
        return super().step(action)


def soft_values(model, critic, obs, masks, pushes):
    """Each state's value and the log-probabilities of its parts, one state and one joint action at a time."""
    rows, has_box = [], pushes is not None
    for row, state in enumerate(obs.split(1)):
        heads = model.policy.heads(state)
        exps = (heads.logits[0].exp() * masks[row]).split([2, 3])
        probs = [part / part.sum() for part in exps]
        logs = [sum(p * p.log() for p in part if p > 0) for part in probs]
        expected = torch.zeros(2)
        for first, second in itertools.product(range(2), range(3)):
            parts = [torch.tensor([2, -7]) + torch.tensor([2, 1]) * pushes[row]] if has_box else []
            parts.insert(model.action_space == HYBRID, torch.tensor([first + 4.0, second - 1.0]))
            expected += probs[0][first] * probs[1][second] * torch.cat(critic(state, torch.cat(parts)[None]))[:, 0]
        value = expected.min() - (COEFFICIENTS[1] * logs[0] + COEFFICIENTS[2] * logs[1]) / 2
        if has_box:
            gaussian = torch.distributions.Normal(heads.mean[0], heads.std[0])
            logs.insert(0, (gaussian.log_prob(pushes[row].atanh()) - (1 - pushes[row] ** 2).log()).sum())
            value -= COEFFICIENTS[0] * logs[0]
        rows.append(torch.stack([value, *logs]))
    return torch.stack(rows)[:, :1], torch.stack(rows)[:, 1:]


@pytest.mark.parametrize("space", [BRANCHES, HYBRID, CHOICES_FIRST])
@torch.no_grad()
def test_losses_are_those_worked_out_action_by_action(space):
    model, has_box = eager(space), space is not BRANCHES
    scramble(model.actor.latent_pi, model.critic, model.critic_target)
    own = COEFFICIENTS[not has_box :]
    model.log_ent_coef.copy_(own.log())
    hyper, (obs, following) = hyper_of(model, ent_coef=own), 0.5 * torch.randn(2, 4, 3)
    dones, rewards = torch.tensor([[0.0], [1], [0], [0]]), torch.randn(4, 1)
    batch = Transitions(obs, None, following, dones, rewards, 0.9, action_masks=MASKS, next_action_masks=MASKS.flip(0))

    choice = model.choose(obs, MASKS)
    values, logs = soft_values(model, model.critic, obs, MASKS, choice.actions)
    assert torch.allclose(model.actor_loss(batch, choice, hyper), -values, atol=2e-3)
    allowed = torch.tensor([[2, 3], [1, 2], [2, 1], [1, 2]])
    wanted = torch.cat([torch.full((4, int(has_box)), -2.0), 0.5 * allowed.log()], dim=1)
    assert torch.allclose(model.ent_coef_loss(batch, choice, hyper), -own.log() * (logs + wanted), atol=5e-3)

    torch.manual_seed(1)
    pushes = model.choose(following, MASKS.flip(0)).actions
    torch.manual_seed(1)
    values = soft_values(model, model.critic_target, following, MASKS.flip(0), pushes)[0]
    assert torch.allclose(model.compute_target(batch, hyper), rewards + 0.9 * (1 - dones) * values, atol=2e-3)


def test_an_action_is_worth_the_mean_of_its_options():
    critic, obs = eager(HYBRID).critic, torch.randn(1, 3)
    table = critic.qf1(torch.cat([obs, torch.tensor([[0.5, -0.25]])], dim=1))[0]
    assert critic(obs, torch.tensor([[3, -7.25, 5, 0]]))[1].item() == pytest.approx((table[1] + table[3]).item() / 2)


@pytest.mark.parametrize(
    ("space", "given", "targets"),
    [
        (BRANCHES, "auto", [0.25 * math.log(2), 0.25 * math.log(3)]),
        (BRANCHES, 0.1, [0.1, 0.1]),
        (HYBRID, -7.0, [-7.0, 0.25 * math.log(2), 0.25 * math.log(3)]),
    ],
)
def test_target_entropies(space, given, targets):
    model = eager(space, target_entropy=given)
    model.branch_entropy_share = 0.25
    hyper = hyper_of(model)
    found = model.actor.layout.target_entropies(hyper.target_entropy, hyper.branch_entropy_share, None)
    assert found.tolist() == pytest.approx(targets)


def test_masked_hybrid_training_replays_as_it_runs_eagerly_and_can_be_saved():
    def trained(backend):
        env = make_vec_env(lambda: Fenced(VECTOR, HYBRID), 2)
        return small(SAC, env, use_masking=True, backend=backend, n_steps=2, prioritized_replay=True).learn(40)

    model, twin = trained("replay"), trained("eager")
    assert np.allclose(weights(model), weights(twin), atol=1e-5)
    assert {name: piece.backend for name, piece in model.backend_report().pieces.items()}.items() >= {
        ("act", "replay"),
        ("update", "replay"),
    }
    taken = np.array([np.hstack(action) for action in model.env.get_attr("actions")[1]])
    assert np.allclose(model.replay_buffer.actions[:20, 1], taken)

    loaded, obs = reloaded(twin, backend="eager"), np.ones(3, np.float32)
    assert loaded.log_ent_coef.shape == (3,) and loaded.log_ent_coef.equal(twin.log_ent_coef)
    (push, choices), _ = loaded.predict(obs, deterministic=True, action_masks=[1, 0, 0, 1, 0])
    mean = twin.policy.heads(torch.ones(1, 3)).mean[0].tanh().detach().numpy()
    assert np.allclose(push, [2, -7] + [2, 1] * mean, atol=1e-6) and choices.tolist() == [4, 0]


def test_branches_train_with_a_fixed_coefficient_and_with_a_predict_of_the_users():
    class Asked(SAC):
        def predict(self, *args, **kwargs):
            return super().predict(*args, **kwargs)

    for space in (BRANCHES, HYBRID):
        model = small(Asked, Fenced(VECTOR, space), use_masking=True, ent_coef=0.25, backend="eager").learn(12)
        assert model.logger.name_to_value["train/branch_ent_coef"] == 0.25
        assert np.allclose(model.replay_buffer.actions[:12, 0], [*map(np.hstack, model.env.get_attr("actions")[0])])


@pytest.mark.parametrize("how", [{}, {"random": True}])
def test_a_collector_stores_hybrid_actions_as_learn_does(how):
    model = eager(HYBRID)
    Collector(model, model.env, model.replay_buffer, exploration_noise=True).collect(
        6, reset_before_collect=True, **how
    )
    taken = np.array([np.hstack(action) for action in model.env.get_attr("actions")[0]])
    assert np.allclose(model.replay_buffer.actions[:6, 0], taken)


def test_reward_strength_is_the_same_as_larger_rewards():
    def tripled(env):
        return gym.wrappers.TransformReward(env, lambda reward: 3 * reward)

    model = small(SAC, Drift(VECTOR, PUSH), backend="eager")
    model.reward_strength = 3
    model.learn(14)
    twin = small(SAC, tripled(Drift(VECTOR, PUSH)), backend="eager").learn(14)
    assert model.logger.name_to_value["train/critic_loss"] == pytest.approx(
        twin.logger.name_to_value["train/critic_loss"]
    )


@pytest.mark.parametrize(("space", "options"), [(PUSH, {}), (PUSH, {"use_sde": True}), (CHOICE, {})])
def test_heads_are_the_parameters_of_the_distribution(space, options):
    policy, obs = eager(space, **options).policy, torch.randn(2, 3)
    heads, inner = policy.heads(obs), policy.action_distribution(obs).distribution
    if space is CHOICE:
        assert torch.allclose(heads.logits.softmax(1), inner.probs)
    else:
        assert torch.allclose(heads.mean, inner.mean) and torch.allclose(heads.std, inner.stddev)


@pytest.mark.parametrize(
    ("algorithm", "space", "options", "error", "message"),
    [
        (TQC, HYBRID, {}, AssertionError, "supports actions"),
        (SAC, spaces.MultiBinary(2), {}, AssertionError, "supports actions"),
        (SAC, spaces.Tuple([PUSH]), {"use_masking": True}, ValueError, "use_masking"),
        (SAC, HYBRID, {"use_sde": True}, ValueError, "gSDE"),
    ],
)
def test_what_cannot_be_done_is_refused(algorithm, space, options, error, message):
    with pytest.raises(error, match=message):
        small(algorithm, drifts(VECTOR, space), **options)

import copy
import math
import pickle

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from canter.common.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    DiagGaussianDistribution,
    MultiCategoricalDistribution,
    StateDependentNoiseDistribution,
    kl_divergence,
    make_proba_distribution,
)
from canter.common.policies import ActorCriticPolicy

VECTOR = spaces.Box(-1, 1, (2,))
ROWS = 40_000


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def gsde_policy():
    return ActorCriticPolicy(VECTOR, VECTOR, lambda _: 1e-3, net_arch=[4], use_sde=True)


def frequencies(actions, values):
    return [(actions == value).float().mean().item() for value in values]


def test_discrete_samples_follow_their_probabilities():
    logits = torch.tensor([0.1, 0.0, 0.6, 0.3]).log().repeat(ROWS, 1)
    single = CategoricalDistribution(4, start=-2).actions_from_params(logits)
    assert frequencies(single, [-2, -1, 0, 1]) == pytest.approx([0.1, 0, 0.6, 0.3], abs=0.01)
    assert not (single == -1).any()
    pairs = MultiCategoricalDistribution([2, 2], start=[3, 7]).actions_from_params(logits)
    assert frequencies(pairs[:, 0], [3]) + frequencies(pairs[:, 1], [7]) == pytest.approx([1, 2 / 3], abs=0.01)
    switches = BernoulliDistribution(4).actions_from_params(logits)
    assert switches.mean(0).tolist() == pytest.approx([0.1 / 1.1, 0, 0.6 / 1.6, 0.3 / 1.3], abs=0.01)


def test_a_subclass_may_put_another_family_in_place_of_the_gaussian():
    class Laplace(DiagGaussianDistribution):
        def proba_distribution(self, mean_actions, log_std):
            self.distribution = torch.distributions.Laplace(mean_actions, log_std.exp())
            return self

    samples = Laplace(1).actions_from_params(torch.zeros(ROWS, 1), torch.zeros(1))
    assert samples.var().item() == pytest.approx(2, rel=0.05)


def test_divergence_of_mixed_actions_adds_up_the_parts():
    family = make_proba_distribution(spaces.Tuple([spaces.Discrete(2), VECTOR]))
    p = family.proba_distribution(torch.zeros(1, 4), torch.zeros(2)).snapshot()
    q = family.proba_distribution(torch.tensor([[0, math.log(3), 1, 2]]), torch.zeros(2))
    assert kl_divergence(p, q).tolist() == pytest.approx([0.5 * math.log(4 / 3) + 0.5 + 2])


def test_divergence_refuses_different_families_and_supports():
    with pytest.raises(AssertionError, match="same type"):
        kl_divergence(CategoricalDistribution(2), BernoulliDistribution(2))
    with pytest.raises(AssertionError, match="same input space"):
        kl_divergence(CategoricalDistribution(2), CategoricalDistribution(2, start=1))


@pytest.mark.parametrize("space", [VECTOR, spaces.Discrete(3), spaces.Dict(a=VECTOR, b=spaces.Discrete(2))])
def test_a_distribution_from_a_policy_outlives_the_next_call(space):
    policy, obs = ActorCriticPolicy(VECTOR, space, lambda _: 1e-3, ortho_init=False), torch.rand(3, 2)
    actions, _, log_prob = policy(obs)
    first = policy.get_distribution(obs)
    second = policy.get_distribution(obs + 5)
    assert_close(first.log_prob(actions), log_prob)
    assert not torch.allclose(second.log_prob(actions), log_prob)


def test_gsde_weights_are_redrawn_in_place_and_last_until_then():
    policy, obs = gsde_policy(), torch.ones(3, 2)
    policy.reset_noise(3)
    shared, each, actions = policy.action_dist.exploration_mat, policy.action_dist.exploration_matrices, policy(obs)[0]
    assert len(actions[:, 0].unique()) == 3
    assert_close(policy(obs)[0], actions)
    policy.log_std.data.fill_(-1)
    policy.reset_noise(3)
    assert policy.action_dist.exploration_mat is shared and policy.action_dist.exploration_matrices is each
    assert not torch.allclose(policy(obs)[0], actions)
    assert_close(policy.action_dist.weights_dist.scale, torch.full((4, 2), math.exp(-1)))


def test_gsde_weights_drawn_in_inference_mode_can_be_redrawn_outside_it():
    policy = gsde_policy()
    with torch.inference_mode():
        policy.reset_noise(3)
    policy.reset_noise(3)
    assert not policy.action_dist.exploration_matrices.is_inference()


def test_gsde_weights_follow_the_policys_dtype_and_device():
    policy = gsde_policy().double()
    assert policy.action_dist.exploration_mat.dtype == torch.float64
    assert policy.to("meta").action_dist.exploration_matrices.is_meta and policy.device.type == "meta"


def test_gsde_weights_drawn_with_gradients_are_differentiable_and_can_be_copied():
    family = StateDependentNoiseDistribution(2)
    _, log_std = family.proba_distribution_net(3)
    family.sample_weights(log_std)
    weights = family.exploration_mat
    for twin in copy.deepcopy(family), pickle.loads(pickle.dumps(family)):
        assert_close(twin.exploration_mat, weights)
        assert twin.exploration_mat.data_ptr() != weights.data_ptr()
    weights.sum().backward()
    assert_close(log_std.grad, weights)  # the derivative of exp(s) * noise is itself

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from canter.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.common.torch_layers import FlattenExtractor

VECTOR, WIDE = spaces.Box(-1, 1, (2,)), spaces.Box(-9, 9, (2,))
PROBE = np.random.default_rng(0).uniform(-1, 1, (1100, 2)).astype(np.float32)


def policy_for(space=VECTOR, cls=ActorCriticPolicy, **options):
    torch.manual_seed(0)
    return cls(space, WIDE, lambda _: 1e-3, net_arch=[8], ortho_init=False, **options)


def means(policy, obs):
    return policy(torch.tensor(obs), deterministic=True)[0].detach().numpy()


def sizes_run(policy, rows, deterministic=True):
    """The batch sizes that reach the policy's runtime."""
    sizes, runtime = [], policy._runtime

    class Spy:
        def step(self, name, function):
            def run(batch, *args, **kwargs):
                sizes.append(len(batch))
                return runtime.step(name, function)(batch, *args, **kwargs)

            return run

    policy._runtime = Spy()
    actions, _ = policy.predict(PROBE[:rows], deterministic=deterministic)
    policy._runtime = runtime
    if deterministic:
        np.testing.assert_allclose(actions, means(policy, PROBE[:rows]), atol=1e-5)
    return sizes


@pytest.mark.parametrize("rows, sizes", [(1, [1]), (3, [4]), (8, [8]), (1100, [1024, 128])])
def test_a_stock_policy_runs_on_powers_of_two(rows, sizes):
    assert sizes_run(policy_for(), rows) == sizes


def test_anything_that_might_notice_padding_gets_the_exact_batch():
    class Centred(FlattenExtractor):
        def forward(self, observations):
            return observations - observations.mean(dim=0)

    class Subclass(ActorCriticPolicy):
        pass

    hooked, patched, softmax = policy_for(), policy_for(), policy_for()
    hooked.action_net.register_forward_hook(lambda module, args, out: out - out.mean())
    patched.mlp_extractor.forward_actor = lambda x: x.repeat(1, 4) - x.mean()
    softmax.mlp_extractor.policy_net[1] = nn.Softmax(dim=0)
    for policy in hooked, patched, softmax, policy_for(features_extractor_class=Centred), policy_for(cls=Subclass):
        assert sizes_run(policy, 3) == [3]
    assert sizes_run(policy_for(use_sde=True), 3, deterministic=False) == [3]
    assert sizes_run(policy_for(use_sde=True), 3) == [4]


def test_threads_get_their_own_answers():
    policy = policy_for()
    expected = means(policy, PROBE[:200])
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda obs: policy.predict(obs, deterministic=True)[0], PROBE[:200]))
    np.testing.assert_allclose(actions, expected, atol=1e-5)


def test_lists_tensors_and_reversed_views_are_observations_and_state_is_handed_back():
    policy, state = policy_for(), (np.zeros(1),)
    expected = means(policy, PROBE[:1])[0]
    for obs in PROBE[0].tolist(), torch.tensor(PROBE[0]), PROBE[0, ::-1].copy()[::-1]:
        action, same = policy.predict(obs, state, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-6)
        assert same is state


def test_an_image_may_have_its_channels_last():
    space = spaces.Box(0, 255, (3, 36, 40), np.uint8, seed=0)
    policy, image = policy_for(space, ActorCriticCnnPolicy), space.sample()
    action, _ = policy.predict(image.transpose(1, 2, 0), deterministic=True)
    np.testing.assert_allclose(action, means(policy, image[None])[0], atol=1e-5)
    assert not policy.is_vectorized_observation(image.transpose(1, 2, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_overridden_obs_to_tensor_is_used(dtype):
    class FromText(ActorCriticPolicy):
        def obs_to_tensor(self, observation):
            return torch.tensor([[float(word) for word in observation.split()]], dtype=dtype), False

    policy = policy_for(cls=FromText)
    expected = means(policy, np.float32([[0.5, -1]]))[0]
    np.testing.assert_allclose(policy.predict("0.5 -1", deterministic=True)[0], expected, atol=1e-6)


PAIR = spaces.Dict(a=VECTOR, b=spaces.Discrete(2))


@pytest.mark.parametrize(
    "space, obs, error, message",
    [
        (VECTOR, np.zeros(3), ValueError, "Unexpected observation shape"),
        (VECTOR, (np.zeros(2), {}), ValueError, "mixing Gym API"),
        (VECTOR, {"a": np.zeros(2)}, AssertionError, "is a dict"),
        (VECTOR, None, TypeError, "must be numbers"),
        (VECTOR, np.full(2, np.nan), ValueError, "Normal"),
        (PAIR, {"a": np.zeros(2)}, ValueError, r"lacks obs\['b'\]"),
        (PAIR, {"a": np.zeros(3), "b": 0}, ValueError, r"obs\['a'\]: Unexpected"),
        (PAIR, {"a": np.zeros((3, 2)), "b": 0}, ValueError, "same number of rows"),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0, 1, 1), ValueError, "has 3 parts"),
    ],
)
def test_a_bad_observation_is_explained(space, obs, error, message):
    policy = policy_for(space, ActorCriticPolicy if space is VECTOR else MultiInputActorCriticPolicy)
    with pytest.raises(error, match=message):
        policy.predict(obs)

"""Three whole iterations, from acting to the optimizer's state and the logs, beside Stable-Baselines3's."""

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike as PeerRMSprop

from canter import A2C
from canter.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from tests.training.twins import BACKENDS, PUSH, assert_alike, learn_alike, small, twins, weights

CASES = {
    "discrete": dict(ent_coef=0.02, vf_coef=0.8, rms_prop_eps=1e-3, learning_rate=lambda p: 1e-3 + 0.01 * p),
    "normalised environment": dict(normalize=True, gae_lambda=0.8),
    "box, Adam": dict(action_space=PUSH, use_rms_prop=False, normalize_advantage=True, ent_coef=0.02),
    "multi-discrete": dict(action_space=spaces.MultiDiscrete([2, 3]), ent_coef=0.02),
    "multi-binary": dict(action_space=spaces.MultiBinary(3), ent_coef=0.02),
    "gSDE": dict(action_space=PUSH, use_sde=True, ent_coef=0.02),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_training_equals_the_peers(case, backend):
    ours, peer = twins(A2C, backend=backend, **CASES[case])
    before = weights(ours)
    learn_alike(ours, peer)
    assert_alike(ours, peer, atol=1e-5)
    assert np.abs(weights(ours) - before).max() > 5e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensorflow_style_rmsprop_trains_as_the_peers_does(backend):
    ours, peer = twins(A2C, backend=backend, learning_rate=0.1)
    for model, cls in [(ours, RMSpropTFLike), (peer, PeerRMSprop)]:
        model.policy.optimizer = cls(model.policy.parameters(), eps=1e-5)
    learn_alike(ours, peer)
    assert_alike(ours, peer)


def test_optimizer_kwargs_reach_the_default_rmsprop():
    model = small(A2C, rms_prop_eps=1e-3, policy_kwargs=dict(optimizer_kwargs=dict(momentum=0.5)))
    defaults = model.policy.optimizer.defaults
    assert (defaults["eps"], defaults["momentum"], defaults["alpha"]) == (1e-3, 0.5, 0.99)

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from sb3_contrib.common import envs as contrib
from stable_baselines3.common import envs as peer

from canter.common import envs as ours
from tests.envs.samples import assert_close


@pytest.mark.parametrize("name", ours.__all__)
def test_spaces_are_the_peers_and_gymnasium_approves(name):
    env, reference = getattr(ours, name)(), getattr(contrib if name in contrib.__all__ else peer, name)()
    assert (env.observation_space, env.action_space) == (reference.observation_space, reference.action_space)
    env.spec = None
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("env", [ours.IdentityEnv(9), ours.IdentityEnvBox(), ours.IdentityEnvMultiDiscrete(9)])
def test_only_repeating_the_observation_pays(env):
    observation, _ = env.reset(seed=0)
    observation, reward, *_ = env.step(observation)
    assert (reward, env.step(observation + 1)[1]) == (1, 0)


@pytest.mark.parametrize("option", ["continuous", "discrete_obs_space", "image_obs_space", "channel_first"])
def test_bits_flip_as_the_peers_do(option):
    env, reference = ours.BitFlippingEnv(3, **{option: True}), peer.BitFlippingEnv(3, **{option: True})
    env.reset(seed=0)
    env.action_space.seed(0)
    reference.state = env.state.copy()
    for _ in range(30):
        action = env.action_space.sample()
        assert_close(env.step(action), reference.step(action))


def test_the_grid_is_walked_as_the_peers_is():
    env, reference = ours.SimpleMultiObsEnv(), peer.SimpleMultiObsEnv()
    for cell, move in np.ndindex(15, 4):
        env.state = reference.state = cell
        assert (env.step(move)[1:], env.state) == (reference.step(move)[1:], reference.state)

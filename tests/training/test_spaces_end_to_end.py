"""Every kind of space and of vector environment: learning on replay, predicting, saving and loading."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common import callbacks as sb3_callbacks
from stable_baselines3.common import vec_env as sb3_vec_env

from canter import A2C, PPO
from canter.common import vec_env
from canter.common.torch_layers import BaseFeaturesExtractor
from tests.training.twins import CHOICE, PUSH, VECTOR, Drift, drifts, reloaded, small, weights

GRID = MultiDiscrete([[2, 3], [4, 2]], start=[[1, -5], [0, 7]])
PAIRS = {
    "discrete with a start": (Discrete(3, start=-7), Discrete(3, start=5)),
    "grids with a start": (GRID, GRID),
    "binary grids": (MultiBinary([2, 3]), MultiBinary([2, 2])),
    "float64 matrices": (Box(-1, 1, (2, 2), np.float64), Box(-0.5, 0.1, (2, 2), np.float64)),
    "integer boxes": (Box(-3, 3, (2,), np.int16), Box(0, 2, (2,), np.uint8)),
    "scalar boxes": (Box(-1, 1, ()), Box(-1, 1, ())),
    "half precision": (Box(-1, 1, (2,), np.float16), Box(-1, 1, (2,), np.float16)),
    "small integers": (Discrete(3, dtype=np.int8), MultiDiscrete([2, 3], dtype=np.uint8)),
    "nested, with dict actions": (
        spaces.Dict(a=spaces.Tuple([VECTOR, Discrete(2, start=1)]), b=spaces.Dict(c=GRID, d=Box(0, 1, ()))),
        spaces.Dict(push=PUSH, gear=Discrete(3, start=-1), more=spaces.Tuple([MultiBinary(2), GRID])),
    ),
    "tuples": (spaces.Tuple([CHOICE, MultiBinary(2)]), spaces.Tuple([CHOICE, Discrete(2, start=4)])),
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_space_learns_predicts_and_is_saved(name):
    observations, actions = PAIRS[name]
    policy = "MultiInputPolicy" if observations.shape is None else "MlpPolicy"
    model, eager = (small(PPO, drifts(*PAIRS[name]), policy, backend=backend) for backend in ("replay", "eager"))
    before = weights(model)
    np.testing.assert_allclose(weights(model.learn(32)), weights(eager.learn(32)), atol=2e-6)
    assert np.abs(weights(model) - before).max() > 5e-4
    assert all(action in actions for taken in model.env.get_attr("actions") for action in taken)

    loaded = reloaded(model, env=drifts(*PAIRS[name]), learning_rate=0, backend="replay")
    observation = observations.sample()
    action = loaded.predict(observation, deterministic=True)[0]
    assert action in actions
    np.testing.assert_equal(action, model.predict(observation, deterministic=True)[0])
    # With no learning, what was stored must be judged exactly as it was when it was chosen.
    assert loaded.learn(16).logger.name_to_value["train/approx_kl"] < 1e-6
    np.testing.assert_array_equal(weights(loaded), weights(model))


class Target(gym.Env):
    """Pays for gear 6 and for a push of 0.5."""

    observation_space = VECTOR
    action_space = spaces.Dict(gear=Discrete(3, start=4), push=Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.ones(3, np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action["gear"] == 6) - abs(action["push"][0] - 0.5), True, False, {}


def test_mixed_actions_reach_the_best_of_both_parts():
    model = small(PPO, vec_env.DummyVecEnv([Target] * 2), learning_rate=0.005).learn(6000)
    action = model.predict(np.ones(3, np.float32), deterministic=True)[0]
    assert action["gear"] == 6
    assert action["push"] == pytest.approx(0.5, abs=0.15)


def test_a_dict_entry_has_one_shape_when_acting_training_and_predicting():
    space, shapes = spaces.Dict(d=CHOICE, grid=GRID, bits=MultiBinary(2), scalar=Box(0, 1, ())), set()

    class Watcher(BaseFeaturesExtractor):
        def forward(self, obs):
            shapes.update((key, entry.shape[1:]) for key, entry in obs.items())
            return obs["bits"]

    options = dict(features_extractor_class=Watcher, features_extractor_kwargs=dict(features_dim=2))
    small(A2C, drifts(space), "MultiInputPolicy", policy_kwargs=options, backend="eager").learn(16).predict(
        space.sample()
    )
    assert sorted(key for key, _ in shapes) == sorted(space)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_a_gymnasium_vector_env_trains_as_a_vec_env_does(mode):
    model = small(PPO, SyncVectorEnv([Drift] * 2, autoreset_mode=mode)).learn(48)
    expected = small(PPO).learn(48)
    np.testing.assert_array_equal(weights(model), weights(expected))
    assert [episode["l"] for episode in model.ep_info_buffer] == [episode["l"] for episode in expected.ep_info_buffer]


def test_the_peers_vec_envs_train_as_ours_do():
    ours, theirs = (
        small(PPO, library.VecNormalize(drifts(library=library))).learn(48) for library in (vec_env, sb3_vec_env)
    )
    np.testing.assert_allclose(weights(ours), weights(theirs), atol=1e-6)
    assert theirs.get_vec_normalize_env() is theirs.env


def test_the_peers_callbacks_evaluate_save_and_edit(tmp_path):
    class Zeroes(sb3_callbacks.BaseCallback):
        def _on_step(self):
            self.locals["rewards"][:] = 0
            assert isinstance(self.locals["values"], torch.Tensor)
            return self.num_timesteps < 40

    evaluate = sb3_callbacks.EvalCallback(drifts(library=sb3_vec_env), eval_freq=8, n_eval_episodes=2, verbose=0)
    callbacks = [Zeroes(), evaluate, sb3_callbacks.CheckpointCallback(8, str(tmp_path))]
    model = small(PPO, drifts(library=sb3_vec_env), gamma=0).learn(100, sb3_callbacks.CallbackList(callbacks))
    assert model.num_timesteps == 40
    assert not model.rollout_buffer.rewards.any()
    assert np.isfinite(evaluate.best_mean_reward)
    assert PPO.load(tmp_path / "rl_model_32_steps").num_timesteps == 32

"""`set_env` from a callback, in the middle of an on-policy rollout."""

import numpy as np
import pytest
import torch

from canter import A2C, PPO, MaskablePPO, RecurrentPPO
from canter.common.callbacks import BaseCallback
from canter.common.vec_env import DummyVecEnv
from tests.training.test_bad_steps import Faulty
from tests.training.twins import CHOICE, PUSH, VECTOR, small


def envs(count, actions=CHOICE):
    return DummyVecEnv([lambda: Faulty(VECTOR, actions)] * count)


def steps_in(env):
    return len(env.get_attr("actions")[0])


class Moving(BaseCallback):
    def __init__(self, moves, go_on=True):
        super().__init__()
        self.moves, self.go_on = moves, go_on

    def _on_step(self):
        if self.n_calls not in self.moves:
            assert self.locals["env"] is self.model.env
            return True
        self.step = {name: self.locals[name].copy() for name in ("new_obs", "rewards", "dones")}
        self.model.set_env(self.moves[self.n_calls])
        return self.go_on


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO, RecurrentPPO])
@pytest.mark.parametrize(("at", "count", "taken"), [(3, 2, 5), (8, 2, 0), (3, 3, 8)])
def test_the_rollout_goes_on_in_the_new_environment_or_starts_again_if_that_has_another_size(
    algorithm, at, count, taken
):
    old, new = envs(2), envs(count)
    policy, options = ("MlpLstmPolicy", {"lstm_hidden_size": 4}) if algorithm is RecurrentPPO else ("MlpPolicy", {})
    model = small(algorithm, old, policy, backend="eager", n_epochs=1, policy_kwargs=options)
    model.learn(16, Moving({at: new}))
    assert (steps_in(old), steps_in(new), model._n_updates) == (at, taken, 1)
    assert model.rollout_buffer.rewards.shape == (8, count)
    assert taken == 0 or model.rollout_buffer.episode_starts[8 - taken].all()


def test_the_episodes_that_are_left_count_as_cut_short():
    model, moving = small(A2C, envs(2), backend="eager", learning_rate=0.0, gamma=0.5), Moving({1: envs(2)})
    model.learn(16, moving)
    assert not moving.step["dones"].any()
    worth = model.policy.predict_values(torch.tensor(moving.step["new_obs"])).detach().numpy().ravel()
    np.testing.assert_allclose(model.rollout_buffer.rewards[0], moving.step["rewards"] + 0.5 * worth, atol=1e-6)


def test_before_the_first_step_with_state_dependent_noise():
    class Early(BaseCallback):
        def _on_rollout_start(self):
            self.model.set_env(new)

        def _on_step(self):
            return True

    old, new = envs(2, PUSH), envs(3, PUSH)
    model = small(A2C, old, backend="eager", use_sde=True).learn(16, Early())
    assert (steps_in(old), steps_in(new), len(model.policy.action_dist.exploration_matrices)) == (0, 8, 3)


def test_training_ends_when_the_callback_says_so_or_no_rollout_is_ever_whole():
    model = small(A2C, envs(2), backend="eager").learn(99, Moving({3: envs(2)}, go_on=False))
    assert (model.num_timesteps, model._last_obs) == (6, None)
    model.learn(20, Moving({call: envs(2 + call % 2) for call in range(1, 20)}))
    assert 20 <= model.num_timesteps < 23 and model._n_updates == 0

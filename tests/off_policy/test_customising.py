"""Subclasses written against Stable-Baselines3's classes, and changes in mid-run."""

import copy
import io

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from torch import nn

from canter import DQN, QRDQN, SAC, TD3, HerReplayBuffer
from canter.common.buffers import NStepReplayBuffer, ReplayBuffer
from canter.common.callbacks import BaseCallback
from canter.common.envs import BitFlippingEnv
from canter.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from canter.common.off_policy_algorithm import OffPolicyAlgorithm
from canter.common.policies import BasePolicy
from canter.common.vec_env import VecNormalize
from canter.dqn.policies import DQNPolicy
from canter.qrdqn.policies import QRDQNPolicy
from tests.off_policy.small import small
from tests.training.twins import CHOICE, PUSH, VECTOR, drifts, logged, reloaded, weights


def eager(algorithm, env=None, **options):
    return small(algorithm, env, backend="eager", **options)


def go_on(model, steps, callback=None):
    return model.learn(steps, callback, reset_num_timesteps=False)


class Table(BasePolicy):
    """A Q-network that is none of ours, and whose actions are a column."""

    def __init__(self, observation_space, action_space, shape=(3,)):
        super().__init__(observation_space, action_space)
        self.layer, self.shape = nn.Linear(3, int(np.prod(shape))), shape

    def forward(self, obs):
        return self.layer(obs).view(-1, *self.shape)

    def _predict(self, observation, deterministic=True):
        return self(observation).view(len(observation), -1, 3).mean(1).argmax(1, keepdim=True)


class TablePolicy(DQNPolicy):
    def make_q_net(self):
        return Table(self.observation_space, self.action_space)


class QuantileTablePolicy(QRDQNPolicy):
    def make_quantile_net(self):
        return Table(self.observation_space, self.action_space, (self.n_quantiles, 3))


class BarePolicy(BasePolicy):
    def __init__(self, observation_space, action_space, lr_schedule, net_arch):
        super().__init__(observation_space, action_space)
        self.q_net, self.q_net_target = (Table(observation_space, action_space) for _ in range(2))
        self.optimizer = torch.optim.SGD(self.q_net.parameters(), lr_schedule(1))

    def _predict(self, observation, deterministic=True):
        return self.q_net._predict(observation)


@pytest.mark.parametrize(
    ("algorithm", "policy", "backend"),
    [(DQN, TablePolicy, "replay"), (QRDQN, QuantileTablePolicy, "eager"), (DQN, BarePolicy, "eager")],
)
def test_networks_and_policies_need_only_sb3s_methods(algorithm, policy, backend):
    model = small(algorithm, policy=policy, backend=backend, double_q=True, target_update_interval=4)
    before = weights(model)
    model.learn(16)
    assert not np.array_equal(weights(model), before)
    assert all(np.shape(action) == () for action in model.env.get_attr("actions")[0])


def test_a_module_that_is_no_policy_is_refused_by_name():
    with pytest.raises(TypeError, match=r"Identity is not a policy: it lacks \['predict'"):
        eager(SAC, policy=nn.Identity)


def test_an_algorithm_of_your_own_may_have_multidiscrete_actions():
    class Constant(BasePolicy):
        def __init__(self, observation_space, action_space, lr_schedule):
            super().__init__(observation_space, action_space)

        def _predict(self, observation, deterministic=False):
            return torch.ones(len(observation), 2)

    class Idle(OffPolicyAlgorithm):
        def train(self, gradient_steps, batch_size):
            pass

    env = drifts(VECTOR, spaces.MultiDiscrete([2, 3]), n_envs=1)
    model = Idle(Constant, env, 0.1, 20, learning_starts=3, sde_support=False, backend="eager")
    model._setup_model()
    assert (model.learn(6).replay_buffer.actions[3:6] == 1).all()


def test_discrete_actions_have_the_dtype_of_their_space():
    space = spaces.Discrete(3, start=5, dtype=np.int32)
    model = eager(DQN, drifts(VECTOR, space, n_envs=1)).learn(16)
    assert all(map(space.contains, model.env.get_attr("actions")[0]))


def test_a_subclass_may_use_these_names_for_itself():
    model = eager(TD3, learning_starts=0, gradient_steps=0)
    model.exploration_rate = 1.0
    buffer = model.learn(4).replay_buffer
    np.testing.assert_allclose(buffer.actions[:4, 0], model.predict(buffer.observations[:4, 0])[0], atol=1e-6)
    eager(QRDQN).n_quantiles = 7


def test_an_overridden_update_learning_rate_gets_dqns_one_optimizer():
    class Still(DQN):
        def _update_learning_rate(self, optimizer):
            optimizer.param_groups[0]["lr"] = 0.0

    model = eager(Still)
    before = model.q_net.parameters_to_vector()
    assert np.array_equal(model.learn(12).q_net.parameters_to_vector(), before)


class Switch(BaseCallback):
    def __init__(self, event, env):
        super().__init__()
        self.event, self.env = event, env

    def _switch(self, event):
        if event == self.event and self.model.num_timesteps >= 5 and self.model.env is not self.env:
            self.model.set_env(self.env)

    def _on_rollout_start(self):
        self._switch("start")

    def _on_step(self):
        self._switch("step")
        return True

    def _on_rollout_end(self):
        self._switch("end")


@pytest.mark.parametrize("event", ["start", "step", "end"])
@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_callback_may_replace_the_environment(event, n_envs):
    old, new = VecNormalize(drifts(n_envs=1)), drifts(n_envs=n_envs)
    model = eager(DQN, old, train_freq=3).learn(18, Switch(event, new))
    taken = [len(actions) for env in (old, new) for actions in env.get_attr("actions")]
    buffer = model.replay_buffer
    assert taken[0] == (5 if event == "step" else 6) and sum(taken) == model.num_timesteps
    assert np.abs(buffer.observations).max() <= 1 and np.abs(buffer.next_observations).max() <= 1
    if n_envs == 1:
        assert buffer.pos == model.num_timesteps and (buffer.dones + buffer.timeouts)[taken[0] - 1] > 0


def test_noise_that_a_callback_assigns_keeps_its_walk():
    noise = OrnsteinUhlenbeckActionNoise(np.ones(1), np.zeros(1), theta=1, dt=0.1)
    model = eager(TD3, gym.make_vec("Pendulum-v1", 2, "sync"), learning_starts=100)

    def assign(variables, _):
        if model.action_noise is None:
            model.action_noise = noise
        return True

    model.learn(8, assign)
    assert [walk.noise_prev.item() for walk in model.action_noise.noises] == pytest.approx([1 - 0.9**3] * 2)


def test_a_network_that_a_callback_left_training_acts_in_evaluation_mode():
    model = eager(DQN, train_freq=4, learning_starts=0, gradient_steps=0, exploration_initial_eps=0)
    modes, model.exploration_final_eps = [], 0
    model.q_net.register_forward_hook(lambda network, *_: modes.append(network.training))
    model.learn(4, lambda *_: model.q_net.train() is not None)
    assert modes == [False] * 4


def test_a_fixed_entropy_coefficient_loads_as_it_was_or_as_asked():
    model = eager(SAC, ent_coef=0.1)
    assert reloaded(model).ent_coef == 0.1
    other = reloaded(model, env=drifts(VECTOR, PUSH, n_envs=1), ent_coef=0.5, backend="eager")
    assert logged(other.learn(9))["train/ent_coef"] == 0.5
    for model in (eager(SAC, ent_coef=0.1), eager(SAC)):
        model.ent_coef_optimizer, model.ent_coef_tensor = None, torch.tensor(0.25)
        assert reloaded(model).ent_coef_tensor == 0.25


def test_assigning_auto_again_keeps_what_was_learned():
    model = eager(SAC).learn(12)
    learned = model.log_ent_coef.item()
    model.ent_coef = "auto"
    assert model.log_ent_coef.item() == learned != 0


def test_another_buffer_discounts_as_the_model_does():
    file = io.BytesIO()
    eager(DQN, learning_starts=100).learn(20).save_replay_buffer(file)
    file.seek(0)
    model = eager(DQN, n_steps=2, gamma=0.5, prioritized_replay=True)
    with pytest.warns(UserWarning, match="prioritized=False"):
        model.load_replay_buffer(file)
    assert set(model.replay_buffer.sample(64).discounts.flatten().tolist()) == {0.5, 0.25}
    model.replay_buffer = ReplayBuffer(50, VECTOR, CHOICE)
    model.n_steps = 3
    assert model.replay_buffer.gamma == 0.5


def test_a_copy_of_a_her_model_learns():
    model = eager(DQN, BitFlippingEnv(3), policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(10)
    twin = go_on(copy.deepcopy(model), 4)
    assert twin.replay_buffer.env is twin.env is not model.env


def test_masks_are_never_stale_under_overridden_methods():
    class Chooser(DQN):
        def _sample_action(self, *args):
            return np.array([0]), np.array([0])

    class Storer(DQN):
        def _store_transition(self, buffer, action, new_obs, reward, dones, infos):
            buffer.add(self._last_obs, new_obs, action, reward, dones, infos)
            self._last_obs = new_obs

    def counting():
        env = drifts(n_envs=1)
        inner = env.unwrapped.envs[0]
        inner.action_masks = lambda: [True, bool(inner.actions), False]
        return env

    buffer = eager(Chooser, counting(), use_masking=True).learn(2).replay_buffer
    assert buffer.action_masks[:2, 0, 1].tolist() == [False, True]
    with pytest.raises(TypeError, match="has to call the inherited one"):
        eager(Storer, counting(), use_masking=True).learn(2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint8])
def test_a_box_of_whole_numbers_stores_the_actions_that_were_taken(dtype):
    model = eager(SAC, drifts(VECTOR, spaces.Box(0, 8, (2,), dtype), n_envs=1)).learn(16)
    stored = 4 + 4 * model.replay_buffer.actions[:16, 0]
    assert np.array_equal(np.rint(stored), model.env.get_attr("actions")[0])


def test_each_environment_gets_its_own_scalar_noise():
    model = eager(
        TD3, drifts(VECTOR, PUSH), action_noise=NormalActionNoise(0, 0.1), learning_starts=0, gradient_steps=0
    )
    with torch.no_grad():
        for parameter in model.actor.parameters():
            parameter.zero_()
    first, second = model.learn(2).replay_buffer.actions[0]
    assert first[0] == first[1] != second[0] == second[1]


def test_an_episode_may_go_on_under_a_new_vecnormalize():
    model = eager(DQN, learning_starts=100).learn(3)
    present = model._last_obs.copy()
    model.set_env(VecNormalize(model.env), force_reset=False)
    assert np.array_equal(model.learn(2, reset_num_timesteps=False).replay_buffer.observations[3], present)


def test_a_buffer_that_cannot_follow_n_steps_says_so():
    model = eager(DQN, replay_buffer_class=sb3.common.buffers.ReplayBuffer)
    with pytest.warns(UserWarning, match="keeps the n_steps"):
        model.n_steps = 3


def test_the_default_buffer_class_is_shown_and_chosen_again_on_loading():
    model = eager(DQN, n_steps=2, prioritized_replay=True)
    assert model.replay_buffer_class is reloaded(model).replay_buffer_class is NStepReplayBuffer
    plain = reloaded(model, n_steps=1, prioritized_replay=False)
    assert plain.replay_buffer_class is ReplayBuffer
    assert (plain.replay_buffer.n_steps, plain.replay_buffer.prioritized) == (1, False)


def test_a_buffer_loads_in_place_of_a_deleted_one_with_the_models_options():
    file = io.BytesIO()
    eager(DQN, learning_starts=100).learn(20).save_replay_buffer(file)
    model = eager(DQN, n_steps=2, gamma=0.5)
    del model.replay_buffer
    model.load_replay_buffer(io.BytesIO(file.getvalue()))
    assert set(model.replay_buffer.sample(64).discounts.flatten().tolist()) == {0.5, 0.25}

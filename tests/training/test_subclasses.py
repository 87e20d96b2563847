"""Subclasses as Stable-Baselines3's users write them. Each must train as the built-in class does."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from stable_baselines3.common import buffers as sb3_buffers

from canter import A2C, PPO, replay
from canter.common.base_class import BaseAlgorithm
from canter.common.buffers import RolloutBuffer
from canter.common.callbacks import BaseCallback
from canter.common.policies import ActorCriticPolicy
from canter.common.torch_layers import MlpExtractor
from canter.common.utils import obs_as_tensor
from tests.training.twins import Drift, drifts, logged, reloaded, small, weights


class OwnTrain(PPO):
    def train(self):
        optimizer, clip = self.policy.optimizer, self.clip_range(self._current_progress_remaining)
        self._update_learning_rate(optimizer)
        for batch in (batch for _ in range(self.n_epochs) for batch in self.rollout_buffer.get(self.batch_size)):
            value, log_prob, _ = self.policy.evaluate_actions(batch.observations, batch.actions.long()[:, 0])
            spread, centre = torch.std_mean(batch.advantages)
            gain, odds = (batch.advantages - centre) / spread, (log_prob - batch.old_log_prob).exp()
            bounded = torch.where(gain > 0, odds.clamp(max=1 + clip), odds.clamp(min=1 - clip))
            optimizer.zero_grad()
            (self.vf_coef * (value[:, 0] - batch.returns) ** 2 - bounded * gain).mean().backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()


def test_a_train_of_ones_own():
    model = small(OwnTrain).learn(48)
    np.testing.assert_allclose(weights(model), weights(small(PPO).learn(48)), atol=2e-6)
    assert model.backend_report().pieces["act"].backend == "replay"


class OwnCollection(PPO):
    @torch.no_grad()
    def collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps):
        rollout_buffer.reset()
        for _ in range(n_rollout_steps):
            with replay.supplying(self._runtime.noise):  # only so that the actions are those of the built-in loop
                actions, values, log_probs = self.policy(obs_as_tensor(self._last_obs, self.device))
            new_obs, rewards, dones, infos = env.step(actions.numpy())
            self.num_timesteps += env.num_envs
            callback.update_locals(locals())
            callback.on_step()
            self._update_info_buffer(infos, dones)
            for index in np.flatnonzero([info["TimeLimit.truncated"] for info in infos]):
                final, _ = self.policy.obs_to_tensor(infos[index]["terminal_observation"])
                rewards[index] += rollout_buffer.gamma * self.policy.predict_values(final).item()
            rollout_buffer.add(self._last_obs, actions.numpy(), rewards, self._last_episode_starts, values, log_probs)
            self._last_obs, self._last_episode_starts = new_obs, dones
        rollout_buffer.compute_returns_and_advantage(self.policy.predict_values(torch.tensor(new_obs)), dones)
        return True


class Doubles(BaseCallback):
    def _on_step(self):
        self.locals["rewards"] *= 2
        return True


@pytest.mark.parametrize("backend", ["replay", "eager"])
def test_a_collection_loop_of_ones_own_follows_the_options(backend):
    models = [small(cls, gamma=lambda progress: 0.9 - progress / 2, backend=backend) for cls in (OwnCollection, PPO)]
    for model in models:
        model.learn(32, Doubles())
        model.n_steps = 4
        model.learn(16)
    np.testing.assert_allclose(*map(weights, models), atol=2e-6)
    assert {piece.backend for piece in models[0].backend_report().pieces.values()} == {backend}


class Tagged(NamedTuple):
    observations: torch.Tensor
    actions: torch.Tensor
    old_values: torch.Tensor
    old_log_prob: torch.Tensor
    advantages: torch.Tensor
    returns: torch.Tensor
    tags: torch.Tensor


class TaggedBuffer(RolloutBuffer):
    def __init__(self, *args, offset, **kwargs):
        self.offset = offset
        super().__init__(*args, **kwargs)

    def reset(self):
        self.tags = np.zeros((self.buffer_size, self.n_envs), np.float32)
        super().reset()

    def add(self, obs, action, reward, episode_start, value, log_prob):
        assert action.shape == (self.n_envs, 1)
        self.tags[self.pos] = value.clone().cpu().numpy()[:, 0] + self.offset
        super().add(obs, action, reward, episode_start, value, log_prob)

    def get(self, batch_size=None):
        if not self.generator_ready:
            self.tags = self.swap_and_flatten(self.tags)
        yield from super().get(batch_size)

    def _get_samples(self, batch_inds, env=None):
        return Tagged(*super()._get_samples(batch_inds), self.to_torch(self.tags[batch_inds, 0]))


class ReadsTags(PPO):
    def extra_loss(self, batch, evaluation, hyper):
        return batch.tags - batch.old_values


def test_a_buffers_extra_field_reaches_the_loss_in_step_with_the_others():
    model = small(ReadsTags, rollout_buffer_class=TaggedBuffer, rollout_buffer_kwargs=dict(offset=3)).learn(48)
    np.testing.assert_allclose(weights(model), weights(small(PPO).learn(48)), atol=2e-6)
    assert logged(model)["train/extra_loss"] == pytest.approx(3)
    assert "TaggedBuffer.get" in model.backend_report().pieces["minibatches"].detail
    assert reloaded(model, env=drifts()).learn(16).rollout_buffer.offset == 3


class Discouraging(RolloutBuffer):
    def compute_returns_and_advantage(self, last_values, dones):
        super().compute_returns_and_advantage(last_values.clone(), dones)
        self.advantages, self.returns = np.zeros(self.values.shape), self.values.astype(np.float64)


def test_advantages_that_a_buffer_works_out_for_itself_are_the_ones_used():
    model = small(A2C, rollout_buffer_class=Discouraging)
    before = weights(model)
    np.testing.assert_allclose(weights(model.learn(16)), before, atol=1e-4)
    assert logged(model)["train/policy_loss"] == 0


class FromThePeer(sb3_buffers.RolloutBuffer):
    pass


def test_a_buffer_built_on_the_peers_class_trains_and_loads():
    model = small(A2C, rollout_buffer_class=FromThePeer).learn(16)
    np.testing.assert_allclose(weights(model), weights(small(A2C).learn(16)), atol=1e-5)
    assert type(reloaded(model, trust=True).rollout_buffer) is FromThePeer


class Hooks(PPO):
    def _setup_model(self):
        super()._setup_model()
        self.probe, self.temperature, self.handle = torch.nn.Linear(2, 1), torch.zeros(1), iter(())

    def _setup_lr_schedule(self):
        self.lr_schedule = lambda progress: 10 * self.learning_rate

    def _setup_learn(self, total_timesteps, *args, **kwargs):
        self.starts = []
        return super()._setup_learn(2 * total_timesteps, *args, **kwargs)

    def _update_learning_rate(self, optimizers):
        self.starts.append((self._n_updates, self._current_progress_remaining, self._last_obs.shape))
        super()._update_learning_rate(optimizers)

    def _excluded_save_params(self):
        return [*super()._excluded_save_params(), "handle"]

    def _get_torch_save_params(self):
        parts, tensors = super()._get_torch_save_params()
        return [*parts, "probe"], [*tensors, "temperature"]


def test_the_set_up_and_saving_hooks():
    model = small(Hooks).learn(16)
    np.testing.assert_array_equal(weights(model), weights(small(PPO, learning_rate=10 * 3e-4).learn(32)))
    assert model.starts == [(0, 0.5, (2, 3)), (2, 0, (2, 3))]
    model.temperature += 2
    loaded = reloaded(model)
    assert torch.equal(loaded.probe.weight, model.probe.weight)
    assert (loaded.temperature, loaded.lr_schedule(1)) == (2, pytest.approx(3e-3))


class OwnPolicy(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = MlpExtractor(self.features_dim, [8], torch.nn.Tanh)

    def evaluate_actions(self, obs, actions):
        values, log_prob, entropy = super().evaluate_actions(obs, actions)
        return values, log_prob[:, None], entropy

    def _predict(self, observation, deterministic=False):
        return self.get_distribution(observation).distribution.probs.argmin(1)


def test_a_policy_with_its_own_towers_shapes_and_predictions():
    model = small(PPO, policy=OwnPolicy, policy_kwargs=dict(net_arch=[99])).learn(32)
    expected = small(PPO).learn(32)
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-7)
    least_likely = expected.policy.get_distribution(torch.ones(1, 3)).distribution.probs.argmin()
    assert reloaded(model, backend="replay").predict(np.ones(3, np.float32))[0] == least_likely


class Wanderer(BaseAlgorithm):
    """An algorithm from scratch, which acts and never learns."""

    policy_aliases = {"MlpPolicy": ActorCriticPolicy}

    def __init__(self, policy, env, device="auto", _init_setup_model=True):
        super().__init__(policy, env, 0.0, device=device, seed=0)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self):
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        self.policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, [8])

    def learn(self, total_timesteps, callback=None):
        total_timesteps, callback = self._setup_learn(total_timesteps, callback)
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps and callback.on_step():
            self._last_obs, _, dones, infos = self.env.step(self.predict(self._last_obs)[0])
            self._update_info_buffer(infos, dones)
            self.num_timesteps += 1
        return self


def test_an_algorithm_built_on_the_base_class():
    model = Wanderer("MlpPolicy", Drift()).learn(20)
    assert 15 < sum(episode["l"] for episode in model.ep_info_buffer) <= 20
    np.testing.assert_array_equal(weights(reloaded(model, env=Drift()).learn(5)), weights(model))
    for use_several in (model.set_env, lambda env: Wanderer("MlpPolicy", env)):
        with pytest.raises(ValueError, match="multiple envs"):
            use_several(drifts())

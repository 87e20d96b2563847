"""Options that change during a run, optimizer groups, extra losses and copies."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from canter import A2C, PPO
from canter.common.callbacks import BaseCallback
from canter.common.policies import ActorCriticPolicy
from canter.common.torch_layers import BaseFeaturesExtractor
from tests.training.twins import (
    BACKENDS,
    PUSH,
    VECTOR,
    assert_alike,
    drifts,
    learn_alike,
    logged,
    reloaded,
    small,
    twins,
    weights,
)

CHANGES = dict(
    learning_rate=0.01,
    gamma=0.5,
    gae_lambda=0.3,
    clip_range=1e-4,
    clip_range_vf=1e-4,
    ent_coef=1,
    vf_coef=5,
    max_grad_norm=1e-3,
    normalize_advantage=0,
    target_kl=1e-9,
    n_epochs=1,
    batch_size=16,
    n_steps=4,
)


class Assign(BaseCallback):
    """Assigns options at the start of a rollout: `options` has a dict for each."""

    def __init__(self, *options):
        super().__init__()
        self.options = list(options)

    def _on_rollout_start(self):
        for name, value in self.options.pop(0).items():
            setattr(self.model, name, value)

    def _on_step(self):
        return True


@pytest.mark.parametrize("name", CHANGES)
def test_an_assigned_option_acts_as_if_it_had_been_an_argument(name):
    """The first run has no step size, so it only makes programs that could go stale."""
    model = small(PPO, learning_rate=0).learn(16)
    model.policy.optimizer.state.clear()
    model.learning_rate = 3e-4
    setattr(model, name, CHANGES[name])
    model.set_env(drifts())
    model.set_random_seed(0)
    expected = weights(small(PPO, **{name: CHANGES[name]}, backend="eager").learn(32))
    np.testing.assert_allclose(weights(model.learn(32)), expected, atol=2e-6)
    assert np.abs(expected - weights(small(PPO).learn(32))).max() > 2e-5


def test_n_steps_assigned_during_a_rollout_shapes_the_next():
    lengths = []

    class Shorten(BaseCallback):
        def _on_step(self):
            self.model.n_steps = 4
            return True

        def _on_rollout_end(self):
            lengths.append((self.model.rollout_buffer.pos, len(self.model.rollout_buffer.returns)))

    small(PPO).learn(32, Shorten())
    assert lengths == [(8, 8), (4, 4), (4, 4)]


def test_schedules_give_the_values_of_their_moment_and_record_nothing_again():
    ends = {name: CHANGES[name] for name in list(CHANGES)[:8]} | {"target_kl": 10}
    schedules = {name: lambda progress, end=end: end * (1 + progress) for name, end in ends.items()}
    scheduled = small(PPO, **schedules).learn(64)
    steps = [
        {name: schedule(progress + 0.25 * name.startswith("ga")) for name, schedule in schedules.items()}
        for progress in (0.75, 0.5, 0.25, 0)
    ]
    assigned = small(PPO, backend="eager").learn(64, Assign(*steps))
    np.testing.assert_allclose(weights(scheduled), weights(assigned), atol=1e-5)
    pieces = scheduled.backend_report().pieces
    assert [pieces[name].recordings for name in ("act", "advantages", "update")] == [1, 1, 1]
    loaded = reloaded(scheduled)
    assert {name: getattr(loaded, name)(0.3) for name in ends} == pytest.approx({n: 1.3 * e for n, e in ends.items()})


def test_a_continued_run_starts_its_schedules_where_it_stands():
    model = small(PPO, gamma=lambda progress: progress).learn(16)
    assert model.learn(16, reset_num_timesteps=False).rollout_buffer.gamma == 0.5


def split_optimizer(model, actor_rate, critic_rate):
    named = dict(model.policy.named_parameters())
    critic = [named.pop(name) for name in list(named) if "value_net" in name]
    groups = [{"params": list(named.values()), "lr": actor_rate}, {"params": critic, "lr": critic_rate}]
    model.policy.optimizer = torch.optim.Adam(groups, eps=1e-5)
    return model


def rates(model):
    return pytest.approx([group["lr"] for group in model.policy.optimizer.param_groups])


@pytest.mark.parametrize("backend", BACKENDS)
def test_groups_step_at_their_own_rates(backend):
    ours, peer = (split_optimizer(model, 3e-4, 3e-3) for model in twins(PPO, backend=backend))
    peer._update_learning_rate = lambda _: peer.logger.record("train/learning_rate", 3e-4)
    learn_alike(ours, peer)
    assert_alike(ours, peer)


def test_groups_keep_their_ratio_through_a_schedule_a_file_and_an_edit():
    model = split_optimizer(small(PPO, learning_rate=lambda progress: 1e-3 * progress), 1e-3, 4e-3).learn(48)
    assert rates(model) == [0, 0]
    assert model.backend_report().pieces["update"].recordings == 1
    model = reloaded(model, env=drifts(), learning_rate=2e-3).learn(16)
    assert rates(model) == [2e-3, 8e-3]
    model.policy.optimizer.param_groups[1]["lr"] = 0
    critic, actor = model.policy.value_net.weight.clone(), model.policy.action_net.weight.clone()
    assert rates(model.learn(16)) == [2e-3, 0]
    assert torch.equal(model.policy.value_net.weight, critic)
    assert not torch.equal(model.policy.action_net.weight, actor)


def test_a_group_added_to_a_finished_and_loaded_run_freezes_nothing():
    model = reloaded(small(PPO, learning_rate=lambda progress: 1e-3 * progress).learn(32), env=drifts())
    model.policy.optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))], "lr": 1e-4})
    assert rates(model.learn(32, lambda variables, _: variables["self"].num_timesteps < 20)) == [5e-4, 5e-5]


class MoreEntropy(PPO):
    coefficients = ("bonus",)
    bonus = 0.0

    def extra_loss(self, batch, evaluation, hyper):
        return -hyper.bonus * evaluation.entropy


def test_an_extra_loss_replays_follows_its_schedule_and_is_saved():
    model, expected = small(MoreEntropy), small(PPO, ent_coef=lambda progress: 1 + progress)
    model.bonus = expected.ent_coef
    np.testing.assert_allclose(weights(model.learn(48)), weights(expected.learn(48)), atol=1e-6)
    assert logged(model)["train/extra_loss"] == pytest.approx(logged(model)["train/entropy_loss"])
    assert "train/extra_loss" not in logged(expected)
    assert model.backend_report().pieces["update"].recordings == 1
    model, expected = (reloaded(each, env=drifts(), backend="replay").learn(48) for each in (model, expected))
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-6)


def test_an_extra_loss_that_reads_a_plain_attribute_is_never_stale():
    class Plain(A2C):
        def extra_loss(self, batch, evaluation, hyper):
            return -self.bonus * evaluation.entropy.mean()

    model = small(Plain).learn(48, Assign(*[{"bonus": bonus} for bonus in (0.0, 2.0, 0.5)]))
    expected = small(A2C).learn(48, Assign(*[{"ent_coef": bonus} for bonus in (0.0, 2.0, 0.5)]))
    np.testing.assert_allclose(weights(model), weights(expected), atol=1e-5)


@pytest.mark.parametrize("nothing", [None, 0.0])
def test_an_extra_loss_may_sit_out_some_updates(nothing):
    class Sometimes(A2C):
        coefficients = ("active",)
        active = False

        def extra_loss(self, batch, evaluation, hyper):
            return evaluation.values.square() if hyper.active else nothing

    model = small(Sometimes).learn(16)
    assert logged(model).get("train/extra_loss") == nothing
    model.active = True
    assert logged(model.learn(16))["train/extra_loss"] > 0


def test_predict_from_several_threads():
    model = small(PPO, drifts(action_space=PUSH)).learn(16)
    observations = np.random.default_rng(0).uniform(-1, 1, (400, 3)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda obs: model.predict(obs, deterministic=True)[0], observations))
    expected = model.policy.get_distribution(torch.from_numpy(observations)).mode().detach()
    np.testing.assert_allclose(actions, expected, atol=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", [dict(verbose=1), dict(use_sde=True)])
def test_a_copy_of_a_trained_model_carries_on_alike_and_apart(backend, options):
    model = small(PPO, drifts(action_space=PUSH), backend=backend, **options).learn(16)
    policy, twin, before = copy.deepcopy(model.policy), copy.deepcopy(model), weights(model)
    model.learn(32, reset_num_timesteps=False)
    np.testing.assert_array_equal(weights(twin), before)
    np.testing.assert_array_equal(policy.parameters_to_vector(), before)
    np.testing.assert_array_equal(weights(twin.learn(32, reset_num_timesteps=False)), weights(model))


@pytest.mark.parametrize("use_sde", [False, True])
def test_a_copy_of_a_policy_predicts_from_its_own_weights(use_sde):
    model, observation = small(PPO, drifts(action_space=PUSH), use_sde=use_sde).learn(16), np.ones(3, np.float32)
    action, policy = model.predict(observation, deterministic=True)[0], copy.deepcopy(model.policy)
    assert (model.learn(16).predict(observation, deterministic=True)[0] != action).all()
    np.testing.assert_array_equal(policy.predict(observation, deterministic=True)[0], action)


def test_a_model_that_logs_to_files_can_be_copied(tmp_path):
    model = small(PPO, tensorboard_log=str(tmp_path)).learn(16)
    assert copy.deepcopy(model).learn(16).num_timesteps == 16
    assert model.learn(16).num_timesteps == 16


def test_a_replaced_policy_and_its_successor_each_record_predict_once():
    model = small(PPO)
    old, model.policy = model.policy, ActorCriticPolicy(VECTOR, model.action_space, model.lr_schedule, net_arch=[8])
    for policy in (old, model.policy) * 2:
        policy.predict(np.ones(3, np.float32))
    step = model._runtime._steps["predict"]
    old.predict(np.ones(3, np.float32))
    assert model._runtime._steps["predict"] is step


@pytest.mark.parametrize("options", [{}, dict(use_sde=True, sde_sample_freq=3)])
def test_set_env_takes_another_number_of_environments(options):
    model = small(PPO, drifts(action_space=PUSH), learning_rate=0, **options).learn(16)
    model.set_env(drifts(action_space=PUSH, n_envs=3), force_reset=False)
    model.set_random_seed(0)
    model.learn(24, reset_num_timesteps=False)
    expected = small(PPO, drifts(action_space=PUSH, n_envs=3), backend="eager", **options).learn(24)
    assert model.num_timesteps == 40
    np.testing.assert_allclose(model.rollout_buffer.advantages, expected.rollout_buffer.advantages, atol=1e-5)


def test_set_env_at_the_end_of_a_rollout_applies_to_the_next():
    shapes = []

    class Curriculum(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            shapes.append(self.model.rollout_buffer.rewards.shape)
            self.model.set_env(drifts(action_space=PUSH, n_envs=3))

    assert small(PPO, drifts(action_space=PUSH)).learn(40, Curriculum()).num_timesteps == 40
    assert shapes == [(8, 2), (8, 3)]


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 3)
        self.layer = nn.Linear(3, 3).requires_grad_(False)
        self.layer.weight.fill_(0.25)

    def forward(self, obs):
        return self.layer(obs)


def test_frozen_layers_are_neither_initialised_nor_trained_nor_decayed():
    options = dict(features_extractor_class=Pretrained, optimizer_class=torch.optim.AdamW)
    model = reloaded(small(PPO, policy_kwargs=options).learn(16), env=drifts()).learn(16)
    assert (model.policy.features_extractor.layer.weight == 0.25).all()

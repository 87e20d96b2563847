import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter import experiment as ce
from canter.experiment.algorithms import ALGORITHMS
from canter.training.action_noise import OrnsteinUhlenbeckActionNoise
from tests import oracles
from tests.experiment.builders.small import Walk, Walks, builder, cart_pole, weights

NAMED = {"PPO": False, "A2C": True, "TRPO": True, "DQN": False, "SAC": True, "DiscreteSAC": False, "TD3": True}
NAMED |= {"DDPG": True}


def named(name, params=None, **sampling):
    made = builder(getattr(ce, f"{name}ExperimentBuilder"), Walks(NAMED[name]), **sampling)
    if params is not None:
        method = getattr(made, f"with_{name.lower().removeprefix('discrete')}_params")
        method(getattr(ce, f"{name}Params")(**params))
    return made


def model_of(made):
    return made.build().create_experiment_world().policy


def widths(module):
    return [layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear)]


def test_every_public_name_is_there_and_none_is_loaded_unasked():
    issue = "OnpolicyTrainer OffpolicyTrainer OfflineTrainer SamplingConfig ExperimentConfig ExperimentBuilder"
    issue += " EnvFactoryRegistered Experiment ExperimentCollection restore_logged_data make_launcher tune"
    assert set(issue.split()) <= set(ce.__all__) <= set(dir(ce))
    assert [name for name in ce.__all__ if not callable(getattr(ce, name))] == []
    script = "import sys, canter.experiment; assert not {'torch', 'ray', 'optuna'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", [f"{name}Params" for name in NAMED] + ["SamplingConfig"])
def test_names_and_defaults_are_tianshous(name):
    peer = oracles.tianshou("highlevel.config" if name == "SamplingConfig" else "highlevel.params.policy_params")
    ours, theirs = ({one.name: one.default for one in dataclasses.fields(getattr(home, name))} for home in (ce, peer))
    ours.pop("dist_fn", None)
    assert ours == theirs


def test_sampling_config_has_two_spellings_and_a_derived_test_seed():
    config = ce.SamplingConfig(training_seed=7, num_train_envs=3, step_per_epoch=1e3)
    assert (config.train_seed, config.training_seed, config.test_seed, config.step_per_epoch) == (7, 7, 10, 1000)
    config.training_seed = 20
    assert (config.test_seed, dataclasses.replace(config, train_seed=1).test_seed) == (23, 4)
    for bad in (dict(train_seed=1, training_seed=2), dict(batch_size=0), dict(update_per_step=0), dict(train_seed=-1)):
        with pytest.raises(ValueError, match=next(iter(bad))):
            ce.SamplingConfig(**bad)


@pytest.mark.parametrize("name", NAMED)
def test_each_named_builder_trains_with_its_defaults(name, tmp_path):
    result = named(name, num_epochs=2, num_test_episodes=3, update_per_step=0.25).build().run()
    stats, on_policy = result.trainer_result, name in ("PPO", "A2C", "TRPO")
    assert (stats.train_step, stats.test_episode, result.model.num_timesteps) == (32, 9, 32)
    assert name == "TRPO" or stats.gradient_step == (4 if on_policy else 8)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["maskableppo", "recurrentppo", "ars", "qrdqn", "rainbow", "tqc", "crossq"])
def test_any_other_algorithm_trains_with_its_own_defaults(name):
    class Masked(Walks):
        def create_env(self, mode):
            env = super().create_env(mode)
            env.action_masks = lambda: np.array([False, True])
            return env

    sampling = dict(step_per_collect=2048, batch_size=64) if name == "ars" else dict(update_per_step=1 / 16)
    made = builder(ce.ExperimentBuilder, Masked(name in ("tqc", "crossq")), **sampling).with_algorithm(name)
    if name == "crossq":
        made.with_critic_factory_default([8])
    result = made.with_actor_factory_default([8]).build().run()
    assert type(result.model) is getattr(canter, ALGORITHMS[name])
    assert result.trainer_result.gradient_step > 0


def test_batch_size_none_is_all_the_data():
    result = named("PPO", batch_size=None, repeat_per_collect=3).build().run()
    assert (result.model.batch_size, result.trainer_result.gradient_step) == (16, 3)


def test_the_buffer_is_filled_before_the_first_epoch():
    result = named("DQN", start_timesteps=9, start_timesteps_random=True, update_per_step=0.25).build().run()
    assert (result.model.replay_buffer.size() * 2, result.model.num_timesteps) == (26, 16)


LINEAR = ce.LRSchedulerFactoryLinear()


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        (
            "PPO",
            dict(discount_factor=0.9, gae_lambda=0.8, vf_coef=0.1, max_grad_norm=2, advantage_normalization=False),
            dict(gamma=0.9, gae_lambda=0.8, vf_coef=0.1, max_grad_norm=2, normalize_advantage=False, ent_coef=0.01),
        ),
        ("PPO", dict(lr=0.4, lr_scheduler_factory=LINEAR, eps_clip=0.3), dict(lr_schedule=0.2, clip_range=0.3)),
        (
            "TRPO",
            dict(max_kl=0.2, backtrack_coeff=0.5, max_backtracks=3, optim_critic_iters=2),
            dict(target_kl=0.1, line_search_shrinking_factor=0.5, line_search_max_iter=3, n_critic_updates=2),
        ),
        ("DQN", {}, dict(target_update_freq=1, double_q=True, huber_loss=False, max_grad_norm=None)),
        (
            "DQN",
            dict(estimation_step=3, target_update_freq=7, is_double=False, clip_loss_grad=True),
            dict(n_steps=3, target_update_freq=7, double_q=False, huber_loss=True),
        ),
        ("SAC", dict(alpha=ce.AutoAlphaFactoryDefault(0.02)), dict(ent_coef="auto", ent_coef_learning_rate=0.02)),
        ("DiscreteSAC", dict(alpha=0.3, tau=0.1), dict(ent_coef=0.3, tau=0.1, critic_learning_rate=None)),
        (
            "TD3",
            dict(policy_noise=ce.MaxActionScaled(0.3), noise_clip=0.4, update_actor_freq=5),
            dict(target_policy_noise=0.3, target_noise_clip=0.4, policy_delay=5),
        ),
        ("DDPG", dict(actor_lr=0.1, critic_lr=0.2), dict(learning_rate=0.1, critic_learning_rate=0.2)),
    ],
)
def test_parameters_reach_the_model(name, params, expected):
    model = model_of(named(name, params))
    found = {key: value(0.5) if callable(value := getattr(model, key)) else value for key in expected}
    assert found == expected


def test_ppo_takes_tianshous_details_of_the_update():
    params = dict(dual_clip=5.0, value_clip=True, recompute_advantage=True, reward_normalization=True)
    made = builder(ce.PPOExperimentBuilder, Walks(True)).with_ppo_params(ce.PPOParams(**params))
    model = made.with_options(backend="eager", log_std_init=-2).build().run().model
    assert (model.dual_clip, model.value_clip, model.recompute_advantage) == (5, "max", True)
    assert model.return_scale != 1 and model.policy.log_std_init == -2
    with pytest.raises(ce.RunError, match="above 1"):
        ce.PPOParams(dual_clip=0.5)


def test_exploration_noise_is_the_models_own_copy():
    assert model_of(named("TD3", dict(exploration_noise=ce.MaxActionScaledGaussian(0.3)))).action_noise._sigma[0] == 0.3
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2))
    named("DDPG", dict(exploration_noise=noise), num_train_envs=1, step_per_epoch=3, step_per_collect=3).build().run()
    assert not noise.noise_prev.any()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("A2C", dict(reward_normalization=True)),
        ("A2C", dict(action_bound_method="tanh")),
        ("A2C", dict(lr_scheduler_factory=object())),
        ("TRPO", dict(actor_step_size=0.1)),
        ("DQN", dict(reward_normalization=True)),
        ("SAC", dict(critic2_lr=0.5)),
        ("TD3", dict(action_scaling=False)),
    ],
)
def test_a_parameter_that_cannot_be_honoured_is_an_error(name, params):
    with pytest.raises(ce.NotSupportedError, match=f"cannot honour {next(iter(params))}="):
        model_of(named(name, params))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda made: made.with_options(gama=0.9), "Did you mean gamma"),
        (lambda made: made.with_options(seed=1), r"ExperimentConfig\.seed"),
        (lambda made: made.with_options(n_steps=8), r"SamplingConfig\.step_per_collect"),
        (lambda made: made.with_ppo_params(ce.PPOParams(lr=0.1)).with_options(learning_rate=0.2), "set twice"),
        (lambda made: made.with_actor_factory_default([4]).with_options(policy_kwargs=dict(net_arch=[8])), "set twice"),
        (
            lambda made: made.with_actor_factory_default([4], nn.ELU).with_critic_factory_default([4], nn.Tanh),
            "one kind",
        ),
        (lambda made: made.with_actor_factory_default([4], continuous_conditioned_sigma=True), "conditioned_sigma"),
        (lambda made: made.with_ppo_params(ce.A2CParams()), r"takes PPOParams"),
        (lambda made: made.with_ppo_params(ce.PPOParams(discount_factor=99)), "from 0 to 1"),
        (lambda made: made.with_algorithm("dqn"), "needs a kind of PPO"),
        (lambda made: made.with_actor_factory(None), "features_extractor_class"),
        (lambda made: made.with_epoch_stop_callback(ce.EpochStopCallbackRewardThreshold()), "no reward_threshold"),
        (lambda made: setattr(made.sampling_config, "start_timesteps", 5) or made, "no replay buffer"),
        (lambda made: setattr(made.sampling_config, "replay_buffer_stack_num", 4) or made, "VecFrameStack"),
        (lambda made: setattr(made.sampling_config, "num_epoch", 4) or made, "Did you mean num_epochs"),
        (lambda made: setattr(made.experiment_config, "sed", 4) or made, "Did you mean seed"),
        (lambda made: setattr(made._agent.params, "gamma", 0.9) or made, "PPOParams has no setting 'gamma'"),
    ],
)
def test_a_mistake_is_named(change, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        model_of(change(builder(factory=Walks(continuous=True))))


def test_networks_and_optimizers():
    usual = model_of(named("A2C")).policy
    assert (widths(usual.mlp_extractor), usual.activation_fn, usual.squash_output) == ([64] * 4, nn.ReLU, True)
    assert (type(usual.optimizer), usual.optimizer.defaults["eps"]) == (torch.optim.Adam, 1e-8)
    made = named("SAC").with_actor_factory_default([5], nn.Tanh).with_common_critic_factory_default([6, 7])
    model = model_of(made.with_optim_factory(ce.OptimizerFactoryRMSprop(alpha=0.5)).with_options(gamma=0.5))
    assert (widths(model.actor.latent_pi), widths(model.critic), model.gamma) == ([5], [6, 7, 1] * 2, 0.5)
    assert (model.critic.activation_fn, model.critic.optimizer.defaults["alpha"]) == (nn.Tanh, 0.5)


@pytest.mark.parametrize("name", ["PPO", "TRPO", "SAC", "DiscreteSAC", "TD3"])
def test_a_critic_reuses_the_actors_layers_on_observations_only(name, tmp_path):
    made = named(name, update_per_step=0.125).with_actor_factory_default([5, 6]).with_critic_factory_use_actor()
    before, model = model_of(made).policy, made.build().run().model
    policy = model.policy
    if name in ("PPO", "TRPO"):
        shared, critics, head = policy.pi_features_extractor, policy.vf_features_extractor, policy.value_net
    else:
        shared, critics, head = policy.actor.features_extractor, policy.critic.features_extractor, policy.critic.qf0[0]
    assert shared is critics and widths(shared) == [5, 6] and type(shared.layers[1]) is nn.ReLU
    assert (shared.layers[0].in_features, head.in_features) == (2, 8 if name in ("SAC", "TD3") else 6)
    assert not torch.equal(shared.layers[0].weight, next(one for one in before.parameters() if one.shape == (5, 2)))
    model.save(tmp_path / "model")
    assert weights(type(model).load(tmp_path / "model")) == weights(model)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_off_policy_the_critic_alone_trains_the_shared_layers(name):
    def is_trained(**rates):
        made = named(name, rates, update_per_step=0.125).with_critic_factory_use_actor()
        before, after = (one.actor.features_extractor.layers[0] for one in (model_of(made), made.build().run().model))
        return not torch.equal(before.weight, after.weight)

    assert is_trained(actor_lr=0) and not is_trained(critic1_lr=0, critic2_lr=0)


def test_dist_fn_decides_the_actions_in_training_and_test():
    def only_first(logits):
        return torch.distributions.Categorical(logits=logits + torch.tensor([50.0, 0.0]))

    for made in (named("PPO").with_dist_fn(only_first), named("PPO", dict(dist_fn=only_first))):
        result = made.build().run()
        assert not result.model.rollout_buffer.actions.any() and result.trainer_result.best_reward == 0
    with pytest.raises(ValueError, match="takes no dist_fn"):
        model_of(named("SAC").with_dist_fn(only_first))


def test_callbacks_run_and_stop_training():
    calls = []
    made = named("PPO", num_epochs=5, step_per_collect=8)
    made.with_epoch_train_callback(lambda epoch, step, context: calls.append(("train", epoch, step)))
    made.with_epoch_test_callback(lambda epoch, step, context: calls.append(("test", epoch, context.policy.n_envs)))
    made.with_epoch_stop_callback(ce.EpochStopCallbackRewardThreshold(-100)).build().run()
    assert calls == [("test", 0, 2), ("train", 1, 0), ("train", 1, 8), ("test", 1, 2)]


def test_epsilon_follows_its_callbacks():
    actions = []

    class Noting(Walks):
        def create_env(self, mode):
            note = actions.append if mode is ce.EnvMode.TEST else lambda action: None
            return gym.wrappers.TransformAction(Walk(shift=1e3), lambda action: note(int(action)) or action, None)

    made = builder(ce.DQNExperimentBuilder, Noting(), num_epochs=2, update_per_step=1 / 16, num_test_episodes=4)
    made.with_dqn_params(ce.DQNParams(lr=0)).with_epoch_train_callback(ce.EpochTrainCallbackDQNEpsLinearDecay(1, 0, 64))
    assert made.build().run().model.exploration_schedule(0.5) == 0.75
    assert len(set(actions)) == 1
    made.with_epoch_test_callback(ce.EpochTestCallbackDQNSetEps(1.0)).build().run()
    assert len(set(actions)) == 2


def test_copies_and_built_experiments_are_independent():
    made = named("PPO")
    first, twin = made.build(), made.copy().with_name("twin").with_actor_factory_default([3])
    twin.sampling_config.num_epochs = 9
    assert made.build() == first != twin.build()
    made.with_actor_factory_default([4]).experiment_config.seed = 5
    assert (first.config.seed, first.agent.networks.actor_sizes) == (42, None)


def test_a_registered_environment_gets_its_arguments_and_can_be_watched(monkeypatch):
    frames = []
    monkeypatch.setattr(
        "gymnasium.envs.classic_control.CartPoleEnv.render", lambda self: frames.append(self.render_mode)
    )
    made = builder(factory=cart_pole(max_episode_steps=3), config=dict(watch=True, watch_num_episodes=2))
    assert made.build().run().trainer_result.best_reward == 3
    assert set(frames) == {"human"} and len(frames) >= 6

"""Collecting with real models: their kinds of policy, their exploration, and training on what has been collected."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter import DQN, PPO, SAC, TD3, replay
from canter.common.env_util import make_vec_env
from canter.common.envs import FakeImageEnv
from canter.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from canter.common.vec_env import DummyVecEnv, VecNormalize
from canter.data import AsyncCollector, Collector, VectorReplayBuffer, policy_within_training_step, torch_train_mode
from tests.data.collecting.scripted import Goals, Masked, dummy, steps_in, taken
from tests.ppo.informed import Fenced
from tests.training.twins import VECTOR, Drift

pytestmark = pytest.mark.filterwarnings("ignore:(With )?(n_step|n_episode)=")
TINY = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "backend": "eager"}
OFF = TINY | {"buffer_size": 400}


class Still(gym.Env):
    """Always looks the same, so that only noise can vary a policy's actions."""

    observation_space = VECTOR

    def __init__(self, action_space=None):
        self.action_space, self.got = action_space or spaces.Box(0, 4, (1,)), []

    def reset(self, *, seed=None, options=None):
        return np.full(VECTOR.shape, 0.5, np.float32), {}

    def step(self, action):
        self.got.append(np.asarray(action).item())
        return self.reset()[0], 0.0, False, len(self.got) % 10 == 0, {}


def actions_of(model, training=False, n_step=20, **options):
    collector = Collector(model, env := Still(model.action_space), **options)
    with policy_within_training_step(model, training):
        collector.collect(n_step, reset_before_collect=True)
    return env.got


def pendulums(n_envs=2):
    return make_vec_env("Pendulum-v1", n_envs, seed=3, env_kwargs={"max_episode_steps": 5})


@pytest.mark.parametrize("name", ["A2C", "PPO", "TRPO", "ARS", "SAC", "TD3", "DDPG", "TQC", "CrossQ", "DQN", "QRDQN"])
def test_every_algorithm_and_its_bare_policy_is_tested_as_predict_acts(name):
    space = spaces.Discrete(5) if "DQN" in name else None
    kind = getattr(canter, name)
    model = kind("MlpPolicy", Still(space), **OFF if hasattr(kind, "load_replay_buffer") else TINY)
    expected = model.predict(Still().reset()[0], deterministic=True)[0].item()
    before = torch.get_rng_state(), model._runtime.noise.generator.bit_generator.state
    assert actions_of(model, n_step=2) == actions_of(model.policy, n_step=2) == [expected] * 2
    assert before[0].equal(torch.get_rng_state()) and before[1] == model._runtime.noise.generator.bit_generator.state


def test_a_policy_samples_in_a_training_step_or_without_deterministic_eval():
    model = PPO("MlpPolicy", Still(spaces.Discrete(5)), **TINY)
    assert len(set(actions_of(model, exploration_noise=True))) == 1 < len(set(actions_of(model, training=True)))
    model.deterministic_eval = False
    assert len(set(actions_of(model))) > 1 and not model.policy.deterministic_eval


def test_a_bare_policy_has_no_exploration_noise_and_says_so():
    model = DQN("MlpPolicy", Still(spaces.Discrete(5)), buffer_size=10, **TINY)
    collector = Collector(model.policy, model.env, exploration_noise=True)
    with pytest.warns(UserWarning, match="the noise is the model's") as caught:
        collector.collect(n_step=1, reset_before_collect=True)
    assert caught[0].filename == __file__


def test_epsilon_greedy_needs_exploration_noise_and_uses_the_models_rate():
    model = DQN("MlpPolicy", Still(spaces.Discrete(50)), **OFF)
    model.exploration_rate = 0.25
    (best,) = set(actions_of(model, training=True))
    assert np.mean(np.array(actions_of(model, n_step=400, exploration_noise=True)) != best) == pytest.approx(
        0.245, abs=0.07
    )


def test_action_noise_is_added_on_the_buffers_scale_and_its_walk_starts_again_with_each_episode():
    noise = OrnsteinUhlenbeckActionNoise(np.full(1, 0.1), np.zeros(1), theta=0.5, dt=1)
    model = TD3("MlpPolicy", Still(), action_noise=noise, **OFF)
    (plain,) = set(actions_of(model, training=True))
    walk = np.tile(0.1 * (1 - 0.5 ** np.arange(1, 11)), 2)
    got = actions_of(model, exploration_noise=True, buffer=model.replay_buffer)
    np.testing.assert_allclose(got, plain + 2 * walk, atol=1e-5)
    np.testing.assert_allclose(model.replay_buffer.actions[:20].ravel(), np.array(got) / 2 - 1, atol=1e-6)
    model.action_noise = NormalActionNoise(np.full(1, 9.0), np.zeros(1))
    collector = Collector(model, env := Still(), exploration_noise=True)
    collector.collect(n_step=1, reset_before_collect=True)
    model.action_noise._mu *= -1
    collector.collect(n_step=1)
    assert env.got == [4, 0]


def test_parameter_noise_lasts_an_episode_and_leaves_the_weights_alone():
    model = TD3("MlpPolicy", Still(), param_noise=True, **OFF)
    (plain,) = set(actions_of(model))
    noisy = actions_of(model, exploration_noise=True)
    assert len({plain, *noisy[:10]}) == 2 and len({plain, *noisy}) == 3 and set(actions_of(model)) == {plain}


@pytest.mark.parametrize(("kind", "options"), [(PPO, TINY | {"policy_kwargs": {"log_std_init": -3}}), (SAC, OFF)])
def test_state_dependent_noise_is_drawn_as_often_as_the_model_says(kind, options):
    model = kind("MlpPolicy", Still(spaces.Box(-9, 9, (1,))), use_sde=True, sde_sample_freq=5, **options)
    got = np.reshape(actions_of(model, training=True), (4, 5))
    assert (got == got[:, :1]).all() and len(set(got[:, 0])) == 4


@pytest.mark.parametrize(
    "space",
    [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)],
    ids=lambda space: type(space).__name__,
)
def test_masks_are_honoured_by_the_policy_and_by_random_actions(space):
    def make():
        return DummyVecEnv([lambda: Fenced(VECTOR, copy.deepcopy(space))] * 2)

    model = canter.MaskablePPO("MlpPolicy", make(), **TINY)
    for policy, random in [(model, True), (model, False), (model.policy, False)]:
        collector = Collector(policy, make(), buffer := VectorReplayBuffer(400, 2))
        with policy_within_training_step(policy):
            collector.collect(n_episode=3, random=random, reset_before_collect=True)  # `Fenced` checks each action
        assert all(step.act in space for step in buffer) and len(np.unique(buffer[:].act)) > 1


def test_a_masked_buffer_gets_the_masks_before_and_after_each_step():
    model = DQN("MlpPolicy", dummy([[2], [7]], Masked), use_masking=True, **OFF)
    model.exploration_rate, buffer = 0.5, model.replay_buffer
    Collector(model, dummy([[2], [7]], Masked), buffer, True).collect(n_episode=5, reset_before_collect=True)
    rows, is_read = slice(buffer.size()), (buffer.dones <= buffer.timeouts)[: buffer.size()]
    np.testing.assert_array_equal(buffer.action_masks[rows].argmin(2), buffer.observations[rows, :, 2] % 3)
    following = buffer.next_action_masks[rows].argmin(2), buffer.next_observations[rows, :, 2] % 3
    np.testing.assert_array_equal(following[0][is_read], following[1][is_read])


def test_memory_lasts_from_call_to_call_and_is_cleared_when_an_episode_ends():
    model = canter.RecurrentPPO("MlpLstmPolicy", dummy([[1]]), policy_kwargs={"lstm_hidden_size": 4}, backend="eager")
    collector = Collector(model, dummy([[2], [5], [3]]), buffer := VectorReplayBuffer(99, 3))
    collector.collect(n_step=9, reset_before_collect=True)
    collector.collect(n_episode=5)
    state = None
    for step in buffer:
        action, state = model.predict(step.obs, state if step.obs[2] else None, deterministic=True)
        np.testing.assert_allclose(step.policy.hidden_state.hidden, state[0][:, 0], atol=1e-6)
        assert step.act == action


def test_images_are_transposed_as_the_model_does_it():
    def make():
        return FakeImageEnv(screen_height=36, screen_width=40, n_channels=3)

    model = DQN("CnnPolicy", make(), **OFF)
    collector = Collector(model, make(), model.replay_buffer)
    first, _ = collector.reset()
    collector.collect(n_step=2)
    assert first.shape == (1, 3, 36, 40) and (model.replay_buffer.observations[0] == first).all()
    with pytest.raises(ValueError, match="The policy is for observations of"):
        Collector(model, "CartPole-v1")


def test_the_buffer_ends_up_as_learn_would_leave_it_under_vec_normalize():
    learner, model = (
        TD3("MlpPolicy", VecNormalize(pendulums()), learning_starts=0, gradient_steps=0, **OFF) for _ in "ab"
    )
    learner.learn(24)
    stats = Collector(model, model.env, model.replay_buffer).collect(n_step=24, reset_before_collect=True)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        got, expected = (getattr(one.replay_buffer, name)[:12] for one in (model, learner))
        np.testing.assert_allclose(got, expected, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(stats.returns, [episode["r"] for episode in learner.ep_info_buffer], atol=1e-4)
    np.testing.assert_allclose(model.env.obs_rms.var, learner.env.obs_rms.var, atol=1e-6)
    with pytest.warns(UserWarning, match="this environment's are not"):
        Collector(model, pendulums())


def test_collecting_and_training_by_hand_moves_dqns_target_and_keeps_the_exploration_rate():
    model = DQN("MlpPolicy", dummy([[4]]), target_update_interval=20, n_steps=2, prioritized_replay=True, **OFF)
    model.exploration_rate = 0.3
    collector = Collector(model, dummy([[3], [8]]), model.replay_buffer, exploration_noise=True)
    collector.collect(n_step=12, reset_before_collect=True)
    model.train(1, 4)
    weights = [network.q_net[0].weight for network in (model.q_net, model.q_net_target)]
    assert not weights[0].equal(weights[1])
    collector.collect(n_step=8)
    assert weights[0].equal(weights[1]) and (model.num_timesteps, model.exploration_rate) == (20, 0.3)


def test_hindsight_trains_on_what_has_been_collected():
    model = DQN("MultiInputPolicy", dummy([[3], [5]], Goals), replay_buffer_class=canter.HerReplayBuffer, **OFF)
    Collector(model, model.env, model.replay_buffer).collect(n_episode=5, reset_before_collect=True)
    model.train(1, 8)
    batch = model.replay_buffer.sample(50).observations
    assert batch["desired_goal"][10:, :2].equal(batch["observation"][10:, :2])


@pytest.mark.parametrize("shares_env", [True, False])
def test_learning_and_collecting_may_take_turns(shares_env):
    model = DQN("MlpPolicy", env := dummy([[50], [60]]), train_freq=1, gradient_steps=0, **OFF).learn(6)
    other = env if shares_env else dummy([[50]] * 4)
    collector = Collector(model, other, model.replay_buffer)
    collector.reset(reset_buffer=False)
    for _ in range(2):
        collector.collect(n_step=8)
        model.learn(4, reset_num_timesteps=False)
    assert steps_in(model.replay_buffer) == sorted(taken(env) + ([] if shares_env else taken(other)))


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_episodes_can_be_handed_over_to_learn(kind):
    options = OFF | {"train_freq": 1} if kind is DQN else TINY | {"n_steps": 2, "batch_size": 2}
    model = kind("MlpPolicy", env := dummy([[50]]), **options)
    collector = Collector(model, env, getattr(model, "replay_buffer", None))
    collector.collect(n_step=3, reset_before_collect=True)
    assert collector.hand_over()
    model.learn(2, reset_num_timesteps=False)
    collector.collect(n_step=1)
    assert [step[1:3] for step in taken(env)] == [*((0, t) for t in range(5)), (1, 0)]
    assert kind is PPO or model.replay_buffer.timeouts[:6, 0].tolist() == [0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize("policy", ["MlpPolicy", "MlpLstmPolicy"])
def test_rollouts_and_updates_by_hand_are_those_of_learn(policy):
    options = TINY | {"n_steps": 4, "batch_size": 8, "n_epochs": 1}
    options["policy_kwargs"] = {"net_arch": [8]} | ({"lstm_hidden_size": 4} if "Lstm" in policy else {})
    learner, model = (PPO(policy, pendulums(), **options) for _ in "ab")
    learner.learn(16)
    collector = Collector(model, pendulums(), model.rollout_buffer)
    collector.reset(gym_reset_kwargs={"seed": 0})
    for _ in range(2):
        stats = collector.collect(n_step=8)
        model.train()
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), learner.policy.parameters_to_vector())
    assert stats.lens.tolist() == [5, 5] and model.num_timesteps == 16 and model._last_obs is None
    for arguments in ({"n_step": 4}, {"n_episode": 2}, {"n_step": 8, "random": True}):
        with pytest.raises(ValueError, match=r"collect\(n_step=8\)"):
            collector.collect(**arguments)
    with pytest.raises(ValueError, match="the collector has 3"):
        Collector(model, pendulums(3), model.rollout_buffer)
    with pytest.raises(TypeError, match="use Collector"):
        AsyncCollector(model, pendulums(), model.rollout_buffer)
    with pytest.raises(TypeError, match="on-policy model"):
        Collector(model.policy, pendulums(), model.rollout_buffer)


def test_acting_is_replayed_by_one_program_however_many_environments_play():
    model = PPO("MlpPolicy", "CartPole-v1", backend="replay", seed=0)
    collector = Collector(model, make_vec_env("CartPole-v1", 3))
    collector.collect(n_episode=7, reset_before_collect=True)
    with policy_within_training_step(model, False):
        collector.collect(n_episode=2)
    assert model._runtime.recordings == 1


def test_changes_between_calls_and_from_inside_an_environment_take_effect():
    model = PPO("MlpPolicy", "CartPole-v1", backend="replay", seed=0)
    bias, collector = model.policy.action_net.bias.data, Collector(model, "CartPole-v1", VectorReplayBuffer(9, 1))
    bias[0] = 99
    collector.collect(n_step=2, reset_before_collect=True)
    flip = model.policy.action_net.register_forward_hook(lambda _, given, logits: -logits)
    collector.collect(n_step=2)
    env = collector.env.envs[0]
    env.step = lambda action, step=env.step: (flip.remove(), step(action))[1]
    collector.collect(n_step=2)
    assert collector.buffer[:].act.tolist() == [0, 0, 1, 1, 1, 0] and not replay.is_sealed()


def test_nested_observations_and_actions_are_read_back_by_name():
    seen = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]), lit=spaces.MultiBinary(2))
    chosen = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(0, 4, (2,)))
    env = DummyVecEnv([lambda: Drift(seen, chosen)] * 2)
    collector = Collector(PPO("MultiInputPolicy", env, **TINY), env, buffer := VectorReplayBuffer(400, 2))
    first, _ = collector.reset()
    action = collector.policy.predict(first, deterministic=True)[0]
    collector.collect(n_episode=3)
    collector.collect(n_step=2, random=True)
    step = buffer[200]
    assert (step.obs.arm["0"], step.act.pick) == (first["arm"][0][1], action["pick"][1])
    np.testing.assert_allclose(step.act.push, action["push"][1], atol=1e-6)
    np.testing.assert_array_equal(step.obs.arm["1"], first["arm"][1][1])
    assert buffer[:].obs_next.lit.shape == (len(buffer), 2)


def test_the_policy_collects_in_eval_mode_and_every_part_gets_its_mode_back():
    model, seen = SAC("MlpPolicy", Still(), **OFF), []
    model.actor.register_forward_hook(lambda actor, *_: seen.append(actor.training))
    model.policy.set_training_mode(False)
    with torch_train_mode(model):
        assert model.policy.training and model.critic.training and not model.critic_target.training
        model.critic.eval()
        actions_of(model, n_step=1)
        assert seen == [False] and model.actor.training and not model.critic.training
    assert not any(part.training for part in model.policy.modules())


def test_the_context_managers_nest_and_survive_an_exception():
    model, layer = PPO("MlpPolicy", Still(), **TINY), torch.nn.Dropout()
    with pytest.raises(KeyError), policy_within_training_step(model), torch_train_mode(layer, False):
        assert model.in_training_step and model.policy.is_within_training_step and not layer.training
        with policy_within_training_step(model.policy, enabled=False):
            assert not model.in_training_step
        assert model.policy.in_training_step
        raise KeyError
    assert not model.policy.in_training_step and layer.training


def test_a_checkpoint_does_not_carry_the_training_step_out_of_its_block(tmp_path):
    first, resumed = (PPO("MlpPolicy", "CartPole-v1", n_steps=4, batch_size=4, n_epochs=1, **TINY) for _ in "ab")
    with policy_within_training_step(first):
        first.learn(4, checkpoint_dir=tmp_path)
    assert resumed.learn(4, checkpoint_dir=tmp_path).num_timesteps == 4 and not resumed.in_training_step

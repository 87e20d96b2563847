"""The training loop, what users change and override in it, and saving."""

import copy
import io
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import DDPG, DQN, QRDQN, SAC, TD3, TQC, CrossQ, HerReplayBuffer, Rainbow, ReplayError
from canter.common.buffers import ReplayBuffer
from canter.common.callbacks import CallbackList, CheckpointCallback
from canter.common.env_util import make_vec_env
from canter.common.envs import BitFlippingEnv
from canter.common.logger import configure
from canter.common.noise import ActionNoise, OrnsteinUhlenbeckActionNoise
from canter.common.utils import LinearSchedule
from canter.common.vec_env import VecFrameStack, VecNormalize
from canter.data.replay.reader import ARRAYS
from canter.her import GoalSelectionStrategy
from canter.store.errors import ArchiveError
from canter.training import engine
from canter.training.sealed_run import SealedRun
from canter.training.sealing import off_policy_is_sealed
from tests.off_policy.small import ALGORITHMS, small
from tests.training.twins import CHOICE, PUSH, VECTOR, drifts, logged, reloaded, weights

PROBE = np.random.default_rng(0).uniform(-1, 1, (4, 3)).astype(np.float32)


def go_on(model, steps, **options):
    return model.learn(steps, reset_num_timesteps=False, **options)


def test_train_freq_and_gradient_steps_set_the_number_of_updates():
    model = small(DQN, drifts(), train_freq=3, gradient_steps=2, learning_starts=6).learn(24)
    assert model._n_updates == 6
    model.gradient_steps = -1
    assert go_on(model, 12)._n_updates == 18
    model.train_freq, model.gradient_steps, episodes = (3, "episode"), 1, model._episode_num
    assert go_on(model, 1)._n_updates == 19 and model._episode_num - episodes in (3, 4)
    assert int(next(iter(model.policy.optimizer.state.values()))["step"]) == 19


@pytest.mark.parametrize(
    ("algorithm", "options", "error", "message"),
    [
        (DQN, dict(train_freq=(1, "day")), ValueError, "unit of `train_freq`"),
        (DQN, dict(train_freq="4"), ValueError, "frequency of `train_freq`"),
        (CrossQ, dict(batch_size=1), ValueError, "batch_size of at least 2"),
        (DQN, dict(batch_size=0), ValueError, "batch_size"),
        (DQN, dict(env=drifts(VECTOR, PUSH)), AssertionError, "Discrete"),
        (TD3, dict(env=drifts(VECTOR, CHOICE)), AssertionError, "Box"),
        (TD3, dict(env=drifts(VECTOR, spaces.Tuple([PUSH]))), AssertionError, "one Box"),
        (SAC, dict(ent_coef="automatic"), ValueError, "ent_coef"),
        (SAC, dict(ent_coef="auto_0"), AssertionError, "greater than 0"),
        (TQC, dict(top_quantiles_to_drop_per_net=5), ValueError, "top_quantiles_to_drop_per_net"),
        (DQN, dict(policy_kwargs=dict(n_atoms=5, v_min=1, v_max=1)), ValueError, "v_min"),
    ],
)
def test_bad_options_are_named(algorithm, options, error, message):
    with pytest.raises(error, match=message):
        small(algorithm, **options).learn(12)


def test_callbacks_see_and_edit_each_step():
    kept = []

    def double(variables, _):
        assert variables["replay_buffer"] is model.replay_buffer and variables["self"] is model
        variables["rewards"] *= 2
        kept.append((variables["buffer_actions"], variables["rewards"], variables["num_collected_steps"]))
        return True

    model = small(TD3, train_freq=3)
    buffer = model.learn(12, callback=double).replay_buffer
    actions, rewards, counts = zip(*kept)
    assert np.array_equal(buffer.actions[:12], actions) and np.array_equal(buffer.rewards[:12], rewards)
    assert counts == (1, 2, 3) * 4


@pytest.mark.parametrize("algorithm", [DQN, TD3, SAC, CrossQ])
def test_a_sealed_run_is_the_same_as_one_that_is_watched(algorithm):
    """With no user code the loop takes short cuts. Schedules, modes, `.grad` and logs must not show it."""

    def trained(callback):
        env = "CartPole-v1" if algorithm is DQN else "Pendulum-v1"
        options = dict(learning_rate=LinearSchedule(1e-2, 1e-3, 1), gamma=LinearSchedule(0.5, 0.9, 1))
        return small(algorithm, env, **options).learn(49, callback=callback)

    sealed, watched = trained(None), trained(lambda *_: True)
    assert off_policy_is_sealed(sealed, CallbackList([]))
    assert np.array_equal(weights(sealed), weights(watched))
    assert logged(sealed) == logged(watched) != {}
    torch.testing.assert_close(*[[p.grad for p in m.policy.parameters()] for m in (sealed, watched)], rtol=0, atol=0)
    assert [m.training for m in sealed.policy.modules()] == [m.training for m in watched.policy.modules()]


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (DQN, dict(train_freq=3, target_update_interval=50, policy_kwargs={"activation_fn": torch.nn.Dropout})),
        (DQN, dict(prioritized_replay=True, n_steps=2, gradient_steps=-1, optimize_memory_usage=True)),
        (SAC, dict(gradient_steps=2, target_update_interval=2)),
    ],
    ids=["dropout", "priorities", "SAC"],
)
def test_sealed_iterations_on_discrete_actions_leave_no_trace(algorithm, options, monkeypatch, tmp_path):
    """The first target update is recorded in the middle of a stretch, and the seal expires several times."""
    monkeypatch.setattr(engine, "STEPS_PER_SEAL", 40)
    covered, iterate = [], SealedRun.iterate

    def counting(run, gradient_steps):
        before = run.model.num_timesteps
        iterate(run, gradient_steps)
        covered.append(run.model.num_timesteps - before)

    def trained(name, callback):
        model = small(algorithm, make_vec_env("CartPole-v1", 2), **copy.deepcopy(options))
        model.set_logger(configure(str(tmp_path / name), ["json"]))
        model.learn(300, callback, log_interval=2)
        rows = map(json.loads, (tmp_path / name / "progress.json").read_text().splitlines())
        kept = [
            {key: value for key, value in row.items() if key not in ("time/fps", "time/time_elapsed")} for row in rows
        ]
        arrays = [np.array(getattr(model.replay_buffer, array)) for array in ARRAYS]
        modes = [module.training for module in model.policy.modules()]
        return weights(model), arrays, kept, dict(model.logger.name_to_value), modes, model._last_obs

    monkeypatch.setattr(SealedRun, "iterate", counting)
    sealed, watched = trained("sealed", None), trained("watched", lambda *_: True)
    assert 200 < sum(covered) < 300 and len(sealed[2]) > 2
    np.testing.assert_equal(sealed, watched)


def test_overridden_targets_and_losses_replay_with_their_coefficients():
    class Constant(DQN):
        coefficients = ("level",)
        level = 3.0

        def compute_target(self, batch, hyper):
            return super().compute_target(batch, hyper) * 0 + hyper.level

        def critic_loss(self, batch, estimate, target, hyper):
            return (estimate - target).square()

    model = small(Constant, learning_rate=3e-2)
    for model.level in (3.0, -2.0):
        np.testing.assert_allclose(
            go_on(model, 250).q_net(torch.tensor(PROBE)).detach().max(1)[0], model.level, atol=0.5
        )
    assert model.backend_report().pieces["update"].recordings == 1

    class Pulled(SAC):
        def actor_loss(self, batch, choice, hyper):
            return (choice.actions - 0.5).square()

    np.testing.assert_allclose(
        small(Pulled, learning_rate=2e-2).learn(200).predict(PROBE, deterministic=True)[0], 0.5, atol=0.1
    )


def test_an_overridden_predict_and_buffer_are_the_ones_used():
    class Stubborn(DQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return np.full(len(observation), 2), None

    class Generous(ReplayBuffer):
        def sample(self, batch_size, env=None):
            batch = super().sample(batch_size, env)
            return batch._replace(rewards=torch.full_like(batch.rewards, 5), dones=torch.ones_like(batch.dones))

    model = small(Stubborn, replay_buffer_class=Generous, learning_rate=3e-2).learn(200)
    assert (model.replay_buffer.actions[8:200] == 2).all()
    np.testing.assert_allclose(model.q_net(torch.tensor(PROBE))[:, 2].detach(), 5, atol=0.5)
    assert "Generous.sample" in model.backend_report().pieces["sampling"].detail


def test_any_optimizer_works_eagerly_and_says_so():
    options = dict(policy_kwargs=dict(optimizer_class=torch.optim.Adagrad))
    auto, eager = (small(SAC, backend=backend, **copy.deepcopy(options)).learn(20) for backend in ("auto", "eager"))
    np.testing.assert_allclose(weights(auto), weights(eager), atol=1e-5)
    assert not np.allclose(weights(auto), weights(small(SAC, **options)), atol=1e-4)
    assert "Adagrad has no native form" in auto.backend_report().pieces["update"].detail
    with pytest.raises(ReplayError, match="Adagrad"):
        small(SAC, **options).learn(20)


def test_the_entropy_coefficient_can_be_reassigned():
    model = small(SAC).learn(12)
    for value, expected in [(0.25, 0.25), (lambda progress: 0.5 + progress, 0.5), ("auto_0.125", 0.125)]:
        model.ent_coef = value
        assert logged(go_on(model, 1))["train/ent_coef"] == pytest.approx(expected)
        assert ("train/ent_coef_loss" in logged(go_on(reloaded(model, env=model.env), 9))) == isinstance(value, str)


def test_a_replaced_network_is_the_one_that_acts_and_learns():
    model = small(DQN).learn(12)
    old, before = model.q_net, model.q_net.parameters_to_vector()
    model.policy.q_net = model.policy.make_q_net()
    model.policy.optimizer = torch.optim.SGD(model.q_net.parameters(), 0.1)
    fresh = model.q_net.parameters_to_vector()
    go_on(model, 4)
    assert np.array_equal(old.parameters_to_vector(), before)
    assert not np.array_equal(model.q_net.parameters_to_vector(), fresh)


def test_under_vecnormalize_the_buffer_holds_what_the_environment_gave():
    plain = small(DQN, drifts(), learning_starts=100).learn(60)
    scaled = small(DQN, VecNormalize(drifts(), clip_obs=0.1), learning_starts=100).learn(60)
    for name in ("observations", "next_observations", "rewards"):
        assert np.array_equal(getattr(plain.replay_buffer, name), getattr(scaled.replay_buffer, name))
    with pytest.raises(ValueError, match="Make VecNormalize the outer wrapper"):
        small(DQN, VecFrameStack(VecNormalize(drifts()), 2)).learn(4)


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_nested_observations_with_an_image(algorithm):
    image = spaces.Box(0, 255, (36, 36, 1), np.uint8)
    space = spaces.Dict({"image": image, "parts": spaces.Tuple([VECTOR, spaces.Discrete(2)]), "vector": VECTOR})
    env = VecNormalize(drifts(space, CHOICE if algorithm is DQN else PUSH), norm_obs_keys=["vector"])
    model = small(
        algorithm, env, "MultiInputPolicy", policy_kwargs=dict(features_extractor_kwargs={"cnn_output_dim": 4})
    )
    before = weights(model)
    model.learn(12)
    assert not np.array_equal(before, weights(model)) and model.action_space.contains(model.predict(space.sample())[0])
    latest = model.replay_buffer.observations["image"][5]
    assert latest.shape == (2, 1, 36, 36) and latest.std() > 50


def test_another_number_of_environments_keeps_the_transitions():
    model = small(DQN, drifts(n_envs=1)).learn(24)
    rewards = model.replay_buffer.rewards[:24].copy()
    model.set_env(drifts(n_envs=2))
    assert sorted(model.replay_buffer.rewards[:12].ravel()) == sorted(rewards.ravel())
    assert go_on(model, 8).replay_buffer.size() == 16


class Counting(ActionNoise):
    calls = 0

    def __call__(self):
        self.calls += 1
        return np.zeros(2)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *[(algorithm, {}) for algorithm in (*ALGORITHMS, Rainbow)],
        (SAC, dict(ent_coef=0.1, use_sde=True, action_noise=Counting())),
        (TD3, dict(action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), param_noise=True)),
    ],
    ids=lambda x: getattr(x, "__name__", None) or "-".join(x),
)
def test_models_and_their_networks_load_without_trust(algorithm, options):
    model = small(algorithm, backend="eager", train_freq=(1, "episode"), **options).learn(20)
    loaded = reloaded(model, backend="eager")
    torch.testing.assert_close(
        *[[part.get("state", part) for part in m.get_parameters().values()] for m in (model, loaded)]
    )
    assert (loaded.train_freq, loaded.param_noise) == (model.train_freq, model.param_noise)
    np.testing.assert_equal(*[m.action_noise and vars(m.action_noise) for m in (model, loaded)])
    if hasattr(model, "log_ent_coef"):
        assert loaded.log_ent_coef == model.log_ent_coef
    expected = model.predict(PROBE, deterministic=True)[0]
    assert np.array_equal(loaded.predict(PROBE, deterministic=True)[0], expected)
    for network in (model.policy, *model.policy.children()):
        file = io.BytesIO()
        network.save(file)
        torch.testing.assert_close(type(network).load(io.BytesIO(file.getvalue())).state_dict(), network.state_dict())
    loaded.set_env(model.env)
    assert not np.array_equal(weights(go_on(loaded, 12)), weights(model))
    assert np.array_equal(weights(copy.deepcopy(model)), weights(model))


def test_options_given_to_load_take_effect_and_relatives_are_told_apart():
    model = small(DQN).learn(12)
    loaded = reloaded(model, env=model.env, exploration_final_eps=0.5, train_freq=3, buffer_size=30)
    assert go_on(loaded, 6).exploration_rate == 0.5 and loaded.replay_buffer.buffer_size == 30
    assert loaded._n_updates == model._n_updates + 2
    for saver, loader in [(TQC, SAC), (QRDQN, DQN)]:
        file = io.BytesIO()
        small(saver).save(file)
        with pytest.raises(ArchiveError, match=f"saved by {saver.__name__}"):
            loader.load(io.BytesIO(file.getvalue()))


def test_checkpoints_of_the_buffer_load_into_another_model(tmp_path):
    callback = CheckpointCallback(20, str(tmp_path), save_replay_buffer=True)
    model, other = small(DDPG, prioritized_replay=True).learn(20, callback), small(DDPG, learning_starts=0)
    other.load_replay_buffer(tmp_path / "rl_model_replay_buffer_20_steps.pkl")
    assert other.replay_buffer.size() == 19 and other.replay_buffer.prioritized
    assert np.array_equal(other.replay_buffer.observations[:19], model.replay_buffer.observations[:19])
    assert other.learn(3)._n_updates == 3
    with pytest.raises(ValueError, match="spaces do not match"):
        small(DQN).load_replay_buffer(tmp_path / "rl_model_replay_buffer_20_steps.pkl")


@pytest.mark.parametrize("algorithm", [DQN, SAC])
def test_her_waits_for_an_episode_and_loads_without_an_environment(algorithm):
    class Endless(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, False, truncated, info

    def env():
        return VecNormalize(
            make_vec_env(lambda: Endless(BitFlippingEnv(6, continuous=algorithm is SAC)), 2), norm_obs=False
        )

    options = dict(replay_buffer_class=HerReplayBuffer, learning_starts=0)
    strategy = {"goal_selection_strategy": GoalSelectionStrategy.FINAL}
    model = small(algorithm, env(), "MultiInputPolicy", replay_buffer_kwargs=strategy, **options)
    assert model.learn(10)._n_updates == 0 and go_on(model, 6)._n_updates == 3
    loaded, obs = reloaded(model), model.observation_space.sample()
    assert np.array_equal(*[m.predict(obs, deterministic=True)[0] for m in (model, loaded)])
    loaded.set_env(env())
    assert go_on(loaded, 16)._n_updates == 6


@pytest.mark.parametrize("truncate", [True, False])
def test_a_loaded_buffer_is_unchanged_until_steps_from_elsewhere_follow(truncate, tmp_path):
    model, other = (small(TD3, "Pendulum-v1", learning_starts=100).learn(5) for _ in range(2))
    model.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer", truncate)
    assert not other.replay_buffer.timeouts.any()
    assert go_on(other, 3).replay_buffer.timeouts[:8, 0].tolist() == [0, 0, 0, 0, truncate, 0, 0, 0]


def test_a_file_in_format_1_opens_whole():
    model = TD3.load(Path(__file__).with_name("td3_format_1.zip"), env="Pendulum-v1", backend="eager")
    assert model.predict(np.array([1, 0, 0.5], np.float32))[0] == pytest.approx(0.311529, abs=1e-5)
    assert model.action_noise._sigma == 0.5 and model.train_freq.unit.value == "episode"
    assert model.param_noise.current_stddev == pytest.approx(0.250000, abs=1e-5)
    assert int(next(iter(go_on(model, 1).critic.optimizer.state.values()))["step"]) == model._n_updates == 4

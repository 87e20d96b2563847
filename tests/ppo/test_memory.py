"""Recurrent policies in the on-policy algorithms."""

import copy
import io
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import sb3_contrib.common.recurrent.buffers as peer_buffers
import stable_baselines3
import torch
from gymnasium import spaces

from canter import A2C, PPO, MaskablePPO, RecurrentPPO
from canter.common.callbacks import BaseCallback
from canter.common.evaluation import evaluate_policy
from canter.common.recurrent import buffers
from canter.common.recurrent.policies import RecurrentActorCriticPolicy
from canter.common.recurrent.type_aliases import RNNStates
from tests.ppo.informed import contrib_twins, envs, learn_like_contrib
from tests.training.twins import BACKENDS, CHOICE, PUSH, VECTOR, Drift, assert_alike, reloaded, small, weights

NARROW = dict(lstm_hidden_size=4)
CASES = {
    "a memory each": {},
    "two sequences at once, two layers": dict(batch_size=16, policy_kwargs=dict(n_lstm_layers=2)),
    "half sequences, shared": dict(batch_size=4, policy_kwargs=dict(shared_lstm=True, enable_critic_lstm=False)),
    "dict, box, a critic that forgets": dict(
        policy="MultiInputLstmPolicy",
        observation_space=spaces.Dict(v=VECTOR, d=spaces.Discrete(3)),
        action_space=PUSH,
        policy_kwargs=dict(enable_critic_lstm=False, share_features_extractor=False),
    ),
}


def pair(backend, policy="MlpLstmPolicy", policy_kwargs=(), **options):
    sizes = NARROW | dict(policy_kwargs)
    return contrib_twins(RecurrentPPO, Drift, policy, backend=backend, policy_kwargs=sizes, **options)


def remembering(algorithm=RecurrentPPO, policy="MlpLstmPolicy", policy_kwargs=(), **options):
    return small(algorithm, policy=policy, policy_kwargs=NARROW | dict(policy_kwargs), **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_training_equals_contribs_which_pads_by_episode(case, backend):
    ours, peer = pair(backend, **CASES[case])
    before = weights(ours)
    np.testing.assert_array_equal(before, weights(peer))
    learn_like_contrib(ours, peer)
    ours.rollout_buffer.episode_starts = ours.rollout_buffer.swap_and_flatten(ours.rollout_buffer.episode_starts)
    assert_alike(ours, peer)
    assert np.abs(weights(ours) - before).max() > 5e-4


def test_predictions_and_states_equal_contribs():
    ours, peer = pair("replay", action_space=PUSH)
    states = None, None
    for step, obs in enumerate(np.random.default_rng(0).normal(size=(5, 3, 3)).astype(np.float32)):
        starts = np.arange(3) == step - 1
        results = [model.predict(obs, state, starts, True) for model, state in zip((ours, peer), states)]
        actions, states = zip(*results)
        np.testing.assert_allclose(*actions, atol=1e-6)
        np.testing.assert_allclose(*states, atol=1e-6)
    with pytest.raises(ValueError, match=r"For 1 observations the state has parts of shapes \[\(1, 1, 4\)"):
        ours.predict(obs[0], states[0])


@pytest.mark.parametrize(
    ("algorithm", "policy", "options"),
    [
        (RecurrentPPO, "MlpLnLstmPolicy", {}),
        (A2C, "MlpGruPolicy", {}),
        (PPO, "MlpLstmPolicy", dict(policy_kwargs=dict(n_lstm_layers=2, lstm_kwargs=dict(dropout=0.5)))),
        (RecurrentPPO, "MlpLstmPolicy", dict(n_steps=7, batch_size=4)),
        (RecurrentPPO, "MlpLstmPolicy", dict(env=envs(Drift, action_space=PUSH), use_sde=True, sde_sample_freq=3)),
    ],
)
def test_replay_equals_eager_and_survives_saving(algorithm, policy, options):
    replayed, eager = (
        remembering(algorithm, policy, backend=backend, **copy.deepcopy(options)).learn(32) for backend in BACKENDS
    )
    np.testing.assert_allclose(weights(replayed), weights(eager), atol=1e-5)
    file = io.BytesIO()
    replayed.policy.save(file)
    file.seek(0)
    obs = VECTOR.sample()
    action, state = eager.predict(obs, deterministic=True)
    for copied in reloaded(replayed, backend="eager"), type(replayed.policy).load(file):
        result = copied.predict(obs, deterministic=True)
        np.testing.assert_allclose(result[0], action, atol=1e-5)
        np.testing.assert_allclose(result[1], state, atol=1e-5)


@pytest.mark.parametrize(
    ("steps", "batch", "length", "rows"), [(8, 20, 8, 16), (7, 4, 4, 4), (11, 5, 4, 4), (8, 1, 1, 1)]
)
def test_an_epoch_has_every_step_in_sequences_with_their_own_first_states(steps, batch, length, rows):
    buffer = buffers.RecurrentRolloutBuffer(steps, VECTOR, CHOICE, (steps, 1, 2, 1), "cpu", n_envs=2)
    for number in np.arange(2 * steps, dtype=np.float32).reshape(2, steps).T:
        state = (number.reshape(1, 2, 1),)
        buffer.add(
            np.tile(number[:, None], 3), np.zeros(2), 0, number % 3 == 0, number, number, lstm_states=(state,) * 2
        )
    seen = []
    for samples in buffer.get(batch):
        numbers = samples.observations[:, 0].reshape(-1, length)
        assert numbers.numel() == rows
        assert (numbers.diff() == 1).all() and (numbers[:, 0] // steps == numbers[:, -1] // steps).all()
        assert samples.lstm_states.vf[0].flatten().tolist() == numbers[:, 0].tolist()
        assert samples.episode_starts.tolist() == (numbers.flatten() % 3 == 0).tolist()
        seen += numbers.flatten().tolist()
    assert set(seen) == set(range(2 * steps))
    assert len(seen) <= 2 * (steps + 1)


def test_padding_helpers_equal_contribs():
    rows, starts, changes = np.arange(14.0).reshape(7, 2), np.array([0, 0, 1, 0, 0, 0, 1]), np.arange(7) == 3
    ours, theirs = (library.create_sequencers(starts, changes, "cpu") for library in (buffers, peer_buffers))
    np.testing.assert_array_equal(ours[0], theirs[0])
    for mine, other in zip(ours[1:], theirs[1:]):
        torch.testing.assert_close(mine(rows, padding_value=-1), other(rows, padding_value=-1))


def test_a_subclass_of_the_policy_replays_and_a_hook_on_the_memory_runs():
    class Halved(RecurrentActorCriticPolicy):
        @staticmethod
        def _process_sequence(features, lstm_states, episode_starts, lstm):
            return RecurrentActorCriticPolicy._process_sequence(features / 2, lstm_states, episode_starts, lstm)

    replayed, hooked, calls = remembering(policy=Halved).learn(16), remembering(policy=Halved, backend="auto"), []
    hooked.policy.lstm_actor.register_forward_hook(lambda *_: calls.append(1))
    np.testing.assert_allclose(weights(hooked.learn(16)), weights(replayed), atol=1e-6)
    assert len(calls) == 8 + 2 * 16


def test_a_callback_sees_the_states_and_can_clear_them():
    class Amnesia(BaseCallback):
        def _on_step(self):
            states = self.locals["lstm_states"]
            assert isinstance(states, RNNStates) and states.pi[0].any()
            assert self.locals["episode_starts"].tolist() == self.model._last_episode_starts.tolist()
            states.pi[0].zero_()
            return True

    buffer = remembering().learn(16, Amnesia()).rollout_buffer
    assert buffer.cell_states_pi.any() and not buffer.hidden_states_pi.any()


def test_the_number_of_environments_and_steps_can_change():
    model = remembering(backend="eager").learn(16)
    model.set_env(envs(Drift, n_envs=3))
    model.n_steps = 4
    assert model.learn(12).rollout_buffer.hidden_states_vf.shape == (4, 1, 3, 4)


@pytest.mark.parametrize("policy", ["MlpGruPolicy", "MlpLnLstmPolicy"])
def test_a_gradient_penalty_trains_the_memory(policy):
    class Smooth(RecurrentPPO):
        def extra_loss(self, batch, evaluation, hyper):
            obs = batch.observations.clone().requires_grad_()
            values = self.policy.predict_values(obs, batch.lstm_states.vf, batch.episode_starts)
            return torch.autograd.grad(values.sum(), obs, create_graph=True)[0].square().mean()

    auto, eager = (remembering(Smooth, policy, backend=b, vf_coef=0).learn(16) for b in ("auto", "eager"))
    np.testing.assert_allclose(weights(auto), weights(eager), atol=1e-5)
    assert all(p.grad.any() for name, p in auto.policy.lstm_critic.named_parameters() if "weight_hh" in name)
    assert "second derivatives" in auto.backend_report().pieces["update"].detail


def test_padding_in_a_users_buffer_is_not_learned_from():
    ours, peer = pair("auto", learning_rate=0.01)
    for model in ours, peer:
        model.rollout_buffer = peer_buffers.RecurrentRolloutBuffer(8, VECTOR, CHOICE, (8, 1, 2, 4), "cpu", n_envs=2)
    with mock.patch.object(ours, "train"):
        ours.learn(16)
    peer.rollout_buffer, peer._logger = ours.rollout_buffer, ours.logger
    for model in ours, peer:
        np.random.seed(0)
        model.train()
    np.testing.assert_allclose(weights(ours), weights(peer), atol=1e-5)


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO, RecurrentPPO])
def test_a_policy_that_is_built_on_the_peers_classes_trains(algorithm):
    library = stable_baselines3 if algorithm is PPO else sb3_contrib
    policy = next(iter(getattr(library, algorithm.__name__).policy_aliases.values()))
    sizes = NARROW if algorithm is RecurrentPPO else {}
    env = envs() if algorithm is MaskablePPO else envs(Drift)
    model = small(algorithm, env, policy, backend="auto", policy_kwargs=sizes)
    before = weights(model)
    evaluate_policy(model.learn(32), env, 2)
    assert np.abs(weights(model) - before).max() > 5e-4


def test_a_policy_without_memory_is_refused():
    with pytest.raises(ValueError, match="must subclass RecurrentActorCriticPolicy"):
        RecurrentPPO(PPO.policy_aliases["MlpPolicy"], Drift())


@pytest.mark.parametrize("policy", ["MlpLstmPolicy", "MlpGruPolicy", "MlpLnLstmPolicy"])
def test_batches_of_any_size_share_a_few_programs(policy):
    model = remembering(policy=policy, env=envs(Drift, action_space=PUSH))
    obs, starts = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32), np.arange(8) % 3 == 0
    state = model.predict(obs, deterministic=True)[1]
    actions, following = model.predict(obs, state, starts, True)
    for rows in (5, 6, 7):
        some = model.predict(obs[:rows], [part[:, :rows] for part in state], starts[:rows], True)
        np.testing.assert_array_equal(some[0], actions[:rows])
        np.testing.assert_array_equal(some[1], np.array(following)[:, :, :rows])
    assert model.backend_report().pieces["predict"].recordings == 1


class Doors(gym.Env):
    """A colour is shown once. Later two unmarked doors of eight are open, one of each colour, and the match pays."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colour, self.time = int(self.np_random.integers(2)), 0
        self.open = self.np_random.integers(4, size=2) * 2 + [0, 1]
        return np.eye(3, dtype=np.float32)[self.colour], {}

    def action_masks(self):
        return np.isin(np.arange(8), self.open) | (self.time < 3)

    def step(self, action):
        self.time += 1
        reward = float(self.time == 4 and action == self.open[self.colour])
        return np.float32([0, 0, self.time == 3]), reward, self.time == 4, False, {}


@pytest.mark.parametrize(
    ("algorithm", "policy", "solves"),
    [(MaskablePPO, "MlpLstmPolicy", True), (MaskablePPO, "MlpPolicy", False), (PPO, "MlpLstmPolicy", False)],
)
def test_only_masks_and_memory_together_open_the_right_door(algorithm, policy, solves):
    sizes = dict(lstm_hidden_size=16) if "Lstm" in policy else {}
    options = dict(n_steps=128, batch_size=64, learning_rate=3e-3, ent_coef=0.01, backend="replay", seed=0)
    model = algorithm(policy, Doors(), policy_kwargs=sizes | dict(net_arch=[16]), device="cpu", **options).learn(8000)
    score = evaluate_policy(model, model.get_env(), 200)[0]
    assert score > 0.97 if solves else score < 0.65

import copy
import os
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3_vec_env

from canter import ARS
from canter.ars import LinearPolicy, MlpPolicy
from canter.common import vec_env
from canter.common.callbacks import StopTrainingOnMaxEpisodes
from canter.common.vec_env import AsyncEval, VecNormalize
from tests.training.twins import BACKENDS, CHOICE, PUSH, VECTOR, Drift, drifts, reloaded, weights

CASES = {
    "linear, discrete": dict(policy="LinearPolicy", action_space=CHOICE, n_top=2, alive_bonus_offset=-0.5),
    "linear, clipped, normalised": dict(policy="LinearPolicy", normalize=True, delta_std=1.0, n_eval_episodes=2),
    "squashed, two envs": dict(n_envs=2, zero_policy=False, action_space=spaces.Box(0, 3, (2,))),
    "schedules": dict(learning_rate=lambda p: 0.01 + 0.1 * p, delta_std=lambda p: 0.1 + p),
    "images": dict(policy="LinearPolicy", observation_space=spaces.Box(0, 255, (5, 4, 3), np.uint8)),
}


def one_env():
    return drifts(action_space=PUSH, n_envs=1)


def small(env=None, policy="LinearPolicy", **options):
    return ARS(policy, env or one_env(), **dict(n_delta=3, seed=0, backend="replay") | options)


def record_dumps(model, steps):
    dumps = []
    with mock.patch.object(model, "dump_logs", lambda: dumps.append(dict(model.logger.name_to_value))):
        model.learn(steps)
    return dumps


def build(cls, library, observation_space=VECTOR, action_space=PUSH, n_envs=1, normalize=False, **options):
    env = drifts(observation_space, action_space, n_envs, library)
    return cls(
        env=library.VecNormalize(env) if normalize else env, **dict(policy="MlpPolicy", n_delta=3, seed=0) | options
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_training_equals_the_peers(case, backend):
    ours = build(ARS, vec_env, backend=backend, **CASES[case])
    peer = build(sb3_contrib.ARS, sb3_vec_env, **CASES[case])
    torch.testing.assert_close(ours.policy.state_dict(), peer.policy.state_dict())
    noise, before = copy.deepcopy(ours._runtime.noise.generator), weights(ours)
    mine = record_dumps(ours, 100)
    with mock.patch.object(
        torch, "normal", lambda size, **_: torch.from_numpy(noise.standard_normal(size, np.float32))
    ):
        theirs = record_dumps(peer, 100)
    assert len(mine) > 1
    assert mine == [pytest.approx(dump, rel=1e-4) for dump in theirs]
    torch.testing.assert_close(ours.weights, peer.weights)
    assert np.abs(weights(ours) - before).max() > 0.01
    assert ours.num_timesteps == peer.num_timesteps
    assert ours.ep_info_buffer == [pytest.approx(episode, abs=1e-4) for episode in peer.ep_info_buffer]
    assert ours.backend_report().pieces["act"].recordings == (backend == "replay")


def test_a_callback_sees_the_policy_and_no_candidate_and_changes_nothing_by_looking():
    model, seen = small(), []

    def look(variables, _):
        seen.append((model._n_updates, weights(model).any(), variables["actions"].any()))
        return True

    model.learn(40, look)
    assert len(seen) == model.num_timesteps
    assert set(seen) == {(0, False, True), (1, True, True)}
    assert np.array_equal(weights(model), weights(small().learn(40)))


@pytest.mark.parametrize("in_place", [True, False])
def test_a_callback_can_set_the_weights_and_stop_training(in_place):
    model = small()

    def meddle(*_):
        if model.num_timesteps == 2 and in_place:
            model.weights = torch.ones(6)
        elif model.num_timesteps == 2:
            torch.nn.utils.vector_to_parameters(torch.ones(6), model.policy.parameters())
        return model.num_timesteps < 9

    model.learn(1000, meddle)
    assert (model.num_timesteps, model._n_updates, model.weights.tolist()) == (9, 0, [1] * 6)
    undisturbed = small().learn(1).env.get_attr("actions")[0]
    assert np.array_equal(model.env.get_attr("actions")[0], undisturbed[:9])
    assert small().learn(1000, StopTrainingOnMaxEpisodes(8))._n_updates == 1


@pytest.mark.parametrize(("fault", "message"), [(lambda _: 1 / 0, "division"), (lambda _: np.nan, "not finite")])
def test_a_faulty_environment_leaves_the_weights(fault, message):
    model = small(gym.wrappers.TransformReward(Drift(action_space=PUSH), fault))
    model.weights = torch.ones(6)
    with pytest.raises((ValueError, ZeroDivisionError), match=message):
        model.learn(10)
    assert model.weights.tolist() == [1] * 6


def test_assigned_options_take_effect():
    assigned, built = small(), small(n_delta=5, n_top=2, delta_std=0.3, learning_rate=0.1, n_eval_episodes=2)
    assigned.n_delta, assigned.n_top, assigned.n_eval_episodes = 5, 2, 2
    assigned.delta_std, assigned.learning_rate = 0.3, 0.1
    assert assigned.pop_size == 10
    assert np.array_equal(weights(assigned.learn(10)), weights(built.learn(10)))


def test_an_overridden_predict_chooses_the_actions():
    class Still(LinearPolicy):
        def predict(self, observation, *args, **kwargs):
            return np.full((1, 2), 0.25, np.float32), None

    assert set(np.ravel(small(policy=Still).learn(1).env.get_attr("actions"))) == {0.25}


def test_a_policy_class_of_the_peers_trains_alike():
    peers = small(policy=sb3_contrib.ars.LinearPolicy).learn(40)
    np.testing.assert_allclose(weights(peers), weights(small().learn(40)), atol=1e-5)


def test_dict_observations_and_actions_that_start_elsewhere():
    env = drifts(spaces.Dict(v=VECTOR, d=CHOICE), spaces.Discrete(2, start=5), n_envs=1)
    small(env, "MultiInputPolicy", zero_policy=False, delta_std=1).learn(50)
    assert set(np.ravel(env.get_attr("actions"))) == {5, 6}


def test_a_loaded_model_goes_on_from_its_weights():
    model = small(delta_std=lambda progress: 0.1 + progress).learn(50)
    loaded = reloaded(model, env=one_env(), learning_rate=1e-6, n_delta=4).learn(1)
    assert (loaded.pop_size, loaded.delta_std_schedule(0.5)) == (8, pytest.approx(0.6))
    assert 0 < np.abs(weights(loaded) - weights(model)).max() < 1e-4 < np.abs(weights(model)).max()


@pytest.mark.parametrize("cls", [LinearPolicy, MlpPolicy])
@pytest.mark.parametrize("switch", [False, True])
def test_a_policy_saved_alone_keeps_its_options(cls, switch, tmp_path):
    policy, observation = cls(VECTOR, spaces.Box(-9, 9), with_bias=switch, squash_output=switch), np.ones(3)
    policy.save(tmp_path / "policy")
    assert cls.load(tmp_path / "policy").predict(observation)[0] == policy.predict(observation)[0]


def test_the_key_of_an_old_linear_policy_is_understood():
    model = small()
    model.set_parameters({"policy": {"action_net.weight": torch.ones(2, 3)}})
    assert model.weights.tolist() == [1] * 6


class Slope(gym.Env):
    """Every episode is the same, so it does not matter which process plays it."""

    observation_space, action_space = spaces.Box(0, 9, (2,)), spaces.Box(-1, 1)

    def __init__(self, fault=None):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0, 1]), {}

    def step(self, action):
        if self.fault:
            self.fault()
        self.time += 1
        reward = round(float(action[0]) * 64) / 64  # a Monitor's rounding leaves these alone
        return np.float32([self.time, 1]), reward, self.time == 4, False, {}


def normalised_slope():
    return VecNormalize(vec_env.DummyVecEnv([Slope]), norm_reward=False)


def test_spawned_workers_train_as_one_process_does():
    alone, model = small(Slope(), backend="eager").learn(48), small(Slope(), backend="eager")
    workers, calls = AsyncEval([Slope], model.policy, "spawn"), []
    model.learn(48, lambda *_: not calls.append(model.num_timesteps), async_eval=workers)
    assert np.array_equal(weights(model), weights(alone))
    assert calls == list(range(1, 49))
    assert [process.exitcode for process in workers.processes] == [0]
    with pytest.raises(RuntimeError, match="closed"):
        model.learn(1, async_eval=workers)


forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="starting these afresh would take seconds each")


@forks
@pytest.mark.parametrize("count", [4, 7])
def test_candidates_are_dealt_among_any_number_of_workers(count):
    model = small(Slope())
    model.learn(48, async_eval=AsyncEval([Slope] * count, model.policy, "fork"))
    assert np.array_equal(weights(model), weights(small(Slope()).learn(48)))


@forks
def test_the_workers_statistics_are_pooled_exactly():
    model = small(normalised_slope())
    model.learn(72, async_eval=AsyncEval([normalised_slope] * 2, model.policy, "fork"))
    seen, statistics = [0] + [0, 1, 2, 3, 0] * 18, model.env.obs_rms
    actual = statistics.count, statistics.mean[0], statistics.var[0]
    assert actual == pytest.approx((len(seen), np.mean(seen), np.var(seen)), rel=1e-5)


@forks
def test_normalising_on_one_side_only_is_reported():
    model = small(normalised_slope())
    with pytest.raises(AssertionError, match="need a VecNormalize"):
        model.learn(1, async_eval=AsyncEval([Slope], model.policy, "fork"))
    with pytest.warns(UserWarning, match="the model's does not"):
        small(Slope()).learn(1, async_eval=AsyncEval([normalised_slope], model.policy, "fork"))


@forks
@pytest.mark.parametrize(("fault", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: os._exit(3), EOFError)])
def test_a_workers_failure_is_raised_and_all_are_closed(fault, error):
    model = small(Slope())
    workers = AsyncEval([lambda: Slope(fault), Slope], model.policy, "fork")
    with pytest.raises(error):
        model.learn(1, async_eval=workers)
    assert not any(process.is_alive() for process in workers.processes)


@forks
def test_misuse_raises_and_does_not_hang():
    policy = small(Slope()).policy
    with pytest.raises(ValueError, match="spaces do not match"):
        AsyncEval([one_env], policy, "fork")
    workers = AsyncEval([Slope] * 2, policy, "fork")
    assert workers.seed(3) == [[3], [4]]
    with pytest.raises(RuntimeError, match="no jobs"):
        workers.get_results()
    workers.send_jobs(torch.zeros(2, 2), 2)
    with pytest.raises(RuntimeError, match="under way"):
        workers.get_obs_rms()
    workers.close()
    assert not any(process.is_alive() for process in workers.processes)


def test_an_edit_of_the_weights_in_place_counts():
    model = ARS("LinearPolicy", one_env(), n_delta=2, learning_rate=0.0)
    model.weights[0] = 3.0
    model.learn(1)
    assert model.policy.parameters_to_vector()[0] == 3.0


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: [each]], ids=["alone", "in a list"])
def test_a_callback_that_gives_no_answer_does_not_stop_it(wrap):
    model = ARS("LinearPolicy", one_env(), n_delta=2).learn(100, wrap(lambda *_: None))
    assert model.num_timesteps >= 100

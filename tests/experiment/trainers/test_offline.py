"""Learning from a buffer alone."""

import copy

import numpy as np
import pytest

from canter import DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, CrossQ, Rainbow, replay
from canter.common.vec_env import VecNormalize
from canter.data.collecting import Collector, VectorReplayBuffer
from canter.experiment.trainers import OfflineTrainer
from canter.training.updates import Updater
from tests.experiment.trainers.small import dqn, scripted, small, tests_for, trainer
from tests.ppo import informed
from tests.training.twins import drifts, reloaded, weights


def data_for(algorithm, env=None, **options):
    return small(algorithm, env, learning_starts=99, **options).learn(24).replay_buffer


@pytest.mark.parametrize("algorithm", [DQN, SAC, QRDQN, Rainbow, DDPG, TD3, TQC, CrossQ, "masked"])
def test_it_is_the_models_own_update_on_the_given_buffer(algorithm):
    options = dict(backend="replay" if algorithm in (DQN, SAC) else "eager", learning_rate=lambda left: 1e-2 * left)
    if algorithm == "masked":
        algorithm, options = DQN, options | dict(use_masking=True, env=informed.envs(n_envs=1))
    if algorithm in (DQN, QRDQN, Rainbow):
        options["target_update_interval"] = 4
    data = data_for(algorithm, **options)
    by_hand = small(algorithm, **options)
    by_hand.replay_buffer = copy.deepcopy(data)
    for step in range(1, 11):
        by_hand._current_progress_remaining = 1 - step / 10
        by_hand._on_step()
        by_hand.train(1, 8)

    model = small(algorithm, **options)
    own = model.replay_buffer, model.env
    info = trainer(model, 2, 5, OfflineTrainer, buffer=data, test_collector=tests_for(model)).run()
    np.testing.assert_array_equal(weights(model), weights(by_hand))
    assert (info.gradient_step, info.train_step, info.test_episode) == (10, 0, 6)
    assert (model.replay_buffer, model.env) == own and model.replay_buffer.size() == 0 and data.size() == 24


def test_a_buffer_that_was_borrowed_serves_its_owner_as_before():
    def taught(lends):
        teacher = dqn(backend="eager").learn(24)
        if lends:
            student = dqn(n_steps=3, gamma=0.5, backend="eager")
            trainer(student, 1, 2, OfflineTrainer, buffer=teacher.replay_buffer).run()
        return weights(teacher.learn(16, reset_num_timesteps=False))

    np.testing.assert_array_equal(taught(lends=True), taught(lends=False))


def test_it_runs_sealed_and_leaves_the_environment_alone(monkeypatch):
    model, sealed, step = dqn(env := scripted(3, 3)), [], Updater.step
    monkeypatch.setattr(Updater, "step", lambda *given: sealed.append(replay.is_sealed()) or step(*given))
    trainer(model, 1, 100, OfflineTrainer, buffer=data_for(DQN)).run()
    assert sum(sealed) > 95 and [each.resets + each.steps for each in env.envs] == [0, 0] and model.n_envs == 2


def test_a_loaded_model_needs_no_environment_and_keeps_its_statistics():
    trained = dqn(VecNormalize(drifts(n_envs=1)), backend="eager").learn(24)
    model, test_env = reloaded(trained), VecNormalize(drifts())
    with_env = reloaded(trained, env=trained.env)
    for each in (model, with_env):
        tests = Collector(each, test_env)
        trainer(each, 1, 4, OfflineTrainer, buffer=trained.replay_buffer, test_collector=tests).run()
        for normalizer in (test_env, each.normalization):
            np.testing.assert_array_equal(normalizer.obs_rms.mean, trained.env.obs_rms.mean)
    np.testing.assert_array_equal(weights(model), weights(with_env))
    assert model.env is None and (weights(model) != weights(trained)).any()


def test_all_of_a_collectors_data_can_be_one_batch():
    class Watching(DQN):
        def estimate(self, batch):
            seen.append(sorted(batch.rewards.ravel().tolist()))
            return super().estimate(batch)

    seen, model, data = [], small(Watching, backend="eager", buffer_size=4), VectorReplayBuffer(100, 2)
    Collector(model, drifts(), data).collect(n_episode=5, random=True, reset_before_collect=True)
    training = trainer(model, 1, 2, OfflineTrainer, buffer=data, batch_size=None)
    training.run()
    assert seen == [sorted(data[:].rew.tolist())] * 2 and training.env_step == 2 * len(data)


def test_what_cannot_be_learned_from_is_refused():
    data = data_for(DQN)
    for model, options, message in [
        (small(PPO), dict(buffer=data), "not off-policy"),
        (dqn(), {}, "nothing to learn from"),
        (dqn(), dict(buffer=[1]), "not from a list"),
        (small(SAC), dict(buffer=data), "Action spaces do not match"),
        (dqn(prioritized_replay=True), dict(buffer=data), "prioritized=True"),
        (dqn(), dict(buffer=data, step_per_collect=4), "collects nothing"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            trainer(model, kind=OfflineTrainer, **options)

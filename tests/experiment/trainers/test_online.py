"""A trainer is `learn`, by epoch."""

import numpy as np
import pytest
import torch

from canter import A2C, ARS, DDPG, DQN, PPO, QRDQN, SAC, TD3, TQC, TRPO, CrossQ, MaskablePPO, Rainbow, RecurrentPPO
from canter.common.buffers import ReplayBuffer, RolloutBuffer
from canter.common.env_util import make_vec_env
from canter.common.vec_env import VecNormalize
from canter.data.collecting import AsyncCollector, Collector, VectorReplayBuffer
from canter.envs.vec_monitor import is_monitored
from canter.experiment.trainers import OffpolicyTrainer, OnpolicyTrainer
from canter.log import TrainerLogger
from canter.training.sealed_run import SealedRun
from tests.data.collecting.scripted import Masked, dummy
from tests.experiment.trainers.small import Scripted, Written, dqn, outcome, ppo, scripted, small, tests_for, trainer
from tests.resume.runs import At
from tests.training import twins
from tests.training.twins import CHOICE, VECTOR, drifts, weights

RARER = [TRPO, MaskablePPO, RecurrentPPO, QRDQN, Rainbow, DDPG, TD3, TQC, CrossQ]


def falling(progress):
    return 1e-2 * progress


@pytest.mark.parametrize("algorithm", [PPO, A2C, DQN, SAC, *RARER])
def test_it_ends_where_learn_does_with_schedules_over_the_whole_run(algorithm):
    options = dict(learning_rate=falling, backend="eager" if algorithm in RARER else "replay")
    steps = 16 if algorithm in RARER else 32
    expected = outcome(small(algorithm, **options).learn(2 * steps))
    model = small(algorithm, **options)
    info = trainer(model, 2, steps, test_collector=tests_for(model), logger=Written(train_interval=5)).run()
    assert outcome(model) == expected
    assert (info.train_step, info.test_episode, info.train_episode) == (2 * steps, 6, len(model.ep_info_buffer))


def test_a_search_runs_whole_iterations():
    model = small(ARS)
    epochs = list(trainer(model, 3, 30, test_collector=tests_for(model), episode_per_collect=4, batch_size=None))
    steps = np.diff([0, *(each.info_stat.train_step for each in epochs)])
    assert len(steps) == 3 and steps.min() >= 30 and epochs[-1].train_collect_stat.n_collected_episodes == 4
    assert epochs[-1].info_stat.train_episode == 4 * epochs[-1].info_stat.gradient_step
    np.testing.assert_array_equal(weights(model), weights(small(ARS).learn(steps.sum())))


@pytest.mark.parametrize(
    ("make", "given", "built", "gradient_steps"),
    [
        (
            ppo,
            dict(step_per_collect=16, repeat_per_collect=2, batch_size=8),
            dict(n_steps=4, n_epochs=5, batch_size=4),
            16,
        ),
        (dqn, dict(step_per_collect=4, update_per_step=0.5, batch_size=8), dict(train_freq=3, batch_size=5), 28),
    ],
)
def test_arguments_become_the_models_options(make, given, built, gradient_steps):
    expected = outcome((make() if make is ppo else make(train_freq=4, gradient_steps=2)).learn(64))
    assert trainer(model := make(**built), **given).run().gradient_step == gradient_steps
    assert outcome(model) == expected


def test_longer_collections_keep_the_models_rate_of_updates():
    trainer(model := dqn(train_freq=2), step_per_collect=8).run()
    assert (model.train_freq.frequency, model.gradient_steps) == (8, 4)


def test_collections_of_episodes_get_their_share_of_updates():
    model = dqn(scripted(6), learning_starts=0)
    info = trainer(model, 2, 20, episode_per_collect=2, update_per_step=0.25).run()
    assert (info.train_step, info.train_episode, info.gradient_step) == (48, 8, 12)


def test_no_batch_size_means_all_the_data():
    info = trainer(model := ppo(backend="eager"), batch_size=None).run()
    assert (model.batch_size, info.gradient_step) == (16, 8)

    class Watching(DQN):
        def estimate(self, batch):
            seen.append(sorted(batch.rewards.ravel().tolist()))
            return super().estimate(batch)

    seen, model = [], small(Watching, drifts(), backend="eager", buffer_size=24)
    trainer(model, 1, 32, batch_size=None, step_per_collect=8, update_per_step=1 / 8).run()
    assert [*map(len, seen)] == [16, 24, 24] and seen[-1] == sorted(model.replay_buffer.rewards.ravel().tolist())


def test_the_sealed_loop_runs_through_an_epoch(monkeypatch):
    model, spans, iterate = dqn(make_vec_env("MountainCar-v0", 1), train_freq=2), [], SealedRun.iterate

    def noting(*given):
        first = model.num_timesteps
        iterate(*given)
        spans.append(model.num_timesteps - first)

    monkeypatch.setattr(SealedRun, "iterate", noting)
    timing = trainer(model, 2, 300).run().timing
    assert sum(spans) >= 570 and len(spans) == 2
    assert 0 < timing.train_time_update < timing.train_time_update + timing.train_time_collect <= timing.total_time


# Collectors


@pytest.mark.parametrize("make", [ppo, dqn])
def test_the_train_collectors_environment_and_counters_are_the_ones_used(make):
    model, env = make(unused := scripted(3)), scripted(4, 8)
    collector = Collector(model, env)
    trainer(model, train_collector=collector).run()
    assert [each.steps for each in (*env.envs, *unused.envs)] == [32, 32, 0] and model.get_env() is env
    assert (collector.collect_step, collector.collect_episode) == (64, 12) and collector.collect_time > 0
    assert collector.collect(n_step=2).n_collected_steps == 2


def test_a_collector_around_the_models_own_environment_keeps_its_seed():
    expected = outcome(dqn(twins.Drift()).learn(64))
    model = dqn(env := twins.Drift())
    trainer(model, train_collector=Collector(model, env)).run()
    assert outcome(model) == expected


@pytest.mark.parametrize("is_vector", [False, True])
def test_the_train_collectors_buffer_is_the_one_filled_and_learned_from(is_vector):
    def trained(**options):
        return outcome(dqn(drifts(), **options).learn(64))

    expected, model = trained(buffer_size=40), dqn(drifts())
    buffer = VectorReplayBuffer(40, 2) if is_vector else ReplayBuffer(40, VECTOR, CHOICE, "cpu", n_envs=2)
    trainer(model, train_collector=Collector(model, model.env, buffer)).run()
    assert outcome(model) == expected != trained()
    assert len(buffer) == 40 if is_vector else model.replay_buffer is buffer


def test_a_rollout_buffer_is_taken_too_and_a_vector_buffer_is_left_empty():
    expected, model, unused = outcome(ppo().learn(64)), ppo(), VectorReplayBuffer(20, 2)
    trainer(model, train_collector=Collector(model, model.env, unused)).run()
    assert outcome(model) == expected and len(unused) == 0
    model = ppo()
    buffer = RolloutBuffer(3, VECTOR, CHOICE, "cpu", n_envs=2)
    trainer(model, train_collector=Collector(model, model.env, buffer)).run()
    assert outcome(model) == expected and model.rollout_buffer is buffer


@pytest.mark.parametrize(
    ("how", "resets", "counted", "stored"),
    [
        (None, 1, 13, 13),
        ({}, 2, 8, 13),
        (dict(reset_collector_buffers=True), 2, 8, 8),
        (dict(reset_buffer=True), 2, 8, 8),
    ],
)
def test_what_a_reset_keeps(how, resets, counted, stored):
    model = dqn(env := Scripted(100))
    collector = Collector(model, model.env, model.replay_buffer)
    collector.collect(n_step=5, random=True, reset_before_collect=True)
    training = trainer(model, 1, 8, train_collector=collector)
    if how is not None:
        training.reset(**how)
    info = training.run(reset_prior_to_run=False)
    assert (env.resets, info.train_step, model.replay_buffer.size(), training.env_step) == (resets, counted, stored, 8)


def test_modes():
    class Watching(PPO):
        def _act(self, *given):
            seen.add(("collect", self.policy.training, self.in_training_step))
            return super()._act(*given)

        def extra_loss(self, *given):
            seen.add(("update", self.policy.training, self.in_training_step))

    class Tested(Scripted):
        def step(self, action):
            seen.add(("test", model.policy.training, model.in_training_step))
            return super().step(action)

    seen, model = set(), small(Watching, backend="eager")
    for _ in trainer(model, 2, 16, test_collector=Collector(model, Tested())):
        assert not model.in_training_step
    assert seen == {("collect", False, True), ("update", True, True), ("test", False, False)}


def test_tests_get_the_training_statistics_and_leave_them_alone():
    expected, model = outcome(ppo(VecNormalize(drifts())).learn(64)), ppo(VecNormalize(drifts()))
    test_env = VecNormalize(drifts())
    for _ in trainer(model, test_collector=Collector(model, test_env)):
        assert test_env.obs_rms.count == model.env.obs_rms.count == pytest.approx(model.num_timesteps + 2, abs=1e-3)
        np.testing.assert_array_equal(test_env.obs_rms.mean, model.env.obs_rms.mean)
    assert outcome(model) == expected and test_env.training
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="does not scale observations"):
        trainer(model, test_collector=Collector(model, drifts()))


def test_a_collector_of_the_bare_policy_tests_with_the_models_statistics_and_masks():
    model = ppo(VecNormalize(dummy([[5], [3]], Masked)), use_masking=True, backend="eager")
    test_env = VecNormalize(dummy([[5]], Masked))  # which refuses a masked action
    trainer(model, 1, 16, test_collector=Collector(model.policy, test_env)).run()
    assert model.env.obs_rms.mean.all()
    np.testing.assert_array_equal(test_env.obs_rms.mean, model.env.obs_rms.mean)


@pytest.mark.parametrize("make", [ppo, dqn])
@pytest.mark.parametrize("tests_there", [False, True])
def test_returns_are_unscaled_in_an_environment_without_a_monitor(make, tests_there):
    model = make(VecNormalize(inner := scripted(4, 2, pay=(100.0,))), backend="eager")
    tests = Collector(model, model.env) if tests_there else None
    epochs = list(trainer(model, 2, 16, step_per_collect=16, test_collector=tests))
    assert [stats.train_collect_stat.returns.tolist() for stats in epochs] == [[100] * 6] * 2
    assert model.env.venv is inner


def test_an_episode_that_the_collector_began_is_reported_whole():
    model = dqn(dummy([[10]]), backend="eager")
    collector = Collector(model, model.env, model.replay_buffer)
    collector.collect(n_step=6, random=True, reset_before_collect=True)
    stats = next(trainer(model, 1, 4, train_collector=collector, step_per_collect=4)).train_collect_stat
    assert (stats.lens.tolist(), stats.returns.tolist()) == ([10], [model.replay_buffer.rewards[:10].sum()])


def test_a_rate_of_exploration_for_a_test_does_not_reach_training():
    def actions(test_fn):
        model = dqn(exploration_initial_eps=0, exploration_final_eps=0, learning_starts=0, backend="eager")
        trainer(model, 4, 2, test_collector=tests_for(model), test_fn=lambda *_: test_fn(model)).run()
        return model.replay_buffer.actions.tolist(), model.exploration_rate

    assert actions(lambda model: setattr(model, "exploration_rate", 1.0)) == actions(lambda model: None)
    assert actions(lambda model: model.set_eps(0.5))[1] == 0.5


def test_after_a_test_in_the_training_environment_new_episodes_start():
    model = dqn(env := Scripted(5))
    trainer(model, 2, 7, test_collector=Collector(model, env), episode_per_test=1).run()
    ages = (model.replay_buffer.next_observations[:14, 0, 0] * 100).round().tolist()
    assert ages == [1, 2, 3, 4, 5, 1, 2] * 2 and model.replay_buffer.timeouts[6, 0] == 1


# Epochs


def test_trainers_can_take_turns_be_left_and_go_on():
    expected, models = weights(dqn().learn(96)), [dqn(), dqn()]
    first, second = (trainer(model, 3) for model in models)
    for one, other in zip(first, second):
        if one.epoch == other.epoch == 2:
            break
    assert first.run(reset_prior_to_run=False).train_step == 96 and (second.epoch, second.env_step) == (2, 64)
    np.testing.assert_array_equal(weights(models[0]), expected)
    models[1].learn(4)
    with pytest.raises(RuntimeError, match="has begun a run on this model"):
        next(second)


def test_raising_max_epoch_trains_on():
    expected, model = outcome(dqn().learn(64).learn(32, reset_num_timesteps=False)), dqn()
    training = trainer(model, test_collector=tests_for(model))
    assert training.run().train_step == training.run(reset_prior_to_run=False).train_step == 64
    training.max_epoch = 3
    info = training.run(reset_prior_to_run=False)
    assert (info.train_step, info.test_episode, training.epoch) == (96, 8, 3) and outcome(model) == expected


def test_lowering_max_epoch_ends_the_run():
    training = trainer(model := ppo(), 5, 16)
    next(training)
    training.max_epoch = 1
    assert next(training, None) is None and (training.epoch, model.num_timesteps) == (1, 16)
    training.max_epoch = 2
    assert [stats.epoch for stats in iter(lambda: next(training, None), None)] == [2]


def test_collecting_between_epochs_does_not_shorten_them():
    model = dqn(env := Scripted())
    collector = Collector(model, model.env, model.replay_buffer)
    for _ in trainer(model, 2, 8, train_collector=collector):
        collector.collect(n_step=20)
    assert env.steps == collector.collect_step == 56


def test_what_train_fn_changes_takes_effect():
    def freeze(epoch, env_step):
        model.learning_rate = 1e-2 if env_step < 40 else 0.0
        kept[env_step] = model.q_net.parameters_to_vector()

    model, kept = dqn(make_vec_env("MountainCar-v0", 1)), {}
    trainer(model, train_fn=freeze).run()
    assert [*kept] == [*range(64)] and (kept[39] != kept[40]).any() and (kept[40] == kept[63]).all()


def test_a_callback_can_stop_training_in_the_middle_of_an_epoch():
    model = dqn()
    epochs = list(trainer(model, 5, test_collector=tests_for(model), callback=At(40, lambda: False)))
    assert [(each.info_stat.train_step, each.test_collect_stat is None) for each in epochs] == [(32, False), (40, True)]


def test_updates_are_reported_and_logged():
    model, logger = ppo(), Written(train_interval=1, update_interval=1)
    update = list(trainer(model, logger=logger))[-1].training_stat
    assert update.value_loss == model.logger.name_to_value["train/value_loss"]
    steps, losses = zip(*logger.of("update", "value_loss"))
    assert steps == (4, 8, 12, 16) and update.smoothed_loss["value_loss"] == pytest.approx(np.mean(losses))


def test_a_second_run_is_logged_and_saved_like_the_first(tmp_path):
    model, logger, saved = ppo(), TrainerLogger(tmp_path), []
    options = dict(test_collector=tests_for(model), save_checkpoint_fn=lambda epoch, *_: saved.append(epoch))
    training = trainer(model, 2, 16, logger=logger, **options)
    training.run(), training.run(), logger.finalize()
    assert saved == [1, 2] * 2
    assert logger.restore_logged_data(tmp_path)["test"]["env_step"].tolist() == [0, 16, 32] * 2


def test_what_is_printed(capsys):
    model = dqn(scripted(4))
    trainer(model, test_collector=Collector(model, scripted(2)), verbose=True, show_progress=True).run()
    lines = capsys.readouterr().out.splitlines()
    assert lines[2] == "Epoch #2: test return 1 +/- 0, best 1 +/- 0 in epoch #0"
    assert lines[3].startswith("Epoch #2") and "32/32  return 1 " in lines[3]


def test_the_bar_moves_on_a_terminal_and_changes_nothing(monkeypatch, capsys):
    expected = outcome(dqn().learn(64))
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    trainer(model := dqn(), show_progress=True).run()
    assert outcome(model) == expected and " 1/32" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (PPO, dict(episode_per_collect=2), "rollouts have a fixed length"),
        (PPO, dict(update_per_step=0.5), "cannot honour update_per_step=0.5"),
        (PPO, dict(batch_size=1), "one advantage alone"),
        (PPO, dict(kind=OffpolicyTrainer), "use OnpolicyTrainer"),
        (PPO, dict(buffer=object()), "for OfflineTrainer"),
        (PPO, dict(step_per_epoch=None), "step_per_epoch must be a whole number"),
        (PPO, dict(stop_fn=bool), "without a test_collector"),
        (PPO, dict(resume_from_log=True), "needs the logger"),
        (PPO, dict(logger="logs"), "must be a BaseLogger"),
        (PPO, dict(train_collector=drifts()), "must be a Collector"),
        (TRPO, dict(repeat_per_collect=2), "does not go over a collection again"),
        (ARS, dict(step_per_collect=10), "collects whole episodes"),
        (ARS, dict(episode_per_collect=3), "= 4 episodes"),
        (DQN, dict(kind=OnpolicyTrainer), "use OffpolicyTrainer"),
        (DQN, dict(repeat_per_collect=4), "cannot honour repeat_per_collect=4"),
        (DQN, dict(step_per_collect=4, episode_per_collect=1), "not both"),
        (DQN, dict(step_per_collect=4, update_per_step=0.1), "makes no gradient step"),
        (DQN, dict(update_per_step=float("nan")), "above 0"),
        (Rainbow, dict(batch_size=None), "priorities"),
    ],
)
def test_what_cannot_be_honoured_is_refused(algorithm, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        trainer(small(algorithm), **options)


@pytest.mark.filterwarnings("ignore:.*AsyncCollector waits")
def test_collectors_that_cannot_serve_are_refused():
    class Own(Collector):
        def _collect(self, **amounts):
            return super()._collect(**amounts)

    model, other = dqn(), ppo()
    filled = Collector(other, drifts(), VectorReplayBuffer(20, 2))
    filled.collect(n_step=2, random=True, reset_before_collect=True)
    for learner, name, collector, message in [
        (model, "train", Collector(dqn(), drifts()), "another policy's"),
        (model, "train", AsyncCollector(model, drifts()), "not an AsyncCollector"),
        (model, "test", Collector(model, drifts(), model.replay_buffer), "would empty"),
        (model, "train", Collector(model, drifts(), ReplayBuffer(9, VECTOR, CHOICE, n_envs=3)), "n_envs=3"),
        (other, "train", Collector(other, drifts(), model.replay_buffer), "cannot keep its experience"),
        (other, "train", filled, "not from the 2 steps"),
        (other, "train", Own(other, drifts()), "Own's own way would never run"),
        (other, "train", Collector(other, drifts(), use_masking=True), "training follows the model's"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(learner, **{f"{name}_collector": collector})


@pytest.mark.parametrize("name", ["training_step", "policy_update_fn", "test_step"])
def test_a_subclass_whose_step_would_never_run_is_refused(name):
    with pytest.raises(TypeError, match=f"Own.{name} would never be called"):
        trainer(ppo(), kind=type("Own", (OnpolicyTrainer,), {name: print}))


def test_inside_inference_mode_it_still_trains():
    expected, model = outcome(ppo().learn(64)), ppo()
    with torch.inference_mode():
        trainer(model).run()
    assert outcome(model) == expected


@pytest.mark.parametrize("make", [ppo, dqn])
@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_the_episodes_of_an_environment_that_is_set_within_an_epoch_are_counted_whole(make, wrap):
    model, other = make(scripted(4), backend="eager"), wrap(scripted(5, pay=(7.0,)))
    info = trainer(model, 2, 32, train_fn=lambda _, step: step == 16 and model.set_env(other)).run()
    assert [(each["r"], each["l"]) for each in model.ep_info_buffer] == [(1, 4)] * 4 + [(7, 5)] * 9
    assert info.train_episode == 13 and model.env is other and not is_monitored(other)

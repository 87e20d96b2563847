"""Hooks, counts and logs against Tianshou's trainers, on episodes that no action changes."""

import dataclasses
import inspect

import numpy as np
import pytest

from canter.common.buffers import ReplayBuffer
from canter.data.collecting import Collector
from canter.experiment import trainers
from tests import oracles
from tests.experiment.trainers.small import QUIET, Written, dqn, ppo, scripted
from tests.training.twins import CHOICE, VECTOR

ts = oracles.tianshou()


class Idle(ts.policy.BasePolicy):
    def forward(self, batch, state=None, **_):
        return ts.data.Batch(act=np.zeros(len(batch.obs), int))

    def learn(self, batch, **_):
        return ts.policy.TrainingStats()


class Calling(Written):
    def save_data(self, epoch, env_step, gradient_step, save_checkpoint_fn=None):
        save_checkpoint_fn(epoch, env_step, gradient_step)


def story(is_peer, name, scores, goal, train_pay=1.0, **options):
    """All that the hooks and the logger are told. The test of epoch i pays `scores[i]`."""
    told, pay, logger = [], [0.0], Calling(train_interval=1, update_interval=1)
    kind = {"kind": ts.env.DummyVectorEnv} if is_peer else {}
    train_env, test_env = scripted(5, 7, pay=[train_pay], **kind), scripted(3, 4, pay=pay, **kind)
    if is_peer:
        policy, collector = Idle(action_space=CHOICE), ts.data.Collector
        buffer = ts.data.VectorReplayBuffer(200, 2)
    else:
        policy = ppo(train_env, n_epochs=1) if name == "OnpolicyTrainer" else dqn(train_env, learning_starts=0)
        collector, buffer = Collector, None
    collectors = dict(train_collector=collector(policy, train_env, buffer), test_collector=collector(policy, test_env))
    if name == "OfflineTrainer":
        data = buffer if is_peer else ReplayBuffer(200, VECTOR, CHOICE, "cpu", n_envs=2)
        collector(policy, train_env, data).collect(n_step=20, reset_before_collect=True)
        collectors |= dict(train_collector=None, buffer=data)
    else:
        options["train_fn"] = lambda *where: told.append(("train", *where))

    def test_fn(epoch, env_step):
        pay[0] = scores[epoch]
        told.append(("test", epoch, env_step))

    training = getattr(ts.trainer if is_peer else trainers, name)(
        policy,
        max_epoch=3,
        batch_size=8,
        episode_per_test=3,
        test_fn=test_fn,
        stop_fn=lambda score: told.append(("stop?", score)) or score >= goal,
        save_best_fn=lambda given: told.append(("best", given is policy)),
        save_checkpoint_fn=lambda *where: told.append(("checkpoint", *where)),
        logger=logger,
        **QUIET | collectors | options,
    )
    for stats in training:
        counts = dataclasses.asdict(stats.info_stat) | {"timing": None}
        told.append((stats.epoch, counts, training.best_epoch, training.env_step, described(stats.test_collect_stat)))
        if name != "OfflineTrainer":
            told.append(described(stats.train_collect_stat))
    keys = ("train", "returns_stat/mean"), ("train", "lens_stat/max"), ("test", "n_collected_steps")
    return told, [logger.of(*key) for key in (*keys, ("info", "best_reward"))]


def described(stats):
    return stats and (stats.n_collected_steps, stats.n_collected_episodes, [*stats.returns], sorted(stats.lens))


ON_POLICY = dict(name="OnpolicyTrainer", step_per_epoch=40, step_per_collect=16, repeat_per_collect=1)
OFF_POLICY = dict(name="OffpolicyTrainer", step_per_epoch=15, step_per_collect=4, update_per_step=0.5)
OFFLINE = dict(name="OfflineTrainer", step_per_epoch=5)


@pytest.mark.parametrize("setting", [ON_POLICY, OFF_POLICY, OFFLINE], ids=lambda setting: setting["name"])
@pytest.mark.parametrize(
    "case",
    [
        dict(scores=[2, 1, 3, 3], goal=9),
        dict(scores=[0, 1, 5, 9], goal=4, test_in_train=False),
        dict(scores=[0, 1, 2, 0], goal=4, train_pay=5.0),
        dict(scores=[3, 2, 1, 2], goal=9, reward_metric=np.negative),
    ],
    ids=["to the end", "to the goal", "tests in training that fail", "a metric"],
)
def test_hooks_counts_and_logs_are_tianshous(setting, case):
    ours, theirs = (story(is_peer, **setting, **case) for is_peer in (False, True))
    if "train_pay" in case:  # there Tianshou keeps no test as the best, and has not yet updated
        ours, theirs = ([each for each in told if each[0] in ("train", "test", "stop?")] for told, _ in (ours, theirs))
    assert ours == theirs


def test_a_test_in_training_that_meets_the_goal_ends_the_run_and_keeps_the_model():
    case = dict(scores=[0, 1, 6, 0], goal=4, train_pay=5.0)
    (ours, _), (theirs, _) = (story(is_peer, **OFF_POLICY, **case) for is_peer in (False, True))
    assert [each for each in ours if each[0] == "test"] == [each for each in theirs if each[0] == "test"]
    assert ours[-2][1]["best_reward"] == theirs[-2][1]["best_reward"] == 6 and ours[-2][-1] is theirs[-2][-1] is None
    assert ours[-4:-2] == [("best", True), ("stop?", 6)]


def test_arguments_and_statistics_have_tianshous_names():
    theirs = [*inspect.signature(ts.trainer.BaseTrainer).parameters]
    assert [*inspect.signature(trainers.BaseTrainer).parameters][: len(theirs)] == theirs
    assert [*inspect.signature(trainers.test_episode).parameters] == [
        *inspect.signature(ts.trainer.test_episode).parameters
    ]
    for name in ("EpochStats", "InfoStats", "TimingStats"):
        assert [*getattr(trainers, name).__dataclass_fields__] == [*getattr(ts.data, name).__dataclass_fields__]

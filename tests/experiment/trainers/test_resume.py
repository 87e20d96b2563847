"""A trainer that is interrupted, built again and run, ends as if it had never stopped."""

import dataclasses
import os
import signal

import pytest

from canter import DQN
from canter.common.vec_env import VecNormalize
from canter.data.collecting import Collector
from canter.experiment.trainers import OfflineTrainer
from canter.log import TrainerLogger, restore_logged_data
from canter.training.interludes import Interlude
from canter.training.resume import FolderLock, ResumeError
from tests.experiment.trainers.small import dqn, outcome, ppo, tests_for, trainer
from tests.experiment.trainers.test_offline import data_for
from tests.resume.runs import At, Crash
from tests.training.twins import drifts


def build(kind, folder, **options):
    model = ppo(VecNormalize(drifts())) if kind == "on-policy" else dqn()
    test_env = VecNormalize(drifts()) if kind == "on-policy" else drifts()
    test_env.seed(7)
    if kind == "offline":
        options |= dict(kind=OfflineTrainer, buffer=data_for(DQN))
    else:
        options["train_collector"] = Collector(model, model.env)
    options["logger"] = TrainerLogger(folder / "logs", train_interval=10, update_interval=10)
    return trainer(model, 3, test_collector=Collector(model, test_env), **options)


def ending(training, folder):
    info = dataclasses.asdict(training.run()) | {"timing": None}
    training.logger.finalize()
    logs = restore_logged_data(folder / "logs")
    curves = [logs["test"]["returns_stat"]["mean"], logs["test"]["env_step"], logs["update"]["gradient_step"]]
    curves += [logs["train"]["returns_stat"]["mean"]] if "train" in logs else []
    where = training.epoch, training.best_epoch, training.env_step
    return info, where, [curve.tolist() for curve in curves], outcome(training.policy)


@pytest.mark.filterwarnings("error::canter.training.resume.ResumeWarning")
@pytest.mark.parametrize("kind", ["on-policy", "off-policy", "offline"])
def test_weights_scores_counts_and_logs_come_out_the_same(kind, tmp_path):
    expected = ending(build(kind, tmp_path / "whole"), tmp_path / "whole")
    saving = dict(checkpoint_dir=tmp_path / "checkpoints", checkpoint_every=44)
    for step in (10, 70):
        training = build(kind, tmp_path, callback=At(step), **saving)
        with pytest.raises(Crash):
            training.run()
        training.logger.finalize()
    for _ in range(2):  # the second finds it finished
        assert ending(build(kind, tmp_path, **saving), tmp_path) == expected


def test_after_ctrl_c_the_same_trainer_goes_on(tmp_path):
    expected = ending(build("off-policy", tmp_path / "whole"), tmp_path / "whole")
    interrupt = At(50, lambda: os.kill(os.getpid(), signal.SIGINT))
    training = build("off-policy", tmp_path, callback=interrupt, checkpoint_dir=tmp_path / "checkpoints")
    with pytest.raises(KeyboardInterrupt):
        training.run()
    with pytest.raises(RuntimeError, match="Call run"):
        next(training)
    assert ending(training, tmp_path) == expected


def test_between_epochs_it_holds_neither_the_folder_nor_the_signals(tmp_path):
    handler, first = signal.getsignal(signal.SIGINT), trainer(dqn(), 3, checkpoint_dir=tmp_path, checkpoint_every=32)
    assert next(first).epoch == 1 and signal.getsignal(signal.SIGINT) is handler
    with FolderLock(tmp_path) as lock:
        assert lock._lock is not None
    assert [each.epoch for each in trainer(dqn(), 3, checkpoint_dir=tmp_path)] == [2, 3]
    with pytest.raises(ResumeError, match="have changed while this run was paused"):
        next(first)
    with pytest.raises(ResumeError, match="max_epoch was 3, and is now 4"):
        trainer(dqn(), 4, checkpoint_dir=tmp_path).run()


def test_a_run_that_met_its_goal_stays_ended(tmp_path):
    for _ in range(2):
        model = dqn()
        options = dict(test_collector=tests_for(model), stop_fn=lambda _: True, test_in_train=False)
        training = trainer(model, 5, checkpoint_dir=tmp_path, **options)
        assert training.run().train_step == 32 and training.stop_fn_flag


def test_a_run_that_a_callback_has_ended_between_iterations_stays_ended(tmp_path):
    class Prune(Interlude):
        def _on_interlude(self):
            return False

    for _ in range(2):
        training = trainer(dqn(), 5, callback=Prune(40), checkpoint_dir=tmp_path, checkpoint_every=40)
        assert (training.run().train_step, training.epoch) == (40, 2)


def test_two_runs_in_one_folder_are_told_apart(tmp_path):
    def script(**saving):
        model = dqn()
        return [trainer(model, epochs, **saving).run().train_step for epochs in (1, 2)], outcome(model)

    assert script() == script(checkpoint_dir=tmp_path) == script(checkpoint_dir=tmp_path)


def test_resuming_from_the_log_goes_on_with_counts_and_schedules(tmp_path):
    def build(**options):
        model, logger = dqn(learning_rate=lambda left: left / 100), TrainerLogger(tmp_path)
        return trainer(model, 4, logger=logger, save_checkpoint_fn=lambda *where: saved.append(where), **options)

    saved = []
    next(first := build())
    first.logger.finalize()
    second = build(resume_from_log=True)
    assert next(second).training_stat.learning_rate == pytest.approx(0.005)
    second.run(reset_prior_to_run=False)
    second.logger.finalize()
    assert saved == [(1, 32, 24), (2, 64, 56), (3, 96, 88), (4, 128, 120)]

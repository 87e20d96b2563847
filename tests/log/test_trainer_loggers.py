import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_equal
from torch.utils.tensorboard import SummaryWriter

from canter.log import BaseLogger, LazyLogger, TensorboardLogger, TrainerLogger, restore_logged_data
from tests.oracles import tianshou

FAR = 2**24 + 1


def run_epochs(logger, first, last, scale=1):
    for epoch in range(first, last + 1):
        for step in range(epoch * 100 - 75, epoch * 100 + 1, 25):
            logger.log_train_data({"n": step * scale, "stat": {"mean": 0.5}, "returns": np.ones(2), "no": None}, step)
            logger.log_update_data({"loss": step / 4}, step // 5)
        logger.log_test_data({"returns_stat": {"mean": epoch * scale}}, epoch * 100)
        logger.save_data(epoch, epoch * 100, epoch * 20, (lambda *_: "path") if epoch % 2 == 0 else None)
        logger.log_info_data({"best": epoch}, epoch)


def test_the_same_calls_log_what_tianshous_logger_does(tmp_path):
    peer = tianshou("utils.logger.tensorboard").TensorboardLogger
    for name, kind in {"ours": TensorboardLogger, "theirs": peer}.items():
        logger = kind(SummaryWriter(str(tmp_path / name)), 60, 1, 12)
        run_epochs(logger, 1, 3)
        assert logger.restore_data() == (2, 200, 40)
        logger.finalize()
    expected = peer.restore_logged_data(str(tmp_path / "theirs"))
    del expected["save"]["save"]  # a second copy of the same three counts
    assert_equal(peer.restore_logged_data(str(tmp_path / "ours")), expected)
    assert_equal(TensorboardLogger.restore_logged_data(tmp_path / "ours"), expected)


@pytest.mark.parametrize("options", [{}, {"delimiter": "|", "parent_key": "top"}, {"exclude_arrays": False}])
def test_a_dict_is_flattened_as_tianshou_does(tmp_path, options):
    data = {"a": 1, "b": {"c": np.float32(2), "d": {"e": np.arange(2)}, "text": "x", "list": [1]}, "none": None}
    peer = tianshou("utils.logger.tensorboard").TensorboardLogger(None)
    assert_equal(LazyLogger().prepare_dict_for_logging(data, **options), peer.prepare_dict_for_logging(data, **options))


@pytest.mark.parametrize("name", ["csv", "json", "log", "tensorboard"])
def test_a_trainer_that_goes_back_to_its_last_save_leaves_the_log_of_one_that_never_stopped(tmp_path, name):
    def logger(folder):
        return TrainerLogger(tmp_path / folder, [name], train_interval=60, update_interval=12)

    run_epochs(whole := logger("whole"), 1, 4)
    run_epochs(first := logger("run"), 1, 2)
    run_epochs(first, 3, 3, scale=-1)
    first.finalize()
    second = logger("run")
    assert second.restore_data() == (2, 200, 40)
    run_epochs(second, 3, 4)
    whole.finalize()
    second.finalize()
    assert_equal(restore_logged_data(tmp_path / "run"), restore_logged_data(tmp_path / "whole"))
    assert restore_logged_data(tmp_path / "run")["test"]["returns_stat"]["mean"].tolist() == [1, 2, 3, 4]


def test_tensorboard_keeps_large_counts_exact(tmp_path):
    logger = TensorboardLogger(tmp_path, write_flush=False)
    assert logger.restore_data() == (0, 0, 0)
    logger.save_data(1, FAR, FAR + 2, lambda *_: None)
    assert logger.restore_data() == (1, FAR, FAR + 2)
    logger.finalize()


def test_a_custom_logger_chooses_what_is_written(tmp_path):
    @dataclasses.dataclass
    class Stats:
        returns: np.ndarray

    class Best(TrainerLogger):
        def prepare_dict_for_logging(self, log_data):
            return {"best": log_data["returns"].max(), "note": "=mine"}

    class Listed(BaseLogger):
        def write(self, step_type, step, data):
            rows.append((step_type, step, data))

    rows = []
    for logger in (Best(tmp_path), Listed(), LazyLogger()):
        logger.log_test_data(Stats(np.array([1.0, 4.0])), 10)
        logger.finalize()
    assert_equal(restore_logged_data(tmp_path), {"test": {"env_step": [10], "best": [4.0], "note": ["=mine"]}})
    assert rows == [("test/env_step", 10, {})]

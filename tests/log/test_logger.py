import io
import math
import os
import pickle
import subprocess
import sys
import tempfile

import numpy as np
import pytest
from stable_baselines3.common import logger as peer

from canter.common.logger import (
    DEBUG,
    DISABLED,
    FormatUnsupportedError,
    HumanOutputFormat,
    Image,
    Logger,
    configure,
    read_csv,
    read_json,
)
from canter.log.logger import configure_logger, get_latest_run_id


@pytest.fixture(autouse=True)
def private_temp_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("temp")))
    monkeypatch.delenv("SB3_LOGDIR", raising=False)
    monkeypatch.delenv("SB3_LOG_FORMAT", raising=False)


def test_tables_and_messages_look_as_in_stable_baselines3():
    def session(logger_class, format_class):
        stream = io.StringIO()
        logger = logger_class(None, [format_class(stream)])
        logger.record("train/loss", 0.123456)
        logger.record("train/deep/key", np.float32(0.5))
        logger.record("time/fps", 12345)
        logger.record("time/" + "k" * 50, "v" * 50)
        logger.record("plain", [1, 2])
        logger.record("hidden", 1, exclude="stdout")
        logger.record("shown", 1e-9, exclude=("csv", "json"))
        for value in (1.0, None, 2.0, 6.0):
            logger.record_mean("mean", value)
        logger.dump()
        logger.debug("hidden")
        logger.info("shown", 1)
        logger.set_level(DEBUG)
        logger.debug("shown", 2)
        logger.set_level(DISABLED)
        logger.error("hidden")
        logger.record("kept", 1)
        logger.dump()
        return stream.getvalue(), dict(logger.name_to_value), dict(logger.name_to_excluded)

    assert session(Logger, HumanOutputFormat) == session(peer.Logger, peer.HumanOutputFormat)


def test_mean_restarts_at_each_dump_and_keeps_infinity():
    logger = Logger(None, [])
    logger.record_mean("x", 100.0)
    logger.dump()
    for value in (1.0, 2.0):
        logger.record_mean("x", value)
    for value in (math.inf, 1.0):
        logger.record_mean("y", value)
    assert logger.name_to_value == {"x": 1.5, "y": math.inf}


def test_text_with_newlines_stays_on_its_row():
    stream = io.StringIO()
    HumanOutputFormat(stream).write({"note": "a\nb"}, {})
    assert stream.getvalue().splitlines() == ["-" * 14, "| note | a b |", "-" * 14]


def test_keys_that_shorten_to_the_same_label_are_refused():
    with pytest.raises(ValueError, match=r"Key.*truncated"):
        HumanOutputFormat(io.StringIO(), max_length=8).write({"a/long_one": 1, "a/long_two": 2}, {})


def test_each_format_skips_only_what_is_excluded_from_it(tmp_path):
    logger = configure(tmp_path, ["log", "csv", "json"])
    for name in ("log", "csv", "json"):
        logger.record(f"not_{name}", 1, exclude=name)
    logger.dump()
    logger.close()
    assert list(read_csv(tmp_path / "progress.csv")) == ["not_log", "not_json"]
    assert list(read_json(tmp_path / "progress.json")) == ["not_log", "not_csv"]
    assert [line.split()[1] for line in (tmp_path / "log.txt").read_text().splitlines() if "|" in line] == [
        "not_csv",
        "not_json",
    ]


@pytest.mark.parametrize("name", ["stdout", "log", "csv", "json"])
def test_media_in_a_text_format_says_how_to_exclude_it(tmp_path, name):
    logger = configure(tmp_path, [name])
    logger.record("picture", Image(np.zeros((2, 2)), "HW"))
    with pytest.raises(FormatUnsupportedError, match=f"image.*{name}.*exclude=") as caught:
        logger.dump()
    logger.close()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_second_run_in_a_folder_keeps_the_rows_of_the_first(tmp_path):
    for key in ("first", "second"):
        logger = configure(tmp_path, ["log", "csv", "json"])
        logger.record(key, 1.5)
        logger.dump()
        logger.close()
    for table in (read_csv(tmp_path / "progress.csv"), read_json(tmp_path / "progress.json")):
        assert table.fillna(0).to_dict("list") == {"first": [1.5, 0], "second": [0, 1.5]}
    assert {"first", "second"} <= set((tmp_path / "log.txt").read_text().split())


def test_outputs_of_stable_baselines3_work_in_this_logger(tmp_path):
    logger = Logger(None, [peer.CSVOutputFormat(str(tmp_path / "peer.csv"))])
    logger.record("x", 3)
    logger.dump()
    logger.close()
    assert (tmp_path / "peer.csv").read_text() == "x\n3\n"


@pytest.mark.parametrize("verbose", [0, 1])
def test_temporary_folder_is_made_only_when_asked_for(verbose):
    logger = configure_logger(verbose)
    logger.record("x", 1)
    logger.dump()
    assert len(logger.output_formats) == verbose
    assert os.listdir(tempfile.gettempdir()) == []
    assert os.path.isdir(logger.get_dir())


def test_environment_variables_choose_the_folder_and_the_formats(tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path / "logs"))
    monkeypatch.setenv("SB3_LOG_FORMAT", "json, log")
    configure().close()
    assert sorted(os.listdir(tmp_path / "logs")) == ["log.txt", "progress.json"]


def test_unknown_format_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"'cvs'.*csv"):
        configure(tmp_path / "logs", ["log", "cvs"])
    assert os.listdir(tmp_path) == []


def test_tensorboard_runs_are_numbered_and_a_resumed_one_keeps_its_number(tmp_path):
    folders = []
    for fresh in (True, True, False):
        logger = configure_logger(0, tmp_path, "PPO", reset_num_timesteps=fresh)
        logger.close()
        folders.append(os.path.basename(logger.dir))
    assert folders == ["PPO_1", "PPO_2", "PPO_2"]


def test_latest_run_id_matches_the_whole_name(tmp_path):
    for name in ("net[8]_2", "net[8]_10", "net[8]_big_50", "net8_70", "group/run_4"):
        (tmp_path / name).mkdir(parents=True)
    assert [get_latest_run_id(tmp_path, name) for name in ("net[8]", "group/run", "absent/run")] == [10, 4, 0]


def test_importing_loads_no_optional_package():
    program = (
        "import sys, canter.common.logger, canter.common.results_plotter, canter.common.callbacks;"
        "print(*{'pandas', 'matplotlib', 'cv2', 'moviepy', 'tensorboard', 'stable_baselines3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""

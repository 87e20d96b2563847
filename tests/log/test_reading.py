"""`restore_logged_data` on every format, and on files that were cut short or saved again."""

import math
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_equal

from canter.common.logger import configure
from canter.common.monitor import load_results
from canter.log import LogError, restore_logged_data, restore_series
from tests.log.lives import load, save
from tests.log.test_trackers import count, mlflow, wandb  # noqa: F401

SAMPLE = Path(__file__).parents[1] / "experiment" / "run_format_1"
NAN, FAR = math.nan, 2**24 + 1  # the first step that a float32 cannot hold
DUMPS = {
    8: {"rollout/mean": 1.5, "lone": 3},
    16: {"rollout/mean": -2.25, "rollout/by/kind": 7, "train/loss": 0.5},
    FAR: {"rollout/by/kind": 9, "train/loss": math.inf},
}
EXPECTED = {
    "rollout": {"mean": [1.5, -2.25, NAN], "by": {"kind": [NAN, 7, 9]}, "step": [8, 16, FAR]},
    "train": {"loss": [0.5, math.inf], "step": [16, FAR]},
    "time": {"total_timesteps": [8, 16, FAR], "step": [8, 16, FAR]},
    "lone": [3],
    "step": [8],
}


def write(folder, *formats):
    logger = configure(folder, formats)
    for step, values in DUMPS.items():
        for key, value in (values | {"time/total_timesteps": step}).items():
            logger.record(key, value)
        logger.dump(step)
        logger.info("| a message | that is no table |")
    logger.close()
    return folder


@pytest.mark.parametrize("name", ["csv", "json", "log", "tensorboard"])
def test_a_format_reads_back_from_its_file_its_folder_and_its_run(name, tmp_path):
    (file,) = write(tmp_path / "logs", name).iterdir()
    for path in (file, file.parent, tmp_path):
        assert_equal(restore_logged_data(str(path)), EXPECTED)
    assert_equal(restore_series(tmp_path, "rollout/by/kind"), ([16, FAR], [7, 9]))


def test_wandb_reads_back_and_a_resumed_run_has_each_row_once(wandb, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    first = configure("logs", ["wandb"])
    first.record("long", "text that spans blocks" * 4000)
    save(count(first, 0, 2))
    count(first, 2, 4).close()
    (file,) = Path("logs/wandb").glob("offline-run-*/*.wandb")
    file.parent.rename(file.parent.with_name("offline-run-0-first"))  # the second would begin within the same second
    count(load(configure("logs", ["wandb"])), 2, 6).close()
    assert_equal(restore_logged_data("logs"), {"loss": list(range(6)), "step": list(range(6))})
    file = next(Path("logs/wandb").glob("offline-run-0-first/*.wandb"))
    file.write_bytes(file.read_bytes()[:-3])
    assert restore_series(file, "loss").values.tolist() == [0, 1, 2, 3]
    file.write_bytes(file.read_bytes().replace(b"spans", b"spins", 1))
    with pytest.raises(LogError, match="damaged"):
        restore_logged_data(file)


def test_mlflows_file_store_reads_back_one_run_at_a_time(mlflow, tmp_path):  # noqa: F811
    write(tmp_path / "logs", "mlflow")
    assert_equal(restore_logged_data(tmp_path / "mlruns"), EXPECTED)
    with pytest.raises(LogError, match="mlruns"):
        restore_logged_data(tmp_path / "logs")
    write(tmp_path / "logs", "mlflow")
    with pytest.raises(LogError, match="Name one"):
        restore_logged_data(tmp_path / "mlruns")


@pytest.mark.parametrize("name", ["csv", "json", "log", "tensorboard"])
def test_a_file_that_is_cut_anywhere_in_its_last_row_gives_no_wrong_value(name, tmp_path):
    logger = configure(tmp_path, [name])
    (file,) = tmp_path.iterdir()
    for step in (1000, 2000, 3000):
        whole = file.read_bytes()
        logger.record("time/total_timesteps", step)
        logger.record("a/b", step + 111)
        logger.dump(step)
    logger.close()
    data = file.read_bytes()
    for end in range(len(whole), len(data)):
        file.write_bytes(data[:end])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert restore_series(file, "a/b").values.tolist() in ([1111, 2111], [1111, 2111, 3111]), data[:end]


@pytest.mark.parametrize("name", ["csv", "json", "log", "tensorboard"])
def test_a_resumed_log_has_each_row_once(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = configure("logs", [name])
    save(count(first, 0, 2))
    count(first, 2, 4).close()
    count(load(configure("logs", [name])), 2, 5).close()
    assert restore_logged_data("logs")["loss"].tolist() == list(range(5))


def test_a_damaged_event_is_not_taken_for_the_end(tmp_path):
    (file,) = write(tmp_path, "tensorboard").iterdir()
    file.write_bytes(file.read_bytes().replace(b"train/loss", b"train/lose", 1))
    with pytest.raises(LogError, match="damaged"):
        restore_logged_data(tmp_path)


def test_a_run_folder_has_its_episodes_too():
    data, episodes = restore_logged_data(SAMPLE), load_results(SAMPLE / "logs")
    assert_equal([data["monitor"][name] for name in "rlt"], [episodes[name].to_numpy() for name in "rlt"])
    assert data["monitor"]["step"][-1] == episodes["l"].sum()
    assert (data["rollout"]["ep_rew_mean"][0], data["rollout"]["step"][0], data["train"]["step"][0]) == (24.3, 256, 512)
    assert restore_logged_data(SAMPLE, format="monitor").keys() == {"monitor"}


def test_text_stays_text_and_a_key_may_begin_another(tmp_path):
    logger = configure(tmp_path, ["csv", "json"])
    for row in ({"a/b": 1, "a/b/c": "007"}, {"a/b": 2, "a/d": "=1"}):
        for key, value in row.items():
            logger.record(key, value)
        logger.dump()
    logger.close()
    for name in ("csv", "json"):
        expected = {"a": {"b": {"": [1, 2], "c": ["007", None]}, "d": [None, "=1"]}}
        assert_equal(restore_logged_data(tmp_path, format=name), expected)


CLEAN = "time/total_timesteps,a/x,a/y\n1024,-1.5,\n2048,0.125,3\n"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace(",", "\t").encode("utf-16"),
        SEMICOLONS.replace(".", ",").encode(),
        SEMICOLONS.replace("-1.5", "-1,5").encode(),
        f"sep=;\n{SEMICOLONS}".encode(),
        f"Run of 3 May, seed 1,\n,,\n{CLEAN}\n,,\n".encode(),
        b'"time/total_timesteps","a/x","a/y"\n"1024","-1.5",""\n"2048","0.125","3"\n',
        b'time/total_timesteps,a/x,a/y\n1024,"-1,5"\n2048,"0,125",3\n',
        b",TIME/TOTAL_TIMESTEPS,A/X,A/Y\n0,1024.0,-1.5,NA\n1,2.048E+03,0.125,3\n",
    ],
)
def test_csv_that_a_spreadsheet_saved_reads_the_same(tmp_path, data):
    (tmp_path / "progress.csv").write_bytes(data)
    assert_equal(restore_logged_data(tmp_path)["a"], {"x": [-1.5, 0.125], "y": [NAN, 3], "step": [1024, 2048]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1,234;2\n", "line 2: a is '1,234'"),
        ("a;b\n1.234;2,5\n", "line 2: b is '2,5'"),
        (CLEAN.replace("2048", '"2,048"'), "line 3: time/total_timesteps is '2,048'"),
        (SEMICOLONS.replace("2048", "2.048"), "line 3: .* whole number"),
        (CLEAN.replace("0.125", "12.5%"), "line 3: a/x is '12.5%'"),
        (CLEAN + "Total,1,2\n", "line 4"),
        (CLEAN + "1,2,3,4\n", "line 4: 4 values under 3 columns"),
        (CLEAN.replace("a/y", "a/x"), "two columns are named 'a/x'"),
    ],
)
def test_csv_that_could_be_read_two_ways_says_where(tmp_path, text, message):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.raises(LogError, match=message):
        restore_logged_data(tmp_path)


def test_a_last_line_with_no_end_is_kept_if_it_looks_whole_and_is_never_passed_in_silence(tmp_path):
    (tmp_path / "progress.csv").write_text("a\n0.5\n0.25\n0.125")
    with pytest.warns(UserWarning, match="line 4 has no line end"):
        assert restore_logged_data(tmp_path)["a"].tolist() == [0.5, 0.25, 0.125]


def test_what_is_no_log_says_what_to_name(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    (tmp_path / "mlflow.db").touch()
    for path, message in {
        "": "such as .*run",
        "nowhere": "no log",
        "run/model.zip": "format=",
        "mlflow.db": "Client",
    }.items():
        with pytest.raises(LogError, match=message):
            restore_logged_data(tmp_path / path)
    with pytest.raises(LogError, match="Did you mean rollout/ep_rew_mean"):
        restore_series(SAMPLE, "rollout/ep_reward_mean")
    assert isinstance(restore_series(SAMPLE, "monitor/r").values, np.ndarray)

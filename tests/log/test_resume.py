import shutil
import struct
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.utils.tensorboard
from stable_baselines3.common import logger as peer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event

from canter.common.logger import (
    Figure,
    HParam,
    HumanOutputFormat,
    Image,
    KVWriter,
    Logger,
    configure,
    read_csv,
    read_json,
)
from canter.log.logger import configure_logger
from canter.log.marks import LogInUse
from canter.log.resume import reopen_logger, resumable
from canter.store.state import ResumeWarning
from tests.log.lives import full_disk, killed, load, needs_fork, save, saved

FORMATS = ["log", "csv", "json", "tensorboard"]
pytestmark = [needs_fork, pytest.mark.filterwarnings("error::canter.store.state.ResumeWarning")]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(folder="logs"):
    """A script's set-up, which logs before `learn` can know that it resumes."""
    logger = configure(folder, FORMATS)
    logger.info("hello")
    logger.record("setting", 1)
    logger.dump(0)
    return logger


def rows(logger, first, last):
    """A new key comes every third row, and each row leaves a mean half made."""
    for step in range(first, last):
        logger.record_mean("mean", step)
        logger.record(f"key{step // 3}", step / 8)
        logger.dump(step)
        logger.record_mean("mean", 10 * step)
        logger.record("private", np.float32(0.1), exclude="csv")
    return logger


def events(folder):
    """What a reader that knows nothing of restarts finds, in the files that TensorBoard would read."""
    found = []
    for file in sorted(Path(folder).glob("*tfevents*")):
        data = file.read_bytes()
        while data:
            (size,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return found


def contents(folder="logs"):
    board = EventAccumulator(str(folder)).Reload()
    return {
        **{name: Path(folder, name).read_bytes() for name in ("progress.csv", "progress.json")},
        "log": Path(folder, "log.txt").read_text().replace(f"Logging to {folder}", "Logging"),
        "events": events(folder),
        "board": {tag: [(each.step, each.value) for each in board.Scalars(tag)] for tag in board.Tags()["scalars"]},
    }


def uninterrupted(last):
    rows(start(f"reference{last}"), 1, last).close()
    return contents(f"reference{last}")


def first_life(folder="logs"):
    logger = start(folder)
    save(rows(logger, 1, 3), "1")
    save(rows(logger, 3, 5), "2")
    rows(logger, 5, 8)
    for file in [Path(folder, "progress.csv"), Path(folder, "progress.json"), *Path(folder).glob("events*")]:
        with file.open("ab") as torn:
            torn.write(b'{"7')
    return logger


@pytest.mark.parametrize("folder", ["logs", "run"])
@pytest.mark.parametrize(("checkpoint", "step"), [("2", 5), ("1", 3)])
def test_logs_are_as_at_the_checkpoint_and_carry_on_through_further_kills(folder, checkpoint, step):
    killed(lambda: first_life(folder))
    killed(lambda: start(folder))
    killed(lambda: rows(load(start(folder), checkpoint), step, 10))
    logger = load(start(folder), checkpoint)
    assert contents(folder) == uninterrupted(step)
    save(rows(logger, step, 11), "3")
    rows(logger, 11, 13).close()
    rows(load(start(folder), "3"), 11, 14).close()
    assert contents(folder) == uninterrupted(14)


def test_logs_that_were_lost_come_back_from_a_moved_checkpoint_folder():
    killed(first_life)
    shutil.rmtree("logs")
    Path("run").rename("moved")
    rows(load(start(), "2", "moved"), 5, 7).close()
    assert contents() == uninterrupted(7)


def test_a_damaged_copy_is_not_needed_for_a_log_that_has_only_grown_and_is_reported_otherwise():
    killed(first_life)
    for copy in Path("run/parts/logs").iterdir():
        copy.write_bytes(copy.read_bytes()[:-1] + b"?")
    with pytest.warns(ResumeWarning, match=r"progress\.csv has changed") as caught:
        logger = load(start(), "2")
    assert len(caught) == 1
    expected = uninterrupted(5) | {"progress.csv": contents()["progress.csv"]}
    assert contents() == expected
    save(logger, "3")
    Path("logs/progress.json").unlink()
    load(start(), "3").close()
    assert contents() == expected


def test_rows_that_a_restore_takes_out_are_set_aside():
    killed(first_life)
    later = configure("logs", FORMATS)
    later.record("another_experiment", 1)
    later.dump(1)
    later.close()
    load(start(), "2").close()
    assert contents() == uninterrupted(5)
    assert sum(b"another_experiment" in file.read_bytes() for file in Path("logs").glob(".*.dropped")) == 4


def test_a_second_process_changes_nothing_in_the_logs_of_a_live_run():
    logger = start()
    save(rows(logger, 1, 3))
    for name in ("progress.csv", "progress.json"):  # as if in the middle of a row
        with open(f"logs/{name}", "ab") as file:
            file.write(b'"')
    before = {file: file.read_bytes() for file in Path("logs").iterdir()}

    def intruder():
        for name in FORMATS:
            second = configure("logs", [name])
            with pytest.raises(LogInUse, match="another process"):
                rows(second, 1, 2)
            second.close()

    killed(intruder)
    assert {file: file.read_bytes() for file in Path("logs").iterdir()} == before
    logger.close()
    killed(start)


def test_a_kill_before_the_first_checkpoint_does_not_double_the_greeting():
    killed(lambda: configure("logs", ["log"]))
    configure("logs", ["log"]).close()
    assert Path("logs/log.txt").read_text() == "Logging to logs\n"


def test_checkpoints_copy_each_byte_once():
    logger = configure("logs", FORMATS)
    for step in range(20):
        logger.record("text", "x" * 1000)
        logger.dump(step)
        save(logger)
    logger.close()
    copies = sorted(file.read_bytes() for file in Path("run/parts/logs").iterdir())
    assert copies == sorted(file.read_bytes() for file in Path("logs").glob("[!.]*"))


def test_a_full_disk_during_a_checkpoint_or_a_restore_loses_nothing():
    def first():
        logger = start()
        save(rows(logger, 1, 5), "1")
        rows(logger, 5, 30)
        with full_disk(700), pytest.raises(OSError, match=r"\.copy"):
            save(logger, "2")
        return logger

    def second():
        logger = start()
        Path("logs/log.txt").write_bytes(b"")
        with full_disk(50), pytest.raises(OSError, match="too large"):
            load(logger)
        return logger

    killed(first)
    killed(second)
    rows(load(start()), 5, 7).close()
    assert contents() == uninterrupted(7)


def test_the_default_logger_goes_on_in_its_numbered_folder_unless_another_run_has_it():
    def first():
        save(logger := rows(configure_logger(0, "boards", "PPO"), 1, 3))
        return rows(logger, 3, 5)

    killed(first)
    rows(configure_logger(0, "boards", "PPO"), 1, 6).close()
    rows(load(reopen_logger(saved(), 0)), 3, 6).close()
    assert sorted(folder.name for folder in Path("boards").iterdir()) == ["PPO_1", "PPO_2"]
    assert events("boards/PPO_1") == events("boards/PPO_2")

    rows(configure_logger(0, "elsewhere", "PPO"), 7, 9).close()
    theirs = events("elsewhere/PPO_1")
    rows(load(reopen_logger(saved(), 0, tensorboard_log="elsewhere")), 3, 6).close()
    assert (events("elsewhere/PPO_1"), events("elsewhere/PPO_2")) == (theirs, events("boards/PPO_2"))


def test_a_summary_writer_that_a_callback_holds_stays_usable():
    def life(first, last, resumes):
        logger = configure("logs", ["tensorboard"])
        writer = logger.output_formats[0].writer
        if resumes:
            load(logger)
        for step in range(first, last):
            writer.add_scalar("one", step, step)
            writer.add_scalars("both", {"a": step}, step)
            if step == 1:
                save(logger)
        writer.flush()
        return logger

    killed(lambda: life(0, 4, False))
    killed(lambda: life(2, 4, True))
    life(2, 5, True).close()
    assert events("logs") == [(step, "one", step) for step in range(5)]
    assert events("logs/both_a") == [(step, "both", step) for step in range(5)]


def test_waiting_values_of_every_kind_reach_the_next_dump():
    def record(logger):
        values = {"tensor": torch.ones(1, requires_grad=True) * 2, "nested": {"a": (1, [2])}, "odd": Path("x")}
        for key, value in (values | {"fraction": np.float32(0.1), "text": "007"}).items():
            logger.record(key, value)
        figure = Figure(plt.figure(figsize=(1, 1), dpi=10), close=True)
        media = {"image": Image(np.zeros((2, 2)), "HW"), "figure": figure, "hparams": HParam({"a": 1}, {"b": 0})}
        for key, value in media.items():
            logger.record(key, value, exclude=("log", "csv", "json"))
        return logger

    save(first := record(configure("first", FORMATS)))
    second = load(configure("second", FORMATS))
    for logger in (first, second):
        logger.dump(1)
        logger.close()
    assert contents("first") | {"log": None} == contents("second") | {"log": None}
    assert {"image", "figure", "_hparams_/experiment"} <= {tag for _, tag, _ in events("second")}


class Counting(KVWriter):
    def __init__(self):
        self.file, self.count = open("own.txt", "w"), 0  # noqa: SIM115

    def write(self, key_values, key_excluded, step=0):
        self.count += 1
        print(self.count, file=self.file)

    def close(self):
        self.file.close()


def test_files_that_the_peer_or_the_user_opens_and_empties_carry_on():
    def make():
        logger = peer.configure("logs", ["csv", "json"])
        return logger, Logger(None, [Counting(), HumanOutputFormat(open("table.txt", "w"))])

    def first():
        for number, logger in enumerate(loggers := make()):
            save(resumable(rows(logger, 1, 3)), str(number))
            rows(logger, 3, 7)
        return loggers

    killed(first)
    killed(make)
    for number, logger in enumerate(make()):
        load(resumable(logger), str(number))
        rows(logger, 3, 5).close()
    assert read_csv("logs/progress.csv")["mean"].tolist() == [1, 6, 11.5, 17]
    assert read_json("logs/progress.json")["mean"].tolist() == [1, 6, 11.5, 17]
    assert Path("own.txt").read_text().split() == ["1", "2", "3", "4"]
    assert Path("table.txt").read_text().count("mean") == 4


def test_the_peers_tensorboard_output_says_that_it_cannot_be_cut_back():
    save(resumable(logger := peer.configure("logs", ["tensorboard"])))
    with pytest.warns(ResumeWarning, match="doubled"):
        load(resumable(logger))
    logger.close()

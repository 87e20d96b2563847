"""Weights & Biases offline and MLflow on files, read back from what the libraries themselves stored."""

import json
import struct
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import PIL.Image
import pytest
import torch

from canter import PPO
from canter.common.logger import Figure, HParam, Image, Video, configure
from canter.log.dashboards import as_picture, histogram
from canter.store.state import ResumeWarning
from tests.log.lives import killed, load, needs_fork, save

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def log_every_kind(logger):
    frames = np.arange(3, dtype=np.uint8).reshape(1, 3, 1, 1, 1) * np.full((1, 3, 3, 4, 5), 100, np.uint8)
    values = {
        "a/number": np.float32(0.5),
        "flag": np.True_,
        "loss": torch.tensor(2.0, requires_grad=True),
        "text": "<b>hello</b>",
        "weights": torch.tensor([1.0, 2.0, 2.0, torch.nan]),
        "listed": [1, 2],
        "image": Image(PIXELS.transpose(2, 0, 1), "CHW"),
        "figure": Figure(plt.figure(figsize=(2, 1), dpi=50), close=True),
        "video": Video(frames, fps=10),
        "hparams": HParam({"gamma": 0.9}, {"loss": 0}),
    }
    for key, value in values.items():
        logger.record(key, value)
    logger.record("excluded", 1, exclude=("wandb", "mlflow"))
    logger.dump(7)
    logger.record("loss", 3.0)
    logger.dump(2)  # a second `learn` counts from 0 again
    logger.close()


def check_pictures(image, figure, video):
    np.testing.assert_array_equal(PIL.Image.open(image), PIXELS)
    assert PIL.Image.open(figure).size == (100, 50)
    assert (PIL.Image.open(video).size, PIL.Image.open(video).n_frames) == ((5, 4), 3)


@pytest.fixture(scope="module")
def wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "WANDB_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        patch.setenv("WANDB_CONSOLE", "off")
        module = pytest.importorskip("wandb")
        yield module
        module.teardown()


def stored_by_wandb(run, kind):
    """The records of one kind in an offline run's file, which is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending, records = next(Path(run.dir).parent.glob("*.wandb")).read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        _, size, piece = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if piece in (1, 4):  # a whole record, or the last piece of one
            records.append(Record.FromString(pending))
            pending = b""
        at += -at % 32768 if -at % 32768 < 7 else 0
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def wandb_rows(run):
    rows = [row.item for row in stored_by_wandb(run, "history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def test_wandb_gets_every_kind_of_value_in_a_run_of_its_own(wandb, tmp_path):
    logger = configure(tmp_path / "first", ["wandb"])
    run = logger.output_formats[0].run
    assert (wandb.run, run.name) == (None, "first")
    files = Path(run.dir)
    log_every_kind(logger)
    row, later = wandb_rows(run)
    assert [row[key] for key in ("global_step", "a/number", "flag", "loss", "text")] == [7, 0.5, 1, 2, "<b>hello</b>"]
    assert (later["global_step"], later["loss"]) == (2, 3)
    assert not {"listed", "excluded", "hparams"} & row.keys()
    assert (row["weights.values"][0], row["weights.values"][-1], sum(row["weights.values"])) == (1, 2, 3)
    check_pictures(*(files / row[f"{key}.path"] for key in ("image", "figure", "video")))
    assert ("gamma", "0.9") in [(i.key, i.value_json) for c in stored_by_wandb(run, "config") for i in c.update]
    assert ("loss", "global_step") in [(metric.name, metric.step_metric) for metric in stored_by_wandb(run, "metric")]
    assert tmp_path / "first" in files.parents
    logger.record("loss", 1)
    with pytest.raises(ValueError, match="closed"):
        logger.dump()


def test_wandbs_active_run_is_used_and_left_open(wandb, tmp_path):
    with wandb.init(dir=tmp_path) as run:
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=8, batch_size=8, n_epochs=1, backend="eager")
        model.set_logger(configure(tmp_path, ["wandb"]))
        model.learn(16).logger.close()
        run.log({"mine": 1})
    *ours, mine = wandb_rows(run)
    assert [row["global_step"] for row in ours] == [8, 16]
    assert ("train/loss" in ours[1], mine["mine"]) == (True, 1)


def count(logger, first, last):
    for step in range(first, last):
        logger.record("loss", step)
        logger.dump(step)
    return logger


def test_wandb_goes_on_in_the_same_run_and_is_not_sent_what_it_has(wandb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = configure("logs", ["wandb"])
    save(count(first, 0, 2))
    count(first, 2, 4).close()
    second = load(configure("logs", ["wandb"]))
    runs = [logger.output_formats[0].run for logger in (first, second)]
    count(second, 2, 3).close()
    assert {folder.name.split("-")[3] for folder in Path("logs/wandb").glob("offline-run-*")} == {runs[0].id}
    assert [(row["_step"], row["loss"]) for row in wandb_rows(runs[1])][-1] == (2, 2)

    # A run that is still open knows its step, as one that is resumed online does.
    third = configure("other", ["wandb"])
    save(count(third, 0, 2))
    count(load(count(third, 2, 4)), 2, 6).close()
    assert [row["loss"] for row in wandb_rows(third.output_formats[0].run)] == list(range(6))


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return pytest.importorskip("mlflow")


def test_mlflow_gets_every_kind_of_value_in_a_run_of_its_own(mlflow, tmp_path):
    logger, other = (configure(tmp_path / name, ["mlflow"]) for name in ("first", "second"))
    client, run_id = mlflow.MlflowClient(), logger.output_formats[0].run_id
    log_every_kind(logger)
    run, untouched = client.get_run(run_id), client.get_run(other.output_formats[0].run_id)
    other.close()
    assert (run.info.run_name, run.info.status, run.data.params) == ("first", "FINISHED", {"gamma": "0.9"})
    assert (untouched.info.status, untouched.data.metrics, mlflow.active_run()) == ("RUNNING", {}, None)
    history = {key: {m.step: m.value for m in client.get_metric_history(run_id, key)} for key in run.data.metrics}
    assert history == {"a/number": {7: 0.5}, "flag": {7: 1}, "loss": {7: 2, 2: 3}}
    files = next(tmp_path.glob(f"mlruns/*/{run_id}/artifacts"))
    assert (files / "text/7.txt").read_text() == "<b>hello</b>"
    assert json.loads((files / "weights/7.json").read_text())["counts"] == [1, *[0] * 62, 2]
    check_pictures(files / "image/7.png", files / "figure/7.png", files / "video/7.gif")


def test_mlflows_active_run_is_used_and_left_open_with_its_parameters(mlflow, tmp_path):
    with mlflow.start_run() as run:
        mlflow.log_param("gamma", 0.5)
        logger = configure(tmp_path, ["mlflow"])
        logger.record("hparams", HParam({"gamma": 0.9, "tau": 1}, {"loss": 0}))
        with pytest.warns(UserWarning, match="gamma"):
            logger.dump()
        logger.close()
        stored = mlflow.get_run(run.info.run_id)
    assert (stored.info.status, stored.data.params) == ("RUNNING", {"gamma": "0.5", "tau": "1"})


@needs_fork
def test_mlflow_goes_on_in_the_same_run_with_each_metric_once(mlflow, tmp_path, monkeypatch):
    def first():
        save(logger := count(configure("logs", ["mlflow"]), 0, 2))
        return count(logger, 2, 6)

    def second():
        save(logger := count(load(configure("logs", ["mlflow"])), 2, 3))
        return count(logger, 3, 4)

    monkeypatch.chdir(tmp_path)
    client = mlflow.MlflowClient()
    killed(first)
    killed(second)
    count(load(configure("logs", ["mlflow"])), 3, 8).close()
    (run,) = client.search_runs(["0"])
    assert run.info.status == "FINISHED"
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "loss")] == list(range(8))
    with mlflow.start_run(), pytest.warns(ResumeWarning, match=run.info.run_id):
        load(configure("logs", ["mlflow"])).close()


def test_keys_that_mlflow_refuses_are_respelled_but_never_merged(mlflow, tmp_path):
    logger = configure(tmp_path, ["mlflow"])
    for key, value in {"success (%)": 1, "../up//x": 2, "../../note": "text"}.items():
        logger.record(key, value)
    logger.dump(1)
    run_id = logger.output_formats[0].run_id
    assert mlflow.get_run(run_id).data.metrics == {"success ___": 1, "_./up/_/x": 2}
    assert next(tmp_path.rglob("1.txt")).match(f"{run_id}/artifacts/_./_./note/1.txt")
    logger.record("success [%]", 3)
    with pytest.raises(ValueError, match="Rename one"):
        logger.dump(2)
    logger.close()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_tracker_names_its_extra(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"\[{name}\]"):
        configure(tmp_path, [name])


def test_pictures_take_any_order_of_axes():
    grey = PIXELS[..., 0]
    np.testing.assert_array_equal(as_picture(Image(grey.T / 255, "WH"), ""), np.stack([grey] * 3, -1))
    np.testing.assert_array_equal(
        as_picture(Image(np.stack([PIXELS, ~PIXELS]), "NHWC"), ""), np.hstack([PIXELS, ~PIXELS])
    )
    for axes, fault in [("HW", "each axis"), ("HCW", "1, 3 or 4 channels")]:
        with pytest.raises(ValueError, match=fault):
            as_picture(Image(PIXELS, axes), "")


@pytest.mark.parametrize("values", [[5.0], [1e20, 1e20], [1.0, 1.0 + 2**-52]])
def test_values_that_barely_differ_make_a_histogram(values):
    assert histogram(np.array(values))[0].sum() == len(values)

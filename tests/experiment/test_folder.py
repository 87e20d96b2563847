import dataclasses
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from canter.experiment.errors import RunError
from canter.experiment.folder import create_run, open_run
from canter.experiment.playing import open_player
from canter.experiment.saved import find_saved
from canter.experiment.settings import read_settings
from canter.experiment.training import build_model

SAMPLE = Path(__file__).with_name("run_format_1")
"""Written by the first release. It must open in every later one, so it is never made again."""
TEXT = (SAMPLE / "settings.yml").read_text()


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_run(SAMPLE).settings


def read(tmp_path, contents):
    (tmp_path / "settings.yml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_settings(tmp_path / "settings.yml")


def test_a_run_in_format_1_opens_and_plays_as_it_did():
    run = open_run(SAMPLE / "model.zip")
    assert dataclasses.astuple(run.settings)[:5] == ("ppo", "CartPole-v1", 6144, 1, 2)
    with open_player(find_saved(str(SAMPLE)), seed=0) as player:
        assert sum(player.play(3, deterministic=True).returns) == pytest.approx(422, abs=10)


def test_settings_in_format_1_build_the_same_kind_of_model(settings):
    model = build_model(create_run(settings))
    model.env.close()
    model.logger.close()
    assert (model.n_envs, model.n_steps, model.lr_schedule(1.0), model.policy.net_arch) == (2, 128, 3e-3, [8])
    assert model.get_vec_normalize_env() is not None


def test_settings_come_back_as_they_were_written(settings):
    odd = dataclasses.replace(settings, env="mod:Né/1e5-v0", options={"tensorboard_log": "no", "clip": float("inf")})
    run = create_run(odd)
    assert run.folder == Path("runs/ppo_Né-1e5-v0_1")
    assert open_run(run.folder).settings == odd


def test_runs_started_together_get_a_folder_each(settings):
    with ThreadPoolExecutor(8) as pool:
        assert len({run.folder for run in pool.map(create_run, [settings] * 8)}) == 8


def test_an_empty_folder_is_used_and_any_other_is_refused(settings):
    Path("empty").mkdir()
    assert create_run(settings, Path("empty")).folder == Path("empty")
    for taken, fault in [("empty", "already holds a run"), (".", "not empty"), ("empty/settings.yml", "is a file")]:
        with pytest.raises(RunError, match=fault):
            create_run(settings, Path(taken))


@pytest.mark.parametrize("typed", ["runs", "first", "runs/frist", "runs/frist/model.zip", "runs/first/logs"])
def test_a_near_miss_points_to_the_run(settings, typed):
    create_run(settings, Path("runs/first"))
    with pytest.raises(RunError, match=re.escape(f"Did you mean {Path('runs/first')}?")):
        open_run(typed)


@pytest.mark.parametrize(
    "contents",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("steps: 6144", "steps: 6.144e3").replace("seed: 1", "seed: '1'").replace(": ppo", ": PPO"),
        TEXT + "added_by_a_later_release: 1\n",
    ],
    ids=["notepad", "utf-16", "retyped", "unknown key"],
)
def test_settings_survive_an_editor(tmp_path, contents):
    assert read(tmp_path, contents) == open_run(SAMPLE).settings


@pytest.mark.parametrize(
    ("contents", "fault"),
    [
        ("", "no `format` line"),
        ("format: 3\nall: different", "newer canter"),
        (TEXT[: TEXT.index("normalize:")], "no normalize, options, versions"),
        (TEXT.replace("env: CartPole-v1", "env: [1]"), "env must be a name"),
        (TEXT.replace("n_envs: 2", "n_envs: two"), "n_envs must be a whole number"),
        (TEXT.replace("seed: 1", "seed: 1\nseed: 2"), "line 7: 'seed' is given twice"),
        (TEXT.replace("  policy:", "\tpolicy:"), "line"),
        (TEXT.replace("CartPole-v1", "!!python/name:os.getcwd"), "line 4"),
        (TEXT.replace("seed: 1", "seed: 2024-13-45"), "damaged"),
        ("a: &a {b: 1}\nc: {<<: *a}", "line 2"),
        ("[" * 600, "damaged|line"),
        (b"\xff\x00\x81", "not UTF-8"),
        ("#" * 1_000_000, "too large"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_damaged_settings_name_the_file_and_the_cause(tmp_path, contents, fault):
    with pytest.raises(RunError, match=f"settings.yml: .*({fault})"):
        read(tmp_path, contents)

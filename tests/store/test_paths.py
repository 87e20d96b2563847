import io
from pathlib import Path
from types import SimpleNamespace

import pytest

from canter.common.save_util import open_path, recursive_getattr, recursive_setattr
from canter.store.paths import path_for_loading, path_for_saving


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("model", "model.zip"),
        ("model.zip", "model.zip"),
        ("model.pkl", "model.pkl"),
        ("lr_0.001", "lr_0.001.zip"),
        ("lr_2.5e-4", "lr_2.5e-4.zip"),
        ("ppo.final", "ppo.final"),
    ],
)
def test_a_saved_name_loads_with_or_without_zip(tmp_path, name, written):
    assert path_for_saving(name) == Path(written)
    (tmp_path / written).touch()
    stem = name.removesuffix(".zip")
    assert path_for_loading(tmp_path / stem) == path_for_loading(f"{tmp_path / stem}.zip") == tmp_path / written


def test_loading_prefers_what_saving_writes_to_a_namesake(tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("run.zip", "model", "model.zip"):
        (tmp_path / name).touch()
    assert [path_for_loading(tmp_path / name).name for name in ("run", "model")] == ["run.zip", "model.zip"]


def test_open_path_makes_folders_and_steps_around_them(tmp_path):
    with pytest.warns(UserWarning, match="does not exist"), open_path(tmp_path / "a" / "b", "w", suffix="pkl") as file:
        file.write(b"x")
    with pytest.warns(UserWarning, match="b.pkl"), open_path(tmp_path / "a" / "b", "read", 2, "pkl") as file:
        assert file.read() == b"x"
    with pytest.warns(UserWarning, match="is a folder"):
        open_path(tmp_path / "a", "w").close()
    assert (tmp_path / "a_2").is_file()


def test_open_path_checks_a_file_that_is_already_open(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        assert open_path(file, "w") is file
        with pytest.raises(ValueError, match="not readable"):
            open_path(file, "r")
    with pytest.raises(ValueError, match="closed"):
        open_path(file, "w")
    for wrong in (7, io.StringIO()):
        with pytest.raises(TypeError, match="binary file"):
            open_path(wrong, "w")


def test_dotted_attributes_are_read_and_written():
    outer = SimpleNamespace(inner=SimpleNamespace(x=1))
    recursive_setattr(outer, "inner.x", 2)
    assert outer.inner.x == recursive_getattr(outer, "inner.x") == 2
    assert recursive_getattr(outer, "absent.x", "default") == "default"
    with pytest.raises(AttributeError, match="absent"):
        recursive_getattr(outer, "absent.x")

import importlib
import os
import sys

import filelock
import pytest

from canter.experiment.launch import modules, relay
from canter.experiment.launch.modules import Modules, install_modules, own_modules, read_source
from tests.experiment.launch.jobs import contents

FILES = ["own_single.py", "own_unused.py", "own_space/used.py", "own_space/unused.py", "own_package/__init__.py"]
FILES += ["own_package/lazy/more.py", "own_package/data.bin", "own_package/.env"]


@pytest.fixture
def code(tmp_path, monkeypatch):
    for name in FILES:
        (path := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("#" * 100)
    monkeypatch.syspath_prepend(tmp_path / "code")
    for name in ("own_single", "own_space.used", "own_package.lazy.more"):
        importlib.import_module(name)
    yield tmp_path / "code"
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def sources_in(code):
    return [read_source(path, root) for path, root in own_modules().items() if root == code]


def test_imported_modules_travel_with_their_packages_and_installed_ones_do_not(code):
    sent = {name for source in sources_in(code) for name in source.files}
    assert sent == set(FILES) - {"own_unused.py", "own_space/unused.py", "own_package/.env"}
    assert not {"canter", "torch", "json"} & {path.name for path in own_modules()}


def test_a_large_package_goes_without_its_data_and_a_compiled_one_not_at_all(code, monkeypatch):
    monkeypatch.setattr(modules, "MOST_BYTES", 250)
    assert set(read_source(code / "own_package", code).files) == {"own_package/__init__.py", "own_package/lazy/more.py"}
    (code / "own_package" / f"fast{importlib.machinery.EXTENSION_SUFFIXES[0]}").touch()
    assert read_source(code / "own_package", code).files == {}


def test_a_node_uses_its_own_files_only_if_they_are_the_drivers(code, tmp_path):
    sent = Modules(sources_in(code), [])
    (code / "own_single.py").write_text("# stale")
    install_modules(sent, tmp_path / "node")
    assert contents(tmp_path / "node") == {"own_single.py": b"#" * 100} and sys.path[0] == str(tmp_path / "node")


def test_only_abandoned_scratch_folders_are_removed(tmp_path):
    names = ["canter-scratch-abandoned", "canter-scratch-held", "canter-scratch-new", "other"]
    for name in names:
        (tmp_path / name).mkdir()
    with filelock.FileLock(tmp_path / "canter-scratch-held" / "lock"):
        for name in set(names) - {"canter-scratch-new"}:
            os.utime(tmp_path / name, (1e9, 1e9))
        relay._remove_abandoned(tmp_path)
    assert sorted(os.listdir(tmp_path)) == names[1:]

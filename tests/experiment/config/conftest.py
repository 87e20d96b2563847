import sys
import textwrap
from pathlib import Path

import pytest

from canter.experiment.training import resolve_settings


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("MUJOCO_GL", "disable")
    yield
    for name in [name for name in sys.modules if name.startswith(("config_", "mine"))]:
        del sys.modules[name]


@pytest.fixture
def resolve():
    """The settings that a config file with these contents gives."""

    def from_file(contents, algorithm="ppo", env="CartPole-v1", name="c.yml", options=(), **more):
        Path(name).write_bytes(contents if isinstance(contents, bytes) else textwrap.dedent(contents).encode())
        return resolve_settings(algorithm, env, None, {"seed": 0, **dict(options)}, config=Path(name), **more)

    return from_file

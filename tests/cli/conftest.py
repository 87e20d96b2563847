import shlex
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from canter.cli import main

SAMPLE = Path(__file__).parents[1] / "experiment" / "run_format_1"


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def refusal(self):
        """The message of a command that failed with one line."""
        assert self.status != 0
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture
def canter(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("MUJOCO_GL", "disable")

    def run(line):
        capsys.readouterr()
        return Result(main(shlex.split(line)), *capsys.readouterr())

    return run


@pytest.fixture
def sample(tmp_path):
    """A trained run in the folder `sample`: PPO on CartPole, normalised."""
    return Path(shutil.copytree(SAMPLE, tmp_path / "sample"))


@pytest.fixture
def no_plotting(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


@pytest.fixture
def own_env(tmp_path):
    """Writes a module that registers a CartPole with some methods replaced, and returns its id."""
    import gymnasium as gym

    def write(body="pass"):
        (tmp_path / "own_envs.py").write_text(
            "import signal, time\nimport gymnasium as gym\n"
            "from gymnasium.envs.classic_control import CartPoleEnv\n"
            f"class Own(CartPoleEnv):\n    calls = 0\n    {body}\n"
            "gym.register('Own-v0', Own, max_episode_steps=50)\n"
        )
        return "own_envs:Own-v0"

    yield write
    sys.modules.pop("own_envs", None)
    gym.registry.pop("Own-v0", None)

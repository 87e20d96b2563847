"""The local launcher under a user's script, which has no `__main__` guard, and under signals."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from canter.training.resume.folder import newest_checkpoint, read_head
from tests.experiment.launch.jobs import wait_for, wait_for_end

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and signals process groups")

OWN_CLASSES = """
import dataclasses, json, os, pathlib, sys
import gymnasium as gym, torch
from gymnasium.envs.classic_control import CartPoleEnv
from canter import PPO
from canter.common.env_util import make_vec_env
from canter.common.torch_layers import FlattenExtractor
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv
from canter.experiment.launch import LocalLauncher, SequentialLauncher

with open("starts", "a") as file:
    file.write("x")

class Heavy(CartPoleEnv):
    def __init__(self):
        super().__init__()
        self.gravity = GRAVITY

class Halved(FlattenExtractor):
    def forward(self, observations):
        return observations / 2

@dataclasses.dataclass
class Weights:
    values: list

@dataclasses.dataclass
class Train:
    name: str
    folder: pathlib.Path
    vec_env: type

    def run(self, folder, link):
        envs = make_vec_env("Heavy-v0", 1, 0, vec_env_cls=self.vec_env)
        options = {"features_extractor_class": Halved, "net_arch": [4]}
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, backend="eager", policy_kwargs=options)
        model.learn(128, checkpoint_dir=folder / "checkpoints").save(folder / "model.zip")
        envs.close()
        gym.make("Named-v0")
        return Weights(PPO.load(folder / "model.zip").policy.parameters_to_vector().tolist())

GRAVITY = 20
gym.register("Heavy-v0", Heavy)
gym.register("Named-v0", "__main__:Heavy")
launchers = {"sequential": SequentialLauncher(), "fork": LocalLauncher(1)}
launchers["spawn"] = LocalLauncher(1, start_method="spawn")
found = {}
for name, launcher in launchers.items():
    job = Train(name, pathlib.Path(name), SubprocVecEnv if name == "fork" else DummyVecEnv)
    [outcome] = launcher.run([job], show_progress=False)
    assert type(outcome.result) is Weights, outcome.traceback or outcome.error
    found[name] = outcome.result.values
print(json.dumps(found))
"""


def test_a_script_with_its_own_classes_and_environments_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(OWN_CLASSES)
    ended = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stderr) == (0, "")
    found = json.loads(ended.stdout)
    assert found["sequential"] == found["fork"] == found["spawn"] != []
    assert (tmp_path / "starts").read_text() == "x"


ENDLESS = """
import ctypes, dataclasses, os, pathlib, sys, time
from canter import PPO
from canter.common.callbacks import BaseCallback
from canter.experiment.launch import LocalLauncher

class Slow(BaseCallback):
    def __init__(self, folder):
        super().__init__()
        self.note = str(folder / "pid")

    def _on_step(self):
        if self.num_timesteps == 20:
            pathlib.Path(self.note).write_text(str(os.getpid()))
        if self.num_timesteps >= 20:
            time.sleep(0.04)  # so that the iteration outlasts the delay before the driver's own signal
        return True

@dataclasses.dataclass
class Train:
    name: str
    folder: pathlib.Path

    def run(self, folder, link):
        if self.name == "stuck":
            (folder / "pid").write_text(str(os.getpid()))
            while True:
                ctypes.PyDLL(None).sleep(100)  # with the GIL
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=16, batch_size=16, n_epochs=1, seed=0, backend="eager")
        model.learn(10**9, Slow(folder), checkpoint_dir=folder)

PPO("MlpPolicy", "CartPole-v1")
for case, first in ("Ctrl-C", "a"), ("SIGTERM", "a"), ("SIGTERM to all", "a"), ("SIGKILL", "stuck"):
    jobs = [Train(name, pathlib.Path(case, name)) for name in (first, "b", "c")]
    for job in jobs:
        job.folder.mkdir(parents=True)
    try:
        LocalLauncher(2).run(jobs)
    except (KeyboardInterrupt, SystemExit) as error:
        print("ended by", repr(error), flush=True)
"""


def test_signals_let_jobs_save_and_no_worker_outlives_the_driver(tmp_path):
    def workers(case, *names):
        notes = [tmp_path / case / name / "pid" for name in names]
        wait_for(lambda: driver.poll() is not None or all(note.exists() and note.read_text() for note in notes), 120)
        return [int(note.read_text()) for note in notes]

    def saved_step(case, name):
        return read_head(newest_checkpoint(tmp_path / case / name)).head["step"]

    options = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([sys.executable, "-"], cwd=tmp_path, start_new_session=True, **options) as driver:
        try:
            driver.stdin.write(ENDLESS), driver.stdin.close()
            for case, send, number, ending in [
                ("Ctrl-C", os.killpg, signal.SIGINT, "KeyboardInterrupt()"),
                ("SIGTERM", os.kill, signal.SIGTERM, "SystemExit(143)"),
                ("SIGTERM to all", os.killpg, signal.SIGTERM, "SystemExit(143)"),
            ]:
                pids = workers(case, "a", "b")
                send(driver.pid, number)
                assert next(line for line in driver.stdout if " done" not in line).startswith("Stopping 2 jobs")
                assert next(line for line in driver.stdout if " done" not in line) == f"ended by {ending}\n"
                wait_for_end(pids, 0)
                assert min(saved_step(case, "a"), saved_step(case, "b")) >= 32
                assert list((tmp_path / case / "c").iterdir()) == []
            pids = workers("SIGKILL", "stuck", "b")
            driver.kill()
            wait_for_end(pids)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)

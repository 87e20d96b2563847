import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor as PeerMonitor

from canter import PPO
from canter.common.env_util import make_vec_env
from canter.common.logger import configure, read_csv
from canter.common.monitor import Monitor, load_results
from canter.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecVideoRecorder
from canter.envs.monitor import capture_monitor, continuing_files, restore_monitor
from canter.log.marks import LogInUse
from canter.store.state import ResumeWarning
from canter.training.resume import FolderInUse
from tests.log.lives import killed, load, needs_fork, save

FILE = Path("logs/monitor.csv")
pytestmark = [needs_fork, pytest.mark.filterwarnings("error::canter.store.state.ResumeWarning")]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Paid(gym.Env):
    """Pays the action, and ends an episode after every even one."""

    observation_space = action_space = gym.spaces.Discrete(100_000)
    render_mode = "rgb_array"

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, action, action % 2 == 0, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def plain(file=FILE):
    (monitor := Monitor(Paid(), file)).reset()
    return monitor


def vector():
    (monitor := VecMonitor(DummyVecEnv([Paid]), FILE)).reset()
    return monitor


def play(env, first, last):
    for action in range(first, last):
        if hasattr(env, "num_envs"):
            env.step(np.array([action]))
        elif env.step(action)[2]:
            env.reset()
    return env


def returns():
    return load_results("logs")["r"].tolist()


def first_life(make=plain):
    monitor = make()
    monitor.t_start -= 1000
    save(play(monitor, 1, 4), "1")
    save(play(monitor, 4, 8), "2")
    return play(monitor, 8, 12)


@pytest.mark.parametrize("make", [plain, vector])
@pytest.mark.parametrize(("checkpoint", "step"), [("2", 8), ("1", 4)])
def test_episodes_and_their_times_carry_on_in_the_middle_of_one(make, checkpoint, step):
    killed(lambda: first_life(make))
    before = FILE.read_bytes()
    killed(make)
    assert FILE.read_bytes() == before
    killed(lambda: play(make(), 50, 60))  # as an evaluation before `learn` would, which starts the file again
    monitor = load(make(), checkpoint)
    assert FILE.read_bytes().splitlines() == before.splitlines()[: 1 + step // 2]
    play(monitor, step, 13).close()
    assert returns() == [3, 7, 11, 15, 19, 23]
    assert all(1000 <= seconds < 1100 for seconds in load_results("logs")["t"])
    if make is plain:
        assert (monitor.get_episode_rewards(), monitor.get_total_steps()) == (returns(), 12)


def test_a_new_run_still_starts_the_file_again():
    killed(first_life)
    training, evaluation = plain(), plain()
    play(training, 21, 23), play(evaluation, 31, 33).close(), training.close()
    assert sorted(returns()) == [43, 63]
    save(monitor := plain(), folder="another")
    assert returns() == []
    play(monitor, 1, 3).close()
    shutil.rmtree("another")
    plain().close()
    assert returns() == []


def test_a_second_process_leaves_a_live_runs_file_alone():
    def intruder():
        with pytest.raises(LogInUse, match=r"monitor\.csv is in use"):
            play(plain(), 1, 3)
        plain().close()

    monitor = first_life()
    killed(intruder)
    play(monitor, 12, 13).close()
    assert returns() == [3, 7, 11, 15, 19, 23]


def test_workers_files_outlast_a_kill_and_a_second_process_that_learn_refuses(monkeypatch):
    def script(folder, at=None, then=None):
        def fault(*_):
            return model.num_timesteps != at or then() is None

        options = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}}
        env = make_vec_env("CartPole-v1", 2, 0, monitor_dir=folder, env_kwargs={"max_episode_steps": 5}, **options)
        with contextlib.closing(env):
            model = PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, seed=0, backend="eager")
            model.set_logger(configure(folder, ["csv"]))
            model.learn(96, fault, checkpoint_dir=folder, checkpoint_every=32).logger.close()
        return len(load_results(folder)), read_csv(f"{folder}/progress.csv")["train/loss"][1:].tolist()

    def intruder():
        before = {file: file.read_bytes() for file in Path("a").glob("*.csv")}
        with pytest.raises(FolderInUse):
            script("a")
        assert {file: file.read_bytes() for file in Path("a").glob("*.csv")} == before

    monkeypatch.setattr("canter.training.resume.lock._PATIENCE", 0.2)
    killed(lambda: script("a", 60, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert script("a", 70, lambda: killed(intruder)) == script("b")
    assert len(load_results("a")) == 18


def test_long_histories_are_written_once_and_follow_a_list_that_is_cleared():
    monitor = plain(None)
    for first in range(1, 20_001, 5000):
        save(play(monitor, first, first + 5000))
    assert sum(file.stat().st_size for file in Path("run/parts/logs").iterdir()) == 3 * 8 * 10_000
    assert Path("run/1").stat().st_size < 10_000
    back = load(plain(None))
    assert (back.episode_returns, back.episode_times) == (monitor.episode_returns, monitor.episode_times)
    back.get_episode_rewards().clear()
    save(play(back, 1, 5), "2")
    assert load(plain(None), "2").episode_returns == [3, 7]
    assert load(plain(None), "1").episode_returns == monitor.episode_returns
    shutil.rmtree("run/parts")
    with pytest.warns(ResumeWarning, match="lack the earlier episodes"):
        load(plain(None))


def test_the_peers_monitor_carries_on_too(tmp_path):
    def make():
        (monitor := PeerMonitor(Paid(), str(FILE))).reset()
        return monitor

    monitor = play(make(), 1, 6)
    state = capture_monitor(monitor, tmp_path)
    play(monitor, 6, 10).close()
    restore_monitor(monitor := make(), state, tmp_path)
    play(monitor, 6, 9).close()
    assert returns() == monitor.get_episode_rewards() == [3, 7, 11, 15]


def test_the_successor_of_a_dead_monitor_adds_to_its_file_and_keeps_its_clock():
    play(dead := plain(), 1, 5).close()
    with FILE.open("a") as file:
        file.write("12.")
    time.sleep(0.001)
    with continuing_files():
        successor = plain()
    play(successor, 5, 7).close()
    assert (returns(), successor.t_start) == ([3, 7, 11], dead.t_start)


def test_finished_clips_are_kept_and_filming_goes_on_at_the_same_steps():
    def make():
        (recorder := VecVideoRecorder(DummyVecEnv([Paid]), "clips", lambda step: step % 6 == 0, 4, "a")).reset()
        return recorder

    moviepy = pytest.importorskip("moviepy")
    save(recorder := play(make(), 0, 7))
    recorder.close()
    first = Path("clips/a-step-0-to-step-4.mp4").read_bytes()
    make().close()  # a script that is refused
    play(load(make()), 7, 13).close()
    assert Path("clips/a-step-0-to-step-4.mp4").read_bytes() == first
    spans = [(0, 4), (6, 10), (7, 10), (12, 16)]
    assert {file.name for file in Path("clips").iterdir()} == {f"a-step-{a}-to-step-{b}.mp4" for a, b in spans}
    with moviepy.VideoFileClip("clips/a-step-7-to-step-10.mp4") as clip:
        assert clip.n_frames == 3

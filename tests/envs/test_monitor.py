import csv
import json

import pytest
from stable_baselines3.common.monitor import load_results

from canter.common.env_util import make_vec_env
from canter.common.monitor import Monitor
from canter.common.vec_env import DummyVecEnv, VecMonitor
from tests.envs.samples import Clock, FreshClock, run


class Scored(FreshClock):
    def observe(self):
        return self.now.copy(), {"score": 10 * int(self.now[0])}


def test_the_peer_reads_our_files(tmp_path):
    venv = make_vec_env(
        Scored, 2, start_index=4, monitor_dir=tmp_path / "new", monitor_kwargs={"info_keywords": ("score",)}
    )
    run(venv, 7)
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["4.monitor.csv", "5.monitor.csv"]
    table = load_results(tmp_path / "new")
    assert sorted(table[["r", "l", "score"]].values.tolist()) == [[6, 3, 10]] * 2 + [[6, 3, 20]] * 2
    assert venv.env_method("get_episode_rewards") == [[6, 6]] * 2
    assert venv.env_method("get_total_steps") == [7, 7]
    venv.close()


def test_appending_writes_the_header_once_even_to_a_new_file(tmp_path):
    for length in (2, 4):
        venv = DummyVecEnv([lambda length=length: Monitor(Clock(length), tmp_path / "run", override_existing=False)])
        run(venv, length)
        venv.close()
    header, *rows = (tmp_path / "run.monitor.csv").read_text().splitlines()
    assert json.loads(header[1:]).keys() == {"t_start", "env_id"}
    assert [row["l"] for row in csv.DictReader(rows)] == ["2", "4"]


def test_misuse_is_refused():
    env = Monitor(Clock(1), allow_early_resets=False, reset_keywords=("options",), info_keywords=("score",))
    with pytest.raises(RuntimeError, match="needs reset"):
        env.step(0)
    with pytest.raises(ValueError, match="keyword argument options"):
        env.reset()
    env.reset(options={})
    with pytest.raises(RuntimeError, match="before done"):
        env.reset(options={})
    with pytest.raises(KeyError, match="info_keywords"):
        env.step(0)


def test_vec_monitor_forgets_an_episode_cut_by_a_reset(tmp_path):
    venv = VecMonitor(DummyVecEnv([Scored]), tmp_path, ("score",))
    run(venv, 2)
    assert run(venv, 3)[-1][3][0]["episode"] == {"r": 6, "l": 3, "score": 20}
    venv.close()
    assert load_results(tmp_path)["score"].tolist() == [20]


def test_monitoring_twice_draws_a_warning():
    with pytest.warns(UserWarning, match="already wrapped"):
        VecMonitor(make_vec_env(Clock))

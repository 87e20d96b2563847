import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from canter import DQN, MaskablePPO
from canter.common.env_util import make_vec_env
from canter.common.vec_env import SubprocVecEnv, VecMonitor
from canter.envs.masks import keep_final_masks, read_masks
from canter.envs.restart import WorkerRestartWarning
from canter.log.monitor_files import load_results
from tests.envs.samples import Sampler, assert_close
from tests.envs.troubles import POSIX, Faulty, be_killed, eventually

pytestmark = [*POSIX, pytest.mark.filterwarnings("ignore::canter.envs.restart.WorkerRestartWarning")]


class Masked(Faulty):
    def action_masks(self):
        return np.arange(2) == self.now[1] % 2

    def step(self, action):
        assert not self.now[1] or not getattr(self, "is_strict", False) or self.action_masks()[action]
        return super().step(action)


@pytest.fixture
def make():
    made = []

    def make(env=Masked, restarts=2, **options):
        arguments = {"start_method": "fork", "max_restarts": restarts}
        made.append(make_vec_env(env, 2, 7, vec_env_cls=SubprocVecEnv, vec_env_kwargs=arguments, **options))
        return made[-1]

    yield make
    for venv in made:
        venv.close()


def kill(venv, index=1):
    process = venv.processes[index]
    os.kill(process.pid, signal.SIGKILL)
    assert eventually(lambda: not process.is_alive())


def step(venv, times=1):
    return [venv.step([0, 0]) for _ in range(times)][-1]


def test_the_lost_episode_is_truncated_and_recorded_with_the_monitors_own_rewards(make, tmp_path):
    venv = make(monitor_dir=tmp_path, wrapper_class=partial(gym.wrappers.TransformReward, func=np.negative))
    venv.reset()
    step(venv, 5)
    kill(venv)
    with pytest.warns(WorkerRestartWarning, match=r"env 1 died \(exit code -9, SIGKILL\). Restart 1 of 2"):
        observations, rewards, dones, infos = step(venv)
    assert (observations.tolist(), rewards.tolist(), dones.tolist()) == ([[3, 0], [1, 0]], [-3, 0], [True, True])
    lost = infos[1]
    assert lost["TimeLimit.truncated"] and lost["worker_restarted"] and "worker_restarted" not in infos[0]
    assert lost["terminal_observation"].tolist() == [2, 2] and venv.reset_infos[1] == {"t": 0}
    assert (lost["episode"]["r"], lost["episode"]["l"]) == (3, 3)
    observations, _, _, infos = step(venv, 3)
    assert observations.tolist() == [[4, 0], [2, 0]] and infos[1]["terminal_observation"].tolist() == [1, 3]
    rows = [line.split(",") for line in (tmp_path / "1.monitor.csv").read_text().splitlines()[2:]]
    assert [(float(r), int(length)) for r, length, _ in rows] == [(6, 3), (3, 3), (6, 3)]
    assert sorted(times := [float(row[2]) for row in rows]) == times and len(load_results(tmp_path)) == 6


def test_a_death_in_the_reset_after_an_episode_leaves_the_observation_that_was_last_seen(make):
    venv = make(partial(Sampler, action_space=gym.spaces.Discrete(2), length=2))
    venv.reset()
    seen = step(venv)[0]
    venv._apply(lambda env, dies: dies and setattr(env.unwrapped, "reset", lambda **_: be_killed()), [(0,), (1,)])
    observations, _, _, infos = step(venv)
    assert_close(infos[1]["terminal_observation"]["arm"][1]["camera"], seen["arm"][1]["camera"][1])
    assert_close(observations["speed"][1], venv.get_attr("shown")[1][-1]["speed"])


def test_a_death_between_steps_ends_the_episode_at_the_next_with_its_mask(make):
    venv = make()
    keep_final_masks(venv)
    venv.reset()
    step(venv)
    assert read_masks(venv)[1].tolist() == [False, True]
    kill(venv)
    assert read_masks(venv)[1].tolist() == [True, False]
    kill(venv)
    assert venv.get_attr("steps_taken") == [1, 0]
    observations, _, dones, infos = step(venv)
    assert observations.tolist() == [[1, 2], [1, 0]] and dones.tolist() == [False, True]
    assert infos[1]["terminal_action_mask"].tolist() == [False, True] and infos[1]["episode"]["l"] == 2
    assert step(venv, 3)[3][1]["terminal_action_mask"].tolist() == [False, True]


def test_a_successor_has_the_attributes_and_options_but_a_seed_of_its_own(make):
    seeds = []
    for _ in range(2):
        venv = make()
        venv.set_attr("level", 1)
        venv.set_attr("level", 5, indices=1)
        venv.set_options({"hard": True})
        venv._apply(lambda env: setattr(env, "mark", "kept"), [(), ()], lasting=True)
        venv.reset()
        for _ in range(2):
            kill(venv)
            step(venv)
            seeds.append(venv.get_attr("np_random_seed")[1])
        assert venv.get_attr("level") == [1, 5] and venv.get_attr("mark") == ["kept"] * 2
        assert venv.get_attr("options")[1] == {"hard": True}
    assert seeds[:2] == seeds[2:] and len({7, 8, *seeds}) == 4


def test_a_death_before_a_reset_costs_no_episode(make, tmp_path):
    venv = make(monitor_dir=tmp_path)
    for _ in range(2):
        kill(venv)
        venv.seed(3)
        venv.reset()
        assert venv.get_attr("np_random_seed") == [3, 4] and not step(venv)[2].any()
    assert len(load_results(tmp_path)) == 0


def test_a_vec_monitor_records_an_episode_that_is_lost_at_its_first_step():
    venv = VecMonitor(SubprocVecEnv([Faulty] * 2, "fork", max_restarts=1), info_keywords=("t",))
    venv.reset()
    kill(venv)
    assert step(venv)[3][1]["episode"]["l"] == 1
    venv.close()


@pytest.mark.parametrize("where", ["make", "reset", "step"])
def test_a_crash_loop_ends(make, tmp_path, where):
    venv = make(partial(Faulty, where, lambda: (tmp_path / "broken").exists() and os._exit(9)), restarts=3)
    venv.reset()
    (tmp_path / "broken").touch()
    kill(venv, 0)
    with pytest.warns(WorkerRestartWarning) as caught, pytest.raises(EOFError, match=r"exit code 9.*max_restarts=3"):
        step(venv, 5)
    assert sum("env 0" in str(warning.message) for warning in caught) == 3


def test_an_exception_is_not_a_reason_to_restart(make):
    venv = make(partial(Faulty, "step", lambda: 1 / 0))
    pids = [process.pid for process in venv.processes]
    venv.reset()
    with pytest.raises(ZeroDivisionError):
        step(venv)
    assert [process.pid for process in venv.processes] == pids


def test_models_train_through_deaths(make):
    def killer(variables, _):
        if variables["self"].num_timesteps == 4:
            kill(variables["self"].env)
        return True

    model = DQN("MlpPolicy", make(partial(Masked, length=9)), buffer_size=100, backend="eager").learn(8, killer)
    buffer = model.replay_buffer
    assert buffer.dones[:4, 1].tolist() == buffer.timeouts[:4, 1].tolist() == [0, 0, 1, 0]
    assert buffer.next_observations[2, 1].tolist() == [1, 2] and buffer.observations[3, 1].tolist() == [1, 0]

    venv = make(partial(Masked, length=9))
    venv._apply(lambda env: setattr(env.unwrapped, "is_strict", True), [(), ()], lasting=True)
    model = MaskablePPO("MlpPolicy", venv, n_steps=6, batch_size=12, n_epochs=1, backend="eager").learn(12, killer)
    assert [episode["l"] for episode in model.ep_info_buffer] == [3]

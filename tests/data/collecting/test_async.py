"""Stepping whichever workers are ready."""

import os
import signal
import time

import numpy as np
import pytest
from stable_baselines3.common import vec_env as sb3_vec_env

from canter import PPO
from canter.common.vec_env import SubprocVecEnv, VecFrameStack, VecMonitor
from canter.data import AsyncCollector, Collector, VectorReplayBuffer
from canter.data.replay import ReplayBuffer
from canter.envs.processes import WorkerDiedError
from canter.envs.restart import WorkerRestartWarning
from tests.data.collecting.scripted import SPACE, Masked, Script, Scripted, dummy, makers, steps_in, taken
from tests.envs.troubles import POSIX

pytestmark = [*POSIX, pytest.mark.filterwarnings("ignore:With n_episode=")]


@pytest.fixture
def workers():
    made = []

    def make(env_fns, **options):
        made.append(SubprocVecEnv(env_fns, "fork", close_timeout=0.2, **options))
        return made[-1]

    yield make
    for env in made:
        env.close()


def gated(gate, kind=Scripted):
    """Env 0 cannot finish a step until the file `gate` exists."""

    class Gated(kind):
        def step(self, action):
            while self.name == 0 and not gate.exists():
                time.sleep(0.002)
            return super().step(action)

    return Gated


def names_in(buffer):
    return np.bincount(buffer[:].info.env_id, minlength=buffer.buffer_num).tolist()


def test_the_others_go_on_while_one_is_busy_and_its_step_arrives_in_a_later_call(workers, tmp_path):
    env = VecFrameStack(VecMonitor(workers(makers([[3], [4]], gated(tmp_path / "gate", Masked)))), 2)
    collector = AsyncCollector(Script(), env, buffer := VectorReplayBuffer(400, 2), use_masking=True)
    assert collector.collect(n_step=20, random=True, reset_before_collect=True).lens.tolist() == [4] * 5
    assert names_in(buffer) == [0, 20]
    with pytest.raises(RuntimeError, match="left steps of this environment under way"):
        env.step(np.ones(2, int))
    (tmp_path / "gate").touch()
    assert env.get_attr("t")[0] == 1  # a command in between does not cost the step its reply
    assert 3 in collector.collect(n_episode=2, random=True).lens
    steps = buffer[:]
    assert sorted(map(tuple, np.c_[steps.obs[:, 3:], steps.act].tolist())) == taken(env)
    assert steps.obs_next[:3].tolist() == [[0, 0, t, 0, 0, t + 1] for t in range(3)] and steps.info.episode.l[2] == 3


def test_episodes_are_counted_exactly_and_a_slow_one_is_waited_for(workers):
    env = workers(makers([[6], [1], [2]], pauses=[0.01, 0, 0]))
    collector = AsyncCollector(Script(), env, buffer := ReplayBuffer(900, SPACE, env.action_space, "cpu", 3))
    stats = collector.collect(n_episode=5, reset_before_collect=True)
    assert len(stats.lens) == 5 and 6 in stats.lens and stats.lens.sum() == len(taken(env))
    for amount in ({"n_step": 7}, {"n_episode": 1}, {"n_step": 5}):
        collector.collect(**amount)
    assert len(collector.collect(n_episode=3).lens) == 3
    stored = steps_in(buffer)
    assert set(stored) <= set(taken(env)) and len(set(stored)) + collector.n_waiting == len(taken(env))
    assert collector.collect_step == len(taken(env))


@pytest.mark.parametrize(("options", "least"), [({"wait_num": 2}, 0), ({"timeout": 0.03}, 0.03)], ids=str)
def test_wait_num_and_timeout_say_how_long_to_wait(workers, tmp_path, options, least):
    env = workers(makers([[9]] * 3, gated(tmp_path / "gate"), pauses=[0, 0.005, 0]), **options)
    collector = AsyncCollector(Script(), env, buffer := VectorReplayBuffer(99, 3))
    assert collector.collect(n_step=1, reset_before_collect=True).collect_time >= least
    (tmp_path / "gate").touch()
    assert names_in(buffer)[0] == 0 and (least or names_in(buffer) == [0, 1, 1])
    assert collector.reset()[0].tolist() == [[name, 1, 0] for name in range(3)]


def test_a_recurrent_policy_remembers_only_what_it_has_acted_on(workers):
    env = workers(makers([[4], [3]], pauses=[0.004, 0]))
    model = PPO("MlpLstmPolicy", dummy([[1]]), policy_kwargs={"lstm_hidden_size": 4, "net_arch": []}, backend="eager")
    collector = AsyncCollector(model, env, buffer := VectorReplayBuffer(400, 2))
    collector.collect(n_step=9, reset_before_collect=True)
    collector.collect(n_episode=6)
    state = None
    for step in buffer:
        _, state = model.predict(step.obs, state if step.obs[2] else None, deterministic=True)
        np.testing.assert_allclose(step.policy.hidden_state.cell, state[1][:, 0], atol=1e-6)


def test_workers_rest_and_get_options_under_the_ordinary_collector(workers):
    scripts, arguments = [[1], [4], [2, 3]], {"gym_reset_kwargs": {"options": {"bonus": 8}}}
    both = [Collector(Script(), env) for env in (workers(makers(scripts), wait_num=1), dummy(scripts))]
    got, expected = (collector.collect(n_episode=6, reset_before_collect=True, **arguments) for collector in both)
    assert got.returns.tolist() == expected.returns.tolist() and taken(both[0].env) == taken(both[1].env)


class Breaks(Scripted):
    def step(self, action):
        if (self.name, self.episode, self.t) == (1, 0, 2):
            raise ZeroDivisionError("in the simulator")
        return super().step(action)


def test_an_exception_in_a_worker_is_raised_and_the_next_call_starts_anew(workers):
    collector = AsyncCollector(Script(), workers(makers([[5], [5]], Breaks)), buffer := VectorReplayBuffer(99, 2))
    with pytest.raises(ZeroDivisionError, match="in the simulator"):
        collector.collect(n_episode=2, reset_before_collect=True)
    assert collector.collect(n_episode=2).lens.tolist() == [5, 5]
    assert (buffer[:].obs_next - buffer[:].obs == [0, 0, 1]).all()


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_worker_that_dies_in_mid_step_is_reported_or_replaced(workers, tmp_path, max_restarts):
    env = workers(makers([[5], [2]], gated(tmp_path / "gate")), max_restarts=max_restarts)
    collector = AsyncCollector(Script(), env, buffer := VectorReplayBuffer(99, 2))
    collector.collect(n_step=2, reset_before_collect=True)
    os.kill(env.processes[0].pid, signal.SIGKILL)
    with pytest.warns(WorkerRestartWarning) if max_restarts else pytest.raises(WorkerDiedError):
        collector.collect(n_episode=2)
    assert not max_restarts or (buffer[0].truncated and buffer[0].info.worker_restarted)


def test_what_cannot_be_asynchronous_says_so():
    with pytest.warns(UserWarning, match="DummyVecEnv steps all of its environments at once"):
        collector = AsyncCollector(Script(), sb3_vec_env.DummyVecEnv(makers([[1], [3]])))
    assert collector.collect(n_episode=2, reset_before_collect=True).lens.tolist() == [1, 3]
    for options in ({"wait_num": 3}, {"wait_num": 0}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            SubprocVecEnv(makers([[1], [3]]), **options)

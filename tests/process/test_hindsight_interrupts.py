"""Real signals, aimed at the bookkeeping in `HerReplayBuffer.add`."""

import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.endurance import GoalTrack, check_transitions
from canter import HerReplayBuffer
from canter.common.env_util import make_vec_env
from canter.envs.unscaled import ending_in

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timers"),
    pytest.mark.timeout(method="thread"),
]


def steps_of(env, count):
    obs, actions = env.reset(), np.zeros((2, 1))
    for _ in range(count):
        new, rewards, dones, infos = env.step(actions)
        finals = {index: infos[index]["terminal_observation"] for index in np.flatnonzero(dones)}
        yield obs, ending_in(env.observation_space, new, finals), actions, rewards, dones, infos
        obs = new


@pytest.mark.parametrize("prioritized", [False, True])
def test_goals_stay_within_their_episodes(prioritized):
    env, chance = make_vec_env(GoalTrack, 2, 0), random.Random(0)
    buffer = HerReplayBuffer(100, env.observation_space, env.action_space, env, "cpu", 2, prioritized=prioritized)

    def play(count, seconds=0.0):
        buffer.end_episodes()
        steps = list(steps_of(env, count))
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for step in steps:
            buffer.add(*step)
        while seconds:
            pass

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        play(60)
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                play(12, chance.uniform(1e-5, 3e-4))
            play(3)
            check_transitions(SimpleNamespace(replay_buffer=buffer))
            assert buffer._finished_steps == np.count_nonzero(buffer.ep_length)
    finally:
        signal.signal(signal.SIGALRM, previous)

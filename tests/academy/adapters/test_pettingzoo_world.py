"""PettingZoo environments as worlds."""

import itertools
from collections import Counter

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.test.example_envs import generated_agents_env_action_mask_info_v0 as generated_turns
from pettingzoo.test.example_envs import generated_agents_parallel_v0 as generated_parallel
from pettingzoo.utils import parallel_to_aec

from canter.academy import PettingZooWorld
from canter.experiment.errors import RunError
from tests.academy.counting import plain, run, told


class Relay(ParallelEnv):
    """red_0 plays steps 1 and 2, red_1 steps 1 to 3, and blue joins after step 1. Each sees the time."""

    metadata, render_mode = {}, None
    possible_agents = ["red_0", "red_1", "blue"]
    prize = 1

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "blue" else 2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["red_0", "red_1"], np.zeros(1, np.float32)
        return dict.fromkeys(self.agents, self.time), {"red_0": {"action_mask": [0, 1]}, "red_1": {}}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        self.time += 1
        told = self.agents + ["blue"] * (self.time[0] == 1).item()
        over = {agent: agent == "red_0" and self.time[0] == 2 for agent in told}
        cut = dict.fromkeys(told, self.time[0] == 3)
        self.agents = [agent for agent in told if not (over[agent] or cut[agent])]
        rewards = dict.fromkeys(told, self.prize * self.time[0])
        return dict.fromkeys(told, self.time.copy()), rewards, over, cut, {agent: {} for agent in told}


@pytest.mark.parametrize("by_turns", [False, True])
def test_agents_appear_and_leave(by_turns):
    world = PettingZooWorld(parallel_to_aec(Relay()) if by_turns else Relay)
    history = run(world, 8 if by_turns else 3, parameters={"prize": 10})
    assert world.is_turn_based == by_turns and list(world.specs) == ["red", "blue"]
    assert told(history, "red", 0) == [("asks", 0, 0), ("asks", 1, 10), ("over", 2, 20), ("asks", 0, 0)]
    assert told(history, "red", 1) == [("asks", 0, 0), ("asks", 1, 10), ("asks", 2, 20), ("cut", 3, 30), ("asks", 0, 0)]
    assert told(history, "blue", world.id_of("blue")) == [("asks", 1, 10), ("asks", 2, 20), ("cut", 3, 30)]
    assert history[0]["red"].decisions.masks[0].tolist() == [False, True]
    assert {team for records in history for team in plain(records["blue"].decisions.teams) or ()} == {1}


def test_a_reward_for_an_agent_that_has_left_is_told_when_the_game_is_over():
    class Generous(Relay):
        def step(self, actions):
            result = super().step(actions)
            result[1].setdefault("red_0", 7)
            return result

    assert told(run(PettingZooWorld(Generous()), 3), "red")[2:] == [("over", 2, 2), ("over", 2, 7), ("asks", 0, 0)]


class Abrupt(tictactoe.raw_env):
    def step(self, action):
        super().step(action)
        if all(self.terminations.values()):
            self.agents = []


@pytest.mark.parametrize("make", [tictactoe.env, Abrupt])
def test_the_loser_of_a_game_is_told_of_the_winning_move(make):
    world = PettingZooWorld(make)
    history = [world.reset(seed=0), *(world.step([square]) for square in (0, 3, 1, 4, 2))]
    turns = [records["player"].decisions for records in history]
    assert [turn.ids.tolist() for turn in turns] == [[0], [1]] * 2 + [[0], [0]] and turns[1].teams.tolist() == [1]
    assert np.flatnonzero(~turns[4].masks[0]).tolist() == [0, 1, 3, 4]
    endings = history[-1]["player"].endings
    assert dict(zip(endings.ids, endings.rewards)) == {0: 1, 1: -1} and not endings.truncated.any()
    assert endings.observations[0].sum(axis=1).tolist() == [5, 5] and world.specs["player"].observations[0].shape == (
        18,
    )


@pytest.mark.parametrize("make", [generated_turns.raw_env, generated_parallel.parallel_env])
def test_each_reward_among_made_up_agents_is_told_once(make):
    env, paid, seeds = make(max_cycles=4), Counter(), itertools.count()
    step, reset = env.step, env.reset

    def paying(action):
        result = step(action)
        paid.update(result[1] if result else env.rewards)
        return result

    env.step, env.reset = paying, lambda seed: reset(seed=next(seeds))
    history, rewards = run(PettingZooWorld(env), 90), Counter()
    for records in history:
        for decisions, endings, _ in records.values():
            rewards.update(dict(zip(decisions.ids, decisions.rewards)))
            rewards.update(dict(zip(endings.ids, endings.rewards)))
    ended = {agent for records in history for record in records.values() for agent in record.endings.ids}
    owed = sum(getattr(env, "_cumulative_rewards", {}).values()) - getattr(env, "last", lambda: [0, 0])()[1]
    assert rewards.total() + owed == paid.total() and len(ended) > 5


def test_brains_and_teams_can_be_chosen():
    world = PettingZooWorld(Relay(), brains={"red_1": "Star"}, teams=lambda agent: 4)
    records = world.reset()
    assert plain([records["red"].decisions.ids, records["Star"].decisions.teams]) == [[0], [4]]
    with pytest.raises(RunError, match="blue cannot share the brain All"):
        PettingZooWorld(Relay(), brains="All")
    with pytest.raises(RunError, match=r"'red1', which is no agent .* Did you mean red_1"):
        PettingZooWorld(Relay(), teams={"red1": 1})


def test_namesakes_with_other_spaces_get_a_brain_of_their_own():
    env = Relay()
    env.possible_agents, env.action_space = [0, 1, 2], lambda agent: spaces.Discrete(2 + agent % 2)
    assert {name: spec.branches for name, spec in PettingZooWorld(env).specs.items()} == {
        "agent": (2,),
        "agent_2": (3,),
    }


def test_an_environment_that_never_retires_its_agents_is_an_error():
    env = tictactoe.raw_env()
    env._was_dead_step = lambda action: None
    with pytest.raises(RunError, match="_was_dead_step"):
        run(PettingZooWorld(env), 10)

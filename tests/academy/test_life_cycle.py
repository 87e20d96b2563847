"""What an Academy calls when, and which row each reward is in."""

import random
from collections import Counter as Tally

import numpy as np
import pytest

from canter.academy import Academy, Agent, AgentGroup, HeuristicBrain
from canter.academy.samplers import Uniform
from canter.academy.world import Stat
from canter.experiment.errors import RunError
from tests.academy.counting import Counter, answer, at, brain, plain, run, told


def test_hooks_run_in_order():
    calls = []

    def noting(*names):
        return {name: lambda self, *_, name=name: calls.append(name) for name in names}

    Game = type("Game", (Academy,), noting("initialize_academy", "academy_reset", "academy_step"))
    Actor = type("Actor", (Agent,), noting("initialize_agent", "agent_reset", "collect_observations", "agent_action"))
    game = Game(max_steps=2)
    assert game.specs == {}
    game.add_agent(Actor(HeuristicBrain("A", continuous=1, decide=lambda: 0)))
    run(game, 2)
    start = ["academy_reset", "agent_reset", "collect_observations"]
    step = ["academy_step", "agent_action", "collect_observations"]
    assert calls == ["initialize_academy", "initialize_agent", *start, *step, *step, *start]
    assert (game.get_step_count(), game.get_total_step_count(), game.get_episode_count()) == (0, 2, 2)


def test_an_ending_has_the_true_last_observation_and_a_new_episode_follows_at_once():
    history = run(Academy([Counter(brain(), at(2, Agent.done))]), 2)
    assert told(history) == [("asks", 0, 0), ("asks", 1, 1), ("over", 2, 1), ("asks", 0, 0)]


def test_the_step_limit_allows_exactly_that_many_actions_unless_the_episode_is_over_anyway():
    shared = brain()
    history = run(Academy([Counter(shared, max_step=2), Counter(shared, at(2, Agent.done), max_step=2)]), 2)
    assert (told(history)[2], told(history, agent=1)[2]) == (("cut", 2, 1), ("over", 2, 1))


def test_an_action_is_repeated_and_rewards_add_up_between_decisions():
    def scale(agent):
        agent.actions[-1] *= 2

    agent = Counter(brain(), scale, decision_frequency=3, max_step=7)
    academy = Academy([agent])
    history = [academy.reset(), *(academy.step([0.25]) for _ in range(4))]
    assert told(history) == [
        ("asks", 0, 0),
        ("asks", 3, 3),
        ("asks", 6, 3),
        ("cut", 7, 1),
        ("asks", 0, 0),
        ("asks", 2, 2),
    ]
    assert plain(agent.actions) == [[0.5]] * 9
    assert (agent.get_step_count(), agent.get_cumulative_reward(), agent.get_reward()) == (2, 2, 0)


def test_set_reward_replaces_all_since_the_last_decision():
    agent = Counter(brain(), at(4, lambda agent: agent.set_reward(-10)), decision_frequency=2)
    assert [reward for *_, reward in told(run(Academy([agent]), 3))] == [0, 2, -10, 2]
    assert agent.get_cumulative_reward() == -6


def test_an_on_demand_agent_acts_only_when_asked_to():
    class Game(Academy):
        def academy_step(self):
            agent.add_reward(0.25)
            if self.get_step_count() in (1, 7):
                agent.request_decision()
            if self.get_step_count() in (0, 4):
                agent.request_action()

    agent = Counter(brain(), on_demand=True)
    game = Game([agent])
    assert len(game.reset()["A"].decisions.ids) == 0
    assert told([game.step(), game.step([1])]) == [("asks", 0, 0.5), ("asks", 2, 2 + 6 * 0.25)]
    assert game.get_step_count() == 8


@pytest.mark.parametrize("hook", ["initialize_agent", "agent_reset"])
def test_a_decision_may_be_requested_before_the_first_step(hook):
    Eager = type("Eager", (Agent,), {hook: Agent.request_decision, "collect_observations": lambda self: 7})
    assert told([Academy([Eager(brain(), on_demand=True)]).reset()]) == [("asks", 7, 0)]


def test_nobody_ever_asking_is_an_error_after_which_the_academy_goes_on():
    agent = Counter(brain(), on_demand=True)
    academy = Academy([agent])
    academy.max_idle_steps = 50
    academy.reset()
    with pytest.raises(RunError, match=r"in 50 fixed steps.*request_decision"):
        academy.step()
    agent.request_decision()
    assert told([academy.step()]) == [("asks", 0, 0)]
    with pytest.raises(RunError, match="It has no agents"):
        run(Academy(), 1)


@pytest.mark.parametrize("limit, kind", [(2, "cut"), (0, "over")])
def test_the_academy_ends_every_episode_before_it_resets(limit, kind):
    class Game(Academy):
        def academy_reset(self):
            for agent in self.agents:
                agent.count = -5

    shared = brain()
    first = Counter(shared, None if limit else at(2, lambda agent: agent.academy.done()))
    history = run(Game([first, Counter(shared, decision_frequency=5, reset_on_done=False)], max_steps=limit), 2)
    assert told(history)[2:] == [(kind, 2, 1), ("asks", 0, 0)]
    assert told(history, agent=1) == [("asks", 0, 0), (kind, 2, 2), ("asks", 0, 0)]


def test_all_take_their_last_look_before_any_resets_and_may_end_each_other_there():
    class Rival(Counter):
        def agent_reset(self):
            super().agent_reset()
            for other in self.academy.agents:
                other.count = 0
                other.done()

    shared = brain()
    rivals = [Rival(shared, max_step=2), Rival(shared, max_step=2)]
    history = run(Academy(rivals), 3)
    assert told(history, agent=1)[2:] == [("cut", 2, 1), ("asks", 0, 0), ("asks", 1, 1)]
    assert [rival.resets for rival in rivals] == [2, 2]


def test_a_change_of_brain_cuts_the_old_ones_rows_and_keeps_the_episode():
    def change(agent):
        agent.give_brain(other)
        agent.add_reward(10)

    other = brain("B", stacked=2, continuous=0, branches=3)
    agent = Counter(brain(), at(2, change), decision_frequency=5, max_step=4)
    history = run(Academy([agent]), 2)
    assert told(history) == [("asks", 0, 0), ("cut", 2, 12)]
    assert told(history, "B") == [("asks", 2, 0), ("cut", 4, 2), ("asks", 0, 0)]
    assert history[1]["B"].decisions.observations[0].tolist() == [[0, 2]]


def test_a_brain_given_at_reset_leaves_the_ending_with_the_old_one():
    class Fickle(Counter):
        def agent_reset(self):
            super().agent_reset()
            self.add_reward(0.5)
            self.give_brain(brains[self.resets % 2])

    brains = brain("B"), brain("A")
    history = run(Academy([Fickle(then=at(1, Agent.done))]), 1)
    assert (told(history), told(history, "B")) == ([("asks", 0, 0.5), ("over", 1, 1)], [("asks", 0, 0.5)])


def test_an_answer_never_reaches_an_agent_that_has_another_brain_by_now():
    agent = Counter(brain())
    academy = Academy([agent])
    academy.reset()
    agent.give_brain(brain("B"))
    records = academy.step({"A": [1]})
    assert (agent.actions, told([records]), told([records], "B")) == ([], [("cut", 0, 0)], [("asks", 0, 0)])


def test_agents_join_and_leave_in_mid_run():
    def swap(agent):
        agent.academy.add_agent(newcomer)
        agent.academy.remove_agent(second)
        del second.count
        second.add_reward(-3)

    shared = brain()
    newcomer, second = Counter(shared, decision_frequency=7), Counter(shared)
    academy = Academy([Counter(shared, at(2, swap)), second])
    history = run(academy, 3)
    assert told(history, agent=1) == [("asks", 0, 0), ("asks", 1, 1), ("over", 1, -3)]
    assert history[2]["A"].decisions.ids.tolist() == [0, 2] and newcomer.count == 1
    assert second.is_done() and second not in academy.agents
    with pytest.raises(RunError, match="has left, so this reward would be lost"):
        second.add_reward(1)
    academy.add_agent(second)
    assert told([answer(academy, history[-1])], agent=1) == [("asks", 0, 0)]


def test_without_reset_on_done_an_agent_reports_once_more_and_leaves():
    class Mortal(Counter):
        def agent_on_done(self):
            self.academy.add_agent(Counter(self.brain))

    mortal = Mortal(brain(), at(1, Agent.done), reset_on_done=False)
    history = run(Academy([mortal]), 2)
    assert (told(history), mortal.resets) == ([("asks", 0, 0), ("over", 1, 1)], 1)
    assert told(history, agent=1) == [("asks", 0, 0), ("asks", 1, 1)]


def test_a_reset_from_outside_gives_no_endings_and_carries_nothing_over():
    agent = Counter(brain())
    academy = Academy([agent])
    run(academy, 2)
    agent.add_reward(5)
    agent.done()
    assert told(run(academy, 1)) == [("asks", 0, 0), ("asks", 1, 1)]


def test_a_group_shares_its_reward_among_those_present():
    def score(agent):
        group.add_reward(agent.count)
        if agent.count == 2:
            group.done(truncated=True)

    shared, group = brain(), AgentGroup()
    scorer, leaver = Counter(shared, score, group=group), Counter(shared, at(1, Agent.leave), group=group, team=3)
    _, first, second = (records["A"] for records in run(Academy([scorer, leaver, Counter(shared)]), 2))
    assert plain([first.decisions.groups, first.decisions.group_rewards]) == [[1, 0], [1, 0]]
    assert plain(first.endings[4:]) == [[3], [1], [1]]
    assert plain([second.endings.ids, second.endings.truncated, second.endings.group_rewards]) == [[0], [True], [2]]
    assert second.decisions.group_rewards.tolist() == [0, 0] and group.agents == (scorer,)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_hooks_do_each_reward_is_told_once_and_each_stretch_ends_once(seed):
    chance, paid, paid_to_groups = random.Random(seed), Tally(), Tally()
    brains = [brain("A"), brain("B", stacked=2), HeuristicBrain("C", 1, branches=2, decide=lambda: 1)]

    def meddle(academy, odds):
        while not academy.is_quiet and chance.random() < odds:
            agent, kind = chance.choice(cast), chance.randrange(12)
            if kind < 3 and agent in academy.agents:
                agent.add_reward(1)
                paid[agent.agent_id] += 1
            elif kind == 3:
                group.add_reward(1)
                paid_to_groups.update(member.agent_id for member in group.agents)
            elif kind == 4:
                agent.give_brain(chance.choice(brains))
            elif kind == 5 and chance.random() < 0.2:
                academy.done()
            else:
                chance.choice([Agent.done, Agent.leave, Agent.request_decision, *[academy.add_agent] * 2])(agent)

    class Actor(Agent):
        def collect_observations(self):
            return 0

        def agent_action(self, action):
            assert (action.dtype == np.int64) == (self.brain is brains[2]) and self in self.academy.agents
            meddle(self.academy, 0.3)

        def agent_reset(self):
            meddle(self.academy, 0.3)

        agent_on_done = agent_reset

    class Game(Academy):
        is_quiet = True

        def academy_step(self):
            meddle(self, 0.6)

        academy_reset = academy_step

    cast = [
        Actor(
            brains[0], decision_frequency=1 + index % 3, on_demand=index > 5, max_step=index, reset_on_done=index != 2
        )
        for index in range(8)
    ]
    group, game = AgentGroup(cast[3:7]), Game(cast, max_steps=30)
    history = [game.reset()]
    game.is_quiet = False
    for _ in range(150):
        history.append(answer(game, history[-1]))
        meddle(game, 0.3)
    game.is_quiet, game.agents = True, []
    game.add_agent(Actor(brains[0]))
    history.append(answer(game, history[-1]))

    rewards, group_rewards, serving = Tally(), Tally(), {}
    for records in history:
        for name, (_, endings, _) in records.items():
            assert len(set(endings.ids)) == len(endings.ids)
            for agent in endings.ids:
                if serving.get(agent) == name:
                    del serving[agent]
        for name, (decisions, endings, _) in records.items():
            assert all(serving.setdefault(agent, name) == name for agent in decisions.ids)
            for part in decisions, endings:
                rewards.update(dict(zip(part.ids, part.rewards)))
                group_rewards.update({} if part.groups is None else dict(zip(part.ids, part.group_rewards)))
    assert (+rewards, +group_rewards, list(serving)) == (paid, paid_to_groups, [8]) and paid.total() > 20


class Wanderer(Counter):
    def agent_reset(self):
        self.count = self.academy.reset_parameters["start"] + self.rng.random()


def wanderers(**options):
    rule = HeuristicBrain("A", 1, continuous=1, decide=lambda rng: rng.uniform(-1, 1))
    return Academy([Wanderer(rule, max_step=limit) for limit in (2, 3)], reset_parameters={"start": 0}, **options)


@pytest.mark.parametrize("own_seed", [-1, 4])
def test_seeded_runs_repeat(own_seed):
    academy, parameters = wanderers(), {"start": Uniform(0, 100, own_seed)}
    first = plain(run(academy, 7, 1, parameters=parameters))
    assert first != plain(run(academy, 7, 2)) and first == plain(run(academy, 7, 1))
    assert first == plain(run(wanderers(seed=1), 7, None, parameters=parameters))
    assert plain(run(wanderers(), 1, None)) != plain(run(wanderers(), 1, None))


def test_a_sampler_is_drawn_from_for_each_episode_and_an_agent_keeps_its_own_value():
    academy = wanderers()
    run(academy, 3, parameters={"start": Uniform(0, 1000)})
    first, second = academy.agents
    assert first.reset_parameters["start"] != second.reset_parameters["start"] == academy.reset_parameters["start"]
    assert first.reset_parameters["start"] == pytest.approx(first.count - 1.5, abs=0.5)
    academy.set_parameters({"start": 3.0})
    assert repr(academy.reset_parameters) == "{'start': 3}" and Academy.reset_parameters == {}
    with pytest.raises(RunError, match=r"no reset parameter 'strat'\. Did you mean start"):
        academy.reset(parameters={"strat": 1})


def test_stats_are_handed_over_once():
    academy = Academy([Counter(brain(), lambda agent: agent.add_stat("Count", agent.count, "sum"))])
    run(academy, 2)
    assert (academy.take_stats(), academy.take_stats()) == ([Stat("Count", 1, "sum"), Stat("Count", 2, "sum")], [])
    with pytest.raises(RunError, match="'average' is no aggregation"):
        academy.add_stat("Count", 1, "average")


def test_stepping_needs_a_reset_first_and_after_a_failure():
    academy = Academy([Counter(brain(), at(2, lambda agent: 1 / 0))])
    with pytest.raises(RunError, match=r"Call reset\(\) before step"):
        academy.step({})
    with pytest.raises(ZeroDivisionError):
        run(academy, 2)
    with pytest.raises(RunError, match="did not finish"):
        academy.step([0])
    assert told(run(academy, 1)) == [("asks", 0, 0), ("asks", 1, 1)]

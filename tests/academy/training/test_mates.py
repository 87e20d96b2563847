"""Group-mates in segments. An agent's observation is ten times its id plus the time, and its note is minus that."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.academy.learners.base import Choice
from canter.academy.records import Actions, BrainRecord, BrainSpec, Decisions, Endings, ObservationSpec
from canter.academy.training.experience import Experience

SPEC = BrainSpec((ObservationSpec((1,)),), continuous=1)


class Game:
    def __init__(self, horizon=9, groups=None, with_mates=True):
        self.experience, self.groups = Experience(SPEC, horizon, with_mates=with_mates), groups or {}
        self.time, self.segments, self.episodes = 0, [], []

    def tell(self, ask=(), end=(), cut=(), lost=(), own=None, shared=None):
        """Returns the agents whose segments come of it."""

        def rows(agents):
            return dict(
                ids=np.array(agents, np.int64),
                observations=(np.float32([10 * agent + self.time for agent in agents])[:, None],),
                rewards=np.float32([(own or {}).get(agent, 0) for agent in agents]),
                groups=np.int64([self.groups.get(agent, 1) for agent in agents]),
                group_rewards=np.float32([(shared or {}).get(agent, 0) for agent in agents]),
            )

        decisions, truncated = Decisions(**rows(ask)), np.array([False] * len(end) + [True] * len(cut), bool)
        self.experience.add(BrainRecord(decisions, Endings(**rows([*end, *cut]), truncated=truncated), tuple(lost)))
        if len(ask):
            self.experience.note(Choice(Actions(), (-decisions.observations[0],), None))
        self.time += 1
        return self.harvest()

    def harvest(self):
        if (harvest := self.experience.harvest()) is None:
            return []
        self.segments += harvest.segments
        self.episodes += harvest.episodes
        return [segment.agent for segment in harvest.segments]

    def of(self, agent, place=0):
        """What its mates saw at each row, their notes, and their rewards."""
        mates = [segment for segment in self.segments if segment.agent == agent][place].mates
        tables = mates.observations[0], mates.notes
        seen, notes = ([sorted(row[here, 0].tolist()) for row, here in zip(each, mates.present)] for each in tables)
        return seen, notes, mates.rewards.tolist()


def test_mates_are_the_others_of_the_group_as_they_come_and_go():
    game = Game(groups={4: 2, 5: 0, 6: 0})
    game.tell([1, 2, 4, 5, 6], own={2: 100})
    game.tell([1, 2, 3, 4, 5, 6], own={1: 1, 2: 2, 3: 100, 4: 100, 6: 100})
    game.tell([1, 3], end=[2, 4, 5, 6], own={1: 4, 2: 8, 3: 16})
    game.tell(end=[1, 3], own={1: 32, 3: 64})
    assert game.of(1) == ([[20], [21, 31], [32], []], [[-20], [-31, -21], [-32]], [2, 24, 64])
    assert game.of(2) == ([[10], [11, 31], [12, 32]], [[-10], [-31, -11]], [1, 20])
    assert game.of(3) == ([[11, 21], [12], []], [[-21, -11], [-12]], [12, 32])
    assert game.of(4) == game.of(5) == game.of(6) == ([[], [], []], [[], []], [0, 0])
    outcomes = [(episode.mates_reward, episode.is_outlived) for episode in game.episodes]
    assert outcomes == [(21, True), (0, False), (0, False), (0, False), (90, False), (44, False)]


def test_one_that_ends_between_decisions_waits_for_what_it_has_left_behind():
    game = Game()
    game.tell([1, 2, 3])
    assert game.tell(end=[1], shared={1: 1}) == []
    assert game.tell(end=[2], own={2: 16}, shared={2: 3}) == []
    assert game.tell([3], own={3: 32}, shared={3: 7}) == [1, 2]
    assert game.of(1) == ([[20, 30], [33]], [[-30, -20]], [48 + 6])
    assert game.of(2) == ([[10, 30], [33]], [[-30, -10]], [32 + 4])


def test_a_last_group_reward_reaches_one_that_has_just_missed_it():
    for order in ([1, 2], [2, 1]):
        game = Game()
        game.tell([1, 2])
        game.tell(end=order, shared={1: -0.25, 2: 0.75})
        assert (game.of(1)[2], game.of(2)[2]) == ([1], [0])


def test_a_group_that_ends_at_once_is_not_outlived_by_its_next_episode():
    game = Game()
    game.tell([1, 2, 3])
    game.tell([1, 2, 3], end=[1, 2, 3])
    game.tell([1, 2, 3], end=[1], cut=[2, 3])
    game.tell([1, 2, 3], end=[1])
    assert [game.of(1, place)[0] for place in range(3)] == [
        [[20, 30], []],
        [[21, 31], [22, 32]],
        [[22, 32], [13, 23, 33]],
    ]
    assert game.of(2, 1)[0] == [[11, 31], [32]]


def test_agents_that_take_turns_see_each_others_latest_and_miss_no_reward():
    game = Game(horizon=2)
    for time in range(7):
        game.tell([1 + time % 2], own={1: 2**time, 2: 2**time})
    assert game.of(1) == ([[], [21], [23]], [[], [-21]], [0, 8])
    assert game.of(2) == ([[10], [12], [14]], [[-10], [-12]], [4, 16])


def test_an_agent_may_change_its_group():
    game = Game(groups={3: 2})
    game.tell([1, 2, 3])
    game.groups[1] = 2
    game.tell([1, 2, 3], own={2: 1, 3: 2})
    game.tell(end=[1, 2, 3], own={2: 4, 3: 8})
    assert game.of(1) == ([[20], [31], []], [[-20], [-31]], [1, 8])
    assert game.of(2)[0] == [[10], [], []]


def test_a_waiting_segment_survives_the_loss_of_the_rest():
    for is_reset in (False, True):
        game = Game()
        game.tell([1, 2])
        game.tell([1, 2])
        game.tell(end=[1])
        game.experience.drop_all() if is_reset else game.tell(lost=[2])
        game.harvest()
        assert game.of(1)[0] == [[20], [21], [21]]
        assert is_reset or game.of(2)[0] == [[10], [11]]


EVENTS = st.lists(
    st.sampled_from(["ask", "ask", "wait", "end", "cut", "again", "lost", "move"]), min_size=4, max_size=4
)


@settings(max_examples=60, deadline=None)
@given(st.lists(EVENTS, max_size=14), st.integers(1, 4))
def test_mates_change_nothing_else_and_no_segment_is_lost(script, horizon):
    games = Game(horizon), Game(horizon, with_mates=False)
    for game in games:
        for events in [*script, ["end"] * 4]:

            def who(*kinds, events=events):
                return [agent for agent, event in enumerate(events) if event in kinds]

            game.groups |= {agent: (game.groups.get(agent, 1) + 1) % 3 for agent in who("move")}
            game.tell(who("ask", "again", "move"), who("end", "again"), who("cut"), who("lost"), own={0: 1, 1: 2})
    ours, plain = (sorted((each.observations[0].tolist(), each.rewards.tolist()) for each in g.segments) for g in games)
    assert ours == plain and all(segment.mates is None for segment in games[1].segments)
    for segment in games[0].segments:
        mates = segment.mates
        assert len(mates.present) - 1 == len(mates.rewards) == len(segment.rewards)
        np.testing.assert_array_equal(mates.notes, -mates.observations[0][:-1])

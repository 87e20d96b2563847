"""`Experience` against a model that keeps a list for each agent."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.academy.learners.base import Choice
from canter.academy.records import Actions, BrainRecord, BrainSpec, Decisions, Endings, ObservationSpec, no_endings
from canter.academy.training.experience import Experience

SPEC = BrainSpec((ObservationSpec((2,)), ObservationSpec((1, 2, 2), dtype="uint8")), continuous=1, branches=(2, 1))
AGENTS = [0, 1, 7, -3, 2**40, 12]


def rows_of(rng, ids, has_masks, has_groups):
    count = len(ids)
    return dict(
        ids=np.array(ids, np.int64),
        observations=(rng.random((count, 2), np.float32), rng.integers(256, size=(count, 1, 2, 2), dtype=np.uint8)),
        rewards=rng.integers(-9, 9, count).astype(np.float32),
        group_rewards=rng.integers(-9, 9, count).astype(np.float32) if has_groups else None,
    ) | ({"masks": rng.random((count, 3)) < 0.5} if has_masks else {})


class Naive:
    def __init__(self, horizon):
        self.horizon, self.lives, self.segments, self.episodes = horizon, {}, [], []

    def see(self, life, rows, index):
        masks, shared = getattr(rows, "masks", None), rows.group_rewards
        life["rows"].append(
            {
                "obs": [part[index].tolist() for part in rows.observations],
                "mask": [True] * 3 if masks is None else masks[index].tolist(),
                "own": float(rows.rewards[index]),
                "shared": 0.0 if shared is None else float(shared[index]),
            }
        )

    def cut(self, agent, life, ends, terminated=False):
        *decided, last = rows = life["rows"]
        self.segments.append(
            (
                agent,
                [[row["obs"][sensor] for row in rows] for sensor in range(2)],
                [row["mask"] for row in decided] + [[True] * 3 if ends else last["mask"]],
                [[row["note"] for row in decided]],
                [row["memory"] for row in decided],
                [row["own"] + row["shared"] for row in rows[1:]],
                not life["past"],
                terminated,
                ends,
            )
        )
        life["past"] += rows[1:]
        life["rows"] = [last]

    def add(self, record):
        for index, agent in enumerate(record.endings.ids.tolist()):
            if life := self.lives.pop(agent, None):
                self.see(life, record.endings, index)
                self.cut(agent, life, True, not record.endings.truncated[index])
                past = life["past"]
                own, shared = (sum(row[kind] for row in past) for kind in ("own", "shared"))
                self.episodes.append((own, shared, len(past), 0.0, False))
        for agent in record.lost:
            if (life := self.lives.pop(agent, None)) and len(life["rows"]) > 1:
                self.cut(agent, life, True)
        for index, agent in enumerate(record.decisions.ids.tolist()):
            life = self.lives.setdefault(agent, {"rows": [], "past": [], "memory": [0.0, 0.0]})
            self.see(life, record.decisions, index)
            if len(life["rows"]) > self.horizon:
                self.cut(agent, life, False)

    def note(self, ids, choice):
        for agent, note, memory in zip(ids, choice.notes[0].tolist(), choice.memory.tolist()):
            life = self.lives[agent]
            life["rows"][-1].update(note=note, memory=life["memory"])
            life["memory"] = memory


def plain(segment):
    agent, observations, masks, notes, memories, rewards, *flags, mates = segment
    assert mates is None
    lists = [each.tolist() for each in observations], masks.tolist(), [each.tolist() for each in notes]
    return (agent, *lists, memories.tolist(), rewards.tolist(), *flags)


some = st.lists(st.sampled_from(AGENTS), unique=True)
few = st.lists(st.sampled_from(AGENTS), max_size=2)
exchange = st.tuples(some, few, few, st.booleans(), st.booleans(), st.integers(0, 9), st.sampled_from([0, 0, 2, 20]))


@settings(max_examples=max(settings().max_examples, 60))
@given(st.lists(exchange, max_size=10), st.sampled_from([1, 2, 5, 16, 17, 20, 10**9]), st.integers(0, 99))
def test_segments_and_episodes_are_those_of_a_list_for_each_agent(exchanges, horizon, seed):
    rng, naive = np.random.default_rng(seed), Naive(horizon)
    keeping, counting = Experience(SPEC, horizon, 2), Experience(SPEC, horizon, 2, keeps=False)
    harvests = {keeping: [], counting: []}
    for asking, ending, lost, has_masks, has_groups, resets, repeats in exchanges:
        if resets == 9:
            naive.lives.clear()
            keeping.drop_all()
            counting.drop_all()
        for _ in range(1 + repeats):
            endings = Endings(**rows_of(rng, ending, False, has_groups), truncated=rng.random(len(ending)) < 0.5)
            record = BrainRecord(Decisions(**rows_of(rng, asking, has_masks, has_groups)), endings, tuple(lost))
            choice = Choice(Actions(), (rng.random((len(asking), 3)),), rng.random((len(asking), 2), np.float32))
            naive.add(record)
            for experience, harvested in harvests.items():
                experience.add(record)
                harvested += filter(None, [experience.harvest()])
                if asking:
                    assert experience.memory().tolist() == [naive.lives[agent]["memory"] for agent in asking]
                    experience.note(choice)
            naive.note(asking, choice)
            ending = lost = []

    # They are compared only now, so that one which shares memory with the columns would have been overwritten.
    assert [plain(segment) for each in harvests[keeping] for segment in each.segments] == naive.segments
    assert not any(each.segments for each in harvests[counting])
    for harvested in harvests.values():
        assert [episode for each in harvested for episode in each.episodes] == naive.episodes
        assert sum(each.steps for each in harvested) == sum(len(segment[5]) for segment in naive.segments)


def test_memory_does_not_grow_with_the_agents_that_have_left():
    rng, experience = np.random.default_rng(0), Experience(SPEC, 10**9)
    endings = no_endings(SPEC)
    for first in range(0, 1500, 3):
        ids = [first, first + 1, first + 2]
        experience.add(BrainRecord(Decisions(**rows_of(rng, ids, True, False)), endings))
        experience.harvest()
        endings = Endings(**rows_of(rng, ids, False, False), truncated=np.zeros(3, bool))
    assert len(experience._rewards) <= 3 * 17

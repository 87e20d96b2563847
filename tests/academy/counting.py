"""Agents simple enough that their records can be worked out by hand."""

import numpy as np

from canter.academy import Agent, LearningBrain, random_actions


class Counter(Agent):
    """Sees how many actions its episode has had, and earns 1 for each. `then(agent)` runs after each action."""

    def __init__(self, brain=None, then=None, **settings):
        super().__init__(brain, **settings)
        self.then, self.actions, self.resets = then, [], 0

    def agent_reset(self):
        self.count = 0
        self.resets += 1

    def collect_observations(self):
        self.add_vector_obs(self.count)

    def agent_action(self, vector_action, text_action):
        self.count += 1
        self.actions.append(vector_action)
        self.add_reward(1)
        if self.then:
            self.then(self)


def brain(name="A", **sizes):
    return LearningBrain(name, 1, **({"continuous": 1} | sizes))


def at(count, act):
    return lambda agent: act(agent) if agent.count == count else None


def answer(world, records, rng=None):
    rng = rng or np.random.default_rng(0)
    specs = world.specs
    controlled = [name for name in records if world.is_controlled(name)]
    return world.step({name: random_actions(specs[name], records[name].decisions, rng) for name in controlled})


def run(world, steps, seed=0, **options):
    rng = np.random.default_rng(0)
    history = [world.reset(seed=seed, **options)]
    for _ in range(steps):
        history.append(answer(world, history[-1], rng))
    return history


def told(history, name="A", agent=0):
    """One agent's rows, as (kind, the observation's last number, reward)."""
    rows = []
    for records in history:
        if name in records:
            decisions, endings, _ = records[name]
            for part in endings, decisions:
                for row in np.flatnonzero(part.ids == agent):
                    kind = "asks" if part is decisions else "cut" if part.truncated[row] else "over"
                    rows.append((kind, part.observations[-1][row, -1].item(), part.rewards[row].item()))
    return rows


def plain(value):
    """Records as lists, which `==` compares."""
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray) else value

"""The life cycle of an Academy: what is called when, and which row each reward ends up in."""

import itertools
import zlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.academy.agent import MixedAction
from canter.academy.brains import Brain
from canter.academy.groups import AgentGroup
from canter.academy.hub import BroadcastHub
from canter.academy.records import Actions, BrainRecord, Decisions, Records, no_decisions, no_endings
from canter.academy.rows import GOES_ON, TERMINATED, TRUNCATED, LastRow, Life, as_endings, take_decisions
from canter.academy.subclassing import takes_arguments, whole_number
from canter.experiment.errors import RunError

if TYPE_CHECKING:
    from canter.academy.academy import Academy

_MISNAMED = {"max_steps": "max_step", "decision_period": "decision_frequency", "on_demand_decision": "on_demand"}
_NO_NUMBERS = np.zeros(0, np.float32)


class Loop:
    """Ending, joining, leaving and a change of brain are noted when they are asked for, and settled after the step.

    So a reward given anywhere in a step belongs to the decision that was in force during it.

    :ivar asked: the decisions that the caller has yet to answer, by brain.
    """

    def __init__(self, academy: "Academy", draw_parameters: Callable[[], None]) -> None:
        self.academy = academy
        self.hub = BroadcastHub()
        self.members: dict[Life, None] = {}
        self.steps = self.total_steps = self.episodes = 0
        self.ending = GOES_ON
        self.asked: dict[str, Decisions] = {}
        self._askers: dict[str, list[Life]] = {}
        self._draw_parameters = draw_parameters
        self._running: list[Life] = []
        self._changed: dict[Life, None] = {}
        self._last_rows: dict[Brain, dict[int, LastRow]] = {}
        self._silent: dict[tuple[str, str], BrainRecord] = {}
        self._hidden: set[str] = set()
        self._seed: int | None = None
        self._seeded: set[Brain] = set()
        self._agent_count = self._group_count = 0
        self._is_settling = self._is_looking = self._roster_changed = False

    def add(self, life: Life) -> None:
        if life.loop not in (None, self):
            raise RunError(f"{life} is in another Academy.")
        if life.is_present:
            return
        agent = life.agent
        if life.home is not self:
            life.id = self._agent_count
            self._agent_count += 1
            if life.home is not None:
                vars(agent).pop("rng", None)
        life.loop = life.home = self
        life.is_present = life.needs_reset = self._roster_changed = True
        agent.academy = self.academy
        self.members[life] = self._changed[life] = None
        if life.group is not None:
            life.group.add(agent)
        agent.initialize_agent()
        if life.brain is not None:
            self.hub.add(life.brain)
        life.act = agent.agent_action
        life.takes_text = takes_arguments(life.act, 2)
        if not life.takes_text and not takes_arguments(life.act, 1):
            raise RunError(
                f"agent_action of {life} must take (self, vector_action) or (self, vector_action, text_action)."
            )

    def remove(self, life: Life, ending: int) -> None:
        if life.loop is self and life.is_present:
            self._part(life, "leave")
            life.ending = max(life.ending, ending)
            life.is_present, self._roster_changed = False, True
            del self.members[life]

    def change_brain(self, life: Life, brain: Brain) -> None:
        self.hub.add(brain)
        life.wants_decision |= life.awaits_answer or (life.wants_action and life.is_open)
        self._part(life, "change brains")
        life.history = life.forbidden = life.memory = None

    def _part(self, life: Life, verb: str) -> None:
        """Takes the last observation now, while the agent is still as its brain knows it."""
        if self._is_looking:
            raise RunError(f"{life} cannot {verb} during collect_observations. Do it in agent_action or academy_step.")
        if life.is_open and life.parting is None:
            self._is_looking = True
            try:
                life.parting = life.look()
            finally:
                self._is_looking = False
        life.action, life.awaits_answer = None, False
        self._changed[life] = None

    def end(self, life: Life, ending: int) -> None:
        # Agents often end each other's episodes as they reset. One that has just begun has nothing to end.
        is_new = life.needs_reset or (self._is_settling and not life.steps and not life.is_open)
        if life.is_present and not is_new:
            life.ending = max(life.ending, ending)
            self._changed[life] = None

    def group_id(self, group: AgentGroup | None) -> int:
        if group is None:
            return 0
        if group._home is not self:
            self._group_count += 1
            group._home, group._id = self, self._group_count
        return group._id

    def reset(self, seed: int | None) -> Records:
        if seed is not None:
            self._seed, self._seeded = seed, set()
        for life in (*self.members, *self._changed):
            if not life.needs_reset:
                life.wants_decision = False
            life.end_episode()
            life.follows_ending = False
        self._last_rows, self.asked, self._askers = {}, {}, {}
        self._is_looking = False
        self.ending = TRUNCATED
        self._settle()
        return self.exchange() or self._records({})

    def answer(self, answers: dict[str, Actions]) -> None:
        for name, actions in answers.items():
            _hand_out(actions, self._askers[name])
        self.asked, self._askers = {}, {}

    def fixed_step(self) -> None:
        academy = self.academy
        academy.academy_step()
        for life in self._running:
            action, agent = life.action, life.agent
            if action is not None and (life.wants_action or not agent.on_demand):
                life.wants_action = False
                # A copy, since the same action may be repeated after the agent has scaled it in place.
                if life.takes_text:
                    life.act(action.copy(), life.text_action)
                else:
                    life.act(action.copy())
            life.steps += 1
            if agent.max_step and life.steps >= agent.max_step:
                self.end(life, TRUNCATED)
        self.steps += 1
        self.total_steps += 1
        if academy.max_steps and self.steps >= academy.max_steps:
            self.ending = max(self.ending, TRUNCATED)
        if self._changed or self.ending:
            self._settle()

    def _settle(self) -> None:
        """Hooks that run here may change other agents in their turn, so this goes round until none has."""
        self._is_settling, has_restarted = True, False
        try:
            while self._changed or (self.ending and not has_restarted):
                shared = GOES_ON if has_restarted else self.ending
                batch = sorted({**self._changed, **self.members} if shared else self._changed, key=_id_of)
                self._changed = {}
                for life in self._close(batch, shared):
                    life.agent.agent_on_done()
                if self.ending and not has_restarted:
                    if not shared:  # one of those hooks has ended the Academy's episode
                        continue
                    has_restarted = True
                    self._restart()
                for life in batch:
                    if life.is_present and life.needs_reset and life not in self._changed:
                        self._begin(life, draws=not has_restarted)
        finally:
            self._is_settling, self.ending = False, GOES_ON
        if self._roster_changed:
            self._running, self._roster_changed = sorted(self.members, key=_id_of), False

    def _close(self, batch: list[Life], shared: int) -> list[Life]:
        """Writes the endings, and returns the agents that stop for good.

        All look before any reward is taken or anything is reset, since agents share their world.
        """
        self._is_looking = True
        for life in batch:
            if life.parting is None and (life.ending or shared) and life.is_owed_ending and life.brain is not None:
                life.parting = life.look()
        self._is_looking = False
        stopped = []
        for life in batch:
            ending = max(life.ending, shared)
            if life.parting is not None:
                self._write_ending(life, ending != TERMINATED)
                life.forget_brain()
            if life.ending and life.is_present and not life.needs_reset and not life.agent.reset_on_done:
                life.is_present, self._roster_changed = False, True
                del self.members[life]
                stopped.append(life)
            if ending:
                life.follows_ending |= not life.needs_reset
                life.end_episode()
            if not life.is_present:
                life.loop, life.wants_decision = None, False
                if life.group is not None:  # it stays the agent's group, for when it returns
                    life.group._lives.pop(life, None)
        return stopped

    def _write_ending(self, life: Life, truncated: bool) -> None:
        assert life.parting is not None
        rows = self._last_rows.setdefault(life.parting.brain, {})
        row = rows.get(life.id) or LastRow(
            life, life.parting, 0, 0, truncated, life.agent.team, self.group_id(life.group)
        )
        rows[life.id] = row._replace(reward=row.reward + life.reward, group_reward=row.group_reward + life.group_reward)
        life.earlier_rewards += life.reward
        life.reward = life.group_reward = 0.0

    def _restart(self) -> None:
        academy = self.academy
        whole_number(academy.max_steps, f"max_steps of {type(academy).__name__}")
        if not academy.max_steps and hasattr(academy, "max_step"):
            raise RunError(f"{type(academy).__name__} has max_step, but an Academy's limit is named max_steps.")
        self.steps = 0
        self.episodes += 1
        self._draw_parameters()
        academy.academy_reset()

    def _begin(self, life: Life, draws: bool) -> None:
        agent = life.agent
        if draws:
            self._draw_parameters()
        life.parameters = dict(self.academy.reset_parameters)
        life.needs_reset, life.steps = False, 0
        agent.agent_reset()
        if life.is_present:
            _check_settings(life)

    def exchange(self) -> Records | None:
        """Has the agents that are due decide. None if there is nothing to tell."""
        steps = self.steps
        due: dict[Brain, list[Life]] = {}
        for life in self._running:
            agent = life.agent
            if life.wants_decision or (
                not agent.on_demand and (not life.is_open or not steps % agent.decision_frequency)
            ):
                if life.brain in due:
                    due[life.brain].append(life)
                else:
                    due[life.brain] = [life]
        if not due and not self._last_rows:
            return None
        self._is_looking = True
        sights = [[life.look() for life in lives] for lives in due.values()]
        self._is_looking = False
        taken = {brain: take_decisions(brain, due[brain], seen, self) for brain, seen in zip(due, sights)}
        return self._records({brain: self._decide(brain, taken[brain], due[brain]) for brain in due})

    def _decide(self, brain: Brain, decisions: Decisions, lives: list[Life]) -> Decisions:
        if self.hub.role(brain) == "controlled":
            masks = None if decisions.masks is None else decisions.masks.copy()
            self.asked[brain.name] = Decisions(decisions.ids.copy(), (), decisions.rewards, masks)
            self._askers[brain.name] = lives
            return decisions
        if brain not in self._seeded:
            self._seeded.add(brain)
            brain.restart(None if self._seed is None else zlib.crc32(f"{self._seed} {brain.name}".encode()) >> 1)
        actions = brain.choose(decisions, lives)
        _hand_out(actions, lives)
        continuous, discrete = (None if part is None else part.copy() for part in actions[:2])
        return decisions._replace(actions=Actions(continuous, discrete, actions.texts))

    def _records(self, decisions: dict[Brain, Decisions]) -> Records:
        records, last_rows, self._last_rows = {}, self._last_rows, {}
        for name, brain in self.hub.brains.items():
            role = self.hub.role(brain)
            silent = self._silent.get((name, role)) or self._silence(brain, role)
            if role != "hidden":
                self._hidden.discard(name)
                endings = as_endings(brain, list(last_rows[brain].values())) if brain in last_rows else silent.endings
                records[name] = BrainRecord(decisions.get(brain, silent.decisions), endings)
            elif name not in self._hidden:
                self._hidden.add(name)
                if (name, "watched") in self._silent or (name, "controlled") in self._silent:
                    lost = {life.id for life in self._running if life.brain is brain} | set(last_rows.get(brain, ()))
                    records[name] = silent._replace(lost=tuple(sorted(lost)))
        return records

    def _silence(self, brain: Brain, role: str) -> BrainRecord:
        spec, decisions = brain.spec, no_decisions(brain.spec)
        if role == "watched":
            continuous = np.zeros((0, spec.continuous), np.float32) if spec.continuous else None
            discrete = np.zeros((0, len(spec.branches)), np.int64) if spec.branches else None
            decisions = decisions._replace(actions=Actions(continuous, discrete))
        record = self._silent[brain.name, role] = BrainRecord(decisions, no_endings(spec))
        return record


def _id_of(life: Life) -> int:
    return life.id


def _hand_out(actions: Actions, lives: list[Life]) -> None:
    continuous, discrete, texts = actions
    rows: Any = continuous if discrete is None else discrete
    if continuous is not None and discrete is not None:
        rows = map(MixedAction, continuous, discrete)
    elif rows is None:
        rows = itertools.repeat(_NO_NUMBERS)
    for life, action, text in zip(lives, rows, texts or itertools.repeat("")):
        if life.awaits_answer:  # if not, it has left or has another brain by now
            life.action, life.text_action = action, text
            life.wants_action = True
            life.awaits_answer = life.follows_ending = False


def _check_settings(life: Life) -> None:
    agent = life.agent
    if life.brain is None:
        raise RunError(
            f"{life} has no brain. Pass it one, which an __init__ of your own must hand to super().__init__(brain), "
            "or call give_brain."
        )
    for name, least in ("max_step", 0), ("decision_frequency", 1), ("team", 0):
        value = getattr(agent, name)
        if type(value) is not int or value < least:
            whole_number(value, f"{name} of {life}", least)
    for wrong, right in _MISNAMED.items():
        if hasattr(agent, wrong) and getattr(agent, wrong) and getattr(agent, right) == (right == "decision_frequency"):
            raise RunError(f"{life} has {wrong}, but an Agent's setting is named {right}.")

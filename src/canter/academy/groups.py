"""Agents that share a reward."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from canter.academy.rows import Life
from canter.academy.subclassing import finite_number, unassignable

if TYPE_CHECKING:
    from canter.academy.agent import Agent


class AgentGroup:
    """Each member gets the whole of a group reward, in the records' `group_rewards`.

    An agent is in one group at most. One that has left the Academy gets nothing, and is a member again if it returns.
    """

    def __init__(self, agents: Iterable["Agent"] = ()) -> None:
        self._lives: dict[Life, None] = {}
        self._home: object = None
        self._id = 0
        for agent in agents:
            self.add(agent)

    @property
    def agents(self) -> tuple["Agent", ...]:
        return tuple(life.agent for life in self._lives)

    def add(self, agent: "Agent") -> None:
        life = agent._agent_life
        if life.group is not None:
            life.group.remove(agent)
        life.group = self
        self._lives[life] = None

    def remove(self, agent: "Agent") -> None:
        """It keeps what it has earned so far."""
        life = agent._agent_life
        if life.group is self:
            life.group = None
            self._lives.pop(life, None)

    def add_reward(self, reward: float) -> None:
        reward = finite_number(reward, "A group's reward")
        for life in self._lives:
            life.group_reward += reward

    def set_reward(self, reward: float) -> None:
        """Replaces the group reward that each member has had since its last decision."""
        reward = finite_number(reward, "A group's reward")
        for life in self._lives:
            life.group_reward = reward

    @unassignable
    def done(self, *, truncated: bool = False) -> None:
        """Ends each member's episode."""
        for agent in self.agents:
            agent.done(truncated=truncated)

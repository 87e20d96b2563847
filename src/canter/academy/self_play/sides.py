"""One brain in self-play: sorting its records by team, and deciding for the teams that are not learning."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from canter import replay
from canter.academy.learners.base import Learner
from canter.academy.records import Actions, BrainRecord, Decisions, Endings, total_rewards
from canter.academy.self_play.pool import Pool
from canter.academy.self_play.ratings import Contender
from canter.academy.self_play.weights import Weights, live_weights, put_weights
from canter.academy.settings.schema import SelfPlaySettings

Rows = TypeVar("Rows", Decisions, Endings)


class Ghost:
    """A learner that never learns, and plays one team with the weights that it is lent."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.player = learner, Contender(0.0)
        self._memories: dict[int, np.ndarray] = {}
        self._blank = np.zeros(learner.memory_size, np.float32)

    def become(self, player: Contender, weights: Weights) -> None:
        put_weights(live_weights(self._learner.model.policy), weights)
        if player is not self.player:  # to which another network's memories would mean nothing
            self._memories.clear()
        self.player = player

    def forget(self, agents: list[int] | None = None) -> None:
        for agent in list(self._memories) if agents is None else agents:
            self._memories.pop(agent, None)

    def decide(self, decisions: Decisions) -> Actions:
        if not self._blank.size:
            return self._learner.decide(decisions.observations, decisions.masks, None).actions
        agents = decisions.ids.tolist()
        memory = np.stack([self._memories.get(agent, self._blank) for agent in agents])
        choice: Any = self._learner.decide(decisions.observations, decisions.masks, memory)
        self._memories.update(zip(agents, choice.memory.copy()))
        return choice.actions


class Side:
    """:param make_learner: makes another like `learner`, from a number that differs each time.

    :ivar teams: those that its agents have been seen in.
    :ivar began: for each agent of the learning team that is in a game, the clock at its first decision and its group.
    :ivar returns: those of the last games, for each team in its latest turn at learning.
    :ivar changed_at: its steps at the last change of team.
    """

    def __init__(self, settings: SelfPlaySettings, learner: Learner, make_learner: Callable[[int], Learner]) -> None:
        self.pool, self.learner, self._make_learner = Pool(settings), learner, make_learner
        self.teams: list[int] = []
        self.ghosts: dict[int, Ghost] = {}
        self._spares: list[Ghost] = []
        self.began: dict[int, tuple[int, int]] = {}
        self.returns: dict[int, list[float]] = {}
        self.changed_at = self.learning_team = 0
        self.has_rivals = False
        """Whether the run has more than one team."""
        self._asked: list[tuple[int, Any, Decisions]] = []
        """The last decisions by team, each with its rows among them all, or None if it is all."""

    @property
    def is_learning(self) -> bool:
        return self.learning_team in self.teams

    @property
    def asks_learner(self) -> bool:
        return any(team == self.learning_team for team, _, _ in self._asked)

    def weights(self) -> Weights:
        return live_weights(self.learner.model.policy)

    def field(self, team: int, random: np.random.Generator) -> None:
        """Draws the opponent that plays `team`."""
        replay.unseal()
        if team not in self.ghosts:
            self.ghosts[team] = self._spares.pop() if self._spares else Ghost(self._make_learner(len(self.ghosts) + 1))
        player = self.pool.draw(random)
        self.ghosts[team].become(player, self.weights() if player is self.pool.latest else player.weights)

    def hand_over(self, team: int) -> None:
        """To another learning team. Its ghost is kept, with its programs, for the team that has had its turn."""
        self.learning_team = team
        self.returns.pop(team, None)
        if team in self.ghosts:
            self._spares.append(self.ghosts.pop(team))

    def drop_games(self) -> None:
        self.began.clear()
        for ghost in (*self.ghosts.values(), *self._spares):
            ghost.forget()

    def sort(self, record: BrainRecord, clock: int) -> tuple[BrainRecord, list[tuple[int, float]]]:
        """The learning team's part of a record, and the start and final reward of each game that it has finished."""
        decisions, endings, lost = record
        own_endings, games = endings, []
        if len(endings.ids) or lost:
            for ghost in self.ghosts.values():
                ghost.forget([*endings.ids.tolist(), *lost])
            own_endings = _rows_of(endings, np.flatnonzero([agent in self.began for agent in endings.ids.tolist()]))
            games = self._end_games(own_endings, lost)
        self._asked, own = _by_team(decisions), None
        for team, _, rows in self._asked:
            if team == self.learning_team:
                own = rows
                self.began.update({agent: (clock, group) for agent, group in _groups(rows) if agent not in self.began})
            elif moved := [agent for agent in rows.ids.tolist() if self.began.pop(agent, None) is not None]:
                lost = (*lost, *moved)  # they have changed sides in the middle of a game
        return BrainRecord(_rows_of(decisions, _NONE) if own is None else own, own_endings, lost), games

    def _end_games(self, endings: Endings, lost: tuple[int, ...]) -> list[tuple[int, float]]:
        """As in ML-Agents, one that is cut short has no result, nor has an agent that leaves its group playing."""
        ended = [self.began.pop(agent) for agent in endings.ids.tolist()]
        for agent in lost:
            self.began.pop(agent, None)
        playing = {group for _, group in self.began.values() if group} if endings.groups is not None else ()
        rewards = total_rewards(endings)
        return [
            (began, reward)
            for (began, group), reward, is_cut in zip(ended, rewards.tolist(), endings.truncated.tolist())
            if not is_cut and group not in playing
        ]

    def decide(self, learner_decides: Callable[[Decisions], Actions]) -> Actions:
        """For the decisions that were last sorted."""
        answers = []
        for team, _, decisions in self._asked:
            if team == self.learning_team:
                answers.append(learner_decides(decisions))
            else:
                answers.append(self.ghosts[team].decide(decisions))
                self.pool.opposed += len(decisions.ids)
        if len(answers) == 1:
            return answers[0]
        order = np.concatenate([rows for _, rows, _ in self._asked]).argsort()
        kinds: Any = [answer.continuous for answer in answers], [answer.discrete for answer in answers]
        continuous, discrete = (None if parts[0] is None else np.concatenate(parts)[order] for parts in kinds)
        return Actions(continuous, discrete)


_NONE = np.zeros(0, np.intp)


def teams_in(decisions: Decisions) -> list[int]:
    return [0][: len(decisions.ids)] if decisions.teams is None else sorted(set(decisions.teams.tolist()))


def _groups(decisions: Decisions) -> Any:
    agents = decisions.ids.tolist()
    return zip(agents, [0] * len(agents) if decisions.groups is None else decisions.groups.tolist())


def _by_team(decisions: Decisions) -> list[tuple[int, Any, Decisions]]:
    if len(teams := teams_in(decisions)) == 1:
        return [(teams[0], None, decisions)]
    places = [np.flatnonzero(decisions.teams == team) for team in teams]
    return [(team, rows, _rows_of(decisions, rows)) for team, rows in zip(teams, places)]


def _rows_of(whole: Rows, rows: np.ndarray) -> Rows:
    """Without texts, which no learner reads."""
    columns: Any = [column[rows] if isinstance(column, np.ndarray) else None for column in whole]
    return type(whole)._make(columns)._replace(observations=tuple([sensor[rows] for sensor in whole.observations]))

"""The self-play of a whole run: which team learns, whom it plays, and how that is saved."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from canter.academy.records import Decisions
from canter.academy.self_play.ratings import Contender, Fixtures
from canter.academy.self_play.sides import Side, teams_in
from canter.academy.self_play.weights import fits
from canter.experiment.errors import RunError, described
from canter.store.archive import load_archive, save_archive
from canter.store.errors import ArchiveError

ELO = "Self-play/ELO"
FILE, VERSION = "self_play.zip", 1
_KIND = "self-play"


class League:
    """One team learns at a time, in whichever brains its agents have. The brains without `self_play` are no part of it.

    :ivar teams: the one that learns, and then the others in the order of their turns.
    :ivar changes: how often the learning team has changed.
    """

    def __init__(self, seed: int) -> None:
        self.sides: dict[str, Side] = {}
        self.teams: list[int] = []
        self.changes = 0
        self.fixtures = Fixtures()
        self._random = np.random.default_rng([seed, len(_KIND)])

    def enrol(self, side: Side, decisions: Decisions, steps: int) -> None:
        """Makes sure that each team that asks for a decision has somebody to play it."""
        for team in teams_in(decisions):
            if team not in side.teams:
                side.pool.keep_up(steps, side.weights)
                side.teams.append(team)
                self.teams += [team] * (team not in self.teams)
                self._tell_sides()
            if team != self.teams[0] and team not in side.ghosts:
                side.field(team, self._random)
                self._note_opponents()

    def _tell_sides(self) -> None:
        for side in self.sides.values() if self.teams else ():
            side.learning_team, side.has_rivals = self.teams[0], len(self.teams) > 1

    def swap(self, side: Side) -> None:
        for team in side.ghosts:
            side.field(team, self._random)
        self._note_opponents()

    def change_team(self, team: int) -> None:
        """The games under way are given up, so the world has to be reset."""
        turn = self.teams.index(team)
        self.teams = self.teams[turn:] + self.teams[:turn]
        self.changes += 1
        for side in self.sides.values():
            side.hand_over(team)
            side.drop_games()
            self.swap(side)

    def _note_opponents(self) -> None:
        sides = self.sides.values()
        oldest = min((began for side in sides for began, _ in side.began.values()), default=self.fixtures.clock)
        self.fixtures.change([ghost.player for side in sides for ghost in side.ghosts.values()], oldest)

    def save(self, folder: Path) -> None:
        sides = {
            name: {
                "teams": side.teams,
                "returns": [side.returns.get(team, []) for team in side.teams],
                "counts": [side.changed_at, side.pool.saved_at],
                "ratings": [player.rating for player in (side.pool.latest, *side.pool.window)],
                "window": [player.weights for player in side.pool.window],
            }
            for name, side in self.sides.items()
        }
        counts = {"version": VERSION, "teams": self.teams, "changes": self.changes}
        save_archive(folder / FILE, _KIND, counts | {"sides": sides})

    def restore(self, folder: Path) -> None:
        """Opponents are drawn anew. A brain that had no self-play until now starts with an empty window."""
        if not (path := folder / FILE).exists():
            return
        try:
            saved = load_archive(path, _KIND)
            if saved["version"] > VERSION:
                raise ValueError(f"it is of version {saved['version']}, and this canter reads up to {VERSION}")
            for name in self.sides.keys() & saved["sides"].keys():
                _restore_side(self.sides[name], name, saved["sides"][name])
            known = {team for side in self.sides.values() for team in side.teams}
            self.teams, self.changes = [int(team) for team in saved["teams"] if team in known], int(saved["changes"])
            if known != set(self.teams):
                raise ValueError("its brains have teams that the run has not")
        except (OSError, ArchiveError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise RunError(f"Cannot go on with the self-play in {path}: {described(error)}.") from error
        self._tell_sides()


def _restore_side(side: Side, name: str, saved: dict[str, Any]) -> None:
    pool, ratings = side.pool, [float(rating) for rating in saved["ratings"]]
    if not all(fits(weights, side.learner.model.policy) for weights in saved["window"]):
        raise ValueError(f"the past policies of {name} have other networks than it has now")
    if not all(map(math.isfinite, ratings)):
        raise ValueError(f"a rating of {name} is not finite")
    side.teams = [int(team) for team in saved["teams"]]
    side.returns = {team: list(map(float, each)) for team, each in zip(side.teams, saved["returns"], strict=True)}
    side.changed_at, pool.saved_at = map(int, saved["counts"])
    pool.latest.rating = ratings[0]
    pool.window = [Contender(*each) for each in zip(ratings[1:], saved["window"], strict=True)][-pool.settings.window :]
    if side.teams and not pool.window:
        raise ValueError(f"{name} has no past policy")

"""A run's brains in its league: when snapshots, swaps and changes of team are due, and what is logged of them."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from canter.academy.records import BrainRecord
from canter.academy.self_play.league import ELO, League
from canter.academy.self_play.sides import Side
from canter.academy.settings.schema import SettingsWarning
from canter.academy.training.members import Member


class Rivalry:
    def __init__(self, seed: int) -> None:
        self.league = League(seed)
        self.members: list[tuple[Member, Side]] = []
        self._has_warned = False

    def join(self, member: Member) -> None:
        if (side := member.side) is not None and member.name not in self.league.sides:
            self.league.sides[member.name], side.changed_at = side, member.status.steps
            self.members.append((member, side))

    def restore(self, members: Iterable[Member], folder: Path) -> None:
        for member in members:
            self.join(member)
        if self.members:
            self.league.restore(folder)

    def own_part(self, member: Member, record: BrainRecord) -> BrainRecord:
        """What the learning team did. The games that it has finished are rated."""
        league, side = self.league, self.league.sides[member.name]
        latest = side.pool.latest
        league.enrol(side, record.decisions, member.status.steps)
        record, games = side.sort(record, league.fixtures.clock)
        for began, final_reward in () if member.is_finished else games:
            if league.fixtures.rate(latest, began, final_reward):
                member.tally.report(ELO, latest.rating)
        return record

    def keep_up(self) -> bool:
        """After the brains have learned from an exchange. Returns whether another team is now the one that learns."""
        for member, side in self.members:
            side.pool.keep_up(member.status.steps, side.weights)
            if side.pool.is_swap_due:
                self.league.swap(side)
        if (team := self._next_team()) is None:
            return False
        self.league.change_team(team)
        for member, side in self.members:
            side.changed_at = member.status.steps
        return True

    def _next_team(self) -> int | None:
        """A team whose brains have all finished gives up its turn, and gets no more."""
        going = [(member, side) for member, side in self.members if not member.is_finished]
        turns = [
            member.status.steps - side.changed_at >= side.pool.settings.team_change
            for member, side in going
            if side.is_learning
        ]
        if turns and not any(turns):
            return None
        return next((team for team in self.league.teams[1:] if any(team in side.teams for _, side in going)), None)

    def bears_out_target(self, member: Member) -> bool:
        """Beating a team that has yet to learn, or from the better seat alone, does not count."""
        side, settings, teams = member.side, member.settings, self.league.teams
        if side is None or settings.target_reward is None or len(teams) < 2:
            return True
        count = settings.target_episodes
        games = [side.returns.get(team, [])[-count:] for team in side.teams]
        is_met = all(len(returns) == count and sum(returns) / count >= settings.target_reward for returns in games)
        return is_met and self.league.changes >= len(teams)

    def warn_if_alone(self) -> None:
        """Not at the start, since a team may show up late."""
        if len(self.league.teams) == 1 and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"self_play has had no effect so far: all the agents of {', '.join(self.league.sides)} are in team "
                f"{self.league.teams[0]}, so they train as usual. Give the opponents another team (Team Id in Unity, "
                "team in an Academy, teams= in a PettingZooWorld), and their brain a self_play of its own.",
                SettingsWarning,
                stacklevel=2,
            )

"""Noticing a run that would never end."""

from collections.abc import Mapping
from time import perf_counter

from canter.academy.training.members import Member
from canter.experiment.errors import RunError

_LONGEST_IDLE, _IDLE_BY_CLOCK = 100_000, 1000
"""Exchanges in a row in which no brain that has steps to go decides. After the second figure `timeout` counts."""


class Idleness:
    """:ivar since: the exchange in which such a brain last decided, and its time."""

    def __init__(self, exchange: int, timeout: float) -> None:
        self.since, self._timeout = (exchange, perf_counter()), timeout

    def check(self, exchange: int, members: Mapping[str, Member]) -> None:
        idle = exchange - self.since[0]
        if idle <= _IDLE_BY_CLOCK or (idle < _LONGEST_IDLE and perf_counter() - self.since[1] < self._timeout):
            return
        waiting = [each for each in members.values() if each.learner is not None and not each.is_finished]
        if any(member.counts_exchanges and not member.is_waiting for member in waiting):
            return  # it will come to its end all the same
        if waiting:
            names = ", ".join(member.name for member in waiting)
            raise RunError(f"No agent of {names} has asked for a decision in {idle:,} exchanges, so it cannot finish.")
        watched = f" These are only watched: {', '.join(members)}." if members else ""
        raise RunError(f"No agent of a controlled brain has asked for a decision in {idle:,} exchanges.{watched}")

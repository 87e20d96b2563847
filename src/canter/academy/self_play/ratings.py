"""Elo ratings, for games in which the opponent may be swapped at any moment."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from canter.academy.self_play.weights import Weights

_WIDEST_GAP = 100_000.0
"""Past this the power overflows."""


@dataclass(eq=False)
class Contender:
    rating: float
    weights: Weights = field(default_factory=dict, repr=False)


def expected_score(rating: float, other: float) -> float:
    return 1 / (1 + 10 ** (min(other - rating, _WIDEST_GAP) / 400))


def score_of(final_reward: float) -> float:
    return 1.0 if final_reward > 0 else 0.0 if final_reward < 0 else 0.5


class Fixtures:
    """Who the opponents have been, by a clock that ticks once for each step of the games."""

    def __init__(self) -> None:
        self.clock = 0
        self._starts: list[int] = []
        self._opponents: list[list[Contender]] = []

    def change(self, opponents: Sequence[Contender], oldest_game: int) -> None:
        """From now on. Those who had left when the oldest game under way began are forgotten."""
        self._starts.append(self.clock)
        self._opponents.append(list(opponents))
        while len(self._starts) > 1 and self._starts[1] <= oldest_game:
            del self._starts[0], self._opponents[0]

    def rate(self, player: Contender, began: int, final_reward: float) -> bool:
        """A game that has just ended, with K = 1. Each opponent counts by its share of the game.

        Points only change hands, so a game against oneself changes nothing. Returns whether it had any opponent.
        """
        shares = [
            (opponent, steps / len(opponents))
            for start, stop, opponents in zip(self._starts, [*self._starts[1:], self.clock], self._opponents)
            if (steps := stop - max(start, began)) > 0
            for opponent in opponents
        ]
        whole, score = sum(share for _, share in shares), score_of(final_reward)
        gains = [share / whole * (score - expected_score(player.rating, other.rating)) for other, share in shares]
        for (other, _), gain in zip(shares, gains):
            if other is not player:
                player.rating += gain
                other.rating -= gain
        return bool(shares)

"""One policy's window of past selves."""

from collections.abc import Callable

import numpy as np

from canter.academy.self_play.ratings import Contender
from canter.academy.self_play.weights import Weights, snapshot
from canter.academy.settings.schema import SelfPlaySettings


class Pool:
    """:ivar latest: the policy that is learning. It holds no weights, since those are its network's.
    :ivar window: the snapshots, oldest first. Each began with the rating that the policy then had.
    :ivar saved_at: the learner's steps at the last of them.
    :ivar opposed: the decisions that it has made as an opponent since the last swap.
    """

    def __init__(self, settings: SelfPlaySettings) -> None:
        self.settings, self.latest = settings, Contender(float(settings.initial_elo))
        self.window: list[Contender] = []
        self.saved_at = self.opposed = 0

    def keep_up(self, steps: int, weights: Callable[[], Weights]) -> None:
        """Takes a snapshot if one is due after so many steps of learning. The first is due at once."""
        if not self.window or steps - self.saved_at >= self.settings.save_steps:
            self.window.append(Contender(self.latest.rating, snapshot(weights())))
            del self.window[: -self.settings.window]
            self.saved_at = steps

    @property
    def is_swap_due(self) -> bool:
        return self.opposed >= self.settings.swap_steps

    def draw(self, random: np.random.Generator) -> Contender:
        self.opposed = 0
        if random.random() < self.settings.play_against_latest_model_ratio:
            return self.latest
        return self.window[int(random.integers(len(self.window)))]

"""What any learner needs in order to learn from a config's `reward_signals`."""

from collections.abc import Sequence

import numpy as np

from canter.academy.learners.base import Report, Segment
from canter.academy.records import BrainSpec
from canter.demonstrations import DemonstrationError, as_demonstrations
from canter.experiment.errors import RunError
from canter.signals import RewardSignals, Trail


def give_demonstrations(signals: RewardSignals, spec: BrainSpec) -> None:
    """Reads GAIL's, once. A brain that only acts never needs them."""
    if "gail" in signals.networks and signals.networks["gail"].expert is None:
        try:
            signals.load_demonstrations(as_demonstrations(signals.source).fitted_to_brain(spec))
        except DemonstrationError as error:
            raise RunError(f"Cannot use the demo_path of the reward signal gail: {error}") from error


def trail_of(spec: BrainSpec, segments: Sequence[Segment], actions: np.ndarray) -> Trail:
    """The segments end to end. `actions` are theirs as the agents got them, `[step, continuous + branches]`."""
    lengths = np.array([len(segment.rewards) for segment in segments])
    rows = np.arange(lengths.sum()) + np.repeat(np.arange(len(segments)), lengths)
    seen = spec.as_observation(tuple(map(np.concatenate, zip(*[each.observations for each in segments]))))
    terminated = np.zeros(len(rows), np.float32)
    terminated[lengths.cumsum() - 1] = [segment.terminated for segment in segments]
    rewards = np.concatenate([segment.rewards for segment in segments], dtype=np.float32)
    return Trail(seen, rows, rows + 1, actions, terminated, rewards)


class SignalReports:
    """Under ML-Agents' tags. The arrays have a column for each signal."""

    def __init__(self, signals: RewardSignals, report: Report) -> None:
        self._signals, self._report = signals, report
        self._sums: dict[int, np.ndarray] = {}
        """By agent, over its episode so far."""

    def rewards(self, segments: Sequence[Segment], rewards: np.ndarray) -> None:
        """Of each episode that ends. The extrinsic reward is reported with the environment's."""
        if not self._signals.learns:
            return
        firsts = np.cumsum([0, *[len(segment.rewards) for segment in segments[:-1]]])
        for segment, gained in zip(segments, np.add.reduceat(rewards, firsts, dtype=np.float64)):
            earlier = self._sums.pop(segment.agent, 0.0)
            total = gained if segment.starts_episode else gained + earlier
            if not segment.ends_episode:
                self._sums[segment.agent] = total
                continue
            for name, value in zip(self._signals.names, total.tolist()):
                if name != "extrinsic":
                    self._report(f"Policy/{name.capitalize()} Reward", value)

    def values(self, values: np.ndarray) -> None:
        for name, column in zip(self._signals.names, values.T):
            self._report(f"Policy/{name.capitalize()} Value Estimate", float(column.sum()) / len(column))

    def losses(self, statistics: np.ndarray | None) -> None:
        for statistic, value in zip(self._signals.statistics, () if statistics is None else statistics.tolist()):
            self._report(statistic.tag, value)

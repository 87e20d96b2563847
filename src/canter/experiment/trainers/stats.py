"""What a trainer reports. Times are in seconds, and leave out the pauses between epochs."""

from dataclasses import dataclass, field
from typing import Any

from canter.data.collecting.stats import CollectStats, CollectStatsBase, PrintableStats


@dataclass(kw_only=True)
class TimingStats(PrintableStats):
    total_time: float = 0.0
    train_time: float = 0.0
    """All but `test_time`."""
    train_time_collect: float = 0.0
    train_time_update: float = 0.0
    test_time: float = 0.0
    update_speed: float = 0.0
    """Training steps for each second of `train_time`."""


@dataclass(kw_only=True)
class InfoStats(PrintableStats):
    """The run so far. The counts of steps and episodes are the collectors' own."""

    gradient_step: int
    best_reward: float
    """The highest mean return of any test, or 0 without a test collector."""
    best_reward_std: float
    train_step: int
    train_episode: int
    test_step: int
    test_episode: int
    timing: TimingStats


@dataclass(kw_only=True)
class TrainingStats(PrintableStats):
    """The latest update. Each of `values` is an attribute too, as in `stats.value_loss`."""

    train_time: float = 0.0
    """Spent on updates since the trainer last looked."""
    smoothed_loss: dict[str, float] = field(default_factory=dict)
    """The mean of each loss, over the updates that the trainer has seen among the last 100 gradient steps."""
    values: dict[str, float] = field(default_factory=dict)
    """What the algorithm logs under `train/`."""

    def __getattr__(self, name: str) -> float:
        try:
            return vars(self)["values"][name]
        except KeyError:
            known = ", ".join(vars(self).get("values", ()))
            raise AttributeError(f"The update has no statistic {name!r}. It has: {known}.") from None

    def get_loss_stats_dict(self) -> dict[str, float]:
        return {name: value for name, value in self.values.items() if "loss" in name}

    def for_logging(self) -> dict[str, Any]:
        return {"train_time": self.train_time, "smoothed_loss": dict(self.smoothed_loss), **self.values}


@dataclass(kw_only=True)
class EpochStats(PrintableStats):
    epoch: int
    train_collect_stat: CollectStatsBase
    """Of the epoch's last collection."""
    test_collect_stat: CollectStats | None
    """None without a test collector, and if training stopped in the middle of the epoch."""
    training_stat: TrainingStats | None
    """Of the epoch's last update; None if no update followed its last collection."""
    info_stat: InfoStats

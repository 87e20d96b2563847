"""Tianshou's collectors, on the one collection loop (docs/collector.md).

`collectors` has the public classes. `slots` is their agent in the loop, which `actor` chooses actions for. `stores`
takes each step to a buffer: through `dealer` to a replay buffer, or to a `vector_buffer`. `rollouts` leaves a rollout
buffer to its model.
"""

from canter.data.collecting.collectors import AsyncCollector, BaseCollector, Collector
from canter.data.collecting.modes import policy_within_training_step, torch_train_mode
from canter.data.collecting.stats import CollectStats, CollectStatsBase, SequenceSummaryStats
from canter.data.collecting.vector_buffer import VectorReplayBuffer

__all__ = [
    "AsyncCollector",
    "BaseCollector",
    "CollectStats",
    "CollectStatsBase",
    "Collector",
    "SequenceSummaryStats",
    "VectorReplayBuffer",
    "policy_within_training_step",
    "torch_train_mode",
]

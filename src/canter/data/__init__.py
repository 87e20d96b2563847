"""`Batch`, buffers and collectors (docs/batch.md, docs/buffers.md, docs/collector.md)."""

from typing import TYPE_CHECKING

from canter.legacy import lazy_names

# Each is imported on first use, so that a part of this package can be imported without the rest.
_NAMES = {
    "batch": ["Batch", "to_numpy", "to_torch", "to_torch_as"],
    "buffers": ["BaseBuffer"],
    "collecting": [
        "AsyncCollector",
        "BaseCollector",
        "CollectStats",
        "CollectStatsBase",
        "Collector",
        "SequenceSummaryStats",
        "VectorReplayBuffer",
        "policy_within_training_step",
        "torch_train_mode",
    ],
    "replay": ["DictReplayBuffer", "HerReplayBuffer", "NStepReplayBuffer", "PrioritizedReplayBuffer", "ReplayBuffer"],
    "rollout": ["DictRolloutBuffer", "RolloutBuffer"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)

if TYPE_CHECKING:
    from canter.data.batch import Batch as Batch
    from canter.data.batch import to_numpy as to_numpy
    from canter.data.batch import to_torch as to_torch
    from canter.data.batch import to_torch_as as to_torch_as
    from canter.data.buffers import BaseBuffer as BaseBuffer
    from canter.data.collecting import AsyncCollector as AsyncCollector
    from canter.data.collecting import BaseCollector as BaseCollector
    from canter.data.collecting import Collector as Collector
    from canter.data.collecting import CollectStats as CollectStats
    from canter.data.collecting import CollectStatsBase as CollectStatsBase
    from canter.data.collecting import SequenceSummaryStats as SequenceSummaryStats
    from canter.data.collecting import VectorReplayBuffer as VectorReplayBuffer
    from canter.data.collecting import policy_within_training_step as policy_within_training_step
    from canter.data.collecting import torch_train_mode as torch_train_mode
    from canter.data.replay import DictReplayBuffer as DictReplayBuffer
    from canter.data.replay import HerReplayBuffer as HerReplayBuffer
    from canter.data.replay import NStepReplayBuffer as NStepReplayBuffer
    from canter.data.replay import PrioritizedReplayBuffer as PrioritizedReplayBuffer
    from canter.data.replay import ReplayBuffer as ReplayBuffer
    from canter.data.rollout import DictRolloutBuffer as DictRolloutBuffer
    from canter.data.rollout import RolloutBuffer as RolloutBuffer
else:
    __getattr__, __dir__ = lazy_names(__name__, _HOMES)

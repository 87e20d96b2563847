"""Replay buffers (docs/buffers.md).

`buffer` is the ring and its options, and `her` adds episodes and goals. `observations` chooses a storage for each part
of an observation: plain arrays, `following` or `frames`. `sampler`, `columns` and `priorities` are the tensor code that
reads them, inside a recorded update or, through `reader`, for `sample`. `ordinary` is a short cut for `add`.
`increments` saves a buffer into a run's checkpoints. `windows` adds a policy's memories, and `runs` writes many steps
at once.
"""

from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.files import load_buffer, save_buffer
from canter.data.replay.frames import FrameStack
from canter.data.replay.her import GoalSelectionStrategy, HerReplayBuffer
from canter.data.replay.make import adopt, make_replay_buffer
from canter.data.replay.sampler import Sampler
from canter.data.replay.variants import DictReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer
from canter.data.replay.windows import WindowReplayBuffer

__all__ = [
    "DictReplayBuffer",
    "FrameStack",
    "GoalSelectionStrategy",
    "HerReplayBuffer",
    "NStepReplayBuffer",
    "PrioritizedReplayBuffer",
    "ReplayBuffer",
    "Sampler",
    "WindowReplayBuffer",
    "adopt",
    "load_buffer",
    "make_replay_buffer",
    "save_buffer",
]

"""Recorded episodes: in memory, as Minari datasets and as Unity's `.demo` files (docs/demonstrations.md)."""

from canter.demonstrations.buffers import to_replay_buffer
from canter.demonstrations.dataset import Demonstrations, Steps
from canter.demonstrations.demo_reading import read_demo
from canter.demonstrations.episodes import Episode
from canter.demonstrations.errors import DemonstrationError
from canter.demonstrations.files import as_demonstrations
from canter.demonstrations.recording import record

__all__ = [
    "DemonstrationError",
    "Demonstrations",
    "Episode",
    "Steps",
    "as_demonstrations",
    "read_demo",
    "record",
    "to_replay_buffer",
]

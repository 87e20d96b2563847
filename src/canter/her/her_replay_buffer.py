"""The buffer of hindsight experience replay."""

from canter.data.replay import HerReplayBuffer

__all__ = ["HerReplayBuffer"]

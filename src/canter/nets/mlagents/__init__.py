"""The networks that ML-Agents' `network_settings` describe."""

from canter.nets.mlagents.body import Body, Encoder, memory_to_state, state_to_memory, update_normalizers
from canter.nets.mlagents.groups import GroupView, POCAPolicy, POCARecurrentPolicy
from canter.nets.mlagents.layers import linear
from canter.nets.mlagents.policies import Heads, MLAgentsPolicy, MLAgentsRecurrentPolicy

__all__ = [
    "Body",
    "Encoder",
    "GroupView",
    "Heads",
    "MLAgentsPolicy",
    "MLAgentsRecurrentPolicy",
    "POCAPolicy",
    "POCARecurrentPolicy",
    "linear",
    "memory_to_state",
    "state_to_memory",
    "update_normalizers",
]

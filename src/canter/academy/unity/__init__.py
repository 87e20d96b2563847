"""Unity builds and the Unity editor, through ML-Agents' protocol (docs/unity.md)."""

from canter.academy.unity.builds import find_build, is_build
from canter.academy.unity.errors import PlayerStopped, UnityError
from canter.academy.unity.side_channels import (
    FloatPropertiesChannel,
    IncomingMessage,
    OutgoingMessage,
    RawBytesChannel,
    SideChannel,
)
from canter.academy.unity.vectorised import make_unity_vec_env
from canter.academy.unity.world import UnityWorld

__all__ = [
    "FloatPropertiesChannel",
    "IncomingMessage",
    "OutgoingMessage",
    "PlayerStopped",
    "RawBytesChannel",
    "SideChannel",
    "UnityError",
    "UnityWorld",
    "find_build",
    "is_build",
    "make_unity_vec_env",
]

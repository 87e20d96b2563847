"""What can go wrong between canter and Unity."""

from canter.envs.unity_protocol.errors import DamagedMessage as DamagedMessage
from canter.envs.unity_protocol.errors import UnityError as UnityError


class PlayerStopped(UnityError):
    """The editor has left Play mode, which is how its user ends a run."""

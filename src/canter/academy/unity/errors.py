"""What can go wrong between canter and Unity."""

from canter.experiment.errors import RunError


class UnityError(RunError):
    """A Unity player cannot be found, reached or understood."""


class DamagedMessage(UnityError):
    """Bytes that are not the message that they should be."""


class PlayerStopped(UnityError):
    """The editor has left Play mode, which is how its user ends a run."""

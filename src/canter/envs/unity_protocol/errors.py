"""What can be wrong with what Unity sends."""

from canter.errors import RunError


class UnityError(RunError):
    """A Unity player cannot be found, reached or understood."""


class DamagedMessage(UnityError):
    """Bytes that are not the message that they should be."""

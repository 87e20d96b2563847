"""What can be wrong with demonstrations."""

from canter.errors import RunError


class DemonstrationError(RunError):
    """Demonstrations are damaged, cannot be stored as asked, or do not fit a model. The message says where."""


class NotFound(DemonstrationError, FileNotFoundError):
    pass


class AlreadyThere(DemonstrationError, FileExistsError):
    pass

"""What goes wrong when a stored file is read."""


class ArchiveError(ValueError):
    """The file cannot be loaded: it is damaged, of another kind or version, or past a limit."""


class UntrustedError(ArchiveError):
    """A value in the file needs ``custom_objects`` or ``trust=True``."""

"""How a launcher's driver learns that it has been told to stop."""

import signal


def signal_behind(stop: KeyboardInterrupt | SystemExit) -> signal.Signals:
    """Raises `stop` again if it is an exit for some other reason."""
    if isinstance(stop, KeyboardInterrupt):
        return signal.SIGINT
    if stop.code != 128 + signal.SIGTERM:
        raise stop
    return signal.SIGTERM

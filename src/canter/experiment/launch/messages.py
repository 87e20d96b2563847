"""What a driver and a worker say to each other. Whatever holds the user's objects is a pickle within the pickle."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from canter.experiment.launch.conditions import ClassName, Conditions
    from canter.experiment.launch.modules import Modules


class Order(NamedTuple):
    """Run a job."""

    job: bytes
    registry: dict[str, bytes]
    conditions: "Conditions"
    folder: str | None
    """On the driver."""
    place: tuple[str, list[str]] | None = None
    """The working folder and `sys.path`, for a worker on the driver's machine."""
    modules: "Modules | None" = None
    """The user's code, for a worker on another."""


class Stop(NamedTuple):
    signal: int


class Reply(NamedTuple):
    number: int
    parcel: bytes
    """A value and None, or None and a `Failure`."""


class Ready(NamedTuple):
    version: str


class Request(NamedTuple):
    number: int
    kind: str
    """`ask`, or `fetch` or `store` for the job's folder."""
    parcel: bytes


class Printed(NamedTuple):
    stream: str
    text: str


class Warned(NamedTuple):
    text: str
    category: "ClassName"
    file: str
    line: int


class Done(NamedTuple):
    result: bytes


class Failed(NamedTuple):
    error: str
    trace: str | None = None
    is_cut_short: bool = False
    """Whether a signal or the loss of a machine ended it, and no fault of its own."""


Message = Any
"""One of these, or a `Progress`."""

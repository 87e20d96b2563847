"""Whether this process is one of several ranks, and which. Asking loads nothing and talks to nobody."""

import contextlib
import contextvars
import math
import os
import sys
from collections.abc import Iterator

from canter.errors import RunError

DEFAULT_TIMEOUT = 600.0
_is_alone = contextvars.ContextVar("is_alone", default=False)
WAY_OUT = (
    "To have each rank train a model of its own, set CANTER_DISTRIBUTED=0, or use `with canter.distributed.alone():`."
)


class RankError(RuntimeError):
    """The ranks cannot go on together: one has failed, gone or fallen silent, or they differ where they must agree."""


def is_launched() -> bool:
    """By `torchrun`. Other launchers set RANK and WORLD_SIZE too, for jobs that have nothing to do with each other."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ and "WORLD_SIZE" in os.environ


def has_default_group() -> bool:
    library = sys.modules.get("torch.distributed")
    return library is not None and library.is_available() and library.is_initialized()


def _place() -> tuple[int, int]:
    has_group = has_default_group()
    if not (has_group or is_launched()) or _is_alone.get() or _is_switched_off():
        return 0, 1
    if has_group:
        library = sys.modules["torch.distributed"]
        return library.get_rank(), library.get_world_size()
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _is_switched_off() -> bool:
    if (text := os.environ.get("CANTER_DISTRIBUTED") or "1") not in ("0", "1"):
        raise RunError(f"CANTER_DISTRIBUTED must be 0 or 1, not {text!r}.")
    return text == "0"


def rank() -> int:
    """This process's number among those that train one model, from 0. It is 0 for a process on its own."""
    return _place()[0]


def world_size() -> int:
    """How many processes train one model. It is 1 for a process on its own."""
    return _place()[1]


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Inside, this thread trains, logs and saves as if there were no other ranks."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def timeout() -> float:
    """Seconds for which a rank waits for the others."""
    text = os.environ.get("CANTER_DISTRIBUTED_TIMEOUT") or DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise RunError(f"CANTER_DISTRIBUTED_TIMEOUT must be a number of seconds above 0, not {text!r}.")


def refuse_ranks(what: str) -> None:
    """For training that cannot be shared, and would otherwise leave each rank with another model."""
    if (size := world_size()) > 1:
        raise RunError(
            f"{what} cannot be shared among {size} ranks: only `learn` of PPO, A2C, TRPO, MaskablePPO and RecurrentPPO "
            f"can, without reward signals. Run it in one process. {WAY_OUT}"
        )


def own_file_name(path: str) -> str:
    """For a file that every rank writes: rank 0 has the name itself, and the others put theirs in front of it."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f"rank{number}.{name}") if (number := rank()) else path


@contextlib.contextmanager
def saving_once(target: object) -> Iterator[bool]:
    """Says whether to write: a path is rank 0's to write, and an open file its own rank's."""
    number, size = _place()
    if size == 1 or not isinstance(target, str | os.PathLike):
        yield True
        return
    from canter.distributed.group import Group  # with PyTorch

    try:
        yield number == 0
    finally:
        Group.after_saving(os.fsdecode(target))

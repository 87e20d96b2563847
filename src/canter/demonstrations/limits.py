"""How much memory a file of demonstrations may ask for."""

from canter.demonstrations.errors import DemonstrationError
from canter.store.limits import FREE_ROOM

MOST_EXPANSION = 200
"""Plain pictures of a game compress some tens of times."""
MOST_BYTES = 32 << 30


def check_size(needed: int, on_disk: int) -> None:
    """To be called before anything is unpacked, since a small file can claim any size."""
    limit = min(max(FREE_ROOM, MOST_EXPANSION * on_disk), MOST_BYTES)
    if needed > limit:
        raise DemonstrationError(f"its {on_disk:,} bytes would take {needed:,} in memory, past the limit of {limit:,}")

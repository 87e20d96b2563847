"""Loading PyTorch sooner, for a process that is about to train."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def importing_pytorch() -> Iterator[None]:
    """What the imports make is there to stay, and looking through it for garbage took a third of the start-up."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.collect()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()

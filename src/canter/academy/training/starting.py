"""A saving at the start of a run."""

import contextlib
import sys
from collections.abc import Iterator

_CACHE = "__dynamo_disable"
_SHIELDED = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """An optimizer imports all of `torch.compile`, only to shield four methods from it. That takes as long as importing
    PyTorch. Each method looks for its shielded form in an attribute first, and here finds itself. Under a release that
    does otherwise this has no effect.
    """
    from torch.optim import Optimizer

    methods = [getattr(getattr(Optimizer, name, None), "__wrapped__", None) for name in _SHIELDED]
    plain = [each for each in methods if each and not hasattr(each, _CACHE) and "torch._dynamo" not in sys.modules]
    for method in plain:
        setattr(method, _CACHE, method)
    try:
        yield
    finally:
        for method in plain:
            delattr(method, _CACHE)

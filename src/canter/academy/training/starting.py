"""A saving at the start of a run."""

import contextlib
import inspect
import sys
from collections.abc import Iterator

_SHIELDED = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """An optimizer imports all of `torch.compile`, only to shield four methods from it. That takes as long as importing
    PyTorch. Inside this it has those methods without their decorators, unless the import has been paid for already.
    """
    from torch.optim import Optimizer

    with contextlib.ExitStack() as restore:
        for name in () if "torch._dynamo" in sys.modules else _SHIELDED:
            restore.callback(setattr, Optimizer, name, method := getattr(Optimizer, name))
            setattr(Optimizer, name, inspect.unwrap(method))
        yield

"""Making, saving and loading optimizers without importing `torch.compile`, which takes as long as importing PyTorch."""

import contextlib
import sys
from collections.abc import Iterator

_SHIELDED = ("add_param_group", "zero_grad", "state_dict", "load_state_dict")


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """An optimizer imports the compiler only to shield four methods from it. Inside this it has those methods without
    their decorators, unless the import has been paid for already, or someone else has replaced them.
    """
    from torch.optim import Optimizer

    with contextlib.ExitStack() as restore:
        for name in () if "torch._dynamo" in sys.modules else _SHIELDED:
            method = getattr(Optimizer, name)
            if getattr(method, "__globals__", {}).get("__name__") == "torch._compile":
                restore.callback(setattr, Optimizer, name, method)
                setattr(Optimizer, name, method.__wrapped__)
        yield

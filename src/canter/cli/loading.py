"""Loading PyTorch sooner, for a command that is about to train."""

import gc
import importlib
import sys


def load_pytorch() -> None:
    """What the imports make is there to stay, and looking through it for garbage took a third of the start-up."""
    if "torch" in sys.modules or not gc.isenabled():
        return
    gc.disable()
    try:
        importlib.import_module("canter.experiment.running")
        torch = sys.modules["torch"]
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again
        gc.freeze()
    finally:
        gc.enable()

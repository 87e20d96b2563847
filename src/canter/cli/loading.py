"""Loading PyTorch sooner, for a command that is about to train."""

import importlib
import sys

from canter.experiment.importing import importing_pytorch


def load_pytorch() -> None:
    if "torch" not in sys.modules:
        with importing_pytorch():
            importlib.import_module("canter.experiment.running")
            torch = sys.modules["torch"]
            torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports as much again

"""Training inside a `torch.inference_mode()` that the user has opened."""

import contextlib
from typing import Any

import torch
from torch import nn


def able_to_train(policy: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """A context in which gradients can be taken. Steps switch grad mode themselves, which does not undo this one."""
    if any(not nn.parameter.is_lazy(weight) and weight.is_inference() for weight in policy.parameters()):
        raise RuntimeError(
            "This model was made or loaded under torch.inference_mode(), so its weights can only predict. "
            "To train it, make or load it outside that block."
        )
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()

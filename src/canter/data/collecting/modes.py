"""A policy's two switches: exploring or being tested, and PyTorch's train or eval mode."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from canter import replay


def policy_of(model: Any) -> Any:
    """A model's policy. Anything else stands for itself."""
    return model if isinstance(model, nn.Module) else getattr(model, "policy", model)


@contextlib.contextmanager
def policy_within_training_step(policy: Any, enabled: bool = True) -> Iterator[None]:
    """Sets `in_training_step` on a policy, or a model's, and puts it back. A `Collector` samples while it is true."""
    policy = policy_of(policy)
    before = getattr(policy, "in_training_step", False)
    replay.unseal()
    policy.in_training_step = enabled
    try:
        yield
    finally:
        replay.unseal()
        policy.in_training_step = before


@contextlib.contextmanager
def torch_train_mode(module: Any, enabled: bool = True) -> Iterator[None]:
    """Puts a module, or a model's policy, in train or eval mode, and then each of its parts back in the one it had.

    A policy's target networks stay in eval mode.
    """
    module = policy_of(module)
    before = [(vars(part), part.training) for part in module.modules()]
    switch, was_training = getattr(module, "set_training_mode", module.train), module.training
    replay.unseal()
    try:
        switch(enabled)
        yield
    finally:
        replay.unseal()
        switch(was_training)  # for a `train` that does more than set flags
        for attributes, flag in before:
            attributes["training"] = flag

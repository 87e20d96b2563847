"""Vector environments, their wrappers, and what canter knows about spaces."""

from typing import TYPE_CHECKING

from canter.legacy import lazy_names

__all__ = ["TensorEnv"]

if TYPE_CHECKING:
    from canter.envs.tensor import TensorEnv
else:  # it needs PyTorch, which a worker process has no need of
    __getattr__, __dir__ = lazy_names(__name__, {"TensorEnv": "tensor"})

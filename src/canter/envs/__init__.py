"""Vector environments, their wrappers, and what canter knows about spaces."""

from typing import TYPE_CHECKING

__all__ = ["TensorEnv"]

if TYPE_CHECKING:
    from canter.envs.tensor import TensorEnv
else:

    def __getattr__(name: str) -> object:
        if name != "TensorEnv":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from canter.envs.tensor import TensorEnv  # with PyTorch, which a worker process has no need of

        return TensorEnv

"""All that the back end asks of CUDA itself."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], object]

_one_capture = threading.Lock()
"""PyTorch allows one capture at a time in a process."""


class Driver:
    """For one device. Work goes to the calling thread's current stream, in order with the user's own."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned(self, nbytes: int) -> Tensor:
        """Bytes on the host. After a copy to or from them has been asked for, leave them alone until `wait`."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.device)

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """For each of `works`, a function that launches the same kernels on the same addresses. None of them runs now.

        They share a memory pool, so a tensor that one allocates must not be used by another. Each operator must have
        run before, on this thread: that is when libraries make their handles and choose their kernels.
        """
        with _one_capture, torch.cuda.device(self.device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # the pool cannot use blocks that are cached outside it
            with torch.cuda.stream(_capture_stream(self.device)):
                # cuBLAS keeps a workspace for each stream, and resetting any graph of that stream frees it. Resetting
                # one now makes the graphs below allocate theirs in their own pool, which lasts as long as they do.
                self._capture_and_reset()
                pool = torch.cuda.graph_pool_handle()
                try:
                    return [_captured(work, pool).replay for work in works]
                except BaseException:
                    # When CUDA rejects a capture, PyTorch may leave its allocator and its generator capturing.
                    with contextlib.suppress(RuntimeError):
                        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                    with contextlib.suppress(RuntimeError):
                        self._capture_and_reset()
                    raise
                finally:
                    # Beginning a capture writes the generator's offset, on this stream. So does a launch, on another.
                    torch.cuda.synchronize()

    def _capture_and_reset(self) -> None:
        _captured(lambda: torch.zeros(1, device=self.device), None).reset()


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


def _captured(work: Work, pool: Any) -> torch.cuda.CUDAGraph:
    """Not by `torch.cuda.graph`, which leaves its stream current if a capture fails."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # other threads may go on using the GPU
    try:
        work()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # which would only say that there has been an error
            graph.capture_end()
        raise
    graph.capture_end()
    return graph


DRIVERS: dict[str, Callable[[torch.device], Driver]] = {"cuda": Driver}
"""By the type of device."""


def has_graphs(device: torch.device) -> bool:
    return device.type in DRIVERS


def driver_for(device: torch.device) -> Driver:
    return DRIVERS[device.type](device)


def kernel_settings() -> tuple[Any, ...]:
    """The options by which PyTorch chooses kernels, and which a graph would therefore keep."""
    backends: Any = torch.backends
    cudnn, products = backends.cudnn, backends.cuda.matmul
    if hasattr(cudnn, "conv"):  # once these have been set, reading `allow_tf32` may raise
        precision = products.fp32_precision, cudnn.conv.fp32_precision
    else:
        precision = products.allow_tf32, cudnn.allow_tf32
    strict = torch.are_deterministic_algorithms_enabled()
    return _one_of_each((*precision, cudnn.enabled, cudnn.benchmark, cudnn.deterministic, strict))


@functools.cache
def _one_of_each(settings: tuple[Any, ...]) -> tuple[Any, ...]:
    """Guards are quickest on the very same object."""
    return settings

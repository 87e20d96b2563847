"""The settings of a process that bear on a job's result. Each job gets the driver's, and leaves none behind."""

import contextlib
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from canter.store.state import global_generators_kept


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _variable(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return partial(os.getenv, name), partial(set_variable, name)


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif value != os.getenv(name):
        os.environ[name] = value


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "children's threads": _variable("OMP_NUM_THREADS"),
    "back end": _variable("CANTER_BACKEND"),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "determinism": (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    ),
    "precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "oneDNN": _attribute(torch.backends.mkldnn, "enabled"),
    "cuDNN's determinism": _attribute(torch.backends.cudnn, "deterministic"),
    "cuDNN's search": _attribute(torch.backends.cudnn, "benchmark"),
    "NumPy's errors": (np.geterr, lambda modes: np.seterr(**modes)),
}
"""How to read each setting, and how to change it."""

ClassName = tuple[str, str]


def name_of_class(cls: type) -> ClassName:
    return cls.__module__, cls.__qualname__


def warning_class(name: ClassName) -> type[Warning] | None:
    """Among the modules that are loaded: no warning is worth an import."""
    found = getattr(sys.modules.get(name[0]), "__dict__", {}).get(name[1])
    return found if isinstance(found, type) and issubclass(found, Warning) else None


def _read_switches() -> dict[str, Any]:
    values = {}
    for name, (read, _) in _SWITCHES.items():
        with contextlib.suppress(RuntimeError):  # PyTorch gives no one precision once its back ends have their own
            values[name] = read()
    return values


def _set_switches(values: dict[str, Any]) -> None:
    present = _read_switches()
    for name, value in values.items():
        if present.get(name) != value:  # some take a second to set
            _SWITCHES[name][1](value)


class Conditions(NamedTuple):
    switches: dict[str, Any]
    seeds: tuple[int, int, int]
    """For the global generators of Python, NumPy and PyTorch."""
    filters: list[tuple[Any, ...]]
    """Those of `warnings`, with their classes by name."""

    @classmethod
    def for_new_job(cls, threads: int) -> "Conditions":
        """The seeds are draws from the driver's generators: jobs differ, and a seeded script repeats itself."""
        switches = _read_switches() | {"threads": threads, "children's threads": str(threads)}
        seeds = random.getrandbits(64), np.random.randint(2**32, dtype=np.int64), torch.randint(2**62, (), device="cpu")
        filters = [
            (action, text, name_of_class(kind), *rest)
            for action, text, kinds, *rest in warnings.filters
            for kind in (kinds if isinstance(kinds, tuple) else (kinds,))
        ]
        return cls(switches, (seeds[0], int(seeds[1]), int(seeds[2])), filters)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        from threadpoolctl import threadpool_limits

        with contextlib.ExitStack() as undo:
            undo.enter_context(global_generators_kept())
            undo.callback(_set_switches, _read_switches())
            undo.callback(_restore_environment, dict(os.environ))
            with contextlib.suppress(OSError):  # the working folder has been deleted
                undo.callback(_return_to, os.getcwd())
            undo.enter_context(threadpool_limits(self.switches["threads"], user_api="blas"))
            undo.enter_context(warnings.catch_warnings())
            filters = [(action, text, warning_class(kind), *rest) for action, text, kind, *rest in self.filters]
            warnings.filters[:0] = [each for each in filters if each[2] is not None]  # type: ignore[index]
            _set_switches(self.switches)
            random.seed(self.seeds[0])
            np.random.seed(self.seeds[1])
            torch.manual_seed(self.seeds[2])
            yield


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() | variables.keys():
        set_variable(name, variables.get(name))


def _return_to(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.chdir(folder)

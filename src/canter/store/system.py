"""The versions and hardware that a bug report needs."""

import contextlib
import functools
import importlib.metadata
import platform
import re
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import torch

from canter.version import __version__


def get_system_info(print_info: bool = True) -> tuple[dict[str, str], str]:
    """Describe this machine, as a dict and as lines of text, and print the text if ``print_info``."""
    info = {
        "OS": platform.platform(),
        "CPU": _cpu(),
        "Python": platform.python_version(),
        "canter": __version__,
        "PyTorch": str(torch.__version__),
        "GPU Enabled": str(torch.cuda.is_available()),
        "Numpy": np.__version__,
        "Cloudpickle": cloudpickle.__version__,
        "Gymnasium": gymnasium.__version__,
        "llvmlite": _llvmlite_version(),
    }
    text = format_system_info(info)
    if print_info:
        print(text)
    return info, text


def format_system_info(info: dict[str, str]) -> str:
    return "".join(f"- {name}: {value}\n" for name, value in info.items())


@functools.cache
def _cpu() -> str:
    name = None
    with contextlib.suppress(OSError):  # on Linux, `platform.processor` gives the architecture at best
        name = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    model = name[1] if name else platform.processor() or platform.machine()
    return f"{model} ({torch.backends.cpu.get_cpu_capability()})"


@functools.cache
def _llvmlite_version() -> str:
    try:
        return importlib.metadata.version("llvmlite")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

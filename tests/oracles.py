"""Loads Tianshou, the RL Zoo and CleanRL, which are installed without their dependencies (see oracles.txt).

    data = oracles.tianshou("data")
    wrappers = oracles.zoo("wrappers")

Each call skips the test, or the whole file, where the peer is absent. What a peer's module imports and we lack is
replaced for that module alone, through an `__import__` of its own: no stand-in ever enters `sys.modules`.
"""

import builtins
import functools
import importlib
import importlib.machinery
import logging
import sys
import time
import warnings
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest


def _unchanged(function=None, **options):
    return function or _unchanged


def _set_state(cls, instance, state, **renamings):
    vars(instance).update(state)


def _classes(*names):
    return SimpleNamespace(**{name: type(name, (), {}) for name in names})


_LOGGING = SimpleNamespace(**vars(logging), datetime_tag=lambda: time.strftime("%Y%m%d-%H%M%S"))
_LOGGING.set_configure_callback = _unchanged
_STAND_INS = {
    "h5py": _classes("Dataset", "File", "Group"),
    "huggingface_sb3": _classes("EnvironmentName", "ModelName"),
    "numba": SimpleNamespace(njit=_unchanged),
    "overrides": SimpleNamespace(override=_unchanged),
    "sensai.util": SimpleNamespace(logging=_LOGGING),
    "sensai.util.logging": _LOGGING,
    "sensai.util.pickle": SimpleNamespace(setstate=_set_state, dump_pickle=None, load_pickle=None),
    # Tianshou 2, which benchmarks/variants.py can be given, imports these as well.
    "sensai.util.git": _classes("GitStatus", "git_status"),
    "sensai.util.hash": _classes("pickle_hash"),
    "sensai.util.helper": SimpleNamespace(count_none=None, mark_used=lambda *names: None),
    "sensai.util.string": _classes("ToStringMixin"),
}
_WITHHELD = {"ray", "wandb"}
"""Optional for the peers, and seconds to load."""


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    if level == 0 and name in _WITHHELD:
        raise ImportError(f"{name} is withheld from the oracles", name=name)
    if level == 0 and name in _STAND_INS:
        return _STAND_INS[name]
    return builtins.__import__(name, globals, locals, fromlist, level)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        if module.__name__ == "rl_zoo3":  # its __init__ patches NumPy and Gymnasium's TimeLimit for the whole process
            return
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


class _Finder:
    def __init__(self, peer):
        self.peer = peer

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] != self.peer:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _folder(peer) -> Path:
    spec = importlib.machinery.PathFinder.find_spec(peer)
    if spec is None:
        pytest.skip(f"{peer} is not installed: see tests/oracles.txt", allow_module_level=True)
    return Path(next(iter(spec.submodule_search_locations)))


def _load(peer, module) -> ModuleType:
    _folder(peer)
    finder = _Finder(peer)
    sys.meta_path.insert(0, finder)
    try:
        with warnings.catch_warnings():  # Tianshou changes the filters
            warnings.simplefilter("ignore")
            return importlib.import_module(f"{peer}.{module}" if module else peer)
    finally:
        sys.meta_path.remove(finder)


def tianshou(module: str = "") -> ModuleType:
    """`tianshou.<module>`, or the package. Its modules stay in `sys.modules`, so that their objects pickle."""
    return _load("tianshou", module)


_zoo_modules = {}


@functools.cache
def zoo(module: str) -> ModuleType:
    """`rl_zoo3.<module>`. It is kept out of `sys.modules`, where canter's look-up of classes by name would find it."""

    def take_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "rl_zoo3"}

    others = take_out()
    sys.modules.update(_zoo_modules)
    try:
        return _load("rl_zoo3", module)
    finally:
        _zoo_modules.update(take_out())
        sys.modules.update(others)


def cleanrl_scripts() -> Path:
    """The folder of CleanRL's scripts, which are to be run and not imported."""
    return _folder("cleanrl")


def zoo_hyperparams() -> Path:
    """The folder of the Zoo's own config files."""
    return _folder("rl_zoo3") / "hyperparams"

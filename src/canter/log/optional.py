"""Packages that only some features need, imported when the feature is used."""

import importlib
import importlib.util
from types import ModuleType


def require(module_name: str, extra: str, *, purpose: str = "this feature") -> ModuleType:
    """Import `module_name`, or raise an `ImportError` that names the extra of canter which provides it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(f"{_advice(module_name, extra, purpose)} ({error})", name=module_name) from error


def require_installed(package: str, extra: str, *, purpose: str = "this feature") -> None:
    """Raise as `require` does if the top-level `package` is absent, without paying for its import."""
    if importlib.util.find_spec(package) is None:
        raise ImportError(_advice(package, extra, purpose), name=package)


def how_to_install(*extras: str) -> str:
    """The end of a sentence."""
    return f"in the canter checkout, run: pip install '.[{','.join(extras)}]'"


def _advice(module_name: str, extra: str, purpose: str) -> str:
    package = module_name.partition(".")[0]
    return f"{package} is required for {purpose}; {how_to_install(extra)}"

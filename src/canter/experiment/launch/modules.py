"""Taking the user's own code to other machines. What is installed in the environment stays behind."""

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 1 << 24
"""Of one package. A larger one is sent without its data files, and if that is still too much, not at all."""
_NEVER = ("__main__", "__mp_main__", "canter")


class Source(NamedTuple):
    """A module or a whole package."""

    root: str
    """The entry of `sys.path` that it was found under."""
    files: dict[str, bytes]
    """By their paths from there."""


class Modules(NamedTuple):
    sources: list[Source]
    search_path: list[str]
    """The driver's own folders, for a node that turns out to have them too."""


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    return tuple(os.path.join(folder, "") for folder in (*folders, *site.getsitepackages(), site.getusersitepackages()))


def _is_users(path: str) -> bool:
    return not (os.path.join(path, "").startswith(_installed_folders()) or "site-packages" in path)


def _files_of_modules() -> dict[str, str]:
    """Of those that are imported, and those that a registered environment will import."""
    import gymnasium as gym

    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    entries = {spec.entry_point for spec in gym.registry.values() if isinstance(spec.entry_point, str)}
    for name in {entry.partition(":")[0].partition(".")[0] for entry in entries} - files.keys():
        with contextlib.suppress(ImportError, ValueError):
            files[name] = getattr(importlib.util.find_spec(name), "origin", None)
    return {name: file for name, file in files.items() if isinstance(file, str) and file.endswith(".py")}


def own_modules() -> dict[Path, Path]:
    """Each file or package folder of the user's that is in use, with the folder that it is imported from."""
    found = {}
    for name, file in _files_of_modules().items():
        if (parts := name.split("."))[0] not in _NEVER and _is_users(file):
            path = Path(os.path.abspath(file))
            path = path.parent if path.name == "__init__.py" else path
            if [*path.parts[-len(parts) : -1], path.name.removesuffix(".py")] == parts:
                found[path] = path.parents[len(parts) - 1]
    return {path: root for path, root in found.items() if not any(parent in found for parent in path.parents)}


def read_source(path: Path, root: Path) -> Source:
    """It has no files if it is too large, or has compiled parts, which may not suit another machine."""
    sizes = {}
    with contextlib.suppress(OSError):
        sizes = {file: file.stat().st_size for file in _files_in(path) if file.is_file()}
    if sum(sizes.values()) > MOST_BYTES:
        kept = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
        sizes = {file: size for file, size in sizes.items() if file.name.endswith(kept)}
    is_compiled = any(file.name.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES)) for file in sizes)
    if is_compiled or sum(sizes.values()) > MOST_BYTES:
        sizes = {}
    return Source(str(root), {file.relative_to(root).as_posix(): file.read_bytes() for file in sizes})


def _files_in(path: Path) -> list[Path]:
    files = [path]
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith(".") and name != "__pycache__"]
        files += [Path(folder, name) for name in names if not name.startswith(".")]
    return files


def own_search_path() -> list[str]:
    return [path for path in map(os.path.abspath, sys.path) if _is_users(path) and os.path.isdir(path)]


def install_modules(modules: Modules, folder: Path) -> None:
    """Where this machine has the very same files, they are used in place, with whatever lies beside them."""
    for root, files in modules.sources:
        if not all(_holds(Path(root, name), data) for name, data in files.items()):
            for name, data in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
            if str(folder) not in sys.path:
                sys.path.insert(0, str(folder))
    for path in (*modules.search_path, *(source.root for source in modules.sources)):
        if path not in sys.path and os.path.isdir(path):
            sys.path.append(path)
    importlib.invalidate_caches()


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.stat().st_size == len(data) and path.read_bytes() == data
    except OSError:
        return False

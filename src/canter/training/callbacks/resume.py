"""What an evaluation callback adds to a checkpoint beyond its attributes: its environment and its files."""

import os
import secrets
import shutil
import warnings
from pathlib import Path
from typing import Any

from canter.distributed import rank
from canter.envs.resume import capture_env, restore_env
from canter.log.journal import checksum_of, has_checksum, side_path
from canter.store.atomic import atomic_write
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes
from canter.store.state.kinds import outside, setting_apart

_NOT_WALKED = ("eval_env", "log_path", "best_model_save_path", "_file_versions", "model", "locals", "globals", "parent")
_VERSIONS_KEPT = 3
"""For the two checkpoints that there are, and the one that is being written."""


def capture_evaluation(callback: Any, folder: Path) -> dict[str, Any]:
    """It goes by behaviour, so the callback may be Stable-Baselines3's. One that keeps no environment has None."""
    env = callback.eval_env
    is_own = env is not None and id(env) not in outside.get()  # unlike the training environment
    with setting_apart([] if env is None else [env]):
        attributes = capture_attributes(callback, folder, skip=_NOT_WALKED)
    return {
        "attributes": attributes,
        "env": capture_env(env, folder) if is_own else None,
        "files": {name: versions.capture(path, folder) for name, path, versions in _files_of(callback)},
    }


def restore_evaluation(callback: Any, state: dict[str, Any], folder: Path) -> None:
    """A `best_model.zip` from after the checkpoint is replaced, so that it is the model that has `best_mean_reward`."""
    env = callback.eval_env
    if state["env"] is not None and id(env) not in outside.get():
        restore_env(env, state["env"], folder)
    restore_attributes(callback, state["attributes"], folder, apart=[] if env is None else [env])
    for name, path, versions in _files_of(callback):
        if name in state["files"]:
            versions.restore(path, state["files"][name], folder)


def resumable_callback(callback: Any) -> Any:
    """What to give `capture` and `restore` for a callback, which may be another library's `EvalCallback`."""
    evaluates = {"eval_env", "best_model_save_path", "log_path"} <= vars(callback).keys()
    return _Other(callback) if evaluates and not hasattr(type(callback), "_capture_state") else callback


class _Other:
    def __init__(self, callback: Any) -> None:
        self._callback = callback

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_evaluation(self._callback, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_evaluation(self._callback, state, folder)


def _files_of(callback: Any) -> list[tuple[str, Path, "_Versions"]]:
    if rank():  # they are rank 0's
        return []
    paths = {}
    if callback.best_model_save_path is not None:
        paths["model"] = Path(callback.best_model_save_path, "best_model.zip")
    if callback.log_path is not None:
        paths["history"] = Path(f"{callback.log_path}.npz")
    known = vars(callback).setdefault("_file_versions", {})
    return [(name, path, known.setdefault(name, _Versions())) for name, path in paths.items()]


class _Versions:
    """Copies of a file that is replaced now and then. One is made only if it has changed since the last checkpoint."""

    def __init__(self) -> None:
        self._copies: list[dict[str, Any]] = []
        self._stamp: tuple[int, int, int] | None = None

    def capture(self, path: Path, folder: Path) -> dict[str, Any]:
        stamp = _stamp_of(path)
        self._copies = [copy for copy in self._copies if side_path(folder, copy["name"]).is_file()]
        if stamp is not None and (stamp != self._stamp or not self._copies):
            _copy(path, target := side_path(folder, name := secrets.token_hex(8)))
            size = target.stat().st_size
            self._copies.append({"name": name, "size": size, "checksum": checksum_of(target, 0, size)[1]})
            while len(self._copies) > _VERSIONS_KEPT:
                side_path(folder, self._copies.pop(0)["name"]).unlink()
        self._stamp = stamp
        return {"path": os.fspath(path), "exists": stamp is not None, "copies": list(self._copies)}

    def restore(self, path: Path, state: dict[str, Any], folder: Path) -> None:
        self._copies, self._stamp = list(state["copies"]), None
        if not state["exists"]:
            if state["path"] == os.fspath(path):  # in another folder it may be another run's
                path.unlink(missing_ok=True)
            return
        last = self._copies[-1]
        copy, contents = side_path(folder, last["name"]), (0, last["size"], last["checksum"])
        is_whole = has_checksum(copy, *contents)
        if not (has_checksum(path, *contents) and path.stat().st_size == last["size"]):
            if not is_whole:
                message = f"{path} has changed since the checkpoint, and stays so: its copy {copy} is lost or damaged."
                warnings.warn(message, ResumeWarning, stacklevel=2)
                return
            _copy(copy, path)
        self._stamp = _stamp_of(path) if is_whole else None


def _stamp_of(path: Path) -> tuple[int, int, int] | None:
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new)

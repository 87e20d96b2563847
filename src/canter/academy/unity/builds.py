"""Finding a Unity build's executable, and running it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from canter.academy.unity.errors import UnityError
from canter.envs.processes import Family, wait_until
from canter.experiment.errors import described

_SUFFIXES = (".app", ".exe", ".x86_64", ".x86")
_SYSTEMS = {".app": "macOS", ".exe": "Windows", ".x86_64": "Linux", ".x86": "Linux"}
_REAP_S = 3.0
_TAIL_BYTES, _TAIL_LINES = 2000, 3


def find_build(file_name: str | os.PathLike[str], platform: str = sys.platform) -> Path:
    """The executable of a build, from its path with or without the suffix, or from its folder."""
    found = _executables(_stem(file_name), platform)
    if len(found) == 1:
        return found[0]
    if found:
        raise UnityError(f"{file_name} holds several programs: {', '.join(path.name for path in found)}. Name one.")
    for suffix in _SUFFIXES:
        if os.path.exists(other := f"{_stem(file_name)}{suffix}") and _SYSTEMS[suffix] != _system(platform):
            raise UnityError(f"{other} is a build for {_SYSTEMS[suffix]}. Build the scene for {_system(platform)}.")
    suffix = next(suffix for suffix in _SUFFIXES if _SYSTEMS[suffix] == _system(platform))
    raise UnityError(f"There is no Unity build at {file_name}: looked for {_stem(file_name)}{suffix}.")


def is_build(file_name: str | os.PathLike[str]) -> bool:
    """Whether this is meant as a build, though perhaps one that is missing or is for another system."""
    stem = _stem(file_name)
    return (
        os.fspath(file_name).rstrip("/\\").lower().endswith(_SUFFIXES)
        or any(os.path.exists(f"{stem}{suffix}") for suffix in _SUFFIXES)
        or bool(_executables(stem, sys.platform))
    )


def _system(platform: str) -> str:
    return {"darwin": "macOS", "win32": "Windows"}.get(platform, "Linux")


def _stem(file_name: str | os.PathLike[str]) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(file_name)))
    return path.with_suffix("") if path.suffix.lower() in _SUFFIXES else path


def _executables(stem: Path, platform: str) -> list[Path]:
    suffixes = [suffix for suffix in _SUFFIXES if _SYSTEMS[suffix] == _system(platform)]
    spellings = [*suffixes, *(suffix.upper() for suffix in suffixes), *([] if platform == "win32" else [""])]
    for path in (Path(f"{stem}{suffix}") for suffix in spellings):
        if os.path.isfile(path):
            return [path]
        if programs := [each for each in _listed(path / "Contents" / "MacOS") if platform == "darwin"]:
            return [each for each in programs if each.name == stem.name] or programs
    inside = [path for path in _listed(stem) if path.suffix.lower() in suffixes]
    if platform == "darwin":
        return [program for app in inside for program in _executables(app.with_suffix(""), platform)]
    return [path for path in inside if path.is_file() and not path.name.startswith("UnityCrashHandler")]


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):
        return []


class Launch:
    """A running build, in a process group of its own, which ends when `family` does or its owner dies."""

    def __init__(
        self, executable: Path, port: int, no_graphics: bool, log: Path | None, extra: Sequence[str], family: Family
    ) -> None:
        self.log = None if "-logfile" in map(str.lower, extra) else log
        command = [str(executable), *(["-nographics", "-batchmode"] if no_graphics else [])]
        command += ["--mlagents-port", str(port), *(["-logFile", str(self.log)] if self.log else []), *extra]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            if self.log is not None:
                self.log.parent.mkdir(parents=True, exist_ok=True)
                if self.log.exists():  # Unity would overwrite what may explain a crash
                    self.log.replace(self.log.with_stem(f"{self.log.stem}-prev"))
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                env=_without_proxy(),
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            self._errors.close()
            is_locked = isinstance(error, PermissionError) and not os.access(executable, os.X_OK)
            advice = " Allow it to run, with chmod +x." if is_locked else ""
            raise UnityError(f"Cannot start {executable.name}: {described(error)}.{advice}") from None
        family.watch(self._process.pid if sys.platform == "win32" else -self._process.pid)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def how_it_ended(self) -> str:
        code = self._process.returncode
        name = next((known.name for known in signal.Signals if known == -code), None)
        return f"was killed by {name}" if name else f"exited with code {code}"

    def last_words(self) -> str:
        """Sentences that end an error's message."""
        size = self._errors.seek(0, os.SEEK_END)
        self._errors.seek(max(size - _TAIL_BYTES, 0))
        lines = [line.strip() for line in self._errors.read().decode(errors="replace").splitlines() if line.strip()]
        printed = f" It last printed: {' | '.join(lines[-_TAIL_LINES:])!r}." if lines else ""
        return printed + (f" Its log is {self.log}." if self.log else "")

    def kill(self) -> None:
        """With whatever it has started, since the executable may be a script around the real one."""
        if self._errors.closed:
            return
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        wait_until(self.has_ended, _REAP_S)
        self._errors.close()


def _without_proxy() -> dict[str, str]:
    """Unity's gRPC would send even its calls to localhost through `http_proxy`."""
    others = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    name = "NO_PROXY" if sys.platform == "win32" else "no_proxy"
    return {**os.environ, name: f"{others},localhost" if others else "localhost"}

"""Launchers by name, and under the names that Tianshou has for them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from canter.experiment.errors import RunError, shown, suggestion
from canter.experiment.launch.base import Launcher
from canter.experiment.launch.cores import available_cores
from canter.experiment.launch.local import LocalLauncher
from canter.experiment.launch.ray_launcher import RayLauncher
from canter.experiment.launch.sequential import SequentialLauncher

LAUNCHERS: dict[str, type[Launcher]] = {"sequential": SequentialLauncher, "local": LocalLauncher, "ray": RayLauncher}

ExpLauncher = Launcher
SequentialExpLauncher = SequentialLauncher


@dataclass
class JoblibConfig:
    n_jobs: int = -1
    """How many workers. -1 is one for each core, -2 is one fewer, and so on."""
    backend: str | None = "loky"
    """Has no effect: workers are always processes."""
    verbose: int = 10
    """Has no effect."""


class JoblibExpLauncher(LocalLauncher):
    """The local launcher, which has no need of joblib."""

    def __init__(
        self, joblib_cfg: JoblibConfig | None = None, experiment_runner: Callable[[Any], Any] | None = None
    ) -> None:
        self.joblib_cfg = joblib_cfg or JoblibConfig()
        count = self.joblib_cfg.n_jobs
        workers = max(available_cores() + 1 + count, 1) if count < 0 else count
        super().__init__(workers, experiment_runner=experiment_runner)


class RegisteredExpLauncher(enum.Enum):
    joblib = "joblib"
    sequential = "sequential"
    local = "local"
    ray = "ray"

    def create_launcher(self) -> Launcher:
        return make_launcher(self)


def make_launcher(
    name_or_launcher: str | Launcher | RegisteredExpLauncher = "local",
    *,
    workers: int | None = None,
    address: str | None = None,
    threads: int | None = None,
) -> Launcher:
    """The launcher with this name, in any letter case, or the very one that is given. Nothing is started yet.

    :param workers: how many jobs may run at once.
    :param address: of a Ray cluster to join.
    :param threads: for each job; 1 by default.
    """
    given = {"workers": workers, "address": address, "threads": threads}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if isinstance(name_or_launcher, Launcher):
        if options:
            raise RunError(f"Give {next(iter(options))} to the launcher's constructor, or choose the launcher by name.")
        return name_or_launcher
    typed = name_or_launcher.value if isinstance(name_or_launcher, enum.Enum) else name_or_launcher
    name = str(typed).strip().lower()
    name = "local" if name == "joblib" else name
    if name not in LAUNCHERS:
        raise RunError(f"There is no launcher {shown(typed)}. {suggestion(name, LAUNCHERS)}")
    if address is not None and name != "ray":
        raise RunError(f"An address is for the ray launcher, and this is the {name} one.")
    if name == "sequential" and options.pop("workers", 1) != 1:
        raise RunError(f"The sequential launcher runs one job at a time. For {shown(workers)} workers, choose local.")
    return LAUNCHERS[name](**options)

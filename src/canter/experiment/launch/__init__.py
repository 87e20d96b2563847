"""Running many jobs: in turn, in local processes, or on a Ray cluster (docs/many-runs.md)."""

from canter.experiment.launch.base import Launcher, Pool
from canter.experiment.launch.jobs import Answer, Job, Link, Outcome, Progress
from canter.experiment.launch.local import LocalLauncher
from canter.experiment.launch.names import (
    LAUNCHERS,
    ExpLauncher,
    JoblibConfig,
    JoblibExpLauncher,
    RegisteredExpLauncher,
    SequentialExpLauncher,
    make_launcher,
)
from canter.experiment.launch.ray_launcher import RayLauncher
from canter.experiment.launch.sequential import SequentialLauncher

__all__ = [
    "LAUNCHERS",
    "Answer",
    "ExpLauncher",
    "Job",
    "JoblibConfig",
    "JoblibExpLauncher",
    "Launcher",
    "Link",
    "LocalLauncher",
    "Outcome",
    "Pool",
    "Progress",
    "RayLauncher",
    "RegisteredExpLauncher",
    "SequentialExpLauncher",
    "SequentialLauncher",
    "make_launcher",
]

"""The algorithms that a run can name."""

import importlib
from typing import Any

from canter.experiment.errors import RunError, nearest, shown

ALGORITHMS = {
    name.lower(): name for name in ("PPO", "A2C", "DQN", "QRDQN", "Rainbow", "DDPG", "TD3", "SAC", "TQC", "CrossQ")
}
"""Each one's class, by the name of its package."""


def algorithm_name(typed: str) -> str:
    """The usual spelling of a name in any letter case."""
    name = typed.strip().lower()
    if name not in ALGORITHMS:
        # All are listed: among names this short, the nearest to one that canter lacks is another algorithm.
        hint = f" Did you mean {match}?" if (match := nearest(typed, ALGORITHMS)) else ""
        raise RunError(f"There is no algorithm {shown(typed)}; canter has {', '.join(ALGORITHMS)}.{hint}")
    return name


def algorithm_class(typed: str) -> Any:
    name = algorithm_name(typed)
    return getattr(importlib.import_module(f"canter.{name}"), ALGORITHMS[name])

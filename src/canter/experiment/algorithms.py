"""The algorithms that a run can name."""

import importlib
from typing import Any

from canter.experiment.errors import RunError, nearest, shown

_ON_POLICY = ("PPO", "MaskablePPO", "RecurrentPPO", "A2C", "TRPO", "ARS")
_OFF_POLICY = ("DQN", "QRDQN", "Rainbow", "DDPG", "TD3", "SAC", "TQC", "CrossQ")
ALGORITHMS = {name.lower(): name for name in _ON_POLICY + _OFF_POLICY}
"""The name of each one's class, by its usual spelling."""
OFFLINE = ("TD3BC",)
"""These learn from datasets, so no run names them. Their files open as any others do."""
_OTHER_SPELLINGS = {"ppomask": "maskableppo", "ppolstm": "recurrentppo", "pporecurrent": "recurrentppo"}
"""The names of their packages, and the RL Zoo's."""


def algorithm_name(typed: str) -> str:
    """The usual spelling of a name in any letter case."""
    name = typed.strip().lower().replace("-", "").replace("_", "")
    name = _OTHER_SPELLINGS.get(name, name)
    if name not in ALGORITHMS:
        # All are listed: among names this short, the nearest to one that canter lacks is another algorithm.
        hint = f" Did you mean {match}?" if (match := nearest(typed, ALGORITHMS)) else ""
        raise RunError(f"There is no algorithm {shown(typed)}; canter has {', '.join(ALGORITHMS)}.{hint}")
    return name


def algorithm_class(typed: str) -> Any:
    return getattr(importlib.import_module("canter"), ALGORITHMS[algorithm_name(typed)])


def saved_class(name: str) -> Any:
    """The class of this name, as a model's file has it, or None if that is not one of canter's algorithms."""
    return getattr(importlib.import_module("canter"), name) if name in (*ALGORITHMS.values(), *OFFLINE) else None

"""`networks="mlagents"`: ML-Agents' networks in place of those that a policy's name stands for."""

import inspect
from collections.abc import Iterable
from typing import Any

from canter.nets.mlagents import Encoder, MLAgentsPolicy, MLAgentsRecurrentPolicy

_BY_NAME: dict[str, type] = {
    **dict.fromkeys(["MlpPolicy", "CnnPolicy", "MultiInputPolicy"], MLAgentsPolicy),
    **dict.fromkeys(["MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"], MLAgentsRecurrentPolicy),
}


def mlagents_class(policy: Any) -> type | None:
    """The class that stands in for this name or class, if any does."""
    if isinstance(policy, str):
        return _BY_NAME.get(policy)
    return policy if isinstance(policy, type) and issubclass(policy, MLAgentsPolicy | MLAgentsRecurrentPolicy) else None


def why_not_mlagents(policy: Any, keywords: Iterable[str], use_sde: bool) -> str | None:
    """What, of a `policy`, the keys of its `policy_kwargs` and `use_sde`, asks for other networks."""
    if (cls := mlagents_class(policy)) is None:
        return f"it replaces the policies named {', '.join(_BY_NAME)}, and not {getattr(policy, '__name__', policy)}"
    known = [name for maker in makers_of(cls) for name in inspect.signature(maker).parameters]
    others = [key for key in keywords if key not in known and isinstance(policy, str)] + ["gSDE"] * bool(use_sde)
    return f"{cls.__name__} has no {', '.join(others)}" if others else None


def makers_of(cls: type) -> list[type]:
    """The classes among whose constructors this policy's keywords are shared out."""
    return [Encoder, MLAgentsPolicy, cls]


def mlagents_policy(policy: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and its keywords. A class that is given itself keeps its own defaults."""
    return mlagents_class(policy), {"normalize": True} | keywords if isinstance(policy, str) else keywords

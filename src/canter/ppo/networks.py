"""`networks="mlagents"`: ML-Agents' networks in place of those that a policy's name stands for."""

from collections.abc import Iterable
from typing import Any

from canter.nets.mlagents import MLAgentsPolicy, MLAgentsRecurrentPolicy

_BY_NAME: dict[str, type] = {
    **dict.fromkeys(["MlpPolicy", "CnnPolicy", "MultiInputPolicy"], MLAgentsPolicy),
    **dict.fromkeys(["MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy"], MLAgentsRecurrentPolicy),
}
MLAGENTS_KEYWORDS: dict[str, Any] = {
    **dict.fromkeys(["normalize", "shared_critic"], bool),
    **dict.fromkeys(["hidden_units", "num_layers", "memory_size"], int),
    **dict.fromkeys(["vis_encode_type", "goal_conditioning_type"], str),
    **dict.fromkeys(["goals", "entity_lists"], Any),
}
"""The `policy_kwargs` that only these networks take, with their types."""
_OF_ANY_POLICY = ("log_std_init", "normalize_images", "optimizer_class", "optimizer_kwargs")


def mlagents_class(policy: Any) -> type | None:
    """The class that stands in for this name or class, if any does."""
    if isinstance(policy, str):
        return _BY_NAME.get(policy)
    return policy if isinstance(policy, type) and issubclass(policy, MLAgentsPolicy | MLAgentsRecurrentPolicy) else None


def why_not_mlagents(policy: Any, keywords: Iterable[str], use_sde: bool) -> str | None:
    """What, of a `policy`, the keys of its `policy_kwargs` and `use_sde`, asks for other networks."""
    if (cls := mlagents_class(policy)) is None:
        return f"it replaces the policies named {', '.join(_BY_NAME)}, and not {getattr(policy, '__name__', policy)}"
    known = [*MLAGENTS_KEYWORDS, *_OF_ANY_POLICY]
    others = [key for key in keywords if key not in known and isinstance(policy, str)] + ["gSDE"] * bool(use_sde)
    return f"{cls.__name__} has no {', '.join(others)}" if others else None


def mlagents_policy(policy: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class and its keywords. A class that is given itself keeps its own defaults."""
    return mlagents_class(policy), {"normalize": True} | keywords if isinstance(policy, str) else keywords

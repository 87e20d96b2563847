"""Policies that are built on the classes of Stable-Baselines3 and sb3-contrib. They run eagerly."""

from functools import partial
from typing import Any

from canter.nets.policies import BasePolicy
from canter.nets.recurrent import blank_state

_OF_ANY_POLICY = ("predict", "obs_to_tensor", "set_training_mode", "scale_action", "unscale_action", "_squash_output")


def adopt_policy(policy: Any) -> None:
    """Gives such a policy the little that the algorithms ask of canter's beyond the shared methods."""
    if missing := [name for name in _OF_ANY_POLICY if not hasattr(policy, name)]:
        raise TypeError(f"{type(policy).__name__} is not a policy: it lacks {missing}. Derive it from BasePolicy.")
    if not hasattr(policy, "to_env_actions"):
        policy.to_env_actions = partial(BasePolicy.to_env_actions, policy)
        policy.action_limit = None
        policy.is_recurrent = hasattr(policy, "lstm_actor")
        if policy.is_recurrent:
            policy.initial_state = partial(blank_state, policy, parts=2)

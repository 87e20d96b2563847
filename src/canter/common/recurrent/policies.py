"""The names of sb3-contrib's `common.recurrent.policies`."""

from canter.nets.recurrent import (
    RecurrentActorCriticCnnPolicy,
    RecurrentActorCriticPolicy,
    RecurrentMultiInputActorCriticPolicy,
)

__all__ = ["RecurrentActorCriticCnnPolicy", "RecurrentActorCriticPolicy", "RecurrentMultiInputActorCriticPolicy"]

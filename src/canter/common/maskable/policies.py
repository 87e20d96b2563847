"""The names of sb3-contrib's `common.maskable.policies`."""

from canter.nets.maskable import (
    MaskableActorCriticCnnPolicy,
    MaskableActorCriticPolicy,
    MaskableMultiInputActorCriticPolicy,
)

__all__ = ["MaskableActorCriticCnnPolicy", "MaskableActorCriticPolicy", "MaskableMultiInputActorCriticPolicy"]

"""Policy base classes and the actor-critic policies."""

from canter.legacy import guide_module
from canter.nets.actor_critic import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.nets.critics import ContinuousCritic
from canter.nets.model import BaseModel
from canter.nets.policies import BasePolicy

__all__ = [
    "ActorCriticCnnPolicy",
    "ActorCriticPolicy",
    "BaseModel",
    "BasePolicy",
    "ContinuousCritic",
    "MultiInputActorCriticPolicy",
]

guide_module(__name__)

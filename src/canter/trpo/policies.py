"""The policies that TRPO knows by name."""

from canter.nets.actor_critic import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.ppo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["ActorCriticCnnPolicy", "ActorCriticPolicy", "MultiInputActorCriticPolicy"]
__all__ += ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]

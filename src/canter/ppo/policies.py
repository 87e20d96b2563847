"""The policies that PPO knows by name."""

from canter.nets.actor_critic import ActorCriticCnnPolicy as CnnPolicy
from canter.nets.actor_critic import ActorCriticPolicy as MlpPolicy
from canter.nets.actor_critic import MultiInputActorCriticPolicy as MultiInputPolicy

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]

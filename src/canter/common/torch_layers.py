"""Features extractors and fully connected networks."""

from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import MlpExtractor, create_mlp, get_actor_critic_arch

__all__ = [
    "BaseFeaturesExtractor",
    "CombinedExtractor",
    "FlattenExtractor",
    "MlpExtractor",
    "NatureCNN",
    "create_mlp",
    "get_actor_critic_arch",
]

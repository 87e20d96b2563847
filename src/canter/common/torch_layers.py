"""Features extractors and fully connected networks."""

from canter.nets.batch_renorm import BatchRenorm, BatchRenorm1d
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import MlpExtractor, create_mlp, get_actor_critic_arch
from canter.nets.noisy import NoisyLinear

__all__ = [
    "BaseFeaturesExtractor",
    "BatchRenorm",
    "BatchRenorm1d",
    "CombinedExtractor",
    "FlattenExtractor",
    "MlpExtractor",
    "NatureCNN",
    "NoisyLinear",
    "create_mlp",
    "get_actor_critic_arch",
]

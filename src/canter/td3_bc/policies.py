"""TD3's networks, with a first step that standardises observations by a dataset's statistics."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import is_image_space
from canter.envs.structure import Path, leaf_at, leaves, with_leaf
from canter.nets.critics import ContinuousCritic
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.model import BaseModel, default_extractor
from canter.ops.schedules import Schedule
from canter.td3.policies import Actor, TD3Policy

EPSILON = 1e-3
"""Added to each deviation, as by the paper's authors."""
_ROWS_AT_ONCE = 1 << 14


class Standardizer(nn.Module):
    """Shifts and scales one Box of an observation. It changes nothing until it has been given statistics."""

    _row_wise = True
    mean: Tensor
    scale: Tensor
    is_fitted: Tensor

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.path = path
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("is_fitted", torch.zeros(()))

    def forward(self, obs: Any) -> Any:
        return with_leaf(obs, self.path, (leaf_at(obs, self.path).float() - self.mean) / self.scale)

    def take(self, mean: np.ndarray, std: np.ndarray) -> None:
        self.mean.copy_(torch.as_tensor(mean))
        self.scale.copy_(torch.as_tensor(std + EPSILON))
        self.is_fitted.fill_(1)


class _Standardizing(BaseModel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        boxes = [(path, leaf) for path, leaf in leaves(self.observation_space) if isinstance(leaf, spaces.Box)]
        kept = [(path, leaf) for path, leaf in boxes if not is_image_space(leaf)]
        self.standardizers = nn.Sequential(*[Standardizer(path, leaf.shape) for path, leaf in kept])

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return super().extract_features(self.standardizers(obs), features_extractor)


class StandardizingActor(_Standardizing, Actor):
    _row_wise = True


class StandardizingCritic(_Standardizing, ContinuousCritic):
    _row_wise = True


class TD3BCPolicy(TD3Policy):
    """`TD3Policy`, whose `net_arch` is `[256, 256]` by default. Each network standardises every Box but images."""

    _row_wise = True
    wants_statistics = True
    """The model's `normalize_observations`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: Any = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        **options: Any,
    ) -> None:
        given = [256, 256] if net_arch is None else net_arch, activation_fn, features_extractor_class
        super().__init__(observation_space, action_space, lr_schedule, *given, **options)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        return self._make_part(StandardizingActor, self.actor_kwargs, features_extractor)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> ContinuousCritic:
        return self._make_part(StandardizingCritic, self.critic_kwargs, features_extractor)

    @property
    def awaits_statistics(self) -> bool:
        return self.wants_statistics and not all(each.is_fitted for each in self.actor.standardizers)

    def standardize(self, observations: Any) -> None:
        """Gives every network the means and deviations of these: arrays of [row, ...], nested as the space is."""
        moments = {each.path: _moments(leaf_at(observations, each.path)) for each in self.actor.standardizers}
        for module in self.modules():
            if isinstance(module, Standardizer):
                module.take(*moments[module.path])


def _moments(rows: np.ndarray) -> tuple[Any, Any]:
    """In float64, but without a copy of a whole dataset in that."""
    mean = np.mean(rows, axis=0, dtype=np.float64)
    parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
    return mean, np.sqrt(sum(np.square(part - mean).sum(0) for part in parts) / len(rows))


MlpPolicy = TD3BCPolicy


@default_extractor(NatureCNN)
class CnnPolicy(TD3BCPolicy):
    """`TD3BCPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(TD3BCPolicy):
    """`TD3BCPolicy` for Dict and Tuple observations."""

    _row_wise = True

"""Features extractors: the first part of a policy, from preprocessed observations to `[batch, features_dim]`."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_flattened_obs_dim, is_image_space
from canter.envs.structure import children, is_nested
from canter.nets.layers import create_mlp

# Channels, kernel size and stride (Mnih et al. 2015, "Model architecture").
_NATURE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class BaseFeaturesExtractor(nn.Module):
    """Base of an extractor. A subclass writes `forward` and says how many features that returns for each row."""

    def __init__(self, observation_space: spaces.Space, features_dim: int = 0) -> None:
        super().__init__()
        if features_dim <= 0:
            raise AssertionError(f"{type(self).__name__} must pass a positive features_dim, not {features_dim}.")
        self._observation_space = observation_space
        self._features_dim = features_dim

    @property
    def features_dim(self) -> int:
        return self._features_dim


class FlattenExtractor(BaseFeaturesExtractor):
    """Uses the observation itself, flattened. The parts of a nested one are joined in the space's order."""

    _row_wise = True

    def __init__(self, observation_space: spaces.Space) -> None:
        super().__init__(observation_space, get_flattened_obs_dim(observation_space))
        self.flatten = nn.Flatten()

    def forward(self, observations: Any) -> Tensor:
        if isinstance(observations, Tensor):
            return self.flatten(observations)
        return torch.cat([self.flatten(leaf) for leaf in _tensors_in(observations)], dim=1)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in _tensors_in(part)]


class NatureCNN(BaseFeaturesExtractor):
    """DQN's convolutional network (Mnih et al. 2015), for `[channel, height, width]` images of at least 36x36.

    :param features_dim: the width of the last layer.
    :param normalized_image: accept any three-axis Box, and not only uint8 from 0 to 255.
    """

    def __init__(
        self, observation_space: spaces.Space, features_dim: int = 512, normalized_image: bool = False
    ) -> None:
        super().__init__(observation_space, features_dim)
        if observation_space.shape is None or not is_image_space(observation_space, normalized_image=normalized_image):
            raise AssertionError(
                f"You should use NatureCNN only with images, and {observation_space} is not one. Take MlpPolicy for "
                "vectors and MultiInputPolicy for a Dict or Tuple. For channels-first images that are scaled already "
                "(as VecNormalize leaves them), pass policy_kwargs=dict(normalize_images=False)."
            )
        channels, height, width = observation_space.shape
        layers: list[nn.Module] = []
        for filters, kernel, stride in _NATURE_CONVOLUTIONS:
            layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        if min(height, width) < 1:
            raise RuntimeError(
                f"NatureCNN needs [channel, height, width] images of at least 36x36, not {observation_space.shape}. "
                "Resize them, or pass a features_extractor_class with smaller kernels."
            )
        self.cnn = nn.Sequential(*layers, nn.Flatten())
        self.linear = nn.Sequential(nn.Linear(channels * height * width, features_dim), nn.ReLU())

    def forward(self, observations: Tensor) -> Tensor:
        return self.linear(self.cnn(observations))


class CombinedExtractor(BaseFeaturesExtractor):
    """For Dict and Tuple observations: a `NatureCNN` for each image, joined with the other parts flattened.

    :param cnn_output_dim: how many features each image gives.
    :param normalized_image: take every three-axis Box for an image.
    """

    _row_wise = True

    def __init__(
        self, observation_space: spaces.Space, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        if not is_nested(observation_space):
            raise ValueError(
                f"MultiInputPolicy and CombinedExtractor are for Dict and Tuple observations, not {observation_space}. "
                "Use MlpPolicy, or CnnPolicy for images."
            )
        super().__init__(observation_space, features_dim=1)
        self._features_dim = 0
        self.extractors = nn.ModuleDict()
        self._keys: dict[str, Any] = {}
        for key, space in children(observation_space):
            part: nn.Module = nn.Flatten()
            if is_nested(space):
                part = CombinedExtractor(space, cnn_output_dim, normalized_image)
            elif is_image_space(space, normalized_image=normalized_image):
                part = NatureCNN(space, cnn_output_dim, normalized_image)
            # A module cannot be called 0, "arm.angle" or "values", though an observation can.
            name = str(key).replace(".", "_")
            while not name or hasattr(self.extractors, name):
                name += "_"
            self.extractors[name], self._keys[name] = part, key
            width = part.features_dim if isinstance(part, BaseFeaturesExtractor) else get_flattened_obs_dim(space)
            self._features_dim += width

    def forward(self, observations: Any) -> Tensor:
        parts = [part(observations[self._keys.get(name, name)]) for name, part in self.extractors.items()]
        return torch.cat(parts, dim=1)


class LayeredExtractor(BaseFeaturesExtractor):
    """Another extractor, followed by hidden layers. Shared, it gives an actor and a critic those layers in common.

    Off-policy, the critic's loss then trains it and the actor's does not, which is the other way round from any other
    extractor. With these layers trained by the actor, SAC and TD3 did not learn Pendulum.

    :param net_arch: the widths of the layers.
    :param features_extractor_class: the first part, built with `features_extractor_kwargs`.
    """

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        net_arch: Sequence[int] = (64, 64),
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        layer_norm: bool = False,
    ) -> None:
        first = features_extractor_class(observation_space, **features_extractor_kwargs or {})
        super().__init__(observation_space, [first.features_dim, *net_arch][-1])
        self.first = first
        self.layers = nn.Sequential(*create_mlp(first.features_dim, 0, net_arch, activation_fn, layer_norm=layer_norm))

    def forward(self, observations: Any) -> Tensor:
        return self.layers(self.first(observations))

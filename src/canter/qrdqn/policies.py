"""The policies of QR-DQN: a network of quantiles, and its slow copy."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.dqn.networks import BaseQNetwork
from canter.dqn.policies import BaseQPolicy
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.model import default_extractor
from canter.ops.schedules import Schedule


class QuantileNetwork(BaseQNetwork):
    """`forward` gives quantiles of each action's return, [batch, quantile, action]. See `BaseQNetwork`."""

    _row_wise = True
    _kept_arguments = (*BaseQNetwork._kept_arguments, "n_quantiles")
    quantile_net: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        n_quantiles: int = 200,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        *,
        dueling: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
    ) -> None:
        if n_quantiles < 1:
            raise ValueError(f"n_quantiles must be at least 1, not {n_quantiles}.")
        parts = features_extractor, features_dim, net_arch, activation_fn, normalize_images
        super().__init__(observation_space, action_space, *parts, dueling, noisy, layer_norm)
        self.n_quantiles = n_quantiles
        self._add_streams("quantile_net", n_quantiles)

    def forward(self, obs: Any, *, noisy: bool = False) -> Tensor:
        return self._outputs(self.quantile_net, obs, noisy)

    def expected(self, outputs: Tensor) -> Tensor:
        return outputs.mean(1)


class QRDQNPolicy(BaseQPolicy):
    """Takes the action of the highest mean. The options of the networks are `QuantileNetwork`'s.

    :param net_arch: hidden widths; by default two layers of 64, and none after `NatureCNN`.
    """

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        n_quantiles: int = 200,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        dueling: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
    ) -> None:
        extractor = features_extractor_class, features_extractor_kwargs, None
        super().__init__(
            observation_space, action_space, *extractor, normalize_images, optimizer_class, optimizer_kwargs
        )
        self.n_quantiles = n_quantiles
        self._configure(
            net_arch, activation_fn, n_quantiles=n_quantiles, dueling=dueling, noisy=noisy, layer_norm=layer_norm
        )
        self._build(lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        self.quantile_net, self.quantile_net_target = self.make_quantile_net(), self.make_quantile_net()
        self._finish(lr_schedule)

    def make_quantile_net(self) -> QuantileNetwork:
        """A new network, with an extractor of its own."""
        return self._make_part(QuantileNetwork, self.net_args)

    @property
    def online(self) -> Any:
        return self.quantile_net

    @property
    def target(self) -> Any:
        return self.quantile_net_target


MlpPolicy = QRDQNPolicy


@default_extractor(NatureCNN)
class CnnPolicy(QRDQNPolicy):
    """`QRDQNPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(QRDQNPolicy):
    """`QRDQNPolicy` for Dict and Tuple observations."""

    _row_wise = True

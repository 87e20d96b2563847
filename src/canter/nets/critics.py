"""Ensembles of networks that say what an action is worth."""

import contextlib
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_action_dim
from canter.nets.extractors import BaseFeaturesExtractor, LayeredExtractor
from canter.nets.layers import create_mlp
from canter.nets.model import BaseModel


class BySignal(nn.Module):
    """From [batch, signal * width] to [signal, batch, width], over which the formulas for one reward broadcast."""

    def __init__(self, n_signals: int) -> None:
        super().__init__()
        self.n_signals = n_signals

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (self.n_signals, -1)).transpose(0, 1)


def signal_count(n_signals: int) -> dict[str, int]:
    """The keyword for a network. There is none for one signal, so that Stable-Baselines3's signatures will do."""
    return {"n_signals": n_signals} if n_signals > 1 else {}


def of_columns(table: Tensor, columns: Tensor) -> Tensor:
    """From [batch, action], or that for each signal, the entries that `columns`, [batch, 1], names."""
    return table.gather(1, columns) if table.dim() == 2 else table.gather(2, columns.expand(len(table), -1, -1))


class ContinuousCritic(BaseModel):
    """`n_critics` MLPs, `qf0`, `qf1` and so on, each from the features and a Box action in [-1, 1] to its value.

    :param features_dim: the width of what `features_extractor` returns.
    :param share_features_extractor: the extractor is the actor's, and no gradient reaches it from here, unless it is
        a `LayeredExtractor`.
    :param layer_norm: normalise each hidden layer before its activation.
    :param n_signals: with more than one reward signal, each has its own values, along a new first axis.
    """

    features_extractor: BaseFeaturesExtractor
    n_signals = 1
    _row_wise = True
    _kept_arguments: ClassVar[tuple[str, ...]] = (
        *("net_arch", "features_extractor", "features_dim", "activation_fn"),
        *("n_critics", "share_features_extractor", "layer_norm"),
    )

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        n_critics: int = 2,
        share_features_extractor: bool = True,
        *,
        layer_norm: bool = False,
        n_signals: int = 1,
    ) -> None:
        if n_critics < 1:
            raise ValueError(f"n_critics must be at least 1, not {n_critics}.")
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        self.net_arch, self.features_dim, self.activation_fn = net_arch, features_dim, activation_fn
        self.n_critics, self.share_features_extractor, self.layer_norm = n_critics, share_features_extractor, layer_norm
        self.n_signals = n_signals
        self.q_networks: list[nn.Module] = [self._make_network() for _ in range(n_critics)]
        for number, network in enumerate(self.q_networks):
            self.add_module(f"qf{number}", network)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | signal_count(self.n_signals)

    def _mlp(self, inputs: int, outputs: int, **options: Any) -> nn.Module:
        sizes = inputs, outputs * self.n_signals, self.net_arch
        layers = create_mlp(*sizes, self.activation_fn, layer_norm=self.layer_norm, **options)
        return nn.Sequential(*layers, *[BySignal(self.n_signals)] * (self.n_signals > 1))

    def _make_network(self) -> nn.Module:
        return self._mlp(self.features_dim + get_action_dim(self.action_space), 1)

    def _features(self, obs: Any) -> Tensor:
        is_actors = self.share_features_extractor and not isinstance(self.features_extractor, LayeredExtractor)
        with torch.no_grad() if is_actors else contextlib.nullcontext():
            return self.extract_features(obs, self.features_extractor)

    def forward(self, obs: Any, actions: Tensor) -> Any:
        """A tuple of each critic's values, [batch, 1]."""
        inputs = torch.cat([self._features(obs), actions], dim=1)
        return tuple([network(inputs) for network in self.q_networks])

    def q1_forward(self, obs: Any, actions: Tensor) -> Tensor:
        """The first critic's values alone, with no gradient for the extractor."""
        with torch.no_grad():
            features = self.extract_features(obs, self.features_extractor)
        return self.q_networks[0](torch.cat([features, actions], dim=1))


class DiscreteCritic(ContinuousCritic):
    """For Discrete actions: each MLP reads only the features, and has an output for every action."""

    _row_wise = True

    def _make_network(self) -> nn.Module:
        assert isinstance(self.action_space, spaces.Discrete)
        self._first_action = int(self.action_space.start)
        return self._mlp(self.features_dim, int(self.action_space.n))

    def forward(self, obs: Any, actions: Tensor | None = None) -> Any:
        """A tuple of each critic's values: of `actions`, [batch, 1], or without them of all, [batch, action]."""
        features = self._features(obs)
        values = tuple([network(features) for network in self.q_networks])
        if actions is None:
            return values
        columns = actions.long().reshape(-1, 1) - self._first_action
        return tuple([of_columns(table, columns) for table in values])

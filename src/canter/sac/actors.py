"""Stochastic actors, as SAC and its relatives train them."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_action_dim
from canter.nets.distributions import (
    CategoricalDistribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from canter.nets.distributions.discrete import RULED_OUT
from canter.nets.extractors import BaseFeaturesExtractor
from canter.nets.layers import create_mlp
from canter.nets.padding import acts_row_by_row
from canter.nets.policies import BasePolicy

LOG_STD_MIN, LOG_STD_MAX = -20, 2


class BaseActor(BasePolicy):
    """Features extractor -> the MLP `latent_pi`, on which a subclass puts its heads."""

    _kept_arguments: ClassVar[tuple[str, ...]] = (
        "net_arch",
        "features_extractor",
        "features_dim",
        "activation_fn",
        "layer_norm",
    )
    action_dist: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self.net_arch, self.features_dim = net_arch, features_dim
        self.activation_fn, self.layer_norm = activation_fn, layer_norm
        self.latent_pi = nn.Sequential(*self._hidden_layers())
        self._latent_dim = [features_dim, *net_arch][-1]

    def _hidden_layers(self, **options: Any) -> list[nn.Module]:
        return create_mlp(
            self.features_dim, 0, self.net_arch, self.activation_fn, layer_norm=self.layer_norm, **options
        )

    def _latent(self, obs: Any) -> Tensor:
        return self.latent_pi(self.extract_features(obs, self.features_extractor))

    def _predict(self, observation: Any, deterministic: bool = False, action_masks: Tensor | None = None) -> Tensor:
        return self(observation, deterministic, *[] if action_masks is None else [action_masks])

    def _can_pad(self, deterministic: bool) -> bool:
        return acts_row_by_row(self.action_dist, deterministic) and super()._can_pad(deterministic)


class Actor(BaseActor):
    """A Gaussian that tanh squashes into [-1, 1].

    :param use_sde: explore with gSDE, which the next four are for.
    :param log_std_init: the first log standard deviation of the noise's weights.
    :param full_std: learn a deviation for each feature and action entry, and not one for each feature.
    :param use_expln: keep the deviation from growing exponentially.
    :param clip_mean: the largest size of the mean before tanh; 0 for no limit.
    """

    _row_wise = True
    _kept_arguments = (*BaseActor._kept_arguments, "use_sde", "log_std_init", "full_std", "use_expln", "clip_mean")
    log_std: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        use_sde: bool = False,
        log_std_init: float = -3,
        full_std: bool = True,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        normalize_images: bool = True,
        *,
        layer_norm: bool = False,
    ) -> None:
        network = net_arch, features_extractor, features_dim, activation_fn, normalize_images
        super().__init__(observation_space, action_space, *network, layer_norm=layer_norm)
        self.use_sde, self.log_std_init, self.full_std = use_sde, log_std_init, full_std
        self.use_expln, self.clip_mean = use_expln, clip_mean
        width, size = self._latent_dim, get_action_dim(action_space)
        if use_sde:
            self.action_dist = StateDependentNoiseDistribution(size, full_std, use_expln, True, learn_features=True)
            means, self.log_std = self.action_dist.proba_distribution_net(width, log_std_init)
            self.mu = nn.Sequential(means, nn.Hardtanh(-clip_mean, clip_mean)) if clip_mean > 0 else means
        else:
            self.action_dist = SquashedDiagGaussianDistribution(size)
            self.mu, self.log_std = nn.Linear(width, size), nn.Linear(width, size)

    def _require_sde(self, method: str) -> None:
        if not self.use_sde:
            raise AssertionError(f"{method}() is only available when using gSDE: pass use_sde=True.")

    def get_std(self) -> Tensor:
        """The standard deviation of each of gSDE's weights."""
        self._require_sde("get_std")
        return self.action_dist.get_std(self.log_std)

    def reset_noise(self, batch_size: int = 1) -> None:
        """Draws new gSDE weights for this many environments."""
        self._require_sde("reset_noise")
        with torch.no_grad():
            self.action_dist.sample_weights(self.log_std, batch_size=batch_size)

    def get_action_dist_params(self, obs: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The mean, the log standard deviation, and any further arguments of `action_dist`."""
        latent = self._latent(obs)
        if self.use_sde:
            return self.mu(latent), self.log_std, {"latent_sde": latent}
        return self.mu(latent), self.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX), {}

    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        *parameters, more = self.get_action_dist_params(obs)
        return self.action_dist.actions_from_params(*parameters, deterministic=deterministic, **more)

    def action_log_prob(self, obs: Any) -> tuple[Tensor, Tensor]:
        """Differentiable samples, [batch, action_dim], and their log-likelihoods, [batch]."""
        *parameters, more = self.get_action_dist_params(obs)
        return self.action_dist.log_prob_from_params(*parameters, **more)


class DiscreteActor(BaseActor):
    """A softmax over Discrete actions."""

    _row_wise = True

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Discrete, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(observation_space, action_space, *args, **kwargs)
        self.action_dist = CategoricalDistribution(int(action_space.n), start=int(action_space.start))
        self.action_net = self.action_dist.proba_distribution_net(self._latent_dim)

    def log_probs(self, obs: Any, action_masks: Tensor | None = None) -> Tensor:
        """The log-probability of every action, [batch, action]."""
        logits = self.action_net(self._latent(obs))
        return (logits if action_masks is None else logits.masked_fill(~action_masks, RULED_OUT)).log_softmax(1)

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Tensor | None = None) -> Tensor:
        return self.action_dist.actions_from_params(self.log_probs(obs, action_masks), deterministic)

"""The policies of PPO and A2C: one network that gives both an action distribution and a state's value."""

import functools
import math
import warnings
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.envs.spaces import get_action_dim
from canter.nets.distributions import (
    BernoulliDistribution,
    CategoricalDistribution,
    CompositeDistribution,
    DiagGaussianDistribution,
    DistFn,
    Distribution,
    GivenDistribution,
    MultiCategoricalDistribution,
    StateDependentNoiseDistribution,
    make_proba_distribution,
)
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import MlpExtractor, NetArch
from canter.nets.model import default_extractor, first_rate, is_stock_extractor
from canter.nets.padding import acts_row_by_row
from canter.nets.policies import BasePolicy, masking
from canter.ops.schedules import Schedule

Judgement = tuple[Tensor, Tensor, Tensor | None]
_FROM_LOGITS = (CategoricalDistribution, MultiCategoricalDistribution, BernoulliDistribution)


def _resolve_net_arch(net_arch: Any, features_extractor_class: type) -> NetArch:
    if net_arch is None:
        return [] if is_stock_extractor(features_extractor_class, NatureCNN) else {"pi": [64, 64], "vf": [64, 64]}
    if isinstance(net_arch, list) and net_arch and isinstance(net_arch[0], dict):
        warnings.warn("Pass net_arch=dict(pi=..., vf=...) itself, without a list around it.", stacklevel=3)
        return net_arch[0]
    if isinstance(net_arch, list) and any(isinstance(width, dict) for width in net_arch):
        raise TypeError(
            f"net_arch={net_arch} asks for layers that the actor and the critic share. "
            "Put those in a features extractor, and pass net_arch=dict(pi=..., vf=...) for the rest."
        )
    return net_arch


class ActorCriticPolicy(BasePolicy):
    """Observations -> features extractor -> an MLP each for actor and critic -> action and value heads.

    :param lr_schedule: gives the optimizer its first learning rate, at progress 1.
    :param net_arch: hidden widths for both MLPs, or `dict(pi=[...], vf=[...])`. By default two layers of 64, and
        none after `NatureCNN`.
    :param activation_fn: follows each hidden layer.
    :param ortho_init: start from orthogonal weights. Frozen layers keep theirs.
    :param use_sde: explore with gSDE, for Box actions.
    :param log_std_init: the first log standard deviation of continuous actions.
    :param full_std: with gSDE, learn a deviation for each feature and action entry, and not one for each feature.
    :param use_expln: with gSDE, keep the deviation from growing exponentially.
    :param squash_output: with gSDE, keep actions within their bounds by tanh and not by clipping.
    :param features_extractor_class: built from the observation space and `features_extractor_kwargs`.
    :param share_features_extractor: whether actor and critic use one extractor, or one each.
    :param normalize_images: divide uint8 images by 255.
    :param optimizer_class: built from the parameters, the learning rate and `optimizer_kwargs`. Adam with no
        `optimizer_kwargs` gets `eps=1e-5`.
    :param layer_norm: normalise each hidden layer of the MLPs before its activation.
    :param dist_fn: makes the `torch.distributions` object that actions come from, out of one argument: the logits or,
        for Box actions, the pair `(loc, scale)`.
    :param scale_actions: the distribution is over Box actions scaled to [-1, 1], which are clipped and then stretched.
    """

    _row_wise = True
    scale_actions = False
    _kept_arguments: ClassVar[tuple[str, ...]] = (
        *("net_arch", "activation_fn", "ortho_init", "use_sde", "log_std_init", "squash_output"),
        *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
        *("optimizer_class", "optimizer_kwargs", "layer_norm"),
    )

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        ortho_init: bool = True,
        use_sde: bool = False,
        log_std_init: float = 0.0,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        layer_norm: bool = False,
        dist_fn: DistFn | None = None,
        scale_actions: bool = False,
    ) -> None:
        if dist_fn is not None and use_sde:
            raise ValueError("dist_fn and use_sde=True each decide the action distribution. Give one of them.")
        if scale_actions and not isinstance(action_space, spaces.Box):
            raise ValueError(f"scale_actions=True is for continuous actions in one Box, not for {action_space}.")
        if squash_output and not use_sde:
            raise AssertionError("squash_output=True works only with gSDE: pass use_sde=True as well.")
        if use_sde and not isinstance(action_space, spaces.Box):
            raise ValueError(f"gSDE (use_sde=True) is for continuous actions in one Box, not for {action_space}.")
        if optimizer_kwargs is None and optimizer_class is torch.optim.Adam:
            optimizer_kwargs = {"eps": 1e-5}
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=squash_output or scale_actions,
        )
        self.scale_actions = scale_actions
        self.net_arch = _resolve_net_arch(net_arch, features_extractor_class)
        self.activation_fn = activation_fn
        self.layer_norm = layer_norm
        self.ortho_init = ortho_init
        self.use_sde = use_sde
        self.log_std_init = log_std_init
        self.share_features_extractor = share_features_extractor

        self.features_extractor = self.pi_features_extractor = extractor = self.make_features_extractor()
        self.vf_features_extractor = extractor if share_features_extractor else self.make_features_extractor()
        self.features_dim = extractor.features_dim

        noise = {"full_std": full_std, "use_expln": use_expln, "squash_output": squash_output, "learn_features": False}
        self.dist_kwargs = noise if use_sde else None
        self.action_dist: Any = GivenDistribution(action_space, dist_fn) if dist_fn else self._make_distribution()
        # One action as distributions take it, and as `forward` returns it.
        self._flat_action = () if isinstance(action_space, spaces.Discrete) else (get_action_dim(action_space),)
        self._action_shape = self._flat_action if action_space.shape is None else tuple(map(int, action_space.shape))

        self._build(lr_schedule)

    def _make_distribution(self) -> Distribution:
        return make_proba_distribution(self.action_space, self.use_sde, self.dist_kwargs)

    def _build_mlp_extractor(self) -> None:
        """Set `self.mlp_extractor` to anything with the methods and the two `latent_dim`s of `MlpExtractor`."""
        self.mlp_extractor = MlpExtractor(
            self.features_dim, self.net_arch, self.activation_fn, self.device, layer_norm=self.layer_norm
        )

    def _build(self, lr_schedule: Schedule) -> None:
        """Make everything after the features extractor, initialise the weights, and make the optimizer."""
        self._build_mlp_extractor()
        self._build_action_net(self.mlp_extractor.latent_dim_pi)
        self.value_net = nn.Linear(self.mlp_extractor.latent_dim_vf, 1)
        if self.ortho_init:
            self._initialise_orthogonally()
        self.optimizer = self._make_optimizer(self.parameters(), lr_schedule)

    def _build_action_net(self, width: int) -> None:
        options: dict[str, Any] = {"latent_dim": width}
        if self._explores_by_state():
            options.update(latent_sde_dim=width, log_std_init=self.log_std_init)
        elif isinstance(self.action_dist, DiagGaussianDistribution | CompositeDistribution | GivenDistribution):
            options.update(log_std_init=self.log_std_init)
        built = self.action_dist.proba_distribution_net(**options)
        self.action_net, log_std = built if isinstance(built, tuple) else (built, None)
        if log_std is not None:
            self.log_std = log_std

    def _initialise_orthogonally(self) -> None:
        # A small gain on the action head starts the policy near uniform (Andrychowicz et al. 2021, sec. 3.2).
        hidden = math.sqrt(2)
        parts: list[tuple[nn.Module, float]] = [(self.mlp_extractor, hidden), (self.action_net, 0.01)]
        parts.append((self.value_net, 1))
        # In this order a seed gives the weights that it gives in Stable-Baselines3.
        if self.share_features_extractor:
            parts.insert(0, (self.features_extractor, hidden))
        else:
            parts += [(self.pi_features_extractor, hidden), (self.vf_features_extractor, hidden)]
        for part, gain in parts:
            part.apply(functools.partial(self.init_weights, gain=gain))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        arguments = super()._get_constructor_parameters()
        noise = self.dist_kwargs or {}
        # Only if they are used, so that a subclass with Stable-Baselines3's arguments can take the rest.
        if isinstance(self.action_dist, GivenDistribution):
            arguments["dist_fn"] = self.action_dist.dist_fn
        if self.scale_actions:
            arguments |= {"scale_actions": True, "squash_output": noise.get("squash_output", False)}
        return arguments | {
            "full_std": noise.get("full_std", True),
            "use_expln": noise.get("use_expln", False),
            "lr_schedule": first_rate(getattr(self, "optimizer", None)),
        }

    def _explores_by_state(self) -> bool:
        return self.use_sde or isinstance(self.action_dist, StateDependentNoiseDistribution)

    def reset_noise(self, n_envs: int = 1) -> None:
        """Draw new gSDE weights for each env: in place, if their number is the same as last time."""
        if not self._explores_by_state():
            raise AssertionError("reset_noise() is only available when using gSDE: pass use_sde=True.")
        with torch.no_grad():
            self.action_dist.sample_weights(self.log_std, batch_size=n_envs)

    def extract_features(self, obs: Any, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """The features of a batch; an (actor's, critic's) pair if they have an extractor each.

        :param features_extractor: one to use in place of the shared extractor.
        """
        extract = super().extract_features
        if self.share_features_extractor:
            return extract(obs, self.features_extractor if features_extractor is None else features_extractor)
        if features_extractor is not None:
            warnings.warn("features_extractor is ignored, because actor and critic have one each.", stacklevel=2)
        return extract(obs, self.pi_features_extractor), extract(obs, self.vf_features_extractor)

    def _latents(self, obs: Any) -> tuple[Tensor, Tensor]:
        features, towers = self.extract_features(obs), self.mlp_extractor
        if self.share_features_extractor:
            return towers(features)
        return towers.forward_actor(features[0]), towers.forward_critic(features[1])

    def _get_action_dist_from_latent(self, latent_pi: Tensor) -> Distribution:
        """Fill `self.action_dist` from the actor's last hidden layer."""
        family, outputs = self.action_dist, self.action_net(latent_pi)
        if isinstance(family, _FROM_LOGITS):
            return family.proba_distribution(outputs)
        if self._explores_by_state():
            return family.proba_distribution(outputs, self.log_std, latent_pi)
        if isinstance(family, CompositeDistribution):
            return family.proba_distribution(outputs, self.log_std if family.continuous_dim else None)
        if isinstance(family, DiagGaussianDistribution) or "log_std" in self._parameters:
            return family.proba_distribution(outputs, self.log_std)
        return family.proba_distribution(outputs)

    def _distribution(self, latent_pi: Tensor, masks: Any) -> Distribution:
        distribution = self._get_action_dist_from_latent(latent_pi)
        if masks is not None:
            distribution.apply_masking(masks)
        return distribution

    def _lasting_distribution(self, latent_pi: Tensor, masks: Any) -> Distribution:
        distribution = self._distribution(latent_pi, masks)
        return distribution.snapshot() if isinstance(distribution, replay.HasScratch) else distribution

    def _act_on(self, latents: tuple[Tensor, Tensor], deterministic: bool, masks: Any) -> tuple[Tensor, Tensor, Tensor]:
        values = self.value_net(latents[1])
        distribution = self._distribution(latents[0], masks)
        actions = distribution.get_actions(deterministic=deterministic)
        shaped = actions if actions.shape[1:] == self._action_shape else actions.reshape(-1, *self._action_shape)
        return shaped, values, distribution.log_prob(actions)

    def _judge(self, latents: tuple[Tensor, Tensor], actions: Tensor, masks: Any) -> Judgement:
        values = self.value_net(latents[1])
        flat = (values.shape[0], *self._flat_action)
        if actions.shape != flat:
            if actions.shape[:1] != flat[:1] or actions.numel() != math.prod(flat):
                raise ValueError(f"Expected one action for each observation, {flat}, not {tuple(actions.shape)}.")
            actions = actions.reshape(flat)
        distribution = self._distribution(latents[0], masks)
        return values, distribution.log_prob(actions), distribution.entropy()

    def forward(self, obs: Any, deterministic: bool = False, *, action_masks: Any = None) -> tuple[Tensor, ...]:
        """Act on a batch of observations, taking only what `action_masks`, `[batch, options]`, allows.

        :return: actions `[batch, *action_space.shape]` (`[batch, action_dim]` for Dict and Tuple), values
            `[batch, 1]` and the actions' log-likelihoods `[batch]`.
        """
        return self._act_on(self._latents(obs), deterministic, action_masks)

    def evaluate_actions(self, obs: Any, actions: Tensor, *, action_masks: Any = None) -> Judgement:
        """Judge one action for each observation, whether flat or shaped like the action space.

        :return: values `[batch, 1]`, log-likelihoods `[batch]`, and entropies `[batch]` or None.
        """
        return self._judge(self._latents(obs), actions, action_masks)

    def get_distribution(self, obs: Any, *, action_masks: Any = None) -> Distribution:
        """The action distribution for a batch of observations. Later calls do not change it."""
        latent_pi = self.mlp_extractor.forward_actor(super().extract_features(obs, self.pi_features_extractor))
        return self._lasting_distribution(latent_pi, action_masks)

    def predict_values(self, obs: Any) -> Tensor:
        """The critic's estimate for a batch of observations, `[batch, 1]`."""
        latent_vf = self.mlp_extractor.forward_critic(super().extract_features(obs, self.vf_features_extractor))
        return self.value_net(latent_vf)

    def _predict(self, observation: Any, deterministic: bool = False, *, action_masks: Any = None) -> Tensor:
        return self.get_distribution(observation, **masking(action_masks)).get_actions(deterministic=deterministic)

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        return self.get_distribution(obs, **masking(masks))

    def _can_pad(self, deterministic: bool) -> bool:
        return acts_row_by_row(self.action_dist, deterministic) and super()._can_pad(deterministic)


@default_extractor(NatureCNN)
class ActorCriticCnnPolicy(ActorCriticPolicy):
    """`ActorCriticPolicy` for images: its default extractor is `NatureCNN`."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputActorCriticPolicy(ActorCriticPolicy):
    """`ActorCriticPolicy` for Dict and Tuple observations: its default extractor is `CombinedExtractor`."""

    _row_wise = True

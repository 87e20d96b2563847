"""The policies of DQN: a Q-network, and its slow copy."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.dqn.networks import QNetwork, expected
from canter.legacy import guide_module
from canter.nets.critics import signal_count
from canter.nets.distributions import CategoricalDistribution, Distribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.model import default_extractor, first_rate, is_stock_extractor
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule

__all__ = ["BaseQPolicy", "CnnPolicy", "DQNPolicy", "MlpPolicy", "MultiInputPolicy", "QNetwork"]


class BaseQPolicy(BasePolicy):
    """A subclass says under what names it keeps its two networks, and calls `_configure` and `_build`."""

    _kept_arguments: ClassVar[tuple[str, ...]] = (
        *("net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs"),
        *("optimizer_class", "optimizer_kwargs"),
    )

    @property
    def online(self) -> Any:
        raise NotImplementedError

    @property
    def target(self) -> Any:
        raise NotImplementedError

    def _configure(self, net_arch: list[int] | None, activation_fn: type[nn.Module], **options: Any) -> None:
        """Sets `net_args`. Options that are off stay out of it, so a user's network need not know of them."""
        if net_arch is None:
            net_arch = [] if is_stock_extractor(self.features_extractor_class, NatureCNN) else [64, 64]
        self.net_arch, self.activation_fn = net_arch, activation_fn
        self._options = {name: value for name, value in options.items() if value is not False}
        shared = ("observation_space", "action_space", "net_arch", "activation_fn", "normalize_images")
        self.net_args = {name: getattr(self, name) for name in shared} | self._options

    def _finish(self, lr_schedule: Schedule) -> None:
        self.target.load_state_dict(self.online.state_dict())
        self.target.set_training_mode(False)
        self.optimizer = self._make_optimizer(self.online.parameters(), lr_schedule)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._options | {"lr_schedule": first_rate(self.optimizer)}

    def forward(self, obs: Any, deterministic: bool = True) -> Tensor:
        return self._predict(obs, deterministic=deterministic)

    def _predict(self, obs: Any, deterministic: bool = True, action_masks: Tensor | None = None) -> Tensor:
        return self.online._predict_step(obs, deterministic, action_masks)

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        """A softmax of the Q-values, as Stable-Baselines 2 reported. It is not how actions are chosen."""
        space: Any = self.action_space
        distribution = CategoricalDistribution(int(space.n), start=int(space.start))
        distribution.proba_distribution(expected(self.online, self.online(obs))).apply_masking(masks)
        return distribution

    def set_training_mode(self, mode: bool) -> None:
        """Switches the online network. The target always evaluates."""
        self.online.set_training_mode(mode)
        vars(self)["training"] = mode


class DQNPolicy(BaseQPolicy):
    """Takes the action of the highest value. The options of the networks are `QNetwork`'s.

    :param net_arch: hidden widths; by default two layers of 64, and none after `NatureCNN`.
    """

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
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
        n_atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        n_signals: int = 1,
    ) -> None:
        extractor = features_extractor_class, features_extractor_kwargs, None
        super().__init__(
            observation_space, action_space, *extractor, normalize_images, optimizer_class, optimizer_kwargs
        )
        atoms = {} if n_atoms == 1 else {"n_atoms": n_atoms, "v_min": v_min, "v_max": v_max}
        outputs = atoms | signal_count(n_signals)
        self._configure(net_arch, activation_fn, dueling=dueling, noisy=noisy, layer_norm=layer_norm, **outputs)
        self._build(lr_schedule)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net, self.q_net_target = self.make_q_net(), self.make_q_net()
        self._finish(lr_schedule)

    def make_q_net(self) -> QNetwork:
        """A new network, with an extractor of its own."""
        return self._make_part(QNetwork, self.net_args)

    @property
    def online(self) -> Any:
        return self.q_net

    @property
    def target(self) -> Any:
        return self.q_net_target


MlpPolicy = DQNPolicy


@default_extractor(NatureCNN)
class CnnPolicy(DQNPolicy):
    """`DQNPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(DQNPolicy):
    """`DQNPolicy` for Dict and Tuple observations."""

    _row_wise = True


guide_module(__name__)

"""The policies of ARS: one network from observations to actions, with no noise, critic or optimizer."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested
from canter.nets.extractors import CombinedExtractor, FlattenExtractor
from canter.nets.layers import create_mlp
from canter.nets.policies import BasePolicy, masking


class ARSPolicy(BasePolicy):
    """A multi-layer perceptron that gives a Box action, or a score for each Discrete one. It never samples.

    :param net_arch: hidden widths; by default two layers of 64.
    :param activation_fn: follows each hidden layer.
    :param with_bias: whether the layers have a bias.
    :param squash_output: keep Box actions within their bounds by tanh and not by clipping.
    """

    _row_wise = True
    _kept_arguments: ClassVar[tuple[str, ...]] = ("net_arch", "activation_fn", "with_bias", "squash_output")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        with_bias: bool = True,
        squash_output: bool = True,
    ) -> None:
        if not isinstance(action_space, spaces.Box | spaces.Discrete):
            raise NotImplementedError(f"ARS's policies are for Box and Discrete actions, not {action_space}.")
        extractor = CombinedExtractor if is_nested(observation_space) else FlattenExtractor
        squashes = squash_output and isinstance(action_space, spaces.Box)
        super().__init__(observation_space, action_space, extractor, squash_output=squashes)
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.activation_fn = activation_fn
        self.with_bias = with_bias
        self.features_extractor = self.make_features_extractor()
        self.features_dim = self.features_extractor.features_dim
        width = int(action_space.n) if isinstance(action_space, spaces.Discrete) else get_action_dim(action_space)
        layers = create_mlp(self.features_dim, width, self.net_arch, activation_fn, squashes, with_bias)
        self.action_net = nn.Sequential(*layers)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("observation_space", "action_space", *self._kept_arguments)}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in ("weight", "bias"):  # sb3-contrib's first linear policies had a bare layer
            if f"{prefix}action_net.{name}" in state_dict and isinstance(self.action_net, nn.Sequential):
                state_dict[f"{prefix}action_net.0.{name}"] = state_dict.pop(f"{prefix}action_net.{name}")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def scores(self, obs: Any) -> Tensor:
        """The network's outputs, `[batch, output]`: a Box action, or how much it favours each Discrete one."""
        return self.action_net(self.extract_features(obs, self.features_extractor))

    def forward(self, obs: Any, *, action_masks: Tensor | None = None) -> Tensor:
        """The actions for a batch of observations, among those that `action_masks` allows."""
        outputs, space = self.scores(obs), self.action_space
        if not isinstance(space, spaces.Discrete):
            return outputs
        best = torch.argmax(outputs if action_masks is None else outputs.masked_fill(~action_masks, -torch.inf), dim=1)
        return best + int(space.start) if space.start else best

    def _predict(self, observation: Any, deterministic: bool = True, *, action_masks: Tensor | None = None) -> Tensor:
        return self(observation, **masking(action_masks))


class ARSLinearPolicy(ARSPolicy):
    """The paper's policy: one matrix, with actions clipped to their bounds."""

    _row_wise = True
    _kept_arguments = ("with_bias", "squash_output")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        with_bias: bool = False,
        squash_output: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space, [], with_bias=with_bias, squash_output=squash_output)


MlpPolicy, LinearPolicy = ARSPolicy, ARSLinearPolicy

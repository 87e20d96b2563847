"""Fully connected networks, and the `net_arch` option that describes them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from canter.nets.device import get_device

NetArch = list[int] | dict[str, list[int]]


def create_mlp(
    input_dim: int,
    output_dim: int,
    net_arch: Sequence[int],
    activation_fn: type[nn.Module] = nn.ReLU,
    squash_output: bool = False,
    with_bias: bool = True,
    pre_linear_modules: Sequence[Callable[[int], nn.Module]] | None = None,
    post_linear_modules: Sequence[Callable[[int], nn.Module]] | None = None,
    *,
    layer_norm: bool = False,
    linear_class: type[nn.Linear] = nn.Linear,
) -> list[nn.Module]:
    """The layers of a multi-layer perceptron, ready for `nn.Sequential(*layers)`.

    :param output_dim: the width of a last layer with no activation; zero or less for none.
    :param net_arch: the widths of the hidden layers.
    :param squash_output: end with tanh.
    :param with_bias: whether linear layers have a bias.
    :param pre_linear_modules: classes to put before every linear layer, each built with that layer's input width.
    :param post_linear_modules: classes to put between a hidden layer and its activation, built with its width.
    :param layer_norm: add `nn.LayerNorm` to those.
    :param linear_class: what the linear layers are.
    """
    after: list[Callable[[int], nn.Module]] = [*(post_linear_modules or ()), *([nn.LayerNorm] if layer_norm else ())]

    def linear(fan_in: int, fan_out: int) -> list[nn.Module]:
        return [*(make(fan_in) for make in pre_linear_modules or ()), linear_class(fan_in, fan_out, bias=with_bias)]

    widths = [input_dim, *net_arch]
    layers: list[nn.Module] = []
    for fan_in, width in zip(widths, net_arch):
        layers += [*linear(fan_in, width), *(make(width) for make in after), activation_fn()]
    if output_dim > 0:
        layers += linear(widths[-1], output_dim)
    return [*layers, nn.Tanh()] if squash_output else layers


class MlpExtractor(nn.Module):
    """The two separate towers between the features and the action and value heads.

    :param feature_dim: the width of the features.
    :param net_arch: hidden widths for both towers, or `dict(pi=[...], vf=[...])`, where a missing key means no layers.
    :param activation_fn: follows every layer.
    :param layer_norm: normalise every layer before its activation.
    """

    _row_wise = True

    def __init__(
        self,
        feature_dim: int,
        net_arch: NetArch,
        activation_fn: type[nn.Module],
        device: torch.device | str = "auto",
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        towers = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "vf": net_arch}
        actor, critic = towers.get("pi", []), towers.get("vf", [])
        self.latent_dim_pi = [feature_dim, *actor][-1]
        self.latent_dim_vf = [feature_dim, *critic][-1]
        self.policy_net = nn.Sequential(*create_mlp(feature_dim, 0, actor, activation_fn, layer_norm=layer_norm))
        self.value_net = nn.Sequential(*create_mlp(feature_dim, 0, critic, activation_fn, layer_norm=layer_norm))
        self.to(get_device(device))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The actor's and the critic's last hidden layers."""
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features: Tensor) -> Tensor:
        return self.policy_net(features)

    def forward_critic(self, features: Tensor) -> Tensor:
        return self.value_net(features)


def get_actor_critic_arch(net_arch: NetArch) -> tuple[list[int], list[int]]:
    """The hidden widths of an off-policy actor and critic, from one list for both or `dict(pi=[...], qf=[...])`."""
    if isinstance(net_arch, list):
        return net_arch, net_arch
    if not isinstance(net_arch, dict):
        raise AssertionError(f"net_arch must be a list of widths or dict(pi=[...], qf=[...]), not {net_arch!r}.")
    for key, role in ("pi", "actor"), ("qf", "critic"):
        if key not in net_arch:
            raise AssertionError(f"net_arch has no key {key!r}, which gives the widths of the {role}.")
    return net_arch["pi"], net_arch["qf"]


def weight_shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}

"""Networks that give the value of every Discrete action."""

from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.nets.critics import signal_count
from canter.nets.extractors import BaseFeaturesExtractor
from canter.nets.layers import create_mlp
from canter.nets.noisy import NoisyLinear, run_layers
from canter.nets.policies import BasePolicy


def best_actions(values: Tensor, masks: Tensor | None) -> Tensor:
    """The column of each row's largest allowed value, [batch]."""
    return (values if masks is None else values.masked_fill(~masks, -torch.inf)).argmax(dim=1)


def exploring(network: Any, obs: Any) -> Tensor:
    """What a network of any class returns, with new noise if it is a noisy one of ours."""
    return network(obs, noisy=True) if isinstance(network, BaseQNetwork) and network.noisy else network(obs)


def expected(network: Any, outputs: Tensor) -> Tensor:
    """Each action's mean return, [batch, action], from the values or quantiles of a network of any class."""
    if isinstance(network, BaseQNetwork):
        return network.expected(outputs)
    return outputs.mean(1) if outputs.dim() == 3 else outputs


def is_categorical(network: Any) -> bool:
    return isinstance(network, QNetwork) and network.n_atoms > 1


class BaseQNetwork(BasePolicy):
    """Features extractor -> an MLP with `width` numbers for each action. A subclass says what those mean.

    :param net_arch: hidden widths; by default two layers of 64.
    :param dueling: a second MLP gives the state's value, and the first only each action's lead over the mean action
        (Wang et al. 2016, eq. 9).
    :param noisy: make the MLPs of `NoisyLinear` layers.
    :param layer_norm: normalise each hidden layer before its activation.
    """

    _kept_arguments: ClassVar[tuple[str, ...]] = (
        *("net_arch", "features_extractor", "features_dim", "activation_fn", "dueling", "noisy", "layer_norm"),
    )

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None,
        activation_fn: type[nn.Module],
        normalize_images: bool,
        dueling: bool,
        noisy: bool,
        layer_norm: bool,
    ) -> None:
        super().__init__(
            observation_space, action_space, features_extractor=features_extractor, normalize_images=normalize_images
        )
        if isinstance(net_arch, dict):
            raise TypeError(f"A Q-network is one MLP, so net_arch must be a list of widths, not {net_arch}.")
        self.net_arch = [64, 64] if net_arch is None else net_arch
        self.features_dim, self.activation_fn = features_dim, activation_fn
        self.dueling, self.noisy, self.layer_norm = dueling, noisy, layer_norm
        self._action_count, self._first_action = int(action_space.n), int(action_space.start)

    def _add_streams(self, name: str, width: int) -> None:
        def mlp(outputs: int) -> nn.Module:
            options: Any = {"layer_norm": self.layer_norm, "linear_class": NoisyLinear if self.noisy else nn.Linear}
            return nn.Sequential(*create_mlp(self.features_dim, outputs, self.net_arch, self.activation_fn, **options))

        self.add_module(name, mlp(width * self._action_count))
        if self.dueling:
            self.value_net: Any = mlp(width)

    def _outputs(self, stream: Any, obs: Any, noisy: bool) -> Tensor:
        """[batch, width, action]."""
        features = self.extract_features(obs, self.features_extractor)
        outputs = run_layers(stream, features, noisy).unflatten(1, (-1, self._action_count))
        if not self.dueling:
            return outputs
        return run_layers(self.value_net, features, noisy).unsqueeze(2) + outputs - outputs.mean(2, keepdim=True)

    def expected(self, outputs: Tensor) -> Tensor:
        """Each action's mean return, [batch, action], from what `forward` returned."""
        return outputs

    def _predict(self, observation: Any, deterministic: bool = True, action_masks: Tensor | None = None) -> Tensor:
        outputs = self(observation) if deterministic else exploring(self, observation)
        columns = best_actions(self.expected(outputs), action_masks)
        return columns + self._first_action if self._first_action else columns


class QNetwork(BaseQNetwork):
    """`forward` gives Q-values, [batch, action]. See `BaseQNetwork` for the other options.

    :param n_atoms: above 1, learn each return's distribution over this many values from `v_min` to `v_max`
        (Bellemare et al. 2017).
    :param n_signals: how many reward signals it has values for. `forward` gives their mean.
    """

    _row_wise = True
    _kept_arguments = (*BaseQNetwork._kept_arguments, "n_atoms", "v_min", "v_max")
    q_net: Any
    n_signals = 1

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        net_arch: list[int] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        *,
        dueling: bool = False,
        noisy: bool = False,
        layer_norm: bool = False,
        n_atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        n_signals: int = 1,
    ) -> None:
        if n_atoms < 1 or not v_min < v_max:
            raise ValueError(f"n_atoms must be positive and v_min below v_max, unlike {n_atoms}, {v_min} and {v_max}.")
        if n_atoms > 1 and n_signals > 1:
            raise ValueError("A categorical network has one distribution for each action, so n_signals must be 1.")
        parts = features_extractor, features_dim, net_arch, activation_fn, normalize_images
        super().__init__(observation_space, action_space, *parts, dueling, noisy, layer_norm)
        self.n_atoms, self.v_min, self.v_max, self.n_signals = n_atoms, v_min, v_max, n_signals
        self._add_streams("q_net", n_atoms * n_signals)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | signal_count(self.n_signals)

    def by_signal(self, obs: Any, noisy: bool = False) -> Tensor:
        """Each reward signal's Q-values, [signal, batch, action]."""
        return self._outputs(self.q_net, obs, noisy).transpose(0, 1)

    def support(self, like: Tensor) -> Tensor:
        """The return that each atom stands for."""
        steps = torch.arange(self.n_atoms, dtype=like.dtype, device=like.device)
        return self.v_min + steps * ((self.v_max - self.v_min) / (self.n_atoms - 1))

    def log_probs(self, obs: Any, noisy: bool = False) -> Tensor:
        """Each return's distribution, [batch, atom, action]."""
        return self._outputs(self.q_net, obs, noisy).log_softmax(1)

    def mean_of(self, log_probs: Tensor) -> Tensor:
        return (log_probs.exp() * self.support(log_probs).unsqueeze(1)).sum(1)

    def forward(self, obs: Any, *, noisy: bool = False) -> Tensor:
        if self.n_atoms > 1:
            return self.mean_of(self.log_probs(obs, noisy))
        if self.n_signals > 1:
            return self.by_signal(obs, noisy).mean(0)
        if self.dueling:
            return self._outputs(self.q_net, obs, noisy).squeeze(1)
        return run_layers(self.q_net, self.extract_features(obs, self.features_extractor), noisy)

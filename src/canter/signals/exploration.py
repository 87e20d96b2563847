"""The networks of the two signals that reward exploring."""

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.nets.mlagents import Body, linear
from canter.nets.mlagents.layers import swish_layers
from canter.signals.inputs import ActionCode, network_for
from canter.signals.records import SignalBatch, Statistic
from canter.signals.settings import RND, Curiosity

_MODEL_WIDTH = 256
_FORWARD_WEIGHT, _INVERSE_WEIGHT = 2.0, 8.0


class CuriosityNetworks(nn.Module):
    """Features are trained to tell which action was taken, and a forward model to foresee the next ones."""

    statistics = (
        Statistic("curiosity_forward_loss", "Losses/Curiosity Forward Loss"),
        Statistic("curiosity_inverse_loss", "Losses/Curiosity Inverse Loss"),
    )
    has_learned: Tensor

    def __init__(self, settings: Curiosity, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.code = code = ActionCode(action_space)
        self.body = Body(observation_space, **network_for(observation_space, settings.network_settings))
        width = self.body.output_size
        self.inverse_model = _model(2 * width, code.size)
        self.forward_model = _model(width + code.size, width)
        self.register_buffer("has_learned", torch.zeros(()))

    def _encode(self, batch: SignalBatch) -> tuple[Tensor, Tensor, Tensor]:
        return self.body(batch.observations)[0], self.code(batch.actions), self.body(batch.next_observations)[0]

    def _forward_error(self, before: Tensor, action: Tensor, after: Tensor) -> Tensor:
        """Pathak et al. 2017, eq. 5."""
        return 0.5 * (self.forward_model(torch.cat([before, action], 1)) - after).square().sum(1)

    def _inverse_error(self, before: Tensor, action: Tensor, after: Tensor) -> Tensor:
        """The squared error of the numbers, plus the cross-entropy of each choice."""
        guess, first = self.inverse_model(torch.cat([before, after], 1)), self.code.numbers
        errors = [(guess[:, :first] - action[:, :first]).square()] if first else []
        for options in self.code.branches:
            errors.append(-guess.narrow(1, first, options).log_softmax(1) * action.narrow(1, first, options))
            first += options
        return torch.cat(errors, 1).sum(1)

    def reward(self, batch: SignalBatch, strength: Tensor) -> Tensor:
        """Nothing until the first update, before which the error is that of the first weights."""
        return (self._forward_error(*self._encode(batch)) * strength).clamp(max=1) * self.has_learned

    def loss(self, batch: SignalBatch) -> tuple[Tensor, list[Tensor]]:
        encoded = self._encode(batch)
        forward, inverse = self._forward_error(*encoded).mean(), self._inverse_error(*encoded).mean()
        self.has_learned.fill_(1)
        return _FORWARD_WEIGHT * forward + _INVERSE_WEIGHT * inverse, [forward, inverse]


def _model(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(*swish_layers(inputs, _MODEL_WIDTH, 1), linear(_MODEL_WIDTH, outputs, init="xavier"))


class Distillation(nn.Module):
    """One network learns to copy a random one, and does so worst where it has seldom been."""

    statistics = (Statistic("rnd_loss", "Losses/RND Loss"),)

    def __init__(self, settings: RND, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        network = network_for(observation_space, settings.network_settings)
        self.target = Body(observation_space, **network).requires_grad_(False)
        self.predictor = Body(observation_space, **network)

    def _error(self, batch: SignalBatch) -> Tensor:
        return (self.predictor(batch.observations)[0] - self.target(batch.observations)[0]).square().sum(1)

    def reward(self, batch: SignalBatch, strength: Tensor) -> Tensor:
        return self._error(batch) * strength

    def loss(self, batch: SignalBatch) -> tuple[Tensor, list[Tensor]]:
        error = self._error(batch).mean()
        return error, [error]

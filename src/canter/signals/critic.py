"""A critic for the signals that a policy's own does not estimate, so that the policy may be of any kind."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.data.chunks import in_chunks
from canter.nets.mlagents import Body, linear
from canter.ops import optimizers
from canter.ops.dynamo import without_dynamo
from canter.ops.gradients import clipped_backward
from canter.ops.losses import value_error
from canter.replay.tree import leaves_of
from canter.signals.combined import CHUNK, minibatches
from canter.signals.inputs import network_for
from canter.signals.records import Trail

_NETWORK = {"normalize": True, "hidden_units": 64}


class SignalCritic(nn.Module):
    """From raw observations, a value for each of the signals in `names`."""

    def __init__(self, names: tuple[str, ...], observation_space: spaces.Space, device: torch.device) -> None:
        super().__init__()
        self.names = names
        self.body = Body(observation_space, **network_for(observation_space, _NETWORK))
        self.heads = linear(self.body.output_size, len(names), gain=0.01)  # weak signals would drown in a large one
        with without_dynamo():
            self.optimizer = torch.optim.Adam(self.to(device).parameters())

    def forward(self, observations: Any) -> Tensor:
        return self.heads(self.body(observations)[0])

    def _update(self, observations: Any, returns: Tensor, settings: Tensor) -> Tensor:
        loss = value_error(self(observations), returns).mean()
        clipped_backward(loss, self.optimizer, None, "signal_value_loss")
        optimizers.step(self.optimizer, settings, (optimizers.Switches(),))
        return loss.detach()

    def values_along(self, engine: Any, trail: Trail, device: torch.device, chunk: int = CHUNK) -> np.ndarray:
        """`[row, signal]`, for the trail's whole table."""
        step, count = engine.step("signal values", self.forward), len(leaves_of(trail.observations)[0])
        return np.concatenate([step(trail.seen(rows), device=device) for rows in in_chunks(count, chunk)])[:count]

    def fit(
        self, engine: Any, trail: Trail, returns: np.ndarray, epochs: int, batch_size: int, device: torch.device
    ) -> float:
        """Towards `returns`, which are `[step, signal]`. Returns the mean loss."""
        step = engine.step("signal value update", self._update, grad=True)
        settings = optimizers.read_settings(self.optimizer)
        batches = minibatches(engine.noise.generator, len(returns), epochs, batch_size)
        losses = [step(trail.seen(trail.rows[steps]), returns[steps], settings, device=device) for steps in batches]
        return float(np.mean(losses))

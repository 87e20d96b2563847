"""All of one model's signals: their rewards side by side, and one optimizer for their networks."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.data.chunks import in_chunks
from canter.demonstrations import DemonstrationError, as_demonstrations
from canter.nets.layers import weight_shapes
from canter.nets.mlagents import update_normalizers
from canter.ops import optimizers
from canter.ops.dynamo import without_dynamo
from canter.ops.gradients import clipped_backward
from canter.replay.step import CPU
from canter.signals.adversarial import Discriminator
from canter.signals.exploration import CuriosityNetworks, Distillation
from canter.signals.inputs import unit_actions
from canter.signals.records import SignalBatch, Statistic, Trail
from canter.signals.settings import Learned, Signal, as_data, as_signals

_NETWORKS: dict[str, Any] = {"curiosity": CuriosityNetworks, "rnd": Distillation, "gail": Discriminator}
CHUNK = 256
"""The most steps that one call rewards."""


class RewardSignals(nn.Module):
    """Wherever an array has a column for each signal, they are in the order of `names`.

    An `engine` is a model's `_runtime`.

    :ivar networks: those of each signal but the extrinsic one, by name.
    :ivar source: GAIL's `demo_path` as it was given. `settings` has it only if it is a path.
    :ivar endless: for each signal, whether its value goes on through the end of an episode.
    """

    _not_state = ("source",)
    strengths: Tensor

    def __init__(
        self,
        settings: Mapping[str, Signal],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device = CPU,
    ) -> None:
        super().__init__()
        self.settings, self.names = dict(as_signals(as_data(settings))), tuple(settings)
        self.source = getattr(settings.get("gail"), "demo_path", None)
        self._spaces = observation_space, action_space
        self.endless = np.array([signal.endless for signal in settings.values()])
        self.register_buffer("strengths", torch.tensor([each.strength for each in settings.values()]), False)
        networks: Any = nn.ModuleDict()
        self.networks = networks
        groups = []
        for name, signal in settings.items():
            if isinstance(signal, Learned):
                try:
                    self.networks[name] = network = _NETWORKS[name](signal, observation_space, action_space).to(device)
                except ValueError as error:
                    raise ValueError(f"In the network_settings of the reward signal {name}: {error}") from None
                trained = [each for each in network.parameters() if each.requires_grad]
                groups.append({"params": trained, "lr": signal.learning_rate})
        self.to(device)
        self.learns = bool(groups)
        with without_dynamo():
            self.optimizer: Any = torch.optim.Adam(groups) if groups else None
        self.statistics: tuple[Statistic, ...] = sum((each.statistics for each in networks.values()), ())

    def gammas(self, default: float) -> np.ndarray:
        return np.array([default if each.gamma is None else each.gamma for each in self.settings.values()], np.float32)

    def unit_actions(self, actions: Any) -> np.ndarray:
        """A batch of actions as the environment takes them, in the form of `SignalBatch.actions`."""
        return unit_actions(self._spaces[1], actions)

    def load_demonstrations(self, source: Any = None) -> None:
        """Has GAIL read `source` or else, unless it has some already, those that its settings name."""
        if "gail" not in self.networks or (source is None and self.networks["gail"].expert is not None):
            return
        if source is None and (source := self.source) is None:
            raise DemonstrationError(
                "GAIL has no demonstrations: a saved model keeps only their path, if they had one. Give them again, "
                "with model.signals.load_demonstrations(demonstrations), or in load(..., reward_signals=...)."
            )
        self.networks["gail"].imitate(as_demonstrations(source, *self._spaces))

    def take_over(self, other: "RewardSignals", with_optimizer: bool) -> list[str]:
        """Copies the networks of each signal that both have. Returns the names of those that do not fit."""
        unfit = []
        for name in [name for name in self.networks if name in other.networks]:
            own, theirs = self.networks[name], other.networks[name]
            if weight_shapes(own) != weight_shapes(theirs):
                unfit.append(name)
                continue
            own.load_state_dict(theirs.state_dict())
            for mine, old in zip(own.parameters(), theirs.parameters()):
                if with_optimizer and old in other.optimizer.state:
                    self.optimizer.state[mine] = copy.deepcopy(other.optimizer.state[old])
        return unfit

    # On tensors, within a step

    def rewards(self, batch: SignalBatch) -> Tensor:
        """`[batch, signal]`, each times its strength."""
        with torch.no_grad():
            columns = [
                batch.rewards.flatten() * strength
                if name == "extrinsic"
                else self.networks[name].reward(batch, strength)
                for name, strength in zip(self.names, self.strengths.unbind())
            ]
            return torch.stack(columns, 1)

    def update(self, batch: SignalBatch, settings: Tensor) -> Tensor:
        """One gradient step for each signal that learns. Returns the values of `statistics`.

        :param settings: what `ops.optimizers.read_settings` gives for `optimizer`.
        """
        results = [network.loss(batch) for network in self.networks.values()]
        total = torch.stack([loss for loss, _ in results]).sum()
        clipped_backward(total, self.optimizer, None, "reward signals' loss")
        optimizers.step(self.optimizer, settings, (optimizers.Switches(),) * len(results))
        return torch.stack([each.detach() for _, statistics in results for each in statistics])

    # On arrays

    def observe(self, observations: Any) -> None:
        """Adds new experience to the statistics of `normalize`. GAIL's are those of its demonstrations."""
        for name, network in self.networks.items():
            if name != "gail":
                update_normalizers(network, observations)

    def learn_from(self, engine: Any, batch: SignalBatch, device: torch.device) -> np.ndarray:
        step: replay.Step = engine.step("signal update", self.update, grad=True, noise=engine.noise)
        return step(batch, optimizers.read_settings(self.optimizer), device=device)

    def rewards_along(self, engine: Any, trail: Trail, device: torch.device, chunk: int = CHUNK) -> np.ndarray:
        """`[step, signal]`, by one program for any number of steps."""
        if not self.learns:
            return trail.rewards[:, None] * np.float32(self.settings["extrinsic"].strength)
        step, count = engine.step("signal rewards", self.rewards), len(trail.rows)
        return np.concatenate([step(trail.at(steps), device=device) for steps in in_chunks(count, chunk)])[:count]

    def fit(self, engine: Any, trail: Trail, epochs: int, batch_size: int, device: torch.device) -> np.ndarray | None:
        """Passes over the steps in shuffled minibatches. Returns the means of `statistics`, if anything learns."""
        if not self.learns:
            return None
        batches = minibatches(engine.noise.generator, len(trail.rows), epochs, batch_size)
        return np.mean([self.learn_from(engine, trail.at(steps), device) for steps in batches], 0)


def minibatches(generator: np.random.Generator, count: int, epochs: int, size: int) -> np.ndarray:
    """`[minibatch, size]`. Each epoch drops its remainder, or repeats steps if there are too few for one minibatch."""
    used = max(count - count % size, size)
    return np.concatenate([np.resize(generator.permutation(count), used) for _ in range(epochs)]).reshape(-1, size)

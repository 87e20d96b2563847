"""From an agent's sensors to the last hidden layer: an encoder for each, a Swish MLP, and perhaps an LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_flattened_obs_dim
from canter.envs.structure import describe, leaf_at, leaves
from canter.nets.extractors import BaseFeaturesExtractor
from canter.nets.memory import run_sequences
from canter.nets.mlagents import attention
from canter.nets.mlagents.images import SMALLEST_SIDES, ImageEncoder
from canter.nets.mlagents.layers import GoalLayer, RunningNormalizer, lstm, swish_layers
from canter.nets.preprocessing import encoding_of
from canter.ops.recurrence import State


class Encoder(BaseFeaturesExtractor):
    """A sensor is a leaf of the space. A Box with three axes is an image, channels first; the rest are vectors.

    :param extra_inputs: the width of what is given beside the observations, such as a Q network's actions.
    :param normalize: standardise vectors by the statistics that `update_normalizers` gathers.
    :param hidden_units: the width of the MLP's layers, and of each image's features.
    :param num_layers: of the MLP. As in ML-Agents, 0 gives one.
    :param vis_encode_type: "simple", "nature_cnn", "resnet", "match3" or "fully_connected".
    :param goal_conditioning_type: with "hyper", the goals also decide the weights of the MLP's last layer.
    :param goals: the places, among the sensors, of those that are goals.
    :param entity_lists: the places of those that are `[entity, size]`, padded with rows of zeros.
    """

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        extra_inputs: int = 0,
        *,
        normalize: bool = False,
        hidden_units: int = 128,
        num_layers: int = 2,
        vis_encode_type: str = "simple",
        goal_conditioning_type: str = "hyper",
        goals: Sequence[int] = (),
        entity_lists: Sequence[int] = (),
    ) -> None:
        _check_choice("vis_encode_type", vis_encode_type, list(SMALLEST_SIDES))
        _check_choice("goal_conditioning_type", goal_conditioning_type, ["hyper", "none"])
        if hidden_units < 1 or num_layers < 0:
            raise ValueError(f"A network cannot have hidden_units={hidden_units} and num_layers={num_layers}.")
        super().__init__(observation_space, hidden_units)
        sensors = leaves(observation_space)
        goals = sorted(set(goals)) if goal_conditioning_type == "hyper" else []
        _check_roles(sensors, goals, entity_lists)

        plain = [place for place in range(len(sensors)) if place not in entity_lists]
        self._paths = tuple(sensors[place][0] for place in plain)
        self._list_paths = tuple(sensors[place][0] for place in sorted(set(entity_lists)))
        self._goals = tuple(plain.index(place) for place in goals)
        self.sensors, widths = nn.ModuleList(), []
        for path, space in (sensors[place] for place in plain):
            if isinstance(space, spaces.Box) and len(space.shape) == 3:
                self.sensors.append(ImageEncoder(space.shape, vis_encode_type, hidden_units, describe(path)))
                widths.append(hidden_units)
            else:
                widths.append(int(get_flattened_obs_dim(space)))
                self.sensors.append(nn.Sequential(nn.Flatten(), *[RunningNormalizer(widths[-1])] * bool(normalize)))
        self.normalize = bool(normalize)

        shapes = [leaf_at(observation_space, path).shape for path in self._list_paths]
        self.attention = attention.EntityAttention(shapes, sum(widths)) if shapes else None
        width, ordinary = sum(widths) + attention.WIDTH * bool(shapes) + extra_inputs, max(num_layers, 1) - bool(goals)
        self.layers = swish_layers(width, hidden_units, ordinary)
        goal_size = sum(widths[place] for place in self._goals)
        self.goal_layer = GoalLayer(hidden_units if ordinary else width, hidden_units, goal_size) if goals else None

    def forward(self, observations: Any, extra: Tensor | None = None) -> Tensor:
        """From preprocessed observations, `[batch, hidden_units]`."""
        read = [sensor(leaf_at(observations, path)) for sensor, path in zip(self.sensors, self._paths)]
        parts = list(read)
        if self.attention is not None:
            lists = [leaf_at(observations, path) for path in self._list_paths]
            parts.append(self.attention(lists, _joined(read) if read else None))
        hidden = self.layers(_joined(parts if extra is None else [*parts, extra]))
        if self.goal_layer is None:
            return hidden
        return self.goal_layer(hidden, _joined([read[place] for place in self._goals]))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _check_choice(name: str, value: str, choices: list[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def _check_roles(sensors: list[Any], goals: Sequence[int], entity_lists: Sequence[int]) -> None:
    if not sensors:
        raise ValueError("A network needs at least one observation, and this space has none.")
    for place in (*goals, *entity_lists):
        if place not in range(len(sensors)):
            raise ValueError(f"goals and entity_lists number the {len(sensors)} sensors from 0, so not as {place!r}.")
    for place in entity_lists:
        path, space = sensors[place]
        if not (isinstance(space, spaces.Box) and len(space.shape) == 2):
            raise ValueError(f"A list of entities is a Box with two axes, and {describe(path)} is {space}.")
        if place in goals:
            raise ValueError(
                f"{describe(path)} is a list of entities, which cannot be a goal for goal_conditioning_type 'hyper'. "
                "Set that to 'none'."
            )


def update_normalizers(module: nn.Module, observations: Any) -> None:
    """Adds a batch of raw observations, as arrays, to the statistics of every `Encoder` within a module."""
    moments: dict[Any, tuple[int, np.ndarray, np.ndarray]] = {}
    updates: list[tuple[Any, Any]] = []
    for encoder in module.modules():
        if isinstance(encoder, Encoder) and encoder.normalize:
            for sensor, path in zip(encoder.sensors, encoder._paths):
                if isinstance(sensor, nn.Sequential) and len(batch := leaf_at(observations, path)):
                    if path not in moments:
                        moments[path] = _moments(batch, leaf_at(encoder._observation_space, path), path)
                    updates.append((sensor[1], moments[path]))
    for normalizer, of_batch in updates:
        normalizer.update(*of_batch)


def _moments(batch: np.ndarray, space: spaces.Space, path: Any) -> tuple[int, np.ndarray, np.ndarray]:
    if not isinstance(space, spaces.Box):
        batch = encoding_of(space, path).apply(torch.tensor(batch), False).numpy()
    rows = np.asarray(batch, np.float64).reshape(-1, get_flattened_obs_dim(space))
    with np.errstate(invalid="ignore", over="ignore"):
        mean = rows.mean(axis=0)
        variance = np.square(rows - mean).mean(axis=0)
    if not np.square(mean).max() + variance.max() < np.finfo(np.float32).max:
        raise ValueError(
            f"{describe(path)} holds NaN, infinity or numbers too large to normalise. Nothing was changed."
        )
    return len(rows), mean, variance


class Body(nn.Module):
    """An `Encoder`, with its arguments, that takes raw observations and may be followed by an LSTM.

    :param memory_size: of the LSTM's hidden and cell states together; 0 for no LSTM.
    """

    _row_wise = True

    def __init__(
        self, observation_space: spaces.Space, *, memory_size: int = 0, extra_inputs: int = 0, **network: Any
    ) -> None:
        super().__init__()
        self._encoding = encoding_of(observation_space)
        self.encoder = Encoder(observation_space, extra_inputs, **network)
        self.lstm = lstm(self.encoder.features_dim, memory_size) if memory_size else None
        self.memory_size = memory_size
        self.output_size = memory_size // 2 or self.encoder.features_dim

    def initial_state(self, rows: int) -> State:
        """The hidden and cell states, each `[1, rows, memory_size / 2]`, or nothing."""
        like = next(self.parameters())
        return tuple(like.new_zeros(1, rows, self.output_size) for _ in range(2 if self.memory_size else 0))

    def forward(
        self, obs: Any, state: State = (), episode_starts: Tensor | None = None, extra: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """`[batch, output_size]` and the next state. With memory, the batch is laid out as `run_sequences` says."""
        hidden = self.encoder(self._encoding.apply(obs, True), extra)
        if self.lstm is None:
            return hidden, ()
        starts = torch.zeros_like(hidden[:, 0], dtype=torch.int64) if episode_starts is None else episode_starts
        return run_sequences(hidden, state, starts, self.lstm)


def state_to_memory(state: Sequence[Any]) -> Any:
    """A state of arrays or tensors in one row for each agent: every layer's hidden state, and then the cells'."""
    rows = [part[layer] for part in state for layer in range(part.shape[0])]
    return torch.cat(rows, dim=1) if isinstance(rows[0], Tensor) else np.concatenate(rows, axis=1)


def memory_to_state(memory: Any, like: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """Undoes `state_to_memory`.

    :param like: a state with the same layers and widths. By default, that of one LSTM layer.
    """
    shapes = [(1, 0, memory.shape[1] // 2)] * 2 if like is None else [part.shape for part in like]
    stack: Any = torch.stack if isinstance(memory, Tensor) else np.stack
    parts, used = [], 0
    for layers, _, width in shapes:
        parts.append(stack([memory[:, used + layer * width : used + (layer + 1) * width] for layer in range(layers)]))
        used += layers * width
    return tuple(parts)

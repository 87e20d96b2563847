"""Any model in Unity's terms: sensors of floats, actions from -1 to 1 or numbered from 0, and one row of memory."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.envs.lookup import vec_layers
from canter.envs.masks import option_counts
from canter.envs.spaces import get_action_dim, is_image_space, is_image_space_channels_first
from canter.envs.structure import describe, leaf_at, leaves, nest
from canter.export.errors import ExportError
from canter.export.raw_space import moves_channels, raw_space
from canter.export.unity.contract import Interface, Shape
from canter.nets.actions import centre_and_radius
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.mlagents import memory_to_state, state_to_memory


class Sensor(NamedTuple):
    """One leaf of an observation space.

    :param space: the raw leaf, with its axes in the policy's order.
    :param is_pixels: the sensor's 1.0 is the leaf's 255.
    :param is_moved: the leaf has its channels last.
    """

    space: Any
    is_pixels: bool = False
    is_moved: bool = False

    @property
    def choices(self) -> list[int]:
        """The widths of the one-hot parts of a Discrete or MultiDiscrete leaf."""
        return [] if isinstance(self.space, spaces.Box | spaces.MultiBinary) else list(option_counts(self.space))

    @property
    def shape(self) -> Shape:
        shape = tuple(map(int, self.space.shape))
        if self.choices:
            return (sum(self.choices),)
        if self.is_moved:
            return shape[2], *shape[:2]
        return shape if 1 <= len(shape) <= 3 else (math.prod(shape),)

    def takes(self, shape: Shape) -> bool:
        """Whether `read` can use a sensor of this shape. A flattened image does not say where its channels are."""
        flat = () if is_image_space(self.space) else (math.prod(self.shape),)
        return shape in (self.shape, (1, *self.shape), flat)

    def read(self, values: np.ndarray) -> np.ndarray:
        """A batch of the leaf, from one of the sensor. That may also be uint8, with 255 for 1.0."""
        rows, space = len(values), self.space
        if self.choices:
            parts = np.split(values, np.cumsum(self.choices)[:-1], axis=1)
            return np.stack([part.argmax(1) for part in parts], axis=1).reshape(rows, *space.shape) + space.start
        if self.is_pixels != (values.dtype == np.uint8):
            values = values * np.float32(255) if self.is_pixels else values / np.float32(255)
        if self.is_moved:
            values = values.reshape(rows, *self.shape).transpose(0, 2, 3, 1)
        return values.reshape(rows, *space.shape)

    def write(self, values: np.ndarray) -> np.ndarray:
        """Undoes `read`."""
        if self.choices:
            columns = (values - self.space.start).reshape(len(values), -1).T
            values = np.hstack([column[:, None] == np.arange(size) for column, size in zip(columns, self.choices)])
        elif self.is_moved:
            values = values.transpose(0, 3, 1, 2)
        return (values / 255 if self.is_pixels else values).astype(np.float32).reshape(len(values), *self.shape)


def _sensor(raw: Any, seen: Any, is_first: bool) -> Sensor:
    """:param is_first: the environment says that its images have their channels first."""
    if not is_image_space(raw):
        is_bytes = isinstance(raw, spaces.Box) and raw.dtype == np.uint8
        return Sensor(raw, is_bytes and not raw.low.any() and bool((raw.high == 255).all()))
    # VecNormalize leaves an image as floats, which nothing then transposes.
    is_moved = not (is_first or is_image_space(seen) or moves_channels(raw, seen) or is_image_space_channels_first(raw))
    return Sensor(spaces.Box(0, 255, seen.shape, np.uint8), True, is_moved)


def samples(policy: Any) -> bool:
    """Whether it has a distribution over actions, and not only a best one."""
    return isinstance(policy, ActorCriticPolicy) or hasattr(policy, "heads")


class Translation:
    """A Box of actions stands for its bounds scaled to [-1, 1]. Boxes are joined in order, and so are the choices.

    :param normalization: a `VecNormalize` whose statistics to apply, or None.
    :param given: the space of raw observations, if it is not the usual one.
    """

    def __init__(self, model: Any, normalization: Any, given: spaces.Space | None = None) -> None:
        self.model, self.normalization = model, normalization
        seen = model.observation_space
        if given is None and model.env is None and normalization is None:
            given = seen  # a sensor's axes are the policy's, so there is nothing to guess
        raw = raw_space(model, normalization, given)
        is_first = model.env is not None and getattr(vec_layers(model.env)[-1], "channels_first", False)
        self.sensors = [_sensor(leaf, leaf_at(seen, path), is_first) for path, leaf in leaves(raw)]
        self._actions: list[tuple[Any, Any]] = leaves(model.action_space)
        boxes = [(path, leaf) for path, leaf in self._actions if isinstance(leaf, spaces.Box)]
        for path, box in boxes:
            if box.dtype.kind != "f" or not box.is_bounded():
                raise ExportError(
                    f"A brain's continuous actions are floats from -1 to 1, which cannot stand for "
                    f"{describe(path, 'action')}, {box}. Train on a Box of floats with finite bounds."
                )
        self._blank = model.policy.initial_state(1)
        self.interface = Interface(
            tuple(sensor.shape for sensor in self.sensors),
            sum(get_action_dim(box) for _, box in boxes),
            tuple(option_counts(model.action_space)),
            sum(part.numel() for part in self._blank),
        )

    def decide(
        self, sensors: Any, masks: np.ndarray | None, memory: np.ndarray | None, deterministic: bool
    ) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
        """By way of `predict`: the continuous actions, the discrete ones and the memory, each None if there is none."""
        model = self.model
        obs = nest(model.observation_space, [sensor.read(values) for sensor, values in zip(self.sensors, sensors)])
        options = {} if masks is None else {"action_masks": masks}
        if self._blank and memory is not None:
            options["state"] = memory_to_state(memory, self._blank)  # type: ignore[assignment]
        actions, state = model.predict(
            self.normalization.normalize_obs(obs) if self.normalization else obs,
            deterministic=deterministic or not samples(model.policy),
            **options,
        )
        continuous, discrete = [], []
        for path, leaf in self._actions:
            values = leaf_at(actions, path)
            if isinstance(leaf, spaces.Box):
                centre, radius = centre_and_radius(leaf)
                unit = ((values - centre) / np.where(radius > 0, radius, 1)).clip(-1, 1)
                continuous.append(unit.reshape(len(values), -1).astype(np.float32))
            else:
                discrete.append((values.astype(np.int64) - getattr(leaf, "start", 0)).reshape(len(values), -1))
        return (
            np.hstack(continuous) if continuous else None,
            np.hstack(discrete) if discrete else None,
            state_to_memory(state) if self._blank else None,
        )

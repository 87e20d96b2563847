"""Between one agent's Gymnasium spaces and a brain's sensors, actions and masks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.envs.brain_spec import Actions, BrainSpec, ObservationSpec, branch_starts
from canter.envs.masks import option_counts
from canter.envs.spaces import ARRAY_SPACES, is_image_space
from canter.envs.structure import Path, children, describe, is_nested, leaf_at, leaves, nest, stack
from canter.errors import RunError, shown

MASK = "action_mask"
SMALLEST_IMAGE = 20
"""What the default visual encoder needs. Anything smaller, such as a board, is better read as a vector."""


class _Sensor(NamedTuple):
    """:param axes: an image's, in the order that puts its channels first. None for a vector."""

    path: Path
    space: Any
    spec: ObservationSpec
    axes: tuple[int, ...] | None = None
    scale: float = 1.0


class Translator:
    """Each part of an observation is a sensor: an image, or else a vector, which is one-hot for a discrete part."""

    def __init__(self, observation_space: Any, action_space: Any, smallest_image: int = SMALLEST_IMAGE) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self._parts = [leaf for _, leaf in _usable(action_space, "action")]
        self._bounds = [_bounds(leaf) if isinstance(leaf, spaces.Box) else None for leaf in self._parts]
        self._is_nested = is_nested(action_space)
        self._mask_is_observed = isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces
        self._sensors = [
            _as_image(path, leaf, smallest_image) or _as_vector(path, leaf)
            for path, leaf in _usable(observation_space, "obs")
            if path[:1] != (MASK,)
        ]
        self.spec = BrainSpec(
            tuple(sensor.spec for sensor in self._sensors),
            sum(math.prod(leaf.shape) for leaf in self._parts if isinstance(leaf, spaces.Box)),
            tuple(option_counts(action_space)),
        )
        self._starts = branch_starts(self.spec.branches)

    def sensors(self, observation: Any, who: str) -> list[np.ndarray]:
        """New arrays, since an environment may write its next observation over this one."""
        arrays = []
        for sensor in self._sensors:
            path, leaf, spec, axes, _ = sensor
            value = _part(observation, path, who)
            if value.shape != leaf.shape and (axes or value.size != math.prod(leaf.shape)):
                raise RunError(f"{describe(path)} of {who} has shape {value.shape}, but its space has {leaf.shape}.")
            if axes:
                array = np.array(value.transpose(axes).reshape(spec.shape), spec.dtype, order="C")
            else:
                array = _numbers(value, sensor, who)
            if value.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) != array.size:
                raise RunError(f"{describe(path)} of {who} has a NaN or an infinity: {shown(value)}.")
            arrays.append(array)
        return arrays

    def mask(self, observation: Any, info: Any, who: str, given: Any = None) -> np.ndarray | None:
        """From `given`, or else the observation or the info. True where allowed."""
        if given is None and (self._mask_is_observed or isinstance(observation, dict)):
            given = observation.get(MASK)
        if given is None and info:
            given = info.get(MASK)
        if given is None or not self.spec.branches:
            return None
        mask, size = _flat_mask(given, self.action_space), sum(self.spec.branches)
        if mask.size != size:
            raise RunError(f"The action mask of {who} has {mask.size} entries, but its actions have {size} options.")
        if len(self._starts) > 1 or not np.count_nonzero(mask):
            allows = np.logical_or.reduceat(mask, self._starts)
            if not allows.all():
                raise RunError(
                    f"The action mask of {who} allows nothing in branch {allows.argmin()}. "
                    "Allow one option, if only to do nothing."
                )
        return mask

    def action(self, actions: Actions, row: int) -> Any:
        """One agent's, as its environment takes it."""
        continuous: Any = actions.continuous
        discrete: Any = actions.discrete
        parts: list[Any] = []
        number = branch = 0
        for leaf, bounds in zip(self._parts, self._bounds):
            size = math.prod(leaf.shape)
            if bounds is not None:
                middle, reach = bounds
                value = middle + reach * continuous[row, number : number + size].reshape(leaf.shape)
                value = np.minimum(np.maximum(value if leaf.dtype.kind == "f" else value.round(), leaf.low), leaf.high)
                parts.append(np.asarray(value, leaf.dtype))
                number += size
                continue
            if isinstance(leaf, spaces.Discrete):
                parts.append(int(discrete[row, branch]) + int(leaf.start))
            else:
                options = discrete[row, branch : branch + size].reshape(leaf.shape)
                parts.append((options + getattr(leaf, "start", 0)).astype(leaf.dtype))
            branch += size
        return nest(self.action_space, parts) if self._is_nested else parts[0]

    # Whole episodes, with a row for each step

    def sensor_rows(self, observations: Any) -> list[np.ndarray]:
        """What `sensors` gives for each of a batch of observations."""
        columns = []
        for sensor in self._sensors:
            values = np.asarray(leaf_at(observations, sensor.path))
            if sensor.axes:
                turned = values.transpose(0, *(axis + 1 for axis in sensor.axes))
                columns.append(np.ascontiguousarray(turned.reshape(-1, *sensor.spec.shape), sensor.spec.dtype))
            else:
                columns.append(np.array([_numbers(value, sensor, "a step") for value in values]))
        return columns

    def observation_rows(self, sensors: Sequence[np.ndarray], masks: np.ndarray | None) -> Any:
        """The inverse of `sensor_rows`."""
        parts = {sensor.path: _restored(values, sensor) for sensor, values in zip(self._sensors, sensors)}
        rows, found = len(sensors[0]), []
        for path, leaf in leaves(self.observation_space):
            if path not in parts:
                shape = (rows, *(leaf.shape or ()))
                if path != (MASK,) or math.prod(shape) != rows * sum(self.spec.branches):
                    raise RunError(f"{describe(path)} cannot be made from a brain's masks.")
                parts[path] = np.ones(shape, leaf.dtype) if masks is None else masks.reshape(shape)
            found.append(parts[path])
        return nest(self.observation_space, found)

    def action_rows(self, actions: Actions) -> Any:
        """What `action` gives for each row."""
        count = len(actions.discrete if actions.continuous is None else actions.continuous)  # type: ignore[arg-type]
        return stack(self.action_space, [self.action(actions, row) for row in range(count)])

    def brain_actions(self, actions: Any) -> Actions:
        """The inverse of `action_rows`. A number past a bound, which the environment would clip, is clipped."""
        numbers, choices = [], []
        for (path, leaf), bounds in zip(_usable(self.action_space, "action"), self._bounds):
            values = np.asarray(leaf_at(actions, path))
            if bounds is None:
                choices.append((values - getattr(leaf, "start", 0)).reshape(len(values), -1))
                continue
            scaled = (values.clip(leaf.low, leaf.high) - bounds[0]) / np.where(bounds[1] > 0, bounds[1], 1)
            if np.abs(scaled).max() > 1 + 1e-6:
                raise RunError(f"{describe(path, 'action')} has no bounds, and values past a brain's reach of 1.")
            numbers.append(scaled.reshape(len(values), -1))
        return Actions(
            np.concatenate(numbers, axis=1).astype(np.float32) if numbers else None,
            np.concatenate(choices, axis=1).astype(np.int64) if choices else None,
        )


def _usable(space: Any, root: str) -> list[tuple[Path, Any]]:
    for path, leaf in leaves(space):
        if not isinstance(leaf, ARRAY_SPACES):
            raise RunError(
                f"{describe(path, root)} is {shown(leaf)}. A brain takes Gymnasium's Box, Discrete, MultiDiscrete and "
                "MultiBinary, alone or inside Dict and Tuple."
            )
    return leaves(space)


def _has_pixels(leaf: Any) -> bool:
    is_bytes = isinstance(leaf, spaces.Box) and leaf.dtype == np.uint8
    return is_bytes and not leaf.low.any() and bool((leaf.high == 255).all())


def _as_image(path: Path, leaf: Any, smallest: int) -> _Sensor | None:
    shape, has_pixels = leaf.shape, _has_pixels(leaf)
    if not isinstance(leaf, spaces.Box) or len(shape) not in ((2, 3, 4) if has_pixels else (3,)):
        return None
    axes = list(range(len(shape)))
    if len(shape) > 2 and shape[-3] >= shape[-1]:  # channels last, perhaps in a stack of frames
        axes.insert(-3, axes[-1])
        del axes[-1]
    *planes, height, width = (shape[axis] for axis in axes)
    if min(height, width) < smallest:
        return None
    name = "/".join(map(str, path)) or "camera"
    spec = ObservationSpec((math.prod(planes), height, width), name, "uint8" if has_pixels else "float32")
    return _Sensor(path, leaf, spec, tuple(axes))


def _as_vector(path: Path, leaf: Any) -> _Sensor:
    spec = ObservationSpec((int(spaces.flatdim(leaf)),), "/".join(map(str, path)) or "vector")
    return _Sensor(path, leaf, spec, None, 1 / 255 if _has_pixels(leaf) else 1.0)


def _bounds(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """What 0 and a step of 1 stand for. Without two bounds, the step is 1 and -1 to 1 is moved inside the one."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    has_low, has_high = low > -1e30, high < 1e30
    start = np.where(has_low, low, np.where(has_high, high - 2, -1))
    reach = (np.where(has_high, high, start + 2) - start) / 2
    return start + reach, reach


def _part(observation: Any, path: Path, who: str) -> np.ndarray:
    try:
        part = np.asarray(leaf_at(observation, path))
    except (LookupError, TypeError, ValueError):
        part = np.asarray(None)
    if part.dtype.kind not in "fiub":
        raise RunError(f"{describe(path)} of {who} is missing or is not numbers, in {shown(observation)}.")
    return part


def _numbers(value: np.ndarray, sensor: _Sensor, who: str) -> np.ndarray:
    path, leaf, _, _, scale = sensor
    if type(leaf) is spaces.Box or not isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
        numbers = value.astype(np.float32).ravel()
        return numbers if scale == 1 else numbers * np.float32(scale)
    counts = option_counts(leaf)
    code, offset = np.zeros(sum(counts), np.float32), 0
    for option, start, count in zip(value.ravel().tolist(), np.ravel(leaf.start).tolist(), counts):
        if not 0 <= option - start < count:
            raise RunError(f"{describe(path)} of {who} is {value}, which is outside its space, {leaf}.")
        code[offset + int(option) - start] = 1
        offset += count
    return code


def _restored(values: np.ndarray, sensor: _Sensor) -> np.ndarray:
    path, leaf, _, axes, scale = sensor
    if axes:
        turned = values.reshape(-1, *(leaf.shape[axis] for axis in axes))
        return turned.transpose(0, *(axes.index(axis) + 1 for axis in range(len(axes))))
    if is_image_space(leaf) and leaf.shape[0] < min(leaf.shape[1:]):  # perhaps as the model has turned it
        raise RunError(
            f"{describe(path)} is a small image with its channels first, and the vector in its place does not tell "
            "the order of its pixels. Keep such demonstrations as a Minari dataset."
        )
    if not isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
        return (values if scale == 1 else np.rint(values / scale)).reshape(-1, *leaf.shape)
    codes = np.split(values, branch_starts(tuple(option_counts(leaf)))[1:], axis=1)
    if not all(((code == 1).sum(1) == 1).all() and ((code != 0).sum(1) == 1).all() for code in codes):
        raise RunError(f"{describe(path)} is {leaf}, and the sensor in its place is not one-hot.")
    options = np.stack([code.argmax(1) for code in codes], axis=1)
    return options.reshape(-1, *np.shape(leaf.start)) + leaf.start


def _flat_mask(given: Any, space: Any) -> np.ndarray:
    """A mask may be flat, or nested as the space is, with None for a part that allows everything."""
    if given is None:
        return np.ones(sum(option_counts(space)), bool)
    if isinstance(given, np.ndarray):
        return given.astype(bool).ravel()
    if isinstance(given, Mapping):
        parts = [_flat_mask(given.get(key), child) for key, child in children(space)]
    elif isinstance(given, (tuple, list)) and any(part is None or hasattr(part, "__len__") for part in given):
        inner = [child for _, child in children(space)] or [spaces.Discrete(count) for count in option_counts(space)]
        parts = [_flat_mask(part, inner[place] if place < len(inner) else None) for place, part in enumerate(given)]
    else:
        return np.array(given, bool).ravel()
    return np.concatenate(parts) if parts else np.zeros(0, bool)

"""How each part of an observation is stored: twice in plain arrays, once in one array, or frame by frame."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.data.memory import reserve
from canter.data.replay.following import FollowingRows
from canter.data.replay.frames import FrameStack, Stacks, make_stacks, pool_shape
from canter.data.replay.pool import Pool, spare_slots
from canter.envs.keyed import flat_key
from canter.envs.spaces import get_obs_shape
from canter.envs.structure import leaves

FrameStacks = int | tuple[int, int] | Mapping[Any, int | tuple[int, int]] | None
"""A number of frames or (frames, axis), for every image or, by key, for some parts of a Dict or Tuple."""


class Layout(NamedTuple):
    """The storage of one leaf of the observation space. `shape` is [time, env, ...]."""

    shape: tuple[int, ...]
    dtype: np.dtype
    stack: FrameStack | None
    once: bool

    def bytes_when_full(self) -> int:
        whole, slots = math.prod(self.shape) * self.dtype.itemsize, 4 * math.prod(self.shape[:2])
        if self.stack:
            return whole // self.stack.frames + 2 * self.stack.frames * slots
        return whole + slots if self.once else 2 * whole

    def allocate(self) -> tuple[Any, Any]:
        """The observations and the next observations."""
        shape, dtype, stack, once = self
        if stack:
            tables = np.zeros((*shape[:2], stack.frames), np.int32), np.zeros((*shape[:2], stack.frames), np.int32)
            return make_stacks(shape, dtype, stack, Pool(reserve(pool_shape(shape, dtype, stack), np.uint8)), tables)
        observations = reserve(shape, dtype)
        if not once:
            return observations, reserve(shape, dtype)
        steps, width = shape[0] * shape[1], math.prod(shape[2:]) * dtype.itemsize
        pool = Pool(reserve((1 + spare_slots(steps, width, steps), width), np.uint8))
        return observations, FollowingRows(observations, pool, np.zeros(shape[:2], np.int32))


def plan(space: spaces.Space, steps: tuple[int, int], once: bool, frame_stack: FrameStacks) -> list[Layout]:
    """A layout for each of `leaves(space)`."""
    parts: dict[Any, Any] = {flat_key(path): leaf for path, leaf in leaves(space)}
    if isinstance(frame_stack, Mapping):
        wanted = dict(frame_stack)
        if unknown := [key for key in wanted if key not in parts]:
            raise ValueError(f"frame_stack names {unknown}, but the observations have only {list(parts)}.")
    else:
        images = [key for key, leaf in parts.items() if key is None or len(leaf.shape) >= 3]
        if frame_stack and not images:
            raise ValueError(f"frame_stack={frame_stack} is for images, and {space} has none. Give it by key.")
        wanted = dict.fromkeys(images, frame_stack or 1)
    return [
        Layout(steps + get_obs_shape(leaf), np.dtype(leaf.dtype), _stack(wanted.get(key, 1), get_obs_shape(leaf)), once)
        for key, leaf in parts.items()
    ]


def ways_to_shrink(layouts: list[Layout]) -> str:
    """The options that would help, for the part of the observations that takes most."""
    shape, dtype, stack, once = max(layouts, key=Layout.bytes_when_full)
    ways, is_image = ["Lower buffer_size"], len(shape) >= 5
    if not (once or stack):
        ways.append("pass optimize_memory_usage=True, which halves it")
    if is_image and not stack:
        ways.append("for stacks of n frames pass replay_buffer_kwargs={'frame_stack': n}, which stores each once")
    if dtype.itemsize > (1 if is_image else 4):
        ways.append(f"give observations as {'uint8' if is_image else 'float32'} in place of {dtype}")
    return ", or ".join(ways)


def _stack(wanted: int | tuple[int, int], shape: tuple[int, ...]) -> FrameStack | None:
    channels_last = len(shape) == 3 and shape[-1] < shape[0]
    stack = FrameStack(*wanted) if isinstance(wanted, tuple | list) else FrameStack(wanted, -1 if channels_last else 0)
    if stack.frames == 1:
        return None
    stack.split(shape)
    return stack


def store(
    row: int, has_previous: bool, once: bool, space: Any, rows: Any, next_rows: Any, obs: Any, after: Any
) -> None:
    """Writes one leaf of a step."""
    if not space.shape:
        obs, after = np.reshape(obs, rows.shape[1:]), np.reshape(after, rows.shape[1:])
    if type(next_rows) is np.ndarray:
        rows[row] = obs
        next_rows[row] = after
    elif type(next_rows) is FollowingRows:
        next_rows.observations = rows  # the user may have replaced it
        next_rows.add(row, obs, after, has_previous)
        return
    else:
        _put(rows, row, obs)
        _put(next_rows, row, after)
    if once:  # so that code which looks for the next observation in the following row finds it, whatever the layout
        _put(rows, (row + 1) % len(rows), after)


def _put(rows: Any, row: int, values: Any) -> None:
    if type(rows) is Stacks:  # an assignment would count as an edit, after which a checkpoint reads all frames
        rows.write(row, rows.as_row(values))
    else:
        rows[row] = values

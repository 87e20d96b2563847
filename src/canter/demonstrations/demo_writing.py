"""Writing Unity's `.demo` files.

ML-Agents pairs each record's observation and action with the next record's reward and done flag, across endings too.
So an ending shares its record with the next episode's first decision, and that reader gets our steps and no others.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.demo_reading import HEADER_BYTES, LAST_OBSERVATION
from canter.demonstrations.episodes import Episode
from canter.demonstrations.fitting import brain_actions, spec_of
from canter.envs.brain_spec import BrainSpec
from canter.envs.unity_protocol import wire
from canter.log.optional import require
from canter.store.atomic import atomic_write

_VERSION, _AGENT = 1, 1
_LONGEST_NAME = 16
_PROPERTIES = {1: (1,), 2: (4, 1), 3: (1, 2, 2)}
"""By the number of axes: a vector, a list of entities, and an image with its channels first."""


def write_demo(demonstrations: Demonstrations, path: Path, brain_name: str | None = None) -> None:
    demos = demonstrations.fitted_to_brain()
    spec = spec_of(demos.observation_space, demos.action_space)
    with atomic_write(path) as file:
        file.write(_header(demos, path.stem))
        _write(file, _parameters(spec, brain_name or path.stem))
        for record in _records(spec, demos.episodes):
            _write(file, record)


def _write(file: BinaryIO, message: bytes) -> None:
    file.write(wire.varint(len(message)) + message)


def _real(number: int, value: float) -> bytes:
    return wire.varint(number << 3 | wire.FIXED32) + struct.pack("<f", value)


def _integers(number: int, values: object) -> bytes:
    packed = b"".join(map(wire.varint, np.ravel(values).astype(int).tolist()))  # type: ignore[call-overload]
    return wire.sized(number, packed) if packed else b""


def _header(demos: Demonstrations, name: str) -> bytes:
    counts = wire.integer(3, demos.n_steps + 1) + wire.integer(4, demos.n_episodes)
    rest = counts + _real(5, float(np.float32(demos.returns.mean())))
    room = min(_LONGEST_NAME, HEADER_BYTES - 5 - len(rest))
    short = name.encode(errors="replace")[:room].decode(errors="ignore").encode()
    meta = wire.integer(1, _VERSION) + wire.sized(2, short) + rest
    return (wire.varint(len(meta)) + meta).ljust(HEADER_BYTES, b"\0")


def _parameters(spec: BrainSpec, name: str) -> bytes:
    legacy = b""
    if not (spec.continuous and spec.branches):
        legacy = _integers(3, spec.branches or spec.continuous) + wire.integer(6, int(not spec.branches))
    actions = wire.integer(1, spec.continuous) + wire.integer(2, len(spec.branches)) + _integers(3, spec.branches)
    return legacy + wire.sized(7, name.encode(errors="replace")) + wire.sized(9, actions)


def _records(spec: BrainSpec, episodes: tuple[Episode, ...]) -> Iterator[bytes]:
    outcome = ending = last = b""
    agent = wire.integer(10, _AGENT)
    for episode in episodes:
        continuous, discrete, _ = brain_actions(spec, episode.actions)
        for step, reward in enumerate(episode.rewards.tolist()):
            mask = b"" if episode.action_masks is None else _integers(11, ~episode.action_masks[step])
            numbers = b"" if continuous is None else continuous[step].astype("<f4").tobytes()
            choices = np.zeros(0) if discrete is None else discrete[step]
            action = wire.sized(1, numbers + choices.astype("<f4").tobytes())
            action += (wire.sized(6, numbers) if numbers else b"") + _integers(7, choices)
            yield wire.sized(1, outcome + agent + mask + _observations(episode, step)) + wire.sized(2, action) + ending
            outcome, ending = _real(7, reward), b""
        outcome += wire.integer(8, 1) + wire.integer(9, int(not episode.terminated))
        last = _observations(episode, -1)
        ending = wire.sized(LAST_OBSERVATION, last)
    yield wire.sized(1, outcome + agent + last) + ending


def _observations(episode: Episode, step: int) -> bytes:
    sensors = episode.observations if isinstance(episode.observations, tuple) else (episode.observations,)
    return b"".join(wire.sized(13, _observation(values[step])) for values in sensors)


def _observation(values: np.ndarray) -> bytes:
    if values.dtype == np.uint8:
        mapping = [*range(len(values)), *[-1] * (-len(values) % 3)]
        content = wire.integer(2, 1) + wire.sized(3, _pngs(values)) + _integers(5, mapping)
    else:
        content = wire.sized(4, wire.sized(1, values.astype("<f4").tobytes()))
    return _integers(1, values.shape) + content + _integers(6, _PROPERTIES[values.ndim])


def _pngs(image: np.ndarray) -> bytes:
    """Three channels to a file, back to back."""
    pillow = require("PIL.Image", "unity", purpose="images in .demo files")
    planes = np.concatenate([image, np.zeros((-len(image) % 3, *image.shape[1:]), np.uint8)])
    files = io.BytesIO()
    for start in range(0, len(planes), 3):
        one = io.BytesIO()
        pillow.fromarray(np.ascontiguousarray(planes[start : start + 3].transpose(1, 2, 0))).save(one, "PNG")
        files.write(one.getvalue())
    return files.getvalue()

"""Demonstrations with every awkward kind of space, and `.demo` files put together by hand."""

import struct

import numpy as np
from gymnasium import spaces

from canter.demonstrations import Demonstrations, Episode
from canter.envs.structure import stack
from canter.envs.unity_protocol.wire import integer, sized, varint

SEEN = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 36, 4), np.uint8),
    cell=spaces.Discrete(3, start=2),
    parts=spaces.Tuple([spaces.Box(-5, 5, (2, 2)), spaces.MultiDiscrete([2, 3])]),
)
DONE = spaces.Dict(gear=spaces.Discrete(3, start=-1), push=spaces.Box(0, 4, (2,)))


def drawn(seen=SEEN, done=DONE, lengths=(3, 1, 2)):
    seen.seed(0), done.seed(0)
    episodes = [
        Episode(
            stack(seen, [seen.sample() for _ in range(length + 1)]),
            stack(done, [done.sample() for _ in range(length)]),
            np.arange(length) + index / 2,
            terminated=index != 1,
        )
        for index, length in enumerate(lengths)
    ]
    return Demonstrations(seen, done, episodes)


def tiny():
    """What the stored samples hold."""
    masks = [[True, True, False], [False, True, True]]
    episodes = [
        Episode([[0], [1], [2]], [1, 2], [0.5, 1], True, masks),
        Episode([[7], [8]], [0], [-1], False, [[1, 0, 1]]),
    ]
    return Demonstrations(spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(3), episodes)


def floats(*values):
    return struct.pack(f"<{len(values)}f", *values)


def row(seen, action, reward=0.0, done=False, agent=1, forbidden=(), cut=False):
    """A record with the legacy action field, for one number and a branch of 3."""
    info = b"\x3d" + floats(reward) + integer(8, done) + integer(9, cut) + integer(10, agent)
    info += sized(11, bytes(forbidden)) if forbidden else b""
    info += sized(13, sized(1, b"\1") + sized(4, sized(1, floats(seen))))
    return sized(1, info) + (b"" if action is None else sized(2, sized(1, floats(action))))


def demo_file(path, rows, trailer=False, count=None):
    meta = integer(1, 1) + sized(2, b"hand") + integer(3, len(rows) if count is None else count)
    messages = [sized(3, b"\3") + sized(7, b"Hand"), *rows]
    body = b"".join(varint(len(message)) + message for message in messages)
    path.write_bytes((varint(len(meta)) + meta).ljust(33, b"\0") + body + meta * trailer)
    return path

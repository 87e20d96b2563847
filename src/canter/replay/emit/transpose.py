"""Transposition in registers, as packs a layer's weights."""

from __future__ import annotations

from collections.abc import Callable

from canter.replay.emit.ir import Value

BLOCK = 4


def transposed(load: Callable[[int], Value], lanes: int) -> list[Value]:
    """Four vectors of `lanes`, a multiple of four, from that many vectors of four: `load(n)` supplies lane `n`."""
    strips = []
    for first in range(BLOCK):
        parts = [load(lane) for lane in range(first, lanes, BLOCK)]
        code = parts[0].code
        while len(parts) > 1:
            parts = [code.shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2])]
        strips += parts

    def mix(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
        """The same shuffle within each group of four lanes, which is one instruction."""
        groups = range(0, lanes, BLOCK)
        return a.code.shuffle(
            a, b, [group + pick % BLOCK + pick // BLOCK * lanes for group in groups for pick in picks]
        )

    rows = []
    for interleave in [(0, 4, 1, 5), (2, 6, 3, 7)]:
        left, right = mix(strips[0], strips[1], interleave), mix(strips[2], strips[3], interleave)
        rows += [mix(left, right, picks) for picks in [(0, 1, 4, 5), (2, 3, 6, 7)]]
    return rows

"""Transposition in registers, as packs a layer's weights, or adds up many vectors at once."""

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


def totals_of(vectors: list[Value]) -> Value:
    """Lane `n` is the sum of the lanes of `vectors[n]`. Each round adds neighbours and halves the number of vectors.

    The first rounds stay within 16 bytes, and the others move 16 bytes as one: each shuffle is then one instruction.
    """
    code, lanes, group = vectors[0].code, vectors[0].lanes, 16 // vectors[0].dtype.itemsize
    for unit, span in [(1, group), (group, lanes)]:
        evens = [
            start + side + first + lane
            for start in range(0, lanes, span)
            for side in (0, lanes)
            for first in range(0, span, 2 * unit)
            for lane in range(unit)
        ]
        odds = [pick + unit for pick in evens]
        for _ in range((span // unit).bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
            vectors = [code.shuffle(a, b, evens) + code.shuffle(a, b, odds) for a, b in pairs]
    return vectors[0]

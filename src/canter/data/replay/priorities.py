"""Proportional prioritised replay (Schaul et al. 2016), on binary trees of sums and of minima.

Node 1 is the root, and the children of node `n` are `2n` and `2n + 1`. A node is always computed afresh from its
children, so rounding errors cannot build up. A leaf holds a priority raised to alpha, or 0 if it may not be drawn.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter import replay

_FEW = 12
"""Up to this many nodes, a Python loop is quicker than calls into NumPy."""


class Priorities:
    """The trees, and what Python does to them as steps come and go. `sums[0]` is the highest leaf there has been."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.first_leaf = 1 << max((count - 1).bit_length(), 1)
        self.sums = np.zeros(2 * self.first_leaf)
        self.minima = np.full(2 * self.first_leaf, math.inf)
        self.sums[0] = 1

    @property
    def leaves(self) -> np.ndarray:
        """A view. After changing it, call `refresh`."""
        return self.sums[self.first_leaf : self.first_leaf + self.count]

    def assign(self, start: int, stop: int, value: float) -> None:
        self.sums[self.first_leaf + start : self.first_leaf + stop] = value
        self.refresh(start, stop)

    def refresh(self, start: int, stop: int) -> None:
        """Brings up to date all that depends on these leaves."""
        if start >= stop:
            return
        low, high = self.first_leaf + start, self.first_leaf + stop - 1
        sums: Any = self.sums.data  # a memoryview reads single numbers several times faster than an array does
        minima: Any = self.minima.data
        if stop - start <= _FEW:
            for node in range(low, high + 1):
                minima[node] = sums[node] or math.inf
        else:
            self.minima[low : high + 1] = np.where(self.sums[low : high + 1], self.sums[low : high + 1], math.inf)
        while high - low > _FEW:
            low, high = low // 2, high // 2
            for tree, combine in ((self.sums, np.add), (self.minima, np.minimum)):
                children = tree[2 * low : 2 * high + 2]
                tree[low : high + 1] = combine(children[::2], children[1::2])
        while low > 1:
            low, high = low // 2, high // 2
            node = low
            while node <= high:
                left = 2 * node
                sums[node] = sums[left] + sums[left + 1]
                a, b = minima[left], minima[left + 1]
                minima[node] = a if a < b else b
                node += 1

    def tensors(self) -> "PriorityTrees":
        return PriorityTrees(torch.from_numpy(self.sums), torch.from_numpy(self.minima), self.first_leaf, self.count)


@dataclass(frozen=True, eq=False)
class PriorityTrees:
    """Tensors on the memory of a `Priorities`, and what a step does to them."""

    sums: Tensor
    minima: Tensor
    first_leaf: int
    count: int

    def _levels(self) -> Tensor:
        return self.sums.new_zeros(self.first_leaf.bit_length() - 1)

    def draw(self, uniforms: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """A leaf from each of `len(uniforms)` equal shares of the total (appendix B.2.1), and its weight [batch, 1].

        The weight is (N P(i))^-beta over the largest such in the buffer (section 3.4).
        """
        total, size = self.sums[1], len(uniforms)
        replay.require(total > 0, ValueError, "The replay buffer has nothing to sample yet.")
        order = torch.arange(size, device=uniforms.device)

        def descend(carry: tuple[Tensor, Tensor], _: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
            node, mass = carry
            left, right = self.sums.index_select(0, 2 * node), self.sums.index_select(0, 2 * node + 1)
            goes_right = (mass >= left) & (right > 0)  # rounding must never lead to an empty leaf
            return (2 * node + goes_right, torch.where(goes_right, mass - left, mass)), None

        start = torch.ones_like(order), (order + uniforms) / size * total
        (node, _), _ = replay.scan(descend, start, self._levels())
        weights = _power(self.minima[1] / self.sums.index_select(0, node), beta)
        leaves = (node - self.first_leaf).clamp(min=0)  # a recording runs one level only, and goes on with that node
        return leaves, weights.float()[:, None]

    def update(self, indices: Tensor, errors: Tensor, alpha: Tensor, eps: Tensor) -> None:
        """Of several errors for one leaf the last counts. A leaf that may not be drawn stays so."""
        indices, errors = indices.flatten(), errors.detach().flatten().double()
        priorities = _power(errors.abs() + eps, alpha).clamp(min=1e-300)
        usable = (errors.abs() < math.inf) & (priorities < 1e290)
        replay.require(usable, ValueError, "A priority is NaN or infinite; none was changed. Has the loss diverged?")
        sums, minima = (tree.narrow(0, self.first_leaf, self.count) for tree in (self.sums, self.minima))
        priorities = torch.where(sums.index_select(0, indices) > 0, priorities, 0)
        sums.index_copy_(0, indices, priorities)
        stored = sums.index_select(0, indices)
        minima.index_copy_(0, indices, torch.where(stored > 0, stored, math.inf))
        self.sums[0].copy_(torch.maximum(self.sums[0], stored.max()))

        def ascend(node: Tensor, _: Tensor) -> tuple[Tensor, None]:
            parent = (node.double() * 0.5).long()  # integer division has no native form
            left, right = 2 * parent, 2 * parent + 1
            total = self.sums.index_select(0, left) + self.sums.index_select(0, right)
            least = torch.minimum(self.minima.index_select(0, left), self.minima.index_select(0, right))
            self.sums.index_copy_(0, parent, total)
            self.minima.index_copy_(0, parent, least)
            return parent, None

        replay.scan(ascend, indices + self.first_leaf, self._levels())


def _power(positive: Tensor, exponent: Tensor) -> Tensor:
    return (positive.log() * exponent).exp()

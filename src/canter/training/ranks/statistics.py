"""Running statistics and episodes, which each rank adds to during a rollout, and which all then have in common."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.normalize_variants import tracked
from canter.nets.mlagents.layers import RunningNormalizer


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray
    samples: float

    @classmethod
    def of(cls, mean: Any, variance: Any, samples: Any) -> "Moments":
        return cls(np.array(mean, np.float64), np.array(variance, np.float64), float(samples))


Growth = tuple[Moments, Moments]
"""As they were when the ranks last met, and as they are."""


class _Held(NamedTuple):
    owner: Any
    moments: Moments
    put: Callable[[Moments], None]


def pooled(growths: Sequence[Growth]) -> Moments:
    """Rank 0's, with the samples that each other rank has added to its own (Chan et al. 1979, with negative counts)."""
    terms = [growths[0][1]]
    for before, now in growths[1:]:
        if now.samples > before.samples:
            terms += [now, before._replace(samples=-before.samples)]
    if len(terms) == 1:
        return terms[0]
    total, origin = sum(term.samples for term in terms), terms[0].mean
    mean = origin + sum((term.mean - origin) * term.samples for term in terms) / total
    variance = sum((term.variance + (term.mean - mean) ** 2) * term.samples for term in terms) / total
    return Moments(mean, np.maximum(variance, 0.0), total)


class Statistics:
    """Those of `VecNormalize`, of networks that normalise their inputs, and of PPO's `return_scaling`."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._marked: dict[int, _Held] = {}

    def mark(self, only_new: bool = False) -> None:
        """What is added from now on is this rank's own."""
        present = {id(held.owner): held for held in self._held()}
        self._marked = present | self._marked if only_new else present

    def growths(self) -> list[Growth]:
        return [(self._marked.get(id(held.owner), held).moments, held.moments) for held in self._held()]

    def pool(self, of_ranks: Sequence[list[Growth]]) -> None:
        for held, growths in zip(self._held(), zip(*of_ranks)):
            held.put(pooled(growths))
        self.mark()

    def _held(self) -> list[_Held]:
        model, found = self._model, []
        for layer in vec_layers(model.env):
            if is_kind(layer, VecNormalize):
                for each in (*(stats for _, stats in tracked(layer)), layer.ret_rms):
                    found.append(_Held(each, Moments.of(each.mean, each.var, each.count), partial(_put_running, each)))
        for module in model.policy.modules():
            if isinstance(module, RunningNormalizer):
                moments = Moments.of(*(part.numpy(force=True) for part in (module.mean, module.variance, module.count)))
                found.append(_Held(module, moments, partial(_put_buffers, module)))
        if getattr(model, "return_scaling", False):
            found.append(_Held(model, Moments.of(*model._return_moments), partial(_put_returns, model)))
        return found


def _put_running(stats: Any, moments: Moments) -> None:
    stats.mean, stats.var, stats.count = moments.mean[()], moments.variance[()], moments.samples


def _put_buffers(module: RunningNormalizer, moments: Moments) -> None:
    for buffer, value in zip((module.mean, module.variance, module.count), moments):
        buffer.copy_(torch.from_numpy(np.array(value)))


def _put_returns(model: Any, moments: Moments) -> None:
    vars(model)["_return_moments"] = float(moments.mean), float(moments.variance), moments.samples


class Window:
    """One of the model's windows of the latest episodes, as a rollout begins."""

    def __init__(self, entries: deque[Any]) -> None:
        if entries and not isinstance(entries[-1], dict):  # True is one object, and the last entry is found by identity
            entries[-1] = np.float64(entries[-1])
        self._earlier = list(entries)

    def news(self, entries: deque[Any]) -> list[Any]:
        found = []
        for entry in reversed(entries):
            if self._earlier and entry is self._earlier[-1]:
                break
            found.append(entry)
        return found[::-1]

    def pool(self, entries: deque[Any], of_ranks: Sequence[list[Any]]) -> None:
        """Each rank's are spread evenly among the others', so that a window which overflows favours none."""
        placed = [((place + 1) / len(news), entry) for news in of_ranks for place, entry in enumerate(news)]
        entries.clear()
        entries.extend([*self._earlier, *(entry for _, entry in sorted(placed, key=lambda pair: pair[0]))])

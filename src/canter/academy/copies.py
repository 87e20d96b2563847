"""Several copies of a Python world as one, which is what `--num-envs` gives."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.academy.records import Actions, BrainRecord, BrainSpec, Records
from canter.academy.samplers import Sampler
from canter.academy.world import Stat, World
from canter.experiment.errors import RunError

_SAMPLER_STRIDE = 10_007
"""Between the seeds of one sampler in two copies. Those of a run's samplers are consecutive."""


class Copies(World):
    """They step in turn, in this process, and a brain decides for all at once. Agent `i` of copy `k` is `i * n + k`."""

    def __init__(self, worlds: Sequence[World]) -> None:
        self.worlds = list(worlds)
        self._asked: list[dict[str, slice]] = []
        self._specs: dict[str, BrainSpec] = {}
        self._controlled: dict[str, bool] = {}

    @property
    def specs(self) -> Mapping[str, BrainSpec]:
        for world in self.worlds:
            for name, spec in world.specs.items():
                if self._specs.setdefault(name, spec) != spec:
                    raise RunError(f"The copies differ in the brain {name}: {self._specs[name]}, and {spec}.")
        return self._specs

    def is_controlled(self, brain: str) -> bool:
        if brain not in self._controlled:
            self._controlled[brain] = next(each for each in self.worlds if brain in each.specs).is_controlled(brain)
        return self._controlled[brain]

    def reset(self, *, seed: int | None = None, parameters: Mapping[str, Sampler | float] | None = None) -> Records:
        return self._joined(
            [
                world.reset(seed=None if seed is None else seed + k, parameters=_of_copy(parameters or {}, k))
                for k, world in enumerate(self.worlds)
            ]
        )

    def step(self, actions: Mapping[str, Actions]) -> Records:
        def share(name: str, rows: slice) -> Actions:
            return Actions(*(None if part is None else part[rows] for part in actions[name]))  # type: ignore[arg-type]

        return self._joined(
            [
                world.step({name: share(name, rows) for name, rows in asked.items() if name in actions})
                for world, asked in zip(self.worlds, self._asked)
            ]
        )

    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        for k, world in enumerate(self.worlds):
            world.set_parameters(_of_copy(parameters, k))

    def take_stats(self) -> list[Stat]:
        return [stat for world in self.worlds for stat in world.take_stats()]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for world in self.worlds:
                stack.callback(world.close)

    def _joined(self, all_records: list[Records]) -> Records:
        count, joined = len(self.worlds), {}
        self._asked = [{} for _ in self.worlds]
        for name in dict.fromkeys(name for records in all_records for name in records):
            parts = {k: records[name] for k, records in enumerate(all_records) if name in records}
            first = 0
            for k, record in parts.items():
                if rows := len(record.decisions.ids):
                    self._asked[k][name], first = slice(first, first + rows), first + rows
            joined[name] = BrainRecord(
                _stacked({k: record.decisions for k, record in parts.items()}, count),
                _stacked({k: record.endings for k, record in parts.items()}, count),
                tuple(agent * count + k for k, record in parts.items() for agent in record.lost),
            )
        return joined


def _of_copy(parameters: Mapping[str, Sampler | float], k: int) -> dict[str, Sampler | float]:
    def own(value: Any) -> Any:
        is_seeded = getattr(value, "seed", -1) >= 0
        return dataclasses.replace(value, seed=value.seed + k * _SAMPLER_STRIDE) if is_seeded else value

    return {name: own(value) for name, value in parameters.items()}


def _stacked(by_copy: dict[int, Any], count: int) -> Any:
    """Of `Decisions` or of `Endings`."""
    parts = {k: part for k, part in by_copy.items() if len(part.ids)}
    if not parts:
        return next(iter(by_copy.values()))
    sizes, first = [len(part.ids) for part in parts.values()], next(iter(parts.values()))
    copy = np.repeat(list(parts), sizes)
    columns = {name: _column(name, column, sizes) for name, column in zip(first._fields, zip(*parts.values()))}
    columns["ids"] = columns["ids"] * count + copy
    if (groups := columns["groups"]) is not None:
        columns["groups"] = np.where(groups == 0, 0, groups * count + copy)
    return type(first)(**columns)


def _column(name: str, parts: tuple[Any, ...], sizes: list[int]) -> Any:
    """A part that is None stands for the column's default."""
    known = next((part for part in parts if part is not None), None)
    if known is None:
        return None
    if name == "observations":
        return tuple(map(np.concatenate, zip(*parts)))
    if name == "actions":
        given = zip(*(part or Actions() for part in parts))
        return Actions(*(_column(field, column, sizes) for field, column in zip(Actions._fields, given)))
    if name == "texts":
        return tuple(text for part, size in zip(parts, sizes) for text in part or ("",) * size)
    return np.concatenate(
        [
            np.full((size, *known.shape[1:]), name == "masks", known.dtype) if part is None else part
            for part, size in zip(parts, sizes)
        ]
    )

"""Checking the actions that answer a world's decisions, and drawing some at random."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.academy.records import Actions, BrainSpec, Decisions
from canter.envs.brain_spec import branch_starts as branch_starts
from canter.envs.brain_spec import random_options
from canter.experiment.errors import RunError, described, shown, suggestion

_LARGEST = 1.1
"""Up to here a number has overshot, and is clipped. One beyond is on another scale, which clipping would hide."""


def checked_answers(given: Any, asked: Mapping[str, Decisions], specs: Mapping[str, BrainSpec]) -> dict[str, Actions]:
    """The argument of `step` as new arrays, or an error before anything has been changed.

    :param asked: the decisions of each controlled brain that has any.
    """
    if given is None:
        given = {}
    elif not isinstance(given, (dict, Mapping)):
        if len(asked) != 1:
            raise RunError(f"step takes a dict of actions by brain. Those that wait: {', '.join(asked) or 'none'}.")
        given = dict.fromkeys(asked, given)
    if given.keys() != asked.keys():
        given = {getattr(key, "name", key): value for key, value in given.items()}
        _check_names(given, asked, specs)
    return {name: checked_actions(given[name], decisions, specs[name], name) for name, decisions in asked.items()}


def _check_names(given: Mapping[Any, Any], asked: Mapping[str, Decisions], specs: Mapping[str, BrainSpec]) -> None:
    for name, actions in given.items():
        if name not in specs:
            raise RunError(
                f"step got actions for {shown(name)}, which is no brain here. {suggestion(str(name), specs)}"
            )
        parts = actions if isinstance(actions, Actions) else [actions]
        if name not in asked and any(part is not None and np.size(part) for part in parts):
            raise RunError(f"step got actions for {name}, which is only watched or has no agent waiting for one.")
    for name, decisions in asked.items():
        if name not in given:
            raise RunError(f"step got no actions for {name}, which has {len(decisions.ids)} waiting.")


def checked_actions(given: Any, decisions: Decisions, spec: BrainSpec, brain: str) -> Actions:
    """One brain's actions, as new arrays. A brain with one kind of action may be given just that array."""
    if not isinstance(given, Actions):
        if spec.continuous and spec.branches:
            raise RunError(f"{brain} has actions of both kinds, so give it Actions(continuous, discrete).")
        given = Actions(None, given) if spec.branches else Actions(given)
    ids = decisions.ids
    continuous = _table(given.continuous, len(ids), spec.continuous, "continuous", brain)
    if continuous is not None:
        continuous = continuous.astype(np.float32)
        if continuous.size and not np.abs(continuous).max() <= 1:
            for row, column in np.argwhere(~(np.abs(continuous) <= _LARGEST)):
                raise RunError(
                    f"Agent {ids[row]} of {brain} got {continuous[row, column]:g} as continuous action {column}, "
                    "which must be from -1 to 1. Scale it, or use np.clip(action, -1, 1)."
                )
            continuous = continuous.clip(-1, 1)
    discrete = _table(given.discrete, len(ids), len(spec.branches), "discrete", brain)
    if discrete is not None:
        discrete = _options(discrete, decisions, spec.branches, brain)
    texts = given.texts
    if texts is not None:
        if isinstance(texts, str) or len(texts) != len(ids) or not all(isinstance(text, str) for text in texts):
            raise RunError(f"{brain} needs a sequence of {len(ids)} strings as its texts, and not {shown(texts)}.")
        texts = tuple(texts)
    return Actions(continuous, discrete, texts)


def _table(given: Any, rows: int, columns: int, kind: str, brain: str) -> np.ndarray | None:
    if not columns:
        if given is not None and np.size(given):
            raise RunError(f"{brain} has no {kind} actions, but got some.")
        return None
    try:
        table = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RunError(f"The {kind} actions for {brain} are not a table of numbers: {described(error)}.") from error
    if table.dtype.kind not in "fiub":
        raise RunError(f"{brain} needs numbers as its {kind} actions, and not {shown(given)}.")
    if table.shape == (rows, columns):
        return table
    if table.ndim < 2 and 1 in (rows, columns) and table.size == rows * columns:
        return table.reshape(rows, columns)
    raise RunError(
        f"{brain} needs {kind} actions of shape {(rows, columns)}, a row for each agent that asked, "
        f"and not {table.shape}."
    )


def _options(table: np.ndarray, decisions: Decisions, branches: tuple[int, ...], brain: str) -> np.ndarray:
    def refuse(is_right: np.ndarray, fault: str) -> RunError:
        row, branch = np.argwhere(~is_right)[0]
        return RunError(
            f"Agent {decisions.ids[row]} of {brain} got {table[row, branch]:g} for branch {branch}, "
            f"{fault.format(last=branches[branch] - 1)}."
        )

    exists = (table >= 0) & (table < branches)
    if table.dtype.kind == "f":
        exists &= table == np.floor(table)
    if np.count_nonzero(exists) != exists.size:
        raise refuse(exists, "whose options are the whole numbers from 0 to {last}")
    options = table.astype(np.int64)
    masks = decisions.masks
    if masks is not None and np.count_nonzero(masks) != masks.size:
        allowed = masks[np.arange(len(options))[:, None], options + branch_starts(branches)]
        if np.count_nonzero(allowed) != allowed.size:
            raise refuse(allowed, "which its mask forbids")
    return options


def random_actions(spec: BrainSpec, decisions: Decisions, rng: np.random.Generator | None = None) -> Actions:
    """Uniform over what each agent is allowed."""
    rng = np.random.default_rng(rng)
    rows = len(decisions.ids)
    continuous = rng.uniform(-1, 1, (rows, spec.continuous)).astype(np.float32) if spec.continuous else None
    return Actions(continuous, random_options(rng, spec.branches, rows, decisions.masks) if spec.branches else None)

"""Inputs to try an export on, and what the model itself makes of them."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.masks import option_counts
from canter.envs.spaces import channels_to_front
from canter.envs.structure import leaves, map_space, nest
from canter.export.errors import ExportError
from canter.export.raw_space import moves_channels, statistics_of

Inputs = dict[str, Any]
"""The arguments of `Agent.forward` that this model has, as arrays."""

_TOLERANCE = 1e-4
_WIDEST_BOUNDS = 1e4


def make_inputs(model: Any, raw_space: spaces.Space, normalization: Any, rows: int) -> Inputs:
    """Random inputs, the same each time."""
    random, statistics = np.random.default_rng(rows), statistics_of(normalization, model.observation_space)
    parts = [sample_leaf(leaf, statistics.get(path), rows, random) for path, leaf in leaves(raw_space)]
    inputs = {"obs": nest(raw_space, parts)}
    if getattr(model, "use_masking", False):
        inputs["action_masks"] = sample_masks(model.action_space, rows, random)
    if state := model.policy.initial_state(rows):
        inputs["state"] = tuple(random.uniform(-1, 1, tuple(part.shape)).astype(np.float32) for part in state)
        inputs["episode_start"] = np.arange(rows) % 3 == 1
    return inputs


def sample_leaf(space: Any, statistics: Any, rows: int, random: np.random.Generator) -> np.ndarray:
    shape = (rows, *space.shape)
    if isinstance(space, spaces.MultiBinary):
        return random.integers(2, size=shape).astype(space.dtype)
    if not isinstance(space, spaces.Box):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return (space.start + random.integers(sizes, size=shape)).astype(space.dtype)
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    # Rows range from quiet to loud, so that neither saturation nor clipping hides everything, or goes untried.
    loudness = np.geomspace(0.3, 10, rows).reshape(-1, *[1] * len(space.shape))
    noise = random.standard_normal(shape) * loudness
    if statistics is not None and np.shape(statistics.mean) == space.shape:
        values = statistics.mean + np.sqrt(statistics.var) * noise
    else:
        low_end, high_end = np.maximum(low, -_WIDEST_BOUNDS), np.minimum(high, _WIDEST_BOUNDS)
        between = low_end + (high_end - low_end) * random.random(shape) ** (2 / loudness)
        values = np.where((low_end == low) & (high_end == high), between, noise)
    return (values if np.dtype(space.dtype).kind == "f" else values.round()).clip(low, high).astype(space.dtype)


def sample_masks(space: spaces.Space, rows: int, random: np.random.Generator) -> np.ndarray:
    scores = [random.random((rows, size)) for size in option_counts(space)]
    return np.hstack([part >= np.minimum(part.max(axis=1, keepdims=True), 0.5) for part in scores])


def predicted(model: Any, inputs: Inputs, raw_space: spaces.Space, normalization: Any) -> Any:
    """What `Agent` should return, by way of `VecNormalize` and `predict`."""

    def as_seen(raw: spaces.Space, seen: spaces.Space, values: np.ndarray) -> np.ndarray:
        return channels_to_front(values) if moves_channels(raw, seen) else values

    obs = map_space(as_seen, raw_space, model.observation_space, inputs["obs"])
    others = {name: value for name, value in inputs.items() if name != "obs"}
    actions, state = model.predict(
        normalization.normalize_obs(obs) if normalization else obs, deterministic=True, **others
    )
    return (actions, tuple(state)) if "state" in inputs else actions


def largest_difference(name: str, expected: list[np.ndarray], actual: list[np.ndarray], scale: float = 0) -> float:
    """Compares one output over several batches, and raises if more than rounding sets them apart. 0 if not floats.

    :param scale: the least size to measure rounding against.
    """
    layouts = [[f"{array.dtype}{list(array.shape)}" for array in arrays] for arrays in (actual, expected)]
    if layouts[0] != layouts[1]:
        raise _mismatch(name, f"comes as {layouts[0]} and not as {layouts[1]}")
    found, wanted = (np.concatenate(arrays, axis=None) for arrays in (actual, expected))
    if wanted.dtype.kind != "f":
        if (differing := int((found != wanted).sum())) > math.ceil(wanted.size / 1000):  # rounding can tip a near tie
            raise _mismatch(name, f"differs in {differing} of {wanted.size} places")
        return 0.0
    if not np.isfinite(wanted).all():
        raise ExportError(f"The model's own {name} is not finite: look for NaN in its weights and statistics.")
    difference = float(np.abs(found.astype(np.float64) - wanted).max())
    largest = max(scale, float(np.abs(wanted).max()))
    if not difference <= 1e-6 + max(_TOLERANCE, float(np.finfo(wanted.dtype).eps)) * largest:
        raise _mismatch(name, f"is out by as much as {difference:.3g}")
    return difference


def _mismatch(name: str, fault: str) -> ExportError:
    return ExportError(
        f"The export does not act as `predict` does, so it was not written: its {name} {fault}. It holds only what "
        "`_predict` does with tensors, and not an overridden `predict` or `obs_to_tensor`, randomness or Python state."
    )

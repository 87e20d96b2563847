"""Exporting a model: copy its policy, trace the copy, check the result against `predict`, and only then write it."""

import contextlib
import copy
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from canter import replay
from canter.export.agent import Agent
from canter.export.errors import ExportError
from canter.export.formats import FORMATS, Names
from canter.export.probes import largest_difference, make_inputs, predicted
from canter.export.raw_space import raw_space
from canter.replay.tree import leaves_of
from canter.store.atomic import write_file

TRACED_ROWS, CHECKED_ROWS = 2, (1, 61)


class Export(NamedTuple):
    """A file that has been written. Arrays are described by name, as in `{"obs": "float32[batch, 4]"}`."""

    path: Path
    inputs: dict[str, str]
    outputs: dict[str, str]
    largest_difference: float
    """From `predict`, among the outputs that are floats."""


def export_model(
    model: Any, path: str | os.PathLike[str], observation_space: spaces.Space | None, normalize: bool
) -> Export:
    """See `Shareable.export`."""
    path = Path(path)
    if (encode := FORMATS.get(path.suffix.lower())) is None:
        raise ExportError(f"The extension chooses the format, so {path} must end in {' or '.join(FORMATS)}.")
    normalization = normalization_of(model, normalize)
    space = raw_space(model, normalization, observation_space)
    with twin_of(model) as twin:
        agent = Agent(twin.policy, space, normalization)
        example, *probes = (make_inputs(twin, space, normalization, n) for n in (TRACED_ROWS, *CHECKED_ROWS))
        expected = [_outputs(predicted(twin, probe, space, normalization), "state" in probe) for probe in probes]
        inputs = _named(probes[0])
        encoded = encode(agent, example, Names(list(inputs), list(expected[0])))
        actual = [encoded.run(probe) for probe in probes]
    difference = max(
        largest_difference(name, [outputs[name] for outputs in expected], [outputs[place] for outputs in actual])
        for place, name in enumerate(expected[0])
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, encoded.contents)
    return Export(path, _described(inputs), _described(expected[0]), difference)


def normalization_of(model: Any, normalize: bool) -> Any:
    """The `VecNormalize` whose statistics go into the file, if any."""
    if not normalize:
        return None
    if left_out := model._unapplied_scaling():
        raise ExportError(
            f"The model was trained under {left_out}, which it does not carry. "
            "Export with normalize=False, and scale the observations yourself."
        )
    model._warn_if_statistics_apart("the export takes observations that are scaled already")
    return model.normalization


@contextlib.contextmanager
def twin_of(model: Any) -> Iterator[Any]:
    """A copy to trace. The random generators are put back afterwards, and any fault becomes an `ExportError`."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            yield _twin(model)
    except (ExportError, ImportError):
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        raise ExportError(
            f"Cannot export this {type(model.policy).__name__}: {type(error).__name__}: {cause}"
        ) from error


def _twin(model: Any) -> Any:
    """The model with a policy of its own, which runs eagerly on the CPU. Tracing leaves traces in what it runs."""
    policy = getattr(model.policy, "_orig_mod", model.policy)
    held = [value for module in policy.modules() for value in vars(module).values()]
    left_out = {id(value): None for value in held if isinstance(value, torch.optim.Optimizer)}
    policy = copy.deepcopy(policy, left_out).cpu().requires_grad_(False)
    policy._runtime = replay.Runtime("eager")
    policy.set_training_mode(False)
    twin = object.__new__(type(model))
    vars(twin).update(vars(model), policy=policy)
    return twin


def _outputs(result: Any, recurrent: bool) -> dict[str, np.ndarray]:
    return _named(dict(zip(("action", "next_state"), result)) if recurrent else {"action": result})


def _named(arrays: Any, name: str = "") -> dict[str, np.ndarray]:
    """Nested arrays by dotted names, such as `obs.image` and `state.0`."""
    if not isinstance(arrays, dict | tuple):
        return {name: arrays}
    parts = arrays.items() if isinstance(arrays, dict) else enumerate(arrays)
    named = {k: v for key, part in parts for k, v in _named(part, f"{name}.{key}" if name else str(key)).items()}
    if len(named) != len(leaves_of(arrays)):
        raise ExportError(f"Two parts of {name} would have the same name among {list(named)}. Rename a key with a dot.")
    return named


def _described(arrays: dict[str, np.ndarray]) -> dict[str, str]:
    kinds = {}
    for name, array in arrays.items():
        sizes = [str(size) for size in array.shape]
        sizes[name.startswith(("state.", "next_state."))] = "batch"
        kinds[name] = f"{array.dtype}[{', '.join(sizes)}]"
    return kinds

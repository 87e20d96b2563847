"""Running what has been trained: a saved model, or an ONNX file made for Unity."""

import math
import os
import secrets
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.academy.records import Actions, BrainSpec
from canter.experiment.errors import RunError, described
from canter.experiment.playing import load_model
from canter.experiment.saved import find_saved
from canter.export.errors import ExportError
from canter.export.exporting import normalization_of
from canter.export.formats import onnx_runtime, onnx_session
from canter.export.unity.contract import CHANNELS_LAST, MASKS, MEMORY_IN, MEMORY_OUT, VERSION, actions_name
from canter.export.unity.translation import Sensor, Translation

Decided = tuple[Actions, np.ndarray | None]
_LARGEST_ONNX, _LARGEST_MEMORY = 2**31, 2**20


class Decider(ABC):
    """Chooses for any number of one brain's agents.

    :ivar memory_size: the width of an agent's memory, which is all zeros when an episode starts. 0 for none.
    :ivar deterministic: take the likeliest actions, and not samples.
    """

    def __init__(self, spec: BrainSpec, memory_size: int, deterministic: bool) -> None:
        self.spec, self.memory_size, self.deterministic = spec, memory_size, deterministic

    def decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None = None, memory: np.ndarray | None = None
    ) -> Decided:
        """The actions, and each agent's next memory. The arrays are as `Learner.decide` takes them."""
        spec = self.spec
        rows = len(observations[0])
        expected = [(rows, *sensor.shape) for sensor in spec.observations]
        if (shapes := [values.shape for values in observations]) != expected:
            raise ValueError(f"Expected observations of shapes {expected}, not {shapes}.")
        observations = tuple(
            values.astype(sensor.dtype, casting="same_kind", copy=False)
            for values, sensor in zip(observations, spec.observations)
        )
        if not self.memory_size:
            memory = None
        elif memory is None:
            memory = np.zeros((rows, self.memory_size), np.float32)
        for name, array, width in ("masks", masks, sum(spec.branches)), ("memory", memory, self.memory_size):
            if array is not None and array.shape != (rows, width):
                raise ValueError(f"Expected {name} of shape {(rows, width)}, not {array.shape}.")
        if rows:
            return self._decide(observations, masks if spec.branches else None, memory)
        continuous = np.zeros((0, spec.continuous), np.float32) if spec.continuous else None
        return Actions(continuous, np.zeros((0, len(spec.branches)), np.int64) if spec.branches else None), memory

    @abstractmethod
    def _decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Decided: ...


def load_decider(
    path: str | os.PathLike[str], spec: BrainSpec, *, deterministic: bool = False, seed: int | None = None
) -> Decider:
    """From an .onnx file, or from any model that `canter eval` can open. Raises `RunError` unless it fits `spec`."""
    file = Path(path).expanduser()
    if file.suffix.lower() in (".nn", ".bytes", ".sentis", ".pt"):
        raise RunError(f"Cannot run {path}: a brain takes a canter model or an .onnx file, and not {file.suffix}.")
    if file.suffix.lower() == ".onnx":
        return _FileDecider(file, spec, deterministic, seed)
    return _ModelDecider(load_model(find_saved(os.fspath(path))), str(path), spec, deterministic, seed)


def decider_for(model: Any, spec: BrainSpec, *, deterministic: bool = False, seed: int | None = None) -> Decider:
    """From a model in memory, whose later training it follows."""
    return _ModelDecider(model, f"This {type(model).__name__} model", spec, deterministic, seed)


def _misfit(name: Any, theirs: str, ours: str) -> RunError:
    return RunError(f"{name} does not fit this brain: it {theirs}, and the brain {ours}.")


def _check_actions(name: Any, continuous: int, branches: tuple[int, ...], spec: BrainSpec) -> None:
    def told(continuous: int, branches: tuple[int, ...]) -> str:
        return (
            f"has {continuous} continuous actions and {f'branches of {list(branches)}' if branches else 'no branches'}"
        )

    if (continuous, branches) != (spec.continuous, tuple(spec.branches)):
        raise _misfit(name, told(continuous, branches), told(spec.continuous, spec.branches))


class _ModelDecider(Decider):
    def __init__(self, model: Any, name: str, spec: BrainSpec, deterministic: bool, seed: int | None) -> None:
        try:
            self._translation = Translation(model, normalization_of(model, True))
        except ExportError as error:
            raise RunError(f"{name} cannot be a brain. {error}") from error
        interface = self._translation.interface
        super().__init__(spec, interface.memory_size, deterministic)
        theirs, ours = list(interface.sensors), [tuple(sensor.shape) for sensor in spec.observations]
        if len(theirs) != len(ours) or not all(map(Sensor.takes, self._translation.sensors, ours)):
            raise _misfit(name, f"observes {theirs}", f"observes {ours}")
        _check_actions(name, interface.continuous, interface.branches, spec)
        self._random_state = None if seed is None else torch.Generator().manual_seed(seed).get_state()

    def _decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Decided:
        # `predict` draws from PyTorch's global generator.
        outer = None if self._random_state is None else torch.get_rng_state()
        try:
            if self._random_state is not None:
                torch.set_rng_state(self._random_state)
            continuous, discrete, memory = self._translation.decide(observations, masks, memory, self.deterministic)
        finally:
            if outer is not None:
                self._random_state = torch.get_rng_state()
                torch.set_rng_state(outer)
        return Actions(continuous, discrete), memory


class _FileDecider(Decider):
    """Version 2 of the contract joins all vectors into one input, and leaves it to the game to sample choices."""

    def __init__(self, path: Path, spec: BrainSpec, deterministic: bool, seed: int | None) -> None:
        self._path, self._random = path, np.random.default_rng(seed)
        self._session = session = open_session(path, seed)
        self._outputs = {value.name for value in session.get_outputs()}
        inputs = {value.name: tuple(value.shape[1:]) for value in session.get_inputs()}
        if missing := {"version_number", "memory_size"} - self._outputs:
            raise RunError(
                f"{path} was not made for Unity: it has no output {min(missing)}. Export it with unity=True."
            )
        masks, memory = inputs.pop(MASKS, None), inputs.pop(MEMORY_IN, (1, 0))
        if len(memory) != 2 or not (isinstance(memory[1], int) and 0 <= memory[1] <= _LARGEST_MEMORY):
            raise RunError(f"Cannot run {path}: its {MEMORY_IN} has the shape {memory} for each agent.")
        super().__init__(spec, memory[1], deterministic)
        self._sources = self._match(inputs)
        if (masks or (0,)) != (sum(spec.branches),):
            raise _misfit(path, f"has {(masks or [0])[0]} discrete options", f"has branches of {list(spec.branches)}")

        blank = tuple(np.zeros((1, *sensor.shape), sensor.dtype) for sensor in spec.observations)
        feed = self._feed(blank, None, np.zeros((1, self.memory_size), np.float32) if self.memory_size else None)
        self._check_constants(feed)
        self._names(deterministic)

    def _match(self, inputs: dict[str, tuple[Any, ...]]) -> dict[str, tuple[list[int], bool, Any]]:
        """For each input, the sensors that go into it, whether it is an image with its channels last, and its shape."""
        shapes = [tuple(sensor.shape) for sensor in self.spec.observations]
        is_old = any(name.startswith(("vector_observation", "visual_observation_")) for name in inputs)
        places: dict[str, list[int]] = {}
        for place, shape in enumerate(shapes):
            images_before = sum(len(other) == 3 for other in shapes[:place])
            old_name = {1: "vector_observation", 3: f"visual_observation_{images_before}"}.get(len(shape))
            places.setdefault(old_name if is_old and old_name else f"obs_{place}", []).append(place)
        says_last = CHANNELS_LAST in self._session.get_modelmeta().custom_metadata_map
        sources = {}
        for name, (first, *others) in places.items():
            shape = (sum(shapes[place][0] for place in places[name]),) if others else shapes[first]
            taken = inputs.get(name, ())
            fits_last = len(shape) == 3 and taken == (*shape[1:], shape[0])
            # A Gymnasium world gives a Box with two axes as a vector, or as an image with one channel.
            is_table = len(taken) == 2 and all(isinstance(size, int) for size in taken)
            if fits_last or taken == shape or (is_table and shape in ((math.prod(taken),), (1, *taken))):
                sources[name] = places[name], fits_last and (says_last or taken != shape), taken
        if not sources.keys() == places.keys() == inputs.keys():
            theirs = ", ".join(f"{name} {shape}" for name, shape in inputs.items())
            raise _misfit(self._path, f"observes {theirs or 'nothing'}", f"observes {shapes}")
        return sources

    def _check_constants(self, feed: dict[str, np.ndarray]) -> None:
        wanted = "version_number", "memory_size", "continuous_action_output_shape", "discrete_action_output_shape"
        names = [name for name in wanted if name in self._outputs]
        found = {name: tuple(array.ravel().astype(int).tolist()) for name, array in zip(names, self._run(names, feed))}
        version, memory, continuous, branches = (found.get(name, ()) for name in wanted)
        if version not in ((2,), (VERSION,)):
            raise RunError(f"Cannot run {self._path}: its version_number is {list(version)}, and not 2 or {VERSION}.")
        if memory != (self.memory_size,):
            raise RunError(f"Cannot run {self._path}: it has a memory_size of {list(memory)}, but no such {MEMORY_IN}.")
        self._gives_logits = version == (2,)
        if self._gives_logits and sum(branches) == sum(self.spec.branches):  # which is all that it records
            branches = tuple(self.spec.branches)
        _check_actions(self._path, sum(continuous), branches, self.spec)

    def _names(self, deterministic: bool) -> list[str | None]:
        """Of the continuous actions, the discrete ones and the memory."""
        names = [
            actions_name("continuous", deterministic) if self.spec.continuous else None,
            actions_name("discrete", deterministic and not self._gives_logits) if self.spec.branches else None,
            MEMORY_OUT if self.memory_size else None,
        ]
        if missing := [name for name in names if name and name not in self._outputs]:
            advice = " Let it sample its actions, or export it again." * missing[0].startswith("deterministic")
            raise RunError(f"{self._path} has no output {missing[0]}.{advice}")
        return names

    def _feed(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> dict[str, np.ndarray]:
        floats = [values / np.float32(255) if values.dtype == np.uint8 else values for values in observations]
        feed = {}
        for name, (places, is_last, shape) in self._sources.items():
            values = np.hstack([floats[place] for place in places]) if len(places) > 1 else floats[places[0]]
            feed[name] = values.transpose(0, 2, 3, 1) if is_last else values.reshape(-1, *shape)
        if self.spec.branches:
            feed[MASKS] = np.ones((len(floats[0]), sum(self.spec.branches))) if masks is None else masks
        if memory is not None:
            feed[MEMORY_IN] = memory[:, None]
        return {name: np.ascontiguousarray(values, np.float32) for name, values in feed.items()}

    def _run(self, names: list[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(names, feed)
        except Exception as error:  # onnxruntime's errors have no narrower base
            raise RunError(f"Cannot run {self._path}: {_first_line(error)}.") from error

    def _decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Decided:
        names = self._names(self.deterministic)
        results = iter(self._run([name for name in names if name], self._feed(observations, masks, memory)))
        continuous, discrete, memory = (next(results) if name else None for name in names)
        if discrete is not None and self._gives_logits:
            scores = discrete if self.deterministic else discrete + self._random.gumbel(size=discrete.shape)
            scores = scores if masks is None else np.where(masks, scores, -np.inf)
            branches = np.split(scores, np.cumsum(self.spec.branches)[:-1], axis=1)
            discrete = np.stack([branch.argmax(axis=1) for branch in branches], axis=1)
        return (
            Actions(continuous, None if discrete is None else discrete.astype(np.int64, copy=False)),
            None if memory is None else memory.reshape(-1, self.memory_size),
        )


def open_session(path: Path, seed: int | None) -> Any:
    # A session's random operators are seeded when it is made, and would otherwise all start from the same number.
    onnx_runtime("running an ONNX file").set_seed(secrets.randbits(31) if seed is None else seed % 2**31)
    try:
        if path.stat().st_size >= _LARGEST_ONNX:
            raise ValueError("an ONNX file holds 2 GB at most")
        contents = path.read_bytes()
        if contents.startswith(b"version https://git-lfs"):
            raise ValueError("it is only a pointer to the real file, which `git lfs pull` fetches")
        return onnx_session(contents)
    except Exception as error:
        raise RunError(f"Cannot open {path} as an ONNX file: {_first_line(error)}.") from error


def _first_line(error: Exception) -> str:
    return described(error).splitlines()[0].rpartition(" : ")[2].rstrip(".")

"""Tracing a model to Unity's contract, checking the file against `predict`, and only then writing it."""

import io
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.envs.structure import leaves
from canter.export.errors import ExportError
from canter.export.exporting import CHECKED_ROWS, TRACED_ROWS, Export, normalization_of, twin_of
from canter.export.formats import onnx_runtime, onnx_session, quietly, unvalidated
from canter.export.probes import largest_difference, sample_leaf, sample_masks
from canter.export.raw_space import statistics_of
from canter.export.unity.contract import CHANNELS_LAST, MASKS, MEMORY_IN, MEMORY_OUT, Interface, actions_name
from canter.export.unity.graph import UnityGraph
from canter.export.unity.translation import Translation
from canter.log.optional import require
from canter.store.atomic import write_file
from canter.version import __version__

USUAL_OPSET, LAST_OPSET = 9, 15
"""ML-Agents' own, and the last that every version of Sentis reads."""
_NOT_IN_SENTIS = (
    *("BitShift", "ConcatFromSequence", "ConvInteger", "DequantizeLinear", "Det", "DynamicQuantizeLinear", "EyeLike"),
    *("GRU", "GlobalLpPool", "If", "Loop", "LpNormalization", "LpPool", "MatMulInteger", "MaxRoiPool", "MaxUnpool"),
    *("MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "Optional", "QLinear", "QuantizeLinear", "RNN"),
    *("ReverseSequence", "Scan", "Sequence", "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringNormalizer"),
    *("TfIdfVectorizer", "Unique"),
)
"""How the names begin of those operators, up to opset 15, that its manual does not list as supported."""
_PURPOSE = "exporting to Unity"


def export_unity(
    model: Any,
    path: str | os.PathLike[str],
    channels_last: bool = False,
    *,
    observation_space: spaces.Space | None = None,
    normalize: bool = True,
) -> Export:
    """Writes a behavior's model file. The keywords are those of `model.export`.

    :param channels_last: take images as `[height, width, channel]`. Unity's own importers expect the default, even
        where the game's sensors have their channels last.
    """
    path = Path(path)
    if path.suffix.lower() != ".onnx":
        raise ExportError(f"Unity runs ONNX files, so {path} must end in .onnx.")
    onnx_runtime(_PURPOSE)
    normalization = normalization_of(model, normalize)
    with twin_of(model) as twin:
        translation = Translation(twin, normalization, observation_space)
        interface = translation.interface
        example, *probes = (_probe(translation, rows) for rows in (TRACED_ROWS, *CHECKED_ROWS))
        expected = [_predicted(translation, probe) for probe in probes]
        feeds = [_as_fed(probe, channels_last) for probe in (example, *probes)]
        encode = partial(_encode, UnityGraph(translation, channels_last), feeds[0], interface, channels_last)
        try:
            session = onnx_session(contents := encode(USUAL_OPSET))
        except Exception:  # the exporter or the runtime, each in its own way, misses an operator that came later
            session = onnx_session(contents := encode(LAST_OPSET))
        names = list(interface.outputs())
        actual = [dict(zip(names, session.run(names, feed))) for feed in feeds[1:]]
    # Actions are judged against their range of 1, since a new policy's are all near 0.
    difference = max(
        largest_difference(name, [each[name] for each in expected], [each[name] for each in actual], scale=1)
        for name in expected[0]
    )
    if interface.continuous and not all(np.isfinite(each[actions_name("continuous", False)]).all() for each in actual):
        raise ExportError("The model's sampled actions are not finite: look for NaN in its log standard deviation.")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, contents)
    return Export(path, _described(session.get_inputs()), _described(session.get_outputs()), difference)


def _probe(translation: Translation, rows: int) -> dict[str, np.ndarray]:
    """Random inputs, the same each time, with channels first."""
    random, space = np.random.default_rng(rows), translation.model.observation_space
    statistics, interface = statistics_of(translation.normalization, space), translation.interface
    arrays = [
        sensor.write(sample_leaf(sensor.space, statistics.get(path), rows, random))
        for sensor, (path, _) in zip(translation.sensors, leaves(space))
    ]
    if interface.branches:
        arrays.append(sample_masks(translation.model.action_space, rows, random))
    if interface.memory_size:
        arrays.append(random.uniform(-1, 1, (rows, 1, interface.memory_size)))
    return {name: array.astype(np.float32) for name, array in zip(interface.inputs(False), arrays)}


def _as_fed(probe: dict[str, np.ndarray], channels_last: bool) -> dict[str, np.ndarray]:
    return {
        name: np.ascontiguousarray(array.transpose(0, 2, 3, 1)) if channels_last and array.ndim == 4 else array
        for name, array in probe.items()
    }


def _predicted(translation: Translation, probe: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    masks = probe[MASKS] > 0 if MASKS in probe else None
    memory = probe[MEMORY_IN][:, 0] if MEMORY_IN in probe else None
    continuous, discrete, memory = translation.decide(list(probe.values()), masks, memory, deterministic=True)
    results = {
        actions_name("continuous", True): continuous,
        actions_name("discrete", True): discrete,
        MEMORY_OUT: None if memory is None else memory[:, None],
    }
    return {name: array for name, array in results.items() if array is not None}


def _encode(
    graph: UnityGraph, example: dict[str, np.ndarray], interface: Interface, channels_last: bool, opset: int
) -> bytes:
    onnx = require("onnx", "export", purpose=_PURPOSE)
    inputs, outputs = interface.inputs(channels_last), interface.outputs()
    constants = {name: value for name, value in outputs.items() if isinstance(value, np.ndarray)}
    model = onnx.load_from_string(_trace(graph, example, [name for name in outputs if name not in constants], opset))
    if unknown := {node.op_type for node in model.graph.node if node.domain or node.op_type.startswith(_NOT_IN_SENTIS)}:
        raise ExportError(f"This network needs the ONNX operator {', '.join(sorted(unknown))}, which Unity cannot run.")

    def declared(name: str, shape: Any) -> Any:
        kind = onnx.TensorProto.INT64 if name.endswith("discrete_actions") else onnx.TensorProto.FLOAT
        return onnx.helper.make_tensor_value_info(name, kind, shape.shape if name in constants else ("batch", *shape))

    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, f"{name}.value"))
        model.graph.node.append(onnx.helper.make_node("Identity", [f"{name}.value"], [name], name))
    # The tracer leaves out an input that nothing reads, and cannot always tell the shape of an output.
    for values, shapes in (model.graph.input, inputs), (model.graph.output, outputs):
        del values[:]
        values.extend(declared(name, shape) for name, shape in shapes.items())
    model.producer_name, model.producer_version = "canter", __version__
    if channels_last:
        onnx.helper.set_model_props(model, {CHANNELS_LAST: "true"})
    return model.SerializeToString()


def _trace(graph: UnityGraph, example: dict[str, np.ndarray], outputs: list[str], opset: int) -> bytes:
    """By PyTorch's older exporter. The newer one starts at opset 18, and takes seconds where this takes hundredths."""
    file: Any = io.BytesIO()
    with quietly(), unvalidated():
        torch.onnx.export(
            graph.eval(),
            tuple(map(torch.tensor, example.values())),
            file,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in example},
            opset_version=opset,
            dynamo=False,
        )
    return file.getvalue()


def _described(values: list[Any]) -> dict[str, str]:
    kinds = {"tensor(float)": "float32", "tensor(int64)": "int64"}
    return {value.name: f"{kinds[value.type]}[{', '.join(map(str, value.shape))}]" for value in values}

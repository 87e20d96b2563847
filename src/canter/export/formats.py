"""Tracing an `Agent`, and the two kinds of file that can hold the result."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from canter.export.errors import ExportError
from canter.export.probes import Inputs
from canter.log.optional import require
from canter.replay.tree import leaves_of, map_leaves
from canter.version import __version__

OPSET = 18
_LARGEST_ONNX = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph
_PURPOSE = "exporting to ONNX"


class Names(NamedTuple):
    """What each array is called, in the order of `leaves_of`."""

    inputs: list[str]
    outputs: list[str]


class Encoded(NamedTuple):
    """A file's contents, and a function that runs what was read back from them and returns each output."""

    contents: bytes
    run: Callable[[Inputs], list[np.ndarray]]


def as_pt2(agent: nn.Module, example: Inputs, names: Names) -> Encoded:
    file = io.BytesIO()
    with quietly():
        torch.export.save(_trace(agent, example), file)
        module = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(inputs: Inputs) -> list[np.ndarray]:
        args, kwargs = _arguments(inputs)
        return [output.numpy(force=True) for output in leaves_of(module(*args, **kwargs))]

    return Encoded(file.getvalue(), run)


def as_onnx(agent: nn.Module, example: Inputs, names: Names) -> Encoded:
    onnx_runtime(_PURPOSE)
    require("onnxscript", "export", purpose=_PURPOSE)
    with quietly():
        program = _trace(_Guarded(agent), example)
        if sum(tensor.nbytes for tensor in program.constants.values()) > _LARGEST_ONNX:
            raise ExportError("One ONNX file holds 2 GB at most, and these weights are larger. Export to .pt2.")
        converted: Any = torch.onnx.export(
            program,
            input_names=names.inputs,
            output_names=names.outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    graph = converted.model.graph
    if (last := graph.outputs[0].producer()).op_type == "Gather":  # a runtime's error names the node that failed
        last.name = "an observation is outside its space, or a mask allows no action"
    first = graph.inputs[0].shape[0]
    for value in (*graph.inputs, *graph.outputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = type(value.shape)(["batch" if size == first else size for size in value.shape])
    for node in graph.all_nodes():
        node.metadata_props.clear()
    converted.model.producer_name, converted.model.producer_version = "canter", __version__
    contents = converted.model_proto.SerializeToString()
    session = onnx_session(contents)
    return Encoded(contents, lambda inputs: session.run(names.outputs, dict(zip(names.inputs, leaves_of(inputs)))))


FORMATS = {".onnx": as_onnx, ".pt2": as_pt2}


def onnx_runtime(purpose: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # our use of it is no reason to report to anyone
    return require("onnxruntime", "export", purpose=purpose)


def onnx_session(contents: bytes) -> Any:
    runtime = onnx_runtime("running an ONNX file")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])


def _arguments(inputs: Inputs) -> tuple[tuple[Any], dict[str, Any]]:
    tensors = map_leaves(torch.tensor, inputs)
    return (tensors.pop("obs"),), tensors


def _trace(agent: nn.Module, example: Inputs) -> torch.export.ExportedProgram:
    batch = torch.export.Dim("batch")
    shapes = map_leaves(lambda _: {0: batch}, example)
    if "state" in example:
        shapes["state"] = map_leaves(lambda _: {1: batch}, example["state"])
    with unvalidated():
        program = torch.export.export(agent.eval(), *_arguments(example), dynamic_shapes=shapes, strict=False)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # the paths of this machine's files
    return program


class _Guarded(nn.Module):
    """ONNX has no assertions. Here one that fails makes an index too large, which a runtime does refuse."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: Any, action_masks: Any = None, state: Any = (), episode_start: Any = None) -> list[Tensor]:
        with _Assertions() as assertions:
            first, *rest = leaves_of(self.agent(obs, action_masks, state, episode_start))
        if assertions.conditions:
            failures = torch.stack(assertions.conditions).logical_not().long().sum().reshape(())
            first = first.unsqueeze(0)[failures]
        return [first, *rest]


class _Assertions(TorchFunctionMode):
    def __init__(self) -> None:
        self.conditions: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._assert_async:
            return self.conditions.append(args[0])
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """Distributions check their arguments by reading them, which tracing cannot do."""
    validates = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporters remark on their own internals, and on packages that are not installed."""
    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir")):
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield

"""Objects to a flat list of nodes. A value that cannot change stands for itself; `[n]` stands for node `n`."""

import datetime
import enum
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter.replay import Noise
from canter.store.classes import class_name
from canter.store.encode import FACTORIES
from canter.store.state.generators import generator_state, is_generator
from canter.store.state.kinds import (
    IMMUTABLE,
    ResumeWarning,
    attributes_of,
    bound_to,
    code_name,
    is_code,
    is_walked,
    outside,
    package_of,
    remembered_by,
    setting_apart,
)
from canter.store.state.packing import pack

Node = dict[str, Any]
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, defaultdict, Counter)}
_CONTAINERS = frozenset({*SEQUENCES.values(), *MAPPINGS.values()})
_MAY_BE_REPLACED = ("sequence", "mapping", "array", "tensor")
_PACKED_FROM, _ROWS_PACKED_FROM = 16, 256
TIMES = {kind.__name__: kind for kind in (datetime.datetime, datetime.date, datetime.time)}
Landmarks = Mapping[str, Any]


def capture(
    obj: Any, folder: Path, *, apart: Iterable[object] = (), borrow: bool = False, landmarks: Landmarks | None = None
) -> dict[str, Any]:
    """The state of `obj`, as data that an archive holds without a pickle.

    :param borrow: refer to tensors and do not copy them, for a caller that writes the data out at once.
    :param landmarks: objects that are saved elsewhere, by names that `restore` will know too. They are given for an
        object whose restoring nothing else checks, so with them it follows methods, and reports all that it loses.
    """
    with setting_apart(apart):
        walk = _Walk(folder, borrow, obj, landmarks)
        return walk.result(walk.refer(obj))


def capture_attributes(
    obj: Any,
    folder: Path,
    *,
    skip: Iterable[str] = (),
    apart: Iterable[object] = (),
    landmarks: Landmarks | None = None,
) -> dict[str, Any]:
    """As `capture`, but by its attributes even if its class has `_capture_state`."""
    with setting_apart(apart):
        walk = _Walk(folder, False, obj, landmarks)
        reference = walk.number(obj)
        walk.pending.pop()
        walk.nodes[0] = walk.of_object(obj, skip)
        return walk.result(reference)


def passed_over(state: dict[str, Any]) -> list[str]:
    """The classes of the objects whose insides `capture` could not see, such as a simulator's or a file's."""
    return sorted({node["class"] for node in state["nodes"] if node["kind"] == "opaque"})


class _Walk:
    """Breadth first, so that long chains of objects need no recursion."""

    def __init__(self, folder: Path, borrow: bool, root: Any, landmarks: Landmarks | None) -> None:
        self.folder, self.borrow, self.root_id = folder, borrow, id(root)
        self.is_thorough = landmarks is not None
        self.names = {id(each): name for name, each in reversed(list((landmarks or {}).items())) if each is not root}
        self.memories = {_memory(each): name for name, each in (landmarks or {}).items() if _is_tensor(each)}
        self.outside, self.packages = outside.get(), {package_of(type(root))} - sys.stdlib_module_names
        self.nodes: list[Node] = []
        self.objects: list[Any] = []
        self.references: list[int] = []
        self.numbers: dict[int, int] = {}
        self.pending: deque[int] = deque()

    def refer(self, value: Any) -> Any:
        return value if type(value) in IMMUTABLE else self.number(value)

    def number(self, value: Any) -> list[int]:
        number = self.numbers.setdefault(id(value), len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append({})
            self.objects.append(value)
            self.references.append(0)
            self.pending.append(number)
        self.references[number] += 1
        return [number]

    def result(self, root: Any) -> dict[str, Any]:
        while self.pending:
            number = self.pending.popleft()
            self.nodes[number] = self.describe(self.objects[number])
        self._mark_shared()
        return {"root": root, "nodes": self.nodes}

    def _mark_shared(self) -> None:
        """A list that the user's script holds too must be refilled. Any other is replaced, because the fresh object
        in its place may be a constant, as after `self.position = START`. Only the reference count tells them apart.
        """
        self.objects.append([])
        *counts, unheld = map(sys.getrefcount, self.objects)
        for node, count, known in zip(self.nodes, counts, self.references):
            if node["kind"] in _MAY_BE_REPLACED and count - unheld > known:
                node["shared"] = True

    def describe(self, value: Any) -> Node:
        cls = type(value)
        if id(value) in self.names:
            return {"kind": "landmark", "name": self.names[id(value)]}
        if self.memories and cls is torch.Tensor and _is_tensor(value) and _memory(value) in self.memories:
            return {"kind": "landmark", "name": self.memories[_memory(value)], "detached": True}
        if id(value) in self.outside and id(value) != self.root_id:
            return {"kind": "apart"}
        if cls in _CONTAINERS:
            return self._of_mapping(value) if isinstance(value, dict) else self._of_sequence(value)
        if is_code(value):
            return self._of_code(value)
        if hasattr(cls, "_capture_state"):
            with setting_apart([value, *self.objects[:1]]):
                return {"kind": "own", "class": class_name(cls), "state": value._capture_state(self.folder)}
        if cls is np.ndarray and not value.dtype.hasobject:
            return {"kind": "array", "value": value.copy("K"), "shared": value.base is not None and _is_foreign(value)}
        if cls is np.ndarray and value.dtype == object:
            return {"kind": "objects", "shape": list(value.shape), "items": list(map(self.refer, value.flat))}
        if _is_tensor(value):
            return self._of_tensor(value)
        if is_generator(value):
            return {"kind": "generator", "state": generator_state(value)}
        if isinstance(value, enum.Enum) and value.name in cls.__members__:
            return {"kind": "enum", "class": class_name(cls), "member": value.name}
        if isinstance(value, tuple) and hasattr(cls, "_fields"):
            return {"kind": "record", "class": class_name(cls), "items": list(map(self.refer, value))}
        if isinstance(value, torch.device) or (isinstance(value, np.dtype) and not value.hasobject):
            return {"kind": "default", "value": value}
        if isinstance(value, np.dtype | range | slice) or _is_machinery(cls):
            return {"kind": "apart"}
        if self.is_thorough and cls in (*TIMES.values(), datetime.timedelta):
            span = [value.days, value.seconds, value.microseconds] if cls is datetime.timedelta else None
            return {"kind": "time", "type": cls.__name__, "value": span or value.isoformat()}
        if is_walked(cls, self.packages) and not issubclass(cls, tuple(_CONTAINERS)):
            return self.of_object(value)
        if self.is_thorough and is_walked(cls, self.packages) and issubclass(cls, dict | list):
            contents = dict(dict.items(value)) if isinstance(value, dict) else list.copy(value)
            return self.of_object(value) | {"contents": self.refer(contents)}
        return {"kind": "opaque", "class": class_name(cls)}

    def of_object(self, obj: Any, skip: Iterable[str] = ()) -> Node:
        if package_of(type(obj)) not in ("torch", *sys.stdlib_module_names):
            self.packages.add(package_of(type(obj)))
        attributes = {name: self.refer(value) for name, value in attributes_of(obj, skip).items()}
        return {"kind": "object", "class": class_name(type(obj)), "attributes": attributes}

    def _of_code(self, code: Any) -> Node:
        node: Node = {"kind": "code", "name": code_name(code)}
        if isinstance(code, type):
            node["class"] = class_name(code)
        elif self.is_thorough:
            node |= {"remembers": remembered_by(code), "bound": self.refer(bound_to(code))}
        return node

    def _of_sequence(self, items: Any) -> Node:
        node: Node = {"kind": "sequence", "type": type(items).__name__}
        if type(items) is deque:
            node["maxlen"] = items.maxlen
        rows = self.is_thorough and len(items) >= _ROWS_PACKED_FROM
        if len(items) >= _PACKED_FROM and (packed := pack(list(items), rows=rows)):
            return node | {"packed": packed}
        return node | {"items": list(map(self.refer, items))}

    def _of_mapping(self, mapping: Any) -> Node:
        node: Node = {"kind": "mapping", "type": type(mapping).__name__}
        factory: Any = getattr(mapping, "default_factory", None)
        if factory in FACTORIES.values():
            node["factory"] = factory.__name__
        return node | {"keys": list(map(self.refer, mapping)), "items": list(map(self.refer, mapping.values()))}

    def _of_tensor(self, tensor: torch.Tensor) -> Node:
        is_trained = tensor.is_leaf and tensor.requires_grad
        is_view = _shares_memory(tensor)  # before `detach` adds a holder
        value, grad = tensor.detach(), tensor.grad if is_trained else None
        return {
            "kind": "tensor",
            "value": value if self.borrow else value.clone(),
            "shared": is_view,
            "device": str(tensor.device),
            "is_parameter": type(tensor) is torch.nn.Parameter,
            "requires_grad": is_trained,
            "grad": None if grad is None or grad.layout != torch.strided else grad.detach().clone(),
        }


def _is_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _memory(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _is_machinery(cls: type) -> bool:
    """Programs and guards are made again when they are needed."""
    return cls.__module__.startswith("canter.replay.") and cls is not Noise


def _is_foreign(view: np.ndarray) -> bool:
    """Whether somebody else holds the memory that a view looks at: a simulator, or another name for the array."""
    return type(view.base) is not np.ndarray or sys.getrefcount(view.base) > _LONE_BASE


def _shares_memory(tensor: torch.Tensor) -> bool:
    """Only a private function of PyTorch's sees the other names that `detach` and `.data` give to a tensor's memory."""
    if tensor._base is not None:
        return True
    if (holders := getattr(torch._C, "_storage_Use_Count", None)) is None:
        message = (
            f"PyTorch {torch.__version__} does not tell canter which tensors share memory. After a resume, those that "
            "you have tied with detach() or .data may be apart."
        )
        warnings.warn(message, ResumeWarning, stacklevel=1)
        return False
    lone = torch.empty(1, device="cpu")
    return holders(tensor.untyped_storage()._cdata) > holders(lone.untyped_storage()._cdata)


_LONE_BASE = sys.getrefcount((_view := np.zeros(2)[1:]).base)

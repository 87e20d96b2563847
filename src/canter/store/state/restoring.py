"""Nodes back into live objects, which keep their identity wherever anybody else may hold them."""

import datetime
import enum
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from canter.store.classes import class_name, find_class
from canter.store.encode import FACTORIES
from canter.store.state.capturing import MAPPINGS, SEQUENCES, TIMES, Landmarks, Node
from canter.store.state.generators import restored_generator
from canter.store.state.kinds import (
    FAMILIAR,
    ResumeWarning,
    attributes_of,
    bound_to,
    code_name,
    is_code,
    outside,
    package_of,
    remembered_by,
    set_attribute,
    setting_apart,
)
from canter.store.state.making import blank, may_be_named, rejoin
from canter.store.state.packing import unpack

_ABSENT: Any = object()
"""No live value in a place, or none that could be made for it."""


def restore(
    obj: Any, state: dict[str, Any], folder: Path, *, apart: Iterable[object] = (), landmarks: Landmarks | None = None
) -> None:
    """Puts what `capture` gave into `obj`. Each part that cannot be put back is named in a `ResumeWarning`."""
    with setting_apart(apart):
        walk = _Walk(state["nodes"], folder, obj, landmarks)
        place = "" if type(obj) is SimpleNamespace else type(obj).__name__
        if walk.value(state["root"], obj, place, must_stay=True) is not obj:
            walk.problems.append(f"{type(obj).__name__} is of another class than the one that was saved")
        walk.finish()


def restore_attributes(
    obj: Any, state: dict[str, Any], folder: Path, *, apart: Iterable[object] = (), landmarks: Landmarks | None = None
) -> None:
    """The way back for `capture_attributes`."""
    with setting_apart(apart):
        walk = _Walk(state["nodes"], folder, obj, landmarks)
        walk.pending.append((state["nodes"][0], walk.settle(0, obj), type(obj).__name__))
        walk.finish()


class _Walk:
    def __init__(self, nodes: list[Node], folder: Path, root: Any, landmarks: Landmarks | None) -> None:
        self.nodes, self.folder, self.root = nodes, folder, root
        self.landmarks, self.is_thorough = landmarks or {}, landmarks is not None
        self.outside = outside.get() - {id(root)}
        self.settled: dict[int, Any] = {}
        self.taken = {id(each) for each in self.landmarks.values() if each is not root}
        self.packages = set(FAMILIAR)
        self.pending: deque[tuple[Node, Any, str]] = deque()
        self.late: deque[tuple[Node, Any, str]] = deque()
        """What refers to objects that live elsewhere, as optimizers do, and so has to wait until those are found."""
        self.last: deque[tuple[Node, Any, str]] = deque()
        self.problems: list[str] = []

    def finish(self) -> None:
        while self.pending or self.late or self.last:
            self._fill(*(self.pending or self.late or self.last).popleft())
        for each in self.settled.values():
            rejoin(each)
            if isinstance(each, Optimizer):
                _follow_parameters(each)
        if self.problems:
            shown = "; ".join(problem.lstrip(".") for problem in self.problems[:5]) + (
                "; and more" if self.problems[5:] else ""
            )
            warnings.warn(f"The run goes on, but not exactly: {shown}.", ResumeWarning, stacklevel=3)

    def settle(self, number: int, value: Any) -> Any:
        self.settled[number] = value
        self.taken.add(id(value))
        return value

    def value(self, reference: Any, live: Any, place: str, must_stay: bool = False) -> Any:
        """What belongs in the place that now holds `live`."""
        if type(reference) is not list:
            return reference
        (number,) = reference
        node = self.nodes[number]
        if node["kind"] in ("apart", "opaque", "code", "landmark", "default"):
            return self._not_saved(node, live, place)
        if number in self.settled:
            return self.settled[number]
        if id(live) in self.outside and id(live) not in self.taken:
            return live
        is_free = id(live) not in self.taken  # two places may hold one object now, and have held two then
        self.settled[number] = _ABSENT
        in_place = is_free and (must_stay or node.get("shared", False))
        return self.settle(number, getattr(self, f"_{node['kind']}")(node, live, place, is_free, in_place))

    def _not_saved(self, node: Node, live: Any, place: str) -> Any:
        kind, is_missing = node["kind"], live is _ABSENT or live is None
        if kind == "landmark" and node["name"] in self.landmarks:
            found = self.landmarks[node["name"]]
            return found.detach() if node.get("detached") else found
        if kind == "default":
            return node["value"] if is_missing else live
        if kind == "code" and not is_missing:
            is_same = is_code(live) and code_name(live) == node["name"]
            if is_same and "bound" in node:
                self._bound(node["bound"], bound_to(live), place)
            # Of the model alone: a function that a callback holds is often told when to stop, anew in each script.
            is_stale = place.startswith(".model") and node.get("remembers") not in (None, remembered_by(live))
            if is_same and not is_stale:
                return live
        if kind == "code" and "class" in node:
            cls = find_class(node["class"], None, (nn.Module, Optimizer))
            if cls is not None and (may_be_named(cls, self.packages) or issubclass(cls, np.generic)):
                return cls
        if kind == "code" and (self.is_thorough or not is_missing):
            self.problems.append(f"{place} had become {node['name']}, and a checkpoint holds no code")
        elif kind == "opaque" and is_missing and self.is_thorough:
            self.problems.append(f"{place} had become a {_short(node)}, which a checkpoint cannot hold")
        return live

    def _bound(self, reference: Any, live: Any, place: str) -> None:
        """What a method is bound to cannot be replaced, and so is restored where it is."""
        if type(reference) is list and id(live) not in self.taken:
            self.value(reference, live, f"the object of {place.lstrip('.')}", must_stay=True)

    def _time(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        if node["type"] == "timedelta":
            return datetime.timedelta(*node["value"])
        kind: Any = TIMES[node["type"]]
        return kind.fromisoformat(node["value"])

    def _sequence(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        kind: Any = SEQUENCES[node["type"]]
        items: list[Any] | None
        if "packed" in node:
            items = unpack(node["packed"])
        elif (items := self._items(node, live if type(live) in (list, tuple, deque) else (), place)) is None:
            return live
        if kind is deque and not (type(live) is deque and live.maxlen == node["maxlen"] and in_place):
            return deque(items, node["maxlen"])
        if type(live) is not kind or kind in (tuple, frozenset) or not in_place:
            return kind(items)
        live.clear()
        (live.update if kind is set else live.extend)(items)
        return live

    def _items(self, node: Node, live: Iterable[Any], place: str) -> list[Any] | None:
        """None if one of them cannot be made."""
        present = dict(enumerate(live))
        items = [self.value(item, present.get(n, _ABSENT), f"{place}[{n}]") for n, item in enumerate(node["items"])]
        return None if any(item is _ABSENT for item in items) else items

    def _mapping(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        kind = MAPPINGS[node["type"]]
        present = dict(live) if isinstance(live, dict) else {}
        if type(live) is kind and in_place:
            result = live
        elif kind is not defaultdict:
            result = kind()
        elif factory := FACTORIES.get(node.get("factory", "")) or getattr(live, "default_factory", None):
            result = defaultdict(factory)
        else:
            self.problems.append(f"{place} is a defaultdict that was made during the run")
            return live
        queue = self.late if any(type(key) is list for key in node["keys"]) else self.pending
        queue.append((node | {"present": present}, result, place))
        return result

    def _array(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        value = node["value"]
        if type(live) is np.ndarray and is_free and (live.shape, live.dtype) == (value.shape, value.dtype):
            if in_place and live.tobytes() == value.tobytes():
                return live
            if in_place and live.flags.writeable:
                np.copyto(live, value)
                return live
        return value.copy("K")

    def _objects(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        items = self._items(node, live.flat if type(live) is np.ndarray else (), place)
        return live if items is None else np.fromiter(items, object, len(items)).reshape(node["shape"])

    def _tensor(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        value, is_weight = node["value"], node["is_parameter"] or node["requires_grad"]
        is_usable = isinstance(live, Tensor) and live.is_leaf and not live.is_inference()
        if is_usable and is_free and (in_place or is_weight):
            if nn.parameter.is_lazy(live):
                live.materialize(value.shape, dtype=value.dtype)
            if (live.shape, live.dtype) == (value.shape, value.dtype) and 0 not in live.stride():
                live.detach().copy_(value)
            else:
                live.data = value.to(live.device, copy=True)
        else:
            is_there = node["device"] == "cpu" or torch.cuda.is_available()
            live = value.to(live.device if is_usable else node["device"] if is_there else "cpu", copy=True)
            live = nn.Parameter(live, False) if node["is_parameter"] else live
        live.requires_grad_(node["requires_grad"])
        live.grad = None if node["grad"] is None else node["grad"].to(live.device, copy=True)
        return live

    def _generator(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        return restored_generator(node["state"], live if is_free else None)

    def _enum(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        cls = self._class(node, live, enum.Enum, place)
        return live if cls is None else cls.__members__[node["member"]]

    def _record(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        cls = self._class(node, live, tuple, place)
        items = self._items(node, live if isinstance(live, tuple) else (), place)
        return live if cls is None or items is None else tuple.__new__(cls, items)

    def _own(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        if class_name(type(live)) != node["class"]:
            self.problems.append(f"{place} had become a {_short(node)}, which a checkpoint cannot make")
            return live
        with setting_apart([live, self.root]):
            live._restore_state(node["state"], self.folder)
        return live

    def _object(self, node: Node, live: Any, place: str, is_free: bool, in_place: bool) -> Any:
        if (cls := self._class(node, live, object, place)) is None:
            return live
        if package_of(cls) not in ("torch", *sys.stdlib_module_names):
            self.packages.add(package_of(cls))
        queue = self.late if issubclass(cls, Optimizer) else self.pending
        if type(live) is cls and is_free:
            queue.append((node, live, place))
            return live
        if (made := blank(cls, self.packages, self.landmarks.values())) is None:
            self.problems.append(f"{place} had become a {_short(node)}, which a checkpoint cannot make")
            return live
        queue.append((node | {"like": live if type(live) is cls and not attributes_of(made) else None}, made, place))
        return made

    def _class(self, node: Node, live: Any, base: type, place: str) -> Any:
        if class_name(type(live)) == node["class"]:
            return type(live)
        cls = find_class(node["class"], None, (base,))
        if cls is None or not issubclass(cls, base):
            self.problems.append(f"{place} had become a {_short(node)}, which no imported module defines")
            return None
        return cls

    def _fill(self, node: Node, target: Any, place: str) -> None:
        if node["kind"] == "mapping":
            keys = [self.value(key, _ABSENT, f"a key of {place}") for key in node["keys"]]
            if any(key is _ABSENT for key in keys):
                target.update({key: value for key, value in node["present"].items() if key not in target})
                return
            present = node["present"]
            if type(target) is defaultdict and target.default_factory and "factory" not in node:
                present = {key: target.default_factory() for key in keys} | present  # they may hold code too
            names = [f"{place}[{key!r}]" if type(key) in (str, int) else place for key in keys]
            values = [
                self.value(item, present.get(key, _ABSENT), name) for key, item, name in zip(keys, node["items"], names)
            ]
            target.clear()
            for key, value in zip(keys, values):
                if value is not _ABSENT:
                    target[key] = value
            return
        if node["kind"] == "contents":
            target.clear()
            (target.update if isinstance(target, dict) else target.extend)(node["contents"])
            return
        if "contents" in node:
            was = dict(dict.items(target)) if isinstance(target, dict) else list.copy(target)
            self.last.append(
                ({"kind": "contents", "contents": self.value(node["contents"], was, place)}, target, place)
            )
        present = attributes_of(target if node.get("like") is None else node["like"])
        for name, reference in node["attributes"].items():
            live = present.get(name, _ABSENT)
            if (value := self.value(reference, live, f"{place}.{name}")) is not _ABSENT:
                set_attribute(target, name, value)
            elif "like" in node and not self.is_thorough:
                self.problems.append(f"{place}.{name} was made during the run, and is not data")


def _follow_parameters(optimizer: Optimizer) -> None:
    """A run may go on on another device. PyTorch counts steps on the CPU, unless the whole step is on the device."""
    for group in getattr(optimizer, "param_groups", ()):
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value.device != parameter.device:
                    stays = name == "step" and value.is_cpu and not (group.get("fused") or group.get("capturable"))
                    state[name] = value if stays else value.to(parameter.device)


def _short(node: Node) -> str:
    return node["class"].rpartition(":")[2]

"""Python values to JSON nodes, with their arrays and pickles set aside. `decode` is the way back.

None, booleans, strings, ordinary numbers, lists and dicts with string keys are themselves. Anything else is an object
with a tag under ``"$"``. Files outlive releases: add tags, and never change what an existing one means.
"""

import contextlib
import copy
import enum
import inspect
import math
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces

from canter.ops.schedules import (
    OWN_SCHEDULES,
    ConstantSchedule,
    FloatSchedule,
    LinearSchedule,
    ProportionalSchedule,
    Schedule,
    TableSchedule,
    tabulate,
)
from canter.store.classes import class_name, class_token
from canter.store.lost import LostSchedule
from canter.store.tensors import PartlyFilled, TensorWriter, torch_dtype_name

Node = Any
Place = tuple[str, ...]

FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, dict, set)}
"""What a defaultdict that is stored as data may make."""
LONGEST_RANGE = 1 << 16  # whatever is given one may loop over it
TAG = "$"
MAX_NESTING = 32
MAX_INT_BITS = 1 << 15  # dividing longer ones, as a range or a seed does, takes quadratic time
MAX_SEED_POOL = 64
BIT_GENERATORS: dict[str, type[np.random.BitGenerator]] = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


class _TooDeep(Exception):
    pass


def tagged(tag: str, **fields: Node) -> Node:
    return {TAG: tag, **fields}


class Encoder:
    """Encodes the values of one archive, and keeps the tensors and pickles that they refer to."""

    def __init__(self) -> None:
        self.tensors = TensorWriter()
        self.pickles: list[bytes] = []
        self._tables: dict[int, tuple[Any, TableSchedule]] = {}  # `learning_rate` is in `lr_schedule` too

    def top(self, key: str, value: Any, is_schedule: bool) -> Node:
        try:
            return self._schedule(value, (key,)) if is_schedule and callable(value) else self._encode(value, (key,))
        except _TooDeep:  # most likely it contains itself
            return self._pickle(value, (key,))

    def _encode(self, value: Any, place: Place) -> Node:
        if len(place) > MAX_NESTING:
            raise _TooDeep
        kind = type(value)
        if value is None or kind is str or kind is bool:
            return value
        if kind is torch.Tensor and (node := self._torch(value, place)):  # a model is mostly these
            return node
        for family in (self._scalar, self._container, self._numpy, self._torch, self._space, self._by_name):
            if (node := family(value, place)) is not None:
                return node
        if type(value) in (FloatSchedule, *OWN_SCHEDULES) or _takes_progress(value):
            return self._schedule(value, place)
        return self._pickle(value, place)

    def _items(self, items: Iterable[Any], place: Place) -> list[Node]:
        return [self._encode(item, (*place, str(index))) for index, item in enumerate(items)]

    def _pairs(self, mapping: dict[Any, Any], place: Place) -> list[Node]:
        pairs = []
        for key, value in mapping.items():
            inner = (*place, str(key))
            pairs.append([key if type(key) is str else self._encode(key, inner), self._encode(value, inner)])
        return pairs

    def _fields(self, tag: str, place: Place, **fields: Any) -> Node:
        return tagged(tag, **{name: self._encode(value, (*place, name)) for name, value in fields.items()})

    # Each family returns None for a value that is not one of its own. Types are matched exactly, because a subclass
    # would come back without its behaviour.

    def _scalar(self, value: Any, place: Place) -> Node:
        if type(value) is int and value.bit_length() <= MAX_INT_BITS:
            return value if value.bit_length() < 64 else tagged("int", hex=hex(value))
        if type(value) is float:
            return value if math.isfinite(value) else tagged("float", text=repr(value))
        if type(value) is complex:
            return tagged("complex", text=repr(value))
        if type(value) is bytes:
            return tagged("bytes", entry=self.tensors.add("/".join(place), np.frombuffer(value, np.uint8)))
        if isinstance(value, Path):
            return tagged("path", text=value.as_posix())
        return None

    def _container(self, value: Any, place: Place) -> Node:
        kind = type(value)
        if kind is list:
            return self._items(value, place)
        if kind in (tuple, set, frozenset, torch.Size):
            return tagged(kind.__name__.lower(), items=self._items(value, place))
        if kind is deque:
            return tagged("deque", items=self._items(value, place), maxlen=value.maxlen)
        if kind is dict:
            pairs = self._pairs(value, place)
            return (
                dict(pairs) if TAG not in value and all(type(k) is str for k in value) else tagged("dict", pairs=pairs)
            )
        if kind is defaultdict and value.default_factory in FACTORIES.values():
            return tagged("default_dict", factory=value.default_factory.__name__, pairs=self._pairs(value, place))
        if kind is range and not value[LONGEST_RANGE:]:
            return tagged("range", items=self._items((value.start, value.stop, value.step), place))
        if kind is OrderedDict:
            node = tagged("ordered_dict", pairs=self._pairs(value, place))
            if hasattr(value, "_metadata"):  # a state dict's layer versions, which `load_state_dict` reads
                node["metadata"] = self._encode(value._metadata, (*place, "_metadata"))
            return node
        return None

    def _numpy(self, value: Any, place: Place) -> Node:
        if isinstance(value, np.dtype) and not value.hasobject:
            return self._fields("numpy.dtype", place, descr=np.lib.format.dtype_to_descr(value))
        if isinstance(value, np.generic) and not value.dtype.hasobject:
            if value.dtype.kind in "biuf" and value.itemsize <= 8:
                return tagged("numpy.number", dtype=value.dtype.name, value=self._encode(value.item(), place))
            return tagged("numpy.scalar", array=self._encode(np.asarray(value), place))
        if type(value) in (np.ndarray, np.memmap):
            if value.dtype == object:
                return tagged("numpy.objects", shape=list(value.shape), items=self._items(value.flat, place))
            if not value.dtype.hasobject:
                descr = self._encode(np.lib.format.dtype_to_descr(value.dtype), place)
                entry = self.tensors.add("/".join(place), value)
                return tagged("numpy.array", entry=entry, descr=descr, shape=list(value.shape))
        if type(value) is PartlyFilled:
            descr = self._encode(np.lib.format.dtype_to_descr(value.array.dtype), place)
            entry = self.tensors.add_partly_filled("/".join(place), value)
            return tagged("numpy.array", entry=entry, descr=descr, shape=list(value.array.shape))
        if type(value) is np.random.Generator and type(value.bit_generator) in BIT_GENERATORS.values():
            bits = value.bit_generator
            return self._fields("numpy.generator", place, state=bits.state, seeds=_seed_state(bits.seed_seq))
        return None

    def _torch(self, value: Any, place: Place) -> Node:
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
                return None
            return tagged(
                "torch.parameter" if type(value) is torch.nn.Parameter else "torch.tensor",
                entry=self.tensors.add("/".join(place), value),
                dtype=torch_dtype_name(value.dtype),
                shape=list(value.shape),
                requires_grad=value.requires_grad,
            )
        if isinstance(value, torch.dtype):
            return tagged("torch.dtype", name=torch_dtype_name(value))
        if isinstance(value, torch.device):
            return tagged("torch.device", name=str(value))
        if type(value) is torch.Generator:
            return self._fields("torch.generator", place, device=str(value.device), state=value.get_state().numpy())
        return None

    def _space(self, space: Any, place: Place) -> Node:
        if isinstance(space, spaces.Box):
            bounded = {"bounded_below": space.bounded_below, "bounded_above": space.bounded_above}
            # An integer Box holds an infinite bound as its dtype's extreme, and only these flags tell them apart.
            flags = {} if space.low.dtype.kind == "f" or space.is_bounded() else bounded
            node = self._fields("space.box", place, low=np.asarray(space.low), high=np.asarray(space.high), **flags)
        elif isinstance(space, spaces.Discrete):
            node = tagged("space.discrete", n=int(space.n), start=int(space.start), dtype=str(space.dtype))
        elif isinstance(space, spaces.MultiDiscrete):
            node = self._fields("space.multi_discrete", place, nvec=space.nvec, start=space.start)
        elif isinstance(space, spaces.MultiBinary):
            node = tagged("space.multi_binary", n=np.asarray(space.n).tolist())
        elif isinstance(space, spaces.Dict):
            node = tagged("space.dict", pairs=self._pairs(space.spaces, place))
        elif isinstance(space, spaces.Tuple):
            node = tagged("space.tuple", items=self._items(space.spaces, place))
        else:
            return None
        if not type(space).__module__.startswith("gymnasium.spaces."):  # a network needs only the base class's data
            self._keep_copy(node, space)
        return node

    def _by_name(self, value: Any, place: Place) -> Node:
        if isinstance(value, type) and not isinstance(value, types.GenericAlias):
            return self._class(value)
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return tagged("enum", type=self._class(type(value)), member=value.name)
        if isinstance(value, tuple) and hasattr(value, "_fields") and not getattr(value, "__dict__", None):
            return tagged("named_tuple", type=self._class(type(value)), items=self._items(value, place))
        return None

    def _class(self, cls: type) -> Node:
        node = tagged("class", name=class_name(cls))
        if token := class_token(cls):
            node["token"] = token
        if not node["name"].startswith(("canter.", "torch.nn:", "torch.optim:")):
            self._keep_copy(node, cls)
        return node

    def _schedule(self, schedule: Any, place: Place) -> Node:
        if type(schedule) is FloatSchedule:
            return tagged("schedule.float", of=self._schedule(schedule.value_schedule, place))
        if type(schedule) is ConstantSchedule:
            return self._fields("schedule.constant", place, value=schedule.val)
        if type(schedule) is LinearSchedule:
            fields = {"start": schedule.start, "end": schedule.end, "end_fraction": schedule.end_fraction}
            return self._fields("schedule.linear", place, **fields)
        if type(schedule) is ProportionalSchedule:
            return self._fields("schedule.proportional", place, start=schedule.start)
        if type(schedule) is LostSchedule:
            return tagged("schedule.lost", option=schedule.option, function=schedule.function)
        if id(schedule) in self._tables:
            table = self._tables[id(schedule)][1]
        elif type(schedule) is not TableSchedule:
            name = str(getattr(schedule, "__name__", type(schedule).__name__))
            try:
                table = tabulate(lambda progress: snapshot_of_schedule(schedule)(progress), name)
            except Exception:  # not a function of progress alone; the weights are worth saving all the same
                return self._pickle(schedule, place)
            self._tables[id(schedule)] = schedule, table
        else:
            table = schedule
        columns = {"progress": np.array(table.progress), "values": np.array(table.values)}
        return self._fields("schedule.table", place, name=table.__name__, **columns)

    def _pickle(self, value: Any, place: Place) -> Node:
        try:
            self.pickles.append(cloudpickle.dumps(value, protocol=5))
        except Exception as error:
            raise TypeError(
                f"Cannot save {'.'.join(place)}, a {type(value).__name__}: {error}. Nothing was written; "
                f"a model leaves it out with save(path, exclude=[{place[0]!r}])."
            ) from error
        return tagged("pickle", type=class_name(type(value)), copy=len(self.pickles) - 1)

    def _keep_copy(self, node: Node, value: Any) -> None:
        with contextlib.suppress(TypeError):
            node["copy"] = self._pickle(value, ("",))["copy"]


def _seed_state(seeds: Any) -> dict[str, Any] | None:
    """What a generator's `spawn` draws on, in plain integers."""
    if not isinstance(seeds, np.random.SeedSequence) or seeds.pool_size > MAX_SEED_POOL:
        return None
    state: dict[str, Any] = dict(seeds.state)
    return state | {key: [int(word) for word in np.array(state[key], object).flat] for key in ("entropy", "spawn_key")}


def _takes_progress(value: Any) -> bool:
    """Whether a callable declares itself a schedule, by the name of its only parameter."""
    try:
        return list(inspect.signature(value).parameters) == ["progress_remaining"]
    except (TypeError, ValueError):
        return False


def snapshot_of_schedule(schedule: Schedule) -> Schedule:
    """A shallow copy, so that sampling a schedule that counts its own calls does not move it on."""
    if type(schedule) is FloatSchedule:
        return FloatSchedule(snapshot_of_schedule(schedule.value_schedule))
    if type(schedule) is types.MethodType:
        return types.MethodType(schedule.__func__, copy.copy(schedule.__self__))
    if not isinstance(schedule, types.FunctionType):
        return copy.copy(schedule)
    if not schedule.__closure__:
        return schedule
    cells = tuple(types.CellType(cell.cell_contents) for cell in schedule.__closure__)
    twin = types.FunctionType(schedule.__code__, schedule.__globals__, None, schedule.__defaults__, cells)
    twin.__kwdefaults__ = schedule.__kwdefaults__
    return twin

"""From a parsed pickle to values. Only the calls listed here have a meaning, unless the file is trusted."""

import io
import numbers
import pkgutil
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.ops.schedules import ConstantSchedule, FloatSchedule, LinearSchedule, TableSchedule
from canter.store.classes import DEFAULT_BASES, obstacle_to
from canter.store.decode import base_for, checked, hashable, multi_binary, replacement_for, untrusted
from canter.store.encode import FACTORIES, LONGEST_RANGE, Place
from canter.store.errors import ArchiveError, UntrustedError
from canter.store.limits import Allowance
from canter.store.lost import LostSchedule
from canter.store.pickled import arrays
from canter.store.pickled.functions import Version, as_line, read_function
from canter.store.pickled.names import counterpart, look_up, name_of_class, own_name
from canter.store.pickled.parse import DICT, Call, Name, called, fields

MAX_DEPTH = 64
_NODE_BYTES = 8
_SEARCH_BYTES = 1000
"""What it costs to look a class up, or to read a function."""
_UNKNOWN: Any = object()
_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_FACTORIES = {f"builtins.{name}": kind for name, kind in FACTORIES.items()}
_PLAIN_BASES = (
    Name("stable_baselines3.common.noise", "ActionNoise"),
    Name("stable_baselines3.common.running_mean_std", "RunningMeanStd"),
)
"""Objects of these classes are no more than their attributes."""


class Builder:
    """Builds the values of one pickle. The options are `Decoder`'s.

    :param storages: those of the torch file that the pickle is in.
    :param python: the release that wrote the file, if it says.
    """

    def __init__(
        self,
        allowance: Allowance,
        storages: arrays.Storages | None = None,
        *,
        trust: bool = False,
        python: Version | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        expected: Mapping[str, type] | None = None,
        top_keys: Collection[str] = (),
    ) -> None:
        self._allowance, self._storages, self._trust, self._python = allowance, storages, trust, python
        self._custom_objects, self._expected, self._top_keys = custom_objects or {}, expected or {}, top_keys
        self._built: dict[int, tuple[Any, int, Any]] = {}
        self._depth = 0
        self._running = False

    def build(self, node: Any, place: Place) -> Any:
        """A node that is met again gives the same object, but costs the same again: so does any walk over it."""
        spend = self._allowance.spend
        if not isinstance(node, Call | Name | tuple):
            spend(_NODE_BYTES + (len(node) if isinstance(node, str | bytearray) else 0))
            return bytes(node) if isinstance(node, bytearray) else node
        if type(node) is Call and node.function is DICT and not (node.items or self._trust):
            spend(_NODE_BYTES)
            return {}  # a hindsight buffer has a million of these
        if id(node) in self._built:
            value, cost, _ = self._built[id(node)]
            spend(cost)
            return value
        if self._depth >= MAX_DEPTH:
            raise ArchiveError(f"{place[0]} contains itself, or nests deeper than the limit of {MAX_DEPTH} levels")
        before = self._allowance.spent
        spend(_NODE_BYTES)
        self._depth += 1
        try:
            value = self._make(node, place)
        finally:
            self._depth -= 1
        if self._trust or not isinstance(value, type):  # a class is judged anew in each place
            self._built[id(node)] = value, self._allowance.spent - before, node
        return value

    def child(self, node: Any, parent: Place, key: Any) -> Any:
        place = (*parent, str(key))
        if self._custom_objects and (name := replacement_for(place, key, self._custom_objects, self._top_keys)):
            return self._custom_objects[name]
        return self.build(node, place)

    def schedule(self, node: Any, place: Place) -> Any:
        """A value that may be a function of progress. One that cannot be read becomes a `LostSchedule`."""
        self._allowance.spend(_SEARCH_BYTES)
        function = read_function(node)
        if own_name(getattr(node, "function", None)) == "FloatSchedule":
            return FloatSchedule(self._within(fields(node)["value_schedule"], place))
        if function and function.module == "stable_baselines3.common.utils":
            if function.name == "get_schedule_fn.<locals>.<lambda>":
                return FloatSchedule(self._within(function.free["value_schedule"], place))
            if function.name == "constant_fn.<locals>.func":
                return ConstantSchedule(*self._numbers(function.free, place, "val"))
            if function.name == "get_linear_fn.<locals>.func":
                return LinearSchedule(*self._numbers(function.free, place, "start", "end", "end_fraction"))
        if function and (line := as_line(function, self._python, lambda part: self._if_data(part, place))):
            return line
        try:
            return self.build(node, place)
        except UntrustedError:
            source = function.name if function else name_of_class(getattr(node, "function", node))
            return LostSchedule(place[0], str(source) if isinstance(source, str | Name) else "without a name")

    def _within(self, node: Any, place: Place) -> Any:
        if len(place) > MAX_DEPTH:
            raise ArchiveError(f"{place[0]} contains itself")
        return self.schedule(node, (*place, "value_schedule"))

    def _if_data(self, node: Any, place: Place) -> Any:
        is_data = not isinstance(node, Call | Name) or called(node) in ("numpy.scalar", "_codecs.encode")
        return self.build(node, place) if is_data else None

    def _numbers(self, nodes: Mapping[str, Any], place: Place, *names: str) -> list[float]:
        return [float(checked(self.build(nodes[name], place), numbers.Real)) for name in names]

    def _make(self, node: Any, place: Place) -> Any:
        if isinstance(node, tuple):
            return tuple(self._items(node, place))
        if name := name_of_class(node):
            return self._class(node, name, place)
        for family in (self._builtin, self._numpy, self._torch, self._space, self._own, self._plain_object):
            if (value := family(called(node), node, place)) is not _UNKNOWN:
                return value
        if self._trust:
            return self._run(node, place)
        what = "a function" if read_function(node) else f"a pickled {name_of_class(node.function) or 'object'}"
        raise untrusted(place, what)

    def _items(self, nodes: Any, place: Place) -> list[Any]:
        return [self.child(node, place, index) for index, node in enumerate(nodes)]

    def _pairs(self, node: Call, place: Place) -> list[tuple[Any, Any]]:
        keys = hashable([self.build(key, place) for key in node.items[::2]])
        return [(key, self.child(value, place, key)) for key, value in zip(keys, node.items[1::2], strict=True)]

    def _bytes(self, node: Any, place: Place) -> bytearray:
        """The file's own memory, without a copy."""
        data = node if isinstance(node, bytearray) else bytearray(checked(self.build(node, place), (bytes, bytearray)))
        self._allowance.spend(len(data))
        return data

    # Each family returns _UNKNOWN for a call that is not one of its own.

    def _builtin(self, name: str | None, node: Call, place: Place) -> Any:
        match name:
            case "builtins.list" if not node.args:
                return self._items(node.items, place)
            case "builtins.dict" | "collections.OrderedDict" if not node.args:
                mapping: Any = {} if name == "builtins.dict" else OrderedDict()
                if self._running:  # a function's globals can hold the function
                    self._built[id(node)] = mapping, 0, node
                mapping.update(self._pairs(node, place))
                if name != "builtins.dict" and (state := fields(node.state)).get("_metadata"):
                    mapping._metadata = self.build(state["_metadata"], place)
                return mapping
            case "builtins.set" | "builtins.frozenset":
                members = self.build(node.args[0], place) if node.args else self._items(node.items, place)
                return (set if name == "builtins.set" else frozenset)(hashable(checked(members, (list, tuple))))
            case "collections.defaultdict" if all(isinstance(f, Name) and f.short in _FACTORIES for f in node.args):
                return defaultdict(_FACTORIES[node.args[0].short] if node.args else None, self._pairs(node, place))
            case "builtins.range" | "builtins.xrange" if not range(*node.args)[LONGEST_RANGE:]:
                return range(*node.args)
            case "collections.deque":
                return deque(self._items(node.items, place), node.args[1] if node.args[1:] else None)
            case "builtins.complex":
                return complex(*node.args)
            case "builtins.bytes" if not node.args:
                return b""
            case "_codecs.encode" if node.args[1] == "latin1":
                return checked(self.build(node.args[0], place), str).encode("latin1")
            case "pathlib.PosixPath" | "pathlib.WindowsPath" | "pathlib.Path":
                return Path(*self._items(node.args, place))
        return _UNKNOWN

    def _numpy(self, name: str | None, node: Call, place: Place) -> Any:
        match name:
            case "numpy.dtype":
                return arrays.read_dtype(node)
            case "numpy.scalar":
                return arrays.read_array(self._bytes(node.args[1], place), arrays.read_dtype(node.args[0]), (), "C")[()]
            case "numpy._reconstruct" if isinstance(node.args[0], Name) and node.args[0].short == "numpy.ndarray":
                shape, dtype, is_fortran, contents = node.state[-4:]
                if called(contents) == "builtins.list":  # objects are listed in C's order, whatever the array's
                    return arrays.read_array(self.build(contents, place), arrays.read_dtype(dtype), shape, "C")
                order = "F" if is_fortran else "C"
                return arrays.read_array(self._bytes(contents, place), arrays.read_dtype(dtype), shape, order)
            case "numpy._frombuffer":
                contents, dtype, shape, order, *axes = node.args
                data, order = self._bytes(contents, place), "F" if order == "F" else "C"
                array = arrays.read_array(data, arrays.read_dtype(dtype), shape, order)
                return array.transpose(arrays.whole_numbers(axes[0])) if axes and axes[0] else array
        return _UNKNOWN

    def _torch(self, name: str | None, node: Call, place: Place) -> Any:
        match name:
            case "torch.<storage>" if self._storages:
                return arrays.read_storage(node, self._storages)
            case "torch._load_from_bytes":
                stream = io.BytesIO(self._bytes(node.args[0], place))
                return arrays.read_storage(*arrays.parse_torch_file(stream, self._allowance))
            case "torch._rebuild_tensor_v2":
                storage, offset, shape, strides, requires_grad = node.args[:5]
                flat = checked(self.build(storage, place), torch.Tensor)
                tensor = flat.as_strided(arrays.whole_numbers(shape), arrays.whole_numbers(strides), offset)
                self._allowance.spend(tensor.numel() * tensor.element_size())  # a stride of 0 fills any shape
                return tensor.detach().requires_grad_(requires_grad)
            case "torch._rebuild_parameter":
                return torch.nn.Parameter(checked(self.build(node.args[0], place), torch.Tensor), node.args[1] is True)
            case "torch.Size":
                return torch.Size(arrays.whole_numbers(node.args[0]))
            case "torch.device":
                return torch.device(*self._items(node.args, place))
        return _UNKNOWN

    def _space(self, name: str | None, node: Call, place: Place) -> Any:
        """Gym's or Gymnasium's, from those of its attributes that all releases have."""
        if name not in [f"gymnasium.{kind}" for kind in _SPACES]:
            return _UNKNOWN
        state = fields(node)

        def part(key: str, kind: Any, default: Any = None) -> Any:
            return checked(self.build(state[key], place), kind) if key in state else default

        dtype = part("dtype", (np.dtype, type(None)), np.dtype(np.int64))
        if dtype is not None and dtype.kind not in "biuf":  # each bound would be widened to the longest string
            raise ArchiveError(f"{place[0]} is a space of {dtype}, and not of numbers")
        match node.function.name:
            case "Box":
                low, high = (np.array(part(key, (np.ndarray, np.generic)), dtype) for key in ("low", "high"))
                return spaces.Box(low, high, low.shape, dtype.type)
            case "Discrete":
                options: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}
                return spaces.Discrete(part("n", numbers.Integral), start=part("start", numbers.Integral, 0), **options)
            case "MultiDiscrete":
                return spaces.MultiDiscrete(part("nvec", np.ndarray), dtype, start=part("start", np.ndarray))
            case "MultiBinary":
                shape = np.asarray(part("n", (numbers.Integral, tuple, list, np.ndarray)), int).tolist()
                return multi_binary(shape, self._allowance, 2)
            case "Dict":
                return spaces.Dict(list(part("spaces", dict).items()))  # given as pairs, the keys are not sorted
        return spaces.Tuple(part("spaces", (tuple, list)))

    def _own(self, name: str | None, node: Call, place: Place) -> Any:
        """Stable-Baselines3's small classes, and the two other forms in which schedules are known to come."""
        match own_name(node.function):
            case "FloatSchedule":
                return self.schedule(node, place)
            case "ConstantSchedule":
                return ConstantSchedule(*self._numbers(fields(node), place, "val"))
            case "LinearSchedule":
                return LinearSchedule(*self._numbers(fields(node), place, "start", "end", "end_fraction"))
            case "TrainFreq" | "RNNStates":
                cls: Any = look_up(node.function, ())
                return cls._make(self._items(node.args, place)) if cls else _UNKNOWN
            case "TrainFrequencyUnit" | "GoalSelectionStrategy":
                cls = look_up(node.function, ())
                return cls(checked(node.args[0], (int, str))) if cls else _UNKNOWN
        if name == "builtins.getattr" and own_name(node.args[0]) in ("TrainFrequencyUnit", "GoalSelectionStrategy"):
            cls = look_up(node.args[0], ())  # as some releases of Python 3.11 pickle the member of an enum
            return cls.__members__[checked(node.args[1], str)]
        if name == "rl_zoo3.SimpleLinearSchedule":
            return LinearSchedule(self._numbers(fields(node), place, "initial_value")[0], 0.0, 1.0)
        if (
            name == "functools.partial"
            and isinstance(function := node.args[0], Name)
            and function.short == "numpy.interp"
        ):
            _, positional, table, _ = node.state
            if positional == () and fields(table).keys() == {"xp", "fp"}:  # how `canter convert` writes a table
                return TableSchedule(*(checked(self.build(fields(table)[key], place), list) for key in ("xp", "fp")))
        return _UNKNOWN

    def _plain_object(self, name: str | None, node: Call, place: Place) -> Any:
        if not node.is_new or node.args or self._running:
            return _UNKNOWN
        self._allowance.spend(_SEARCH_BYTES)
        bases = tuple(map(counterpart, _PLAIN_BASES))
        if (cls := look_up(node.function, bases)) is None or not issubclass(cls, bases):
            return _UNKNOWN
        value: Any = object.__new__(cls)
        if cls.__name__ in ("NormalActionNoise", "OrnsteinUhlenbeckActionNoise"):
            vars(value)["_dtype"] = np.float32  # which releases before 2.0 do not store
        vars(value).update({key: self.child(part, place, key) for key, part in fields(node).items()})
        return value

    def _class(self, node: Name | Call, name: Name, place: Place) -> Any:
        self._allowance.spend(_SEARCH_BYTES)
        base = base_for(place, self._expected)
        if name.module == "torch" and isinstance(dtype := vars(torch).get(name.name), torch.dtype):
            return dtype
        cls = look_up(node, (base,) if base else DEFAULT_BASES)
        if self._trust:
            return cls or (self._run(node, place) if isinstance(node, Call) else _imported(name))
        if obstacle := obstacle_to(cls, base):
            raise untrusted(place, f"the class or function {name}, {obstacle}")
        return cls

    def _run(self, node: Call, place: Place) -> Any:
        """What Python's unpickler would do. Only for a file that is trusted."""
        if (read_function(node) or name_of_class(node)) and self._python != sys.version_info[:2]:
            where = ".".join(place)
            raise UntrustedError(  # the interpreter could crash on it
                f"{where} holds the bytecode of another Python. Pass custom_objects={{{where!r}: ...}} to supply it."
            )
        was_running, self._running = self._running, True
        try:
            function, args = self.build(node.function, place), self.build(node.args, place)
            value = function.__new__(function, *args) if node.is_new else function(*args)
            self._built[id(node)] = value, 0, node
            for key, item in self._pairs(node, place) if node.keyed else ():
                value[key] = item
            for item in () if node.keyed else self._items(node.items, place):
                value.append(item)
            if node.state is not None:
                setter = _imported(node.setter) if node.setter else _set_state
                setter(value, self.build(node.state, place))
            return value
        finally:
            self._running = was_running


def _imported(name: Name) -> Callable[..., Any]:
    module = "builtins" if name.module == "__builtin__" else name.module
    return counterpart(name) or pkgutil.resolve_name(f"{module}:{name.name}")


def _set_state(value: Any, state: Any) -> None:
    if hasattr(value, "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    for name, part in {**(attributes or {}), **(slots or {})}.items():
        object.__setattr__(value, name, part)

"""JSON nodes back to Python values. Nothing that the file names is called or imported unless it is trusted."""

import enum
import itertools
import math
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.ops.schedules import ConstantSchedule, FloatSchedule, LinearSchedule, ProportionalSchedule, TableSchedule
from canter.store.classes import DEFAULT_BASES, find_class, obstacle_to
from canter.store.encode import BIT_GENERATORS, FACTORIES, LONGEST_RANGE, MAX_INT_BITS, MAX_SEED_POOL, TAG, Node, Place
from canter.store.errors import ArchiveError, NewerFormatError, UntrustedError
from canter.store.limits import Allowance
from canter.store.lost import LostSchedule
from canter.store.tensors import Entries

_PLAIN_TYPES = (bool, int, float)
MAX_EQUAL_HASHES = 256
MAX_CLASSES = 500  # a search for one can take milliseconds
_ROW_BYTES = 128  # of the Python object that a loop over an array makes for each row
_SWITCH_BYTES = 32  # in the lists of a distribution or a mask
_LONGEST_PLACE = 1000
_HOLDERS = ("numpy.array", "tuple", "dict", "ordered_dict", "default_dict", "named_tuple")
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}


@dataclass(frozen=True)
class Ledger:
    """What all the decoders of one file have handed out.

    :ivar room: for values that can take more memory than their bytes do, once they are copied or looped over.
    :ivar taken: the entries that have been decoded.
    """

    room: Allowance
    taken: set[str] = field(default_factory=set)
    classes: dict[tuple[Any, ...], type | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Decoder:
    """Decodes one top-level value.

    :param entries: gives each tensor entry's bytes, reading them on the first call.
    :param copy: gives a pickle by its number.
    :param padded: an array may be longer than what the file holds of it.
    :param custom_objects: replacements, by a key's name or by its dotted place.
    :param top_keys: names that mean a top-level value, and so replace nothing nested.
    """

    entries: Callable[[], Entries]
    copy: Callable[[int], bytes]
    ledger: Ledger
    padded: bool
    trust: bool
    custom_objects: Mapping[str, Any]
    expected: Mapping[str, type]
    top_keys: Collection[str]

    def decode(self, node: Node, place: Place) -> Any:
        if isinstance(node, list):
            return self._items(node, place)
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {key: self._child(child, place, key) for key, child in node.items()}
        family, _, name = node[TAG].rpartition(".")
        if self.padded and node[TAG] not in _HOLDERS:  # anything else may copy its arrays
            return replace(self, padded=False).decode(node, place)
        readers = {
            "": self._python,
            "numpy": self._numpy,
            "torch": self._torch,
            "space": self._space,
            "schedule": self._schedule,
        }
        value = readers[family](name, node, place) if family in readers else None
        if value is None and node[TAG] != "pickle":
            raise NewerFormatError(
                f"{'.'.join(place)} is a {node[TAG]!r}, which only a newer release of canter can read"
            )
        return value

    def _child(self, node: Node, parent: Place, key: Any) -> Any:
        place = (*parent, str(key))
        if self.custom_objects and (name := replacement_for(place, key, self.custom_objects, self.top_keys)):
            return self.custom_objects[name]
        return self.decode(node, place)

    def _items(self, nodes: list[Node], place: Place) -> list[Any]:
        return [self._child(node, place, index) for index, node in enumerate(nodes)]

    def _pairs(self, pairs: list[Node], place: Place) -> list[tuple[Any, Any]]:
        keys = hashable([self.decode(key, place) for key, _ in pairs])
        return [(key, self._child(node, place, key)) for key, (_, node) in zip(keys, pairs)]

    def _fields(self, node: Node, place: Place, *names: str) -> list[Any]:
        return [self.decode(node[name], place) for name in names]

    def _entry(self, name: str) -> torch.Tensor:
        entries = self.entries()
        if name in entries.padded and not self.padded:
            raise ValueError(f"the array {name!r} is longer than what is stored of it")
        if name in self.ledger.taken:
            self.ledger.room.spend(len(entries.tensors[name]), "a tensor that it names many times")
        self.ledger.taken.add(name)
        return entries.tensors[name]

    def _take(self, entry: str) -> np.ndarray:
        if entry in self.ledger.taken:  # only tensors are ever written once for several places
            raise ValueError(f"the array {entry!r} is used twice")
        return self._entry(entry).numpy()

    def _shape(self, node: Node) -> list[int]:
        """An empty array has no bytes to answer for its rows, which can still be looped over."""
        if 0 in (shape := checked(node["shape"], list)) and not self.padded:
            rows = math.prod(checked(size, int) for size in itertools.takewhile(bool, shape[:64]))
            self.ledger.room.spend(rows * _ROW_BYTES, "the rows of an empty array")
        return shape

    # Each family returns None for a tag that it does not know.

    def _python(self, tag: str, node: Node, place: Place) -> Any:
        match tag:
            case "int":
                if (number := int(node["hex"], 16)).bit_length() > MAX_INT_BITS:
                    raise ArchiveError(f"{place[0]} has an integer of more than the limit of {MAX_INT_BITS:,} bits")
                return number
            case "float":
                return float(node["text"])
            case "complex":
                return complex(node["text"])
            case "bytes":
                return self._take(node["entry"]).tobytes()
            case "path":
                return Path(node["text"])
            case "tuple" | "set" | "frozenset" | "size":
                items = self._items(node["items"], place)
                return _COLLECTIONS[tag](hashable(items) if tag.endswith("set") else items)
            case "deque":
                return deque(self._items(node["items"], place), node["maxlen"])
            case "dict":
                return dict(self._pairs(node["pairs"], place))
            case "default_dict":
                return defaultdict(FACTORIES[node["factory"]], self._pairs(node["pairs"], place))
            case "range":
                if (span := range(*self._items(node["items"], place)))[LONGEST_RANGE:]:
                    raise ArchiveError(f"{place[0]} has a range longer than the limit of {LONGEST_RANGE:,}")
                return span
            case "ordered_dict":
                ordered = OrderedDict(self._pairs(node["pairs"], place))
                if "metadata" in node:
                    vars(ordered)["_metadata"] = self.decode(node["metadata"], place)
                return ordered
            case "class":
                return self._class(node, place, base_for(place, self.expected))
            case "enum":
                return self._class(node["type"], place, enum.Enum).__members__[node["member"]]
            case "named_tuple":
                cls, items = self._class(node["type"], place, tuple), self._items(node["items"], place)
                if len(items) != len(cls._fields):
                    raise ValueError(f"{cls.__name__} now has {len(cls._fields)} fields, not {len(items)}")
                return tuple.__new__(cls, items)
            case "pickle":
                return self._unpickle(node, place, f"a pickled {node['type']}")
        return None

    def _numpy(self, tag: str, node: Node, place: Place) -> Any:
        match tag:
            case "dtype":
                return _numpy_dtype(self.decode(node["descr"], place))
            case "number":
                dtype, value = _numpy_dtype(node["dtype"]), self.decode(node["value"], place)
                return dtype.type(checked(value, _PLAIN_TYPES)) if dtype.kind in "biuf" else None
            case "scalar":
                return checked(self.decode(node["array"], place), np.ndarray)[()]
            case "array":
                dtype = _numpy_dtype(self.decode(node["descr"], place))
                if dtype.itemsize == 0:
                    raise ValueError("an array's items have no size")
                return self._take(node["entry"]).view(dtype).reshape(self._shape(node))
            case "objects":
                items = self._items(node["items"], place)
                return np.fromiter(items, object, len(items)).reshape(self._shape(node))
            case "generator":
                return _numpy_generator(*self._fields(node, place, "state", "seeds"))
        return None

    def _torch(self, tag: str, node: Node, place: Place) -> Any:
        match tag:
            case "tensor" | "parameter":
                raw, dtype = self._entry(node["entry"]), _torch_dtype(node["dtype"])
                flat = raw.view(dtype) if len(raw) else torch.empty(0, dtype=dtype, device="cpu")
                tensor = flat.view(self._shape(node)).detach()
                if tag == "parameter":
                    return torch.nn.Parameter(tensor, node["requires_grad"])
                return tensor.requires_grad_(node["requires_grad"])
            case "dtype":
                return _torch_dtype(node["name"])
            case "device":
                return torch.device(node["name"])
            case "generator":
                state = torch.from_numpy(self.decode(node["state"], place))
                if torch.device(node["device"]).type == "cuda" and not torch.cuda.is_available():
                    # A CPU generator is another algorithm; the first eight bytes of CUDA's state are its seed.
                    return torch.Generator().manual_seed(int.from_bytes(bytes(state[:8].tolist()), "little"))
                return torch.Generator(node["device"]).set_state(state)
        return None

    def _space(self, tag: str, node: Node, place: Place) -> Any:
        if self.trust and "copy" in node:
            return self._unpickle(node, place, "a space of its own class")
        match tag:
            case "box":
                low, high = (checked(bound, np.ndarray) for bound in self._fields(node, place, "low", "high"))
                box = spaces.Box(low, high, low.shape, low.dtype.type)
                if "bounded_below" in node:
                    box.bounded_below, box.bounded_above = self._fields(node, place, "bounded_below", "bounded_above")
                return box
            case "discrete":
                dtype: dict[str, Any] = {} if node["dtype"] == "int64" else {"dtype": node["dtype"]}  # Gymnasium 1.2.2+
                return spaces.Discrete(node["n"], start=node["start"], **dtype)
            case "multi_discrete":
                nvec, start = (checked(array, np.ndarray) for array in self._fields(node, place, "nvec", "start"))
                return spaces.MultiDiscrete(nvec, nvec.dtype, start=start)
            case "multi_binary":
                return multi_binary(node["n"], self.ledger.room, _SWITCH_BYTES)
            case "dict":
                return spaces.Dict(self._pairs(node["pairs"], place))  # given as pairs, the keys are not sorted
            case "tuple":
                return spaces.Tuple(self._items(node["items"], place))
        return None

    def _schedule(self, tag: str, node: Node, place: Place) -> Any:
        match tag:
            case "float":
                return FloatSchedule(self.decode(node["of"], place))
            case "constant":
                return ConstantSchedule(self.decode(node["value"], place))
            case "linear":
                return LinearSchedule(*self._fields(node, place, "start", "end", "end_fraction"))
            case "proportional":
                return ProportionalSchedule(*self._fields(node, place, "start"))
            case "lost":
                return LostSchedule(checked(node["option"], str), checked(node["function"], str))
            case "table":
                progress, values = (checked(a, np.ndarray) for a in self._fields(node, place, "progress", "values"))
                return TableSchedule(progress, values, checked(node["name"], str))
        return None

    def _class(self, node: Node, place: Place, base: type | None) -> Any:
        found, search = self.ledger.classes, (node["name"], node.get("token"), (base,) if base else DEFAULT_BASES)
        if len(found) >= MAX_CLASSES and search not in found and not self.trust:
            raise ArchiveError(f"it names more than the limit of {MAX_CLASSES} classes")
        cls = found[search] = found.get(search) or find_class(*search)
        if (cls and self.trust) or not (obstacle := obstacle_to(cls, base)):
            return cls
        return self._unpickle(node, place, f"the class {node['name']}, {obstacle}")

    def _unpickle(self, node: Node, place: Place, what: str) -> Any:
        if not self.trust:
            raise untrusted(place, what)
        problem, way_on = _problem(place, what)
        if "copy" not in node:
            raise ArchiveError(f"{problem}, and the file has no copy of it. {way_on}.")
        try:
            return pickle.loads(self.copy(node["copy"]))
        except Exception as error:
            raise ArchiveError(f"{problem}, and the file's copy failed to load ({error!r}). {way_on}.") from error


def replacement_for(place: Place, key: Any, custom_objects: Collection[str], top_keys: Collection[str]) -> str | None:
    """The key of `custom_objects` that stands for a nested value, if any does."""
    if sum(map(len, place)) <= _LONGEST_PLACE and ".".join(place) in custom_objects:
        return ".".join(place)
    return key if isinstance(key, str) and key in custom_objects and key not in top_keys else None


def base_for(place: Place, expected: Mapping[str, type]) -> type | None:
    """A list of classes takes the base of the key that holds the list."""
    return expected.get(next((part for part in reversed(place) if not part[:20].isdigit()), ""))


def _problem(place: Place, what: str) -> tuple[str, str]:
    where = ".".join(place)
    return f"{where} is {what}", f"Pass custom_objects={{{where!r}: ...}} to supply it"


def untrusted(place: Place, what: str) -> UntrustedError:
    problem, way_on = _problem(place, what)
    return UntrustedError(
        f"{problem}. {way_on}, or trust=True if you trust the file: that lets it run any code it holds."
    )


def hashable(keys: list[Any]) -> list[Any]:
    """The keys of a dict or set. Filling one takes quadratic time in those with equal hashes, as numbers can have."""
    if len(keys) > MAX_EQUAL_HASHES and max(Counter(map(hash, keys)).values()) > MAX_EQUAL_HASHES:
        raise ArchiveError(f"a dict or set has more than the limit of {MAX_EQUAL_HASHES} keys with equal hashes")
    return keys


def checked(value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} is out of place")
    return value


def multi_binary(shape: Any, room: Allowance, switch_bytes: int) -> spaces.MultiBinary:
    """The one space with a size that takes no bytes to state, and that its users loop over."""
    if len((space := spaces.MultiBinary(shape)).shape) > 64:
        raise ValueError("a space has more axes than an array can")
    room.spend(math.prod(space.shape) * switch_bytes, "the size of a MultiBinary space")
    return space


def _numpy_dtype(descr: Any) -> np.dtype:
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject:  # the file's bytes would be taken for pointers
        raise ValueError("an array of raw bytes claims to hold objects")
    return dtype


def _torch_dtype(name: str) -> torch.dtype:
    return checked(vars(torch).get(name), torch.dtype)


def check_generator_position(state: dict[str, Any]) -> None:
    """NumPy takes it on trust, and indexes a C array with it."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position is out of range")


def _numpy_generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    check_generator_position(state)
    if seeds:  # by which NumPy sizes C arrays
        words = checked(seeds["entropy"], list) + checked(seeds["spawn_key"], list)
        if seeds["pool_size"] > MAX_SEED_POOL or any(type(word) is not int for word in words):
            raise ValueError("a generator's seed is malformed")
    bits = BIT_GENERATORS[state["bit_generator"]](np.random.SeedSequence(**seeds) if seeds else 0)
    bits.state = state
    return np.random.Generator(bits)

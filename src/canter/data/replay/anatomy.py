"""A buffer's bulk as named plain arrays, with a description in plain data of how its attributes are made of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.memory import reserve
from canter.data.replay.blocks import BLOCK_BYTES
from canter.data.replay.following import FollowingRows
from canter.data.replay.frames import FrameStack, Stacks, make_stacks
from canter.data.replay.pool import Pool
from canter.data.replay.priorities import Priorities
from canter.data.replay.reader import ARRAYS, MASKS
from canter.data.replay.windows import MEMORIES
from canter.store.limits import MAX_STEPS, check_count
from canter.store.state.kinds import attributes_of

BY_ROW = ("observations", "next_observations", "actions", *MASKS, MEMORIES, "infos")
"""The attributes that can be large, and that `add` writes only at `pos`, or in the row after."""
BUILT_IN = (*ARRAYS, *MASKS, MEMORIES, "infos", "ep_start", "ep_length")

Node = list[Any]


class Anatomy:
    """Any attribute that is not in `nodes` is ordinary state. An array that is met twice keeps its first name.

    :ivar nodes: by attribute, [kind, ...].
    :ivar by_row: the names of the arrays in `BY_ROW`.
    :ivar pools: by the name of its items, each pool and the names of the tables of slots that refer to it.
    """

    def __init__(self, buffer: Any) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.by_row: set[str] = set()
        self.pools: dict[str, tuple[Pool, list[str]]] = {}
        self._names: dict[int, str] = {}
        self._trees: dict[str, Priorities] = {}
        self._present, attributes = vars(buffer), attributes_of(buffer)
        names = dict.fromkeys(name for name in (*BUILT_IN, *attributes) if name in attributes)
        self.nodes = {
            name: self._node(attributes[name], name, name)
            for name in names
            if name in self._present and _is_bulk(attributes[name], name)
        }

    def _node(self, value: Any, name: str, attribute: str) -> Node:
        if isinstance(value, np.ndarray):
            if attribute in BY_ROW:
                self.by_row.add(self._named(value, name))
            return ["array", self._named(value, name)]
        if isinstance(value, dict):
            return ["dict", [[key, self._node(part, f"{name}[{key!r}]", attribute)] for key, part in value.items()]]
        if isinstance(value, tuple):
            return ["tuple", [self._node(part, f"{name}[{key}]", attribute) for key, part in enumerate(value)]]
        if isinstance(value, Priorities):  # the rest of the trees follows from the leaves
            self._trees[name] = value
            return ["priorities", self._named(value.leaves, name), value.sums.item(0)]
        tables = [self._named(table, f"{name}.slots.{number}") for number, table in enumerate(value.tables)]
        self.pools[pool := self._named(value.pool.items, f"{name}.pool")] = value.pool, tables
        if isinstance(value, FollowingRows):
            return ["following", pool, tables, self._named(value.observations, f"{name}.rows")]
        return ["stacks", pool, tables, list(value.shape), value.dtype, list(value.stack), value.is_next]

    def _named(self, array: np.ndarray, name: str) -> str:
        name = self._names.setdefault(id(array), name)
        self.arrays[name] = array
        return name

    def pool_states(self) -> dict[str, Any]:
        return {name: {"tables": tables, **pool.bookkeeping()} for name, (pool, tables) in self.pools.items()}

    def room_for(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The array of this name if it will do, so that whoever holds it sees the restored one."""
        array = self.arrays.get(name)
        if array is not None and (array.shape, array.dtype) == (shape, dtype) and array.flags.writeable:
            return array
        if not dtype.hasobject:
            return reserve(shape, dtype)
        check_count("number of infos", math.prod(shape), MAX_STEPS, "Start the run again")
        return np.full(shape, {}, object)

    def assemble(self, nodes: Mapping[str, Node], arrays: Mapping[str, np.ndarray], pools: Mapping[str, Any]) -> None:
        """Makes the buffer's attributes what `nodes` describes. Those that are so already stay the same objects."""
        made = {name: self.pools[name][0] if name in self.pools else Pool(arrays[name]) for name in pools}
        for name, state in pools.items():
            made[name].items = arrays[name]
            made[name].resume([arrays[table] for table in state["tables"]], state["used"], state["free"])
        in_place = all(self.arrays.get(name) is array for name, array in arrays.items() if name not in pools)
        for name, node in nodes.items():
            if node[0] == "priorities" or not (in_place and node == self.nodes.get(name)):
                self._present[name] = self._built(node, arrays, made)

    def _built(self, node: Node, arrays: Mapping[str, np.ndarray], pools: Mapping[str, Pool]) -> Any:
        match node:
            case ["array", name]:
                return arrays[name]
            case ["dict", pairs]:
                return {key: self._built(part, arrays, pools) for key, part in pairs}
            case ["tuple", parts]:
                return tuple(self._built(part, arrays, pools) for part in parts)
            case ["priorities", name, highest]:
                trees = self._trees[name] if arrays[name] is self.arrays.get(name) else Priorities(len(arrays[name]))
                trees.leaves[:], trees.sums[0] = arrays[name], highest
                trees.refresh(0, trees.count)
                return trees
            case ["following", pool, [slots], rows]:
                return FollowingRows(arrays[rows], pools[pool], arrays[slots])
            case ["stacks", pool, [first, second], shape, dtype, stack, is_next]:
                tables = arrays[first], arrays[second]
                return make_stacks(tuple(shape), dtype, FrameStack(*stack), pools[pool], tables)[is_next]
        raise ValueError(f"a part of the replay buffer is described as {node[0]!r}")


def _is_bulk(value: Any, attribute: str) -> bool:
    """A subclass's arrays count too, unless they are smaller than a block."""
    if isinstance(value, dict) or type(value) is tuple:
        parts = value.values() if isinstance(value, dict) else value
        is_plain = attribute in BUILT_IN or type(value) in (dict, tuple)
        is_plain &= type(value) is tuple or all(type(key) in (str, int) for key in value)
        return is_plain and bool(value) and all(_is_bulk(part, attribute) for part in parts)
    if type(value) in (np.ndarray, np.memmap):
        if value.dtype.hasobject:
            return attribute == "infos" and value.dtype == object and value.ndim == 2 and value.size > 0
        return value.nbytes >= (1 if attribute in BUILT_IN and value.ndim else BLOCK_BYTES)
    return type(value) in (Stacks, FollowingRows, Priorities)

"""The state that MuJoCo, the Atari emulator and Box2D keep outside Python. None of them is imported here."""

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from canter.store.state.kinds import package_of

_ASSETS = ("tex_data", "mesh_", "skin_", "bvh_", "oct_")
"""The large parts of a MuJoCo model that only its compiler writes."""


def is_mujoco(value: Any) -> bool:
    return package_of(type(value)) == "mujoco" and type(value).__name__ in ("MjModel", "MjData")


def is_emulator(value: Any) -> bool:
    return package_of(type(value)) == "ale_py" and type(value).__name__ == "ALEInterface"


def is_box2d(value: Any) -> bool:
    return any(package_of(base) == "Box2D" for base in type(value).__mro__)


def simulator_state(simulator: Any) -> bytes:
    if is_emulator(simulator):
        return simulator.cloneState(include_rng=True).serialize()
    arrays, numbers = _mujoco_fields(simulator)
    values = np.array([getattr(owner, name) for owner, name in numbers], np.float64)
    return b"".join([part.tobytes() for part in (*arrays, values)])


def set_simulator_state(simulator: Any, state: bytes) -> None:
    if is_emulator(simulator):
        simulator.restoreState(sys.modules["ale_py"].ALEState(state))
        return
    present = simulator_state(simulator)
    if len(present) != len(state):
        raise ValueError("its MuJoCo model has other sizes than the one that was saved")
    if present != state:
        _write_mujoco(simulator, state)
        if type(simulator).__name__ == "MjData":  # fills in the contacts, but moves on what a step leaves stale
            sys.modules["mujoco"].mj_forward(simulator.model, simulator)
            _write_mujoco(simulator, state)


_FIELD_NAMES: dict[type, list[str]] = {}


def _mujoco_fields(simulator: Any) -> tuple[list[np.ndarray], list[tuple[Any, str]]]:
    """Its real-valued arrays of fixed size, derived ones too, as environments read those before they step.

    Integer arrays hold addresses that MuJoCo takes on trust, so only switches and masks are among them.
    """
    cls, is_data = type(simulator), type(simulator).__name__ == "MjData"
    if cls not in _FIELD_NAMES:
        names = [name for name in dir(cls) if isinstance(getattr(cls, name), property)]
        _FIELD_NAMES[cls] = [name for name in names if not name.startswith(("_", *_ASSETS)) and _is_state(name)]
    arrays = [value for name in _FIELD_NAMES[cls] if _is_real(value := getattr(simulator, name), name)]
    if is_data:
        return arrays, [(simulator, "time")]
    options = {name: getattr(simulator.opt, name) for name in dir(simulator.opt) if not name.startswith("_")}
    arrays += [value for value in options.values() if type(value) is np.ndarray]
    return arrays, [(simulator.opt, name) for name, value in options.items() if type(value) in (int, float)]


def _is_state(name: str) -> bool:
    """Not so what lies in the arena, whose size changes with the contacts, and which every step fills anew."""
    return not name.startswith(("efc_", "efm_", "iefc_", "island_", "iacc", "ifrc_", "iM", "iLD", "maxuse_"))


def _is_real(value: Any, name: str) -> bool:
    if type(value) is not np.ndarray or not value.flags.writeable:
        return False
    return value.dtype.kind == "f" or name in ("eq_active", "eq_active0", "geom_contype", "geom_conaffinity")


def _write_mujoco(simulator: Any, state: bytes) -> None:
    (arrays, numbers), offset = _mujoco_fields(simulator), 0
    for part in arrays:
        part[...] = np.frombuffer(state, part.dtype, part.size, offset).reshape(part.shape)
        offset += part.nbytes
    for (owner, name), value in zip(numbers, np.frombuffer(state, np.float64, offset=offset)):
        setattr(owner, name, type(getattr(owner, name))(value))


class _Tree(ctypes.Structure):
    """The start of Box2D's b2DynamicTree, with which b2BroadPhase begins."""

    _fields_ = (
        ("root", ctypes.c_int32),
        ("nodes", ctypes.c_void_p),
        ("count", ctypes.c_int32),
        ("capacity", ctypes.c_int32),
        ("free", ctypes.c_int32),
    )


class _Node(ctypes.Structure):
    _fields_ = (
        ("box", ctypes.c_float * 4),
        ("user", ctypes.c_void_p),
        ("next", ctypes.c_int32),
        ("children", ctypes.c_int32 * 2),
        ("height", ctypes.c_int32),
    )


def _empty_tree(world: Any) -> _Tree | None:
    if world.bodyCount or not getattr(sys.modules["Box2D"], "__version__", "").startswith("2.3."):
        return None
    tree = _Tree.from_address(int(world.contactManager.broadPhase.this))
    is_as_expected = (tree.root, tree.count) == (-1, 0) and tree.capacity.bit_count() == 1
    return tree if is_as_expected and 0 <= tree.free < tree.capacity else None


def free_nodes(world: Any) -> np.ndarray | None:
    """The order in which an emptied Box2D world will number new shapes; None if that cannot be read.

    This is all that such a world remembers. It decides the order of contacts, and so the rounding of the next episode,
    and it depends on every motion since the world was made. Box2D has no call that reads or sets it.
    """
    if (tree := _empty_tree(world)) is None:
        return None
    nodes, order = (_Node * tree.capacity).from_address(tree.nodes), [tree.free]
    while 0 <= (following := nodes[order[-1]].next) < tree.capacity and len(order) <= tree.capacity:
        order.append(following)
    return np.array(order, np.int32) if len(order) == tree.capacity else None


def set_free_nodes(world: Any, order: np.ndarray) -> None:
    if free_nodes(world) is None or sorted(order.tolist()) != list(range(len(order))):
        raise ValueError("its Box2D world cannot be put back")
    tree: Any = _empty_tree(world)
    fillers = []
    while tree.capacity < len(order):
        fillers.append(world.CreateStaticBody(shapes=sys.modules["Box2D"].b2CircleShape(radius=1)))
    for body in fillers:
        world.DestroyBody(body)
    # A smaller tree would have grown by these very nodes, in this order, once the others were taken.
    chain = [*order.tolist(), *range(len(order), tree.capacity), -1]
    nodes = (_Node * tree.capacity).from_address(tree.nodes)
    tree.free = chain[0]
    for node, following in itertools.pairwise(chain):
        nodes[node].next = following


@contextlib.contextmanager
def when_world_is_emptied(core: Any, action: Callable[[Any], None]) -> Iterator[None]:
    """Calls `action(world)` when an environment like Gymnasium's has destroyed the last episode's bodies."""
    if not (is_box2d(vars(core).get("world")) and hasattr(type(core), "_destroy")) or "_destroy" in vars(core):
        yield
        return

    def destroy() -> None:
        del core._destroy
        core._destroy()
        action(core.world)

    core._destroy = destroy
    try:
        yield
    finally:
        vars(core).pop("_destroy", None)

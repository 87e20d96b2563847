"""Replay buffers in canter's file format (docs/files.md). Arrays go to and from the file with no copy in between."""

import contextlib
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from canter import replay
from canter.data.buffers import BaseBuffer
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.file_checks import check_saved, filled_rows
from canter.data.replay.following import FollowingRows
from canter.data.replay.frames import FrameStack, Stacks, make_stacks
from canter.data.replay.her import HerReplayBuffer
from canter.data.replay.infos import from_columns, to_columns
from canter.data.replay.make import STAND_INS, adopt
from canter.data.replay.pickled import UNUSED_IN_OLD_HER, from_peer
from canter.data.replay.pool import Pool
from canter.data.replay.priorities import Priorities
from canter.data.replay.reader import ARRAYS, MASKS
from canter.data.replay.virtual import VirtualArray
from canter.data.replay.windows import MEMORIES, WindowReplayBuffer
from canter.envs.spaces import check_for_correct_spaces, get_obs_shape
from canter.envs.structure import leaves, map_space, nest
from canter.nets.device import get_device
from canter.replay.tree import leaves_of, map_leaves, with_leaves
from canter.store.archive import Archive, open_archive, reporting, save_archive
from canter.store.decode import checked
from canter.store.errors import ArchiveError, NewerFormatError, UntrustedError
from canter.store.paths import PathOrFile, path_for_loading, path_for_saving
from canter.store.tensors import PartlyFilled

KIND = "replay buffer"
VERSION = 1
_SUFFIX = "pkl"
_EPISODES = ("ep_start", "ep_length")
_PADDED = (*ARRAYS, *MASKS, MEMORIES, *_EPISODES, ":shared", "_priority_trees")
_NOT_SAVED = ("device", "_runtime", "_noise")
_PEER = "stable_baselines3.common.buffers"


def save_buffer(buffer: Any, path_or_file: PathOrFile) -> None:
    """Writes the rows that are filled. A name with no extension gets ".pkl", although the file is not a pickle."""
    state = dict(buffer.__getstate__() if hasattr(buffer, "__getstate__") else vars(buffer))
    state = {name: value for name, value in state.items() if name not in _NOT_SAVED and not _stands_in(value)}
    if all(name in state for name in ("pos", "full", "buffer_size")):
        rows = filled_rows(state)
        if isinstance(buffer, ReplayBuffer):
            _take_apart(state, rows)
        if "copy_info_dict" in state and isinstance(state.get("infos"), np.ndarray):
            state[":infos"] = to_columns(state.pop("infos")[: rows if state["copy_info_dict"] else 0].ravel())
        state |= {name: map_leaves(partial(_filled, rows), state[name]) for name in _by_row(buffer) if name in state}
    head = {":version": VERSION, ":class": type(buffer), ":foreign": not isinstance(buffer, BaseBuffer)}
    save_archive(path_for_saving(path_or_file, _SUFFIX), KIND, head | state, schedules=["beta"])


def _by_row(buffer: Any) -> tuple[str, ...]:
    """The arrays that are zeros beyond the filled rows. A subclass's own might not be, and are written whole."""
    own = _EPISODES * isinstance(buffer, HerReplayBuffer) + (MEMORIES,) * isinstance(buffer, WindowReplayBuffer)
    return ARRAYS + MASKS * getattr(buffer, "_keeps_masks", False) + own


def _stands_in(value: Any) -> bool:
    return isinstance(value, partial) and value.func in STAND_INS.values()


def _filled(rows: int, array: Any) -> Any:
    return PartlyFilled(array, rows) if type(array) is np.ndarray and array.ndim and array.size else array


def _take_apart(state: dict[str, Any], rows: int) -> None:
    """Replaces canter's own objects by plain data."""
    firsts, seconds = leaves_of(state["observations"]), leaves_of(state["next_observations"])
    if any(isinstance(part, VirtualArray) for part in firsts + seconds):
        ordered = [map_space(lambda _, part: part, state["observation_space"], state[name]) for name in ARRAYS[:2]]
        firsts, seconds = map(leaves_of, ordered)
        state[":shared"] = shared = []
        for number, (first, second) in enumerate(zip(firsts, seconds)):
            if isinstance(first, Stacks) != isinstance(second, Stacks):  # the user has replaced one of the two
                firsts[number], seconds[number] = np.asarray(first), np.asarray(second)
            elif isinstance(second, VirtualArray):
                pair = [first, second] if isinstance(first, Stacks) else [second]
                entry = {"leaf": number, "pool": PartlyFilled(second.pool.items, len(second.pool.counts))}
                entry["slots"] = [PartlyFilled(part.slots, rows) for part in pair]
                shared.append(entry | {"stack": list(first.stack) if isinstance(first, Stacks) else None})
                firsts[number], seconds[number] = None if isinstance(first, Stacks) else first, None
        state["observations"], state["next_observations"] = map(with_leaves, ordered, (firsts, seconds))
    if (priorities := state["_priority_trees"]) is not None:
        filled = PartlyFilled(priorities.leaves, rows * state["n_envs"])
        state["_priority_trees"] = {"leaves": filled, "highest": priorities.sums.item(0)}


def load_buffer(
    path_or_file: PathOrFile,
    *,
    device: torch.device | str = "auto",
    trust: bool = False,
    custom_objects: Mapping[str, Any] | None = None,
    fit: Any = None,
) -> ReplayBuffer:
    """The buffer as it was saved, but with no environment. Its class's `__init__` is not called.

    :param trust: as for a model; so is `custom_objects`.
    :param fit: a model or buffer whose `observation_space`, `action_space` and `n_envs` the file must have.
    """
    with open_archive(path_for_loading(path_or_file, _SUFFIX), KIND, trust=trust, padded=True) as archive:
        buffer = read_buffer(archive, device, trust, custom_objects)
    if fit is not None:
        try:
            check_for_correct_spaces(fit, buffer.observation_space, buffer.action_space)
            if buffer.n_envs != fit.n_envs:
                raise ValueError(f"it was filled by {buffer.n_envs} environments, and the model has {fit.n_envs}")
        except ValueError as error:
            raise ArchiveError(f"Cannot use the replay buffer in {archive.name}: {error}") from None
    return buffer


def read_buffer(
    archive: Archive, device: torch.device | str, trust: bool, custom_objects: Mapping[str, Any] | None = None
) -> Any:
    """The buffer in a file that is open."""
    archive.padded = _PADDED if archive.padded else ()
    with reporting(archive.name):
        if not archive.is_foreign and (version := checked(archive.read(":version"), int)) != VERSION:
            raise NewerFormatError(f"it is in buffer format {version}, from a newer canter.")
        cls = checked(_read_class(archive, custom_objects), type)
    names = [name for name in archive.names if name not in (":version", ":class", ":foreign")]
    if archive.is_foreign and "_buffer" in names:
        names = [name for name in names if name not in UNUSED_IN_OLD_HER]
    state = {name: archive.read(name, custom_objects) for name in names}
    with reporting(archive.name):
        if archive.is_foreign and issubclass(cls, ReplayBuffer):
            state = from_peer(cls, state)
        if issubclass(cls, ReplayBuffer) or ":infos" in state:
            check_saved(state, (*ARRAYS, *MASKS, MEMORIES, *_EPISODES * issubclass(cls, HerReplayBuffer)), archive)
        return _rebuild(cls, state, device if isinstance(device, torch.device) else get_device(device), trust)


def with_buffer_read(attributes: dict[str, Any], trust: bool) -> dict[str, Any]:
    """A model's attributes. If Stable-Baselines3 saved a replay buffer among them, it has come as a file of its own."""
    if isinstance(inner := attributes.get("replay_buffer"), Archive):
        return attributes | {"replay_buffer": read_buffer(inner, "cpu", trust)}
    return attributes


def _read_class(archive: Archive, custom_objects: Mapping[str, Any] | None) -> Any:
    """A user's class may derive from Stable-Baselines3's, if that is imported."""
    peer = getattr(sys.modules.get(_PEER), "BaseBuffer", None)
    if peer and (archive.is_foreign or archive.read(":foreign")):
        with contextlib.suppress(UntrustedError):
            return archive.read(":class", custom_objects, {":class": peer})
    return archive.read(":class", custom_objects, {":class": BaseBuffer})


def _rebuild(cls: Any, state: dict[str, Any], device: torch.device, trust: bool) -> Any:
    if not trust and (methods := [name for name in state if callable(getattr(cls, name, None))]):
        raise ValueError(f"it replaces the methods {methods}")
    if issubclass(cls, ReplayBuffer):
        _put_together(state)
    if ":infos" in state:
        infos = from_columns(state.pop(":infos"))
        state["infos"] = np.full((state["buffer_size"], state["n_envs"]), {}, object)
        state["infos"].reshape(-1)[: len(infos)] = infos
    state["device"] = device
    if issubclass(cls, BaseBuffer):
        state |= {"_runtime": replay.Runtime(), "_noise": None}
    buffer = cls.__new__(cls)
    buffer.__setstate__(state) if hasattr(buffer, "__setstate__") else vars(buffer).update(state)
    if isinstance(buffer, ReplayBuffer):
        _check(buffer)
    return adopt(buffer)


def _put_together(state: dict[str, Any]) -> None:
    """Only the filled rows are touched."""
    space, steps, rows = state["observation_space"], (state["buffer_size"], state["n_envs"]), filled_rows(state)
    if ":shared" in state:
        firsts, seconds = leaves_of(state["observations"]), leaves_of(state["next_observations"])
        for entry in state.pop(":shared"):
            number, pool, tables = entry["leaf"], Pool(entry["pool"]), tuple(entry["slots"])
            pool.recount(*(table[:rows] for table in tables))
            leaf = leaves(space)[number][1]
            if entry["stack"]:
                shape, stack = steps + get_obs_shape(leaf), FrameStack(*entry["stack"])
                firsts[number], seconds[number] = make_stacks(shape, np.dtype(leaf.dtype), stack, pool, tables)
            else:
                seconds[number] = FollowingRows(firsts[number], pool, *tables)
        state["observations"], state["next_observations"] = nest(space, firsts), nest(space, seconds)
    if (saved := state["_priority_trees"]) is not None:
        state["_priority_trees"] = priorities = Priorities(steps[0] * steps[1])
        filled = min(rows * steps[1], priorities.count)
        priorities.leaves[:filled], priorities.sums[0] = saved["leaves"][:filled], saved["highest"]
        priorities.refresh(0, filled)


def _check(buffer: ReplayBuffer) -> None:
    """That the parts of a file agree with each other."""
    for name in _by_row(buffer):
        for array in leaves_of(getattr(buffer, name)):
            if len(array) < buffer.size() or array.shape[1] != buffer.n_envs:
                raise ValueError(f"its {name} have the shape {array.shape}")
    buffer.sampler_state()

"""Minari datasets, through Minari's own storage classes."""

import inspect
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.episodes import Episode, check_space, checked_episode
from canter.demonstrations.errors import DemonstrationError, inside, reading
from canter.demonstrations.limits import check_size
from canter.envs.masks import mask_size
from canter.envs.structure import leaves, map_space
from canter.log.optional import require
from canter.store.atomic import sync_folder

FORMATS = {"hdf5": "h5py", "arrow": "pyarrow", "parquet": "pyarrow"}
"""With the package that each needs."""
_METADATA, _MASK, _LAYOUT = "metadata.json", "action_mask", "canter_layout"


def local_root() -> Path:
    """Where Minari keeps the datasets that it knows by id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def data_folder(path: Path) -> Path | None:
    """Of the dataset that `path` is, or is the data folder or a file of."""
    if path.is_file():
        return path.parent if path.name in (_METADATA, "main_data.hdf5") else None
    return next((folder for folder in (path / "data", path) if (folder / _METADATA).is_file()), None)


def load_library(data_format: Any) -> Any:
    if not isinstance(data_format, str) or data_format not in FORMATS:
        raise DemonstrationError(f"Minari's data formats are {', '.join(FORMATS)}, and not {data_format!r}.")
    for package in (FORMATS[data_format], "PIL"):
        require(package, "minari", purpose="Minari datasets")
    return require("minari", "minari", purpose="Minari datasets")


def _without_jpeg(minari: Any, *spaces: gym.Space) -> dict[str, bool]:
    """The option that keeps pixels as they are. Minari 0.5.3, the last for Python 3.10, lacks it."""
    storage = minari.dataset.minari_storage
    if "jpeg_encoding" in inspect.signature(storage.MinariStorage.new).parameters:
        return {"jpeg_encoding": False}
    if any(storage.is_image_space(leaf) for space in spaces for _, leaf in leaves(space)):
        raise DemonstrationError(
            f"Minari {minari.__version__} can keep images only as JPEG, which changes them. Use a later release, "
            "which needs Python 3.11, or a .demo file."
        )
    return {}


# Reading


def read_minari(folder: Path, name: str) -> Demonstrations:
    with reading(name):
        with inside(_METADATA):
            metadata = json.loads((folder / _METADATA).read_bytes())
            if missing := [key for key in ("observation_space", "action_space") if key not in metadata]:
                # Minari would make the environment that the file names, which imports whatever it says.
                raise DemonstrationError(
                    f"there is no {missing[0]}. If you trust it, open it with minari.load_dataset and pass that"
                )
            minari, count = load_library(metadata["data_format"]), int(metadata["total_episodes"])
            on_disk = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            for key in ("observation_space", "action_space"):
                check_size(16 * _values_in(json.loads(metadata[key])), on_disk)
            storage = minari.dataset.minari_storage.MinariStorage.read(folder)
        if not metadata.get("jpeg_encoding", True):
            _without_jpeg(minari, storage.observation_space, storage.action_space)
        per_step = sum(
            math.prod(leaf.shape or ()) * np.dtype(leaf.dtype).itemsize
            for space in (storage.observation_space, storage.action_space)
            for _, leaf in leaves(space)
        )
        check_size((int(metadata["total_steps"]) + count) * per_step, on_disk)
        if metadata["data_format"] == "hdf5":
            with inside("main_data.hdf5"):
                _check_hdf5(folder / "main_data.hdf5", on_disk)
        return _from_storage(storage, range(count), name, metadata["total_steps"])


def from_minari(dataset: Any) -> Demonstrations:
    """The episodes that a `MinariDataset` has selected."""
    with reading(name := f"the Minari dataset {dataset.id}"):
        return _from_storage(dataset.storage, dataset.episode_indices, name)


def _values_in(space: Any) -> int:
    """Of a space as Minari stores it, which can have any shape and take a few bytes."""
    inner = space.get("subspaces", ())
    own = space.get("shape", space.get("n", ()) if space["type"] == "MultiBinary" else ())
    parts = inner.values() if isinstance(inner, dict) else inner
    return math.prod(map(int, np.ravel(own))) + sum(map(_values_in, parts))


def _check_hdf5(path: Path, on_disk: int) -> None:
    """HDF5 can take an array from any other file on the machine, and can claim a size that it does not store."""
    h5py, needed = require("h5py", "minari"), 0
    with h5py.File(path, "r") as file:
        groups, seen = [file], set()
        while groups:
            group = groups.pop()
            for key in group:
                item = group[key] if isinstance(group.get(key, getlink=True), h5py.HardLink) else None
                is_array = isinstance(item, h5py.Dataset)
                if item is None or (is_array and (item.is_virtual or item.external)) or item.id in seen:
                    raise DemonstrationError(f"{group.name.rstrip('/')}/{key} is a link, and links are not followed")
                if is_array:
                    check_size(needed := needed + item.nbytes, on_disk)
                elif isinstance(item, h5py.Group):
                    seen.add(item.id)
                    groups.append(item)


def _from_storage(storage: Any, indices: Iterable[int], name: str, total_steps: int | None = None) -> Demonstrations:
    seen, done = storage.observation_space, storage.action_space
    check_space(seen, "observations")
    check_space(done, "actions")
    episodes: list[Episode] = []
    for index in indices:
        with inside(f"episode {index}"):
            (stored,) = storage.get_episodes([index])
            episodes += _episodes(stored, seen, done)
    steps = sum(len(episode.rewards) for episode in episodes)
    if total_steps not in (None, steps):
        raise DemonstrationError(f"it has {steps:,} steps, and its {_METADATA} counts {total_steps}")
    layout: Any = "brain" if storage.metadata.get(_LAYOUT) == "brain" else "gymnasium"
    return Demonstrations(seen, done, episodes, name=name, layout=layout)


def _episodes(stored: Mapping[str, Any], seen: gym.Space, done: gym.Space) -> Iterator[Episode]:
    """One, unless the task went on after a termination."""
    if not (steps := len(stored["rewards"])):
        return
    masks = (stored.get("infos") or {}).get(_MASK)
    if not (isinstance(masks, np.ndarray) and mask_size(done) and masks.shape[1:] == (mask_size(done),)):
        masks = None
    whole = checked_episode(
        Episode(stored["observations"], stored["actions"], stored["rewards"], False, masks), seen, done
    )
    if (terminations := np.ravel(stored["terminations"])).shape != (steps,):
        raise DemonstrationError(f"terminations has shape {terminations.shape}, and there are {steps} steps")

    def cut(space: gym.Space, values: Any, rows: slice) -> Any:
        return map_space(lambda _, array: array[rows], space, values)

    start = 0
    for end in sorted({*(np.flatnonzero(terminations) + 1).tolist(), steps}):
        states, moves = slice(start, end + 1), slice(start, end)
        allowed = None if whole.action_masks is None else whole.action_masks[states]
        observations, actions = cut(seen, whole.observations, states), cut(done, whole.actions, moves)
        yield Episode(observations, actions, whole.rewards[moves], bool(terminations[end - 1]), allowed)
        start = end


# Writing


def write_minari(demos: Demonstrations, path: Path, data_format: str = "hdf5", env_spec: Any = None) -> None:
    """The data folder is made under another name and then renamed, so a dataset is whole or absent."""
    minari = load_library(data_format)
    for space in (demos.observation_space, demos.action_space):
        for keys, _ in leaves(space):
            if any(isinstance(key, str) and (not key or "/" in key) for key in keys):
                raise DemonstrationError(f"Minari cannot store the key {keys}. Use names with no slash.")
    draft = Path(tempfile.mkdtemp(prefix=f".{path.name[:40]}.", suffix=".tmp", dir=path.parent))
    try:
        (new := draft / "dataset").mkdir()
        storage = minari.dataset.minari_storage.MinariStorage.new(
            new / "data",
            demos.observation_space,
            demos.action_space,
            gym.spec(env_spec) if isinstance(env_spec, str) else env_spec,
            data_format,
            **_without_jpeg(minari, demos.observation_space, demos.action_space),
        )
        buffer = minari.data_collector.EpisodeBuffer
        storage.update_episodes(buffer(index, **_columns(demos, each)) for index, each in enumerate(demos.episodes))
        facts = {"dataset_id": _id_for(path), "minari_version": minari.__version__, _LAYOUT: demos.layout}
        storage.update_metadata(facts)
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("r+b") as written:
                os.fsync(written.fileno())
        _put_in_place(new, path, draft / "old")
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _columns(demos: Demonstrations, episode: Episode) -> dict[str, Any]:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards.astype(np.float64),
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        "infos": {} if episode.action_masks is None else {_MASK: episode.action_masks.astype(np.int8)},
    }


def _id_for(path: Path) -> str:
    root, place = local_root().resolve(), path.resolve()
    name = place.relative_to(root).as_posix() if place.is_relative_to(root) else place.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


def _put_in_place(new: Path, path: Path, aside: Path) -> None:
    """Of a folder that is there, only the data is replaced."""
    if not path.exists():
        new.rename(path)
    elif not (data := path / "data").exists():
        (new / "data").rename(data)
    else:
        data.rename(aside)
        try:
            (new / "data").rename(data)
        except BaseException:
            aside.rename(data)
            raise
    sync_folder(path.parent)

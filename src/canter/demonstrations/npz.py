"""Reading what Stable-Baselines 2's `generate_expert_traj` wrote."""

import itertools
import math
from pathlib import Path, PureWindowsPath

import numpy as np
from gymnasium import spaces
from numpy.lib import format as npy

from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.episodes import Episode
from canter.demonstrations.errors import DemonstrationError, inside, reading
from canter.demonstrations.limits import check_size
from canter.log.optional import require

_KEYS = ("obs", "actions", "rewards", "episode_starts")
_NOTE = "The file has no last observations and no time limits: each episode repeats its last one, and is terminated."


def read_npz(path: Path) -> Demonstrations:
    with reading(path):
        observations, actions, rewards, starts = _arrays(path)
        for key, array in zip(_KEYS, (observations, actions, rewards, starts)):
            if array.ndim == 0 or len(array) != len(observations) or not len(array):
                raise DemonstrationError(f"{key} has shape {array.shape}, and obs has {observations.shape}")
            if array.dtype.kind not in ("fiubU" if key == "obs" else "fiub"):
                raise DemonstrationError(f"{key} holds {array.dtype}, and should hold numbers")
        if starts.size != len(starts) or not np.isin(starts, (0, 1)).all():
            raise DemonstrationError("episode_starts should be true or false for each step")
        if observations.dtype.kind == "U":
            observations = _images(observations.ravel().tolist(), path.parent)
        edges = sorted({0, *np.flatnonzero(starts).tolist(), len(starts)})
        episodes = [
            Episode(observations[[*range(start, end), end - 1]], actions[start:end], rewards[start:end], True)
            for start, end in itertools.pairwise(edges)
        ]
        guessed = _guessed_space(observations), _guessed_space(actions)
        return Demonstrations(*guessed, episodes, name=str(path), layout="guessed", notes=[_NOTE])


def _arrays(path: Path) -> list[np.ndarray]:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise DemonstrationError("it is not an .npz archive")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            if missing := [key for key in _KEYS if key not in archive.files]:
                raise DemonstrationError(
                    f"it has no {' or '.join(missing)}. Stable-Baselines 2 writes {', '.join(_KEYS)}, and this file "
                    f"has {', '.join(archive.files[:20]) or 'nothing'}"
                )
            needed, arrays = 0, []
            for key in _KEYS:
                with inside(f"key {key}"):
                    with archive.zip.open(f"{key}.npy") as stream:
                        is_first = npy.read_magic(stream) == (1, 0)
                        shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(stream)
                    if dtype.hasobject:
                        raise DemonstrationError("there are pickled objects, which are never loaded. Save plain arrays")
                    needed += math.prod(shape) * max(dtype.itemsize, 1)
                    check_size(needed, path.stat().st_size)
                    arrays.append(archive[key])
    return arrays


def _guessed_space(values: np.ndarray) -> spaces.Box:
    if values.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, values.shape[1:], np.float64 if values.itemsize > 4 else np.float32)
    dtype = np.uint8 if values.dtype == np.uint8 else np.int64
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, values.shape[1:], dtype)


def _images(names: list[str], folder: Path) -> np.ndarray:
    """The names are as seen from wherever the recorder ran. Its images are in a folder beside the archive."""
    pillow = require("PIL.Image", "minari", purpose="a dataset of images")
    files = []
    for step, name in enumerate(names):
        tail = [part for part in PureWindowsPath(name).parts[-2:] if part != ".." and not PureWindowsPath(part).anchor]
        found = [file for file in (folder.joinpath(*tail), folder.joinpath(*tail[-1:])) if file.is_file()]
        if not found:
            raise DemonstrationError(
                f"obs names the image {name!r} at step {step}, and {folder} has no {'/'.join(tail)}"
            )
        files.append(found[0])
    on_disk = sum(file.stat().st_size for file in set(files))
    images: list[np.ndarray] = []
    for file in files:
        with inside(f"image {file}"), pillow.open(file, formats=("JPEG", "PNG")) as picture:
            shape = (picture.height, picture.width, len(picture.getbands()))
            check_size(len(files) * math.prod(shape), on_disk)
            if picture.mode not in ("L", "RGB", "RGBA") or (images and shape != images[0].shape):
                raise DemonstrationError(f"the mode is {picture.mode} and the shape {shape}, unlike what came before")
            pixels = np.asarray(picture).reshape(shape)
            # OpenCV took four stacked frames for blue, green, red and alpha.
            images.append(pixels[..., [2, 1, 0, 3]] if shape[2] == 4 else pixels)
    return np.stack(images)

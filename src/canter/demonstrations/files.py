"""Finding and opening demonstrations, whatever their format, and saving them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gymnasium import spaces

from canter.demonstrations import minari_format
from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.demo_reading import Alignment, read_demo
from canter.demonstrations.demo_writing import write_demo
from canter.demonstrations.errors import AlreadyThere, DemonstrationError, NotFound
from canter.demonstrations.npz import read_npz
from canter.errors import shown

_KINDS = "a .demo or .npz file, a folder of them, or a Minari dataset's folder or id"
_MINARI_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
_OTHER_FORMATS = (
    ".npz",
    ".npy",
    ".pkl",
    ".zip",
    ".h5",
    ".hdf5",
    ".json",
    ".csv",
    ".arrow",
    ".parquet",
    ".pt",
    ".demos",
)


def as_demonstrations(
    source: Any,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    *,
    alignment: Alignment = "auto",
) -> Demonstrations:
    """Opens demonstrations and, given a model's spaces, fits them to those. Nothing is downloaded, and no code is run.

    :param source: a `.demo` or `.npz` file; a folder of such files or of datasets; a Minari dataset, its folder or its
        local id; `Demonstrations`; or a list of any of these.
    :param alignment: for `.demo` files, as in `read_demo`.
    """
    if (observation_space is None) != (action_space is None):
        raise TypeError("Pass both observation_space and action_space, or neither.")
    parts = list(_opened(source, alignment))
    if not parts:
        raise DemonstrationError("The list of demonstrations is empty.")
    if observation_space is not None and action_space is not None:
        parts = [part.fitted(observation_space, action_space) for part in parts]
    if len(parts) == 1:
        return parts[0]
    first = next((part for part in parts if part.layout == "gymnasium"), parts[0])
    if observation_space is None:
        parts = [_like(first, part) for part in parts]
    return Demonstrations(
        first.observation_space,
        first.action_space,
        [episode for part in parts for episode in part.episodes],
        name=os.fspath(source) if isinstance(source, str | os.PathLike) else f"{first.name} and {len(parts) - 1} more",
        layout=first.layout,
        notes=[f"{Path(part.name).name}: {note}" for part in parts for note in part.notes],
    )


def _like(first: Demonstrations, part: Demonstrations) -> Demonstrations:
    if first.layout != "gymnasium" and part.layout != first.layout:
        raise DemonstrationError(f"{part.name} and {first.name} can be joined only when given a model's spaces.")
    return part.fitted(first.observation_space, first.action_space, owner=first.name)


def _opened(source: Any, alignment: Alignment) -> Iterator[Demonstrations]:
    if isinstance(source, list | tuple):
        for each in source:
            yield from _opened(each, alignment)
    elif isinstance(source, str | os.PathLike):
        for path in _paths(source):
            if path.suffix.lower() == ".demo" and path.is_file():
                yield read_demo(path, alignment=alignment)
            else:
                _refuse_alignment(alignment, path)
                folder = minari_format.data_folder(path)
                yield read_npz(path) if folder is None else minari_format.read_minari(folder, str(path))
    elif isinstance(source, Demonstrations) or hasattr(source, "iterate_episodes"):
        _refuse_alignment(alignment, "what is open already")
        yield source if isinstance(source, Demonstrations) else minari_format.from_minari(source)
    else:
        raise DemonstrationError(f"Demonstrations are {_KINDS}, or a Demonstrations object, and not {shown(source)}.")


def _refuse_alignment(alignment: Alignment, what: object) -> None:
    if alignment != "auto":
        raise DemonstrationError(f"An alignment is for .demo files, and not for {what}.")


def holds_demonstrations(path: Path) -> bool:
    """Going by its name, or by a dataset's metadata."""
    return (path.suffix.lower() in (".demo", ".npz") and path.is_file()) or minari_format.data_folder(path) is not None


def _paths(source: str | os.PathLike[str]) -> list[Path]:
    typed = os.fspath(source)
    path = Path(typed).expanduser()
    if not path.exists() and _MINARI_ID.fullmatch(typed):
        if not (path := minari_format.local_root() / typed).exists():
            raise NotFound(
                f"There is no folder {typed}, and no such dataset in {minari_format.local_root()}. "
                f"If it is one of Minari's, fetch it with: minari download {typed}"
            )
    elif not typed or not path.exists():
        raise NotFound(f"There are no demonstrations at {typed!r}: nothing is there. Name {_KINDS}.")
    if holds_demonstrations(path):
        return [path]
    inner = sorted(path.iterdir()) if path.is_dir() else []
    # macOS leaves a `._name` beside each file on a shared drive.
    if found := [each for each in inner if not each.name.startswith(".") and holds_demonstrations(each)]:
        return found
    raise DemonstrationError(f"{path} holds no demonstrations. Name {_KINDS}.")


def check_target(path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Path:
    """Raises unless demonstrations could be saved there, so that it can be known before they are recorded."""
    target = Path(path).expanduser().absolute()
    is_demo = target.suffix.lower() == ".demo"
    if target.suffix.lower() in _OTHER_FORMATS:
        raise DemonstrationError(f"Cannot write {path}: name a .demo file, or a folder for a Minari dataset.")
    if unknown := options.keys() - ({"brain_name"} if is_demo else {"data_format", "env_spec"}):
        raise DemonstrationError(f"{min(unknown)} is no option of a {'.demo file' if is_demo else 'Minari dataset'}.")
    if target.exists() and (is_demo or target.is_file() or any(target.iterdir())):
        if not (target.is_file() if is_demo else minari_format.data_folder(target) == target / "data"):
            raise AlreadyThere(f"{path} exists already, and is not what would be written there. Choose another name.")
        if not overwrite:
            raise AlreadyThere(f"{path} exists already. Choose another name, or pass overwrite=True.")
    nearest = next(folder for folder in target.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise DemonstrationError(f"Cannot write {path}: {nearest} is not a folder that may be written to.")
    if not is_demo:
        minari_format.load_library(options.get("data_format", "hdf5"))
    return target


def save(demos: Demonstrations, path: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> None:
    target = check_target(path, overwrite=overwrite, **options)
    if demos.layout == "guessed":
        raise DemonstrationError(
            f"{demos.name} does not say what its spaces are, and a new file must. First call "
            "`.fitted(env.observation_space, env.action_space)`, or give `canter convert` an --env."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    write: Any = write_demo if target.suffix.lower() == ".demo" else minari_format.write_minari
    write(demos, target, **options)

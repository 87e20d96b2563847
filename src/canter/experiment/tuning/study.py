"""A search's folder and its Optuna study: claiming both, and checking that they hold this same search."""

import contextlib
import dataclasses
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna

from canter.experiment.errors import RunError, shown
from canter.experiment.folder import run_folder_of
from canter.experiment.settings import Settings, differences
from canter.experiment.tuning.storage import open_storage
from canter.experiment.values import as_seed
from canter.store.atomic import write_file
from canter.training.resume import FolderInUse, FolderLock

FORMAT = 1
"""Of what canter keeps in a study's and its trials' attributes, and in the folder's marker."""
CONFIG_FILE, TABLE_FILE, ERRORS = "best.yml", "trials.csv", "errors"
_JOURNAL, _MARKER = "study.jsonl", "search.json"
_RECORD, _DRIVER = "canter", "canter driver"


@dataclasses.dataclass(frozen=True)
class Terms:
    """All that must stay the same for the scores of one study to be comparable."""

    base: Settings
    seeds: int
    evaluations: int
    space: dict[str, str]

    def as_data(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Terms":
        """Keys that this release does not know are passed over."""

        def known(kind: Any, values: dict[str, Any]) -> Any:
            return kind(
                **{field.name: values[field.name] for field in dataclasses.fields(kind) if field.name in values}
            )

        return known(cls, data | {"base": known(Settings, data["base"])})

    def changes_since(self, then: "Terms") -> list[str]:
        now = self.from_data(self.as_data())
        changes = differences(then.base, now.base)
        for name in ("seeds", "evaluations"):
            if (old := getattr(then, name)) != (new := getattr(now, name)):
                changes.append(f"--{name} was {old}, and is now {new}")
        # Another algorithm, environment or budget has another built-in space, and that goes without saying.
        if all(getattr(then.base, name) == getattr(now.base, name) for name in ("algorithm", "env", "steps")):
            for key in then.space | now.space:
                old, new = (terms.space.get(key, "not searched") for terms in (then, now))
                if old != new:
                    changes.append(f"the range of {key} was {old}, and is now {new}")
        return changes


class Home:
    """A locked folder, and the study whose results belong in it."""

    def __init__(self, folder: Path, storage: Any, name: str) -> None:
        self.folder, self.name, self._storage, self._token = folder, name, storage, secrets.token_hex(8)
        self.earlier: Terms | None = None
        """The terms of the study, if it has been begun."""
        self._id, is_there = secrets.token_hex(8), name in optuna.get_all_study_names(storage)
        if is_there:
            self._read(optuna.load_study(study_name=name, storage=storage))

    def _read(self, study: optuna.Study) -> None:
        if (record := study.user_attrs.get(_RECORD)) is None:
            if study.get_trials(deepcopy=False) or study.directions != [optuna.study.StudyDirection.MAXIMIZE]:
                raise RunError(f"The study {shown(self.name)} was not made by canter. Choose another --study-name.")
            return
        try:
            _check_format(record["format"], f"The study {shown(self.name)}")
            self._id, self.earlier = record["id"], Terms.from_data(record["terms"])
            as_seed("its seed", self.earlier.base.seed)
        except (LookupError, TypeError, AttributeError) as error:
            raise RunError(f"The study {shown(self.name)} is damaged: its settings cannot be read.") from error

    def begin(self, terms: Terms, pruner: Any) -> optuna.Study:
        """The study, made or else checked against `terms`, with this process as its driver from now on."""
        marker = _read_marker(self.folder)
        if marker is not None and marker["id"] != self._id:
            raise RunError(
                f"{self.folder} holds the results of another study, {shown(marker['study'])}. To go on with that one, "
                "give the same --storage and --study-name as before. Otherwise choose a new --out."
            )
        if self.earlier is not None and (changes := terms.changes_since(self.earlier)):
            raise RunError(
                f"The study {shown(self.name)} of {self.folder} was begun with other settings: {'; '.join(changes)}. "
                "Put them back to go on with it, or choose a new --out (and with --storage, a new --study-name)."
            )
        self.study = optuna.create_study(
            storage=self._storage, study_name=self.name, direction="maximize", pruner=pruner, load_if_exists=True
        )
        if self.earlier is None:
            self.study.set_user_attr(_RECORD, {"format": FORMAT, "id": self._id, "terms": terms.as_data()})
        if marker is None:
            write_file(
                self.folder / _MARKER,
                json.dumps({"format": FORMAT, "id": self._id, "study": self.name}).encode() + b"\n",
            )
        self.study.set_user_attr(_DRIVER, self._token)
        return self.study

    def reopen(self, number: int) -> optuna.Trial:
        """A trial that is still running as far as the study knows."""
        study_id = self._storage.get_study_id_from_name(self.name)
        return optuna.Trial(self.study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def check_driver(self) -> None:
        """A database has no lock to say that a driver is alive, so the latest takes over, and the other steps down."""
        if self.study.user_attrs.get(_DRIVER) != self._token:
            raise RunError(
                f"Another search has taken over the study {shown(self.name)}, so this one stops. A study has one "
                "driver: for more trials at once, use --workers or --launcher ray."
            )


@contextlib.contextmanager
def open_home(folder: Path, storage: str | os.PathLike[str] | None, name: str | None, usual: str) -> Iterator[Home]:
    """With no `name`, the study is the one that the folder has, or else is called `usual`."""
    _check_folder(folder)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FolderLock(folder))
        except FolderInUse as error:
            raise RunError(
                f"{folder} is in use: another process is searching in it. Wait for that one to end, or stop it."
            ) from error
        held.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        name = name or (_read_marker(folder) or {}).get("study") or usual
        yield Home(folder, open_storage(folder / _JOURNAL if storage is None else storage), name)


def _check_folder(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise RunError(f"{folder} is a file, and a search needs a folder.")
    if run_folder_of(folder):
        raise RunError(f"{folder} holds a run, and a search needs a folder of its own.")
    taken = [name for name in (CONFIG_FILE, TABLE_FILE, ERRORS) if os.path.lexists(folder / name)]
    if taken and not (folder / _MARKER).exists():
        raise RunError(f"{folder} has a {taken[0]} that no search wrote, and that would be lost. Choose a new --out.")


def _read_marker(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / _MARKER).exists():
        return None
    try:
        marker = json.loads(path.read_bytes())
        _check_format(marker["format"], str(path))
        return {"id": str(marker["id"]), "study": str(marker["study"])}
    except RunError:
        raise
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise RunError(f"{path} is damaged, or is not canter's. Choose a new --out.") from error


def _check_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise RunError(f"{what} has format {version}, from a newer canter; this one reads up to {FORMAT}. Upgrade it.")

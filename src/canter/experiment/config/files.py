"""Reading a config file, and finding an environment's entry in it."""

import dataclasses
import difflib
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from canter.experiment.config.entries import Entry, from_zoo
from canter.experiment.config.scripts import LARGEST_SCRIPT, run_script, split
from canter.experiment.environments import bare_id, is_game_of_any_kind, without_version
from canter.experiment.errors import RunError, described, folded, nearest, shown
from canter.experiment.settings import IF_TRUSTED, PART_KEYS
from canter.experiment.yaml_files import Document, read_text, read_yaml

_AN_ID = re.compile(r".*-v\d+|default", re.IGNORECASE)
_HOLD_MAPPINGS = re.compile(rf"\w+_kwargs|normalize|{'|'.join(PART_KEYS)}")


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    document: Document
    script_file: str | None = None

    def entry(self, algorithm: str, env_id: str) -> Entry:
        """The entry that the RL Zoo would use: the id's own, or else `atari` for a game, or else `default`."""
        document = self.document
        keys: tuple[str, ...] = () if _is_one_entry(document.data) else (self._key_for(env_id),)
        values = document.data[keys[0]] if keys else document.data
        if not isinstance(values, Mapping):
            fault = "is empty" if values is None else f"is {shown(values)}"
            raise RunError(f"{document.place(keys)}: {keys[0]} {fault}. Indent its lines of `key: value` under it.")
        self._check_nothing_strays(keys)
        script = None
        if self.script_file is not None:
            script = {"file": self.script_file, "entry": keys[0] if keys else "", "text": document.text}
            values = split(values)[0]
        source = f"the entry {keys[0]} of {document.name}" if keys else document.name
        entry = Entry({}, source, True, document, keys, script)
        with entry.blamed({}):
            return dataclasses.replace(entry, options=from_zoo(values, algorithm))

    def _key_for(self, env_id: str) -> str:
        document, env_id = self.document, bare_id(env_id)
        names = [key for key in document.data if isinstance(key, str)]
        for wanted in [env_id, without_version(env_id), *["atari"] * is_game_of_any_kind(env_id), "default"]:
            found = [name for name in names if folded(bare_id(name)) == folded(wanted)]
            if len(found) > 1:
                raise RunError(f"{document.place(found[1:])}: {found[0]} is given twice, also as {found[1]}.")
            if found:
                if wanted in ("atari", "default"):
                    self._warn_of_near_miss(env_id, names, found[0])
                return found[0]
        match = nearest(env_id, names)
        if match is None:
            listed = f"It has {shown(names)}."
            raise RunError(f"{document.name} has no entry for {env_id}, and none called default. {listed}")
        raise RunError(
            f"{document.place([match])}: there is no entry for {env_id}, and none called default. "
            f"Did you mean {match}? If so, rename that entry or train on that id."
        )

    def _warn_of_near_miss(self, env_id: str, names: list[str], used: str) -> None:
        """Another version of the id, or a slip for it or for `atari`."""
        known = {without_version(name) for name in gym.registry} - {without_version(env_id)}
        others = {name.lower(): name for name in names if name != used and without_version(name) not in known}
        for wanted in [env_id, *["atari"] * is_game_of_any_kind(env_id)]:
            for close in difflib.get_close_matches(wanted.lower(), others, 1, 0.8):
                place = self.document.place([others[close]])
                warnings.warn(f"{place}: {others[close]} is not {wanted}, so the entry {used} is used.", stacklevel=2)

    def _check_nothing_strays(self, keys: tuple[str, ...]) -> None:
        """A key that has lost its indentation would otherwise pass for another environment's entry."""
        for key, value in self.document.data.items() if keys else ():
            is_option = not isinstance(value, Mapping) or _HOLD_MAPPINGS.fullmatch(folded(key))
            if is_option and key not in self.document.anchored and not _AN_ID.fullmatch(str(key)):
                raise RunError(f"{self.document.place([key])}: {shown(key)} is in no entry. Indent it under one.")


def _is_one_entry(data: Mapping[Any, Any]) -> bool:
    """As in the config.yml that the Zoo saves with a run."""
    mappings = {folded(key) for key, value in data.items() if isinstance(value, Mapping)}
    if "atari" in mappings or any(_AN_ID.fullmatch(str(key)) for key in data):
        return False
    return "n_timesteps" in map(folded, data) or all(map(_HOLD_MAPPINGS.fullmatch, mappings))


def read_config(path: Path, *, trust: bool = False) -> ConfigFile:
    """A YAML file or, with `trust`, a Python one, which is run."""
    path = Path(path).expanduser()
    if not path.exists():
        beside = [one.name for one in path.parent.glob("*") if one.suffix.lower() in (".yml", ".yaml", ".py")]
        hint = f" Did you mean {path.with_name(match)}?" if (match := nearest(path.name, beside)) else ""
        raise RunError(f"There is no config file {path}.{hint}")
    if path.suffix.lower() == ".py":
        if not trust:
            raise RunError(f"{path} is a Python config file, and reading it runs it. {IF_TRUSTED}")
        try:
            text = read_text(path, LARGEST_SCRIPT).replace("\r\n", "\n")
        except (RunError, OSError) as error:
            raise RunError(f"Cannot read {path}: {described(error)}.") from error
        file = str(path.resolve())
        return ConfigFile(Document(str(path), text, run_script(file, text)), file)
    document = read_yaml(path)
    if not isinstance(document.data, dict) or not document.data:
        found = "is empty" if not document.data else f"holds only {shown(document.data)}"
        raise RunError(f"{path} {found}. It needs an environment's id, with lines of `key: value` indented under it.")
    if document.data.keys() >= {"format", "algorithm", "options"}:
        raise RunError(f"{path} is the record of a run, and no config file. Give the options that made that run.")
    return ConfigFile(document)

"""The flags of `canter learn`, as items to lay over a file's."""

import glob
import os
from collections.abc import Mapping
from typing import Any

from canter.academy.settings.fields import convert, field_types
from canter.academy.settings.items import Block, Item, Source, item_of
from canter.academy.settings.schema import CheckpointSettings, EngineSettings, EnvSettings
from canter.experiment.errors import RunError, shown, suggestion

_RUN = {
    **{name: ("env_settings", name) for name in field_types(EnvSettings)},
    **{name: ("engine_settings", name) for name in field_types(EngineSettings)},
    **{name: ("checkpoint_settings", name) for name in field_types(CheckpointSettings)},
    "env": ("env_settings", "env_path"),
    "load": ("checkpoint_settings", "resume"),
    "torch_device": ("torch_settings", "device"),
    "device": ("torch_settings", "device"),
}
_BEHAVIOR = {
    "save_freq": "checkpoint_interval",
    **{name: name for name in ("keep_checkpoints", "step_unit", "target_reward", "target_episodes")},
}
_OTHERS = ("train", "slow", "curriculum", "sampler", "cpu", "deterministic", "docker_target_name", "debug")
SLOW = {"width": 1280, "height": 720, "quality_level": 5, "time_scale": 1, "target_frame_rate": 60}
"""The Academy's inference configuration, up to ML-Agents 0.12."""


class Flags:
    """:param values: by name, with underscores. None stands for one that was not given."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        known, source = [*_RUN, *_BEHAVIOR, *_OTHERS], Source()
        for name in (name for name in values if name not in known):
            raise RunError(f"There is no flag {shown(name)}. {suggestion(name, known)}")
        given = {name: value for name, value in values.items() if value is not None}
        self.items = {name: item_of(value, f"--{name.replace('_', '-')}", source) for name, value in given.items()}
        if self.is_on("train") and self.is_on("inference"):
            raise RunError("--train and --inference do not go together. Keep one.")
        if self.is_on("cpu") and self.items.keys() & {"torch_device", "device"}:
            raise RunError("--cpu and --torch-device do not go together. Keep one.")

    def is_on(self, name: str) -> bool:
        return name in self.items and convert(self.items[name], bool)

    def block(self, name: str) -> Block:
        """What goes over `env_settings` or another block of the run's."""
        entries: Block = {}
        if name == "engine_settings" and self.is_on("slow"):
            entries = {key: self.items["slow"].holding(value) for key, value in SLOW.items()}
        if name == "checkpoint_settings" and "train" in self.items:
            entries["inference"] = self.items["train"].holding(not self.is_on("train"))
        if name == "torch_settings" and self.is_on("cpu"):
            entries["device"] = self.items["cpu"].holding("cpu")
        return entries | {_RUN[flag][1]: item for flag, item in self.items.items() if _RUN.get(flag, [""])[0] == name}

    def over_behavior(self, section: Item) -> Item:
        entries = section.block() | {key: self.items[flag] for flag, key in _BEHAVIOR.items() if flag in self.items}
        if "save_freq" in self.items:
            entries.pop("even_checkpoints", None)
        if "deterministic" in self.items:
            network = entries.get("network_settings", section.holding(None))
            entries["network_settings"] = network.holding(
                network.block() | {"deterministic": self.items["deterministic"]}
            )
        return section.holding(entries)

    def path(self, typed: str) -> str:
        """Where a file or folder is: a shell leaves the `~` in `--results-dir=~/runs`, and Docker has its volume."""
        volume = self.items.get("docker_target_name")
        path = os.path.expanduser(typed)
        return path if volume is None else os.path.join(os.sep, convert(volume, str), path)

    def env_path(self, typed: str) -> str:
        """As `path`, for what may be a build without its suffix, or no file at all but an id."""
        path = self.path(typed)
        return path if glob.glob(f"{glob.escape(path)}*") else os.path.expanduser(typed)

"""From a file in either format, and flags, to the settings of a run."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from canter.academy.settings import flat
from canter.academy.settings.behaviors import over_defaults, resolve_behavior
from canter.academy.settings.fields import build, convert, field_types, refuse_unknown
from canter.academy.settings.flags import Flags
from canter.academy.settings.items import Block, Item, Source, document_item, item_of
from canter.academy.settings.lessons import read_curricula, resolve_curricula, resolve_old_samplers, resolve_parameters
from canter.academy.settings.schema import (
    BehaviorSettings,
    CheckpointSettings,
    EngineSettings,
    EnvSettings,
    RunSettings,
    TorchSettings,
    without_team,
)
from canter.experiment.errors import RunError, nearest
from canter.experiment.yaml_files import read_yaml

Config = str | os.PathLike[str] | Mapping[str, Any]

_MOST_BEHAVIORS = 128
"""Written out in full, as a run records them, they still fit the size of file that is read."""
_RUN_BLOCKS = ("env_settings", "engine_settings", "checkpoint_settings", "torch_settings")
_OLD_SAMPLERS = "parameter_randomization"
_TOP_KEYS = (*field_types(RunSettings), _OLD_SAMPLERS)


def load_settings(config: Config | None = None, **flags: Any) -> RunSettings:
    """The settings of a run. Whatever has no effect gives a `SettingsWarning`, and whatever is wrong a `RunError`.

    :param config: a YAML file in either of the ML-Agents formats, or its contents as a dict. With None, every
        behavior has the built-in defaults.
    :param flags: those of `canter learn`, with underscores. They beat the file.
    """
    given = Flags(flags)
    root = _read_config({"default_settings": {}} if config is None else config, given)
    is_flat = _is_old_format(root)
    top = {} if is_flat else _top_level(root)
    default, behaviors = _flat_behaviors(root, given) if is_flat else _behaviors(top, given)
    empty = root.holding(None)
    blocks = {name: _overlaid(top.get(name, empty), given.block(name)) for name in _RUN_BLOCKS}
    parameters, named = resolve_parameters(top.get("environment_parameters", empty))
    for flag, key in ("sampler", _OLD_SAMPLERS), ("curriculum", "curriculum"):
        if flag in given.items and top.get(key, empty).value:
            dataclasses.replace(top[key], name=key).unused(f"--{flag} replaces it")
    parameters = _with_old_samplers(parameters, _sampler_file(given) or top.get(_OLD_SAMPLERS, empty))
    if "curriculum" in given.items:
        by_brain = _curricula(given.items["curriculum"], given)
    else:
        by_brain = top.get("curriculum", empty).named()
    debug = given.items.get("debug") or top.get("debug")
    settings = RunSettings(
        behaviors=behaviors,
        default_settings=default,
        environment_parameters=parameters,
        curriculum=resolve_curricula(by_brain),
        env_settings=_environment(blocks["env_settings"], given),
        engine_settings=_engine(blocks["engine_settings"]),
        checkpoint_settings=_checkpoints(blocks["checkpoint_settings"], given, is_flat),
        torch_settings=build(TorchSettings, blocks["torch_settings"], lenient=True),
        debug=debug is not None and convert(debug, bool),
    )
    _check_lessons(settings, [*named, *(item.holding(brain) for brain, item in by_brain.items())], by_brain)
    _check_first_lesson(settings, blocks["checkpoint_settings"].block().get("lesson"))
    return settings


def load_lessons(source: Config | RunSettings, brain: str) -> RunSettings:
    """Settings that hold only lessons, for a model that trains on its own.

    :param source: a config, its `environment_parameters` alone, an old curriculum or a folder of them.
    :param brain: the behavior of whatever names none.
    """
    if isinstance(source, RunSettings):
        return source
    if not isinstance(source, Mapping):
        path = Path(source).expanduser()
        if path.is_dir() or path.suffix.lower() == ".json":
            return RunSettings(curriculum=resolve_curricula(read_curricula(path)))
    root = _read_config(source, Flags({}))
    top = root.named()
    if "thresholds" in top:
        return RunSettings(curriculum=resolve_curricula({brain: dataclasses.replace(root, name="the curriculum")}))
    if any(isinstance(item.value, dict) and "thresholds" in item.value for item in top.values()):
        return RunSettings(curriculum=resolve_curricula(top))
    if _is_old_format(root):
        raise root.error("a flat config holds no lessons. Give the folder of curricula.")
    if set(top).isdisjoint(_TOP_KEYS):
        return RunSettings(environment_parameters=resolve_parameters(root, brain)[0])
    top, empty = _top_level(root), root.holding(None)
    for item in (
        item for key, item in top.items() if key not in ("environment_parameters", _OLD_SAMPLERS, "curriculum")
    ):
        item.unused("only the lessons are read here")
    parameters, _ = resolve_parameters(top.get("environment_parameters", empty), brain)
    parameters = _with_old_samplers(parameters, top.get(_OLD_SAMPLERS, empty))
    by_brain = top.get("curriculum", empty).named()
    settings = RunSettings(environment_parameters=parameters, curriculum=resolve_curricula(by_brain))
    _check_lessons(settings, [], by_brain)
    return settings


def _read_config(config: Config, given: Flags) -> Item:
    if isinstance(config, Mapping):
        return item_of(config, "the config", Source())
    path = Path(given.path(os.fspath(config)))
    root = document_item(read_yaml(path, last_wins=True))
    if not root.named():
        raise RunError(f"{path} is empty.")
    return root


def _is_old_format(root: Item) -> bool:
    keys = {name.lower() for name in root.named()}
    return keys.isdisjoint(_TOP_KEYS) and flat.is_flat(root)


def _top_level(root: Item) -> Block:
    """A block of any name may be there to be merged into others."""
    document, known = root.source.document, _TOP_KEYS
    aliased = frozenset() if document is None else document.aliased
    top = {key: item for key, item in root.block().items() if key in known or item.name not in aliased}
    for item in (item for key, item in top.items() if key not in known and key != flat.DEFAULT):
        if isinstance(item.value, dict) and {"trainer_type", "hyperparameters"} & set(item.value):
            raise item.error(f"{item.name} has a behavior's settings, and so belongs under `behaviors:`, indented.")
    refuse_unknown(top, known, "the top of a config")
    return _with_curricula_lifted(top)


def _with_curricula_lifted(top: Block) -> Block:
    """Release 0.17 has each old curriculum inside its behavior."""
    if "behaviors" not in top:
        return top
    sections, by_brain = top["behaviors"].named(), top["curriculum"].named() if "curriculum" in top else {}
    for name, section in sections.items():
        if isinstance(section.value, dict) and "curriculum" in (entries := section.block()):
            own = entries.pop("curriculum")
            sections[name] = section.holding(entries)
            if name in by_brain:
                raise own.error(f"{name} has a curriculum at the top of the file too. Keep one of the two.")
            if own.value is not None:
                by_brain[name] = own
    lifted = {"curriculum": top.get("curriculum", top["behaviors"]).holding(by_brain)} if by_brain else {}
    return top | lifted | {"behaviors": top["behaviors"].holding(sections)}


def _flat_behaviors(root: Item, given: Flags) -> tuple[BehaviorSettings | None, dict[str, BehaviorSettings]]:
    _check_count(root)
    default, sections = flat.flat_sections(root, given.items.get("step_unit"))
    resolved = None if default is None else resolve_behavior(given.over_behavior(default))
    return resolved, {name: resolve_behavior(given.over_behavior(item)) for name, item in _by_name(sections).items()}


def _behaviors(top: Block, given: Flags) -> tuple[BehaviorSettings | None, dict[str, BehaviorSettings]]:
    sections = _by_name(_check_count(top["behaviors"]) if "behaviors" in top else {})
    written, default = top.get("default_settings"), None
    if written is not None and written.value is not None:
        default = resolve_behavior(given.over_behavior(written))
        sections = {name: over_defaults(item, written, default) for name, item in sections.items()}
    return default, {name: resolve_behavior(given.over_behavior(item)) for name, item in sections.items()}


def _check_count(behaviors: Item) -> Block:
    if len(sections := behaviors.named()) > _MOST_BEHAVIORS:
        raise behaviors.error(f"there are over {_MOST_BEHAVIORS} behaviors. Let the default settings serve most.")
    return sections


def _by_name(sections: Block) -> Block:
    for name, item in sections.items():
        if without_team(name) != name:
            raise item.error(f"all teams of a behavior share its settings. Name the section {without_team(name)}.")
        if name in field_types(BehaviorSettings):
            raise item.error(f"{name} is a setting, and stands where a behavior's name should. Indent it under one.")
        if name in ("default", "default_settings"):
            item.warn(f"{name} is read as the name of one behavior. For all, write default_settings at the top.")
    return sections


def _overlaid(block: Item, flags: Block) -> Item:
    return block.holding(block.block() | flags)


def _curricula(flag: Item, given: Flags) -> Block:
    return flag.named() if isinstance(flag.value, dict) else read_curricula(Path(given.path(convert(flag, str))))


def _sampler_file(given: Flags) -> Item | None:
    flag = given.items.get("sampler")
    if flag is None or isinstance(flag.value, dict):
        return flag
    return _read_config(convert(flag, str), given)


def _with_old_samplers(parameters: dict[str, Any], block: Item) -> dict[str, Any]:
    for name, item in block.named().items():
        if name in parameters:
            raise item.error(f"environment_parameters sets {name} too. Keep one of the two.")
    return parameters | resolve_old_samplers(block)


def _environment(block: Item, given: Flags) -> EnvSettings:
    entries = block.block()
    words = entries.get("env_args", block.holding(None))
    arguments = () if words.value is None else tuple(map(_argument, words.listed()))
    settings = build(EnvSettings, block, env_args=arguments)
    if settings.base_port + settings.worker_id + settings.num_envs - 1 > 65535:
        culprit = next(entries[key] for key in ("num_envs", "worker_id", "base_port") if key in entries)
        raise culprit.error("the ports, which count up from base_port + worker_id, would go past 65535.")
    return dataclasses.replace(settings, env_path=settings.env_path and given.env_path(settings.env_path))


def _argument(item: Item) -> str:
    return str(item.value) if type(item.value) is float or item.value == "" else convert(item, str)


def _engine(block: Item) -> EngineSettings:
    settings = build(EngineSettings, block)
    if settings.no_graphics and settings.no_graphics_monitor:
        block.block()["no_graphics_monitor"].unused("with no_graphics no player draws, not even the first")
    return settings


def _checkpoints(block: Item, given: Flags, is_flat: bool) -> CheckpointSettings:
    entries = block.block()
    for key in ("load_model", "train_model"):  # ML-Agents records its two hidden flags, and never reads them back
        if (recorded := entries.pop(key, None)) and convert(recorded, bool):
            recorded.unused("resume and inference decide")
    settings = build(CheckpointSettings, block, entries)
    folder = PureWindowsPath(settings.run_id)  # which parts at either slash
    if folder.anchor or not folder.parts or any(not part.strip(". ") for part in folder.parts):
        run_id = entries["run_id"]
        raise run_id.error(f"{run_id.name} must name a folder inside the results folder, not {run_id}.")
    changes: dict[str, Any] = {"results_dir": given.path(settings.results_dir)}
    if is_flat and "inference" not in entries:
        changes["inference"] = True
        block.warn(
            "NOT TRAINING. As in ML-Agents up to 0.15, a config in the old flat format trains only with --train."
        )
    if settings.resume and settings.initialize_from is not None:
        if "initialize_from" in given.items and not (given.is_on("resume") or given.is_on("load")):
            changes["resume"] = False
            entries["resume"].unused("--initialize-from starts a new run")
        else:
            changes["initialize_from"] = None
            entries["initialize_from"].unused("a resumed run goes on from its own checkpoint")
    settings = dataclasses.replace(settings, **changes)
    if settings.resume and settings.force:
        entries["force"].unused("the run is resumed, and not overwritten")
    for flag in ("save_freq", "keep_checkpoints", "target_reward", "target_episodes") if settings.inference else ():
        if flag in given.items:
            given.items[flag].unused("nothing is trained")
    return settings


def _check_lessons(settings: RunSettings, named: list[Item], by_brain: Block) -> None:
    """A lesson that goes by a misspelled brain would never end."""
    for item in (item for item in named if settings.behaviors and item.value not in settings.behaviors):
        match = nearest(item.value, settings.behaviors)
        fault = f"the lessons go by the brain {item}, which has no section in the config."
        fault += f" Did you mean {match}?" if match else ""
        if settings.default_settings is None:
            raise item.error(fault)
        item.warn(fault)
    for item in by_brain.values():
        for name, values in item.block()["parameters"].named().items():
            if name in settings.environment_parameters:
                raise values.error(f"environment_parameters sets {name} too. Keep one of the two.")


def _check_first_lesson(settings: RunSettings, item: Item | None) -> None:
    first = settings.checkpoint_settings.lesson
    if item is None or not first:
        return
    counts = [len(lessons) for lessons in settings.environment_parameters.values()]
    last = max([0, *(count - 1 for count in counts), *(len(old.thresholds) for old in settings.curriculum.values())])
    if last == 0:
        item.unused("there is no curriculum")
    elif first > last:
        item.warn(f"{item.name} is {first}, and lessons count from 0 to {last}. The run starts in the last.")

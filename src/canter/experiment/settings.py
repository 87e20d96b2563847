"""A run's settings, and the YAML file that holds them."""

import dataclasses
import difflib
from collections.abc import Callable, Iterator
from dataclasses import field
from pathlib import Path
from typing import Any

from canter.experiment.errors import RunError, at, folded, shown
from canter.experiment.values import as_count, as_seed, as_switch
from canter.experiment.yaml_files import read_yaml, write_yaml

FORMAT = 2
"""Raised only by a change that an earlier release would misread. Keys that a release does not know are passed over."""
ATARI_STACK = 4
IF_TRUSTED = "If you trust where it came from, add --trust."
PART_KEYS = ("env_wrapper", "vec_env_wrapper", "callback")
USUAL_ENV_OPTIONS: dict[str, Any] = {
    "max_episode_frames": 108_000,
    "frame_stack_padding": "zeros",
    "fire_reset_actions": [1, 2],
    "resize_order": "gray_first",
    "life_reset_checks_done": True,
    "final_frame_pool": "stale",
}
_USUAL_NORMALIZE = {"norm_scope": "shared", "norm_obs_counts_final": False, "norm_init_count": 1e-4}
_USUAL_NORMALIZE |= {"reset_on_terminal": False}
"""With these two, what a run had whose file does not mention them."""
_MOST_FRAMES = 1024
_HEADING = "The settings of a canter run, with every default filled in."
_WRITES_TO = ("filename", "video_folder", "save_path")
_TYPED = {"env": "the environment", "steps": "--steps", "seed": "--seed", "imports": "--import"}
_TYPED |= {"eval_every": "--eval-every", "eval_episodes": "--eval-episodes"}
_TYPED |= {name: name for name in ("n_envs", "normalize", "atari", "env_kwargs", "monitor_kwargs", "frame_stack")}
_TYPED |= {name: name for name in ("tensor_env", *PART_KEYS)}

Parts = list[dict[str, dict[str, Any]]]
"""Wrappers or callbacks in order, each as {name: arguments}. Only the name of a user's own class has a dot."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that it takes to make a run again, as plain data."""

    algorithm: str
    env: str
    steps: int
    seed: int
    n_envs: int
    normalize: dict[str, Any] | bool
    """`VecNormalize`'s arguments, or False."""
    options: dict[str, Any]
    """The other arguments of the algorithm's constructor, with classes and schedules spelled as they are typed."""
    versions: dict[str, str]
    atari: bool = False
    """Whether the environment is in the Atari wrappers. Unless `frame_stack` says otherwise, 4 frames are stacked."""
    checkpoints: bool = False
    checkpoint_every: int | None = None
    """Steps between checkpoints; None takes them by the clock."""
    eval_every: int | None = None
    """Steps between evaluations; None for none."""
    eval_episodes: int = 5
    imports: list[str] = field(default_factory=list)
    """The user's modules, which register environments or define classes."""
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    monitor_kwargs: dict[str, Any] = field(default_factory=dict)
    env_wrapper: Parts = field(default_factory=list)
    vec_env_wrapper: Parts = field(default_factory=list)
    frame_stack: int | None = None
    callback: Parts = field(default_factory=list)
    source: str | None = None
    """Where the settings came from, in words that follow "Using"."""
    git_commit: str | None = None
    """That of the directory in which the command was given."""
    git_dirty: bool | None = None
    script: dict[str, str] | None = None
    """A Python config file that holds classes or functions: its `file`, the `entry` that is used, and its `text`."""
    env_options: dict[str, Any] = field(default_factory=dict)
    """Those of an Atari game, its wrappers and the stack of frames in which variants differ."""
    from_variant: list[str] = field(default_factory=list)
    """The settings that `options["variant"]` has supplied, since the user did not."""
    tensor_env: bool = False
    """Whether training is in the environment's version in `canter.envs.classic`. Tests are in Gymnasium's."""

    @property
    def frames(self) -> int:
        """How many are stacked."""
        return self.frame_stack or (ATARI_STACK if self.atari else 1)

    @property
    def stacks_frames(self) -> bool:
        return self.frames > 1 or any("VecFrameStack" in part for part in self.vec_env_wrapper)

    @property
    def variant(self) -> str | None:
        return self.options.get("variant")

    @property
    def normalize_arguments(self) -> dict[str, Any]:
        """`normalize` if it is a dict, with the arguments that an older file lacks."""
        return _USUAL_NORMALIZE | self.normalize if isinstance(self.normalize, dict) else {}


def needs_trust(settings: Settings) -> str | None:
    """What making this run again would import, run or write elsewhere, as a clause about the run. None if nothing."""
    if ":" in settings.env:
        return f"uses {shown(settings.env)}, which imports that module"
    if settings.script is not None:
        return f"runs the Python config file {shown(Path(settings.script['file']).name)}"
    if settings.imports:
        return f"imports {', '.join(map(shown, settings.imports))}"
    if settings.env.startswith("GymV2"):  # whose arguments name a module for old Gym to import
        return f"uses {shown(settings.env)}, which may import a module"
    if own := [name for name, _ in _parts_in(settings) if "." in name]:
        return f"uses {shown(own[0])}, which imports that module"
    return writes_elsewhere(settings)


def writes_elsewhere(settings: Settings) -> str | None:
    """The wrapper or callback that writes to a place of its own, as a clause about the run. None if there is none."""
    for name, arguments in _parts_in(settings):
        if places := [value for key, value in arguments.items() if folded(key) in _WRITES_TO and value is not None]:
            return f"has {shown(name)} write to {shown(places[0])}"
    return None


def _parts_in(settings: Settings) -> list[tuple[str, dict[str, Any]]]:
    return [pair for key in PART_KEYS for part in getattr(settings, key) for pair in part.items()]


def check_trusted(settings: Settings, place: object, trust: bool) -> None:
    if not trust and (why := needs_trust(settings)):
        raise RunError(f"{place} {why}. {IF_TRUSTED}")


def write_settings(settings: Settings, path: Path) -> None:
    write_yaml(path, {"format": FORMAT, **dataclasses.asdict(settings)}, _HEADING)


def read_settings(path: Path) -> Settings:
    """Checks the shape of the file, and not its names: an algorithm or environment may be unknown here."""
    document = read_yaml(path, from_people=False)
    try:
        return _from_data(document.data)
    except RunError as error:
        line = f"{document.place(error.path).rpartition(', ')[2]}: " if error.path else ""
        raise RunError(f"Cannot read {path}: {line}{error}") from error


def by_usual_keys(values: dict[Any, Any]) -> dict[str, Any]:
    """`values`, with each key in its usual spelling, up to any dot: what follows may be a name of the user's."""
    typed: dict[str, Any] = {}
    for key in values:
        first, dot, rest = str(key).partition(".")
        if typed.setdefault(usual := folded(first) + dot + rest, key) != key:
            with at(key):
                raise RunError(f"{usual} is given twice, as {shown(typed[usual])} and {shown(key)}.")
    return {usual: values[key] for usual, key in typed.items()}


def _from_data(data: Any) -> Settings:
    data = by_usual_keys(data) if isinstance(data, dict) else {}
    if "format" not in data:
        raise RunError("it has no `format` line, so it is damaged or is not canter's.")
    if (version := as_count("format", data["format"])) > FORMAT:
        raise RunError(f"it has format {version}, from a newer canter; this one reads up to {FORMAT}. Upgrade canter.")
    absent = [one for one in dataclasses.fields(Settings) if one.name not in data]
    for key in data.keys() - _READERS.keys():
        if match := difflib.get_close_matches(key, [one.name for one in absent], 1, 0.8):
            with at(key):
                raise RunError(f"there is no setting {shown(key)}. Did you mean {match[0]}?")
    if missing := [one.name for one in absent if one.default is one.default_factory is dataclasses.MISSING]:
        raise RunError(f"it is incomplete, with no {', '.join(missing)}.")
    values = {}
    for key, read in _READERS.items():
        if key in data:
            with at(key):
                values[key] = read(key, data[key])
    return Settings(**values)


def _name(key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RunError(f"{key} must be a name, not {shown(value)}.")
    return value.strip()


def _mapping(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RunError(f"{key} must be a mapping, not {shown(value)}.")
    return value


def _part(key: str, value: Any) -> dict[str, dict[str, Any]]:
    if len(_mapping(key, value)) != 1:
        raise RunError(f"{key} must be one name with its arguments, not {shown(value)}.")
    return {_name(key, name): _mapping(key, arguments) for name, arguments in value.items()}


def as_frames(key: str, value: Any) -> int:
    return as_count(key, value, most=_MOST_FRAMES)


def _script(key: str, value: Any) -> dict[str, str]:
    if not all(isinstance(_mapping(key, value).get(name), str) for name in ("file", "entry", "text")):
        raise RunError(f"{key} must have a file, an entry and a text.")
    return value


def _normalize(key: str, value: Any) -> dict[str, Any] | bool:
    return (by_usual_keys(value) or True) if isinstance(value, dict) else as_switch(key, value)


_Reader = Callable[[str, Any], Any]


def _optional(read: _Reader) -> _Reader:
    return lambda key, value: None if value is None else read(key, value)


def _list_of(read: _Reader) -> _Reader:
    def read_list(key: str, value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise RunError(f"{key} must be a list, not {shown(value)}.")
        return [read(f"each entry of {key}", item) for item in value]

    return read_list


_READERS: dict[str, _Reader] = {
    "algorithm": lambda key, value: folded(_name(key, value)),
    "env": _name,
    "seed": as_seed,
    "frame_stack": _optional(as_frames),
    "normalize": _normalize,
    "options": lambda key, value: by_usual_keys(_mapping(key, value)),
    "env_options": lambda key, value: by_usual_keys(_mapping(key, value)),
    **dict.fromkeys(["imports", "from_variant"], _list_of(_name)),
    "git_dirty": _optional(as_switch),
    "script": _optional(_script),
    **dict.fromkeys(["steps", "n_envs", "eval_episodes"], as_count),
    **dict.fromkeys(["checkpoint_every", "eval_every"], _optional(as_count)),
    **dict.fromkeys(["atari", "checkpoints", "tensor_env"], as_switch),
    **dict.fromkeys(["versions", "env_kwargs", "monitor_kwargs"], _mapping),
    **dict.fromkeys(["source", "git_commit"], _optional(lambda _, value: str(value))),
    **dict.fromkeys(PART_KEYS, _list_of(_part)),
}


def differences(then: Settings, now: Settings) -> list[str]:
    """Those that bear on the result, by the names that are typed. An option that only one of them knows is not one."""
    if then.algorithm != now.algorithm:  # the rest follows from that
        return list(_differences("the algorithm", then.algorithm, now.algorithm))
    then, now = (dataclasses.replace(one, normalize=one.normalize_arguments or one.normalize) for one in (then, now))
    pairs = [(typed, getattr(then, name), getattr(now, name)) for name, typed in _TYPED.items()]
    for name, usual in USUAL_ENV_OPTIONS.items():
        pairs.append((name, then.env_options.get(name, usual), now.env_options.get(name, usual)))
    known = {"variant": None} | then.options
    pairs += [(name, known[name], new) for name, new in now.options.items() if name in known]
    found = [difference for pair in pairs for difference in _differences(*pair)]
    old, new = (one.script and (one.script["entry"], one.script["text"]) for one in (then, now))
    return found if old == new else [*found, "the Python config file is not the same"]


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif name in PART_KEYS and [*map(list, old)] == [*map(list, new)]:
        for earlier, later in zip(old, new):
            yield from _differences(name, earlier, later)
    elif old != new and old != (list(new) if isinstance(new, tuple) else new):
        yield f"{name} was {shown(old)}, and is now {shown(new)}"

"""A run's settings, and the YAML file that holds them."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from canter.experiment.errors import RunError, described, shown
from canter.experiment.values import as_count, as_seed, as_switch
from canter.store.atomic import atomic_write

FORMAT = 1
"""Raised only by a change that an earlier release would misread. Keys that a release does not know are passed over."""
_LARGEST_FILE = 1 << 18
_HEADING = "# The settings of a canter run, with every default filled in.\n"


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
    """Whether the environment is in the Atari wrappers, with its frames stacked."""
    checkpoints: bool = False
    checkpoint_every: int | None = None
    """Steps between checkpoints; None takes them by the clock."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a key given twice, of which PyYAML would take the last, and merges, which can grow without end."""
        seen = set()
        for key, _ in node.value:
            if key.tag == "tag:yaml.org,2002:merge":
                raise yaml.MarkedYAMLError(problem="<< is not supported", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{shown(key.value)} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def write_settings(settings: Settings, path: Path) -> None:
    text = yaml.safe_dump({"format": FORMAT, **dataclasses.asdict(settings)}, sort_keys=False, allow_unicode=True)
    with atomic_write(path) as file:
        file.write((_HEADING + text).encode())


def read_settings(path: Path) -> Settings:
    """Checks the shape of the file, and not its names: an algorithm or environment may be unknown here."""
    try:
        return _from_document(_parse(path))
    except RunError as error:
        raise RunError(f"Cannot read {path}: {error}") from error


def _parse(path: Path) -> Any:
    if path.stat().st_size > _LARGEST_FILE:
        raise RunError("it is far too large to be a settings file.")
    try:
        return yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise RunError(f"{place}{error.problem}.") from error
    except yaml.reader.ReaderError as error:
        raise RunError(f"it is damaged, or is not UTF-8 text (at byte {error.position}).") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:  # PyYAML lets these out
        raise RunError(f"it is damaged ({described(error)}).") from error


def _from_document(document: Any) -> Settings:
    if not isinstance(document, dict) or "format" not in document:
        raise RunError("it has no `format` line, so it is damaged or is not canter's.")
    if (version := as_count("format", document["format"])) > FORMAT:
        raise RunError(f"it has format {version}, from a newer canter; this one reads up to {FORMAT}. Upgrade canter.")
    needed = [field.name for field in dataclasses.fields(Settings) if field.default is dataclasses.MISSING]
    if missing := [name for name in needed if name not in document]:
        raise RunError(f"it is incomplete, with no {', '.join(missing)}.")
    for key, kind in {"algorithm": str, "env": str, "options": dict, "versions": dict}.items():
        if not isinstance(document[key], kind):
            raise RunError(f"{key} must be {'a name' if kind is str else 'a mapping'}, not {shown(document[key])}.")
    normalize, every = document["normalize"], document.get("checkpoint_every")
    return Settings(
        algorithm=document["algorithm"].strip().lower(),
        env=document["env"].strip(),
        steps=as_count("steps", document["steps"]),
        seed=as_seed("seed", document["seed"]),
        n_envs=as_count("n_envs", document["n_envs"]),
        normalize=(normalize or True) if isinstance(normalize, dict) else as_switch("normalize", normalize),
        options=document["options"],
        versions=document["versions"],
        atari=as_switch("atari", document.get("atari", False)),
        checkpoints=as_switch("checkpoints", document.get("checkpoints", False)),
        checkpoint_every=None if every is None else as_count("checkpoint_every", every),
    )


def differences(then: Settings, now: Settings) -> list[str]:
    """Those that bear on the result, by the names that are typed. An option that only one of them knows is not one."""
    if then.algorithm != now.algorithm:  # the rest follows from that
        return list(_differences("the algorithm", then.algorithm, now.algorithm))
    names = {"env": "the environment", "steps": "--steps", "seed": "--seed"}
    names |= {name: name for name in ("n_envs", "normalize", "atari")}
    pairs = [(typed, getattr(then, name), getattr(now, name)) for name, typed in names.items()]
    pairs += [(name, then.options[name], new) for name, new in now.options.items() if name in then.options]
    return [difference for pair in pairs for difference in _differences(*pair)]


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(f"{name}.{key}", old.get(key), new.get(key))
    elif old != (list(new) if isinstance(new, tuple) else new):
        yield f"{name} was {shown(old)}, and is now {shown(new)}"

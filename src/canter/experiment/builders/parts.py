"""The base of everything that an experiment is configured with."""

import dataclasses
from typing import Any

from canter.experiment.errors import RunError, suggestion


class Part:
    """Holds configuration in its attributes. It is stored as those and its class's name, so loading it runs no code."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class NotSupportedError(RunError, NotImplementedError):
    """A setting that Tianshou has, and that canter cannot honour."""

    @classmethod
    def of(cls, name: str, value: Any, instead: str = "") -> "NotSupportedError":
        return cls(f"canter cannot honour {name}={value!r} yet. {instead}".strip())


def is_default(part: Any, name: str) -> bool:
    return any(field.name == name and field.default == getattr(part, name) for field in dataclasses.fields(part))


def require_defaults(part: Any, **advice: str) -> None:
    """Refuses any of these fields of a dataclass that has been changed, and says what to do instead."""
    for name, instead in advice.items():
        if not is_default(part, name):
            raise NotSupportedError.of(name, getattr(part, name), instead)


def require_known_fields(part: Any) -> None:
    """Refuses an attribute that has been assigned to one of canter's dataclasses and is none of its settings."""
    known = [field.name for field in dataclasses.fields(part)]
    unknown = [name for name in vars(part) if name not in known]
    if unknown and type(part).__module__.startswith("canter."):
        raise RunError(f"{type(part).__name__} has no setting {unknown[0]!r}. {suggestion(unknown[0], known)}")


def require_kind(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        given = f"the class {value.__name__} itself" if isinstance(value, type) else type(value).__name__
        raise TypeError(f"{name} must be an instance of {kind.__name__}, not {given}.")
    return value

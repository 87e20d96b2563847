"""What an Academy, a Unity build and a PettingZoo or Gymnasium environment have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from canter.academy.records import Actions, BrainSpec, Records
from canter.academy.samplers import Sampler

Self = TypeVar("Self", bound="World")


class Stat(NamedTuple):
    """A number that a world wants logged."""

    key: str
    value: float
    aggregation: Literal["mean", "latest", "sum", "histogram"] = "mean"


class World(ABC):
    """Agents that come and go, and ask for decisions when they like. The arrays that it returns are the caller's."""

    @property
    @abstractmethod
    def specs(self) -> Mapping[str, BrainSpec]:
        """Of every brain that a record has named so far. More may join at any step."""

    def is_controlled(self, brain: str) -> bool:
        """Whether the caller of `step` chooses this brain's actions. If not, it only watches."""
        return True

    @abstractmethod
    def reset(self, *, seed: int | None = None, parameters: Mapping[str, Sampler | float] | None = None) -> Records:
        """Starts every episode anew, with `parameters` set first. Those under way get no endings."""

    @abstractmethod
    def step(self, actions: Mapping[str, Actions]) -> Records:
        """Answers the last records' decisions, for each controlled brain that had any, and runs to the next ones."""

    @abstractmethod
    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        """Changes these environment parameters, without a reset."""

    def take_stats(self) -> list[Stat]:
        """Those since the last call."""
        return []

    @abstractmethod
    def close(self) -> None:
        """Safe to call twice."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

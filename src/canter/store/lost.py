"""The place of a schedule that a file holds only as code."""

from dataclasses import dataclass
from typing import Any

from canter.ops.schedules import FloatSchedule


@dataclass(frozen=True)
class LostSchedule:
    """Lets a model predict and be saved again, and refuses to give a value.

    :param option: the argument by which the user can supply it.
    :param function: what it was called.
    """

    option: str
    function: str

    def __call__(self, progress_remaining: float) -> float:
        raise self.error()

    def error(self) -> ValueError:
        named = f" Or load with trust=True, which imports it, or with custom_objects={{{self.option!r}: ...}}."
        return ValueError(
            f"The model's {self.option} was the function {self.function}, which its file holds only as code. "
            f"To learn, give it again: load(path, env, {self.option}=...), or assign model.{self.option}."
            + named
            * (":" in self.function)
        )


def find_lost(schedule: Any) -> LostSchedule | None:
    inner = schedule.value_schedule if isinstance(schedule, FloatSchedule) else schedule
    return inner if isinstance(inner, LostSchedule) else None

"""What `learn` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class BrainResult:
    """:param model: a `canter.PPO` or `canter.SAC`, or None for a brain that was only watched.
    :param steps: in the unit of its `max_steps`.
    :param mean_reward: of its last 100 episodes.
    :param best_reward: that of the model in `best.zip`.
    :param elo: its rating, if it trained with `self_play`.
    """

    model: Any = field(repr=False)
    steps: int
    episodes: int
    mean_reward: float | None
    best_reward: float | None
    reached_target: bool
    model_file: Path | None
    onnx_file: Path | None
    elo: float | None = None


@dataclass(frozen=True)
class Result:
    """:param lessons: the number of the last lesson, by parameter, or by brain for a curriculum folder.
    :param seconds: those of earlier processes included, if the run was resumed.
    :param repeats: with `num_runs`, the runs after this first one.
    """

    folder: Path
    seed: int
    brains: dict[str, BrainResult]
    lessons: dict[str, int]
    seconds: float
    repeats: tuple["Result", ...] = ()

    @property
    def models(self) -> dict[str, Any]:
        return {name: brain.model for name, brain in self.brains.items() if brain.model is not None}

"""The steps of one model, the back end that they share, and the report on how each one runs."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from canter.replay.cuda.program import GraphProgram
from canter.replay.history import StepHistory
from canter.replay.noise import Noise
from canter.replay.replayer import Replayer
from canter.replay.step import ReplayError, Step

Backend = Literal["auto", "eager", "replay"]
BACKENDS: tuple[Backend, ...] = ("auto", "eager", "replay")


def resolve_backend(backend: str | None) -> Backend:
    """The named back end or, for None, the one in `CANTER_BACKEND`."""
    source = "backend" if backend is not None else "CANTER_BACKEND"
    name = str(os.environ.get("CANTER_BACKEND") or "auto" if backend is None else backend).strip().lower()
    for known in BACKENDS:
        if name == known:
            return known
    hint = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, BACKENDS, 1))
    raise ValueError(f"{source} must be 'auto', 'eager' or 'replay', not {name!r}.{hint}")


class Piece(NamedTuple):
    """How one piece of the work last ran."""

    backend: Literal["eager", "replay", "graph"]
    """A "graph" is a replay on a GPU."""
    detail: str
    """What the program consists of, or why there is none."""
    recordings: int = 0


class BackendReport(str):
    """A table to print. `pieces` has the same facts, by the name of each piece that has run."""

    pieces: dict[str, Piece]
    compile_seconds: float
    """Spent so far on recording steps and making programs of them."""

    def __new__(cls, heading: str, pieces: dict[str, Piece], compile_seconds: float = 0.0) -> BackendReport:
        width = max(map(len, pieces), default=0)
        rows = [f"  {name:{width}}  {piece.backend:6}  {piece.detail}" for name, piece in pieces.items()]
        report = super().__new__(cls, "\n".join([heading, *(rows or ["  nothing has run yet"])]))
        report.pieces, report.compile_seconds = pieces, compile_seconds
        return report

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.partition("\n")[0], self.pieces, self.compile_seconds)


class Runtime:
    """Copying or pickling one gives a new one with the same back end: programs belong to the original's tensors."""

    def __init__(self, backend: str | None = None) -> None:
        self.backend = resolve_backend(backend)
        self.recordings, self.compile_seconds = 0, 0.0
        self._steps: dict[str, Step] = {}
        self._in_python: dict[str, str] = {}
        self._inherited: dict[str, StepHistory] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.backend,)

    def step(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        grad: bool = False,
        noise: Noise | None = None,
        borrow: bool = False,
    ) -> Step:
        """The step of this name. It keeps its programs for as long as it is asked for with the same function.

        :param grad: whether the function runs with gradients enabled.
        :param noise: where `draw` gets its numbers; by default, from PyTorch's generator.
        :param borrow: read large inputs where they lie. The function must not change them.
        """
        step = self._steps.get(name)
        if step is None or step.function != function or step.noise is not noise:
            step = self._steps[name] = Step(self, name, function, grad, noise, borrow)
            if history := self._inherited.pop(name, None):
                step.continue_from(history)
        return step

    def history(self) -> dict[str, StepHistory]:
        """Plain data on what the steps have recorded so far, which decides whether they may record again."""
        return self._inherited | {name: step.history() for name, step in list(self._steps.items())}

    def continue_from(self, history: dict[str, StepHistory]) -> None:
        """Drops all steps. Those made from now on replay, or run eagerly, when those of that `history` would have."""
        self._steps, self._inherited = {}, dict(history)

    def allow_fallback(self, name: str, reason: str) -> None:
        if self.backend == "replay":
            raise ReplayError(f'{name} cannot be replayed: {reason}. With backend="auto" it would run eagerly.')

    def note(self, name: str, reason: str | None) -> None:
        """Reports work that Python does between programs, and why; None withdraws that."""
        if reason is None:
            self._in_python.pop(name, None)
        else:
            self._in_python[name] = reason

    def forget(self, name: str) -> None:
        """Drops a step with its programs."""
        self._steps.pop(name, None)

    def pieces(self) -> dict[str, Piece]:
        pieces = {}
        for name, step in list(self._steps.items()):
            if isinstance(step.outcome, Replayer) and isinstance(step.outcome.program, GraphProgram):
                pieces[name] = Piece("graph", step.outcome.program.describe(), step.recordings)
            elif isinstance(step.outcome, Replayer):
                pieces[name] = Piece("replay", step.outcome.describe(), step.recordings)
            elif step.outcome is not None:
                pieces[name] = Piece("eager", step.outcome, step.recordings)
        return pieces | {name: Piece("eager", reason) for name, reason in self._in_python.items()}

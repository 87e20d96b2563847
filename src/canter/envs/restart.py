"""A worker that is replaced when it dies, and whose lost episode counts as truncated."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from canter.envs.host import Leaves, Tally, place
from canter.envs.masks import EXPECTED_METHOD_NAME, FINAL_MASK, KEEPS_FINAL_MASK
from canter.envs.processes import WorkerDiedError
from canter.envs.stepping import ObservationBuffer, snapshot
from canter.envs.worker import Crew, Worker

RESTARTED = "worker_restarted"
"""The key in the info of the step that ends a lost episode."""
_OF_AN_ENDING = ("episode", "terminal_observation", FINAL_MASK, RESTARTED)


class WorkerRestartWarning(RuntimeWarning):
    """A worker died, and a new one took its place."""


class RestartingWorker:
    """Stands in for a `Worker` that is attached to `observations`, and keeps what its successor would need."""

    def __init__(
        self, crew: Crew, worker: Worker, make_env: Callable[[], gym.Env], observations: ObservationBuffer, limit: int
    ) -> None:
        self._crew, self._worker, self._make_env = crew, worker, make_env
        self._observations, self._limit = observations, limit
        self._index, self._restarts = worker.child.index, 0
        self._command: tuple[Any, ...] = ()
        self._result: list[Any] = []
        self._setup: dict[Any, tuple[Any, ...]] = {}
        """The commands that a successor is given again."""
        self._seed: int | None = None
        self._options: dict[str, Any] = {}
        self._latest: tuple[Any, dict[str, Any]] | None = None
        """The observation and the info that the caller has last seen."""
        self._mask: Any = None
        self._rewards: list[float] = []
        self._last_info: dict[str, Any] | None = None
        """Of an episode that is lost, until the caller has been told."""
        self._ending: tuple[Any, ...] | None = None
        """The reply to the next step, whose action was chosen for an episode that is lost."""

    @property
    def process(self) -> Any:
        return self._worker.process

    @property
    def channel(self) -> Any:
        return self._worker.channel

    def send(self, *command: Any) -> None:
        self._command, self._result = command, []
        if not self._is_answered():
            self._worker.send("tallied", *command)

    def wait(self, timeout: float) -> bool:
        while not self._is_answered():
            if not self._worker.wait(timeout):
                return False
            if self._worker.has_replied:
                break
            self._restart(self._worker.child.death())
            self.send(*self._command)
        return True

    def receive(self) -> Any:
        """Call this once `wait` has returned true."""
        if not self._result:
            if self._is_answered():
                result = self._ending
            else:
                result, tally = self._worker.receive()
                self._count(tally)
            self._note(result, *self._command)
            self._result = [result]
        return self._result[0]

    def _is_answered(self) -> bool:
        return bool(self._result) or (self._ending is not None and self._command[0] == "step")

    def _count(self, tally: Tally) -> None:
        self._rewards[tally[0] :] = tally[1]

    def _note(self, result: Any, command: str, *arguments: Any) -> None:
        if command == "reset":
            seed, self._options = arguments
            self._seed = self._seed if seed is None else seed
            self._see(result[0], result[1])
        elif command == "step":
            leaves, _, info, reset_info = result
            # An episode that is lost at its first step has no values yet for the keys that a VecMonitor may record.
            blank = {key: None for key in info if key not in _OF_AN_ENDING}
            self._see(leaves, info if reset_info is None else blank | reset_info)
        elif command in ("set_attr", "install"):
            self._setup.pop(arguments[0], None)
            self._setup[arguments[0]] = command, *snapshot(arguments)
        elif command == "call" and arguments[0] == EXPECTED_METHOD_NAME and self._ending is None:
            self._mask = snapshot(result)

    def _see(self, leaves: Leaves, info: dict[str, Any]) -> None:
        """Takes a copy: a worker may die halfway through writing its next observation."""
        place(self._observations, self._index, leaves)
        self._latest = self._observations.row(self._index), snapshot(info)
        self._mask = self._last_info = self._ending = None

    def _restart(self, death: WorkerDiedError) -> None:
        self._ending = None
        while True:
            if self._restarts >= self._limit:
                raise WorkerDiedError(f"{death} It has used up max_restarts={self._limit}.") from None
            self._restarts += 1
            warnings.warn(
                f"{str(death).partition('). ')[0]}). Restart {self._restarts} of {self._limit}: "
                "a new environment takes its place, and the episode counts as truncated.",
                WorkerRestartWarning,
                stacklevel=1,
            )
            self._crew.dismiss(self._worker)
            successor = self._crew.start(self._index, self._make_env)
            try:
                self._prepare(successor)
            except BaseException:
                self._crew.dismiss(successor)
                if successor.has_replied or not successor.has_died:
                    raise
                death = successor.child.death()
            else:
                self._worker = successor
                return

    def _prepare(self, successor: Worker) -> None:
        successor.ask("make", True)
        successor.ask("attach", None, self._observations.space, self._index + 1)  # the shared block has no name now
        for command in self._setup.values():
            successor.ask(*command)
        if self._latest is None:
            return
        self._last_info = self._last_info or self._end_episode(successor, *self._latest)
        # Not the first seed, whose episodes, and perhaps whose crash, would come again.
        entropy = np.random.SeedSequence(self._seed, spawn_key=(self._index, self._restarts))
        seed = int(entropy.generate_state(1)[0] >> 1)
        (leaves, reset_info), tally = successor.ask("tallied", "reset", seed, self._options)
        self._count(tally)
        self._ending = leaves, 0.0, self._last_info, reset_info

    def _end_episode(self, successor: Worker, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        info = {key: value for key, value in info.items() if key not in _OF_AN_ENDING}
        if self._command[0] != "reset":  # which abandons an episode in any case
            record = successor.ask("end_lost_episode", [*self._rewards, 0.0], info)
            info |= {} if record is None else {"episode": record}
        if self._mask is not None and KEEPS_FINAL_MASK in self._setup:
            info[FINAL_MASK] = np.array(self._mask)
        return info | {"TimeLimit.truncated": True, "terminal_observation": observation, RESTARTED: True}

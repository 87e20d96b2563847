"""One Unity player, a build or the editor: its process, its port, and where the conversation stands."""

import queue
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from canter.academy.settings.schema import EnvSettings
from canter.academy.unity import explanations
from canter.academy.unity.behaviors import Behaviors
from canter.academy.unity.builds import Launch
from canter.academy.unity.errors import UnityError
from canter.academy.unity.explanations import Stage
from canter.academy.unity.server import Call, Server
from canter.envs.processes import Family
from canter.envs.unity_protocol import messages

EDITOR_PORT = 5004
_LONGEST_TICK_S = 1.0
"""Time beyond this between two looks was not spent waiting: the caller was busy, or this process was suspended."""


def port_of(settings: EnvSettings, index: int) -> int:
    if settings.env_path is None:
        return EDITOR_PORT if settings.base_port == EnvSettings.base_port else settings.base_port
    return settings.base_port and settings.base_port + settings.worker_id + index


class Player:
    """Serves one launch after another.

    :ivar behaviors: None until the present launch has connected.
    :ivar is_held: whether its last call has yet to be answered.
    :ivar outbox: side-channel frames for the next command.
    :ivar generation: its restarts since the seed was set. With its old seed, it might crash in the same way.
    :ivar turn: what this launch adds to the run's seed.
    """

    def __init__(
        self,
        index: int,
        settings: EnvSettings,
        executable: Path | None,
        no_graphics: bool,
        log_folder: Path | None,
        inbox: "queue.SimpleQueue[Call]",
    ) -> None:
        self.index, self.is_editor = index, executable is None
        self.name = "The Unity editor" if executable is None else f"Unity player {index} ({executable.name})"
        self._settings, self._executable, self._no_graphics, self._inbox = settings, executable, no_graphics, inbox
        self._log = log_folder and log_folder / f"Player-{settings.worker_id + index}.log"
        self.server: Server | None = None
        self.launch: Launch | None = None
        self.behaviors: Behaviors | None = None
        self.stage, self.is_held, self.wants_reset, self.outbox = Stage.CONNECTING, False, False, b""
        self.has_played, self.is_relaunched, self.generation, self.turn = False, False, 0, index
        self.restarts: list[float] = []
        self._waited, self._looked = 0.0, time.monotonic()

    def start(self, family: Family | None) -> None:
        """Each launch has a new server, so that a late call from the last one is not taken for its."""
        self.server = Server(port_of(self._settings, self.index), self._settings.host, self._inbox)
        self._waited, self._looked = 0.0, time.monotonic()
        if self._executable is None or family is None:
            print(f"Listening on port {self.server.port}. Press Play in the Unity editor.", file=sys.stderr, flush=True)
        else:
            extra = self._settings.env_args
            self.launch = Launch(self._executable, self.server.port, self._no_graphics, self._log, extra, family)

    def answer(self, data: bytes, stage: Stage) -> None:
        assert self.server is not None
        self.stage, self.is_held, self._waited, self._looked = stage, False, 0.0, time.monotonic()
        self.server.answer(data)

    def _take_outbox(self) -> bytes:
        frames, self.outbox = self.outbox, b""
        return frames

    def send_reset(self) -> None:
        self.wants_reset = False
        self.answer(messages.reset_command(self._take_outbox()), Stage.RESETTING)

    def send_step(self, actions: Mapping[str, bytes], is_same_wait: bool = False) -> None:
        clock = self._waited, self._looked
        self.answer(messages.step_command(actions, self._take_outbox()), Stage.STEPPING if actions else self.stage)
        if is_same_wait:
            self._waited, self._looked = clock

    def trouble(self, now: float) -> str | None:
        """Why the call that it owes will not come, as the end of a sentence that starts with its name."""
        assert self.server is not None
        self._waited += min(now - self._looked, _LONGEST_TICK_S)
        self._looked = now
        has_graphics = not self._no_graphics
        if self.launch is not None and self.launch.has_ended():
            if self.stage is not Stage.CONNECTING:
                return f"{self.launch.how_it_ended()}."
            return f"{self.launch.how_it_ended()} before it connected.{explanations.missing_display(has_graphics)}"
        if self._waited <= (limit := self._settings.timeout_wait):
            return None
        port = self.server.port
        return explanations.silence(self.stage, limit, port, is_editor=self.is_editor, has_graphics=has_graphics)

    def count_restart(self, problem: str) -> None:
        """Raises `problem` unless the limits allow one more. A limit of -1 is none."""
        settings, now = self._settings, time.monotonic()
        if self.is_editor or not self.has_played:
            raise UnityError(problem)
        if 0 <= (most := settings.max_lifetime_restarts) <= len(self.restarts):
            raise UnityError(f"{problem} It is not restarted, because --max-lifetime-restarts is {most}.")
        period = settings.restarts_rate_limit_period_s
        if 0 <= (most := settings.restarts_rate_limit_n) <= sum(now - then < period for then in self.restarts):
            raise UnityError(f"{problem} It is not restarted: --restarts-rate-limit-n allows {most} in {period:g} s.")
        self.restarts.append(now)
        self.generation += 1

    def say_goodbye(self) -> None:
        if self.server is not None:
            self.server.say_goodbye()

    def is_leaving(self) -> bool:
        """Whether it is worth waiting for, after a goodbye."""
        return self.launch is not None and self.stage is not Stage.CONNECTING and not self.launch.has_ended()

    def stop(self) -> None:
        launch, server, self.launch, self.server = self.launch, self.server, None, None
        self.stage, self.is_held, self.behaviors, self.outbox = Stage.CONNECTING, False, None, b""
        self.is_relaunched = True
        try:
            if launch is not None:
                launch.kill()
        finally:
            if server is not None:
                server.stop()

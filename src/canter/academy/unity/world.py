"""Unity builds, or the editor, as a World."""

import dataclasses
import itertools
import os
import queue
import random
import time
import warnings
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from canter.academy.actions import checked_answers
from canter.academy.records import Actions, BrainSpec, Decisions, Records
from canter.academy.samplers import Sampler
from canter.academy.settings.schema import EngineSettings, EnvSettings, RunSettings
from canter.academy.unity.behaviors import Behaviors, Part, merged
from canter.academy.unity.builds import find_build
from canter.academy.unity.errors import DamagedMessage, PlayerStopped, UnityError
from canter.academy.unity.explanations import Stage
from canter.academy.unity.mail import Mail
from canter.academy.unity.player import Player
from canter.academy.unity.server import Call
from canter.academy.unity.side_channels import FLOAT_PROPERTIES, FloatPropertiesChannel
from canter.academy.world import Stat, World
from canter.envs.processes import Family, at_end, wait_until
from canter.envs.unity_protocol import messages
from canter.experiment.errors import suggestion

_TICK_S = 0.05
"""Between looks at the players' health. On Windows, Ctrl-C is only seen between two waits."""
_QUIT_S = 5.0
"""For a player to quit by itself, and so to finish its log and recordings."""


class UnityWorld(World):
    """Launches builds and listens for them. The first `reset` waits until they have connected (docs/unity.md).

    :param file_name: a build. None waits for the editor.
    :param log_folder: where each build writes `Player-<k>.log`.
    :param side_channels: your own.
    :param lockstep: whether `step` waits until every player asks for a decision, so that a run can be repeated.
        If not, it returns as soon as any has something to tell.
    :param settings: those of `EnvSettings` and `EngineSettings`, such as `num_envs`, `no_graphics` and `time_scale`.
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str] | None = None,
        *,
        log_folder: str | os.PathLike[str] | None = None,
        side_channels: Iterable[Any] = (),
        lockstep: bool = False,
        **settings: Any,
    ) -> None:
        self._settings, engine = _split_settings(file_name, settings)
        channels = list(side_channels)
        self.lockstep, self.runs_user_code = lockstep, bool(channels)
        self._mail = Mail(engine, channels)
        self._mail.seed = random.SystemRandom().randrange(10_000) if self._settings.seed == -1 else self._settings.seed
        self._specs: dict[str, BrainSpec] = {}
        self._inbox: queue.SimpleQueue[Call] = queue.SimpleQueue()
        self._launches = itertools.count()
        self._arrived: dict[Player, list[Part]] = {}
        self._lost: dict[str, list[int]] = {}
        self._asking: dict[Player, list[Part]] | None = None
        """What the last records were made of. None if the next call must be `reset`."""
        self._asked: dict[str, Decisions] = {}
        self._next_look = 0.0

        executable = None if file_name is None else find_build(file_name)
        logs = None if log_folder is None else Path(log_folder).absolute()
        self._players = [
            Player(k, self._settings, executable, _is_blind(engine, k), logs, self._inbox)
            for k in range(self._settings.num_envs)
        ]
        self._family = None if executable is None else Family()
        self._close = at_end(self, partial(_close, self._players, self._family))
        try:
            for player in self._players:
                player.start(self._family)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_settings(cls, settings: RunSettings, log_folder: str | os.PathLike[str] | None = None) -> "UnityWorld":
        chosen = {**vars(settings.env_settings), **vars(settings.engine_settings)}
        return cls(chosen.pop("env_path"), log_folder=log_folder, **chosen)

    @property
    def specs(self) -> Mapping[str, BrainSpec]:
        return self._specs

    @property
    def ports(self) -> list[int]:
        return [player.server.port for player in self._players if player.server is not None]

    @property
    def float_properties(self) -> FloatPropertiesChannel:
        return self._mail.channels[FLOAT_PROPERTIES]

    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        self._mail.set_parameters(parameters, self._players)

    def set_engine(self, **changes: Any) -> None:
        """Changes `time_scale`, `width`, `height`, `quality_level`, `target_frame_rate` or `capture_frame_rate`."""
        if fixed := changes.keys() & {"no_graphics", "no_graphics_monitor"}:
            raise ValueError(f"{fixed.pop()} is settled when a build is launched.")
        self._mail.set_engine(changes, self._players)

    def take_stats(self) -> list[Stat]:
        stats = list(self._mail.stats)
        self._mail.stats.clear()
        return stats

    def reset(self, *, seed: int | None = None, parameters: Mapping[str, Sampler | float] | None = None) -> Records:
        """Unity takes a seed only as it connects, so a `seed` after the first reset launches the builds again."""
        self._check_open()
        self.set_parameters(parameters or {})
        self._asking = None
        if seed is not None:
            self._reseed(int(seed))
        self._arrived.clear()
        self._lost.clear()
        for player in self._players:
            if player.server is None:
                player.start(self._family)
        self._mail.collect(self._players)
        for player in self._players:
            for behavior in player.behaviors.known.values() if player.behaviors else ():
                behavior.living.clear()
            player.wants_reset = True
            if player.is_held:
                player.send_reset()
        return self._gather(everyone=True)

    def step(self, actions: Mapping[str, Actions]) -> Records:
        self._check_open()
        if self._asking is None:
            raise UnityError("Call reset() first: before the first step, and after an error or an interruption.")
        commands = self._written(actions, self._asking)
        self._asking = None
        self._mail.collect(self._players)
        for player, command in commands.items():
            player.send_step(command)
        return self._gather(everyone=self.lockstep)

    def close(self) -> None:
        self._close()

    def _check_open(self) -> None:
        if not self._close.still_active():
            raise UnityError("This UnityWorld is closed.")

    def _reseed(self, seed: int) -> None:
        connected = [player for player in self._players if player.behaviors is not None]
        if connected and connected[0].is_editor:
            warnings.warn(f"The editor takes a seed only as Play begins, so {seed} is not used.", stacklevel=3)
            return
        self._mail.reseed(seed)
        for player in self._players:
            player.generation = 0
        _stop(connected)

    def _written(self, actions: Mapping[str, Actions], asking: dict[Player, list[Part]]) -> dict[Player, Any]:
        """Each player's actions by behavior. Nothing is sent unless all are sound."""
        commands: dict[Player, dict[str, bytes]] = {player: {} for player in asking}
        for brain, (continuous, discrete, texts) in checked_answers(actions, self._asked, self._specs).items():
            if texts and any(texts):
                raise UnityError(f"The actions for {brain} have texts, which Unity's protocol cannot carry.")
            none = np.zeros((len(self._asked[brain].ids), 0), np.int64)
            rows = messages.write_actions(*(none if each is None else each for each in (continuous, discrete)))
            for player, parts in asking.items():
                for behavior, decisions, _ in parts:
                    if behavior.brain == brain and (count := len(decisions.ids)):
                        commands[player][behavior.name], rows = behavior.write(rows[:count]), rows[count:]
        return commands

    def _gather(self, everyone: bool) -> Records:
        while not self._has_enough(everyone):
            try:
                self._receive(self._inbox.get(timeout=_TICK_S))
            except queue.Empty:
                self._next_look = 0.0
            while not self._inbox.empty():
                self._receive(self._inbox.get())
            if (now := time.monotonic()) >= self._next_look:
                self._next_look = now + _TICK_S
                for player in self._players:
                    if not player.is_held and (trouble := player.trouble(now)) and self._inbox.empty():
                        self._replace(player, trouble)
        ready = {player: self._arrived.pop(player) for player in self._players if player.is_held}
        by_brain: dict[str, list[Part]] = {brain: [] for brain in self._lost}
        for part in itertools.chain.from_iterable(ready.values()):
            by_brain.setdefault(part.behavior.brain, []).append(part)
        self._asking, lost, self._lost = ready, self._lost, {}
        records = {brain: merged(self._specs[brain], parts, lost.get(brain, ())) for brain, parts in by_brain.items()}
        self._asked = {
            brain: Decisions(asked.ids.copy(), (), asked.rewards, None if asked.masks is None else asked.masks.copy())
            for brain, (asked, _, _) in records.items()
            if len(asked.ids)
        }
        return records

    def _has_enough(self, everyone: bool) -> bool:
        held = [player.is_held for player in self._players]
        return all(held) if everyone else any(held)

    def _receive(self, call: Call) -> None:
        player = next((each for each in self._players if each.server is call.server), None)
        if player is None:
            return
        if call.data is None:
            raise UnityError(f"{player.name} has ML-Agents 0.x, whose protocol is another. Use version 1.0 or later.")
        player.is_held = True
        try:
            output = messages.read_output(call.data)
            if output.is_leaving:
                self._replace(player, "has left Play mode." if player.is_editor else "has quit.", has_quit=True)
            elif player.behaviors is None:
                self._greet(player, output)
            elif output.hello is not None:
                self._replace(player, "has started again, or a second player has called its port.")
            else:
                self._take(player, player.behaviors, output)
        except DamagedMessage as error:
            if player.behaviors is None:
                player.stop()
            raise DamagedMessage(f"{player.name} sent a message that cannot be read: {error}.") from None

    def _greet(self, player: Player, output: messages.Output) -> None:
        if (hello := output.hello) is None:
            raise DamagedMessage("it does not begin with the handshake. Is it left over from an earlier run")
        turn = player.index + len(self._players) * player.generation
        player.answer(
            messages.welcome(hello, (self._mail.seed + turn) % 2**31, self._settings.num_areas), Stage.GREETED
        )
        if hello.communication_version.partition(".")[0] != messages.COMMUNICATION_VERSION.partition(".")[0]:
            player.stop()
            raise UnityError(
                f"{player.name} speaks version {hello.communication_version!r} of the protocol (ML-Agents package "
                f"{hello.package_version!r}), and canter speaks {messages.COMMUNICATION_VERSION}. The first numbers "
                "must match."
            )
        player.behaviors = Behaviors(self._specs, next(self._launches), hello.package_version)
        player.behaviors.announce(output.announced)
        player.wants_reset = True
        self._mail.brief(player, turn)

    def _take(self, player: Player, behaviors: Behaviors, output: messages.Output) -> None:
        behaviors.announce(output.announced)
        self._mail.deliver(output.side_channel)
        if player.wants_reset:
            player.send_reset()
            return
        parts = behaviors.read(output.agents or {})
        player.has_played = True
        self._arrived.setdefault(player, []).extend(parts)
        if self.lockstep and not any(len(part.decisions.ids) for part in parts):
            player.send_step({}, is_same_wait=True)

    def _replace(self, player: Player, trouble: str, has_quit: bool = False) -> None:
        """Launches it again, if the limits allow. The other players go on meanwhile."""
        problem = f"{player.name} {trouble}{player.launch.last_words() if player.launch else ''}"
        lost = [(part.behavior.brain, part.endings.ids.tolist()) for part in self._arrived.pop(player, [])]
        lost += (
            [(each.brain, sorted(each.living)) for each in player.behaviors.known.values()] if player.behaviors else []
        )
        _stop([player], _QUIT_S if has_quit else 0)
        if player.is_editor and has_quit:
            raise PlayerStopped(problem)
        player.count_restart(problem)
        # Numbered, since Python shows a warning with the same words only once.
        warnings.warn(f"{problem} Restarting it (restart {len(player.restarts)}).", stacklevel=1)
        for brain, ids in lost:
            if ids:
                self._lost.setdefault(brain, []).extend(ids)
        player.start(self._family)


def _stop(players: list[Player], patience: float = _QUIT_S) -> None:
    try:
        for player in players if patience else ():
            player.say_goodbye()
        wait_until(lambda: not any(player.is_leaving() for player in players), patience)
    finally:
        for player in players:
            player.stop()


def _close(players: list[Player], family: Family | None) -> None:
    _stop(players)
    if family is not None:
        family.end()


def _is_blind(engine: EngineSettings, index: int) -> bool:
    return engine.no_graphics or (engine.no_graphics_monitor and index > 0)


def _split_settings(file_name: Any, given: dict[str, Any]) -> tuple[EnvSettings, EngineSettings]:
    ours, engine = ({field.name for field in dataclasses.fields(kind)} for kind in (EnvSettings, EngineSettings))
    ours.remove("env_path")
    for name in given.keys() - ours - engine:
        raise TypeError(f"UnityWorld has no setting {name}. {suggestion(name, sorted(ours | engine))}")
    if isinstance(arguments := given.get("env_args") or (), str):
        raise TypeError(f"env_args is a list of arguments, such as {arguments.split()}.")
    chosen = {name: given[name] for name in ours & given.keys()}
    chosen["env_args"] = tuple(map(str, arguments))
    settings = EnvSettings(None if file_name is None else os.fspath(file_name), **chosen)
    drawing = EngineSettings(**{name: given[name] for name in engine & given.keys()})
    for name, least in (("num_envs", 1), ("num_areas", 1), ("worker_id", 0), ("base_port", 0)):
        if getattr(settings, name) < least:
            raise UnityError(f"{name} must be at least {least}, not {getattr(settings, name)}.")
    if not settings.timeout_wait > 0:
        raise UnityError(f"timeout_wait must be above 0, not {settings.timeout_wait}.")
    if file_name is None:
        if settings.num_envs > 1 or settings.worker_id:
            raise UnityError("There is only one editor: --num-envs and --worker-id need a build, named by --env.")
        unused = {"--env-args": settings.env_args, "--no-graphics": drawing.no_graphics}
        for flag in filter(unused.get, unused):
            warnings.warn(f"{flag} is for a build that canter launches, and does nothing in the editor.", stacklevel=3)
    return settings, drawing

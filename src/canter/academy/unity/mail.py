"""The side channels of a world: what each player must be told, and who hears what the players say."""

import dataclasses
import itertools
import uuid
import warnings
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from canter.academy.samplers import Constant, Sampler, as_sampler
from canter.academy.settings.schema import EngineSettings
from canter.academy.unity import side_channels
from canter.academy.unity.player import Player
from canter.academy.unity.side_channels import FLOAT_PROPERTIES, STATS, FloatPropertiesChannel
from canter.academy.world import Stat

_MOST_STATS = 100_000
"""Kept for a caller that does not take them."""
_SEED_STRIDE = 1000
"""Between players, so that one's second sampler does not repeat the next one's first."""


class Mail:
    def __init__(self, engine: EngineSettings, channels: Iterable[Any]) -> None:
        self._engine, self._engine_frames = engine, side_channels.engine_frames(engine)
        self._parameters: dict[str, Sampler] = {}
        self._numbers: dict[str, int] = {}
        """What each parameter adds to the seed. It grows with every change, so that no draws come twice."""
        self._opening: dict[uuid.UUID, list[Any]] | None = None
        """What each channel had queued by the first reset, which is how a scene is usually configured."""
        self.channels: dict[uuid.UUID, Any] = {}
        for channel in channels:
            if not isinstance(getattr(channel, "channel_id", None), uuid.UUID):
                raise TypeError(f"A side channel needs a uuid.UUID as its channel_id, and {channel!r} has none.")
            if self.channels.setdefault(channel.channel_id, channel) is not channel:
                raise ValueError(f"Two side channels have the id {channel.channel_id}.")
        self.channels.setdefault(FLOAT_PROPERTIES, FloatPropertiesChannel())
        self.stats: deque[Stat] = deque(maxlen=_MOST_STATS)
        self.seed = 0
        self._unknown: set[uuid.UUID] = set()

    def reseed(self, seed: int) -> None:
        self.seed, self._numbers = seed, {name: number for number, name in enumerate(self._parameters)}

    def brief(self, player: Player, turn: int) -> None:
        """Tells a player that has just connected all that is in force."""
        player.turn = turn
        frames = [self._engine_frames, self._parameter_frames(self._parameters, player)]
        if player.is_relaunched:
            for key, channel in self.channels.items():
                ask = getattr(channel, "messages_for_new_player", None)
                frames.append(side_channels.frames(key, ask() if ask else (self._opening or {}).get(key, ())))
        player.outbox = b"".join(frames) + player.outbox

    def set_engine(self, changes: Mapping[str, Any], players: Sequence[Player]) -> None:
        engine = dataclasses.replace(self._engine, **changes)
        self._engine, self._engine_frames = engine, side_channels.engine_frames(engine)
        for player in players:
            if player.behaviors is not None:
                player.outbox += self._engine_frames

    def set_parameters(self, parameters: Mapping[str, Sampler | float], players: Sequence[Player]) -> None:
        samplers = {name: as_sampler(value) for name, value in parameters.items()}
        for name, sampler in samplers.items():
            side_channels.parameter_frame(name, sampler, 0)  # so that a bad one is refused before any is kept
        changed = [name for name, sampler in samplers.items() if sampler != self._parameters.get(name)]
        self._numbers.update(zip(changed, itertools.count(max(self._numbers.values(), default=-1) + 1)))
        self._parameters.update(samplers)
        # Unity starts a sampler's generator anew each time it is sent.
        sent = [name for name, sampler in samplers.items() if name in changed or isinstance(sampler, Constant)]
        for player in players:
            if player.behaviors is not None:
                player.outbox += self._parameter_frames(sent, player)

    def _parameter_frames(self, names: Iterable[str], player: Player) -> bytes:
        frames = []
        for name in names:
            sampler = self._parameters[name]
            seed = self.seed + self._numbers[name] if sampler.seed == -1 else sampler.seed
            frames.append(side_channels.parameter_frame(name, sampler, seed + _SEED_STRIDE * player.turn))
        return b"".join(frames)

    def collect(self, players: Sequence[Player]) -> None:
        """Gives every player what the user's channels have queued."""
        if self._opening is None:
            self._opening = {key: list(channel.message_queue) for key, channel in self.channels.items()}
        for key, channel in self.channels.items():
            if channel.message_queue:
                frames, channel.message_queue = side_channels.frames(key, channel.message_queue), []
                for player in players:
                    player.outbox += frames

    def deliver(self, data: bytes) -> None:
        for key, message in side_channels.read_frames(data):
            if key in self.channels:
                self.channels[key].on_message_received(message)
            elif key == STATS:
                self.stats.append(side_channels.read_stat(message))
            elif key not in self._unknown:
                self._unknown.add(key)
                warnings.warn(f"Unity sends on side channel {key}, which is not among `side_channels`.", stacklevel=1)

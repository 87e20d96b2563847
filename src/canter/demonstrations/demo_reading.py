"""Reading Unity's `.demo` files.

A file is its metadata in 33 bytes, the brain's parameters, and a record for each decision or ending, each preceded by
its length. Unity's recorder adds the metadata again at the end, with no length.
"""

import math
import os
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.episodes import Episode
from canter.demonstrations.errors import DemonstrationError, inside, reading
from canter.demonstrations.fitting import nested_actions
from canter.demonstrations.limits import check_size
from canter.envs.brain_spec import Actions, BrainSpec, branch_starts
from canter.envs.unity_protocol import wire
from canter.envs.unity_protocol.agent_lists import AgentReader, Rows
from canter.envs.unity_protocol.errors import UnityError
from canter.envs.unity_protocol.messages import ActionLayout, read_behavior
from canter.envs.unity_protocol.sensors import read_observation
from canter.envs.unity_protocol.wire import Fields

Alignment = Literal["auto", "same", "next"]
HEADER_BYTES = 33
LAST_OBSERVATION = 1000
"""A field of ours in a record, which other readers skip: an AgentInfo with the ended episode's last observation."""
_VERSIONS = (0, 1)


class _File(NamedTuple):
    brain: str
    layout: ActionLayout
    records: list[Fields]
    is_unitys: bool
    """Whether it has the marks of Unity's own recorder."""


def read_demo(
    path: str | os.PathLike[str], *, alignment: Alignment = "auto", done_starts_episode: bool | None = None
) -> Demonstrations:
    """One file. What had to be decided about it is in the result's `notes`.

    :param alignment: which record holds the action that answers an observation: the "same" one, as ML-Agents' trainers
        assume, or the "next", as Unity's recorder writes it. By default the file tells.
    :param done_starts_episode: whether the record that ends an episode already shows the next one, as in files from
        before ML-Agents gave each episode an id of its own. By default the ids tell.
    """
    if alignment not in ("auto", "same", "next"):
        raise DemonstrationError(f'alignment is "auto", "same" or "next", and not {alignment!r}.')
    with reading(path):
        size = Path(path).stat().st_size
        check_size(size, size)
        file = _split(Path(path).read_bytes())
        reader, rows = _agents(file, size)
        actions, has_action = _actions(file)
        notes: list[str] = []
        if alignment == "auto":
            alignment, why = _alignment(file, rows, actions, has_action)
        else:
            why = "as asked"
        notes.append(f"Each observation's action is taken from the {alignment} record, {why}.")
        offset = int(alignment == "next")
        if done_starts_episode is None:
            ends = np.flatnonzero(rows.done[:-1])
            goes_on = (rows.ids[ends] == rows.ids[ends + 1]) & has_action[ends + offset]
            done_starts_episode = bool(len(ends) and goes_on.all())
        kept = [place for place, sensor in enumerate(reader.spec.observations) if math.prod(sensor.shape)]
        if not kept:
            raise DemonstrationError("its records hold no observations")
        spec = BrainSpec(tuple(reader.spec.observations[place] for place in kept), *file.layout)
        episodes = []
        for first, last in _spans(rows, done_starts_episode):
            if not (answered := has_action[first + offset : last + offset]).all():
                raise DemonstrationError(f"record {first + offset + answered.argmin()} has no action")
            seen = [rows.observations[place][first : last + 1] for place in kept]
            if done_starts_episode and rows.done[last]:
                final = _last_observation(file, reader, rows, last, notes)
                seen = [np.concatenate([values[:-1], final[place]]) for values, place in zip(seen, kept)]
            episodes.append(_episode(spec, rows, seen, actions[first + offset : last + offset], first, notes))
        notes = list(dict.fromkeys(notes))
        spaces = spec.observation_space, spec.action_space
        return Demonstrations(*spaces, episodes, name=os.fspath(path), layout="brain", notes=notes)


def _framed(data: bytes, start: int) -> tuple[bytes, int]:
    if start >= len(data):
        raise DemonstrationError(f"the file is cut short: it ends at byte {len(data):,}")
    size, at = wire.read_varint(data, start)
    if size > len(data) - at:
        raise DemonstrationError(f"the file is cut short: {size:,} bytes should follow byte {at:,} of {len(data):,}")
    return data[at : at + size], at + size


def _split(data: bytes) -> _File:
    if not data:
        raise DemonstrationError("it is empty")
    if data.startswith(b"version https://git-lfs"):
        raise DemonstrationError("it is only a pointer to the real file, which `git lfs pull` fetches")
    with inside("its header"):
        meta, _ = _framed(data, 0)
        version, count = Fields(meta).integer(1), Fields(meta).integer(3)
        if version not in _VERSIONS or count < 0:
            raise DemonstrationError(f"the version is {version} and the steps are {count}. Versions 0 and 1 are known")
    with inside("its brain's parameters"):
        parameters, at = _framed(data, HEADER_BYTES)
        brain, layout = read_behavior(parameters)
        if not (layout.continuous or layout.branches):
            raise DemonstrationError("there are no actions")
    records: list[Fields] = []
    while len(records) < count if count else at < len(data):  # Unity fills in the count only as it closes the file
        with inside(f"record {len(records)}" + (f" of {count}" if count else "")):
            content, at = _framed(data, at)
            records.append(record := Fields(content))
            if not record.has(1) or not record.message(1).has(13):
                raise DemonstrationError(
                    "there is no observation in a form that is known. A file in ML-Agents' older protocol must be "
                    "recorded again"
                )
    if not meta.startswith(data[at:]):
        raise DemonstrationError(f"{len(data) - at:,} bytes follow the {count:,} records that its header counts")
    if len(records) < 2:
        raise DemonstrationError(f"it has {len(records)} records, and a step takes two")
    return _File(brain, layout, records, is_unitys=at < len(data) or not count)


def _agents(file: _File, on_disk: int) -> tuple[AgentReader, Rows]:
    infos = [wire.sized(1, record.joined(1)) for record in file.records]
    with inside("record 0"):
        shapes = [read_observation(each).shape for each in file.records[0].message(1).repeated(13)]
        # A file does not name its package. Where nothing else tells, the channels are the shorter end.
        is_old = any(len(shape) == 3 and shape[2] < shape[0] for shape in shapes)
        reader = AgentReader(file.brain, file.layout, infos[0], "2.0" if is_old else "3.0")
    per_record = sum(math.prod(each.shape) * np.dtype(each.dtype).itemsize for each in reader.spec.observations)
    check_size(len(infos) * (per_record + sum(file.layout.branches) + 8 * file.layout.continuous), on_disk)
    try:
        return reader, reader.read(b"".join(infos))
    except UnityError:
        for index, info in enumerate(infos):
            with inside(f"record {index}"):
                reader.read(info)
        raise


def _actions(file: _File) -> tuple[np.ndarray, np.ndarray]:
    """`[record, continuous + branch]`, and which records have one."""
    continuous, branches = file.layout
    actions = np.zeros((len(file.records), continuous + len(branches)))
    has_action = np.zeros(len(actions), bool)
    for index, record in enumerate(file.records):
        with inside(f"record {index}"):
            fields = record.message(2)
            numbers, choices = np.frombuffer(fields.reals(6), "<f4"), fields.integers(7)
            if not (len(numbers) or choices):  # from before actions could be of both kinds
                legacy = np.frombuffer(fields.reals(1), "<f4")
                numbers, choices = legacy[:continuous], tuple(legacy[continuous:].tolist())
            if not (len(numbers) or choices):
                continue
            if (len(numbers), len(choices)) != (continuous, len(branches)):
                raise DemonstrationError(
                    f"the action has {len(numbers)} numbers and {len(choices)} choices, and the brain's have "
                    f"{continuous} and {len(branches)}"
                )
            if not np.isfinite(numbers).all() or any(each not in range(size) for each, size in zip(choices, branches)):
                found = [*numbers.tolist(), *choices][:20]
                raise DemonstrationError(f"the action {found} is not finite, or is outside branches {list(branches)}")
            actions[index], has_action[index] = (*numbers, *choices), True
    return actions, has_action


def _alignment(file: _File, rows: Rows, actions: np.ndarray, has_action: np.ndarray) -> tuple[Alignment, str]:
    if file.is_unitys:
        return "next", "since Unity's recorder wrote the file"
    if not has_action[-1]:
        return "same", "since the last record has none"
    if not has_action[0]:
        return "next", "since the first record has none"
    starts = [0, *(np.flatnonzero(rows.done[:-1]) + 1)]
    chance = np.mean(~actions.any(axis=1)) ** len(starts)
    if not actions[starts].any() and chance < 0.01:
        return "next", "since every episode opens with a blank action"
    return "same", "as ML-Agents assumes: nothing in the file tells"


def _spans(rows: Rows, done_starts_episode: bool) -> list[tuple[int, int]]:
    """The first and last record of each episode that has a step. A new id with no ending before it is a cut."""
    spans, first, ids, done = [], 0, rows.ids.tolist(), rows.done.tolist()
    for index in range(len(ids)):
        is_cut = index + 1 == len(ids) or ids[index + 1] != ids[index]
        if done[index] or is_cut:
            if index > first:
                spans.append((first, index))
            first = index if done_starts_episode and not is_cut else index + 1
    return spans


def _last_observation(
    file: _File, reader: AgentReader, rows: Rows, index: int, notes: list[str]
) -> tuple[np.ndarray, ...]:
    if (record := file.records[index]).has(LAST_OBSERVATION):
        with inside(f"record {index}"):
            return reader.read(wire.sized(1, record.joined(LAST_OBSERVATION))).observations
    notes.append("Its endings show the next episode, so the observation before stands in for each episode's last.")
    return tuple(values[index - 1 : index] for values in rows.observations)


def _episode(
    spec: BrainSpec, rows: Rows, seen: list[np.ndarray], actions: np.ndarray, first: int, notes: list[str]
) -> Episode:
    last = first + len(actions)
    numbers, choices = actions[:, : spec.continuous], actions[:, spec.continuous :].astype(np.int64)
    rewards = rows.rewards[first + 1 : last + 1]
    if rows.group_rewards is not None:
        rewards = rewards + rows.group_rewards[first + 1 : last + 1]
    masks = None
    if rows.masks is not None:
        masks = rows.masks[first:last].copy()
        taken = np.arange(len(choices))[:, None], choices + branch_starts(spec.branches)
        if not masks[taken].all():  # Unity's masks do not bind a person
            masks[taken] = True
            notes.append("Some actions were taken against their masks, and count as allowed.")
    terminated = bool(rows.done[last] and not rows.truncated[last])
    taken_actions = nested_actions(spec, Actions(numbers, choices))
    return Episode(spec.as_observation(tuple(seen)), taken_actions, rewards, terminated, masks)

"""The trainer `online_bc`: a student that learns from another brain while that plays."""

import warnings
from typing import Any

import numpy as np

from canter.academy.learners.base import Report
from canter.academy.learners.cloning import LearningStudent
from canter.academy.records import BrainRecord, BrainSpec, Decisions, Records
from canter.academy.settings.schema import BehaviorSettings
from canter.academy.unity import UnityWorld
from canter.academy.world import World
from canter.experiment.errors import RunError, shown, suggestion
from canter.training.cloning.examples import PAST_THE_END, Examples, allow_chosen, targets_of

MOST_DECISIONS, MOST_BYTES = 1_000_000, 1 << 29
_SWITCH = {"true": True, "false": False}


class Notebook:
    """The teacher's latest decisions, in windows of one agent's consecutive ones. The oldest windows make way.

    Each column is `[window * length, ...]`: the sensors, the targets, and any masks.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.clear()

    def clear(self) -> None:
        self.columns: list[np.ndarray] = []
        self.windows = np.zeros((0, self.length), np.int64)
        self.begun = 0
        """How many windows ever were. One's place is its number, modulo the room that there is."""
        self._open: dict[int, tuple[int, int]] = {}
        """By agent: the number of its window, and how many decisions that has."""

    def close(self, agents: list[int] | None = None) -> None:
        """The next decisions of these agents, or of all, do not follow on."""
        for agent in list(self._open) if agents is None else agents:
            self._open.pop(agent, None)

    def add(self, agents: list[int], columns: list[np.ndarray]) -> None:
        self._make_room(len(agents), columns)
        room, rows = len(self.windows), []
        for agent in agents:
            number, filled = self._open.get(agent, (0, self.length))
            if filled == self.length or number < self.begun - room:
                number, filled, self.begun = self.begun, 0, self.begun + 1
                self.windows[number % room] = PAST_THE_END
            rows.append(number % room * self.length + filled)
            self.windows[number % room, filled], self._open[agent] = rows[-1], (number, filled + 1)
        for own, given in zip(self.columns, columns):
            own[rows] = given

    def _make_room(self, more: int, like: list[np.ndarray]) -> None:
        had = len(self.windows)
        if not self.begun <= had < self.begun + more:  # there is room, or the oldest have begun to go
            return
        most = min(MOST_DECISIONS, MOST_BYTES // sum(column[0].nbytes for column in like)) // self.length
        if (room := min(2 * (self.begun + more), max(most, more))) <= had:
            return
        grown = [np.zeros((room * self.length, *column.shape[1:]), column.dtype) for column in like]
        for new, old in zip(grown, self.columns):
            new[: len(old)] = old
        self.columns, self.windows = grown, np.pad(self.windows, ((0, room - had), (0, 0)))

    def state(self) -> dict[str, Any]:
        used = self.windows[: self.begun]
        columns = [column[: used.size] for column in self.columns]
        return {"columns": columns, "filled": (used != PAST_THE_END).sum(1), "begun": self.begun, "length": self.length}

    def restore(self, saved: dict[str, Any], like: list[np.ndarray]) -> None:
        columns, filled = saved["columns"], saved["filled"]
        self.clear()
        if not len(filled):
            return
        rows = np.arange(len(filled) * self.length).reshape(-1, self.length)
        expected = [((rows.size, *column.shape[1:]), column.dtype) for column in like]
        if (
            [(each.shape, each.dtype) for each in columns] != expected
            or filled.min() < 1
            or saved["begun"] < len(filled)
        ):
            raise ValueError("the teacher's decisions do not fit this brain")
        self.columns, self.begun = [np.array(column) for column in columns], int(saved["begun"])
        self.windows = np.where(np.arange(self.length) < filled[:, None], rows, PAST_THE_END)


class OnlineStudent(LearningStudent):
    """A teacher's text observation, "<record>,<reset>", says whether to note its decision, and to forget all so far."""

    def __init__(self, spec: BrainSpec, settings: BehaviorSettings, report: Report, *more: Any, **named: Any) -> None:
        super().__init__(spec, settings, report, *more, **named)
        self._teacher, self._notebook = str(self._hyper.brain_to_imitate), Notebook(self._length)
        self._has_warned_of_text = False

    def meet(self, world: World, name: str) -> None:
        teacher, start = self._teacher, f"{name} cannot imitate {shown(self._teacher)}"
        if isinstance(world, UnityWorld):
            raise RunError(
                f"{start}: Unity's present protocol has no broadcasting brains, so a build cannot send a teacher's "
                "actions. Record them with its Demonstration Recorder, and train with offline_bc or behavioral_cloning."
            )
        if teacher == name:
            raise RunError(f"{name} cannot imitate itself. brain_to_imitate names a Player or Heuristic brain.")
        if teacher not in world.specs:
            raise RunError(
                f"{start}: there is no such brain. {suggestion(teacher, world.specs)} If its agents come later, call "
                "broadcast_hub.watch(brain) when the Academy is made."
            )
        if world.is_controlled(teacher):
            raise RunError(f"{start}, which is controlled. A teacher decides by itself, and is only watched.")
        hub = getattr(getattr(world, "worlds", [world])[0], "broadcast_hub", None)
        if hub is not None and hub.role(teacher) == "hidden":
            raise RunError(f"{start}, which is hidden. Have it broadcast, with broadcast_hub.watch({teacher!r}).")
        if (theirs := world.specs[teacher].outline(with_goals=False)) != (own := self.spec.outline(with_goals=False)):
            raise RunError(f"{start}: the teacher has {theirs}, and the student {own}. Make one `like=` the other.")

    def watch(self, records: Records, progress: float) -> None:
        if self._teacher in records:
            self._note(records[self._teacher])
        if (examples := self._examples()) is not None:
            self._study(examples)
        elif progress >= 1 and not self.model._n_updates:
            message = f"Nothing has been learned from {self._teacher}, of which less than a minibatch was recorded."
            warnings.warn(message, stacklevel=2)

    def forget_episodes(self) -> None:
        self._notebook.close()

    def _examples(self) -> Examples | None:
        notebook, sensors = self._notebook, len(self.spec.observations)
        if len(windows := notebook.windows[: notebook.begun]) < self._cloner.size:
            return None
        rest, masks = notebook.columns[sensors:], None
        if self.spec.branches:
            *rest, masks = rest
        return Examples(self.spec.as_observation(tuple(notebook.columns[:sensors])), tuple(rest), masks, windows)

    def _note(self, record: BrainRecord) -> None:
        decisions, notebook = record.decisions, self._notebook
        notebook.close([*record.endings.ids.tolist(), *record.lost])
        if not len(decisions.ids):
            return
        if decisions.actions is None:
            raise RunError(f"{self._teacher} cannot be imitated, since its records do not say what it chose.")
        switches = np.array([*map(self._switches, decisions.texts or [""] * len(decisions.ids))])
        is_noted = switches[:, 0]
        if switches[:, 1].any():
            notebook.clear()
        notebook.close(decisions.ids[~is_noted].tolist())
        if is_noted.any():
            columns = [column[is_noted] for column in self._columns(decisions)]
            notebook.add(decisions.ids[is_noted].tolist(), columns)
            if self.model.policy.normalize:
                sensors = tuple(columns[: len(self.spec.observations)])
                self.model.policy.update_normalization(self.spec.as_observation(sensors))

    def _switches(self, text: str) -> tuple[bool, bool]:
        words = [word.strip() for word in text.lower().split(",")]
        if len(words) == 2 and all(word in _SWITCH for word in words):
            return _SWITCH[words[0]], _SWITCH[words[1]]
        if text and not self._has_warned_of_text:
            self._has_warned_of_text = True
            warnings.warn(
                f'{self._teacher} sent the text {shown(text)}, which is not "<record>,<reset>" with true or false for '
                "each. Such decisions are recorded.",
                stacklevel=2,
            )
        return True, False

    def _columns(self, decisions: Decisions) -> list[np.ndarray]:
        assert decisions.actions is not None
        kinds = [kind for kind, size in zip(decisions.actions, (self.spec.continuous, self.spec.branches)) if size]
        return self._as_columns(decisions.observations, kinds, decisions.masks)

    def _as_columns(self, sensors: tuple[np.ndarray, ...], kinds: list[Any], masks: np.ndarray | None) -> list[Any]:
        spec = self.spec
        targets = targets_of(self.model.policy, kinds[0] if len(kinds) == 1 else kinds)
        columns = [*(np.asarray(given, own.dtype) for given, own in zip(sensors, spec.observations)), *targets]
        if spec.branches:
            columns.append(np.ones((len(kinds[0]), sum(spec.branches)), bool) if masks is None else masks.copy())
            allow_chosen(spec.action_space, targets, columns[-1])
        return columns

    def _cloning_state(self) -> dict[str, Any]:
        return super()._cloning_state() | {"notebook": self._notebook.state()}

    def _restore_cloning(self, saved: dict[str, Any]) -> None:
        super()._restore_cloning(saved)
        if (notebook := saved.get("notebook")) is None:
            return
        if notebook["length"] != self._length:
            warnings.warn("sequence_length has changed, so what the teacher showed before is dropped.", stacklevel=2)
            return
        sensors = tuple(np.zeros((1, *sensor.shape)) for sensor in self.spec.observations)
        kinds = [np.zeros((1, size)) for size in (self.spec.continuous, len(self.spec.branches)) if size]
        self._notebook.restore(notebook, self._as_columns(sensors, kinds, None))

"""A checkpointed run of several ranks. Each saves its own state, all at the same moments, and needs no shared disk."""

import secrets
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.store.state import ResumeWarning, global_generators_kept
from canter.training.callbacks import as_callback
from canter.training.resume.folder import Saved
from canter.training.resume.run import CheckpointedRun
from canter.training.resume.settings import ResumeError
from canter.training.resume.snapshot import Snapshots


def folder_of_rank(folder: Path, rank: int) -> Path:
    """Rank 0's is laid out as that of a process on its own, so either can go on from the other."""
    return folder / f"rank-{rank}" if rank else folder


class SharedRun(CheckpointedRun):
    """Checkpoints that were written together have one `token`. Each rank keeps two, so all have one in common.

    A rank that lacks the chosen one takes the model and the callbacks from rank 0, and starts new episodes.
    """

    def __init__(self, model: Any, path: Path, every: int | None, arguments: Mapping[str, Any], callback: Any) -> None:
        self.team, self.group, self.token = model._runtime.team, model._runtime.team.group, ""
        self.lacking: list[int] = []
        """The ranks that have no checkpoint of their own to go on from."""
        super().__init__(model, path, every, arguments, callback)

    def _find(self, is_unchanged: bool) -> tuple[Saved | None, int]:
        if self.group.rank == 0 and not is_unchanged:
            self.folder.find_whole()  # for its warning and its error
        whole = {_token_of(saved): saved for saved in self.folder.all_whole()}
        own = {token: (saved.head["call"], saved.head["iteration"]) for token, saved in whole.items()}
        held = self.group.gather("the search for checkpoints", own)
        if not held[0]:
            if ahead := [number for number, each in enumerate(held) if set(each.values()) - {(1, 1)}]:
                raise ResumeError(
                    f"Rank {ahead[0]} has checkpoints, and rank 0 has none. Put rank 0 back on the machine that it "
                    "had, or copy the folder from there. To start again, delete the folder on every machine."
                )
            return None, 0
        token = next((token for token in held[0] if all(token in each for each in held)), next(iter(held[0])))
        self.folder.last, call = whole.get(token), held[0][token][0]
        if call == self.call:
            self.lacking = [number for number, each in enumerate(held) if token not in each]
        return self.folder.last, call

    def _pass_over(self, callback: Any) -> None:
        has_own = self.group.rank == 0 or self.folder.result_path(self.call).exists()
        have = self.group.gather("a past call of `learn`", has_own)
        self.is_past = True
        super()._pass_over(callback) if has_own else self.model._before_learning()
        if not all(have):
            self._lend(Snapshots(self.model, as_callback(callback), self.folder.parts), not has_own)
            self.model._last_obs = None

    def _lend(self, snapshots: Snapshots, borrows: bool) -> None:
        with global_generators_kept():
            state = None if self.group.rank else snapshots.take_result() | {"env": None}
        state = self.group.broadcast("the copying of a checkpoint", state)
        if borrows:
            snapshots.put_result(state)

    def start(self, last_step: int) -> tuple[int, int]:
        if not self.lacking:
            return super().start(last_step)
        borrows = self.group.rank in self.lacking
        self.snapshots.callbacks.note_start()
        place = None if borrows else super().start(last_step)
        iteration, self.last_step = self.group.broadcast("the place of a checkpoint", place)
        self._lend(self.snapshots, borrows)
        self.team.statistics.mark()
        if borrows:
            self.team.draw_apart()
            self.model._start_episodes()
        self.team.pool_statistics()
        if self.group.rank == 0:
            warnings.warn(
                f"Rank {', '.join(map(str, self.lacking))} has no checkpoint of step {self.model.num_timesteps:,}, and "
                "goes on from rank 0's model with new episodes. The run will differ from an uninterrupted one.",
                ResumeWarning,
                stacklevel=2,
            )
        self._save(iteration)
        return iteration, self.last_step

    def _is_due(self, now: float) -> bool:
        """By any rank's clock, or for a signal that only one has had."""
        return any(self.group.gather("the choice of a checkpoint", super()._is_due(now)))

    def _save(self, iteration: int, may_be_last: bool = False) -> None:
        self.token = self.group.gather("a checkpoint", secrets.token_hex(8))[0]
        super()._save(iteration, may_be_last)

    def _plan(self, iteration: int, cost: float) -> None:
        """Before a rank acts on its signal, and has `torchrun` end the others, all have finished writing."""
        if self.token:
            self.group.gather("the end of a checkpoint", None)
        super()._plan(iteration, cost)

    def _head(self, iteration: int, buffer: Any) -> dict[str, Any]:
        return super()._head(iteration, buffer) | {"ranks": self.group.size, "token": self.token}


def _token_of(saved: Saved) -> str:
    """That of a process on its own has none, and matches no other rank's."""
    return str(saved.head.get("token") or saved.path)

"""Writes a run into its folder: the logs, the saves, and the models that users take."""

import importlib.util
import json
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from canter.academy.self_play.league import League
from canter.academy.settings import behavior_as_data, settings_as_yaml
from canter.academy.settings.schema import RunSettings
from canter.academy.training.folder import BEST, LOG, MODEL, ResultsFolder, Save
from canter.academy.training.members import Member
from canter.academy.training.status import Status
from canter.academy.training.summaries import BrainLog, has_tensorboard
from canter.experiment.errors import described
from canter.log.optional import how_to_install
from canter.store.atomic import write_file
from canter.store.state import global_generators_kept
from canter.training.resume.run import INTERVAL, SHARE


class Keeper:
    """For the holder of the folder's lock.

    :ivar due_time: when the clock asks for the next save, by `time.perf_counter`.
    """

    def __init__(self, folder: ResultsFolder, settings: RunSettings, say: Callable[[str], None]) -> None:
        self._folder, self._settings, self._say = folder, settings, say
        self.due_time = time.perf_counter() + INTERVAL
        self._exports = importlib.util.find_spec("onnx") is not None
        self._exported: dict[Path, int] = {}
        advice = f"To add it, {how_to_install('unity')}"
        if not self._exports:
            warnings.warn(f"No ONNX files will be written, since onnx is not installed. {advice}", stacklevel=2)
        if not has_tensorboard():
            warnings.warn(f"Only progress.csv is logged, since TensorBoard is not installed. {advice}", stacklevel=2)

    def begin(self, save: Save | None, members: Collection[Member]) -> None:
        """The first change to the folder, once the world and the settings are known to be sound."""
        if save is None:
            self._folder.start_over()
        self._folder.tidy()
        write_file(self._folder.configuration, settings_as_yaml(self._settings).encode())
        for member in members:
            self.open_log(member, save if save is not None and member.name in save.status.brains else None)

    def open_log(self, member: Member, save: Save | None = None) -> None:
        status, folder = member.status, self._folder
        if save is None:
            folder.clear_brain(status)  # it may have joined after the last save of a process that was killed
        member.log = BrainLog(folder.path / status.stem, folder.parts)
        if save is not None:
            member.log.restore(save.folder / status.stem / LOG)
        if member.trains:
            text = yaml.safe_dump(behavior_as_data(member.settings), sort_keys=False, allow_unicode=True)
            member.log.write_settings(text, status.steps)
            if save is not None:
                folder.publish(save, status)
                if status.steps in status.checkpoints:
                    self._export(member, folder.numbered(status, status.steps, "onnx"))

    def keep_best(self, member: Member) -> None:
        """It joins the next save, so that it is never ahead of the logs."""
        assert member.learner is not None
        (folder := self._folder.pending / member.status.stem).mkdir(parents=True, exist_ok=True)
        member.learner.save(folder / BEST)

    def save(
        self, members: Collection[Member], status_of: Callable[[int], Status], lessons: dict[str, int], league: League
    ) -> None:
        began, folder = time.perf_counter(), self._folder.new_save()
        if league.sides:
            league.save(folder)
        outline: dict[str, Any] = {name: {"lesson_num": number} for name, number in lessons.items()}
        for member in members:
            (own := folder / member.status.stem).mkdir()
            if member.log is not None:
                member.log.save(own / LOG)
            if member.learner is not None:
                member.learner.save(own / MODEL, with_buffer=True)
                outline[member.name] = outline.get(member.name, {}) | self._outline(member)
                if (best := self._folder.pending / member.status.stem / BEST).exists():
                    best.replace(own / BEST)
        self._folder.commit(save := Save(folder, status_of(int(folder.name)), outline))
        trained = [member for member in members if member.trains]
        for member in trained:
            self._folder.publish(save, member.status)
        now = time.perf_counter()
        self.due_time = now + max(INTERVAL, (now - began) / SHARE)
        for member in trained:
            if member.status.steps in member.status.checkpoints:
                self._export(member, self._folder.numbered(member.status, member.status.steps, "onnx"))

    def _outline(self, member: Member) -> dict[str, Any]:
        def entry(step: int) -> dict[str, Any]:
            onnx, model = (str(self._folder.numbered(member.status, step, kind)) for kind in ("onnx", "zip"))
            return {"steps": step, "file_path": onnx, "auxillary_file_paths": [model]}  # ML-Agents' spelling

        entries = [entry(step) for step in member.status.checkpoints]
        rating = {} if member.side is None else {"elo": member.side.pool.latest.rating}
        return {"checkpoints": entries} | rating | ({"final_checkpoint": entries[-1]} if entries else {})

    def deliver(self, member: Member) -> Path | None:
        """After the last save: the ONNX files of the last model and of the best. Returns the first, if it was made."""
        status, target = member.status, self._folder.onnx_file(member.status)
        last, best = self._folder.numbered(status, status.steps, "onnx"), self._folder.path / status.stem / BEST
        if self._exported.get(last) != status.steps:
            return None
        write_file(target, last.read_bytes())
        self._say(f"Exported {target}")
        if status.best is not None and status.best.step == status.steps:
            write_file(best.with_suffix(".onnx"), last.read_bytes())
        elif best.exists() and not best.with_suffix(".onnx").exists():
            self._export(member, best.with_suffix(".onnx"), best)
        return target

    def _export(self, member: Member, path: Path, source: Path | None = None) -> None:
        if not self._exports or member.learner is None or self._exported.get(path) == member.status.steps:
            return
        try:
            with global_generators_kept():
                from canter.export.unity import export_unity

                model = member.learner.model
                model = model if source is None else type(model).load(source, device="cpu")
                export_unity(model, path)
        except Exception as error:  # the model itself is saved, and training can go on
            warnings.warn(f"{path} could not be written: {described(error)}.", stacklevel=2)
        else:
            self._exported[path] = member.status.steps

    def write_timers(self, total: float, parts: dict[str, float]) -> None:
        """Seconds, of this process alone."""
        children = {name: {"total": seconds, "self": seconds} for name, seconds in parts.items()}
        root = {"name": "root", "total": total, "self": total - sum(parts.values()), "children": children}
        write_file(self._folder.run_logs / "timers.json", json.dumps(root, indent=1).encode())

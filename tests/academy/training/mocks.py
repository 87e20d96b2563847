"""A world whose rewards are known in advance, and a learner that only keeps count."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

from canter.academy import learn
from canter.academy.learners.base import Choice, Learner
from canter.academy.records import Actions, BrainRecord, BrainSpec, Decisions, Endings, ObservationSpec
from canter.academy.training import roster
from canter.academy.world import World
from canter.store.archive import load_archive, save_archive

SPEC = BrainSpec((ObservationSpec((2,), "eyes"),), continuous=1)


class Corridor(World):
    """Each brain has two agents, whose episodes are five decisions long and pay `pay` for each.

    :param present: for a brain that is not always there, the exchanges in which it is.
    :param hook: called with the world and its records, which it may edit.
    """

    def __init__(self, brains=("A",), watched=(), present=None, hook=None, spec=SPEC, pay=1.0):
        self.brains, self.watched, self.present, self.hook = [*brains, *watched], watched, present or {}, hook
        self.spec, self.pay, self.exchanges, self.calls, self.stats, self.answers = spec, pay, 0, [], [], []

    @property
    def specs(self):
        return dict.fromkeys(self.brains, self.spec)

    def is_controlled(self, brain):
        return brain not in self.watched

    def reset(self, *, seed=None, parameters=None):
        self.calls.append(("reset", seed, {name: each.value for name, each in (parameters or {}).items()}))
        self.ages = Counter()
        return self.records()

    def set_parameters(self, parameters):
        self.calls.append(("set", None, {name: each.value for name, each in parameters.items()}))

    def step(self, actions):
        assert {name: len(each.continuous) for name, each in actions.items()} == self.asked
        self.exchanges += 1
        self.answers.append(actions)
        return self.records()

    def records(self):
        records = {}
        for number, name in enumerate(self.brains):
            if self.exchanges not in self.present.get(name, [self.exchanges]):
                continue
            age, ids = self.ages[name], np.array([10 * number, 10 * number + 1])
            seen, paid = np.full((2, *self.spec.observations[0].shape), age, np.float32), np.full(2, self.pay, "f4")
            ended = 2 * (age == 5)
            endings = Endings(ids[:ended], (seen[:ended].copy(),), paid[:ended].copy(), np.zeros(ended, bool))
            records[name] = BrainRecord(Decisions(ids, (seen % 5,), paid * (age % 5 > 0)), endings)
            self.ages[name] = age % 5 + 1
        if self.hook:
            self.hook(self, records)
        self.asked = {name: len(each.decisions.ids) for name, each in records.items() if name not in self.watched}
        return records

    def take_stats(self):
        stats, self.stats = self.stats, []
        return stats

    def close(self):
        self.calls.append(("close", None, {}))


class Tape(Learner):
    """It is its own model. `weights` is how many decisions it has learned from, those of a loaded file included."""

    memory_size = 0

    def __init__(self, spec=None, settings=None, report=None, seed=0, device=None):
        self.model, self.settings, self.report, self.seed = self, settings, report, seed
        self.num_timesteps = self.weights = self.waiting = 0
        self.segments, self.progress = [], []

    def decide(self, observations, masks, memory):
        chosen = np.full((len(observations[0]), 1), self.weights, np.float32)
        return Choice(Actions(chosen), (chosen,), None)

    def take(self, segment):
        self.segments.append(segment)
        self.num_timesteps += len(segment.rewards)
        self.waiting += len(segment.rewards)

    def update(self, progress):
        self.weights, self.waiting = self.weights + self.waiting, 0
        self.progress.append(progress)
        self.report("Losses/Value Loss", self.weights)

    def save(self, path, with_buffer=False):
        save_archive(path, "tape", {"weights": self.weights, "steps": self.num_timesteps})

    def load(self, path=None, resume=False, device=None):
        if not isinstance(self, Tape):  # as a model's class method
            return saved_in(self)
        self.weights = load_archive(path, "tape")["weights"]
        self.num_timesteps = load_archive(path, "tape")["steps"] if resume else 0
        return self


def saved_in(path):
    return Tape().load(path, resume=True)


@pytest.fixture
def taped(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(roster, "learner_class", lambda *_: Tape)
    monkeypatch.setattr("canter.export.unity.export_unity", lambda model, path: path.write_text(str(model.weights)))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    return tmp_path / "results" / "ppo"


def config(brains=("A",), parameters=None, **settings):
    usual = {"trainer_type": "ppo", "hyperparameters": {"batch_size": 2, "buffer_size": 2}}
    usual |= {"max_steps": 100, "summary_freq": 20}
    return {"behaviors": {name: {**usual, **settings} for name in brains}, "environment_parameters": parameters or {}}


def lessons(*thresholds, **criteria):
    """A parameter, `height`, whose value is ten times the number of the lesson."""
    usual = {"behavior": "A", "measure": "progress", "signal_smoothing": False}
    ends = [{"completion_criteria": usual | criteria | {"threshold": each}} for each in thresholds]
    return {"height": {"curriculum": [{"name": f"L{n}", "value": 10 * n} | end for n, end in enumerate([*ends, {}])]}}


def run(settings=None, world=None, **flags):
    return learn(settings or config(), world or Corridor(), **flags)


def column(folder, key="time/total_timesteps"):
    with (folder / "progress.csv").open() as file:
        return [float(row[key]) for row in csv.DictReader(file) if row.get(key)]


def status_in(folder):
    return json.loads((folder / "run_logs" / "training_status.json").read_text())


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

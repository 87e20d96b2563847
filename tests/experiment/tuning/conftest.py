import math

import pytest

from canter.experiment.tuning import tune
from canter.experiment.tuning.trial import Standing, TrialJob, TrialResult


class Scripted:
    """Searches whose trials work out a score from their settings, and train nothing. The best gamma is 0.7."""

    def __init__(self, folder):
        self.folder, self.jobs, self.fault = folder, [], lambda job, step: None
        self.luck = lambda job: 0

    def __call__(self, **given):
        usual = dict(steps=1000, seed=3, tuned=False, out=self.folder, launcher="sequential", show_progress=False)
        usual |= dict(space={"gamma": "uniform(0, 1)"}, evaluations=2, pruner="none", confirm=0)
        return tune("a2c", "CartPole-v1", **usual | given)

    def run(self, job, link):
        self.jobs.append(job)
        score = -math.fabs(job.settings.options["gamma"] - 0.7)
        score += self.luck(job)
        for step in (500, 1000):
            self.fault(job, step)
            if not link.ask(Standing(step, score)) and step < 1000:
                return TrialResult([], 0.5)
        return TrialResult([score] * len(job.seeds), 1.0)

    @property
    def numbers(self):
        return [job.number for job in self.jobs]


@pytest.fixture
def search(tmp_path, monkeypatch):
    scripted = Scripted(tmp_path / "search")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TrialJob, "run", lambda job, folder, link: scripted.run(job, link))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)  # most of the time would go there
    return scripted

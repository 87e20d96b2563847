"""Callbacks between iterations: when they run, and that training cannot tell."""

import random

import numpy as np
import pytest
import torch

from canter import A2C, DQN, PPO, SAC
from canter.common.callbacks import CallbackList, EveryNTimesteps
from canter.common.env_util import make_vec_env
from canter.training.interludes import Interlude
from canter.training.sealed_run import SealedRun
from tests.off_policy import small as off_policy
from tests.resume.runs import At, Crash, fingerprint
from tests.training import twins


class Notes(Interlude):
    _not_state = ("heard",)

    def __init__(self, every, stop_at=None, **options):
        super().__init__(every, **options)
        self.steps, self.draws, self.heard, self.stop_at = [], [], [], stop_at

    def _on_interlude(self):
        model = self.model
        self.steps.append(self.num_timesteps)
        action = model.predict(model.observation_space.low * 0)[0]
        own = model._runtime.noise.generator.random(), model._runtime.noise.coin.random(), model.action_space.sample()
        self.draws.append(repr((action, random.random(), np.random.random(), torch.rand(1), own)))
        return self.num_timesteps != self.stop_at

    def _on_checkpoint(self, path):
        self.heard.append((self.model.num_timesteps, path.is_file()))


def dqn():
    return off_policy.small(DQN, make_vec_env("MountainCar-v0", 1), train_freq=2)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        (dict(every=40), [48, 80]),
        (dict(every=5), [16, 32, 48, 64, 80, 96]),
        (dict(every=40, at_start=True, at_end=True), [0, 48, 80, 96]),
        (dict(every=48, at_end=True), [48, 96]),
        (dict(every=None), []),
    ],
)
def test_it_runs_after_the_update_that_passes_each_multiple(options, steps):
    twins.small(PPO).learn(90, notes := Notes(**options))
    assert notes.steps == steps


@pytest.mark.parametrize("make", [dqn, lambda: twins.small(A2C), lambda: off_policy.small(SAC)])
def test_training_is_the_same_whatever_it_draws(make):
    plain = fingerprint(make().learn(120))
    watched = make().learn(120, notes := Notes(35))
    assert fingerprint(watched) == plain and watched.policy.training
    make().learn(120, again := Notes(35))
    assert len(set(notes.draws)) == 3 and again.draws == notes.draws


def test_the_sealed_loop_runs_up_to_each_turn(monkeypatch):
    model, ends, iterate = dqn(), [], SealedRun.iterate
    monkeypatch.setattr(SealedRun, "iterate", lambda *given: iterate(*given) or ends.append(model.num_timesteps))
    model.learn(300, [CallbackList([]), [Notes(101)]])
    assert ends == [102, 202, 300]


def test_a_resumed_run_neither_loses_nor_repeats_a_call(tmp_path):
    whole = fingerprint(dqn().learn(100, expected := Notes(20, at_start=True, at_end=True)))
    for crash_at in (5, 45, 70):
        with pytest.raises(Crash):
            notes = Notes(20, at_start=True, at_end=True)
            dqn().learn(100, [notes, At(crash_at)], checkpoint_dir=tmp_path, checkpoint_every=30)
    for heard in ([(90, True), (100, True)], []):
        notes = Notes(20, at_start=True, at_end=True)
        assert fingerprint(dqn().learn(100, notes, checkpoint_dir=tmp_path, checkpoint_every=30)) == whole
        assert (notes.steps, notes.draws, notes.heard) == (expected.steps, expected.draws, heard)


def test_a_run_that_it_has_stopped_stays_stopped(tmp_path):
    for _ in range(2):
        model = dqn().learn(100, notes := Notes(20, stop_at=40), checkpoint_dir=tmp_path)
        assert (model.num_timesteps, notes.steps, notes.has_stopped) == (40, [20, 40], True)


def test_other_callbacks_still_see_every_step():
    inner, seen = CallbackList([]), []

    class Joins(Interlude):
        def _on_interlude(self):
            inner.callbacks.append(late := At(30, lambda: seen.append("late")))
            late.init_callback(self.model)

    twins.small(PPO).learn(32, [Joins(16), inner, lambda shown, _: seen.append(shown["n_steps"]) is None])
    assert seen == [*range(8), *range(6), "late", 6, 7]


def test_it_cannot_be_the_child_of_an_event():
    with pytest.raises(TypeError, match="Notes runs between iterations"):
        twins.small(PPO).learn(16, EveryNTimesteps(4, Notes(4)))

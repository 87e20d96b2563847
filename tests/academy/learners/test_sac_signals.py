"""SAC as a brain's trainer, with reward signals."""

import numpy as np
import pytest
import torch

from canter.academy.learners.sac import SACLearner
from canter.academy.records import BrainSpec
from canter.academy.settings.schema import (
    BehaviorSettings,
    CuriositySettings,
    GAILSettings,
    NetworkSettings,
    RNDSettings,
    SACSettings,
    SignalSettings,
)
from canter.demonstrations import Demonstrations, Episode
from canter.experiment.errors import RunError
from tests.academy.learners.test_sac_learner import HYBRID, MEMORY, SENSOR, feed, segment_of

TINY = NetworkSettings(normalize=True, hidden_units=8, num_layers=1)
EXTRINSIC = {"extrinsic": SignalSettings(0.9, 2.0)}
RND = {"rnd": RNDSettings(gamma=0.5, network_settings=TINY)}
CURIOSITY = {"curiosity": CuriositySettings(strength=0.1, network_settings=TINY)}


def learner_for(signals, spec=HYBRID, memory=None, backend="eager", seed=0, **hyper):
    usual = {"batch_size": 8, "buffer_size": 64, "steps_per_update": 4, "reward_signal_steps_per_update": 4}
    network, reports = NetworkSettings(hidden_units=8, num_layers=1, memory=memory), {}
    settings = BehaviorSettings("sac", SACSettings(**usual | hyper), network, signals)
    learner = SACLearner(spec, settings, reports.__setitem__, seed, "cpu", backend)
    learner.reports = reports
    return learner


def gail(spec, folder):
    parts = [np.ones((4, spec.continuous), np.float32)] * bool(spec.continuous)
    parts += [np.zeros((4, len(spec.branches)), int)] * bool(spec.branches)
    actions = tuple(parts) if len(parts) > 1 else parts[0]
    episode = Episode(np.ones((5, 2), np.float32), actions, np.zeros(4))
    Demonstrations(spec.observation_space, spec.action_space, [episode]).save(folder / "expert.demo")
    return {"gail": GAILSettings(demo_path=str(folder / "expert.demo"), use_actions=True, network_settings=TINY)}


def signal_steps(learner):
    return {int(each["step"]) for each in learner.model.signals.optimizer.state.values()}


@pytest.mark.parametrize(
    ("spec", "memory"), [(BrainSpec(SENSOR, 2), None), (BrainSpec(SENSOR, 0, (1, 2)), None), (HYBRID, MEMORY)]
)
def test_every_signal_is_learned_and_reported_under_ml_agents_tags(spec, memory, tmp_path):
    learner = learner_for(CURIOSITY | EXTRINSIC | gail(spec, tmp_path) | RND, spec, memory)
    feed(learner, 8)
    learner.take(segment_of(learner, 4, terminated=True)._replace(starts_episode=True))
    learner.update(0.0)
    names, reports = ("Extrinsic", "Gail", "Curiosity", "Rnd"), learner.reports
    losses = [f"Losses/{name} Loss" for name in ("GAIL", "RND", "Curiosity Forward", "Curiosity Inverse", "Q1")]
    assert all(reports[tag] > 0 for tag in [*losses, *[f"Policy/{name} Reward" for name in names[1:]]])
    values = [reports[f"Policy/{name} Value"] for name in names]
    assert len(set(values)) == 4 and np.mean(values) == pytest.approx(-reports["Losses/Policy Loss"], rel=1e-4)


def test_replay_agrees_with_eager_and_records_nothing_for_other_sizes():
    learner, twin = (feed(learner_for(EXTRINSIC | RND, memory=MEMORY, backend=b), 16, 9) for b in ("replay", "eager"))
    recordings = learner.model._runtime.recordings
    for each in (learner, twin):
        feed(each, 12, 13)
    assert learner.model._runtime.recordings == recordings
    for part in ("policy", "signals"):
        states = [getattr(each.model, part).state_dict() for each in (learner, twin)]
        torch.testing.assert_close(*states, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("keeps_buffer", [True, False])
def test_the_signals_keep_their_pace_through_a_resume(keeps_buffer, tmp_path):
    options = dict(reward_signal_steps_per_update=2, buffer_init_steps=8, save_replay_buffer=keeps_buffer)
    first, second = (learner_for(RND, seed=seed, **options) for seed in (0, 1))
    assert (feed(first, 10, 10).model._n_updates, signal_steps(first)) == (3, {6})
    first.save(tmp_path / "model.zip", with_buffer=True)
    second.load(tmp_path / "model.zip", resume=True)
    torch.testing.assert_close(second.model.signals.state_dict(), first.model.signals.state_dict())
    assert signal_steps(feed(second, 12)) == {12 if keeps_buffer else 8}
    assert next(each.count for each in second.model.signals.modules() if hasattr(each, "count")) == 1 + 32


def test_a_new_run_takes_the_values_of_the_signals_that_it_keeps(tmp_path):
    first = feed(learner_for(EXTRINSIC | RND), 8)
    first.save(tmp_path / "model.zip")
    seen, actions = torch.ones(1, 2), torch.ones(1, 2)
    known = first.model.critic(seen, actions)[1]
    second, plain = (learner_for(signals, seed=1) for signals in (EXTRINSIC | CURIOSITY | RND, EXTRINSIC))
    with pytest.raises(RunError, match="its reward_signals are extrinsic and rnd"):
        second.load(tmp_path / "model.zip", resume=True)
    for learner in (second, plain):
        learner.load(tmp_path / "model.zip", resume=False)
    torch.testing.assert_close(second.model.critic(seen, actions)[1][[0, 2]], known)
    torch.testing.assert_close(plain.model.critic(seen, actions)[1], known[0])

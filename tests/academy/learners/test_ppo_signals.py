"""A brain's PPO with several reward signals."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch

from canter import PPO
from canter.academy.learners.ppo import PPOLearner
from canter.academy.settings.schema import CuriositySettings, GAILSettings, NetworkSettings, RNDSettings, SignalSettings
from canter.demonstrations import Demonstrations, Episode
from canter.experiment.errors import RunError
from canter.signals import SignalBatch
from tests.academy.learners.made_up import SPECS, learner_for, segments, sensed
from tests.training.twins import drifts

TINY = NetworkSettings(hidden_units=4)
EXTRINSIC, CURIOSITY = {"extrinsic": SignalSettings(0.9, 1.5)}, {"curiosity": CuriositySettings(0.5, 0.1, TINY)}
SPEC = SPECS["hybrid"]


@pytest.fixture
def four(tmp_path):
    seen, actions = sensed(SPEC, np.random.default_rng(0), 6)[0], (np.zeros((5, 2)), np.ones((5, 2), int))
    expert = Demonstrations(SPEC.observation_space, SPEC.action_space, [Episode(seen, actions, np.zeros(5))])
    expert.save(tmp_path / "expert.demo")
    gail = GAILSettings(0.7, 0.5, TINY, demo_path=str(tmp_path / "expert.demo"), use_actions=True)
    return {"rnd": RNDSettings(0.6, 0.2, TINY), "gail": gail} | CURIOSITY | EXTRINSIC


def learner_with(signals, seed=0, **options):
    settings, reported = learner_for("hybrid", **options).settings, defaultdict(list)
    settings = dataclasses.replace(settings, reward_signals=signals)
    learner = PPOLearner(SPEC, settings, lambda tag, value: reported[tag].append(value), seed, backend="eager")
    learner.reported = reported
    return learner


def updated(learner):
    before = learner.model._n_updates
    for segment in segments(learner):
        learner.take(segment)
        learner.update(0.5)
        if learner.model._n_updates > before:
            return learner


def test_each_signal_has_its_own_head_discount_and_ending(four):
    learner = updated(learner_with(four))
    model, taken = learner.model, list(itertools.islice(segments(learner, seed=1), 8))
    assert any(segment.terminated for segment in taken)
    expected, gammas, episodes, sums = [], np.array([0.9, 0.7, 0.5, 0.6]), [], {}
    learner.reported.clear()
    for segment in taken:
        learner.take(segment)
        seen, actions = tuple(map(torch.tensor, segment.observations)), torch.tensor(segment.notes[0][:, :4])
        actions[:, :2] = actions[:, :2].clamp(-3, 3) / 3
        over = torch.arange(len(actions)) == (len(actions) - 1 if segment.terminated else -1)
        before, after = (tuple(sensor[rows] for sensor in seen) for rows in (slice(-1), slice(1, None)))
        rewards = model.signals.rewards(
            SignalBatch(before, actions, after, over, torch.tensor(segment.rewards))
        ).numpy()
        values = model.policy.predict_values(seen).numpy(force=True)
        values[-1, :2] *= not segment.terminated
        errors = rewards + gammas * values[1:] - values[:-1]
        expected += [sum(e * (0.8 * gammas) ** k for k, e in enumerate(errors[row:])) for row in range(len(errors))]
        sums[segment.agent] = sums.get(segment.agent, 0) + rewards[:, 3].sum()
        episodes += [sums.pop(segment.agent)] if segment.ends_episode else []
    buffer = learner._experience.as_buffer()
    np.testing.assert_allclose(buffer.returns - buffer.values, expected, atol=1e-5)
    np.testing.assert_allclose(buffer.advantages, np.mean(expected, 1), atol=1e-5)
    np.testing.assert_allclose(learner.reported["Policy/Rnd Reward"], episodes, rtol=1e-5)


@pytest.mark.parametrize("memory", [False, True])
def test_an_update_trains_every_head_and_reports_under_ml_agents_tags(four, memory):
    learner = learner_with(four, memory=memory)
    before = learner.model.policy.value_net.weight.clone()
    assert (updated(learner).model.policy.value_net.weight != before).any(1).tolist() == [True] * 4
    tags = [f"Policy/{name} {what}" for name in ("Gail", "Curiosity", "Rnd") for what in ("Reward", "Value Estimate")]
    tags += [f"Losses/{name} Loss" for name in ("GAIL", "RND", "Curiosity Forward", "Curiosity Inverse")]
    assert {*tags, "Policy/GAIL Expert Estimate", "Policy/GAIL Policy Estimate"} <= learner.reported.keys()


def test_a_file_resumes_with_the_same_signals_and_initialises_any(four, tmp_path):
    first, path = updated(learner_with(four)), tmp_path / "brain.zip"
    first.save(path)
    (resumed := learner_with(four, seed=1)).load(path, resume=True)
    for name, state in first.model.get_parameters().items():
        ours = resumed.model.get_parameters()[name]
        torch.testing.assert_close(ours.get("state", ours), state.get("state", state))

    fewer = learner_with(EXTRINSIC | CURIOSITY, seed=1)
    with pytest.raises(RunError, match="its reward_signals are extrinsic and gail"):
        fewer.load(path, resume=True)
    fewer.load(path, resume=False)
    assert fewer.model.policy.value_net.weight.equal(first.model.policy.value_net.weight[[0, 2]])
    torch.testing.assert_close(*[each.model.signals.networks["curiosity"].state_dict() for each in (fewer, first)])

    (tmp_path / "expert.demo").unlink()
    loaded = PPO.load(path, drifts(SPEC.observation_space, SPEC.action_space), backend="eager")
    assert loaded.predict(SPEC.observation_space.sample())[0] in SPEC.action_space
    with pytest.raises(ValueError, match="only `canter learn` trains"):
        loaded.learn(1)

"""PPO on agents' segments, against the same update worked out one segment and one row at a time."""

import copy
import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from canter import PPO, SAC
from canter.academy.learners import critics
from canter.academy.learners.ppo import PPOLearner
from canter.academy.learners.segments import SegmentBuffer
from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings.schema import SignalSettings
from canter.experiment.errors import RunError
from canter.training import minibatches
from tests.academy.learners.made_up import GAMMA, MEMORY, SPECS, STRENGTH, WINDOW, learner_for, segments, sensed
from tests.training.twins import drifts, weights


def through(policy, spec, part, sensors, memory):
    """The actor's or the critic's last hidden layer for consecutive steps, and the memory before each."""
    hidden = getattr(policy, f"{part}_features_extractor")(spec.as_observation(tuple(map(torch.tensor, sensors))))
    if not policy.is_recurrent:
        return hidden, [None] * len(hidden)
    lstm = policy.lstm_actor if part == "pi" or policy.shared_critic else policy.lstm_critic
    outputs, memories = [], [torch.as_tensor(memory)]
    for row in hidden:
        output, state = lstm(row[None], tuple(memories[-1][None].chunk(2, 1)))
        outputs.append(output[0])
        memories.append(torch.cat(state, 1)[0])
    return torch.stack(outputs), memories


def judged(policy, spec, hidden, actions, masks):
    """The log-probability of each entry, and the entropy."""
    mean, *logits = policy.action_net(hidden).split([spec.continuous, *spec.branches], 1)
    actions, log_probs, entropy = torch.tensor(actions), [], 0
    if spec.continuous:
        normal = Normal(mean, policy.log_std.exp())
        log_probs, entropy = [normal.log_prob(actions[:, : spec.continuous])], normal.entropy().mean(1)
    for place, block in enumerate(logits):
        choice = Categorical(logits=block.masked_fill(~torch.tensor(masks).split(spec.branches, 1)[place], -1e9))
        log_probs.append(choice.log_prob(actions[:, spec.continuous + place])[:, None])
        entropy = entropy + choice.entropy()
    return torch.cat(log_probs, 1), entropy


@torch.no_grad()
def windows_of(policy, spec, taken):
    """What an epoch shuffles: rows or, with memory, windows."""
    windows, carried, size = [], {}, WINDOW if policy.is_recurrent else 1
    for segment in taken:
        steps, remembered = len(segment.rewards), segment.memories if policy.is_recurrent else [None] * 99
        first = torch.zeros(MEMORY) if segment.starts_episode else carried[segment.agent]
        first = remembered[0] if policy.shared_critic else first
        hidden, memories = through(policy, spec, "vf", segment.observations, first)
        values, carried[segment.agent] = policy.value_net(hidden)[:, 0].numpy(), memories[steps]
        values[-1] *= not segment.terminated
        errors = STRENGTH * segment.rewards + GAMMA * values[1:] - values[:-1]
        advantages = np.array([errors[row:] @ (0.8 * GAMMA) ** np.arange(steps - row) for row in range(steps)])
        actions = segment.notes[0][:, : spec.continuous + len(spec.branches)]
        for start in range(0, steps, size):
            rows = slice(start, min(start + size, steps))
            sensors = [sensor[rows] for sensor in segment.observations]
            choice = actions[rows], segment.masks[rows] if spec.branches else None
            old = judged(policy, spec, through(policy, spec, "pi", sensors, remembered[start])[0], *choice)[0]
            targets = torch.tensor(advantages[rows] + values[rows])
            windows.append((sensors, choice, remembered[start], memories[start], old, advantages[rows], targets))
    return windows


def learn_by_hand(policy, spec, taken, orders, progress):
    """Returns the policy loss and the value loss of each minibatch."""
    windows, size, losses = windows_of(policy, spec, taken), WINDOW if policy.is_recurrent else 1, []
    padded = np.concatenate([np.pad(window[5], (0, size - len(window[5]))) for window in windows])
    rate, epsilon, beta = (np.interp(progress, [0, 1], ends) for ends in [(0.01, 1e-10), (0.15, 0.1), (0.1, 1e-5)])
    optimizer, count = torch.optim.Adam(policy.parameters(), rate), 16 // size
    for chosen in orders[:, : len(windows) // count * count].reshape(-1, count):
        terms = []
        for sensors, choice, actors, critics_own, old, advantages, targets in [windows[index] for index in chosen]:
            hidden = through(policy, spec, "pi", sensors, actors)[0]
            log_probs, entropy = judged(policy, spec, hidden, *choice)
            hidden = hidden if policy.shared_critic else through(policy, spec, "vf", sensors, critics_own)[0]
            ratio, gain = (log_probs - old).exp(), torch.tensor((advantages - padded.mean()) / padded.std())[:, None]
            surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - epsilon, 1 + epsilon) * gain).mean(1)
            terms.append(torch.stack([-surrogate, (policy.value_net(hidden)[:, 0] - targets) ** 2, entropy], 1))
        policy_loss, value_loss, entropy = torch.cat(terms).mean(0)
        optimizer.zero_grad()
        (policy_loss + 0.5 * value_loss - beta * entropy).backward()
        optimizer.step()
        losses.append((policy_loss.item(), value_loss.item()))
    return np.array(losses)


def feed(learner, source, updates=1, progress=0.25):
    """Returns the segments, and the order of the last update."""
    taken, orders, shuffle = [], [], SegmentBuffer.shuffled_rows
    with mock.patch.object(SegmentBuffer, "shuffled_rows", lambda *given: orders.append(shuffle(*given)) or orders[-1]):
        while len(orders) < updates:
            taken.append(next(source))
            learner.take(taken[-1])
            learner.update(progress)
    return taken, orders[-1]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("continuous", {}),
        ("branched", {}),
        ("hybrid", dict(backend="replay")),
        ("hybrid", dict(memory=True, backend="replay")),
        ("hybrid", dict(memory=True, shared_critic=True)),
    ],
)
def test_an_update_is_the_one_worked_out_by_hand(kind, options, monkeypatch):
    monkeypatch.setattr(critics, "_ADVANTAGES", 7)  # so that segments straddle its calls
    monkeypatch.setattr(critics, "_STEPS", 4)
    monkeypatch.setattr(minibatches, "_LONGEST_RUN", 4)
    learner = learner_for(kind, **options)
    twin, first = copy.deepcopy(learner.model.policy), weights(learner.model)
    taken, orders = feed(learner, segments(learner))
    assert len({(segment.terminated, segment.ends_episode) for segment in taken}) == 3
    assert not all(segment.starts_episode for segment in taken)
    losses = learn_by_hand(twin, learner.spec, taken, orders, 0.25)
    expected = twin.parameters_to_vector()
    assert np.linalg.norm(weights(learner.model) - expected) < 1e-4 * np.linalg.norm(first - expected)
    reported = {tag: values[-1] for tag, values in learner.reported.items()}
    assert {"Policy/Entropy", "Policy/Extrinsic Value Estimate"} < reported.keys()
    assert [reported[f"Losses/{name} Loss"] for name in ("Policy", "Value")] == pytest.approx(abs(losses).mean(0), 1e-4)
    scheduled = [reported[f"Policy/{name}"] for name in ("Learning Rate", "Epsilon", "Beta")]
    assert scheduled == pytest.approx([0.0075, 0.1375, 0.0750025])
    assert learner.model.num_timesteps == sum(len(segment.rewards) for segment in taken)


@pytest.mark.parametrize("memory", [False, True])
def test_changing_numbers_of_agents_steps_and_rows_record_nothing_again(memory):
    learner, generator = learner_for("hybrid", memory=memory, backend="replay"), np.random.default_rng(0)
    runtime, sizes = learner.model._runtime, set()
    feed(learner, segments(learner))
    for agents in (1, 4, 16):
        learner.decide(*sensed(learner.spec, generator, agents), None)
    assert runtime.recordings == 6
    for agents in range(1, 17):
        observations, masks = sensed(learner.spec, generator, agents)
        assert len(learner.decide(observations, masks if agents % 2 else None, None).actions.discrete) == agents
    for seed, waiting in enumerate([0, 12, 40]):
        source = segments(learner, agents=seed + 1, longest=16, seed=seed)
        for segment in itertools.islice(source, waiting):
            learner.take(segment)
        sizes.add(feed(learner, source)[1].shape[1])
    assert len(sizes) == 3 and max(sizes) > 4 * min(sizes) and runtime.recordings == 6


@pytest.mark.parametrize("target_kl", [None, 1e-4])
def test_minibatches_that_python_hands_over_one_by_one_give_the_same_update(target_kl, monkeypatch):
    """That is how a GPU gets them."""
    at_once, by_python = learners = [learner_for("hybrid", memory=True) for _ in range(2)]
    for learner in learners:
        learner.model.target_kl, learner.model.kl_stop = target_kl, "minibatch"
        if learner is by_python:
            monkeypatch.setattr(SegmentBuffer, "to_torch", lambda _, array: torch.tensor(array))
        feed(learner, segments(learner))
    assert "minibatches" in by_python.model.backend_report().pieces.keys() - at_once.model.backend_report().pieces
    assert at_once.model._n_updates == by_python.model._n_updates == (1 if target_kl else 2)
    np.testing.assert_allclose(weights(by_python.model), weights(at_once.model), atol=1e-6)


def test_an_update_waits_until_segments_exceed_the_buffer_and_fill_a_minibatch():
    for options, due in [(dict(buffer_size=20), 21), (dict(buffer_size=5), 16)]:
        learner = learner_for("continuous", num_epoch=1, learning_rate_schedule="constant", **options)
        assert len(feed(learner, segments(learner, longest=1))[0]) == due
        assert learner.reported["Policy/Learning Rate"] == [0.01]


def test_decisions_are_bounded_allowed_and_those_of_predict():
    learner, generator = learner_for("hybrid"), np.random.default_rng(0)
    learner.model.policy.log_std.data.fill_(1)
    observations, masks = sensed(learner.spec, generator, 300)
    (numbers, choices, _), (notes,), memory = learner.decide(observations, masks, None)
    assert memory is None and abs(notes[:, :2]).max() > 3 and (numbers.dtype, choices.dtype) == (np.float32, np.int64)
    np.testing.assert_allclose(numbers, notes[:, :2].clip(-3, 3) / 3)
    assert np.take_along_axis(masks, choices + np.array([0, 3]), 1).all()

    learner = learner_for("hybrid", network=dict(deterministic=True))
    actions = learner.decide(observations, masks, None).actions
    expected = learner.model.predict(observations, deterministic=True, action_masks=masks)[0]
    np.testing.assert_allclose(actions.continuous, expected[0], atol=1e-6)
    assert np.array_equal(actions.discrete, expected[1])


def test_the_normaliser_hears_of_each_observation_that_was_acted_on_once():
    learner = learner_for("continuous", network=dict(normalize=True))
    source, policy = segments(learner), learner.model.policy
    learner.take(first := next(source))
    learner.update(0)
    normalizers = [part.sensors[0][1] for part in (policy.pi_features_extractor, policy.vf_features_extractor)]
    assert int(normalizers[0].count) == len(first.rewards) + 1
    learner.model.num_timesteps += 10**6  # from here on it may lag until the update
    rows = np.concatenate([segment.observations[0][:-1] for segment in (first, *feed(learner, source)[0])])
    for normalizer in normalizers:
        np.testing.assert_allclose(normalizer.mean, rows.sum(0) / (len(rows) + 1), atol=1e-5)


def test_the_file_is_a_ppo_that_predicts_and_learns_on(tmp_path):
    learner = learner_for("continuous", network=dict(normalize=True))
    feed(learner, segments(learner))
    learner.save(tmp_path / "model.zip")
    spec = learner.spec
    loaded = PPO.load(tmp_path / "model.zip", env=drifts(spec.observation_space, spec.action_space, 1), backend="eager")
    (observations,), _ = sensed(spec, np.random.default_rng(0), 4)
    assert np.array_equal(*(model.predict(observations, deterministic=True)[0] for model in (loaded, learner.model)))
    assert (loaded.variant, loaded.ratio, loaded.max_grad_norm) == ("mlagents", "per_entry", None)
    assert not np.array_equal(weights(loaded.learn(100)), weights(learner.model))


def test_resuming_takes_the_optimizer_and_counters_and_initialising_only_the_networks(tmp_path):
    first = learner_for("branched", network=dict(normalize=True))
    feed(first, segments(first))
    first.save(path := tmp_path / "model.zip")
    resumed, begun = (
        learner_for("branched", network=dict(normalize=True), seed=1, learning_rate=0.5) for _ in range(2)
    )
    resumed.load(path, resume=True)
    begun.load(path, resume=False)
    for learner in (resumed, begun):
        torch.testing.assert_close(learner.model.policy.state_dict(), first.model.policy.state_dict(), rtol=0, atol=0)
    assert (resumed.model.num_timesteps, begun.model.num_timesteps) == (first.model.num_timesteps, 0)
    states = [each.model.policy.optimizer.state_dict()["state"] for each in (first, resumed, begun)]
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    assert states[0] and not states[2]
    feed(resumed, segments(resumed), progress=0)
    assert resumed.model.policy.optimizer.param_groups[0]["lr"] == 0.5


def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(tmp_path):
    learner = learner_for("continuous")
    before = weights(learner.model)
    others = {
        "hidden_units is 4 there and 8 here": learner_for("continuous", network=dict(hidden_units=4)),
        "normalize is True there": learner_for("continuous", network=dict(normalize=True)),
        "shared_critic is True there": learner_for("continuous", shared_critic=True),
        "memory_size is 8 there and not set here": learner_for("continuous", memory=True),
        "its model acts in MultiDiscrete": learner_for("branched"),
        "its model observes Box": learner_for(BrainSpec((ObservationSpec((4,)),), 3)),
        "those of ActorCriticPolicy": PPO(
            "MlpPolicy", drifts(learner.spec.observation_space, learner.spec.action_space)
        ),
        "saved by SAC": SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs=dict(net_arch=[])),
    }
    for cause, other in others.items():
        other.save(tmp_path / "other.zip")
        with pytest.raises(RunError, match=cause):
            learner.load(tmp_path / "other.zip", resume=False)
    with pytest.raises(RunError, match=r"absent\.zip"):
        learner.load(tmp_path / "absent.zip", resume=True)
    assert np.array_equal(weights(learner.model), before)


def test_gail_without_demonstrations_is_refused():
    settings = dataclasses.replace(learner_for("continuous").settings, reward_signals={"gail": SignalSettings()})
    with pytest.raises(RunError, match="gail needs a demo_path"):
        PPOLearner(SPECS["continuous"], settings, print)


def test_a_loss_that_is_not_finite_stops_short_of_the_weights():
    learner = learner_for("continuous")
    before, source = weights(learner.model), segments(learner)
    with pytest.raises(RunError, match="not finite"):
        feed(learner, (segment._replace(rewards=segment.rewards * 1e30) for segment in source))
    assert np.array_equal(weights(learner.model), before)

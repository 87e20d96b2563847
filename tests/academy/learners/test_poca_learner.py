"""MA-POCA's update against the paper's formulas, worked out here for one agent and one step at a time."""

import itertools
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.functional import layer_norm, one_hot, silu

from canter import PPO
from canter.academy.learners.poca_segments import GroupExperience, padded_size
from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings.schema import CuriositySettings, SettingsWarning
from canter.experiment.errors import RunError
from tests.academy.learners.made_up import GAMMA, MEMORY, STRENGTH, learner_for, sensed
from tests.academy.learners.made_up_groups import group_segments, poca_for, teach


def weights(learner):
    return torch.cat([each.detach().flatten() for each in learner.model.policy.parameters()])


def judged(policy, alone, acting, state, largest):
    """The critic's output for some observations and some pairs of an observation and an action, and its next state."""
    critic = policy.vf_features_extractor
    tokens = [critic.state(each) for each in alone] + [critic.state_and_action(each) for each in acting]
    tokens = layer_norm(silu(torch.stack(tokens)), (8,))
    heads = zip(*(layer(tokens).split(2, 1) for layer in critic.attention[:3]))
    heard = torch.cat([(query @ key.T / 8**0.5).softmax(1) @ value for query, key, value in heads], 1)
    hidden = critic.layers(layer_norm(tokens + critic.attention[3](heard), (8,)).mean(0))
    if policy.is_recurrent:
        (hidden,), state = policy.lstm_critic(hidden[None], state)
    return policy.value_net(torch.cat([hidden, torch.tensor([2 * len(tokens) / largest - 1])])).item(), state


@torch.no_grad()
def by_hand(policy, segments, largest):
    """Each step's value, baseline and lambda-return."""
    table, memories = [], {}
    for segment in segments:
        mates, steps = segment.mates, len(segment.rewards)
        own, others = (torch.tensor(np.concatenate(each.observations, -1)) for each in (segment, mates))
        value_state, baseline_state = (None, None) if segment.starts_episode else memories[segment.agent]
        values, baselines = [], []
        for time in range(steps):
            here = others[time][mates.present[time]]
            notes = torch.tensor(mates.notes[time][mates.present[time]])
            actions = [notes[:, :2], one_hot(notes[:, 2].long(), 3), one_hot(notes[:, 3].long(), 2)]
            value, value_state = judged(policy, [own[time], *here], [], value_state, largest)
            acting = torch.cat([here, *actions], 1)
            baseline, baseline_state = judged(policy, [own[time]], acting, baseline_state, largest)
            values, baselines = [*values, value], [*baselines, baseline]
        memories[segment.agent] = value_state, baseline_state
        remaining = [own[-1]] * (not segment.terminated) + list(others[-1][mates.present[-1]])
        values.append(judged(policy, remaining, [], value_state, largest)[0] if remaining else 0.0)
        rewards = STRENGTH * (segment.rewards + mates.rewards)
        for time in range(steps):
            ahead = range(1, steps - time + 1)
            n_step = [rewards[time : time + n] @ GAMMA ** np.arange(n) + GAMMA**n * values[time + n] for n in ahead]
            shares = [0.2 * 0.8 ** (n - 1) for n in ahead[:-1]] + [0.8 ** (ahead[-1] - 1)]
            table.append((values[time], baselines[time], np.dot(shares, n_step)))
    return np.array(table).T


def stirred(learner):
    """A new critic says nearly the same of everything."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in learner.model.policy.named_parameters():
        if name.startswith(("vf_", "value_net")):
            parameter.data.normal_(0, 0.5, generator=generator)
    return learner


@pytest.mark.parametrize("memory", [False, True])
def test_values_baselines_returns_and_advantages_are_the_papers(memory):
    learner = stirred(poca_for("hybrid", memory=memory))
    segments = list(itertools.islice(group_segments(learner, size=5), 30))
    outlived = {bool(each.mates.present[-1].any()) for each in segments if each.terminated}
    assert outlived == {True, False} and not all(each.starts_episode for each in segments)
    for segment in segments:
        learner.take(segment)
    buffer = learner._experience.as_buffer()
    real = buffer._units.mask > 0 if memory else slice(None)
    values, baselines, returns = by_hand(learner.model.policy, segments, largest=5)
    ours = buffer.values, buffer.observations.old_baselines, buffer.returns, buffer.advantages
    for found, expected in zip(ours, (values, baselines, returns, returns - baselines)):
        np.testing.assert_allclose(found[real].ravel(), expected, atol=2e-5)
    assert np.abs(values - baselines).max() > 0.01
    assert learner.reported["Policy/Extrinsic Baseline Estimate"] == pytest.approx([baselines.mean()], abs=1e-5)


@pytest.mark.parametrize("memory", [False, True])
def test_the_loss_adds_half_a_clipped_baseline_error_to_the_values(memory):
    learner = stirred(poca_for("hybrid", memory=memory))
    model, segments = learner.model, list(itertools.islice(group_segments(learner), 12))
    for segment in segments:
        learner.take(segment)
    model.rollout_buffer = learner._experience.as_buffer()
    old = by_hand(model.policy, segments, largest=4)
    model.policy.value_net.bias.data += 0.4
    model.batch_size, model.n_epochs = model.rollout_buffer.advantages.size, 1
    model.train()
    (values, baselines, returns), found = old, {key: each[0] for key, each in model._runtime.last_statistics.items()}
    value_loss = np.mean((values + 0.4 - returns) ** 2)
    baseline_loss = np.maximum((baselines + 0.4 - returns) ** 2, (baselines + 0.15 - returns) ** 2).mean()
    assert (found["value_loss"], found["baseline_loss"]) == pytest.approx((value_loss, baseline_loss), rel=1e-5)
    rest = found["policy_gradient_loss"] + 0.1 * found["entropy_loss"]
    assert found["loss"] == pytest.approx(rest + 0.5 * (value_loss + 0.5 * baseline_loss), rel=1e-5)


SIGHTED = BrainSpec((ObservationSpec((1, 5, 5), dtype="uint8"), ObservationSpec((2,), is_goal=True)), 1, (2,))


def test_replay_agrees_with_eager_and_smaller_groups_record_nothing_again():
    network = {"normalize": True, "vis_encode_type": "fully_connected"}
    eager, fast = (poca_for(SIGHTED, memory=True, network=network, backend=each) for each in ("eager", "replay"))
    first, runtime = weights(eager), fast.model._runtime
    player = poca_for(SIGHTED, memory=True, network=network)
    teach(fast, 1, iter(teach(eager, 1, group_segments(player))))
    assert (weights(fast) - weights(eager)).norm() < 0.01 * (weights(eager) - first).norm()
    recordings = runtime.recordings
    for size in (1, 2, 3):
        teach(fast, 1, group_segments(player, size, seed=size))
    assert runtime.recordings == recordings == 3
    assert {piece.backend for piece in fast.model.backend_report().pieces.values()} == {"replay"}


def test_groups_may_grow_within_a_rollout():
    assert [padded_size(members) for members in (1, 2, 3, 4, 5, 6, 7, 9, 13, 17)] == [2, 2, 3, 4, 6, 6, 8, 12, 16, 24]
    learner = stirred(poca_for("hybrid"))
    small, large = (list(itertools.islice(group_segments(learner, size), 5)) for size in (2, 5))
    for segment in small + large:
        learner.take(segment)
    rows = learner._experience.as_buffer().observations
    expected = [by_hand(learner.model.policy, *part)[1] for part in ((small, 2), (large, 5))]
    np.testing.assert_allclose(rows.old_baselines.ravel(), np.concatenate(expected), atol=2e-5)
    assert rows.view.present.shape[1] == 6 and rows.view.present[0].tolist() == [True] * 2 + [False] * 4


def test_each_reward_signal_has_a_value_and_a_baseline_and_entities_are_read():
    spec = BrainSpec((ObservationSpec((3, 2)), ObservationSpec((2,))), 0, (3,))
    learner = poca_for(spec, memory=True, signals={"curiosity": CuriositySettings(0.9, 0.1)})
    with mock.patch.object(
        GroupExperience, "_as_learned", autospec=True, side_effect=GroupExperience._as_learned
    ) as spy:
        teach(learner, 1)
    assert spy.call_args.args[1].returns.shape[1] == 2
    tags = "Policy/Curiosity Baseline Estimate", "Losses/Curiosity Forward Loss", "Losses/Baseline Loss"
    assert all(np.isfinite(learner.reported[tag][-1]) for tag in tags)


def test_its_file_is_a_ppo_file_that_predicts_and_resumes(tmp_path):
    learner, resumed = (poca_for("hybrid", memory=True, seed=seed, network={"normalize": True}) for seed in (0, 1))
    teach(learner, 1)
    learner.save(tmp_path / "model.zip")
    resumed.load(tmp_path / "model.zip", resume=True)
    torch.testing.assert_close(resumed.model.get_parameters()["policy"], learner.model.policy.state_dict())
    assert resumed.model.policy.mlp_extractor.largest == 4 and resumed.model._n_updates == 2
    seen = sensed(learner.spec, np.random.default_rng(0), 5)[0]
    answers = [each.predict(seen, deterministic=True) for each in (PPO.load(tmp_path / "model.zip"), learner.model)]
    torch.testing.assert_close(*answers)
    assert answers[0][1][0].shape == (1, 5, MEMORY // 2)


def test_the_actor_alone_carries_over_from_and_to_ppo(tmp_path):
    path, seen = tmp_path / "model.zip", (np.ones((1, 5), np.float32),)
    for source, target in [(learner_for, poca_for), (poca_for, learner_for)]:
        first, second = source("continuous", seed=1), target("continuous")
        first.save(path)
        second.load(path, resume=False)
        torch.testing.assert_close(*[each.model.predict(seen[0], deterministic=True)[0] for each in (first, second)])
        with pytest.raises(RunError, match="hidden_units is 8 there and 12 here"):
            target("continuous", network={"hidden_units": 12}).load(path, resume=False)


def test_what_cannot_work_is_named():
    with pytest.raises(RunError, match="hidden_units must be a multiple of 4"):
        poca_for("continuous", network={"hidden_units": 10})
    with pytest.raises(RunError, match="shared_critic must be False"):
        poca_for("continuous", shared_critic=True)
    lonely, rivals = poca_for("continuous"), poca_for("continuous")
    with pytest.warns(SettingsWarning, match="each learns alone"):
        teach(lonely, 1, group_segments(lonely, size=1))
    opposed = (each._replace(rewards=-each.mates.rewards) for each in group_segments(rivals))
    with pytest.warns(SettingsWarning, match="rewards within each group cancel"):
        teach(rivals, 1, opposed)

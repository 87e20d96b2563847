import dataclasses
import math

import numpy as np
import pytest
import torch

from benchmarks.sac_brains import Recall, Walk
from canter import SAC
from canter.academy.learners.base import Segment
from canter.academy.learners.sac import SACLearner, buffer_path
from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings.schema import (
    BehaviorSettings,
    MemorySettings,
    NetworkSettings,
    SACSettings,
    SignalSettings,
)
from canter.experiment.errors import RunError

SENSOR = (ObservationSpec((2,)),)
HYBRID = BrainSpec(SENSOR, 1, (3,))
MEMORY = MemorySettings(4, 8)
BACKENDS = ("replay", "eager")
KEPT = {"batch_size": 4, "buffer_size": 16, "buffer_init_steps": 8, "steps_per_update": 4, "save_replay_buffer": True}


def learner_for(spec=HYBRID, memory=None, backend="eager", reports=None, network=None, strength=1.0, seed=0, **hyper):
    hyper = {"batch_size": 32, "learning_rate": 5e-3, "init_entcoef": 0.05, "tau": 0.05, "buffer_size": 4000} | hyper
    network = NetworkSettings(**{"normalize": True, "hidden_units": 16, "memory": memory} | (network or {}))
    settings = BehaviorSettings("sac", SACSettings(**hyper), network, {"extrinsic": SignalSettings(0.9, strength)})
    return SACLearner(spec, settings, ({} if reports is None else reports).__setitem__, seed, "cpu", backend)


def segment_of(learner, length, first=0, terminated=False, ends=False):
    """Step t sees `first + t`, and gets that as its reward."""
    spec, numbers = learner.spec, np.arange(first, first + length + 1, dtype=np.float32)
    seen = tuple(np.add.outer(numbers, np.zeros(each.shape)).astype(each.dtype) for each in spec.observations)
    masks = np.arange(3) != numbers[:, None] % 4 if spec.branches else None
    memories = np.full((length, learner.memory_size), 0.01 * first, np.float32) if learner.memory_size else None
    choice = learner.decide(tuple(each[:-1] for each in seen), None if masks is None else masks[:-1], memories)
    return Segment(first, seen, masks, choice.notes, memories, numbers[:-1], False, terminated, ends or terminated)


def feed(learner, *lengths, progress=0.0):
    for length in lengths:
        learner.take(segment_of(learner, length, learner.model.num_timesteps % 7))
        learner.update(progress)
    return learner


def play(learner, env, steps):
    """Trains on whole episodes, and returns the share of the last 50 that succeeded."""
    returns, seen = [], env.reset(seed=0)
    while learner.model.num_timesteps < steps:
        rows, memory, over = [], np.zeros((1, learner.memory_size), np.float32) if learner.memory_size else None, False
        while not over:
            mask = seen[1].get("action_mask", np.ones(sum(learner.spec.branches), bool))
            choice = learner.decide((seen[0][None],), mask[None], memory)
            parts = [part[0] for part in choice.actions[:2] if part is not None]
            after, reward, terminated, truncated, info = env.step(parts[0] if len(parts) == 1 else parts)
            rows.append((seen[0], mask, choice.notes[0][0], 0 if memory is None else memory[0], np.float32(reward)))
            seen, memory, over = (after, info), choice.memory, terminated or truncated
        before, masks, notes, memories, rewards = map(np.array, zip(*rows))
        path, masks = (np.vstack([before, after]),), np.vstack([masks, info.get("action_mask", mask)])
        learner.take(Segment(0, path, masks, (notes,), memories, rewards, True, terminated, True))
        learner.update(0.0)
        returns.append(rewards.sum())
        seen = env.reset()
    return np.mean(returns[-50:])


@pytest.mark.parametrize(
    ("env", "spec", "memory"),
    [
        (Walk(2), BrainSpec(SENSOR, 2), None),
        (Walk(0), BrainSpec(SENSOR, 0, (3, 3)), None),
        (Walk(1), HYBRID, None),
        (Recall(2, continuous=True), BrainSpec(SENSOR, 1), MEMORY),
    ],
    ids=["continuous", "branches", "hybrid", "memory"],
)
def test_it_learns(env, spec, memory):
    """At random, under a quarter of walks and half of the answers succeed."""
    assert play(learner_for(spec, memory, "replay", steps_per_update=2), env, 1500) > 0.85


def test_replay_agrees_with_eager_and_records_nothing_for_other_sizes():
    learner, twin = (feed(learner_for(memory=MEMORY, backend=b, steps_per_update=8), 16, 9, 12) for b in BACKENDS)
    assert {name: piece.backend for name, piece in learner.model.backend_report().pieces.items()} == {
        "decide": "replay",
        "update": "replay",
    }
    recordings = learner.model._runtime.recordings
    for each in (learner, twin):
        feed(each, 5, 13, 7, 16, progress=0.5)
    learner.decide((np.zeros((6, 2), np.float32),), None, None)
    assert learner.model._runtime.recordings == recordings == 2 and learner.model._n_updates == 9
    assert np.allclose(*[each.model.policy.parameters_to_vector() for each in (learner, twin)], atol=2e-4)
    assert torch.allclose(learner.model.log_ent_coef, twin.model.log_ent_coef, atol=1e-5)


def test_segments_are_never_joined_and_only_a_termination_stops_the_bootstrap():
    learner = learner_for(memory=MEMORY, buffer_size=10)
    for first, length, how in [(0, 3, {}), (10, 3, {}), (20, 2, {"terminated": True}), (30, 4, {"ends": True})]:
        learner.take(segment_of(learner, length, first, **how))
    batch = learner.model.replay_buffer.sample(800)
    seen, restarts = batch.observations.observations[:, 0], batch.observations.restarts[..., 0]
    assert seen.unique().tolist() == [2, 10, 11, 12, 20, 21, 30, 31, 32, 33] and learner.model.num_timesteps == 12
    assert batch.next_observations.following[:, 0].equal(seen + 1) and batch.rewards[:, 0].equal(seen)
    assert batch.dones[:, 0].equal((seen == 21).float()) and restarts[:, 1:][seen.view(-1, 4).diff() != 1].all()
    assert batch.action_masks.equal(torch.arange(3) != seen[:, None] % 4)
    assert batch.next_action_masks.equal(torch.arange(3) != (seen[:, None] + 1) % 4)
    assert torch.allclose(batch.observations.memories[..., 0].flatten(), seen // 10 / 10)
    learner.take(segment_of(learner, 13, 40))
    assert sorted(learner.model.replay_buffer.rewards[:, 0]) == list(range(43, 53))


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"steps_per_update": 4}, [0, 3, 4, 6]),
        ({"steps_per_update": 4, "buffer_init_steps": 13}, [0, 0, 1, 2]),
        ({"steps_per_update": 0.5, "buffer_init_steps": 21}, [0, 0, 0, 6]),
    ],
)
def test_updates_keep_pace_once_there_is_a_batch(options, counts):
    learner = learner_for(batch_size=8, **options)
    assert [feed(learner, 6).model._n_updates for _ in counts] == counts


def test_settings_mean_what_they_do_in_ml_agents():
    reports = {}
    options = {"learning_rate_schedule": "linear", "steps_per_update": 4, "batch_size": 4, "init_entcoef": 0.3}
    learner = learner_for(reports=reports, strength=2.0, **options)
    model = learner.model
    before = model.critic_target.parameters_to_vector()
    feed(learner, 4, progress=0.75)
    after = 0.95 * before + 0.05 * model.critic.parameters_to_vector()
    assert np.allclose(model.critic_target.parameters_to_vector(), after, atol=1e-7)
    hyper = model._hyperparameters()
    assert [hyper[name] for name in ("gamma", "reward_strength", "target_entropy")] == [0.9, 2, -1]
    assert hyper["branch_entropy_share"] == 0.2
    assert [each.param_groups[0]["lr"] for each in model._optimizers()] == pytest.approx([1.25e-3] * 3)
    assert reports.pop("Policy/Learning Rate") == pytest.approx(1.25e-3)
    assert [reports.pop(f"Policy/{kind} Entropy Coeff") for kind in ("Continuous", "Discrete")] == pytest.approx(
        [0.3] * 2
    )
    assert 1.42 + math.log(2) - 0.1 < reports.pop("Policy/Entropy") < 1.42 + math.log(3) + 0.1
    both = reports.pop("Losses/Q1 Loss") + reports.pop("Losses/Q2 Loss")
    assert both == pytest.approx(model.logger.name_to_value["train/critic_loss"])
    assert set(reports) == {"Losses/Policy Loss", "Policy/Extrinsic Value Estimate", "Policy/Extrinsic Value"}
    means = [value for key, value in model.policy.state_dict().items() if key.endswith(".mean")]
    assert np.allclose(torch.stack(means), (0 + 1 + 2 + 3) / 5)


def test_the_saved_model_predicts_what_a_deterministic_learner_decides(tmp_path):
    sensors = ObservationSpec((2,), is_goal=True), ObservationSpec((1, 20, 20), dtype="uint8"), ObservationSpec((3, 2))
    learner = learner_for(
        BrainSpec(sensors, 2, (3,)), MEMORY, network={"deterministic": True}, batch_size=4, steps_per_update=5
    )
    feed(learner, 5).save(tmp_path / "model.zip")
    model, segment = SAC.load(tmp_path / "model.zip", backend="eager"), segment_of(learner, 2)
    memory = state = None
    for _ in range(2):
        actions, _, memory = learner.decide(segment.observations, segment.masks, memory)
        (pushes, choices), state = model.predict(segment.observations, state, None, True, action_masks=segment.masks)
        assert np.allclose(pushes, actions.continuous, atol=1e-6) and np.array_equal(choices, actions.discrete)
    assert actions.continuous.dtype == np.float32 and actions.discrete.dtype == np.int64
    assert model._n_updates == 1 and (actions.discrete[:, 0] != np.arange(3)).all()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    learner = feed(learner_for(memory=MEMORY, **KEPT), 6, 6, 6)
    learner.save(path := tmp_path_factory.mktemp("run") / "checkpoint.zip", with_buffer=True)
    return learner.model, path


@pytest.mark.parametrize("buffer_size", [16, 10, 30])
def test_resuming_goes_on_under_the_present_settings(saved, buffer_size):
    (old, path), reports = saved, {}
    options = KEPT | {"buffer_size": buffer_size, "learning_rate": 0.125}
    learner = learner_for(memory=MemorySettings(2, 8), reports=reports, seed=1, **options)
    learner.load(path, resume=True)
    model, buffer = learner.model, learner.model.replay_buffer
    assert np.array_equal(model.policy.parameters_to_vector(), old.policy.parameters_to_vector())
    assert model.log_ent_coef.equal(old.log_ent_coef) and (model.num_timesteps, model._n_updates) == (18, 2)
    assert (buffer.buffer_size, buffer.sequence_length) == (buffer_size, 2)
    kept = min(buffer_size, 16)
    for name in ("rewards", "timeouts", "policy_memories", "next_action_masks"):
        newest = [getattr(each, name)[np.arange(each.pos - kept, each.pos)] for each in (buffer, old.replay_buffer)]
        assert np.array_equal(*newest)
    assert feed(learner, 2).model._n_updates == 3 and reports["Policy/Learning Rate"] == 0.125
    assert [int(next(iter(each.state.values()))["step"]) for each in model._optimizers()] == [3] * 3


def test_without_its_buffer_a_resumed_run_fills_one_first(saved, tmp_path):
    learner = learner_for(memory=MEMORY, **KEPT | {"save_replay_buffer": False})
    learner.load(saved[1], resume=True)
    assert [feed(learner, 6).model._n_updates for _ in range(2)] == [2, 3]
    learner.save(path := tmp_path / "checkpoint.zip", with_buffer=True)
    with pytest.warns(UserWarning, match="empty replay buffer"):
        learner_for(memory=MEMORY, **KEPT).load(path, resume=True)
    buffer_path(path).write_bytes(buffer_path(saved[1]).read_bytes()[:200])
    with pytest.raises(RunError, match="last_replay_buffer"):
        learner_for(memory=MEMORY, **KEPT).load(path, resume=True)


def test_initialising_takes_the_networks_alone(saved):
    learner = learner_for(memory=MEMORY, seed=1, **KEPT)
    learner.load(saved[1], resume=False)
    model = learner.model
    assert all(value.equal(saved[0].policy.state_dict()[key]) for key, value in model.policy.state_dict().items())
    assert not (model.num_timesteps or model.replay_buffer.size() or model.actor.optimizer.state)
    assert model.log_ent_coef.exp().tolist() == pytest.approx([0.05] * 2)
    with pytest.raises(RunError, match="memory_size"):
        learner_for().load(saved[1], resume=False)


@pytest.mark.parametrize("options", [{"steps_per_update": 0}, {"init_entcoef": 0}, {"batch_size": 3}])
def test_impossible_settings_are_named(options):
    with pytest.raises(RunError, match=next(iter(options))):
        learner_for(memory=MEMORY, **options)


def test_having_no_reward_signal_is_refused():
    with pytest.raises(RunError, match="reward_signals is empty"):
        SACLearner(HYBRID, dataclasses.replace(learner_for().settings, reward_signals={}), print)

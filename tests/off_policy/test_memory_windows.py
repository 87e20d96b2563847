"""SAC with memory: what the buffer hands out, and what the networks make of it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import SAC
from canter.common.vec_env import VecNormalize
from canter.data import Collector
from canter.data.replay import ReplayBuffer, WindowReplayBuffer, load_buffer
from canter.data.replay.windows import Windows
from canter.replay import Noise, supplying
from canter.sac.mlagents import MLAgentsSACPolicy, WindowBody
from tests.training.twins import PUSH, VECTOR, drifts, reloaded, weights

NUMBER = spaces.Box(0, 1000, (1,), np.float32)


def remembering(env=None, network=None, **options):
    defaults = dict(buffer_size=60, learning_starts=8, batch_size=8, seed=0, backend="eager", device="cpu")
    defaults["replay_buffer_kwargs"] = {"sequence_length": 4}
    network = {"hidden_units": 8, "memory_size": 4} if network is None else network
    return SAC(MLAgentsSACPolicy, env or drifts(VECTOR, PUSH), policy_kwargs=network, **defaults | options)


def numbered(steps, **options):
    """Step t of env e sees 100 e + t, from a memory of minus that. Episodes end at every 5th, and are cut after 7."""
    buffer = WindowReplayBuffer(24, NUMBER, NUMBER, "cpu", 2, memory_size=1, sequence_length=6, **options)
    for step in range(steps):
        seen = np.float32([[step], [100 + step]])
        buffer.add(seen, seen + 1, seen, seen[:, 0], np.full(2, step % 5 == 4), [{}] * 2, memories=-seen)
        if step == 7:
            buffer.end_episodes()
    return buffer


@pytest.mark.parametrize(("steps", "once"), [(3, False), (11, False), (12, False), (18, False), (18, True)])
@pytest.mark.parametrize("in_program", [False, True])
def test_a_window_goes_on_only_into_the_step_that_followed(steps, once, in_program):
    buffer = numbered(steps, optimize_memory_usage=once)
    buffer.attach(buffer._runtime, noise := Noise(0))
    with supplying(noise):
        state = torch.from_numpy(buffer.sampler_state())
        batch = buffer.sampler().sample(state, 12_005) if in_program else buffer.sample(12_005)
    seen, restarts = batch.observations.observations.view(2000, 6), batch.observations.restarts[..., 0]
    follows = (seen.diff() == 1) & (seen[:, :-1] % 5 != 4) & (seen[:, :-1] % 100 != 7)
    is_first_row = seen[:, 1:] % 100 == 12  # where the ring's arrays begin again, either is right
    assert restarts[:, 0].all() and ((restarts[:, 1:] != follows) | is_first_row).all()
    assert batch.observations.memories[..., 0].equal(-seen) and batch.rewards.view(-1, 6).equal(seen)
    assert batch.next_observations.following.view(-1, 6).equal(seen + 1)
    counts = seen.unique(return_counts=True)[1]
    assert len(counts) == 2 * min(steps, 12 - once) and counts.max() < 1.3 * counts.min()


def test_a_body_reads_windows_as_pytorchs_lstm_does_step_by_step():
    torch.manual_seed(0)
    body, (obs, following) = WindowBody(VECTOR, memory_size=4, hidden_units=8), torch.randn(2, 6, 3)
    memories, restarts = torch.randn(2, 3, 8), torch.tensor([True, False, False, True, False, True])
    now, then = [], []
    for row in range(6):
        if restarts[row]:
            state = memories.view(6, 1, 1, 8)[row, ..., 4:].chunk(2, dim=2)
        output, state = body.lstm(body.encoder(obs[row, None])[None], state)
        now.append(output[0, 0])
        then.append(body.lstm(body.encoder(following[row, None])[None], state)[0][0, 0])
    windows = Windows(obs, memories, restarts.view(2, 3, 1))
    assert torch.allclose(body.read(windows._replace(following=following), 1), torch.stack(then), atol=1e-6)
    pair = body.read(windows, 1), torch.stack(now)
    assert torch.allclose(*pair, atol=1e-6)
    for ours, theirs in zip(*[torch.autograd.grad(each.square().sum(), list(body.parameters())) for each in pair]):
        assert torch.allclose(ours, theirs, atol=1e-6)


def test_learn_stores_what_each_network_remembered_even_while_actions_are_random():
    model = remembering(learning_starts=12, learning_rate=0.0).learn(24)
    buffer = model.replay_buffer
    starts = np.r_[1, buffer.dones[:11, 1]]
    assert starts.sum() > 1
    for place, network in enumerate([model.actor, *model.critic.q_networks]):
        state = network.body.initial_state(1)
        for step, start in enumerate(starts):
            state = tuple(part * (1 - start) for part in state)
            expected = torch.cat(state, dim=2).flatten().detach().numpy()
            assert np.allclose(buffer.policy_memories[step, 1, 4 * place : 4 * place + 4], expected, atol=1e-6)
            state = network.body(torch.tensor(buffer.observations[step, 1:]), state)[1]


def test_predict_carries_the_actors_state_after_loading(tmp_path):
    model = remembering().learn(12)
    model.policy.save(tmp_path / "policy")
    obs, policy = np.ones((3, 3), np.float32), MLAgentsSACPolicy.load(tmp_path / "policy")
    first, state = model.predict(obs, deterministic=True)
    second = reloaded(model, backend="eager").predict(obs, state, np.array([False, True, False]), True)[0]
    assert np.allclose(second[1], first[1]) and not np.allclose(second[0], first[0])
    expected = policy.heads(torch.tensor(obs), tuple(map(torch.tensor, state))).mean.tanh().detach().numpy()
    assert np.allclose(second[0], expected[0], atol=1e-6)


def test_a_run_resumes_exactly_and_goes_on_in_other_environments(tmp_path):
    def stop(variables, _):
        if variables["self"].num_timesteps == 18 and not stopped:
            stopped.append(True)
            raise RuntimeError("stopped")
        return True

    network, stopped = {"hidden_units": 8, "memory_size": 4, "normalize": True}, []
    with pytest.raises(RuntimeError, match="stopped"):
        remembering(network=network).learn(22, stop, checkpoint_dir=tmp_path, checkpoint_every=14)
    model = remembering(network=network).learn(22, stop, checkpoint_dir=tmp_path, checkpoint_every=14)
    assert np.array_equal(weights(model), weights(remembering(network=network).learn(22)))

    memories = model.replay_buffer.policy_memories[:11].copy()
    model.set_env(VecNormalize(drifts(VECTOR, PUSH, n_envs=1)))
    assert np.array_equal(model.replay_buffer.policy_memories[:22, 0], memories.swapaxes(0, 1).reshape(22, -1))
    assert model.learn(2, reset_num_timesteps=False)._n_updates == 9


def test_statistics_follow_what_learn_and_a_collector_see():
    model = remembering(network={"hidden_units": 8, "normalize": True}, replay_buffer_kwargs=None).learn(6)
    Collector(model, model.env, model.replay_buffer).collect(8, reset_before_collect=True)
    expected = model.replay_buffer.observations[:7].sum((0, 1)) / 15
    means = [value for key, value in model.policy.state_dict().items() if key.endswith(".mean")]
    assert len(means) == 5 and np.allclose(torch.stack(means), expected, atol=1e-6)


def test_a_saved_buffer_keeps_its_memories():
    saved, made = load_buffer(Path(__file__).with_name("window_buffer_format_1.zip")), numbered(9)
    assert type(saved) is WindowReplayBuffer and np.array_equal(saved.policy_memories, made.policy_memories)
    assert saved.sample(12).observations.memories.shape == (2, 6, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_steps": 2}, ValueError, "n_steps"),
        ({"prioritized_replay": True}, ValueError, "priorities"),
        ({"batch_size": 3}, ValueError, "sequence_length of 4"),
        ({"replay_buffer_kwargs": {"sequence_length": 0}}, ValueError, "sequence_length must"),
        ({"replay_buffer_class": ReplayBuffer}, TypeError, "needs a WindowReplayBuffer"),
        ({"network": {}}, ValueError, "has none"),
        ({"network": {"memory_size": 5}}, ValueError, "even"),
        ({"network": {"memory_size": 4, "net_arch": [8]}}, TypeError, "net_arch"),
    ],
)
def test_what_memory_cannot_do_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        remembering(**options).learn(12)


def test_steps_without_their_memories_are_refused(tmp_path):
    model = remembering()
    with pytest.raises(ValueError, match="needs the memories"):
        Collector(model, model.env, model.replay_buffer).collect(4, reset_before_collect=True)
    remembering(network={}, replay_buffer_kwargs=None).save_replay_buffer(tmp_path / "plain")
    with pytest.raises(ValueError, match="memories of 0 entries"):
        model.load_replay_buffer(tmp_path / "plain")

"""ML-Agents' networks, against what `mlagents` 1.1.0 itself works out from the same weights."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import PPO, replay
from canter.nets.mlagents import (
    Body,
    MLAgentsPolicy,
    MLAgentsRecurrentPolicy,
    memory_to_state,
    state_to_memory,
    update_normalizers,
)
from canter.nets.padding import rows_are_independent
from canter.nets.recurrent import RNNStates
from canter.ops.schedules import ConstantSchedule
from tests.export.test_export import Sampling, batch

RATE = ConstantSchedule(1e-3)
HYBRID = spaces.Tuple([spaces.Box(np.float32([0, -4]), np.float32([1, 4])), spaces.MultiDiscrete([3, 2])])

# The sensors' shapes and the arguments.
NETWORKS = {
    "vectors": ([(5,), (2,)], {"normalize": True, "num_layers": 3}),
    "no layers": ([(5,)], {"num_layers": 0}),
    "simple": ([(3, 20, 28), (2,)], {"normalize": True}),
    "nature_cnn": ([(1, 44, 36)], {"vis_encode_type": "nature_cnn"}),
    "resnet": ([(2, 15, 24)], {"vis_encode_type": "resnet"}),
    "match3": ([(4, 5, 6)], {"vis_encode_type": "match3"}),
    "fully_connected": ([(2, 1, 3)], {"vis_encode_type": "fully_connected"}),
    "goals": ([(5,), (2,), (1, 2, 2)], {"goals": [1, 2], "normalize": True, "vis_encode_type": "fully_connected"}),
    "one goal layer": ([(5,), (2,)], {"goals": [0], "num_layers": 1}),
    "plain goals": ([(5,), (2,)], {"goals": [1], "goal_conditioning_type": "none"}),
    "entities": ([(4, 3), (5,), (2, 6)], {"entity_lists": [0, 2], "normalize": True}),
    "entities alone": ([(4, 3)], {"entity_lists": [0]}),
    "memory": ([(5,)], {"memory_size": 12}),
}
# The number of parameters of its NetworkBody, and `digest` of that one's outputs.
ORACLE = {
    "vectors": (208, [4.37218, -8.14906, -8.40981]),
    "no layers": (48, [-8.69111, -2.66923, -2.88878]),
    "simple": (11992, [11.0187, 3.4718, 6.43809]),
    "nature_cnn": (73016, [0.845845, -1.21867, 1.0928]),
    "resnet": (98120, [-60.9816, -88.6929, 85.2176]),
    "match3": (49255, [-1.94938, 3.65635, 3.65715]),
    "fully_connected": (200, [3.36718, -4.21952, -11.7517]),
    "goals": (912, [43.6935, -25.8371, -98.203]),
    "one goal layer": (632, [10.9941, -11.8426, 34.5296]),
    "plain goals": (136, [-6.07305, 10.0638, 0.924191]),
    "entities": (102136, [-1.3129, 2.55507, 2.87017]),
    "entities alone": (67664, [1.0682, -4.351, -3.73323]),
    "memory": (504, [0.215783, -5.66739, 1.64429]),
}


def waves(shape, phase):
    return np.sin(np.arange(np.prod(shape)) ** 1.3 + phase).reshape(shape).astype(np.float32)


def prepared(name):
    """A body with fixed weights and statistics, and two sequences of three observations."""
    shapes, arguments = NETWORKS[name]
    body = Body(spaces.Tuple([spaces.Box(-np.inf, np.inf, shape) for shape in shapes]), hidden_units=8, **arguments)
    for place, weights in enumerate(body.parameters()):
        size = 2 * weights[0].numel() ** -0.5 if weights.dim() > 1 else 0.2
        weights.data = torch.tensor(waves(weights.shape, place) * size)
    for rows in (7, 30):
        update_normalizers(body, [waves((rows, *shape), rows) * 0.2 + 0.1 for shape in shapes])
    obs = [waves((6, *shape), place) * 2 for place, shape in enumerate(shapes)]
    for place in arguments.get("entity_lists", ()):
        obs[place][0], obs[place][1, 1:], obs[place][2, 0] = 0, 0, 0.01
    return body, obs


def digest(outputs):
    return (waves((3, outputs.size), 0) @ outputs.ravel()).tolist()


@pytest.mark.parametrize("name", NETWORKS)
def test_a_body_has_the_parameters_and_outputs_of_ml_agents(name):
    body, obs = prepared(name)
    hidden, state = body([torch.tensor(part) for part in obs], body.initial_state(2))
    outputs = torch.cat([hidden.flatten(), *([state_to_memory(state).flatten()] if state else [])])
    count, expected = ORACLE[name]
    assert sum(weights.numel() for weights in body.parameters()) == count
    assert digest(outputs.detach().numpy()) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert rows_are_independent(body.eval())


def test_first_weights_have_ml_agents_sizes():
    torch.manual_seed(0)
    actions = spaces.Tuple([spaces.Box(-1, 1, (40,)), spaces.MultiDiscrete([40])])
    policy = MLAgentsRecurrentPolicy(spaces.Box(-1, 1, (100,)), actions, RATE, memory_size=128)
    first, memory = policy.pi_features_extractor.layers[0], policy.lstm_actor
    found = first.weight, *policy.action_net.weight.split(40), memory.weight_ih_l0
    expected = [0.1, 0.2 / 8, 0.1 / 8, (2 / (128 + 64)) ** 0.5]
    assert [weights.std().item() for weights in found] == pytest.approx(expected, rel=0.05)
    assert not (first.bias.any() or policy.action_net.bias.any() or policy.log_std.any())
    assert (memory.bias_ih_l0 + memory.bias_hh_l0).tolist() == [0] * 64 + [2] * 64 + [0] * 128
    assert policy.optimizer.defaults["eps"] == 1e-8


def test_statistics_change_in_place_reach_a_recorded_step_and_are_saved(tmp_path):
    policy = MLAgentsPolicy(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,)), RATE, normalize=True)
    policy._runtime = replay.Runtime("replay")
    obs, seen = np.float32([[1e3, 0.5]]), np.random.default_rng(0).normal([1e3, 0], [1, 3], (999, 2))
    before = policy.predict(obs, deterministic=True)[0]
    for part in np.split(seen, [1, 1, 300]):
        policy.update_normalization(part)
    after = policy.predict(obs, deterministic=True)[0]
    assert before != after and policy._runtime.recordings == 1

    for encoder in policy.pi_features_extractor, policy.vf_features_extractor:
        everything = np.vstack([seen, np.zeros((1, 2))])
        expected = (obs - everything.mean(0)) / np.sqrt(everything.var(0) + 1 / 1000)
        np.testing.assert_allclose(encoder.sensors[0](torch.tensor(obs)), expected, rtol=1e-3)
        assert encoder.sensors[0](torch.tensor([[-1e9, 1e9]])).tolist() == [[-5, 5]]
    with pytest.raises(ValueError, match="NaN"):
        policy.update_normalization(np.float32([[0, np.inf]]))
    policy.save(tmp_path / "policy.zip")
    assert MLAgentsPolicy.load(tmp_path / "policy.zip").predict(obs, deterministic=True)[0] == pytest.approx(after)


def test_any_space_is_read_and_uint8_images_count_as_fractions():
    camera, board = spaces.Box(0, 255, (1, 20, 20), np.uint8), spaces.Box(0, 1, (2, 3))
    parts = {"board": board, "door": spaces.Discrete(3, start=1), "keys": spaces.MultiBinary(2)}
    body = Body(space := spaces.Dict(parts | {"camera": camera}), normalize=True)
    twin = Body(spaces.Dict(parts | {"camera": spaces.Box(0, 1, camera.shape)}), normalize=True)
    update_normalizers(body, obs := batch(space, 9))
    np.testing.assert_allclose(body.encoder.sensors[2][1].mean, np.bincount(obs["door"], minlength=4)[1:] / 10)
    twin.load_state_dict(body.state_dict())
    tensors = {key: torch.tensor(part) for key, part in obs.items()}
    torch.testing.assert_close(body(tensors)[0], twin(tensors | {"camera": tensors["camera"] / 255})[0])


def test_the_environment_gets_a_third_of_the_clipped_action_stretched_to_its_box():
    policy = MLAgentsPolicy(spaces.Box(-1, 1, (2,)), HYBRID, RATE)
    policy.action_net.bias.data = torch.tensor([1.5, -7, 0, 9, 5, 0, 1])
    (torques, choices), _ = policy.predict(np.zeros(2), deterministic=True, action_masks=[1, 0, 1, 1, 1])
    assert torques.tolist() == [0.75, -4] and choices.tolist() == [2, 1]


@pytest.mark.parametrize("shared", [False, True])
def test_only_a_shared_critic_trains_the_actor_s_memory(shared):
    policy = MLAgentsRecurrentPolicy(spaces.Box(-1, 1, (2,)), HYBRID, RATE, memory_size=4, shared_critic=shared)
    state = policy.initial_state(1)
    policy(torch.ones(3, 2), RNNStates(state, state), torch.zeros(3))[1].sum().backward()
    for weights in policy.lstm_actor.weight_hh_l0, policy.pi_features_extractor.layers[0].weight:
        assert (weights.grad is not None and bool(weights.grad.any())) == shared


def test_memory_is_a_row_of_hidden_states_and_then_cells():
    state = np.arange(8).reshape(2, 2, 2), -np.arange(12).reshape(2, 2, 3)
    memory = state_to_memory(state)
    assert memory[0].tolist() == [0, 1, 4, 5, 0, -1, -2, -6, -7, -8]
    np.testing.assert_equal(memory_to_state(memory, state), state)


def test_replay_trains_every_kind_of_layer_as_eager_does_and_the_model_loads(tmp_path):
    boxes = [spaces.Box(-1, 1, shape) for shape in ((3,), (2,), (3, 2))]
    sensors = spaces.Tuple([*boxes, spaces.Box(0, 255, (1, 5, 5), np.uint8)])
    network = {"goals": [1], "entity_lists": [2], "vis_encode_type": "match3", "hidden_units": 4, "memory_size": 4}
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0, "learning_rate": 0.1}
    options["policy_kwargs"] = network | {"normalize": True, "shared_critic": True, "optimizer_class": torch.optim.SGD}
    eager, replayed = (
        PPO(MLAgentsRecurrentPolicy, Sampling(sensors, HYBRID), backend=backend, **options)
        for backend in ("eager", "replay")
    )
    first = eager.policy.parameters_to_vector()
    steps = [model.learn(8).policy.parameters_to_vector() - first for model in (eager, replayed)]
    assert np.abs(steps[0]).max() > 1e-3
    np.testing.assert_allclose(*steps, atol=2e-6)

    eager.save(tmp_path / "model.zip")
    eager.policy.save(tmp_path / "policy.zip")
    obs = batch(sensors, 3)
    expected = eager.predict(obs, deterministic=True)
    for loaded in PPO.load(tmp_path / "model.zip").policy, MLAgentsRecurrentPolicy.load(tmp_path / "policy.zip"):
        loaded._runtime = replay.Runtime("eager")
        np.testing.assert_equal(loaded.predict(obs, deterministic=True), expected)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((3, 19, 84), {}, "'simple' needs images of at least 20 .* 19 high .* Use resnet or match3 or fully_connected"),
        ((3, 84, 35), {"vis_encode_type": "nature_cnn"}, "at least 36"),
        ((3, 14, 14), {"vis_encode_type": "resnet"}, "at least 15"),
        ((3, 4, 4), {"vis_encode_type": "match3"}, "at least 5"),
        ((3,), {"vis_encode_type": "vgg"}, "one of simple, "),
        ((3,), {"memory_size": 7}, "even and positive"),
        ((3,), {"memory_size": 0}, "even and positive"),
        ((3,), {"hidden_units": 0}, "hidden_units=0"),
        ((3,), {"goals": [1]}, "from 0, so not as 1"),
        ((3,), {"entity_lists": [0]}, "a Box with two axes"),
        ((3, 2), {"entity_lists": [0], "goals": [0]}, "cannot be a goal"),
        ((3,), {"use_sde": True}, "use_sde must be False"),
        ((3,), {"net_arch": [8]}, "takes no net_arch"),
    ],
)
def test_a_network_that_cannot_be_is_refused(shape, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MLAgentsRecurrentPolicy(spaces.Box(-1, 1, shape), HYBRID, RATE, **arguments)

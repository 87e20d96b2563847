"""Unity's files are run by onnxruntime on inputs made here by hand, beside the model itself."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from typer.testing import CliRunner

from canter import PPO, SAC
from canter.cli.app import app
from canter.common.torch_layers import FlattenExtractor
from canter.common.vec_env import VecNormalize
from canter.export import ExportError
from canter.export.unity import export_unity
from canter.nets.mlagents import MLAgentsPolicy, MLAgentsRecurrentPolicy
from canter.sac.mlagents import MLAgentsSACPolicy
from tests.export.test_export import IMAGE, TORQUES, VECTOR, Sampling, batch, build

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

UNIT = spaces.Box(-1, 1, (2,))
HYBRID = spaces.Tuple([UNIT, spaces.MultiDiscrete([3, 2])])
CAMERA = spaces.Box(0, 255, (3, 20, 24), np.uint8)
# Those of Sentis 2.1's "Supported ONNX operators" that ML-Agents' networks may use.
DOCUMENTED = {
    *("Add", "ArgMax", "Cast", "Clip", "Concat", "Constant", "ConstantOfShape", "Conv", "Div", "Equal", "Exp"),
    *("Expand", "Flatten", "Gather", "Gemm", "Identity", "LeakyRelu", "Less", "MatMul", "Max", "MaxPool", "Mul"),
    *("Multinomial", "Not", "Pow", "RandomNormalLike", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Shape"),
    *("Sigmoid", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose", "Unsqueeze", "Where"),
}


def brain(observations=VECTOR, actions=HYBRID, **network):
    policy = MLAgentsRecurrentPolicy if "memory_size" in network else MLAgentsPolicy
    options = {"policy_kwargs": {"hidden_units": 8} | network, "n_steps": 8, "batch_size": 8}
    model = PPO(policy, Sampling(observations, actions), seed=0, backend="eager", **options)
    model.policy.action_net.weight.data *= 30
    return model


def run(path, **inputs):
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: np.float32(array) for name, array in inputs.items()})
    return dict(zip([value.name for value in session.get_outputs()], outputs))


def unit(actions, box=TORQUES):
    return (actions - box.low) / (box.high - box.low) * 2 - 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "Behavior.onnx"


def test_a_file_has_the_inputs_outputs_and_constants_of_one_from_ml_agents(path):
    sensors = spaces.Tuple([VECTOR, CAMERA, spaces.Box(-1, 1, (4, 2)), spaces.Box(0, 1, (2,))])
    model = brain(sensors, memory_size=6, normalize=True, entity_lists=[2], goals=[3], vis_encode_type="resnet")
    model.policy.update_normalization(batch(sensors, 50))
    written = model.export(path, unity=True)
    assert list(written.inputs.items()) == [
        ("obs_0", "float32[batch, 3]"),
        ("obs_1", "float32[batch, 3, 20, 24]"),
        ("obs_2", "float32[batch, 4, 2]"),
        ("obs_3", "float32[batch, 2]"),
        ("action_masks", "float32[batch, 5]"),
        ("recurrent_in", "float32[batch, 1, 6]"),
    ]
    assert list(written.outputs.items()) == [
        ("version_number", "float32[1]"),
        ("memory_size", "float32[1]"),
        ("continuous_actions", "float32[batch, 2]"),
        ("continuous_action_output_shape", "float32[1]"),
        ("deterministic_continuous_actions", "float32[batch, 2]"),
        ("discrete_actions", "int64[batch, 2]"),
        ("discrete_action_output_shape", "float32[1, 2]"),
        ("deterministic_discrete_actions", "int64[batch, 2]"),
        ("recurrent_out", "float32[batch, 1, 6]"),
    ]
    file = onnx.load(path)
    onnx.checker.check_model(file, full_check=True)
    assert [(entry.domain, entry.version) for entry in file.opset_import] == [("", 9)]
    assert {node.op_type for node in file.graph.node} <= DOCUMENTED
    assert not [
        weight.name for weight in file.graph.initializer if "value_net" in weight.name or "critic" in weight.name
    ]

    # Unity reads the constants from a run on zeros, masks and all.
    zeros = {f"obs_{place}": np.zeros((1, *sensor.shape)) for place, sensor in enumerate(sensors)}
    found = run(path, **zeros, action_masks=np.zeros((1, 5)), recurrent_in=np.zeros((1, 1, 6)))
    constants = "version_number", "memory_size", "continuous_action_output_shape", "discrete_action_output_shape"
    assert [found[name].tolist() for name in constants] == [[3], [6], [2], [[3, 2]]]

    obs, state, memory = batch(sensors, 5), None, np.zeros((5, 1, 6))
    masks = np.tile([False, True, True, True, True], (5, 1))
    for _ in range(3):
        (torques, choices), state = model.predict(obs, state, deterministic=True, action_masks=masks)
        fed = {"obs_0": obs[0], "obs_1": obs[1] / 255, "obs_2": obs[2], "obs_3": obs[3]}
        found = run(path, **fed, action_masks=masks, recurrent_in=memory)
        memory = found["recurrent_out"]
        np.testing.assert_allclose(memory[:, 0], np.hstack([state[0][0], state[1][0]]), atol=1e-5)
        np.testing.assert_allclose(found["deterministic_continuous_actions"], torques, atol=1e-5)
        np.testing.assert_array_equal(found["deterministic_discrete_actions"], choices)


@pytest.mark.parametrize(
    "make",
    [
        lambda: brain(log_std_init=0.7),
        lambda: build("A2C", actions=HYBRID, policy_kwargs={"log_std_init": -1}),
        lambda: SAC(MLAgentsSACPolicy, Sampling(VECTOR, HYBRID), buffer_size=10, seed=0, backend="eager"),
    ],
    ids=["mlagents", "a2c", "sac"],
)
def test_samples_are_distributed_as_the_policy_s_are(path, make):
    (model := make()).export(path, unity=True)
    obs, masks = np.tile(np.float32([0.3, -0.2, 0.1]), (8000, 1)), np.tile([True, False, True, True, True], (8000, 1))
    found = run(path, obs_0=obs, action_masks=masks)
    (torques, choices), _ = model.predict(obs, action_masks=masks)
    quantiles = [
        np.quantile(each, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) for each in (found["continuous_actions"], torques)
    ]
    np.testing.assert_allclose(*quantiles, atol=0.08)
    assert np.abs(found["continuous_actions"]).max() <= 1 and torques.std(axis=0).min() > 0.1
    assert set(found["discrete_actions"][:, 0]) == {0, 2}
    np.testing.assert_allclose(found["discrete_actions"].mean(axis=0), choices.mean(axis=0), atol=0.05)


@pytest.mark.parametrize(
    ("algorithm", "options", "samples"),
    [
        ("PPO", {}, True),
        ("PPO", {"use_sde": True, "policy_kwargs": {"squash_output": True}}, True),
        ("SAC", {}, True),
        ("SAC", {"use_sde": True}, True),
        ("TQC", {}, True),
        ("CrossQ", {}, True),
        ("TD3", {}, False),
        ("ARS", {}, False),
    ],
)
def test_continuous_actions_are_scaled_to_one_with_the_statistics_inside(path, algorithm, options, samples):
    model = build(algorithm, wrap=VecNormalize, **options)
    assert list(model.export(path, unity=True).inputs) == ["obs_0"]
    found = run(path, obs_0=(obs := batch(VECTOR)))
    expected = unit(model.predict(model.env.normalize_obs(obs), deterministic=True)[0])
    np.testing.assert_allclose(found["deterministic_continuous_actions"], expected, atol=1e-4)
    assert np.array_equal(found["continuous_actions"], found["deterministic_continuous_actions"]) != samples
    assert found["memory_size"] == 0 and "discrete_actions" not in found


@pytest.mark.parametrize("algorithm", ["PPO", "MaskablePPO", "SAC", "DQN", "QRDQN", "Rainbow", "ARS"])
def test_choices_are_one_hot_going_in_and_numbered_from_zero_and_masked_coming_out(path, algorithm):
    model = build(algorithm, spaces.Discrete(6, start=2), spaces.Discrete(4, start=-1))
    model.export(path, unity=True)
    best = model.predict(np.arange(2, 8), deterministic=True)[0] + 1
    found = run(path, obs_0=np.eye(6), action_masks=np.ones((6, 4)))
    np.testing.assert_array_equal(found["deterministic_discrete_actions"], best[:, None])
    found = run(path, obs_0=np.eye(6), action_masks=1 - np.eye(4)[best])
    assert (found["deterministic_discrete_actions"][:, 0] != best).all()
    assert (found["discrete_actions"][:, 0] != best).all()


def test_switches_are_branches_of_two_and_a_dict_s_parts_are_joined_in_order(path):
    actions = spaces.Dict({"a": spaces.MultiBinary(2), "b": TORQUES, "c": spaces.Discrete(3)})
    sensors = spaces.Dict({"x": spaces.Box(-1, 1, (), np.float64), "y": spaces.MultiDiscrete([2, 3])})
    model = build("PPO", sensors, actions, "MultiInputPolicy")
    model.export(path, unity=True)
    obs = batch(sensors)
    one_hot = np.hstack([np.eye(2)[obs["y"][:, 0]], np.eye(3)[obs["y"][:, 1]]])
    found = run(path, obs_0=obs["x"][:, None], obs_1=one_hot, action_masks=np.ones((20, 7)))
    chosen = model.predict(obs, deterministic=True)[0]
    assert found["discrete_action_output_shape"].tolist() == [[2, 2, 3]]
    np.testing.assert_array_equal(found["deterministic_discrete_actions"], np.column_stack([chosen["a"], chosen["c"]]))
    np.testing.assert_allclose(found["deterministic_continuous_actions"], unit(chosen["b"]), atol=1e-4)


@pytest.mark.parametrize(("policy", "size"), [("MlpLstmPolicy", 16), ("MlpGruPolicy", 8), ("MlpLnLstmPolicy", 16)])
def test_any_memory_is_one_row(path, policy, size):
    model = build("RecurrentPPO", policy=policy, policy_kwargs={"lstm_hidden_size": 4, "n_lstm_layers": 2})
    model.export(path, unity=True)
    state, memory = None, np.zeros((4, 1, size))
    for obs in batch(VECTOR, 12).reshape(3, 4, 3):
        actions, state = model.predict(obs, state, deterministic=True)
        found = run(path, obs_0=obs, recurrent_in=memory)
        memory = found["recurrent_out"]
        np.testing.assert_allclose(found["deterministic_continuous_actions"], unit(actions), atol=1e-4)
    assert found["memory_size"] == size


@pytest.mark.parametrize(
    ("policy", "wrap", "channels_last"),
    [("CnnPolicy", None, False), ("CnnPolicy", None, True), ("MlpPolicy", VecNormalize, False)],
)
def test_images_run_from_zero_to_one_with_their_channels_where_asked(path, policy, wrap, channels_last):
    model = build("PPO", IMAGE, UNIT, policy, wrap)
    export_unity(model, path, channels_last)
    obs = batch(IMAGE, 3)
    found = run(path, obs_0=(obs if channels_last else obs.transpose(0, 3, 1, 2)) / 255)
    expected = model.predict(model.env.normalize_obs(obs) if wrap else obs, deterministic=True)[0]
    np.testing.assert_allclose(found["deterministic_continuous_actions"], expected, atol=1e-4)


def test_bytes_are_fractions_even_where_they_are_no_image(path):
    (model := build(observations=(ram := spaces.Box(0, 255, (2, 3), np.uint8)), actions=UNIT)).export(path, unity=True)
    obs = batch(ram) // 100
    found = run(path, obs_0=obs / 255)["deterministic_continuous_actions"]
    np.testing.assert_allclose(found, model.predict(obs, deterministic=True)[0], atol=1e-4)


class Rounding(FlattenExtractor):
    def forward(self, observations):
        return (observations * 100).round() / 100


class Cyclic(FlattenExtractor):
    def __init__(self, space):
        super().__init__(space)
        self.gru = nn.GRU(3, 3)

    def forward(self, observations):
        return self.gru(observations[None])[0][0]


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if len(observations) == 2 else -observations


def test_a_layer_that_the_oldest_opset_lacks_gets_the_newest_that_sentis_reads(path):
    build(policy_kwargs={"features_extractor_class": Rounding}).export(path, unity=True)
    assert onnx.load(path).opset_import[0].version == 15


def with_nan(name):
    model = build()
    model.policy.get_parameter(name).data.fill_(torch.nan)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(actions=spaces.Box(0, 9, (2,), np.int64)), "cannot stand for action, Box"),
        (lambda: build(policy_kwargs={"dist_fn": lambda p: torch.distributions.Laplace(*p)}), "not from Laplace"),
        (lambda: build(policy_kwargs={"features_extractor_class": Cyclic}), "operator GRU, which Unity cannot"),
        (lambda: build(policy_kwargs={"features_extractor_class": Branching}), "does not act as `predict` does"),
        (lambda: with_nan("action_net.bias"), "nan|NaN|Normal"),
        (lambda: with_nan("log_std"), "nan|NaN|Normal"),
    ],
)
def test_what_the_contract_cannot_hold_is_refused_and_the_old_file_kept(path, make, message):
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match=message):
        make().export(path, unity=True)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_exporting_leaves_training_as_it_would_have_gone(path):
    def trained(exports):
        model = PPO("MlpPolicy", gym.make("CartPole-v1"), n_steps=8, batch_size=8, seed=0, backend="eager").learn(8)
        if exports:
            model.export(path, unity=True)
        return model.learn(8).policy.parameters_to_vector()

    np.testing.assert_array_equal(trained(True), trained(False))


def test_the_command_writes_it(path):
    brain().save(saved := path.with_name("model.zip"))
    result = CliRunner().invoke(app, ["export", str(saved), str(path), "--unity"])
    assert result.exit_code == 0 and "deterministic_discrete_actions" in result.output
    assert run(path, obs_0=np.zeros((1, 3)), action_masks=np.ones((1, 5)))["version_number"] == 3
    with pytest.raises(ExportError, match=r"must end in \.onnx"):
        brain().export(path.with_suffix(".pt2"), unity=True)

"""Saved models and ONNX files decide for a brain as the model's own `predict` does."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import PPO
from canter.academy.adapters.gymnasium import GymnasiumWorld
from canter.academy.inference import decider_for, load_decider
from canter.academy.networks import network_arguments
from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings, ObservationSpec
from canter.academy.settings.schema import MemorySettings, NetworkSettings
from canter.academy.vec_env import WorldVecEnv
from canter.academy.world import World
from canter.common.vec_env import VecNormalize
from canter.experiment.errors import RunError
from canter.export.unity import export_unity
from tests.export.test_export import IMAGE, TORQUES, Sampling, batch, build
from tests.export.test_unity import brain, onnx

SPEC = BrainSpec(
    (ObservationSpec((2,), is_goal=True), ObservationSpec((3, 3, 3), dtype="uint8"), ObservationSpec((4, 2))), 2, (3, 2)
)
NETWORK = NetworkSettings(hidden_units=8, vis_encode_type="fully_connected", memory=MemorySettings(4, 6))
MASKS = np.tile([False, True, True, True, True], (5, 1))


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", "eager")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("brain")
    model = brain(SPEC.observation_space, SPEC.action_space, **network_arguments(NETWORK, SPEC))
    model.save(folder / "model.zip")
    export_unity(model, folder / "first.onnx")
    export_unity(model, folder / "last.ONNX", channels_last=True)
    return model, folder


def test_settings_name_the_goals_and_the_entity_lists():
    arguments = network_arguments(NETWORK, SPEC)
    assert (arguments["goals"], arguments["entity_lists"], arguments["memory_size"]) == ([0], [2], 6)
    assert "memory_size" not in network_arguments(NetworkSettings(), SPEC)


@pytest.mark.parametrize("name", ["model.zip", "first.onnx", "last.ONNX"])
def test_a_file_decides_as_the_model_does_with_masks_and_memory(trained, name):
    model, folder = trained
    decider = load_decider(folder / name, SPEC, deterministic=True)
    obs, state, memory = batch(SPEC.observation_space, 5), None, None
    for _ in range(2):
        (torques, choices), state = model.predict(obs, state, deterministic=True, action_masks=MASKS)
        actions, memory = decider.decide(obs, MASKS, memory)
        np.testing.assert_allclose(actions.continuous, torques, atol=1e-5)
        np.testing.assert_array_equal(actions.discrete, choices, strict=True)
        np.testing.assert_allclose(memory, np.hstack([state[0][0], state[1][0]]), atol=1e-5, strict=True)
    actions, memory = decider.decide(tuple(part[:0] for part in obs))
    assert (actions.continuous.shape, actions.discrete.shape, memory.shape) == ((0, 2), (0, 2), (0, 6))
    with pytest.raises(ValueError, match=r"memory of shape \(5, 6\)"):
        decider.decide(obs, MASKS, np.zeros((5, 4), np.float32))


@pytest.mark.parametrize("name", ["model.zip", "first.onnx"])
def test_samples_follow_the_seed_and_leave_the_global_generator_alone(trained, name):
    def sampled(seed):
        decider, before = load_decider(trained[1] / name, SPEC, seed=seed), torch.get_rng_state()
        first, second = (decider.decide(batch(SPEC.observation_space, 5), MASKS)[0] for _ in range(2))
        assert torch.equal(before, torch.get_rng_state()) and first.discrete[:, 0].all()
        assert not np.array_equal(first.continuous, second.continuous)
        return second.continuous.tolist()

    assert sampled(1) == sampled(1) != sampled(2)


@pytest.mark.parametrize("name", ["model.zip", "first.onnx"])
@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (BrainSpec(SPEC.observations[:2], 2, (3, 2)), r"\(4, 2\).* the brain observes \[\(2,\), \(3, 3, 3\)\]"),
        (BrainSpec((ObservationSpec((3,)), *SPEC.observations[1:]), 2, (3, 2)), r"the brain observes \[\(3,\)"),
        (BrainSpec(SPEC.observations, 1, (3, 2)), "it has 2 continuous .* the brain has 1 continuous"),
        (BrainSpec(SPEC.observations, 2, (2, 3)), r"branches of \[3, 2\], and .* branches of \[2, 3\]"),
        (BrainSpec(SPEC.observations, 2), "does not fit this brain"),
    ],
)
def test_a_file_for_another_brain_is_refused(trained, name, spec, message):
    with pytest.raises(RunError, match=message):
        load_decider(trained[1] / name, spec)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.onnx", None, "No such file"),
        ("a.onnx", b"", "Cannot open .* as an ONNX file"),
        ("a.onnx", b"\xff" * 99, "Cannot open .* as an ONNX file"),
        ("a.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.nn", b"1", r"not \.nn"),
        ("a.zip", b"1", "Cannot load"),
        ("a.zip", None, r"a\.zip"),
    ],
)
def test_what_is_no_model_is_refused(tmp_path, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(RunError, match=message):
        load_decider(tmp_path / name, SPEC)


def write_old_file(path, version=2):
    """As ML-Agents 1.x laid one out. Its scores for the options are its one joined vector."""
    constants = {"version_number": version, "memory_size": 0, "discrete_action_output_shape": 4}
    constants = {name: value for name, value in constants.items() if value is not None}
    text = f"""<ir_version: 6, opset_import: ["": 9]>
    old (float[batch, 4] vector_observation, float[batch, 4] action_masks)
        => (float[batch, 4] discrete_actions, {", ".join(f"float[1] {name}" for name in constants)}) {{
        discrete_actions = Identity(vector_observation)
        {" ".join(f"{name} = Constant<value = float[1] {{{value}}}>()" for name, value in constants.items())}
    }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def test_a_file_of_version_2_gets_its_vectors_joined_and_its_choices_sampled(tmp_path):
    spec = BrainSpec((ObservationSpec((1,)), ObservationSpec((3,))), 0, (2, 2))
    decider = load_decider(write_old_file(tmp_path / "old.onnx"), spec, seed=0)
    obs = tuple(np.split(np.tile(np.log(np.float32([0.2, 0.8, 0.1, 0.9])), (4000, 1)), [1], axis=1))
    masks = np.tile([True, True, True, False], (4000, 1))
    assert decider.decide(obs, masks)[0].discrete.mean(axis=0) == pytest.approx([0.8, 0], abs=0.03)
    decider.deterministic = True
    assert decider.decide(obs, masks)[0].discrete.mean(axis=0).tolist() == [1, 0]
    for version, message in (4, r"version_number is \[4\]"), (None, "not made for Unity"):
        with pytest.raises(RunError, match=message):
            load_decider(write_old_file(tmp_path / "old.onnx", version), spec)
    with pytest.raises(RunError, match="no output deterministic_discrete_actions"):
        spec = BrainSpec(spec.observations, 0, (4,))
        load_decider(write_old_file(tmp_path / "old.onnx", 3), spec, deterministic=True)


class Listening(gym.Wrapper):
    def reset(self, **options):
        self.first, info = self.env.reset()
        return self.first, info

    def step(self, action):
        self.action = action
        return self.env.step(action)


@pytest.mark.parametrize(
    ("algorithm", "observations", "actions", "wrap"),
    [
        ("TD3", spaces.Box(-9, 9, (2, 3)), TORQUES, VecNormalize),
        ("DQN", spaces.Discrete(5, start=1), spaces.Discrete(7, start=3), None),
        ("PPO", IMAGE, TORQUES, None),
        ("PPO", spaces.Box(0, 255, (20, 20), np.uint8), spaces.MultiBinary(9), None),
        ("PPO", spaces.Box(0, 255, (4,), np.uint8), spaces.MultiBinary(9), VecNormalize),
    ],
)
def test_a_model_from_learn_acts_in_its_environment_s_world_as_it_does_there(
    algorithm, observations, actions, wrap, tmp_path
):
    model, env = build(algorithm, observations, actions, wrap=wrap), Listening(Sampling(observations, actions))
    file = model.export(tmp_path / "model.onnx", unity=True).path
    with GymnasiumWorld(env) as world:
        for make, source in (decider_for, model), (load_decider, file):
            ((name, record),) = world.reset().items()
            decider = make(source, world.specs[name], deterministic=algorithm != "DQN")
            world.step({name: decider.decide(record.decisions.observations)[0]})
            expected = model.predict(model.env.normalize_obs(env.first) if wrap else env.first, deterministic=True)[0]
            np.testing.assert_allclose(env.action, expected, rtol=1e-4, atol=1e-4)


def test_an_image_that_has_been_flattened_is_not_guessed_at():
    model = build("PPO", spaces.Box(0, 255, (4, 4, 3), np.uint8))
    with pytest.raises(RunError, match=r"it observes \[\(3, 4, 4\)\]"):
        decider_for(model, BrainSpec((ObservationSpec((48,)),), 2))


class Grid(World):
    specs = {"Grid": BrainSpec((ObservationSpec((6, 5, 4), dtype="uint8"),), 1)}
    step = set_parameters = close = None

    def reset(self, **_):
        decisions = Decisions(np.arange(1), (np.zeros((1, 6, 5, 4), np.uint8),), np.zeros(1, np.float32))
        return {"Grid": BrainRecord(decisions, Endings(np.arange(0), (), np.zeros(0), np.zeros(0, bool)))}


def test_a_grid_with_more_channels_than_cells_a_side_keeps_its_shape_through_learn(tmp_path):
    written = PPO("MlpPolicy", WorldVecEnv(Grid())).export(tmp_path / "Grid.onnx", unity=True)
    assert written.inputs == {"obs_0": "float32[batch, 6, 5, 4]"}

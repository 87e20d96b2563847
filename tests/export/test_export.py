"""Exported files are run as a user would run them, on what an environment gives, beside the model itself."""

import copy
import subprocess
import sys
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import canter
from canter import PPO, SAC
from canter.common.torch_layers import FlattenExtractor
from canter.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from canter.export import ExportError
from canter.replay.tree import leaves_of, map_leaves

onnxruntime = pytest.importorskip("onnxruntime")

VECTOR = spaces.Box(-3, 3, (3,))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
TORQUES = spaces.Box(np.float32([-0.1, 2]), np.float32([0.1, 50]))


class Sampling(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy(observations), actions
        self.observation_space.seed(0)

    def reset(self, **_):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def build(algorithm="PPO", observations=VECTOR, actions=TORQUES, policy="MlpPolicy", wrap=None, **options):
    """A model whose actions depend strongly on what it sees. `wrap` gets some steps, to gather statistics."""
    env = DummyVecEnv([lambda: Sampling(observations, actions)])
    if wrap is not None:
        (env := wrap(env)).reset()
        for _ in range(10):
            env.step([actions.sample()])
    options["policy_kwargs"] = {"net_arch": [8]} | options.get("policy_kwargs", {})
    if algorithm not in ("PPO", "A2C", "TRPO", "ARS", "MaskablePPO", "RecurrentPPO"):
        options["buffer_size"] = 100
    model = getattr(canter, algorithm)(policy, env, seed=0, backend="eager", **options)
    for weights in model.policy.parameters():
        torch.nn.init.normal_(weights, std=1.5 * weights[0].numel() ** -0.5 if weights.dim() > 1 else 0.1)
    return model


def batch(space, rows=20):
    (batched := batch_space(space, rows)).seed(1)
    return batched.sample()


def run(export, obs, **others):
    """Each output of the file, in order."""
    if export.path.suffix == ".pt2":
        module = torch.export.load(export.path).module()
        return [
            part.numpy()
            for part in leaves_of(module(map_leaves(torch.tensor, obs), **map_leaves(torch.tensor, others)))
        ]
    feed = {f"obs.{key}": part for key, part in obs.items()} if isinstance(obs, dict) else {"obs": obs}
    feed |= {f"state.{index}": part for index, part in enumerate(others.pop("state", ()))}
    return onnxruntime.InferenceSession(export.path).run(None, feed | others)


def assert_same(found, expected):
    for ours, theirs in zip(found, leaves_of(expected), strict=True):
        assert len(np.unique(theirs)) > 1
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture(params=["onnx", "pt2"])
def path(request, tmp_path):
    return tmp_path / "new" / f"policy.{request.param}"


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        ("A2C", spaces.MultiDiscrete([3, 4], start=[-1, 5]), {}),
        ("PPO", TORQUES, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("TRPO", spaces.MultiBinary(3), {}),
        ("ARS", TORQUES, {}),
        ("ARS", spaces.Discrete(4), {}),
        ("DQN", spaces.Discrete(4, start=2), {}),
        ("QRDQN", spaces.Discrete(4), {}),
        ("Rainbow", spaces.Discrete(4), {}),
        ("DDPG", spaces.Box(0, 9, (2, 2), np.int32), {}),
        ("TD3", spaces.Box(-2, 7, (), np.float64), {}),
        ("SAC", spaces.Discrete(4), {}),
        ("TQC", TORQUES, {}),
        ("CrossQ", TORQUES, {}),
    ],
)
def test_every_algorithm_acts_as_it_predicts(algorithm, actions, options, tmp_path):
    model, obs = build(algorithm, actions=actions, **options), batch(VECTOR)
    assert_same(run(model.export(tmp_path / "policy.pt2"), obs), model.predict(obs, deterministic=True)[0])


def test_nested_raw_observations_give_nested_clipped_actions(path):
    far = spaces.Box(1e6, 1e6 + 1, (2,))  # a mean in float32 would be out by a tenth of the deviation
    space = spaces.Dict(
        camera=IMAGE, far=far, mode=spaces.Discrete(3, start=1), joints=spaces.Box(-9, 9, (2,), np.float64)
    )
    actions = spaces.Dict(arm=TORQUES, grip=spaces.Discrete(3))
    model = build(
        "PPO",
        space,
        actions,
        "MultiInputPolicy",
        lambda env: VecNormalize(env, clip_obs=1, norm_obs_keys=["far", "joints"]),
    )
    export, obs = model.export(path), batch(space)
    assert export.inputs["obs.camera"] == "uint8[batch, 36, 40, 3]"
    assert export.outputs == {"action.arm": "float32[batch, 2]", "action.grip": "int64[batch]"}
    expected = model.predict(model.get_vec_normalize_env().normalize_obs(obs), deterministic=True)[0]
    assert (expected["arm"] == TORQUES.low).any()
    assert_same(run(export, obs), expected)
    if path.suffix == ".pt2":
        assert_same(run(export, dict(reversed(obs.items()))), expected)
    with pytest.raises(Exception, match="outside its space"):
        run(export, obs | {"mode": obs["mode"] - 1})


def test_masks_and_memory_are_inputs(tmp_path):
    actions = spaces.MultiDiscrete([3, 2])
    model = build("RecurrentPPO", VECTOR, actions, "MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 6})
    model.use_masking = True
    export, random = model.export(tmp_path / "policy.onnx"), np.random.default_rng(0)
    assert list(export.inputs) == ["obs", "action_masks", "state.0", "state.1", "episode_start"]
    ours = theirs = (np.zeros((1, 20, 6), np.float32),) * 2
    for starts in (np.ones(20, bool), np.arange(20) % 4 == 0):
        obs, masks = random.normal(size=(20, 3)).astype(np.float32), random.random((20, 5)) < [0.5, 0.5, 1, 1, 0.5]
        expected, theirs = model.predict(obs, theirs, starts, True, action_masks=masks)
        found, *ours = run(export, obs, action_masks=masks, state=tuple(ours), episode_start=starts)
        assert_same([found, *ours], [expected, *theirs])
    with pytest.raises(Exception, match="allows no action"):
        run(export, obs, action_masks=masks & [1, 1, 1, 0, 0] > 0, state=theirs, episode_start=starts)


@pytest.mark.parametrize("wrap", [None, VecNormalize])
def test_a_loaded_model_still_takes_raw_images(wrap, tmp_path):
    model, obs = build("A2C", IMAGE, wrap=wrap), batch(IMAGE)
    model.save(tmp_path / "model")
    export = canter.A2C.load(tmp_path / "model").export(tmp_path / "policy.pt2")
    assert export.inputs == {"obs": "uint8[batch, 36, 40, 3]"}
    assert_same(run(export, obs), model.predict(model.env.normalize_obs(obs) if wrap else obs, deterministic=True)[0])


def test_images_keep_their_channels_first_if_the_environment_or_the_caller_says_so(tmp_path):
    space = spaces.Box(0, 255, (3, 8, 9), np.uint8)
    model = build(observations=space)
    assert model.export(tmp_path / "a.pt2").inputs == {"obs": "uint8[batch, 3, 8, 9]"}
    model.env = None
    assert model.export(tmp_path / "a.pt2", observation_space=space).inputs == {"obs": "uint8[batch, 3, 8, 9]"}
    for wrong in (IMAGE, spaces.Dict(a=space), spaces.Discrete(3)):
        with pytest.raises(ExportError, match="policy"):
            model.export(tmp_path / "a.pt2", observation_space=wrong)


class Halving(VecEnvWrapper):
    def reset(self):
        return self.venv.reset() / 2

    def step_wait(self):
        obs, *rest = self.venv.step_wait()
        return obs / 2, *rest


def test_a_users_wrapper_around_the_statistics_is_not_left_out_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="leaves out whatever Halving") as caught:
        build(wrap=lambda env: Halving(VecNormalize(env))).export(tmp_path / "policy.pt2")
    assert __file__ in [warning.filename for warning in caught]


@pytest.mark.parametrize(
    "outer", [lambda env: VecFrameStack(env, 2), VecNormalize, lambda env: Halving(env, spaces.Box(-5, 5, (3,)))]
)
def test_statistics_that_cannot_go_inside_are_refused_or_left_out(outer, tmp_path):
    model = build(wrap=lambda env: outer(VecNormalize(env)))
    with pytest.raises(ExportError, match="normalize=False"):
        model.export(tmp_path / "policy.pt2")
    obs = batch(model.observation_space)
    assert_same(
        run(model.export(tmp_path / "policy.pt2", normalize=False), obs), model.predict(obs, deterministic=True)[0]
    )


def test_the_model_trains_on_as_if_it_had_not_been_exported(tmp_path):
    def train(between):
        model = SAC(
            "MlpPolicy", "Pendulum-v1", 3e-4, 50, 5, 4, seed=0, backend="eager", policy_kwargs={"net_arch": [4]}
        )
        between(model.learn(8))
        modes, draw = [module.training for module in model.policy.modules()], torch.rand(1).item()
        return modes, draw, model.learn(4, reset_num_timesteps=False).policy.parameters_to_vector().tolist()

    assert train(lambda model: model.export(tmp_path / "policy.pt2")) == train(lambda model: None)


def test_a_pt2_runs_without_canter_and_holds_no_critic_or_path(tmp_path):
    model, obs = (
        build("SAC", policy_kwargs={"net_arch": {"pi": [8], "qf": [256, 256]}}, wrap=VecNormalize),
        batch(VECTOR, 1),
    )
    path = model.export(tmp_path / "policy.pt2").path
    script = (
        "import sys, torch; sys.modules['canter'] = sys.modules['gymnasium'] = None;"
        f"print(*torch.export.load(sys.argv[1]).module()(torch.tensor({obs.tolist()}))[0].tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    expected = model.predict(model.env.normalize_obs(obs), deterministic=True)[0][0]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-4)
    assert path.stat().st_size < 256 * 256 * 4
    with zipfile.ZipFile(path) as archive:
        assert not any(b"policies.py" in archive.read(name) for name in archive.namelist())


class Branching(FlattenExtractor):
    def forward(self, obs):
        return obs if obs.sum() > 0 else -obs


class Doubling(PPO):
    def predict(self, observation, *args, **kwargs):
        return super().predict(2 * observation + 1, *args, **kwargs)


def overriding(model):
    model.__class__ = Doubling


@pytest.mark.parametrize(
    ("options", "change", "fault"),
    [
        ({}, overriding, "is out by"),
        ({"actions": spaces.Discrete(5)}, overriding, "differs in"),
        ({"algorithm": "TD3"}, lambda model: model.actor.mu[0].weight.data.fill_(np.nan), "not finite"),
        ({"policy_kwargs": {"features_extractor_class": Branching}}, id, "Cannot export this ActorCriticPolicy"),
    ],
)
def test_an_export_that_would_act_differently_is_not_written(options, change, fault, tmp_path):
    change(model := build(**options))
    (path := tmp_path / "policy.pt2").write_text("earlier")
    with pytest.raises(ExportError, match=fault):
        model.export(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("policy.pt2", "earlier")]
    assert torch.distributions.Distribution._validate_args


def test_an_unknown_extension_or_a_missing_package_is_named(tmp_path, monkeypatch):
    with pytest.raises(ExportError, match=r"\.onnx or \.pt2"):
        build().export(tmp_path / "policy.pt")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"\[export\]"):
        build().export(tmp_path / "policy.onnx")

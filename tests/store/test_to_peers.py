"""What `canter convert` writes, judged by the real Stable-Baselines3 and sb3-contrib."""

import io
import math
import pkgutil

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common import vec_env as peer

import canter
from canter import DQN, PPO, SAC, foreign
from canter.cli import main
from canter.common.save_util import load_from_pkl
from canter.data.replay import load_buffer
from tests.store.peer_samples import Random, Squares, actions_of, arrays, expected, file, load

NEWEST = "2.9.2"
pytestmark = pytest.mark.filterwarnings("ignore")


def in_the_peers(model, env=None):
    loader = foreign.write_model(model, written := io.BytesIO())
    return pkgutil.resolve_name(loader).load(io.BytesIO(written.getvalue()), env or Random(model))


@pytest.mark.parametrize(("release", "name"), [*((NEWEST, name) for name in expected(NEWEST)), ("1.0", "a2c")])
def test_the_peers_predict_the_same_and_learn(release, name):
    case, ours = expected(release)[name], load(release, name, learning_rate=lambda progress: 0.01 / (2 - progress))
    ours.save(again := io.BytesIO())
    theirs = in_the_peers(type(ours).load(again))
    assert type(theirs).__name__ == case["algorithm"]
    assert type(theirs.policy).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
    np.testing.assert_allclose(actions_of(theirs, case), case["actions"], atol=1e-5)
    assert theirs.lr_schedule(0.3) == pytest.approx(0.01 / 1.7, rel=1e-5)
    if name.startswith("ars"):
        np.testing.assert_array_equal(theirs.weights, ours.policy.parameters_to_vector())
    theirs.learning_starts = theirs.num_timesteps + 5
    theirs.learn(16, reset_num_timesteps=False)
    assert (theirs.policy.parameters_to_vector() != ours.policy.parameters_to_vector()).any()


def test_what_is_written_for_them_loads_here_too():
    ours = load(NEWEST, "ddpg", learning_rate=math.cos)
    ours.save(tabulated := io.BytesIO())
    foreign.write_model(canter.DDPG.load(tabulated), written := io.BytesIO())
    back = canter.DDPG.load(written)
    assert back.lr_schedule(0.4) == pytest.approx(math.cos(0.4), rel=1e-5)
    assert type(back.action_noise) is type(ours.action_noise)


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.ones(2, bool)


@pytest.mark.parametrize(
    ("policy", "options", "loader"),
    [("MlpLstmPolicy", {}, "RecurrentPPO"), ("MlpPolicy", {"use_masking": True}, "MaskablePPO")],
)
def test_an_option_of_ppo_becomes_contribs_algorithm(policy, options, loader):
    ours = PPO(policy, Masked(gym.make("CartPole-v1")), n_steps=8, batch_size=8, backend="eager", seed=0, **options)
    theirs, case = in_the_peers(ours, Masked(gym.make("CartPole-v1"))), {"observations": np.eye(6, 4) - 0.3}
    assert type(theirs).__name__ == loader and (actions_of(theirs, case) == actions_of(ours, case)).all()
    theirs.learn(8)


@pytest.mark.parametrize(
    ("cls", "policy", "options", "cause"),
    [
        (DQN, "MlpPolicy", dict(double_q=True, prioritized_replay=True), "double_q=True"),
        (DQN, "MlpPolicy", dict(policy_kwargs=dict(dueling=True)), "dueling=True"),
        (DQN, "MlpPolicy", dict(replay_buffer_kwargs=dict(prioritized=True)), "prioritized=True"),
        (DQN, "MlpPolicy", dict(optimize_memory_usage=True), "optimize_memory_usage"),
        (SAC, "MlpPolicy", {}, "actions in Discrete"),
        (canter.Rainbow, "MlpPolicy", {}, "no Rainbow"),
        (PPO, "MlpPolicy", dict(ent_coef=lambda progress: progress), "a schedule for ent_coef"),
        (PPO, "MlpPolicy", dict(policy_kwargs=dict(layer_norm=True)), "layer_norm=True"),
        (PPO, "MlpGruPolicy", {}, "no MlpGruPolicy"),
        (PPO, "MlpLstmPolicy", dict(use_masking=True), "use_masking=True"),
        (canter.A2C, "MlpLstmPolicy", {}, "a recurrent policy"),
    ],
)
def test_what_the_peers_lack_is_refused(cls, policy, options, cause, tmp_path):
    with pytest.raises(foreign.NotInPeerError, match=cause):
        foreign.write_model(cls(policy, Masked(gym.make("CartPole-v1")), **options), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["dqn", "sac", "sac_her", "dqn_dict", "dqn_steps"])
def test_the_peers_learn_from_a_buffer(name):
    ours, theirs = load_buffer(file(NEWEST, f"{name}_buffer.pkl")), in_the_peers(load(NEWEST, name, env=None))
    if ours.n_envs > 1:
        ours = ours.regrouped(1)
    foreign.write_buffer(ours, written := io.BytesIO())
    theirs.load_replay_buffer(io.BytesIO(written.getvalue()))
    buffer = theirs.replay_buffer
    assert type(buffer).__name__ == type(ours).__name__ and type(buffer).__module__.startswith("stable_baselines3")
    if name == "sac":  # 32 steps in 24 rows, of which the oldest has lost its observation
        np.testing.assert_allclose(buffer.rewards[: buffer.size(), 0], np.sin(np.arange(10, 33)), atol=1e-6)
        np.testing.assert_array_equal(buffer.next_observations[:22], buffer.observations[1:23])
    else:
        np.testing.assert_array_equal(buffer.rewards, ours.rewards)
    updates = theirs._n_updates
    assert theirs.learn(4, reset_num_timesteps=False)._n_updates > updates


@pytest.fixture
def convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("dqn_dict.zip", "dqn_dict_statistics.pkl", "dqn_dict_buffer.pkl", "td3.zip"):
        (tmp_path / name).write_bytes(file("1.6.2", name).read())
    return lambda *words: (main(["convert", *words]), "".join(capsys.readouterr()))


def test_the_command_goes_there_and_back(convert):
    case = expected("1.6.2")["dqn_dict"]
    assert convert("dqn_dict", "--statistics", "dqn_dict_statistics.pkl") == (
        0,
        "Wrote dqn_dict_canter.zip, for canter.DQN.load.\n",
    )
    assert convert("dqn_dict_canter.zip", "back", "--to", "sb3")[0] == 0
    theirs = sb3.DQN.load("back")
    assert actions_of(theirs, case).tolist() == case["actions"]

    for name in ("statistics", "buffer"):
        assert convert(f"dqn_dict_{name}.pkl", name)[0] == convert(f"{name}.pkl", "--to", "sb3")[0] == 0
    for name in ("back_vecnormalize.pkl", "statistics_sb3.pkl"):
        wrapper = peer.VecNormalize.load(name, peer.DummyVecEnv([lambda: Random(theirs)]))
        scaled = wrapper.normalize_obs(arrays(case["observations"]))
        np.testing.assert_allclose(scaled["place"], case["scaled"]["place"], atol=1e-6)
        assert wrapper.training and sb3.DQN.load("back", wrapper).learn(4).num_timesteps == 4
    theirs.load_replay_buffer("buffer_sb3")
    np.testing.assert_array_equal(theirs.replay_buffer.actions, load_from_pkl("buffer").actions)


def test_the_command_replaces_nothing_and_says_what_is_wrong(convert, tmp_path):
    before = (tmp_path / "td3.zip").read_bytes()
    (tmp_path / "notes.txt").write_text("hello")
    for words, cause in [
        (("dqn_dict.zip", "td3.zip"), "td3.zip exists already"),
        (("td3.zip",), f"__main__:{Squares.__name__}"),
        (("notes.txt",), "wasn't a zip-file"),
        (("absent",), "No such file"),
        (("dqn_dict_buffer.pkl", "--learning-rate", "1"), "are for a model"),
    ]:
        status, said = convert(*words)
        assert status == 1 and cause in said and said.count("\n") == 1, said
    assert (tmp_path / "td3.zip").read_bytes() == before and len(list(tmp_path.iterdir())) == 5

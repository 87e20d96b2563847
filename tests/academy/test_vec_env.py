import numpy as np
import pytest
from gymnasium import spaces

from canter import DQN, PPO, MaskablePPO
from canter.academy.adapters.gymnasium import GymnasiumWorld
from canter.academy.unity import vectorised
from canter.academy.vec_env import WorldVecEnv
from canter.envs.adapt import as_vec_env
from canter.envs.masks import final_mask, read_masks
from canter.envs.normalize import VecNormalize
from canter.experiment.errors import RunError
from tests.academy.unity.scripts import A, Script, agent, editor
from tests.stand_in.player import PARAMETERS, Scene, floats, png


def test_endings_in_messages_of_their_own_belong_to_the_step():
    scene = Script(
        [agent(1), agent(2), agent(3)],
        [agent(2, 20, reward=-1, done=True)],
        [agent(9, done=True)],
        [
            agent(3, 30, reward=2, done=True, max_step=True),
            agent(1, 1, reward=0.5, group_reward=1),
            agent(2, 2, reward=7),
            agent(3, 3),
        ],
    )
    with editor(scene) as world:
        env = WorldVecEnv(world)
        world.lockstep = False
        first = env.reset()
        seen, rewards, dones, infos = env.step(np.array([[0.25], [0.5], [0.75]]))
    assert (env.num_envs, env.action_space) == (3, spaces.Box(-1, 1, (1,)))
    assert (first.tolist(), seen.tolist()) == ([[0], [0], [0]], [[1], [2], [3]])
    assert (rewards.tolist(), dones.tolist()) == ([1.5, -1, 2], [False, True, True])
    assert infos == [
        {},
        {"terminal_observation": [20], "TimeLimit.truncated": False},
        {"terminal_observation": [30], "TimeLimit.truncated": True},
    ]
    assert scene.commands == ["reset", {(A, 1): ([0.25], []), (A, 2): ([0.5], []), (A, 3): ([0.75], [])}, {}, {}]


def test_agents_keep_their_slots_in_any_order_and_a_newcomer_takes_a_vacant_one():
    shuffled = [agent(3, 3, mask=[True, False]), agent(8, 8), agent(2, 2, reward=2)]
    scene = Script([agent(1), agent(2), agent(3)], [agent(1, done=True, max_step=True), *shuffled], shuffled)
    scene.behaviors = {A: (1, (2,))}
    with editor(scene) as world:
        env = WorldVecEnv(world)
        env.reset()
        seen, rewards, _, infos = env.step((np.zeros((3, 1)), np.zeros((3, 1), int)))
        assert (seen.tolist(), rewards.tolist()) == ([[8], [2], [3]], [0, 2, 0])
        assert read_masks(env).tolist() == [[True, True], [True, True], [False, True]]
        assert final_mask(infos[0]).all()
        assert env.step([([0.5], [0]), ([0.25], [0]), ([1], [1])])[0].tolist() == [[8], [2], [3]]
    assert scene.commands[2] == {(A, 8): ([0.5], [0]), (A, 2): ([0.25], [0]), (A, 3): ([1], [1])}


@pytest.mark.parametrize(
    "message, cause",
    [
        ([agent(1)], "1 of the 2 agents of A asked"),
        ([agent(1), agent(2), agent(3)], "1 new ones"),
        ([agent(1), agent(3)], "keep in step"),
        ([agent(1), agent(2), agent(3, name="B?team=0")], "has A and B"),
    ],
)
def test_agents_that_do_not_keep_in_step_are_refused(message, cause):
    with editor(Script([agent(1), agent(2)], message, behaviors={A: (1, ()), "B?team=0": (1, ())})) as world:
        env = WorldVecEnv(world)
        env.reset()
        with pytest.raises(RunError, match=cause):
            env.step(np.zeros((2, 1)))


def test_options_and_methods_reach_the_world_once():
    scene = Script(*[[agent(1), agent(2)]] * 3)
    with editor(scene) as world:
        env = WorldVecEnv(world)
        env.set_options({"g": 1.0})
        env.reset()
        env.env_method("set_parameters", {"h": 1.0})
        env.step(np.zeros((2, 1)))
        assert not env.has_attr("action_masks")
        with pytest.raises(ValueError, match="share one world"):
            env.env_method("set_parameters", {"h": 2.0}, indices=0)
    assert [payload[4:5] for channel, payload in scene.heard if channel == PARAMETERS] == [b"g", b"h"]


class Quiz(Scene):
    """Eight agents are paid for naming what they see, and option 2 is forbidden."""

    behaviors = {A: (0, (3,))}

    def __init__(self):
        self.random, self.chosen = np.random.default_rng(0), set()

    def reset(self):
        self.shown = self.random.integers(2, size=8).tolist()
        mask = [False, False, True]
        return [(A, dict(id=k, observations=[floats([2 * v - 1])], mask=mask)) for k, v in enumerate(self.shown)]

    def step(self, actions):
        answers = [actions[A, k][1][0] for k in range(8)]
        self.chosen.update(answers)
        return [agent(k, done=True, reward=answers[k] == self.shown[k]) for k in range(8)] + self.reset()


def test_a_model_learns_in_unity_and_heeds_its_masks():
    with editor(scene := Quiz()) as world:
        env = WorldVecEnv(world, seed=0)
        model = MaskablePPO("MlpPolicy", env, n_steps=8, learning_rate=3e-3, seed=0).learn(512)
    assert scene.chosen == {0, 1}
    assert model.predict(np.array([[-1.0], [1.0]]), deterministic=True)[0].tolist() == [[0], [1]]


def test_a_grid_with_many_channels_keeps_them_first(monkeypatch):
    grid = dict(shape=[3, 2, 2], compression=1, files=png([[[1, 2, 3]] * 2] * 2))
    with editor(Script([(A, dict(observations=[grid]))])) as world:
        monkeypatch.setattr(vectorised, "UnityWorld", lambda *_, **__: world)
        assert as_vec_env(vectorised.make_unity_vec_env()).reset()[0, :, 0, 0].tolist() == [1, 2, 3]


def test_a_normalised_grid_is_exported_with_its_channels_first(tmp_path):
    grid = dict(shape=[3, 2, 1], compression=1, files=png([[[1, 2, 3]]] * 2))
    with editor(Script([(A, dict(observations=[grid]))])) as world:
        model = PPO("MlpPolicy", VecNormalize(WorldVecEnv(world)), n_steps=64)
    assert model.export(tmp_path / "A.onnx", unity=True).inputs == {"obs_0": "float32[batch, 3, 2, 1]"}


def test_a_loaded_models_grid_is_exported_without_a_guess_at_its_channels(tmp_path, recwarn):
    grid = dict(shape=[3, 1, 2], compression=1, files=png([[[1, 2, 3]] * 2]))
    with editor(Script([(A, dict(observations=[grid]))])) as world:
        PPO("MlpPolicy", WorldVecEnv(world), n_steps=64).save(tmp_path / "A.zip")
    written = PPO.load(tmp_path / "A.zip").export(tmp_path / "A.onnx", unity=True)
    assert written.inputs == {"obs_0": "float32[batch, 3, 1, 2]"}
    assert not [each for each in recwarn if "channels-last" in str(each.message)]


def test_one_branch_may_be_a_discrete_space_for_dqn():
    scene = Script(*[[agent(1), agent(2)]] * 6, behaviors={A: (0, (3,))})
    with editor(scene) as world:
        env = WorldVecEnv(world, discrete=True)
        DQN("MlpPolicy", env, buffer_size=8).learn(4)
        env.step(np.array([2, 0]))
    assert (env.action_space, scene.commands[-1]) == (spaces.Discrete(3), {(A, 1): ([], [2]), (A, 2): ([], [0])})
    with pytest.raises(RunError, match="needs one branch"), GymnasiumWorld("Pendulum-v1") as other:
        WorldVecEnv(other, discrete=True)


def test_any_world_with_one_brain_will_do():
    env = WorldVecEnv(GymnasiumWorld("CartPole-v1"), seed=3)
    plain = PPO("MlpPolicy", "CartPole-v1", seed=3).get_env()
    np.testing.assert_array_equal(env.reset(), plain.reset())
    for _ in range(30):
        ours, theirs = env.step(np.zeros((1, 1), int)), plain.step(np.zeros(1, int))
        np.testing.assert_equal(ours[:3], theirs[:3])
        np.testing.assert_equal(*(step[3][0].get("terminal_observation") for step in (ours, theirs)))
    env.close()

"""A `TensorEnv` as a VecEnv."""

import copy
import pickle
import warnings

import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.evaluation import evaluate_policy as peers_evaluation

from canter import DQN, MaskablePPO
from canter.common.evaluation import evaluate_policy
from canter.common.vec_env import VecNormalize
from canter.data import Collector
from canter.envs import TensorEnv
from canter.envs.classic import CartPole
from tests.envs.tensor_envs import Mixed, Walk

RIGHT = np.ones(2, np.int64)


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_episodes_end_and_restart_in_the_same_step(backend):
    env = Walk(backend=backend)
    first = env.reset()
    steps = [env.step(RIGHT) for _ in range(4)]
    assert first.tolist() == [[0], [1]]
    assert [step[0].ravel().tolist() for step in steps] == [[1, 2], [2, 3], [0, 1], [1, 2]]
    assert [step[1].tolist() for step in steps] == [[1, 2], [2, 3], [3, 4], [1, 2]]
    assert [step[2].tolist() for step in steps] == [[False] * 2, [False] * 2, [True] * 2, [False] * 2]
    cut, ended = steps[2][3]  # the second terminates on the very step of the time limit
    assert (cut["TimeLimit.truncated"], ended["TimeLimit.truncated"]) == (True, False)
    assert (cut["terminal_observation"].tolist(), ended["terminal_observation"].tolist()) == ([3], [4])
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in (cut, ended)] == [(6, 3), (9, 3)]
    assert steps[3][3] == [{"TimeLimit.truncated": False}] * 2
    assert env.backend_report().pieces["step"].backend == backend


@pytest.mark.parametrize("backend", ["eager", "replay"])
def test_methods_may_return_buffers_that_they_write_to_again(backend):
    class Thrifty(Walk):
        def reset_state(self):
            return self.buffer.copy_(super().reset_state())

        def step_state(self, state, action):
            return super().step_state(self.buffer.copy_(state), action)

        def observe(self, state):
            return self.buffer.copy_(10 * state)

    env = Thrifty(backend=backend)
    env.buffer = torch.zeros(2, 1)
    assert env.reset().tolist() == [[0], [10]]
    steps = [env.step(RIGHT) for _ in range(4)]
    assert [step[0].ravel().tolist() for step in steps] == [[10, 20], [20, 30], [0, 10], [10, 20]]
    assert [step[1].tolist() for step in steps] == [[1, 2], [2, 3], [3, 4], [1, 2]]
    assert [info["terminal_observation"].item() for info in steps[2][3]] == [30, 40]


@pytest.mark.parametrize("backend", ["eager", "auto"])
@pytest.mark.parametrize("name", ["target", "age"])
def test_a_reset_that_sets_an_attribute_as_in_gymnasium_is_warned_of(name, backend):
    class Habitual(Walk):
        def reset_state(self):
            if name == "age":
                self.age = 0
            else:
                self.target.copy_(self.uniform(0, 1))
            return super().reset_state()

        def step_state(self, state, action):
            if name == "age":
                self.age += 1
            return super().step_state(state, action)

    env = Habitual(backend=backend)
    env.target = torch.zeros(2)
    env.reset()
    with pytest.warns(UserWarning, match=f"Habitual.reset_state.. changes `self.{name}`"):
        env.step(RIGHT)


def test_a_parameter_of_a_class_that_was_made_by_a_call_takes_effect():
    env = type("Made", (Walk,), {"stride": 0.5})(backend="replay")
    env.reset()
    env.step(RIGHT)
    type(env).stride = 2.0
    assert env.step(RIGHT)[0].tolist() == [[2.5], [3.5]]


def test_a_parameter_takes_effect_at_once_and_a_tensor_needs_no_new_recording():
    env = Walk(max_episode_steps=None, backend="replay")
    env.goal = 99
    env.reset()
    env.step(RIGHT)
    env.set_attr("stride", torch.tensor([[2.0], [3.0]]))
    assert env.step(RIGHT)[0].tolist() == [[3], [5]]
    env.get_attr("stride", 1)[0].mul_(10)
    assert env.step(RIGHT)[0].tolist() == [[23], [35]]
    env.state = torch.zeros(2, 1)
    assert env.step(RIGHT)[0].tolist() == [[20], [30]]
    env.reset()
    assert env.step(RIGHT)[0].tolist() == [[20], [31]]
    assert env.backend_report().pieces["step"].recordings == 2


def play(env, steps=6):
    env.action_space.seed(0)
    results = [env.step([env.action_space.sample() for _ in range(env.num_envs)]) for _ in range(steps)]
    return np.array([np.c_[obs["position"], obs["colour"], rewards, dones] for obs, rewards, dones, _ in results])


def test_seeds_copies_and_back_ends_agree():
    env, eager, other = Mixed(seed=3, backend="replay"), Mixed(backend="eager"), Mixed(seed=4, backend="eager")
    eager.seed(3)
    for each in (env, eager, other):
        each.reset()
    played = play(env)
    np.testing.assert_allclose(played, play(eager), atol=1e-5)
    assert not np.allclose(played, play(other), atol=0.1)
    copies = pickle.loads(pickle.dumps(env)), copy.deepcopy(env)
    expected = play(env)
    for each in copies:
        np.testing.assert_array_equal(play(each), expected)


def test_noise_has_the_distribution_that_it_names():
    class Noisy(Walk):
        def reset_state(self):
            return super().reset_state(), self.uniform(-1, 3), self.normal(2, 3), self.integers(-1, 2)

        def observe(self, state):
            return state[0]

    env = Noisy(20_000, seed=0)
    env.reset()
    _, uniform, normal, integers = env.state
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > 0.01
    values, counts = integers.unique(return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert stats.chisquare(counts).pvalue > 0.01


FLAGS, ZEROS = torch.zeros(2, dtype=torch.bool), torch.zeros(2)


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("reset_state", lambda _: np.zeros((2, 1)), "reset_state.. returned a ndarray as state"),
        ("reset_state", lambda _: {"a": torch.zeros(3)}, r"state\['a'\] with shape \(3,\).*each of 2"),
        ("observe", lambda _, s: s[:, 0], r"observe.. returned obs with shape \(2,\), and it should be \(2, 1\)"),
        ("step_state", lambda _, s, a: (s, ZEROS), "returned 2 values"),
        ("step_state", lambda _, s, a: (s, s, FLAGS), r"the reward with shape \(2, 1\)"),
        ("step_state", lambda _, s, a: (s, 1.0, FLAGS), "a float as the reward"),
        ("step_state", lambda _, s, a: (s, ZEROS, ZEROS), "terminated as torch.float32"),
        ("step_state", lambda _, s, a: (s, ZEROS, FLAGS, False), "a bool as truncated"),
        ("step_state", lambda _, s, a: (s.double(), ZEROS, FLAGS), "state as torch.float64, and it was torch.float32"),
        ("step_state", lambda _, s, a: (s + a, ZEROS, FLAGS), r"state with shape \(2, 2\)"),
    ],
)
def test_a_wrong_result_is_explained(method, wrong, message):
    env = type("Wrong", (Walk,), {method: wrong})()
    with pytest.raises((TypeError, ValueError), match=message):
        env.reset(), env.step(RIGHT)


def test_wrong_use_is_explained():
    env = Walk(backend="eager")
    with pytest.raises(RuntimeError, match="call reset"):
        env.step(RIGHT)
    with pytest.raises(RuntimeError, match="return the state"):
        env.state = ZEROS
    env.reset()
    for actions, message in [([1], r"shape \(1,\)"), ([0, 2], "env 1 was given the action 2"), ([0, 0.5], "0.5")]:
        with pytest.raises(ValueError, match=message):
            env.step(np.array(actions))
    with pytest.raises(ValueError, match="only some"):
        env.set_attr("stride", 2, indices=[0])
    with pytest.raises(ValueError, match="no options"):
        env.set_options({"low": 1})
    with pytest.raises(ValueError, match="num_envs"):
        Walk(0)
    with pytest.raises(ValueError, match="max_episode_steps"):
        Walk(max_episode_steps=2.5)
    with pytest.raises(TypeError, match="action_space"):
        TensorEnv.__init__(env, 1, spaces.Discrete(2), spaces.Text(3))
    env = Walk()
    env.observation_space = spaces.Box(0, 9, (1,), np.uint8)
    with pytest.raises(TypeError, match="its space holds uint8"):
        env.reset()


def test_the_peer_trains_and_evaluates_in_it():
    env = VecNormalize(CartPole(2, max_episode_steps=4, backend="eager"))
    model = stable_baselines3.PPO("MlpPolicy", env, n_steps=8, batch_size=16, n_epochs=1, device="cpu").learn(16)
    assert [episode["l"] for episode in model.ep_info_buffer] == [4] * 4
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as there would be for an environment without a monitor
        for evaluate in (peers_evaluation, evaluate_policy):
            assert evaluate(model, env, 4) == (4, 0)


def test_off_policy_buffers_and_collectors_get_the_true_last_observation():
    model = DQN("MlpPolicy", Walk(1, backend="eager"), learning_starts=99, buffer_size=30, backend="eager").learn(30)
    buffer = model.replay_buffer
    np.testing.assert_array_equal(buffer.next_observations, buffer.observations + buffer.actions)
    assert buffer.timeouts.ravel().tolist() == [0, 0, 1] * 10
    stats = Collector(model, Walk(backend="eager", max_episode_steps=2)).collect(n_episode=4, reset_before_collect=True)
    assert stats.lens.tolist() == [2] * 4


def test_each_environment_gets_its_own_row_of_the_masks():
    class Masked(Walk):
        def action_masks(self):
            return torch.eye(2, dtype=torch.bool)

    model = MaskablePPO("MlpPolicy", Masked(backend="eager"), n_steps=4, batch_size=8, n_epochs=1, backend="eager")
    assert model.learn(8).rollout_buffer.actions.ravel().tolist() == [0] * 4 + [1] * 4

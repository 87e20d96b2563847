import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import evaluation as peer
from stable_baselines3.common import monitor as peer_monitor
from stable_baselines3.common import vec_env as peer_vec

from canter.common.evaluation import evaluate_policy
from canter.envs.dummy import DummyVecEnv
from canter.envs.monitor import Monitor
from canter.envs.normalize import VecNormalize
from canter.envs.vec_monitor import VecMonitor
from tests.training.callback_host import Counter, Host

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class CountsSteps:
    """A recurrent policy whose action is the number of steps that it has taken in the episode."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        state = np.where(episode_start, 0, 0 if state is None else state) + 1
        return state, state


@pytest.mark.parametrize("episodes", [1, 4, 7])
def test_results_and_callback_match_stable_baselines3(episodes):
    def run(evaluate, vec_env, monitor):
        env, calls = vec_env([lambda n=n: monitor(Counter(n)) for n in (1, 6, 3)]), []

        def watch(seen, globals_):
            arrays = ("observations", "new_observations", "actions", "episode_counts", "current_lengths")
            calls.append([seen["i"], seen["reward"], seen["done"], *(seen[name][seen["i"]].item() for name in arrays)])

        lists = evaluate(CountsSteps(), env, episodes, callback=watch, return_episode_rewards=True)
        return lists, evaluate(CountsSteps(), env, episodes), calls

    expected = run(peer.evaluate_policy, peer_vec.DummyVecEnv, peer_monitor.Monitor)
    assert run(evaluate_policy, DummyVecEnv, Monitor) == expected
    assert run(evaluate_policy, peer_vec.DummyVecEnv, peer_monitor.Monitor) == expected


@pytest.mark.parametrize("vector_env", [DummyVecEnv, gym.vector.SyncVectorEnv])
def test_short_episodes_are_not_favoured(vector_env):
    env = vector_env([lambda: Counter(1), lambda: Counter(10)])
    returns, lengths = evaluate_policy(CountsSteps(), env, 4, return_episode_rewards=True, warn=False)
    assert (returns, lengths) == ([1, 1, 55, 55], [1, 1, 10, 10])


def test_monitor_decides_returns_and_episode_ends():
    class EveryStepALife(gym.Wrapper):
        over = True

        def reset(self, **options):
            return self.env.reset(**options) if self.over else (np.zeros(1, np.float32), {})

        def step(self, action):
            observation, _, self.over, _, info = self.env.step(action)
            return observation, -1.0, True, False, info

    assert evaluate_policy(Host(), EveryStepALife(Monitor(Counter())), 2) == (4, 0)
    with pytest.warns(UserWarning, match="Monitor"):
        assert evaluate_policy(Host(), EveryStepALife(Counter()), 2) == (-1, 0)


def test_nested_observations_and_actions_pass_through():
    class Echo(gym.Env):
        observation_space = spaces.Dict(hand=spaces.Tuple((spaces.Discrete(5), spaces.Discrete(5))))
        action_space = spaces.Dict(play=spaces.Tuple((spaces.Discrete(5), spaces.Discrete(5))))

        def reset(self, *, seed=None, options=None):
            return {"hand": (2, 3)}, {}

        def step(self, action):
            return {"hand": (0, 0)}, float(10 * action["play"][0] + action["play"][1]), True, False, {}

    class Swap:
        def predict(self, observation, **options):
            return {"play": observation["hand"][::-1]}, None

    assert evaluate_policy(Swap(), VecMonitor(DummyVecEnv([Echo] * 2)), 3) == (32, 0)


def test_images_reach_the_policy_as_the_environment_gives_them():
    space, host = spaces.Box(0, 255, (8, 8, 3), np.uint8), Host()
    evaluate_policy(host, gym.wrappers.TransformObservation(Monitor(Counter()), lambda _: space.low, space), 1)
    assert {observation.shape for observation in host.seen} == {(1, 8, 8, 3)}


def test_mean_must_exceed_the_threshold():
    assert evaluate_policy(Host(), Monitor(Counter()), 1, reward_threshold=3.9)[0] == 4
    with pytest.raises(AssertionError, match="Mean reward below threshold"):
        evaluate_policy(Host(), Monitor(Counter()), 1, reward_threshold=4)


def test_render_draws_every_step():
    env, drawn = DummyVecEnv([lambda: Monitor(Counter())]), []
    env.render = lambda: drawn.append(True)
    evaluate_policy(Host(), env, 2, render=True)
    assert len(drawn) == 8


@pytest.mark.parametrize(
    ("vec_env", "normalize"), [(DummyVecEnv, VecNormalize), (peer_vec.DummyVecEnv, peer_vec.VecNormalize)]
)
def test_training_statistics_and_flag_survive_an_evaluation_and_an_exception(vec_env, normalize):
    env = normalize(vec_env([lambda: Monitor(Counter())]))
    host = Host(env).learn(6, [])
    before = env.obs_rms.count, env.obs_rms.mean.item(), env.ret_rms.count
    assert evaluate_policy(host, env, 2) == (4, 0)
    with pytest.raises(ZeroDivisionError):
        evaluate_policy(host, env, callback=lambda locals_, globals_: 1 / 0)
    assert (env.obs_rms.count, env.obs_rms.mean.item(), env.ret_rms.count) == before
    assert env.training


def test_trained_model_on_empty_statistics_is_warned():
    with pytest.warns(UserWarning, match="no observation statistics"):
        evaluate_policy(Host().learn(1, []), VecNormalize(DummyVecEnv([lambda: Monitor(Counter())])), 1)

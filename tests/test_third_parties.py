"""What other projects have built on Stable-Baselines3's classes, or on their own idea of Gymnasium's."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common import callbacks as peer_callbacks
from stable_baselines3.common import vec_env as peer_vec_env

from canter import A2C, DQN, PPO
from canter.common import vec_env
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.envs.adapt import as_vec_env

# SuperSuit


def two_agents():
    class TwoAgents(pytest.importorskip("pettingzoo").ParallelEnv):
        """Each sees the time and its own number, and earns 1 for saying that number. Time runs out after 3 steps."""

        metadata, render_mode, possible_agents = {}, None, [0, 1]

        def observation_space(self, agent):
            return spaces.Box(0, 3, (2,))

        def action_space(self, agent):
            return spaces.Discrete(2)

        def look(self):
            return {agent: np.float32([self.time, agent]) for agent in (0, 1)}

        def reset(self, seed=None, options=None):
            self.agents, self.time = [0, 1], 0
            return self.look(), {0: {"seed": seed}, 1: {"seed": seed}}

        def step(self, actions):
            self.time += 1
            rewards, cut = {agent: float(actions[agent] == agent) for agent in (0, 1)}, self.time == 3
            return self.look(), rewards, {0: False, 1: False}, {0: cut, 1: cut}, {0: {}, 1: {}}

    return TwoAgents()


def supersuit_envs(base_class):
    supersuit = pytest.importorskip("supersuit")
    return supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(two_agents()), 2, base_class=base_class)


@pytest.mark.filterwarnings("ignore:The environment cannot be seeded")
@pytest.mark.parametrize("base_class", ["stable_baselines3", "gymnasium"])
def test_agents_in_supersuit_learn_their_task(base_class):
    envs = vec_env.VecMonitor(supersuit_envs(base_class))
    model = PPO("MlpPolicy", envs, n_steps=16, learning_rate=0.01, gamma=0.1, seed=0, backend="eager").learn(256)
    assert evaluate_policy(model, envs, n_eval_episodes=4) == (3, 0)


def test_supersuits_wrapper_cannot_be_seeded_and_a_model_says_so():
    with pytest.warns(UserWarning, match="cannot be seeded"):
        A2C("MlpPolicy", supersuit_envs("stable_baselines3"), seed=0)


def test_supersuits_own_class_keeps_seeds_and_time_limits():
    envs = as_vec_env(supersuit_envs("gymnasium"))
    envs.seed(5)
    envs.reset()
    assert [info["seed"] for info in envs.reset_infos] == [5, 5, 6, 6]
    first, _, dones, infos = [envs.step(np.ones(4, int)) for _ in range(3)][-1]
    assert first.tolist() == [[0, 0], [0, 1]] * 2 and dones.all()
    ends = [(i["terminal_observation"].tolist(), i["TimeLimit.truncated"], i["episode"]["r"]) for i in infos]
    assert ends == [([3, 0], True, 0), ([3, 1], True, 3)] * 2


# EnvPool


class StandInPool(VectorEnv):
    """CartPole by EnvPool's rules: single spaces, and a partial reset that returns only the rows it has reset."""

    __module__ = "envpool.stand_in"

    def __init__(self, num_envs, max_episode_steps, seed, batch_size=None):
        self.envs = [gym.make("CartPole-v1", max_episode_steps=max_episode_steps) for _ in range(num_envs)]
        for index, env in enumerate(self.envs):
            env.reset(seed=seed + index)
        self.num_envs = num_envs
        self.config = {"num_envs": num_envs, "batch_size": batch_size or num_envs, "max_num_players": 1}
        self.observation_space = self.single_observation_space = env.observation_space
        self.action_space = self.single_action_space = env.action_space

    def reset(self, env_id=None, *, seed=None, options=None):
        if env_id is None:
            env_id = np.flatnonzero(options["reset_mask"]) if options else np.arange(self.num_envs)
        return np.stack([self.envs[index].reset()[0] for index in env_id]), {"env_id": env_id}

    def step(self, actions, env_id=None):
        if env_id is not None:  # those have just ended, so that this step resets them
            seen, infos = self.reset(env_id)
            return seen, *np.zeros((3, len(env_id))), infos
        columns = zip(*(env.step(action)[:4] for env, action in zip(self.envs, actions)))
        return *map(np.array, columns), {"env_id": np.arange(self.num_envs)}


@pytest.fixture(params=["stand-in", "envpool"])
def make_pool(request):
    def make(**options):
        options = dict(num_envs=3, max_episode_steps=14, seed=0) | options
        if request.param == "stand-in":
            return StandInPool(**options)
        return pytest.importorskip("envpool").make_gymnasium("CartPole-v1", **options)

    return make


def adapter_on(base):
    class Adapter(base):
        """Of the kind that EnvPool's manual has its users write: a wrapper straight around the pool."""

        def seed(self, seed=None):
            pass

        def reset(self):
            return self.venv.reset()[0]

        def step_async(self, actions):
            self.pending = actions

        def step_wait(self):
            seen, rewards, fell, cut, _ = self.venv.step(self.pending)
            infos = [{"TimeLimit.truncated": bool(flag)} for flag in cut & ~fell]
            for index in np.flatnonzero(fell | cut):
                infos[index]["terminal_observation"] = seen[index].copy()
                seen[index], self.reset_infos[index] = self.venv.reset(np.array([index]))
            return seen, rewards, fell | cut, infos

    return Adapter


@pytest.mark.filterwarnings("ignore:.*(precision lowered|render_mode)")
@pytest.mark.parametrize("base", [vec_env.VecEnvWrapper, peer_vec_env.VecEnvWrapper])
def test_a_pool_steps_alike_by_itself_and_through_a_users_adapter(make_pool, base):
    direct, adapted = as_vec_env(make_pool()), vec_env.VecMonitor(adapter_on(base)(make_pool()))
    np.testing.assert_array_equal(direct.reset(), adapted.reset())
    endings = set()
    for step in range(40):
        actions = np.array([0, step % 2, 1])  # the outer poles fall, and time runs out for the one between them
        (*ours, our_infos), (*theirs, their_infos) = direct.step(actions), adapted.step(actions)
        np.testing.assert_equal(ours, theirs)
        for index in np.flatnonzero(ours[2]):
            for key in ("terminal_observation", "TimeLimit.truncated"):
                np.testing.assert_array_equal(our_infos[index][key], their_infos[index][key])
            endings.add(our_infos[index]["TimeLimit.truncated"])
    assert endings == {False, True}
    for envs in (direct, adapted):
        model = DQN("MlpPolicy", envs, learning_starts=30, backend="eager").learn(60)
        assert model.ep_info_buffer and all(8 <= each["l"] == each["r"] <= 14 for each in model.ep_info_buffer)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_pool_that_cannot_be_followed_is_refused(make_pool):
    with pytest.raises(ValueError, match="no batch_size"):
        as_vec_env(make_pool(batch_size=2))
    with pytest.raises(ValueError, match="partial resets"):
        as_vec_env(gym.vector.VectorWrapper(make_pool()))


# Callbacks


def test_the_peers_eval_callback_takes_our_envs_and_finds_their_normalisation():
    judged = vec_env.VecNormalize(make_vec_env("CartPole-v1"), training=False)
    model = A2C("MlpPolicy", vec_env.VecNormalize(make_vec_env("CartPole-v1")), seed=0, backend="eager")
    callback = peer_callbacks.EvalCallback(judged, n_eval_episodes=1, eval_freq=10, verbose=0)
    model.learn(10, callback)
    assert callback.last_mean_reward >= 8
    assert judged.obs_rms.count == model.env.obs_rms.count > 10


def test_wandbs_callback_logs_options_and_gradients_and_saves_a_model(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    from wandb.integration.sb3 import WandbCallback

    logged = {}
    try:
        with wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off")) as run:
            monkeypatch.setattr(run, "_log", lambda data, **_: logged.update(data))
            model = A2C("MlpPolicy", "CartPole-v1", seed=0)
            model.learn(20, WandbCallback(model_save_path=str(tmp_path / "models"), gradient_save_freq=1))
            assert (run.config["algo"], run.config["n_steps"]) == ("A2C", 5)
    finally:
        wandb.teardown()
    assert {"gradients/action_net.weight", "parameters/action_net.weight"} <= logged.keys()
    assert A2C.load(tmp_path / "models" / "model.zip").policy.action_net.weight.equal(model.policy.action_net.weight)

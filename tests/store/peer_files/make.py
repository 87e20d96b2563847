"""Writes the sample files of whichever Stable-Baselines3 and sb3-contrib are installed, as RELEASE.tar.xz, here.

Each bundle holds models, buffers and statistics as that release saved them, and in expected.json what it made of
them. The script must run on Python 3.7. The bundles were made with:

    release  Python  torch  gym             cloudpickle
    1.0      3.7     1.8    gym 0.17        1.3
    1.3.0    3.7     1.8    gym 0.19        2.2
    1.6.2    3.7     1.8    gym 0.21        2.2
    1.7.0    3.10    1.13   gym 0.21        3.1
    1.8.0    3.10    1.13   gym 0.21        3.1
    2.0.0    3.10    1.13   gymnasium 0.28  3.1
    2.3.2    3.10    1.13   gymnasium 0.29  3.1
    2.6.0    3.13    2.6    gymnasium 1.1   3.1
    2.9.2    3.11    2.13   gymnasium 1.4   3.1
"""

import json
import math
import os
import tarfile
import tempfile

import numpy as np
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize

RELEASE = tuple(int(part) for part in sb3.__version__.split(".")[:2])
gym = __import__("gymnasium" if RELEASE >= (2, 0) else "gym")
spaces = gym.spaces


def box(*shape):
    return spaces.Box(-2, 2, shape, np.float32)


class Drift(gym.Env):
    """Random observations in episodes of seven steps, the last of which is cut short every other time."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.steps = observation_space, action_space, 0
        self.observation_space.seed(0)

    def reset(self, **options):
        observation = self.observation_space.sample()
        return (observation, {}) if RELEASE >= (2, 0) else observation

    def step(self, action):
        self.steps += 1
        ended, cut, observation = self.steps % 7 == 0, self.steps % 14 == 0, self.observation_space.sample()
        if RELEASE >= (2, 0):
            return observation, math.sin(self.steps), ended and not cut, cut, {"step": self.steps}
        return observation, math.sin(self.steps), ended, {"step": self.steps, "TimeLimit.truncated": cut}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

    def action_masks(self):
        return np.array([True, self.steps % 2 == 0, True])


class Squares(BaseFeaturesExtractor):
    def __init__(self, observation_space, width=4):
        super().__init__(observation_space, width)
        self.layer = torch.nn.Linear(observation_space.shape[0], width)

    def forward(self, observations):
        return self.layer(observations) ** 2


def linear_schedule(initial_value):
    def func(progress_remaining):
        return progress_remaining * initial_value

    return func


def env(observations=None, actions=None, n_envs=1):
    return make_vec_env(lambda: Drift(observations or box(3), actions or box(2)), n_envs)


def plain(value):
    return {key: plain(part) for key, part in value.items()} if isinstance(value, dict) else np.asarray(value).tolist()


def observations_for(model):
    model.observation_space.seed(1)
    samples = [model.observation_space.sample() for _ in range(6)]
    if isinstance(samples[0], dict):
        return {key: np.array([sample[key] for sample in samples]) for key in samples[0]}
    return np.array(samples)


def models():
    """Yields each model with its name, before training."""
    three, many = spaces.Discrete(3), 2 if RELEASE >= (1, 4) else 1
    towers = dict(pi=[5], vf=[4, 3]) if RELEASE >= (1, 8) else [dict(pi=[5], vf=[4, 3])]
    on = dict(n_steps=8, seed=0)
    ppo = dict(on, batch_size=8, n_epochs=1)

    def small(**options):  # a new dict each time, since models write in it
        return dict(dict(net_arch=[4]), **options)

    def off(**options):
        return dict(buffer_size=24, learning_starts=16, batch_size=4, seed=0, policy_kwargs=small(**options))

    schedules = dict(learning_rate=linear_schedule(0.01), clip_range=lambda progress: 0.1 + 0.2 * progress)
    options = dict(net_arch=towers, activation_fn=torch.nn.ELU)
    yield "ppo", sb3.PPO("MlpPolicy", VecNormalize(env(n_envs=2)), policy_kwargs=options, **ppo, **schedules)
    schedules = dict(learning_rate=lambda progress: 0.01 * math.cos(progress), clip_range=lambda progress: 0.25)
    options = dict(net_arch=[4], features_extractor_class=Squares)
    yield "ppo_custom", sb3.PPO("MlpPolicy", env(), policy_kwargs=options, use_sde=True, **ppo, **schedules)
    options = dict(net_arch=[6, 5, dict(pi=[4], vf=[3, 2])] if RELEASE < (1, 8) else [4], optimizer_class=RMSpropTFLike)
    choices = env(spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3))
    yield "a2c", sb3.A2C("MlpPolicy", choices, policy_kwargs=options, **on)
    yield "dqn", sb3.DQN("MlpPolicy", env(None, three, many), target_update_interval=10, **off())
    yield "qrdqn", contrib.QRDQN("MlpPolicy", env(spaces.Discrete(4), three), **off(n_quantiles=3))
    once = dict(replay_buffer_kwargs=dict(handle_timeout_termination=False)) if RELEASE >= (1, 1) else {}
    yield "sac", sb3.SAC("MlpPolicy", env(), optimize_memory_usage=True, **off(), **once)
    yield "tqc", contrib.TQC("MlpPolicy", env(), ent_coef=0.3, use_sde=True, **off(n_quantiles=3))
    yield (
        "ddpg",
        sb3.DDPG("MlpPolicy", env(), action_noise=OrnsteinUhlenbeckActionNoise(np.zeros(2), np.ones(2)), **off()),
    )
    options = dict(net_arch=dict(pi=[3], qf=[4]), features_extractor_class=Squares)
    noisy = dict(off(), action_noise=NormalActionNoise(np.zeros(2), np.full(2, 0.3)), train_freq=2, gradient_steps=1)
    yield "td3", sb3.TD3("MlpPolicy", env(n_envs=many), **dict(noisy, policy_kwargs=options))
    if RELEASE == (1, 0):  # only there does an extractor of the user's get no layers after it
        yield "a2c_default", sb3.A2C("MlpPolicy", env(), policy_kwargs=dict(features_extractor_class=Squares), **on)
        options = dict(net_arch=[4], sde_net_arch=[3])
        yield "a2c_sde_net", sb3.A2C("MlpPolicy", env(), use_sde=True, policy_kwargs=options, **on)
        yield "ppo_cartpole", sb3.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=small(), **ppo)
    if RELEASE >= (1, 1):
        goals = spaces.Dict(dict(observation=box(3), achieved_goal=box(2), desired_goal=box(2)))
        her = dict(max_episode_length=7) if RELEASE < (1, 8) else dict(copy_info_dict=True)
        her = dict(
            replay_buffer_class=sb3.HerReplayBuffer, replay_buffer_kwargs=dict(her, goal_selection_strategy="final")
        )
        yield "sac_her", sb3.SAC("MultiInputPolicy", env(goals), **off(), **her)
        mixed = env(spaces.Dict(dict(speed=box(2), place=box(3))), three)
        yield "dqn_dict", sb3.DQN("MultiInputPolicy", VecNormalize(mixed), **off())
    if RELEASE >= (1, 3):
        yield "maskableppo", contrib.MaskablePPO("MlpPolicy", env(None, three), policy_kwargs=small(), **ppo)
    if RELEASE >= (1, 4):
        yield "trpo", contrib.TRPO("MlpPolicy", env(), batch_size=8, policy_kwargs=small(), **on)
        yield (
            "ars",
            contrib.ARS("MlpPolicy", env(), n_delta=2, delta_std=0.1, zero_policy=False, policy_kwargs=small(), seed=0),
        )
        yield "ars_linear", contrib.ARS("LinearPolicy", env(), n_delta=2, seed=0)
    if RELEASE >= (1, 6):
        options = dict(net_arch=towers, lstm_hidden_size=3)
        yield "recurrentppo", contrib.RecurrentPPO("MlpLstmPolicy", env(), policy_kwargs=options, **ppo)
    if RELEASE >= (2, 4):
        yield "crossq", contrib.CrossQ("MlpPolicy", env(), **off())
    if RELEASE >= (2, 7):
        yield "dqn_steps", sb3.DQN("MlpPolicy", env(None, three), n_steps=3, **off())


def record(name, model, folder):
    model.learn(32)
    model.save(os.path.join(folder, name + ".zip"))
    observations = observations_for(model)
    actions, state = model.predict(observations, deterministic=True)
    if state is not None:
        actions, _ = model.predict(observations, state, np.zeros(6, bool), deterministic=True)
    expected = dict(algorithm=type(model).__name__, observations=plain(observations), actions=plain(actions))
    if hasattr(model.policy, "value_net") and state is None:
        tensor = torch.as_tensor(observations)
        expected["values"] = model.policy.forward(tensor)[1].detach().flatten().tolist()
    if name in ("ppo", "sac"):
        model.policy.save(os.path.join(folder, name + "_policy.pth"))
    if name == "sac":
        model.policy.actor.save(os.path.join(folder, "sac_actor.pth"))
    if isinstance(model.env, VecNormalize):
        model.env.save(os.path.join(folder, name + "_statistics.pkl"))
        expected["scaled"] = plain(model.env.normalize_obs(observations))
        expected["scaled_reward"] = plain(model.env.normalize_reward(np.array([0.5])))
    if name in ("dqn", "qrdqn", "sac", "sac_her", "dqn_dict", "dqn_steps"):
        model.save_replay_buffer(os.path.join(folder, name + "_buffer.pkl"))
        buffer = model.replay_buffer
        if hasattr(buffer, "_buffer"):
            steps = [(episode, step) for episode, length in enumerate(buffer.episode_lengths) for step in range(length)]
            expected["rewards"] = [buffer._buffer["reward"][place].item() for place in steps]
        else:
            names = ("observations", "actions", "rewards", "dones", "pos", "full")
            expected["buffer"] = {name: plain(getattr(buffer, name)) for name in names}
    return expected


def main(target):
    with tempfile.TemporaryDirectory() as folder, tarfile.open(target, "w:xz") as bundle:
        expected = {name: record(name, model, folder) for name, model in models()}
        with open(os.path.join(folder, "expected.json"), "w") as file:
            json.dump(expected, file)
        for name in sorted(os.listdir(folder)):
            bundle.add(os.path.join(folder, name), name)


if __name__ == "__main__":
    main(os.path.join(os.path.dirname(__file__), sb3.__version__ + ".tar.xz"))

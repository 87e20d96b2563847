"""A model that learns nothing, for driving callbacks through the protocol of the real training loop."""

from collections import UserDict
from pathlib import Path

import gymnasium as gym
import numpy as np

from canter.envs.adapt import as_vec_env
from canter.log.logger import Logger
from canter.training.callbacks import as_callback


class Counter(gym.Env):
    """Observes the step number and pays the action. Episodes last `length` steps."""

    observation_space = gym.spaces.Box(-1e3, 1e3, (1,), np.float32)
    action_space = gym.spaces.Discrete(100)

    def __init__(self, length=4, last_infos=({},)):
        self.length, self.last_infos, self.episodes = length, last_infos, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        done = self.t == self.length
        info = dict(self.last_infos[self.episodes % len(self.last_infos)]) if done else {}
        self.episodes += done
        return np.full(1, self.t, np.float32), float(action), done, False, info


class Host:
    """Takes the action `skill(num_timesteps)` everywhere, and keeps the observations that it was asked about."""

    def __init__(self, env=None, skill=lambda timesteps: 1):
        self.env = as_vec_env(Counter() if env is None else env)
        self.skill, self.logger = skill, Logger(None, [])
        self.num_timesteps, self.ep_info_buffer, self.dumps, self.seen = 0, [], [], []

    def get_env(self):
        return self.env

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        self.seen.append(observation)
        return np.full(len(episode_start), self.skill(self.num_timesteps)), None

    def save(self, path):
        Path(path).with_suffix(".zip").write_text(str(self.num_timesteps))

    def dump_logs(self):
        self.dumps.append(self.num_timesteps)

    def learn(self, total_timesteps, callback, progress_bar=False, resume=False):
        self.num_timesteps *= resume
        self._total_timesteps = self.num_timesteps + total_timesteps
        callback = as_callback(callback, progress_bar)
        self.env.reset()
        try:
            callback.init_callback(self)
            callback.on_training_start({}, {})
            callback.on_rollout_start()
            while self.num_timesteps < self._total_timesteps:
                _, rewards, dones, infos = self.env.step(np.ones(self.env.num_envs, int))
                self.num_timesteps += self.env.num_envs
                self.ep_info_buffer += [info["episode"] for info in infos if "episode" in info]
                self.step_locals = UserDict(rewards=rewards, dones=dones)
                callback.update_locals(self.step_locals)
                if not callback.on_step():
                    break
            callback.on_rollout_end()
            callback.on_training_end()
        except BaseException:
            callback.on_training_aborted()
            raise
        return self

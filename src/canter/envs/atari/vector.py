"""ale-py's own vector environment, which runs and preprocesses its games in C++ threads, as a VecEnv."""

import os
from typing import Any

import gymnasium as gym
import numpy as np

from canter.envs.atari.games import is_game
from canter.envs.atari.limit import ALE_NAME, LARGEST_LIMIT, checked_limit
from canter.envs.base import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper, finished
from canter.envs.gymnasium_vector import GymnasiumVecEnv
from canter.envs.vec_monitor import VecMonitor
from canter.log.optional import require

_FROM_THE_ID = ("game", "repeat_action_probability", "full_action_space", ALE_NAME)
_TAKEN_OVER = {
    "reward_clipping": "use clip_reward, which leaves the logged scores as they are",
    "episodic_life": "use terminal_on_life_loss, which plays the remaining lives",
    "life_loss_info": "use terminal_on_life_loss",
    "autoreset_mode": "a VecEnv always resets in the same step",
}


def make_ale_vec_env(
    env_id: str,
    n_envs: int = 1,
    seed: int | None = None,
    *,
    monitor_dir: str | os.PathLike | None = None,
    terminal_on_life_loss: bool = True,
    clip_reward: bool = True,
    max_episode_frames: int | None = None,
    **options: Any,
) -> VecEnv:
    """Games with frames already skipped, shrunk and stacked, [stack, height, width].

    It is faster than `make_atari_env`, and its frames and resets are not quite the same. `info["episode"]` has the
    true score of each whole game.

    :param env_id: an Atari id, which gives the game, its sticky actions and its time limit.
    :param seed: game i is seeded with `seed + i` at the first reset.
    :param monitor_dir: a folder for one monitor file; by default none is written.
    :param terminal_on_life_loss: make each life an episode.
    :param clip_reward: keep only the sign of each reward.
    :param max_episode_frames: frames after which a game is cut short, in place of the id's limit; 0 for none.
    :param options: passed to `ale_py.AtariVectorEnv`, such as `stack_num`, `frameskip` or `num_threads`.
    """
    ale_py = require("ale_py", "atari", purpose="its vector environment")
    if not is_game(env_id):
        raise ValueError(f"{env_id} is not an Atari game. Make it with make_vec_env.")
    if refused := next((name for name in _TAKEN_OVER if name in options), None):
        raise TypeError(f"make_ale_vec_env does not take {refused}: {_TAKEN_OVER[refused]}.")
    if max_episode_frames is not None:
        options[ALE_NAME] = checked_limit(max_episode_frames) or LARGEST_LIMIT
    spec = gym.spec(env_id)
    options = {name: spec.kwargs[name] for name in _FROM_THE_ID if name in spec.kwargs} | options
    games = ale_py.AtariVectorEnv(num_envs=n_envs, reward_clipping=False, **options)
    games.spec = spec
    file = None if monitor_dir is None else os.path.join(monitor_dir, "0")
    venv = VecLivesAndSigns(VecMonitor(GymnasiumVecEnv(games), file), terminal_on_life_loss, clip_reward)
    venv.seed(seed)
    return venv


class VecLivesAndSigns(VecEnvWrapper):
    """Ends an episode when `info["lives"]` falls, and clips rewards: both outside the monitor, which sees neither."""

    def __init__(self, venv: VecEnv, terminal_on_life_loss: bool, clip_reward: bool) -> None:
        super().__init__(venv)
        self.terminal_on_life_loss, self.clip_reward = terminal_on_life_loss, clip_reward
        self._lives = np.zeros(self.num_envs, int)

    def reset(self) -> VecEnvObs:
        observations = self.venv.reset()
        self._lives[:] = [info["lives"] for info in self.unwrapped.reset_infos]
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, games_over, infos = self.venv.step_wait()
        lives = np.array([info["lives"] for info in infos])
        died = (lives > 0) & (lives < self._lives) & self.terminal_on_life_loss
        for index in finished(died):
            infos[index].setdefault("terminal_observation", observations[index].copy())
            infos[index]["TimeLimit.truncated"] = False
        for index in finished(games_over):
            lives[index] = self.unwrapped.reset_infos[index]["lives"]
        self._lives = lives
        return observations, np.sign(rewards) if self.clip_reward else rewards, games_over | died, infos

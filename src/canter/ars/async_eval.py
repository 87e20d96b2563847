"""Trying ARS's candidates in several processes at once."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from canter.ars.trials import Episodes, Trials
from canter.envs.adapt import as_vec_env
from canter.envs.normalize import unwrap_vec_normalize
from canter.envs.spaces import check_for_correct_spaces
from canter.envs.worker import Crew, results
from canter.nets.policies import BasePolicy
from canter.training.hyper import check_count

_CLOSE_TIMEOUT_S = 5.0


def observation_statistics(env: Any) -> Any:
    """The `obs_rms` that a vector environment scales its observations by, or None."""
    normalizer = unwrap_vec_normalize(env)
    return normalizer.obs_rms if normalizer is not None and normalizer.norm_obs else None


class _Ground(gym.Env):
    """What one worker holds. Being an `Env`, it is made, called and closed as `SubprocVecEnv`'s are."""

    def __init__(self, make_env: Callable[[], Any], policy: BasePolicy, n_episodes: int) -> None:
        torch.set_num_threads(1)  # the workers are the parallelism, and a forked one must not use its parent's threads
        self.venv, self.policy, self.n_episodes = as_vec_env(make_env(), monitor_wrapper=False), policy, n_episodes
        self.observation_space, self.action_space = policy.observation_space, policy.action_space
        check_for_correct_spaces(self.venv, self.observation_space, self.action_space)

    def play(self, candidates: np.ndarray, check_finite: bool) -> list[Episodes]:
        trials = Trials(self.policy, self.venv, self.n_episodes, {"num_timesteps": 0}, check_finite=check_finite)
        return trials.run(torch.tensor(candidates, device=self.policy.device))

    def seed(self, seed: int) -> Any:
        return self.venv.seed(seed)

    def set_options(self, options: Any) -> None:
        self.venv.set_options(options)

    def get_obs_rms(self) -> Any:
        return observation_statistics(self.venv)

    def sync_obs_rms(self, obs_rms: Any) -> None:
        if observation_statistics(self.venv) is None:
            raise AssertionError("AsyncEval's environments need a VecNormalize, since the model's environment has one.")
        unwrap_vec_normalize(self.venv).obs_rms = obs_rms  # type: ignore[union-attr]

    def close(self) -> None:
        self.venv.close()


class AsyncEval:
    """Worker processes for `ARS.learn(async_eval=...)`, which closes them when it ends.

    An exception in a worker is raised here with the worker's traceback, and so is a worker's death.

    :param envs_fn: for each worker, a function that makes its vector environment.
    :param train_policy: the policy, of which each worker gets a copy now.
    :param start_method: a `multiprocessing` start method, as for `SubprocVecEnv`.
    :param n_eval_episodes: episodes for each candidate. This counts, and not the model's own.
    """

    def __init__(
        self,
        envs_fn: Sequence[Callable[[], Any]],
        train_policy: BasePolicy,
        start_method: str | None = None,
        n_eval_episodes: int = 1,
    ) -> None:
        if not envs_fn:
            raise ValueError("AsyncEval needs at least one environment.")
        episodes = check_count("n_eval_episodes", n_eval_episodes)
        self.waiting = self.closed = False
        self._crew = Crew(start_method, _CLOSE_TIMEOUT_S)
        try:
            self._workers = [
                self._crew.start(index, functools.partial(_Ground, make_env, train_policy, episodes))
                for index, make_env in enumerate(envs_fn)
            ]
            for worker in self._workers:
                worker.send("make")
            self._replies()
        except BaseException:
            self._crew.close(quietly=True)
            raise
        self.remotes = tuple(worker.channel.socket for worker in self._workers)
        self.processes = [worker.process for worker in self._workers]

    def _send(self, method: str, each: Iterable[tuple[Any, ...]]) -> None:
        if self.closed:
            raise RuntimeError("This AsyncEval is closed, as it is after `learn`. Make a new one.")
        self._crew.require_owner("AsyncEval")
        if self.waiting:
            raise RuntimeError("AsyncEval has jobs under way: call get_results() first.")
        for worker, arguments in zip(self._workers, each):
            worker.send("call", method, arguments, {})

    def _replies(self) -> list[Any]:
        return results(self._workers)

    def _ask(self, method: str, *arguments: Any) -> list[Any]:
        self._send(method, [arguments] * len(self._workers))
        return self._replies()

    def send_jobs(self, candidate_weights: Tensor, pop_size: int, *, check_finite: bool = True) -> None:
        """Deals the first `pop_size` rows of `candidate_weights` out to the workers, in turn."""
        rows, count = torch.as_tensor(candidate_weights)[:pop_size].numpy(force=True), len(self._workers)
        self._send("play", [(rows[first::count], check_finite) for first in range(count)])
        self.waiting = True

    def get_results(self) -> list[tuple[int, Episodes]]:
        """Waits for the jobs, and gives each candidate's row with the returns and the lengths of its episodes."""
        if not self.waiting:
            raise RuntimeError("get_results() has no jobs to wait for: call send_jobs() first.")
        self.waiting, count = False, len(self._workers)
        replies = enumerate(self._replies())
        return [(first + turn * count, episodes) for first, played in replies for turn, episodes in enumerate(played)]

    def seed(self, seed: int | None = None) -> list[Any]:
        """Seeds each worker's environment with `seed` plus the worker's index. None does nothing."""
        if seed is None:
            return []
        self._send("seed", [(seed + index,) for index in range(len(self._workers))])
        return self._replies()

    def set_options(self, options: list[dict] | dict | None = None) -> list[None]:
        """Calls `set_options` on each worker's environment."""
        return self._ask("set_options", options)

    def get_obs_rms(self) -> list[Any]:
        """Each worker's observation statistics, or None for one that does not normalise."""
        return self._ask("get_obs_rms")

    def sync_obs_rms(self, obs_rms: Any) -> None:
        """Gives every worker these observation statistics."""
        self._ask("sync_obs_rms", obs_rms)

    def close(self) -> None:
        """Closes the environments. A worker that is still busy after five seconds is killed."""
        self.closed, self.waiting = True, False
        self._crew.close()

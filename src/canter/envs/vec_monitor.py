"""Recording the return, length and time of each episode of a vector environment."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.base import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper, finished
from canter.envs.dummy import DummyVecEnv
from canter.envs.lookup import is_kind, is_vecenv_wrapped, vec_layers
from canter.envs.monitor import Monitor, ResultsWriter, capture_monitor, episode_record, restore_monitor
from canter.envs.subproc import SubprocVecEnv
from canter.store.state.kinds import outside


class VecMonitor(VecEnvWrapper):
    """`Monitor` for all the environments of a VecEnv at once.

    :param filename: where to write the episodes too; see `ResultsWriter`.
    :param info_keywords: entries of the last info to record with each episode.
    :param keep_existing: leave an `info["episode"]` that comes from further in as it is.
    """

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        filename: str | os.PathLike | None = None,
        info_keywords: tuple[str, ...] = (),
        *,
        keep_existing: bool = False,
    ) -> None:
        super().__init__(venv)
        if isinstance(venv, VectorEnv):  # adapting it added a VecMonitor, whose place this one takes
            self.venv = self.venv.unwrapped
        if not keep_existing and _has_monitors(self.venv):
            warnings.warn(
                "The environments are already wrapped with a `Monitor`; VecMonitor will replace its statistics.",
                stacklevel=2,
            )
        self.info_keywords = info_keywords
        self.keep_existing = keep_existing
        self.t_start = time.time()
        self.episode_count = 0
        self.episode_returns = np.zeros(self.num_envs)
        self.episode_lengths = np.zeros(self.num_envs, np.int64)
        self.results_writer: ResultsWriter | None = None
        if filename:
            env_id = getattr(getattr(venv, "spec", None), "id", None)
            header = {"t_start": self.t_start, "env_id": str(env_id)}
            self.results_writer = ResultsWriter(filename, header, info_keywords)

    def reset(self) -> VecEnvObs:
        self.episode_returns[:] = self.episode_lengths[:] = 0
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.episode_lengths += 1
        if ended := finished(dones):
            infos = list(infos)
            for index in ended:
                infos[index] = self._end_episode(index, infos[index])
        return observations, rewards, dones, infos

    def _end_episode(self, index: int, info: dict[str, Any]) -> dict[str, Any]:
        total, length = float(self.episode_returns[index]), int(self.episode_lengths[index])
        self.episode_returns[index] = self.episode_lengths[index] = 0
        self.episode_count += 1
        record = episode_record(total, length, time.time() - self.t_start, info, self.info_keywords)
        if self.results_writer is not None:
            self.results_writer.write_row(record)
        return {"episode": record, **info} if self.keep_existing else {**info, "episode": record}

    def close(self) -> None:
        if self.results_writer is not None:
            self.results_writer.close()
        self.venv.close()

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        if id(self.venv) not in outside.get():  # the whole stack is wanted, and not this layer of it
            return super()._capture_state(folder)
        return capture_monitor(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        if id(self.venv) not in outside.get():
            super()._restore_state(state, folder)
        else:
            restore_monitor(self, state, folder)


def _has_monitors(venv: Any) -> bool:
    try:
        if set(venv.env_is_wrapped(Monitor)) == {True}:
            return True
    except (AttributeError, NotImplementedError):  # third-party VecEnvs often leave this out
        return False
    # Stable-Baselines3's own VecEnvs do not know that its Monitor is the counterpart of ours.
    core = vec_layers(venv)[-1]
    return (is_kind(core, DummyVecEnv) or is_kind(core, SubprocVecEnv)) and core.has_attr("get_episode_rewards")


def is_monitored(venv: Any) -> bool:
    """Whether a vector environment reports its episodes in `info["episode"]`, by Monitor or VecMonitor."""
    return is_vecenv_wrapped(venv, VecMonitor) or _has_monitors(venv)

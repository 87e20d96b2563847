"""Learning from stored transitions alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.data.collecting import CollectStats, VectorReplayBuffer
from canter.demonstrations import Demonstrations, as_demonstrations, to_replay_buffer
from canter.experiment.trainers.base import BaseTrainer
from canter.experiment.trainers.buffers import check_buffer, give_buffer, is_dataset, new_buffer
from canter.experiment.trainers.environments import empty_env
from canter.experiment.trainers.plan import Plan, offline_plan
from canter.training.callbacks import BaseCallback, is_silent
from canter.training.datasets import check_dataset
from canter.training.engine import Meter
from canter.training.loop import Iterate
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.resume import Folder
from canter.training.sealing import off_policy_is_sealed

STEPS_A_LOG = 1000
"""Gradient steps between rows of the model's own logger."""
_LENT = ("env", "n_envs", "_vec_normalize_env", "_normalization", "replay_buffer", "_last_obs", "_last_original_obs")
_SET_ON_DATA = ("n_steps", "gamma", "device", "progress_remaining", "_runtime", "_noise")
"""What a model sets on its buffer. Another model may learn from this one too."""
_NO_REWARDS = "Hindsight rewards come from an environment's compute_reward: give a test_collector."


class OfflineTrainer(BaseTrainer):
    """Updates an off-policy model from `buffer`, or else from its own replay buffer. See `BaseTrainer`.

    `buffer` is a replay buffer, or a dataset in any form that `canter.demonstrations.as_demonstrations` takes.

    The model needs no environment, and one that it has is not stepped. Its `num_timesteps` counts gradient steps, and
    so do its schedules, DQN's `target_update_interval`, callbacks and `checkpoint_every`.
    """

    _collects = False
    _read: tuple[Any, Demonstrations] | None = None
    """The dataset that was last given, and its contents, so that it is read once."""

    @property
    def env_step(self) -> int:
        """The number of transitions that have been drawn from the buffer."""
        if not self._has_begun:
            return 0
        size = self._data.size() * self._data.n_envs if self._plan.takes_all_data else self.policy.batch_size
        return int(self.policy.num_timesteps) * size

    def _make_plan(self) -> Plan:
        model = self.policy
        if not isinstance(model, OffPolicyAlgorithm):
            raise TypeError(f"{type(model).__name__} is not off-policy, so it cannot learn from stored transitions.")
        plan, given = offline_plan(self), model.replay_buffer if self.buffer is None else self.buffer
        if (dataset := self._dataset()) is not None:
            check_dataset(model, dataset)
            check_buffer(model, model.replay_buffer, plan.takes_all_data)
            if hasattr(model.replay_buffer, "set_env") and self._reward_env(model.replay_buffer) is None:
                raise ValueError(_NO_REWARDS)
            return plan
        is_vector = isinstance(given, VectorReplayBuffer)
        if (data := given.shared if is_vector else given) is None:
            data = model.replay_buffer  # whose options the copy will have
        check_buffer(model, data, plan.takes_all_data)
        if not (len(given) if is_vector else given.size()):
            raise ValueError("There is nothing to learn from: pass a replay buffer that holds transitions as buffer=.")
        if hasattr(data, "set_env") and self._reward_env(data) is None:
            raise ValueError(_NO_REWARDS)
        return plan

    def _dataset(self) -> Demonstrations | None:
        if not is_dataset(source := self.buffer):
            return None
        if self._read is None or self._read[0] is not source:
            self._read = source, as_demonstrations(source, self.policy.observation_space, self.policy.action_space)
        return self._read[1]

    def _checkpoints(self) -> tuple[Folder | None, int | None, dict[str, Any]]:
        folder, interval, arguments = super()._checkpoints()
        if folder is not None and (dataset := self._dataset()) is not None:
            arguments["the digest of the dataset"] = dataset.digest()
        return folder, interval, arguments

    def _reward_env(self, buffer: Any) -> Any:
        candidates = buffer.env, self.policy.env, getattr(self.test_collector, "env", None)
        return next((env for env in candidates if env is not None), None)

    def _prepare(self, reset_collectors: bool, empty_buffers: bool) -> None:
        """The data is no collector's, and is never emptied."""
        model = self.policy
        self._empty_env, self._data = empty_env(model), model.replay_buffer if self.buffer is None else self.buffer
        if (dataset := self._dataset()) is not None:
            self._data = to_replay_buffer(dataset, new_buffer(model, dataset.n_steps + 1, 1))
        elif isinstance(vector := self._data, VectorReplayBuffer):
            self._data = vector.shared
            if self._data is None:
                self._data = new_buffer(model, len(vector) + 1, 1)
                vector.copy_into(self._data)
        if hasattr(self._data, "set_env"):
            self._data.set_env(self._reward_env(self._data))

    @contextlib.contextmanager
    def _equipped(self) -> Iterator[None]:
        model, state = self.policy, vars(self.policy)
        own = {name: state.get(name) for name in _LENT}
        is_borrowed, data = self._data is not model.replay_buffer, vars(self._data)
        theirs = {name: data[name] for name in _SET_ON_DATA if is_borrowed and name in data}
        try:
            model._use_env(self._empty_env)
            state["n_envs"] = 1  # each step adds 1 to the count
            give_buffer(model, self._data)
            state["_last_obs"] = state["_last_original_obs"] = np.zeros(0)  # with none, episodes would be started
            yield
        finally:
            state.update(own)
            data.update(theirs)

    def _iteration(self) -> Iterate:
        return self._update_once

    def _update_once(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        model, engine, state = self.policy, self.policy._runtime, vars(self.policy)
        engine.renew_seal(off_policy_is_sealed, model, callback)
        state["num_timesteps"] += 1
        model._update_current_progress_remaining(state["num_timesteps"], state["_total_timesteps"])
        model._on_step()
        if state["num_timesteps"] % STEPS_A_LOG == 0:
            model.dump_logs()
        engine.timed(model.train)(gradient_steps=1, batch_size=model.batch_size)
        if model.signals is not None:
            model._warn_if_signals_unused()
        return is_silent(callback) or bool(callback.on_step())

    def _count_collection(self, meter: Meter, steps: int, seconds: float) -> CollectStats:
        return CollectStats.with_autogenerated_stats(returns=np.zeros(0), lens=np.zeros(0, int))

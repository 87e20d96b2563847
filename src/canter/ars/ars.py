"""Augmented Random Search (Mania, Guy and Recht 2018)."""

import copy
import functools
import warnings
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.ars.async_eval import AsyncEval, observation_statistics
from canter.ars.policies import ARSLinearPolicy, ARSPolicy
from canter.ars.trials import Episodes, Trials
from canter.data.collector import StepLocals, Variables
from canter.envs.faults import BadStepError
from canter.nets.policies import BasePolicy
from canter.ops.gradients import BadLossError
from canter.ops.schedules import FloatSchedule, Schedule, value_at
from canter.training.base import BaseAlgorithm
from canter.training.callbacks import BaseCallback, MaybeCallback, is_silent, lasting_locals
from canter.training.hyper import check_count
from canter.training.resume import Folder
from canter.training.sealing import only_draws

Self = TypeVar("Self", bound="ARS")


class _Stopped(Exception):
    """A callback has ended training before every candidate was tried."""


def search_step(deltas: Tensor, returns: Tensor, n_top: int, rate: float) -> tuple[Tensor, Tensor, Tensor]:
    """The change to the weights (algorithm 2, lines 6 and 7), its step size, and the deviation of the returns used.

    :param deltas: [direction, weight].
    :param returns: [2, direction], from going along each direction and against it.
    """
    best = returns.amax(0).argsort(descending=True, stable=True)[:n_top]
    kept = returns[:, best]
    spread = kept.std()
    size = rate / (len(best) * spread + 1e-6)
    return size * ((kept[0] - kept[1]) @ deltas[best]), size, spread


class ARS(BaseAlgorithm):
    """Plays episodes with the weights moved both ways along random directions, and steps towards the better returns.

    The arguments not listed here are `BaseAlgorithm`'s. Under `VecNormalize` this is the paper's version 2.

    :param n_delta: directions tried for each update.
    :param n_top: how many of the best an update uses; by default all.
    :param delta_std: how far along a direction the weights are moved. It may be a schedule.
    :param zero_policy: start with every weight at zero.
    :param alive_bonus_offset: added to each step's reward, to cancel a bonus for staying alive.
    :param n_eval_episodes: episodes for each candidate.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": ARSPolicy,
        "LinearPolicy": ARSLinearPolicy,
        "MultiInputPolicy": ARSPolicy,
    }
    _schedule_names: ClassVar[tuple[str, ...]] = ("delta_std_schedule",)
    _async_eval: AsyncEval | None = None
    _shown_weights: Tensor | None = None
    pop_size: int

    def __init__(
        self,
        policy: str | type[ARSPolicy],
        env: Any,
        n_delta: int = 8,
        n_top: int | None = None,
        learning_rate: float | Schedule = 0.02,
        delta_std: float | Schedule = 0.05,
        zero_policy: bool = True,
        alive_bonus_offset: float = 0,
        n_eval_episodes: int = 1,
        policy_kwargs: dict[str, Any] | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        seed: int | None = None,
        verbose: int = 0,
        device: torch.device | str = "cpu",
        _init_setup_model: bool = True,
        *,
        backend: replay.Backend | None = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            policy_kwargs,
            stats_window_size,
            tensorboard_log,
            verbose,
            device,
            support_multi_env=True,
            seed=seed,
            supported_action_spaces=(spaces.Box, spaces.Discrete),
            backend=backend,
        )
        self.n_delta = n_delta
        if n_top is not None and check_count("n_top", n_top) > n_delta:
            warnings.warn(f"n_top = {n_top} > n_delta = {n_delta}, so all {n_delta} directions are used.", stacklevel=3)
        self.n_top = min(n_top or n_delta, n_delta)
        self.delta_std = delta_std
        self.zero_policy = zero_policy
        self.alive_bonus_offset = alive_bonus_offset
        self.n_eval_episodes = check_count("n_eval_episodes", n_eval_episodes)
        self.processes, self.old_count = None, 0  # sb3-contrib's models have these
        if _init_setup_model:
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "n_delta":
            self.pop_size = 2 * check_count(name, value)
        super().__setattr__(name, value)

    @property
    def delta_std(self) -> Any:
        """Another name for `delta_std_schedule`."""
        return self.delta_std_schedule

    @delta_std.setter
    def delta_std(self, value: float | Schedule) -> None:
        self.delta_std_schedule = FloatSchedule(value)

    @property
    def weights(self) -> Tensor:
        """The policy's parameters as one vector. Assigning sets them, and an edit in place does by the next update."""
        if self._shown_weights is not None and self._shown_weights._version:
            self.policy.load_from_vector(self._shown_weights)
        self._shown_weights = torch.as_tensor(self.policy.parameters_to_vector(), device=self.device)
        return self._shown_weights

    @weights.setter
    def weights(self, vector: Tensor | np.ndarray) -> None:
        self.policy.load_from_vector(vector)
        self._shown_weights = None

    def _setup_model(self) -> None:
        self._begin_setup()
        vars(self).pop("weights", None)  # sb3-contrib's files have them twice
        self.policy = self.policy_class(self.observation_space, self.action_space, **self.policy_kwargs)
        self._place_policy()
        self.n_params, self.pop_size = len(self.weights), 2 * self.n_delta
        if self.zero_policy:
            self.weights = torch.zeros(self.n_params)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_async_eval", "_shown_weights"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy"], []

    def evaluate_candidates(
        self, candidate_weights: Tensor, callback: BaseCallback, async_eval: AsyncEval | None
    ) -> Tensor:
        """The total return of each row of weights, with `alive_bonus_offset`. Its episodes fill `ep_info_buffer`."""
        callback.on_rollout_start()
        if async_eval is None:
            played = self._play(candidate_weights, callback)
        else:
            played = self._play_in_workers(candidate_weights, callback, async_eval)
        self.ep_info_buffer = [{"r": r, "l": length} for episodes in played for r, length in zip(*episodes)]
        if len(played) < len(candidate_weights):
            raise _Stopped
        callback.on_rollout_end()
        totals = [sum(returns) + self.alive_bonus_offset * sum(lengths) for returns, lengths in played]
        return torch.tensor(totals, dtype=torch.float32, device=self.device)

    def _play(self, candidates: Tensor, callback: BaseCallback) -> list[Episodes]:
        observer = None if is_silent(callback) else functools.partial(_show, callback, lasting_locals(callback))
        episodes = check_count("n_eval_episodes", self.n_eval_episodes)
        watching = observer, only_draws(callback)
        trials = Trials(self.policy, self.env, episodes, vars(self), *watching, check_finite=self.check_finite)
        return trials.run(candidates)

    def _play_in_workers(self, candidates: Tensor, callback: BaseCallback, workers: AsyncEval) -> list[Episodes]:
        statistics = observation_statistics(self.env)
        if statistics is not None:
            workers.sync_obs_rms(statistics)
        workers.send_jobs(candidates, len(candidates), **{} if self.check_finite else {"check_finite": False})
        try:
            played = [episodes for _, episodes in sorted(workers.get_results())]
        except BadStepError as error:  # a worker counts only its own steps
            error.when, error.step = "in an AsyncEval worker, after", self.num_timesteps
            raise
        seen = workers.get_obs_rms()
        if statistics is None and any(seen):
            warnings.warn("AsyncEval's environments normalise observations, and the model's does not.", stacklevel=2)
        elif statistics is not None and self._vec_normalize_env.training:  # type: ignore[union-attr]
            _pool(statistics, seen)

        end, stride = self.num_timesteps + sum(sum(lengths) for _, lengths in played), len(workers.remotes)
        while not is_silent(callback) and self.num_timesteps < end:  # as if each worker were one environment
            self.num_timesteps = min(self.num_timesteps + stride, end)
            if not _goes_on(callback):
                return []
        self.num_timesteps = end
        return played

    def _do_one_update(self, callback: BaseCallback, async_eval: AsyncEval | None) -> None:
        progress, weights = self._current_progress_remaining, self.weights
        reach, rate = value_at(self.delta_std_schedule, progress), self.lr_schedule(progress)
        with replay.supplying(self._runtime.noise):
            deltas = replay.draw("normal", (self.n_delta, len(weights)), like=weights)
        candidates = weights + reach * torch.cat([deltas, -deltas])
        returns = self.evaluate_candidates(candidates, callback, async_eval).to(deltas.dtype)
        if not returns.isfinite().all():
            raise BadLossError(
                f"An episode before step {self.num_timesteps:,} had a return that is not finite. The weights are "
                "untouched; check the environment with canter.common.env_checker.check_env."
            )
        n_top = len(deltas) if self.n_top is None else check_count("n_top", self.n_top)
        change, size, spread = search_step(deltas, returns.view(2, -1), n_top, rate)
        if not (change.isfinite().all() and spread.isfinite()):
            raise BadLossError(
                f"The search step is not finite in the update at step {self.num_timesteps:,}. It has not reached the "
                "weights; scale the rewards, and look at the learning rate."
            )
        self.weights = self.weights + change

        record = self.logger.record
        record("train/iterations", self._n_updates, exclude="tensorboard")
        for name, value in (("delta_std", reach), ("learning_rate", rate), ("step_size", size.item())):
            record(f"train/{name}", value)
        record("rollout/return_std", spread.item())
        self._n_updates += 1

    def _iterate(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        try:
            self._do_one_update(callback, self._async_eval)
        except _Stopped:
            return False
        if log_interval and self._n_updates % log_interval == 0:
            self.dump_logs()
        return True

    def learn(  # type: ignore[override]
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "ARS",
        reset_num_timesteps: bool = True,
        async_eval: AsyncEval | None = None,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        """As `BaseAlgorithm.learn`. With `async_eval` its workers play the episodes, and are closed at the end."""
        self._async_eval = async_eval
        try:
            usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
            return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
        finally:
            del self._async_eval
            if async_eval is not None:
                async_eval.close()


def _show(callback: BaseCallback, lasting: Variables | None, step: Variables) -> bool:
    if lasting is not None:
        callback.update_locals(StepLocals(step, lasting))
    return _goes_on(callback)


def _goes_on(callback: BaseCallback) -> bool:
    """sb3-contrib never reads the answer, so callbacks that were written for it may give none."""
    answer = callback.on_step()
    return answer is None or bool(answer)


def _pool(statistics: Any, grown: list[Any]) -> None:
    """Adds to `statistics` what each of its copies has seen since it was made."""
    if isinstance(statistics, dict):
        for key, part in statistics.items():
            _pool(part, [each[key] for each in grown])
        return
    shared = copy.deepcopy(statistics)
    for each in grown:
        statistics.combine(each)
        statistics.update_from_moments(shared.mean, shared.var, -shared.count)
    statistics.var = np.maximum(statistics.var, 0)  # taking away can round a constant's variance below zero

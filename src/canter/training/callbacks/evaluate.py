"""Evaluation at intervals during training."""

import math
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from canter.distributed import rank
from canter.distributed.group import open_group
from canter.envs.normalize import sync_envs_normalization
from canter.store.atomic import atomic_write
from canter.training.callbacks.base import EventCallback, Locals
from canter.training.callbacks.resume import capture_evaluation, restore_evaluation
from canter.training.evaluation import as_evaluation_env, evaluate_policy, find_normalizers


class EvalCallback(EventCallback):
    """Evaluates the model on a separate environment, logs the result and keeps the best model.

    A `VecNormalize` around `eval_env` takes the training statistics before each evaluation and holds them still.

    Args:
        eval_env: A Gymnasium environment or a `VecEnv`, wrapped as the training environment is.
        callback_on_new_best: Stepped when the mean return is the best so far.
        callback_after_eval: Stepped after every evaluation.
        n_eval_episodes: Episodes in each evaluation.
        eval_freq: Calls between evaluations; 0 for none. A call covers one step of every training environment.
        log_path: A folder for `evaluations.npz`, which holds every episode's return and length.
        best_model_save_path: A folder for `best_model.zip`.
        deterministic: Take the likeliest action instead of sampling.
        render: Render each step.
        verbose: At 1, each result is printed.
        warn: Warn if `eval_env` has no `Monitor`.
    """

    _reads_locals = False

    def __init__(
        self,
        eval_env: Any,
        callback_on_new_best: Any = None,
        callback_after_eval: Any = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10000,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
    ) -> None:
        super().__init__(callback_after_eval, 0 if rank() else verbose)
        self.callback_on_new_best = self._adopt(callback_on_new_best)
        self.eval_env = as_evaluation_env(eval_env)
        self.n_eval_episodes = n_eval_episodes
        self.eval_freq = eval_freq
        self.log_path = None if log_path is None else os.path.join(log_path, "evaluations")
        self.best_model_save_path = best_model_save_path
        self.deterministic = deterministic
        self.render = render
        self.warn = warn
        self.best_mean_reward = -math.inf
        self.last_mean_reward = -math.inf
        self.evaluations_timesteps: list[int] = []
        self.evaluations_results: list[list[float]] = []
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[bool]] = []
        self._is_success_buffer: list[bool] = []

    def update_child_locals(self, locals_: Locals) -> None:
        super().update_child_locals(locals_)
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.update_locals(locals_)

    def _child_callbacks(self) -> Sequence[Any]:
        return [child for child in (self.callback_on_new_best, self.callback) if child is not None]

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_evaluation(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_evaluation(self, state, folder)

    def _init_callback(self) -> None:
        if bool(find_normalizers(self.training_env)) != bool(find_normalizers(self.eval_env)):
            warnings.warn(
                "Training and eval env are not of the same type: only one of them is wrapped in VecNormalize.",
                stacklevel=2,
            )
        for folder in (self.best_model_save_path, os.path.dirname(self.log_path or "")):
            if folder:
                os.makedirs(folder, exist_ok=True)

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        sync_envs_normalization(self.training_env, self.eval_env)
        group, occasion = open_group(), f"an evaluation at step {self.num_timesteps}"
        outcome = self._outcome() if group is None else group.first_ranks(occasion, self._outcome)
        returns, lengths, self._is_success_buffer = outcome
        self.last_mean_reward = float(np.mean(returns))
        if self.log_path is not None:
            self._save_history(returns, lengths)
        self._report(returns, lengths)

        go_on = self._on_new_best() if self.last_mean_reward > self.best_mean_reward else True
        return go_on and self._on_event()

    def _outcome(self) -> tuple[list[float], list[int], list[bool]]:
        self._is_success_buffer = []
        return *self._evaluate(), self._is_success_buffer

    def _evaluate(self) -> tuple[list[float], list[int]]:
        """Play one evaluation, and give each episode's return and length."""
        return evaluate_policy(
            self.model,
            self.eval_env,
            self.n_eval_episodes,
            self.deterministic,
            self.render,
            self._log_success_callback,
            return_episode_rewards=True,
            warn=self.warn,
        )

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        if locals_["done"] and (success := locals_["info"].get("is_success")) is not None:
            self._is_success_buffer.append(success)

    def _save_history(self, returns: list[float], lengths: list[int]) -> None:
        self.evaluations_timesteps.append(self.num_timesteps)
        self.evaluations_results.append(returns)
        self.evaluations_length.append(lengths)
        if self._is_success_buffer:
            self.evaluations_successes.append(self._is_success_buffer)
        arrays: dict[str, Any] = {
            "timesteps": self.evaluations_timesteps,
            "results": _rectangle(self.evaluations_results),
            "ep_lengths": _rectangle(self.evaluations_length),
        }
        if self.evaluations_successes:
            arrays["successes"] = _rectangle(self.evaluations_successes)
        if rank() == 0:
            with atomic_write(f"{self.log_path}.npz") as file:
                np.savez(file, **arrays)

    def _report(self, returns: list[float], lengths: list[int]) -> None:
        mean_length = float(np.mean(lengths))
        lines = [
            f"Eval num_timesteps={self.num_timesteps}, "
            f"episode_reward={self.last_mean_reward:.2f} +/- {np.std(returns):.2f}",
            f"Episode length: {mean_length:.2f} +/- {np.std(lengths):.2f}",
        ]
        self.logger.record("eval/mean_reward", self.last_mean_reward)
        self.logger.record("eval/mean_ep_length", mean_length)
        if self._is_success_buffer:
            rate = float(np.mean(self._is_success_buffer))
            lines.append(f"Success rate: {rate:.2%}")
            self.logger.record("eval/success_rate", rate)
        if self.verbose >= 1:
            print("\n".join(lines))
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _on_new_best(self) -> bool:
        if self.verbose >= 1:
            print("New best mean reward!")
        if self.best_model_save_path is not None:
            self.model.save(os.path.join(self.best_model_save_path, "best_model"))
        self.best_mean_reward = self.last_mean_reward
        return True if self.callback_on_new_best is None else self.callback_on_new_best.on_step()


def _rectangle(rows: Sequence[Sequence[Any]]) -> np.ndarray:
    """`rows` as one array. Short ones, as when only some episodes report success, are filled out with NaN."""
    width = max(map(len, rows))
    return np.array([[*row, *[math.nan] * (width - len(row))] for row in rows])

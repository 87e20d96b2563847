"""Callbacks that end training early."""

import math

import numpy as np

from canter.training.callbacks.base import BaseCallback


class StopTrainingOnRewardThreshold(BaseCallback):
    """Stops once the best mean return reaches `reward_threshold`. Give it to an `EvalCallback`."""

    _reads_locals = False

    def __init__(self, reward_threshold: float, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.reward_threshold = reward_threshold

    def _on_step(self) -> bool:
        best = _best_mean_reward(self)
        if best < self.reward_threshold:
            return True
        if self.verbose >= 1:
            print(f"Stopping training: the mean reward {best:.2f} has reached the threshold {self.reward_threshold}")
        return False


class StopTrainingOnNoModelImprovement(BaseCallback):
    """Stops when evaluations no longer find a better model. Give it to an `EvalCallback` as `callback_after_eval`.

    Args:
        max_no_improvement_evals: How many evaluations in a row may fail to improve; the next such one stops training.
        min_evals: How many evaluations pass before counting begins.
        verbose: At 1, the reason for stopping is printed.
    """

    _reads_locals = False

    def __init__(self, max_no_improvement_evals: int, min_evals: int = 0, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_no_improvement_evals = max_no_improvement_evals
        self.min_evals = min_evals
        self.last_best_mean_reward = -math.inf
        self.no_improvement_evals = 0

    def _on_step(self) -> bool:
        previous, self.last_best_mean_reward = self.last_best_mean_reward, _best_mean_reward(self)
        if self.n_calls <= self.min_evals:
            return True
        self.no_improvement_evals = 0 if self.last_best_mean_reward > previous else self.no_improvement_evals + 1
        if self.no_improvement_evals <= self.max_no_improvement_evals:
            return True
        if self.verbose >= 1:
            print(f"Stopping training: no new best model in the last {self.no_improvement_evals} evaluations")
        return False


class StopTrainingOnMaxEpisodes(BaseCallback):
    """Stops once the environments have together finished `max_episodes` times their number of episodes."""

    def __init__(self, max_episodes: int, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.max_episodes = max_episodes
        self._total_max_episodes = max_episodes
        self.n_episodes = 0

    def _init_callback(self) -> None:
        self._total_max_episodes = self.training_env.num_envs * self.max_episodes

    def _on_step(self) -> bool:
        try:
            dones = self.locals["dones"]
        except KeyError:
            raise AssertionError("`dones` is missing: call callback.update_locals(locals()) before on_step()") from None
        self.n_episodes += int(np.count_nonzero(dones))
        if self.n_episodes < self._total_max_episodes:
            return True
        if self.verbose >= 1:
            print(
                f"Stopping training after {self.num_timesteps} steps: {self.n_episodes} episodes in "
                f"{self.training_env.num_envs} environment(s) reach max_episodes={self.max_episodes}"
            )
        return False


def _best_mean_reward(callback: BaseCallback) -> float:
    if not hasattr(callback.parent, "best_mean_reward"):
        raise AssertionError(
            f"{type(callback).__name__} must be used with an EvalCallback, "
            "as its callback_on_new_best or callback_after_eval."
        )
    return callback.parent.best_mean_reward

"""Evaluation that is told whether to use action masks. The plain kind follows the model's `use_masking`."""

from typing import Any

from canter.training import evaluation
from canter.training.callbacks import EvalCallback


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: evaluation.StepObserver | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    use_masking: bool = True,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """`canter.common.evaluation.evaluate_policy`, with masks unless `use_masking` is false."""
    options = n_eval_episodes, deterministic, render, callback, reward_threshold, return_episode_rewards, warn
    return evaluation.evaluate_policy(model, env, *options, use_masking=use_masking)


class MaskableEvalCallback(EvalCallback):
    """`EvalCallback`, with masks unless `use_masking` is false."""

    _reads_locals = False

    def __init__(self, *args: Any, use_masking: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.use_masking = use_masking

    def _evaluate(self) -> Any:
        options = self.n_eval_episodes, self.deterministic, self.render, self._log_success_callback
        return evaluate_policy(self.model, self.eval_env, *options, None, True, self.warn, self.use_masking)

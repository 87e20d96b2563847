"""Evaluating a run on test environments as it trains, and keeping its best model."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.envs.normalize import sync_envs_normalization
from canter.experiment.errors import described
from canter.experiment.folder import Run
from canter.experiment.seeds import count_test_envs, first_test_seed
from canter.experiment.settings import Settings
from canter.experiment.training import make_test_envs
from canter.experiment.wrapping import time_limit_of
from canter.training.evaluation import evaluate_policy
from canter.training.interludes import Interlude

_MOST_EVALUATIONS = 20
_TRAINING_TO_TEST = 10
"""By default, the least ratio of their steps. It gives the RL Zoo's interval of 25,000 steps on CartPole."""
_SHORTEST_CUT, _LONGEST_CUT = 1000, 30_000
"""For an environment with no time limit. An Atari game ends by itself after 27,000 steps."""
_KEYS = {"mean": "eval/mean_reward", "std": "eval/std_reward", "length": "eval/mean_ep_length"}
_KEYS |= {"success_rate": "eval/success_rate", "cut_short": "eval/cut_short"}


class Evaluation(NamedTuple):
    step: int
    mean: float
    std: float
    length: float
    success_rate: float | None = None
    cut_short: int | None = None
    """How many episodes were ended for want of a time limit."""
    returns: tuple[float, ...] = ()
    """Each episode's. The log does not keep them."""


def logged_evaluation(step: int, values: Mapping[str, Any]) -> Evaluation | None:
    """The one in a row of a run's log, if it has one."""
    found = {name: values[key] for name, key in _KEYS.items() if key in values}
    return Evaluation(step, **found) if found.keys() >= {"mean", "std", "length"} else None


def default_interval(settings: Settings) -> int:
    """Steps between evaluations that keep them cheap beside training."""
    cost = settings.eval_episodes * (time_limit_of(settings) or _SHORTEST_CUT)
    return max(_TRAINING_TO_TEST * cost, -(-settings.steps // _MOST_EVALUATIONS))


def _added_limit(settings: Settings, episodes: int) -> int | None:
    """A poor policy may never end an episode that has no time limit."""
    if time_limit_of(settings):
        return None
    between = min(settings.eval_every or settings.steps, settings.steps)
    return min(max(between // (2 * episodes), _SHORTEST_CUT), _LONGEST_CUT)


def evaluate_on_test_envs(model: Any, settings: Settings, *, trust: bool = False) -> Evaluation:
    """Plays deterministically, in new environments whose seeds follow those of training.

    So every evaluation of a run begins its episodes alike, and none depends on the one before or needs a checkpoint.
    """
    episodes = settings.eval_episodes
    limit, seed = _added_limit(settings, episodes), first_test_seed(settings.seed, settings.n_envs)
    ends: list[dict[str, Any]] = []

    def note_end(step: dict[str, Any], _: Any) -> None:
        if step["done"] and "episode" in step["info"]:
            ends.append(step["info"])

    envs = make_test_envs(settings, count_test_envs(settings), seed, max_steps=limit, trust=trust)
    with contextlib.closing(envs):
        sync_envs_normalization(model.env, envs)
        returns, lengths = evaluate_policy(model, envs, episodes, callback=note_end, return_episode_rewards=True)
    successes = [float(info["is_success"]) for info in ends if info.get("is_success") is not None]
    return Evaluation(
        model.num_timesteps,
        float(np.mean(returns)),
        float(np.std(returns)),
        float(np.mean(lengths)),
        float(np.mean(successes)) if successes else None,
        None if limit is None else sum(bool(info.get("TimeLimit.truncated")) for info in ends),
        tuple(returns),
    )


class Evaluating(Interlude):
    """A checkpoint keeps its `best_model.zip` as it does an `EvalCallback`'s, whose three attributes it has."""

    _not_state = ("_run", "_is_trusted")
    """Not `_trust`, which a checkpoint would take for an option that must stay the same."""
    eval_env: None
    log_path: None

    def __init__(self, run: Run, trust: bool) -> None:
        super().__init__(run.settings.eval_every)
        self._run, self._is_trusted = run, trust
        self.eval_env, self.log_path, self.best_model_save_path = None, None, run.folder
        self.best_mean = -math.inf

    def conclude(self) -> None:
        """The evaluation at the end of training, unless there has just been one."""
        if not self.n_calls or self.num_timesteps != self.model.num_timesteps:
            self.on_interlude()

    def _on_interlude(self) -> None:
        try:
            result = evaluate_on_test_envs(self.model, self._run.settings, trust=self._is_trusted)
        except Exception as error:  # as when only one copy of an environment can exist
            fault = f"{type(error).__name__}: {described(error)}"
            warnings.warn(f"An evaluation failed, and is left out ({fault}). --eval-every 0 tries none.", stacklevel=2)
            return
        if result.mean > self.best_mean:
            self.model.save(self._run.best_model_file)
            self.best_mean = result.mean
        for name, key in _KEYS.items():
            if (value := getattr(result, name)) is not None:
                self.logger.record(key, value)
        if result.step < self._run.settings.steps:  # the last goes into the run's last row
            self.logger.record("time/total_timesteps", result.step, exclude="tensorboard")
            self.logger.dump(result.step)

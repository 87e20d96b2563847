"""Test episodes, played on the scale that the model was trained on."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from canter.data.collecting.fitting import wants_masks
from canter.data.collecting.modes import policy_within_training_step
from canter.data.collecting.stats import CollectStats, SequenceSummaryStats
from canter.envs.normalize import sync_envs_normalization
from canter.training.evaluation import find_normalizers, statistics_frozen

RewardMetric = Callable[[np.ndarray], np.ndarray]


def test_episode(
    collector: Any,
    test_fn: Callable[[int, Any], Any] | None,
    epoch: int,
    n_episode: int,
    logger: Any = None,
    global_step: int | None = None,
    reward_metric: RewardMetric | None = None,
) -> CollectStats:
    """Resets the collector, calls `test_fn(epoch, global_step)`, and plays `n_episode` episodes without exploring.

    A `VecNormalize` in the collector's environment first takes the statistics of the model's, and holds them still.

    :param logger: gets the result at `global_step`, if both are given.
    :param reward_metric: turns the episodes' returns into the scores that are reported in their place.
    """
    source = training_scale(collector.policy, collector.env)
    if source is not None:
        sync_envs_normalization(source, collector.env)
    model = collector.policy
    with statistics_frozen(collector.env), policy_within_training_step(model, enabled=False), _rate_kept(model):
        collector.reset(reset_stats=False)
        if test_fn is not None:
            test_fn(epoch, global_step)
        result = scored(collector.collect(n_episode=n_episode), reward_metric)
    if logger is not None and global_step is not None:
        logger.log_test_data(asdict(result), global_step)
    return result


test_episode.__test__ = False  # type: ignore[attr-defined]  # or pytest runs it wherever it is imported


@contextlib.contextmanager
def _rate_kept(model: Any) -> Iterator[None]:
    """An `exploration_rate` that is assigned for a test ends with it. A new schedule, as from `set_eps`, stays."""
    schedule, rate = getattr(model, "exploration_schedule", None), getattr(model, "exploration_rate", None)
    try:
        yield
    finally:
        if schedule is not None and model.exploration_schedule is schedule:
            model.exploration_rate = rate


def give_model(collector: Any, model: Any) -> None:
    """A collector of the bare policy would test without the model's statistics, masks and exploration noise."""
    if collector.policy is model.policy:
        if getattr(collector, "use_masking", None) == wants_masks(model.policy):
            collector.use_masking = wants_masks(model)
        collector.policy = model


def training_scale(model: Any, test_env: Any) -> Any:
    """What holds the statistics that `test_env` needs, or None if it needs none. Raises if it cannot take them."""
    env = getattr(model, "env", None)
    source = env if find_normalizers(env) else getattr(model, "normalization", None)
    theirs, ours = find_normalizers(test_env), find_normalizers(source)
    if not ours or (not theirs and not any(layer.norm_obs for layer in ours)):
        return None
    if [bool(layer.norm_obs) for layer in theirs] != [bool(layer.norm_obs) for layer in ours]:
        raise ValueError(
            "The test environment does not scale observations as the training one does. Wrap it in a VecNormalize "
            "with the same settings: it is given the training statistics before each test."
        )
    return source if set(map(id, ours)) != set(map(id, theirs)) else None


def scored(stats: CollectStats, reward_metric: RewardMetric | None) -> CollectStats:
    if reward_metric is not None and stats.n_collected_episodes:
        scores = np.asarray(reward_metric(stats.returns))
        if scores.shape != (len(stats.returns),):
            raise ValueError(
                f"reward_metric must give one number for each of {len(stats.returns)} episodes, "
                f"not an array of shape {scores.shape}."
            )
        stats.returns, stats.returns_stat = scores, SequenceSummaryStats.from_sequence(scores)
    return stats

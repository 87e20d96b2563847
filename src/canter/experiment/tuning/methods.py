"""Optuna's samplers and pruners, by name. Optuna is loaded only when one is made."""

import copy
import warnings
from typing import Any

from canter.experiment.errors import RunError, shown, suggestion

SAMPLERS = ("tpe", "random")
PRUNERS = ("median", "halving", "none")


def method_name(kind: str, typed: str, names: tuple[str, ...]) -> str:
    if (name := typed.strip().lower()) not in names:
        raise RunError(f"There is no {kind} {shown(typed)}. {suggestion(typed, names)}")
    return name


def make_sampler(name: str, seed: int, trial: int) -> Any:
    """A sampler for one trial. Nothing is carried between trials, so a resumed search draws as an unbroken one does."""
    import numpy as np
    import optuna

    own_seed = int(np.random.SeedSequence([seed, trial]).generate_state(1)[0])
    if name == "random":
        return optuna.samplers.RandomSampler(own_seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # Without groups, the base trial's lack of a parameter would have that one modelled apart from all others.
        return optuna.samplers.TPESampler(seed=own_seed, multivariate=True, group=True, constant_liar=True)


def make_pruner(name: str, steps: int, evaluate_every: int) -> Any:
    import optuna

    class LatestMedianPruner(optuna.pruners.MedianPruner):
        """Optuna's holds a trial's best score so far against the others' present ones, which may be over more seeds."""

        def prune(self, study: Any, trial: Any) -> bool:
            latest = copy.copy(trial)
            latest.intermediate_values = {trial.last_step: trial.intermediate_values[trial.last_step]}
            return super().prune(study, latest)

    if name == "median":
        return LatestMedianPruner(n_startup_trials=5, n_warmup_steps=steps // 3, n_min_trials=3)
    if name == "halving":
        return optuna.pruners.SuccessiveHalvingPruner(min_resource=evaluate_every, reduction_factor=3)
    return optuna.pruners.NopPruner()

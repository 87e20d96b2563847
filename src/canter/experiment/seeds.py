"""Seeds that keep runs apart.

A run with seed s seeds its training environments with s, s + 1 and so on, and its test environments with the numbers
that follow. So runs with the seeds 0 and 1 would meet the same episodes, and are spaced more widely than that.
"""

import secrets

from canter.experiment.errors import RunError
from canter.experiment.settings import Settings
from canter.experiment.values import LARGEST_SEED

_SPACING = 1000
"""The same for most runs, so that two settings are tried on the same seeds."""


def drawn_seed() -> int:
    return secrets.randbelow(1_000_000)


def first_test_seed(seed: int, n_train_envs: int) -> int:
    return seed + n_train_envs


def count_test_envs(settings: Settings) -> int:
    """Episodes are played side by side, but in no more environments than the run trains in."""
    return min(settings.eval_episodes, settings.n_envs)


def spaced_seeds(first: int, count: int, n_envs: int) -> list[int]:
    """The seeds of `count` runs that have `n_envs` environments each, in training and test together."""
    spacing = -(-n_envs // _SPACING) * _SPACING
    if first + (count - 1) * spacing + n_envs - 1 > LARGEST_SEED:
        raise RunError(f"{count:,} runs from seed {first} would pass the largest seed, {LARGEST_SEED}. Start lower.")
    return list(range(first, first + count * spacing, spacing))


def seeds_for(settings: Settings, count: int) -> list[int]:
    """Those of `count` runs, of which `settings` has the first."""
    return spaced_seeds(settings.seed, count, settings.n_envs + count_test_envs(settings))

"""Which seed each part of an experiment gets, so that no two environments and no two runs of a collection share one."""

import itertools
import warnings
from typing import NamedTuple

from canter.experiment.errors import RunError
from canter.experiment.seeds import first_test_seed, spaced_seeds
from canter.experiment.values import LARGEST_SEED


class EnvSeeds(NamedTuple):
    """A seed for each environment."""

    train: range
    test: range

    @classmethod
    def of(cls, train_seed: int, test_seed: int | None, n_train: int, n_test: int) -> "EnvSeeds":
        """Test seeds follow the training ones, unless they are given and are clear of those."""
        train = range(train_seed, train_seed + n_train)
        following = first_test_seed(train_seed, n_train)
        if test_seed is not None and overlap(train, range(test_seed, test_seed + n_test)):
            warnings.warn(
                f"The training environments have the seeds {train[0]} to {train[-1]}, so with test_seed={test_seed} "
                f"a test would replay episodes from training. The test seeds start from {following} instead.",
                stacklevel=2,
            )
            test_seed = None
        first = following if test_seed is None else test_seed
        seeds = cls(train, range(first, first + n_test))
        if seeds.watch > LARGEST_SEED:
            raise RunError(f"The environments' seeds would pass the largest, {LARGEST_SEED}. Start lower.")
        return seeds

    @property
    def watch(self) -> int:
        return max(self.train.stop, self.test.stop)

    def blocks(self, offset: int = 0) -> list[range]:
        blocks = self.train, self.test, range(self.watch, self.watch + 1)
        return [range(block.start + offset, block.stop + offset) for block in blocks]


def overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def run_offsets(seeds: EnvSeeds, model_seed: int, count: int) -> list[int]:
    """What to add to every seed in each of `count` runs: as `--seeds` spaces runs, or more where those collide."""
    highest, width = max(seeds.watch, model_seed), sum(map(len, seeds.blocks()))
    while True:
        offsets = [seed - highest for seed in spaced_seeds(highest, count, width)]
        blocks = sorted((block for offset in offsets for block in seeds.blocks(offset)), key=lambda block: block.start)
        if not any(itertools.starmap(overlap, itertools.pairwise(blocks))):
            return offsets
        width = offsets[1] + 1

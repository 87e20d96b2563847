"""The values of environment parameters. A seed of -1 has yet to be derived from the run's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constant:
    value: float = 0.0
    seed: int = -1


@dataclass(frozen=True)
class Uniform:
    min_value: float = 0.0
    max_value: float = 1.0
    seed: int = -1


@dataclass(frozen=True)
class Gaussian:
    mean: float = 1.0
    st_dev: float = 1.0
    seed: int = -1


@dataclass(frozen=True)
class MultiRangeUniform:
    """Each interval is as likely as it is long."""

    intervals: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    seed: int = -1


Sampler = Constant | Uniform | Gaussian | MultiRangeUniform

"""Making an experiment's training and test environments."""

import contextlib
import copy
import enum
import functools
import multiprocessing
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym

from canter.envs.adapt import as_vec_env, is_vec_env
from canter.envs.atari.games import register_games
from canter.envs.base import VecEnv
from canter.envs.dummy import DummyVecEnv
from canter.envs.make import make_vec_env, with_registration
from canter.envs.subproc import SubprocVecEnv
from canter.experiment.builders.parts import NotSupportedError, Part
from canter.experiment.builders.seeding import EnvSeeds
from canter.experiment.errors import RunError, suggestion
from canter.experiment.values import as_seed


class EnvMode(enum.Enum):
    TRAIN = "train"
    TEST = "test"
    WATCH = "watch"


class VectorEnvType(enum.Enum):
    """`DummyVecEnv`, or `SubprocVecEnv`, which always shares memory. The last two fork where that is possible."""

    DUMMY = "dummy"
    SUBPROC = "subproc"
    SUBPROC_SHARED_MEM_DEFAULT_CONTEXT = "shmem"
    RAY = "ray"
    SUBPROC_SHARED_MEM_FORK_CONTEXT = "shmem_fork"
    SUBPROC_SHARED_MEM_AUTO = "subproc_shared_mem_auto"

    @classmethod
    def _missing_(cls, value: object) -> "VectorEnvType":
        choices = {word: member for member in cls for word in (member.value, member.name.lower())}
        if (word := str(getattr(value, "value", value)).strip().lower()) not in choices:
            raise RunError(f"There is no venv_type {value!r}. {suggestion(word, [member.value for member in cls])}")
        return choices[word]

    def create_venv(self, factories: Sequence[Callable[[], gym.Env]]) -> VecEnv:
        if self is VectorEnvType.RAY:
            raise NotSupportedError.of("venv_type", "ray", 'Use SUBPROC; the launcher "ray" spreads whole runs.')
        if self is VectorEnvType.DUMMY:
            return DummyVecEnv(list(factories))
        forks = self in (VectorEnvType.SUBPROC_SHARED_MEM_FORK_CONTEXT, VectorEnvType.SUBPROC_SHARED_MEM_AUTO)
        return SubprocVecEnv(factories, "fork" if forks and "fork" in multiprocessing.get_all_start_methods() else None)


@dataclass
class Environments:
    train_envs: VecEnv
    test_envs: VecEnv
    watch_env: VecEnv | None = None

    @property
    def spec(self) -> Any:
        """What Gymnasium's registry has on the training environment, or None."""
        return self.train_envs.get_attr("spec", [0])[0]

    def get_observation_space(self) -> gym.Space:
        return self.train_envs.observation_space

    def get_action_space(self) -> gym.Space:
        return self.train_envs.action_space

    def seed(self, seeds: EnvSeeds) -> None:
        """For the next reset."""
        for envs, block in zip((self.train_envs, self.test_envs, self.watch_env), seeds.blocks()):
            if envs is not None:
                envs.seed(block.start)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for envs in (self.train_envs, self.test_envs, self.watch_env):
                if envs is not None:
                    closing.callback(envs.close)


class EnvFactory(Part, ABC):
    """Subclass this and write `create_env`. Extend `create_venv` to add wrappers around the whole vector.

    :param train_seed: that of the first training environment; by default the `SamplingConfig`'s.
    :param test_seed: that of the first test environment; by default the one after the last training seed.
    """

    venv_type = VectorEnvType.DUMMY
    train_seed: int | None = None
    test_seed: int | None = None
    _monitor_dir: Path | None = None

    def __init__(
        self,
        venv_type: VectorEnvType | str = VectorEnvType.DUMMY,
        *,
        train_seed: int | None = None,
        test_seed: int | None = None,
    ) -> None:
        self.venv_type = VectorEnvType(venv_type)
        self.train_seed = None if train_seed is None else as_seed("train_seed", train_seed)
        self.test_seed = None if test_seed is None else as_seed("test_seed", test_seed)

    @abstractmethod
    def create_env(self, mode: EnvMode) -> gym.Env:
        """One new environment, which need not be seeded."""

    def create_venv(self, num_envs: int, mode: EnvMode) -> VecEnv:
        """That many environments, each in a `Monitor`. One that is to be watched stays in this process."""
        kind = VectorEnvType.DUMMY if mode is EnvMode.WATCH else VectorEnvType(self.venv_type)
        return make_vec_env(
            self._maker(mode),
            num_envs,
            {EnvMode.TRAIN: self.train_seed, EnvMode.TEST: self.test_seed}.get(mode),
            monitor_dir=self._monitor_dir if mode is EnvMode.TRAIN else None,
            vec_env_cls=kind.create_venv,
        )

    def _maker(self, mode: EnvMode) -> Callable[[], gym.Env]:
        return functools.partial(self.create_env, mode)

    def create_envs(self, num_training_envs: int, num_test_envs: int, create_watch_env: bool = False) -> Environments:
        """All of an experiment's environments."""
        with contextlib.ExitStack() as on_failure:
            wanted = [(num_training_envs, EnvMode.TRAIN), (num_test_envs, EnvMode.TEST), (1, EnvMode.WATCH)]
            made = [
                on_failure.enter_context(contextlib.closing(self.create_venv(count, mode)))
                for count, mode in wanted[: 2 + create_watch_env]
            ]
            envs = Environments(*(one if is_vec_env(one) else as_vec_env(one) for one in made))
            if self.train_seed is not None:
                envs.seed(EnvSeeds.of(self.train_seed, self.test_seed, num_training_envs, num_test_envs))
            on_failure.pop_all()
        return envs

    def for_run(self, seeds: EnvSeeds, monitor_dir: Path | None) -> "EnvFactory":
        """A copy with these seeds, whose training environments write their monitor files to that folder."""
        factory = copy.copy(self)
        factory.train_seed, factory.test_seed, factory._monitor_dir = seeds.train.start, seeds.test.start, monitor_dir
        return factory


class EnvFactoryRegistered(EnvFactory):
    """Makes the environment that Gymnasium knows as `task`, with `make_kwargs`. The seeds are `EnvFactory`'s."""

    def __init__(
        self,
        *,
        task: str,
        train_seed: int | None = None,
        test_seed: int | None = None,
        venv_type: VectorEnvType | str = VectorEnvType.DUMMY,
        envpool_factory: None = None,
        render_mode_train: str | None = None,
        render_mode_test: str | None = None,
        render_mode_watch: str | None = "human",
        training_seed: int | None = None,
        **make_kwargs: Any,
    ) -> None:
        if envpool_factory is not None:
            raise NotSupportedError.of("envpool_factory", envpool_factory, "Override create_venv to make another kind.")
        if "seed" in make_kwargs:
            raise RunError("One seed would give every environment the same episodes. Give train_seed and test_seed.")
        if None not in (train_seed, training_seed) and train_seed != training_seed:
            raise RunError("train_seed and training_seed are two spellings of one setting, and they differ. Give one.")
        super().__init__(venv_type, train_seed=training_seed if train_seed is None else train_seed, test_seed=test_seed)
        self.task, self.make_kwargs = task, make_kwargs
        self.render_mode_train, self.render_mode_test = render_mode_train, render_mode_test
        self.render_mode_watch = render_mode_watch

    def create_env(self, mode: EnvMode) -> gym.Env:
        render_mode = getattr(self, f"render_mode_{mode.value}")
        register_games(self.task)
        return gym.make(self.task, **self.make_kwargs | ({} if render_mode is None else {"render_mode": render_mode}))

    def _maker(self, mode: EnvMode) -> Callable[[], gym.Env]:
        return with_registration(self.task, super()._maker(mode))

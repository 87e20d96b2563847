"""How long and on how many environments an experiment trains, and where its files go."""

import math
import os
from dataclasses import dataclass
from typing import Any

from canter.experiment.builders.parts import Part, require_defaults, require_known_fields
from canter.experiment.errors import RunError, shown
from canter.experiment.seeds import first_test_seed
from canter.experiment.values import as_count, as_number, as_seed, as_switch

_STACKING = "Stack frames in the environment or with VecFrameStack: the replay buffer stores each frame once."


@dataclass
class _Sampling(Part):
    num_epochs: int = 100
    step_per_epoch: int = 30000
    batch_size: int | None = 64
    num_train_envs: int = -1
    train_seed: int = 42
    num_test_envs: int = 1
    num_test_episodes: int = 1
    buffer_size: int = 4096
    step_per_collect: int = 2048
    repeat_per_collect: int | None = 1
    update_per_step: float = 1.0
    start_timesteps: int = 0
    start_timesteps_random: bool = False
    replay_buffer_ignore_obs_next: bool = False
    replay_buffer_save_only_last_obs: bool = False
    replay_buffer_stack_num: int = 1


class SamplingConfig(_Sampling):
    """An epoch collects and updates in turn until it has `step_per_epoch` steps, and then plays its test episodes.

    :param batch_size: steps in a minibatch; None is all the data.
    :param num_train_envs: -1 is one for each processor.
    :param train_seed: that of the first training environment, unless the factory has one. Also `training_seed`.
    :param num_test_episodes: in each test, over all the test environments.
    :param buffer_size: transitions that an off-policy algorithm keeps.
    :param step_per_collect: steps between updates, over all environments; rounded up to a multiple of their number.
    :param repeat_per_collect: an on-policy algorithm's passes over each rollout.
    :param update_per_step: an off-policy algorithm's gradient steps for each step collected.
    :param start_timesteps: steps to put in the replay buffer before the first epoch.
    :param start_timesteps_random: take those at random, and not by the untrained policy.
    :param replay_buffer_ignore_obs_next: store each observation once (`optimize_memory_usage`).
    """

    def __init__(self, *args: Any, training_seed: int | None = None, **settings: Any) -> None:
        if training_seed is not None and settings.setdefault("train_seed", training_seed) != training_seed:
            raise RunError("train_seed and training_seed are two spellings of one setting, and they differ. Give one.")
        super().__init__(*args, **settings)
        self.check()

    @property
    def training_seed(self) -> int:
        return self.train_seed

    @training_seed.setter
    def training_seed(self, seed: int) -> None:
        self.train_seed = seed

    @property
    def test_seed(self) -> int:
        """That of the first test environment, which follows those of the training ones."""
        return first_test_seed(self.train_seed, self.num_train_envs)

    @property
    def total_steps(self) -> int:
        """How many the epochs take together, each of them a whole number of collections."""
        collected = math.ceil(self.step_per_collect / self.num_train_envs) * self.num_train_envs
        return self.num_epochs * math.ceil(self.step_per_epoch / collected) * collected

    def check(self) -> None:
        """Refuses what makes no sense, and turns counts such as 1e5 into integers."""
        require_known_fields(self)
        if self.num_train_envs == -1:
            self.num_train_envs = os.cpu_count() or 1
        counts = ["num_epochs", "step_per_epoch", "num_train_envs", "num_test_envs", "num_test_episodes"]
        counts += ["buffer_size", "step_per_collect", "replay_buffer_stack_num"]
        counts += [name for name in ("batch_size", "repeat_per_collect") if getattr(self, name) is not None]
        for name in counts:
            setattr(self, name, as_count(name, getattr(self, name)))
        for name in ("start_timesteps_random", "replay_buffer_ignore_obs_next", "replay_buffer_save_only_last_obs"):
            setattr(self, name, as_switch(name, getattr(self, name)))
        self.start_timesteps = as_count("start_timesteps", self.start_timesteps, 0)
        self.train_seed = as_seed("train_seed", self.train_seed)
        if not 0 < (rate := as_number(self.update_per_step) or 0) < math.inf:
            raise RunError(f"update_per_step must be a number above 0, not {shown(self.update_per_step)}.")
        self.update_per_step = rate
        require_defaults(self, replay_buffer_save_only_last_obs=_STACKING, replay_buffer_stack_num=_STACKING)


@dataclass
class ExperimentConfig(Part):
    """What has nothing to do with the algorithm.

    :param seed: for the first weights, the model's noise and the global generators. Environments have their own.
    :param policy_restore_directory: an experiment's folder, whose best weights and statistics this one starts from.
    :param watch: afterwards, play `watch_num_episodes` on screen, with `watch_render` seconds between frames.
    :param persistence_base_dir: each run has a folder under this one, by its name.
    :param persistence_enabled: whether any file is written.
    :param log_file_enabled: whether the default logger writes its tables to `logs/log.txt` too.
    :param checkpoints: whether a run that is stopped can go on.
    :param checkpoint_every: steps between checkpoints; None takes them by the clock.
    :param show_progress: whether `Experiment.run` draws the trainer's bar.
    """

    seed: int = 42
    device: Any = "auto"
    policy_restore_directory: str | None = None
    train: bool = True
    watch: bool = False
    watch_num_episodes: int = 10
    watch_render: float = 0.0
    persistence_base_dir: str = "log"
    persistence_enabled: bool = True
    log_file_enabled: bool = True
    checkpoints: bool = True
    checkpoint_every: int | None = None
    show_progress: bool = True

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuses what makes no sense, and turns paths and devices into text."""
        require_known_fields(self)
        self.seed, self.device = as_seed("seed", self.seed), str(self.device)
        self.watch_num_episodes = as_count("watch_num_episodes", self.watch_num_episodes)
        for name in ("train", "watch", "persistence_enabled", "log_file_enabled", "checkpoints", "show_progress"):
            setattr(self, name, as_switch(name, getattr(self, name)))
        self.persistence_base_dir = os.fspath(self.persistence_base_dir)
        if self.policy_restore_directory is not None:
            self.policy_restore_directory = os.fspath(self.policy_restore_directory)
        if self.checkpoint_every is not None:
            self.checkpoint_every = as_count("checkpoint_every", self.checkpoint_every)
            if not self.checkpoints:
                raise RunError("checkpoint_every has no use with checkpoints=False.")

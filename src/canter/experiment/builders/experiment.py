"""An experiment: configuration that can be run, stored and read again."""

import contextlib
import copy
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from canter.data.collecting.modes import policy_within_training_step
from canter.experiment.builders import files
from canter.experiment.builders.agent import Agent
from canter.experiment.builders.config import ExperimentConfig, SamplingConfig
from canter.experiment.builders.description import DESCRIPTION, Description, Reader, read_json
from canter.experiment.builders.environments import EnvFactory
from canter.experiment.builders.hooks import TrainerCallbacks
from canter.experiment.builders.loggers import LoggerFactory, LoggerFactoryDefault
from canter.experiment.builders.parts import is_default, require_kind
from canter.experiment.builders.seeding import EnvSeeds
from canter.experiment.builders.world import World, create_trainer, create_world, restore_policy, watch
from canter.experiment.errors import RunError, described, shown
from canter.experiment.folder import Run, run_folder_of, sole_writer
from canter.experiment.launch.jobs import Link
from canter.experiment.provenance import GitState, git_state
from canter.experiment.settings import Settings, needs_trust
from canter.experiment.trainers import InfoStats
from canter.experiment.values import as_seed
from canter.store.errors import UntrustedError
from canter.training.resume import newest_checkpoint


@dataclass
class ExperimentResult:
    world: World
    trainer_result: InfoStats | None
    """None if the experiment does not train."""

    @property
    def model(self) -> Any:
        """As training left it. The best one is in the folder."""
        return self.world.policy


class Origin(NamedTuple):
    """What a run needs from the machine on which it was asked for."""

    git: GitState
    policy: tuple[bytes, str] | None
    """The content and the name of the file to start from."""


@dataclass
class Experiment:
    """`ExperimentBuilder.build` makes one. It holds no environment and no model until it is run."""

    config: ExperimentConfig
    env_factory: EnvFactory
    agent: Agent
    sampling_config: SamplingConfig
    name: str
    logger_factory: LoggerFactory = field(default_factory=lambda: LoggerFactoryDefault("csv"))
    callbacks: TrainerCallbacks = field(default_factory=TrainerCallbacks)

    def check(self) -> None:
        """Raises for whatever can be seen to be wrong without making an environment."""
        for one in dataclasses.fields(self):
            require_kind(one.name, getattr(self, one.name), one.type)  # type: ignore[arg-type]
        self.config.check()
        self.sampling_config.check()
        self.agent.check(self.sampling_config)
        self.folder()
        self.seeds  # noqa: B018

    # Seeds

    @property
    def seeds(self) -> EnvSeeds:
        """Those of the environments: the factory's where it has any, and else the sampling configuration's."""
        sampling, train, test = self.sampling_config, self.env_factory.train_seed, self.env_factory.test_seed
        if train not in (None, sampling.train_seed) and not is_default(sampling, "train_seed"):
            warnings.warn(
                f"SamplingConfig has train_seed={sampling.train_seed}, and the environment factory has "
                f"train_seed={train}. The environments get the factory's. Give only one of them.",
                stacklevel=1,
            )
        train = sampling.train_seed if train is None else as_seed("train_seed", train)
        test = None if test is None else as_seed("test_seed", test)
        return EnvSeeds.of(train, test, sampling.num_train_envs, sampling.num_test_envs)

    def get_seeding_info_as_str(self) -> str:
        seeds = self.seeds
        return f"exp_seed={self.config.seed}_train_seed={seeds.train.start}_test_seed={seeds.test.start}"

    # Storing

    def folder(self, run_name: str | None = None) -> Path | None:
        """Where a run of that name, by default the experiment's, keeps its files. None if it keeps none."""
        if not self.config.persistence_enabled:
            return None
        name = PurePath(self.name if run_name is None else run_name)
        if not name.parts or name.anchor or ".." in name.parts:
            raise RunError(f"A run's name is a folder inside persistence_base_dir, and {shown(str(name))} is not.")
        return Path(self.config.persistence_base_dir).expanduser() / name

    def describe(self) -> Description:
        values = {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}
        schedules = {*self.agent.algorithm._schedule_names, "lr", "actor_lr", "critic_lr", "critic1_lr", "critic2_lr"}
        return Description.of(values, schedules)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes the configuration, and no weights. A folder in which another experiment has run is refused."""
        self.check()
        if run_folder_of(folder := Path(directory).expanduser()):
            files.holds(folder, self)
        else:
            files.write_description(folder, self, git_state())

    @classmethod
    def from_directory(
        cls,
        directory: str | os.PathLike[str],
        restore_policy: bool = True,
        *,
        trust: bool = False,
        custom_objects: Mapping[str, Any] | None = None,
    ) -> "Experiment":
        """Reads what `run` or `save` wrote. Your own classes are looked for among the modules already imported.

        :param restore_policy: have the experiment start from the folder's best model, if it has one.
        :param trust: let the folder run code, which a function needs, or a class that is not imported.
        :param custom_objects: values to use in place of the folder's, by name or by dotted place.
        """
        folder = Path(directory).expanduser()
        if not (folder / DESCRIPTION).is_file():
            inside = next((file.parent for file in sorted(folder.glob(f"*/{DESCRIPTION}"))), None)
            hint = f" Did you mean {inside}?" if inside else ""
            if (folder / "experiment.pkl").exists():
                hint = " Its experiment.pkl is Tianshou's, which canter does not read."
            raise RunError(f"{folder} holds no experiment: it has no {DESCRIPTION}.{hint}")
        values = Reader(folder, trust, custom_objects or {}).read()
        try:
            experiment = cls(**values)
            experiment.check()
        except (TypeError, AttributeError, RunError) as error:
            raise RunError(f"Cannot read {folder / DESCRIPTION}: {described(error)}.") from error
        task = str(getattr(experiment.env_factory, "task", ""))
        if not trust and (why := needs_trust(Settings("", task, 1, 0, 1, False, {}, {}))):
            raise UntrustedError(f"The experiment in {folder} {why}. Pass trust=True if you trust where it came from.")
        if restore_policy and files.policy_file(folder):
            experiment.config.policy_restore_directory = os.fspath(directory)
        return experiment

    # Running

    def run(
        self,
        run_name: str | None = None,
        logger_run_id: str | None = None,
        raise_error_on_dirname_collision: bool = True,
        *,
        experiment_name: str | None = None,
    ) -> ExperimentResult:
        """Trains in this process. The result's environments are left open.

        :param run_name: the folder under `persistence_base_dir`, in place of the experiment's name.
        :param logger_run_id: for the logger factory.
        :param raise_error_on_dirname_collision: if false, a run that was stopped goes on, and one that has finished
            is read. A folder with other settings is refused either way.
        :param experiment_name: the older name of `run_name`.
        """
        if None not in (run_name, experiment_name) and run_name != experiment_name:
            raise TypeError("experiment_name is the older name of run_name. Give one of them.")
        name = experiment_name if run_name is None else run_name
        experiment, folder = self._prepared(name, raise_error_on_dirname_collision)
        return experiment._run_in(folder, experiment._origin(), None, logger_run_id)

    def create_experiment_world(
        self,
        override_experiment_name: str | None = None,
        logger_run_id: str | None = None,
        raise_error_on_dirname_collision: bool = True,
        reset_collectors: bool = True,
    ) -> World:
        """All that `run` sets up, for you to change and then to call `world.trainer.run()` yourself."""
        experiment, folder = self._prepared(override_experiment_name, raise_error_on_dirname_collision)
        with experiment._held(folder):
            if folder is not None and files.finished_run(folder):
                raise files.RunExistsError(f"The run in {folder} has finished. Choose another name to train again.")
            world, _ = experiment._set_up(folder, experiment._origin(), None, logger_run_id)
        if reset_collectors:
            world.train_collector.reset()
            world.test_collector.reset()
        return world

    def as_job(self) -> Any:
        """For a launcher. The job's result is the trainer's."""
        from canter.experiment.builders.collection import ExperimentJob

        return ExperimentJob.of(self)

    def _prepared(self, name: str | None, must_be_new: bool) -> tuple["Experiment", Path | None]:
        """The experiment under that name, and its folder. One that does not train writes nothing, and has none."""
        self.check()
        experiment = dataclasses.replace(self, name=self.name if name is None else os.fspath(name))
        if (folder := experiment.folder()) is None or not self.config.train:
            return experiment, None
        if must_be_new and run_folder_of(folder):
            raise files.RunExistsError(
                f"{folder} already holds a run. Choose another run_name, or pass "
                "raise_error_on_dirname_collision=False to go on with it."
            )
        source = self.config.policy_restore_directory
        if source and Path(source).expanduser().resolve() == folder.resolve() and (folder / DESCRIPTION).exists():
            # It came from `from_directory`, and is to go on as it began.
            first = read_json(folder / DESCRIPTION, "experiment").get("config", {}).get("policy_restore_directory")
            experiment.config = copy.copy(self.config)
            experiment.config.policy_restore_directory = first
        return experiment, folder

    def _origin(self) -> Origin:
        git = git_state() if self.config.persistence_enabled else GitState()
        if (source := self.config.policy_restore_directory) is None:
            return Origin(git, None)
        if (file := files.policy_file(Path(source).expanduser())) is None:
            raise RunError(f"policy_restore_directory is {source}, where no run has saved a model.")
        return Origin(git, (file.read_bytes(), str(file)))

    @contextlib.contextmanager
    def _held(self, folder: Path | None) -> Iterator[None]:
        if folder is None:
            yield
            return
        files.holds(folder, self)  # before the lock leaves a trace in a folder that is somebody else's
        with sole_writer(folder):
            yield

    def _run_in(self, folder: Path | None, origin: Origin, link: Link | None, run_id: str | None) -> ExperimentResult:
        with self._held(folder), contextlib.ExitStack() as on_failure:
            finished = None if folder is None else files.finished_run(folder)
            world, run = (self._reopen(finished), None) if finished else self._set_up(folder, origin, link, run_id)
            on_failure.callback(world.close)
            stats = files.stored_result(finished) if finished else None
            if world.trainer is not None:
                stats = self._train(world, run)
            if self.config.watch:
                watch(world, self.config.watch_num_episodes, self.config.watch_render)
            on_failure.pop_all()
        return ExperimentResult(world, stats)

    def _set_up(
        self, folder: Path | None, origin: Origin, link: Link | None, run_id: str | None
    ) -> tuple[World, Run | None]:
        """If this fails, the folder is as free as it was."""
        run = None
        with contextlib.ExitStack() as on_failure:
            if folder is not None:
                if not files.holds(folder, self):
                    on_failure.callback(files.clear, folder, description_too=True)
                    files.write_description(folder, self, origin.git)
                elif run_folder_of(folder) and not newest_checkpoint(folder / files.CHECKPOINTS):
                    files.clear(folder, description_too=False)
            world = create_world(self, folder and folder / files.LOGS)
            on_failure.callback(world.close)
            world.restore_directory = self.config.policy_restore_directory
            if origin.policy is not None:
                restore_policy(world, *origin.policy)
            if folder is not None:
                world.persist_directory = str(folder)
                details = str(folder / files.LOGS), self.name, run_id, files.config_for_logger(self)
                world.logger = self.logger_factory.create_logger(*details)
                on_failure.callback(world.logger.finalize)
            if self.config.train:
                world.trainer = create_trainer(self, world, folder, link)
            if folder is not None:
                run = files.record_run(folder, self, world, origin.git)
            on_failure.pop_all()
        return world, run

    def _train(self, world: World, run: Run | None) -> InfoStats:
        sampling = self.sampling_config
        with contextlib.ExitStack() as ending:
            ending.callback(world.logger.finalize)
            if sampling.start_timesteps and not (run and newest_checkpoint(run.checkpoints)):
                steps = -(-sampling.start_timesteps // sampling.num_train_envs) * sampling.num_train_envs
                with policy_within_training_step(world.policy):
                    world.train_collector.collect(
                        steps, random=sampling.start_timesteps_random, reset_before_collect=True
                    )
            stats = world.trainer.run()
        if run is not None:
            files.finish(run, world.policy, stats)
        return stats

    def _reopen(self, run: Run) -> World:
        """The world of a finished run, which writes nothing."""
        world = create_world(self, None, run.model_file)
        world.persist_directory = str(run.folder)
        return world

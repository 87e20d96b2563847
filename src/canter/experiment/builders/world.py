"""The live objects of one run of an experiment, and making them."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.data import Collector
from canter.envs.normalize import IN_MODEL, VecNormalize, sync_envs_normalization, unwrap_vec_normalize
from canter.experiment.builders.environments import Environments
from canter.experiment.builders.hooks import (
    EpochStopCallbackRewardThreshold,
    EpochTestCallbackDQNSetEps,
    TrainerCallbacks,
    TrainingContext,
)
from canter.experiment.builders.parts import is_default
from canter.experiment.errors import RunError
from canter.experiment.launch.jobs import Link, Progress
from canter.experiment.trainers import trainer_class_for
from canter.log.trainer_loggers import BaseLogger, LazyLogger
from canter.ops.schedules import value_at
from canter.store.archive import open_archive
from canter.store.errors import building
from canter.training.engine import set_random_seed
from canter.training.interludes import Interlude
from canter.training.on_policy import OnPolicyAlgorithm
from canter.training.reporting import safe_mean

if TYPE_CHECKING:
    from canter.experiment.builders.experiment import Experiment

LOGS, CHECKPOINTS, BEST_MODEL = "logs", "checkpoints", "best_model.zip"
_STEPS_A_REPORT = 2000
_FOR_TRAINER = ("batch_size", "step_per_collect", "repeat_per_collect", "update_per_step")


@dataclass
class World:
    envs: Environments
    policy: Any
    """The model. `model` is another name for it."""
    train_collector: Any
    test_collector: Any
    logger: BaseLogger
    persist_directory: str | None = None
    restore_directory: str | None = None
    trainer: Any = None

    @property
    def model(self) -> Any:
        return self.policy

    def close(self) -> None:
        """Closes the environments, and so ends their processes if they have any."""
        self.envs.close()


def create_world(experiment: "Experiment", monitor_dir: Path | None, model_file: Path | None = None) -> World:
    """Environments, model and collectors, each with its seed. It has no trainer yet, and a logger that does nothing.

    :param model_file: what the experiment has trained, to take the place of a new model.
    """
    config, sampling, agent, seeds = experiment.config, experiment.sampling_config, experiment.agent, experiment.seeds
    set_random_seed(config.seed)  # for a constructor that draws from the global generators
    factory = experiment.env_factory.for_run(seeds, monitor_dir)
    envs = factory.create_envs(sampling.num_train_envs, sampling.num_test_envs, config.watch)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(envs.close)
        if agent.normalize is not None:
            _normalize(envs, agent.normalize)
        model = agent.create_model(envs.train_envs, config, sampling)
        if agent.normalize is not None and "gamma" not in agent.normalize and hasattr(model, "gamma"):
            model.get_vec_normalize_env().gamma = value_at(model.gamma, 1.0)
        if model_file is not None:
            _restore_statistics(envs, model_file, str(model_file))
            model = agent.load_model(model_file, model)
        envs.seed(seeds)  # last, since the model has just given its own seed to the training environments
        explores = isinstance(experiment.callbacks.epoch_test_callback, EpochTestCallbackDQNSetEps)
        training = Collector(model, model.env, getattr(model, "replay_buffer", None), exploration_noise=True)
        world = World(envs, model, training, Collector(model, envs.test_envs, exploration_noise=explores), LazyLogger())
        on_failure.pop_all()
    return world


def _normalize(envs: Environments, options: dict[str, Any]) -> None:
    frozen: dict[str, Any] = options | {"training": False, "norm_reward": False}
    envs.train_envs, envs.test_envs = VecNormalize(envs.train_envs, **options), VecNormalize(envs.test_envs, **frozen)
    if envs.watch_env is not None:
        envs.watch_env = VecNormalize(envs.watch_env, **frozen)


def restore_policy(world: World, content: bytes, name: str) -> None:
    """Takes the weights and the normalisation statistics from a model's file."""
    file = io.BytesIO(content)
    file.name = name
    with open_archive(file, "model") as archive, building(name, "this experiment's policy"):
        world.policy.policy.load_state_dict(archive.read(":parameters")["policy"])
    file.seek(0)
    _restore_statistics(world.envs, file, name)


def _restore_statistics(envs: Environments, file: Any, name: str) -> None:
    with open_archive(file, "model") as archive:
        saved = archive.read(IN_MODEL) if (was_normalized := IN_MODEL in archive.names) else {}
    if was_normalized != ((live := unwrap_vec_normalize(envs.train_envs)) is not None):
        then, now = ("with", "has none") if was_normalized else ("without", "has it")
        raise RunError(f"{name} was trained {then} normalisation, and this experiment {now}.")
    if live is not None:
        with building(name, "this experiment's normalisation"):
            sync_envs_normalization(VecNormalize._from_data(saved, live.venv), live)
            sync_envs_normalization(envs.train_envs, envs.test_envs)


class Reporter(Interlude):
    """Keeps the launcher informed, and has the attributes of the experiment's callbacks go into checkpoints."""

    _not_state = ("link", "total")

    def __init__(self, callbacks: TrainerCallbacks, link: Link | None, total: int) -> None:
        super().__init__(_STEPS_A_REPORT, at_end=True)
        self.hooks = [hook for hook in vars(callbacks).values() if hook is not None]
        self.link, self.total = link, total

    def _on_interlude(self) -> None:
        if self.link is not None:
            returns = [episode["r"] for episode in self.model.ep_info_buffer]
            self.link.report(Progress(self.num_timesteps, self.total, safe_mean(returns) if returns else None))

    def _on_checkpoint(self, path: Path) -> None:
        if self.link is not None:
            self.link.saved()


def create_trainer(experiment: "Experiment", world: World, folder: Path | None, link: Link | None) -> Any:
    """With a folder, it keeps the best model and its checkpoints there."""
    config, sampling, model, hooks = experiment.config, experiment.sampling_config, world.policy, experiment.callbacks
    if experiment.agent.is_off_policy:
        names = [name for name in _FOR_TRAINER if name != "repeat_per_collect"]
    elif isinstance(model, OnPolicyAlgorithm):
        names = [name for name in _FOR_TRAINER if name != "update_per_step"]
    else:  # such as ARS, which has a use for none of them, and says so
        names = [name for name in _FOR_TRAINER if not is_default(sampling, name)]
    options = {name: getattr(sampling, name) for name in names}
    if folder is not None:
        options["save_best_fn"] = lambda best: best.save(folder / BEST_MODEL)
        if config.checkpoints:
            options |= {"checkpoint_dir": folder / CHECKPOINTS, "checkpoint_every": config.checkpoint_every}
    if isinstance(hooks.epoch_stop_callback, EpochStopCallbackRewardThreshold):
        hooks.epoch_stop_callback.threshold_in(world.envs)
    context = TrainingContext(model, world.envs, world.logger)
    return trainer_class_for(model)(
        model,
        max_epoch=sampling.num_epochs,
        train_collector=world.train_collector,
        test_collector=world.test_collector,
        step_per_epoch=sampling.step_per_epoch,
        episode_per_test=sampling.num_test_episodes,
        train_fn=_with_context(hooks.epoch_train_callback, "callback", context),
        test_fn=_with_context(hooks.epoch_test_callback, "callback", context),
        stop_fn=_with_context(hooks.epoch_stop_callback, "should_stop", context),
        logger=world.logger,
        verbose=False,
        show_progress=link is None and config.show_progress,
        test_in_train=False,
        callback=Reporter(hooks, link, sampling.total_steps),
        **options,
    )


def _with_context(hook: Any, method: str, context: TrainingContext) -> Callable[..., Any] | None:
    if hook is None:
        return None
    function = getattr(hook, method, hook)
    return lambda *arguments: function(*arguments, context)


def watch(world: World, episodes: int, pause: float) -> None:
    envs = world.envs
    sync_envs_normalization(envs.train_envs, envs.watch_env)
    Collector(world.policy, envs.watch_env).collect(n_episode=episodes, render=pause or None, reset_before_collect=True)

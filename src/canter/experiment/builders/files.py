"""An experiment's folder: a run folder that also has the experiment's description and its result."""

import dataclasses
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.envs.normalize import unwrap_vec_normalize
from canter.experiment.builders.description import DESCRIPTION, OBJECTS, flattened, plain, read_json, write_json
from canter.experiment.builders.environments import EnvFactoryRegistered
from canter.experiment.builders.world import CHECKPOINTS, LOGS, World
from canter.experiment.errors import RunError
from canter.experiment.folder import Run, check_unused, open_run, run_folder_of
from canter.experiment.provenance import GitState
from canter.experiment.settings import Settings, write_settings
from canter.experiment.trainers import InfoStats, TimingStats
from canter.store.system import get_system_info
from canter.training.resume.settings import as_text, differences, options_of

if TYPE_CHECKING:
    from canter.experiment.builders.experiment import Experiment

_RESULT = "result.json"
_BEAR_ON_RESULT = ("config.seed", "config.train", "config.policy_restore_directory")
_OF_NO_EFFECT = ("name", "config", "logger_factory", "env_factory.render_mode_watch")


class RunExistsError(RunError, FileExistsError):
    """The folder of that name is taken."""


def settings_in(tree: dict[str, Any]) -> dict[str, str]:
    """Those of a description that bear on the result."""
    return {
        place: text
        for place, text in flattened(tree)
        if place in _BEAR_ON_RESULT or not f"{place}.".startswith(tuple(f"{name}." for name in _OF_NO_EFFECT))
    }


def holds(folder: Path, experiment: "Experiment") -> bool:
    """True if the folder has this experiment, and False if it is free. Anything else in it is an error."""
    if not (folder / DESCRIPTION).exists():
        if not (folder.is_dir() and all(map(_is_left_over, folder.iterdir()))):
            check_unused(folder)
        return False
    stored = settings_in(read_json(folder / DESCRIPTION, "experiment"))
    if changed := differences(stored, settings_in(experiment.describe().tree)):
        raise RunError(
            f"{folder} holds an experiment with other settings: {'; '.join(changed)}. "
            "Put them back to go on with it, or choose another name."
        )
    return True


def _is_left_over(entry: Path) -> bool:
    """By a process that was killed before it had written the description."""
    if entry.name == CHECKPOINTS and entry.is_dir():
        return all(inner.name == "lock" for inner in entry.iterdir())
    return entry.name == OBJECTS or (entry.name.startswith(".experiment") and entry.suffix == ".tmp")


def write_description(folder: Path, experiment: "Experiment", git: GitState) -> None:
    seeds = experiment.seeds
    facts = {
        "versions": get_system_info(print_info=False)[0],
        "git_commit": git.commit,
        "git_dirty": git.dirty,
        "seeds": {"model": experiment.config.seed, "first_train": seeds.train[0], "first_test": seeds.test[0]},
    }
    experiment.describe().write(folder, facts)


def clear(folder: Path, *, description_too: bool) -> None:
    """Removes what a run that never reached a checkpoint has left."""
    shutil.rmtree(folder / LOGS, ignore_errors=True)
    for name in ("settings.yml", DESCRIPTION, OBJECTS) if description_too else ():
        (folder / name).unlink(missing_ok=True)


def record_run(folder: Path, experiment: "Experiment", world: World, git: GitState) -> Run:
    """Writes what the commands read of any run. It tells of the experiment, and is not enough to make it again."""
    if run_folder_of(folder):
        return open_run(folder)
    model, factory, config = world.policy, experiment.env_factory, experiment.config
    stock = next(base for base in type(model).__mro__ if base.__module__.startswith("canter."))
    make_kwargs = getattr(factory, "make_kwargs", {})
    env = getattr(factory, "task", None) or getattr(world.envs.spec, "id", "")
    if type(factory) is not EnvFactoryRegistered or _as_data(make_kwargs) != make_kwargs:
        env = f"{env} from {type(factory).__name__}".strip()  # so that no command takes the id for the environment
    options = {name: value for name, value in options_of(model).items() if name != "seed"}
    options |= {name: getattr(model, name) for name in getattr(model, "_assigned_options", ())}
    settings = Settings(
        algorithm=stock.__name__.lower(),
        env=env,
        steps=experiment.sampling_config.total_steps,
        seed=config.seed,
        n_envs=model.n_envs,
        normalize=unwrap_vec_normalize(model.env) is not None and (_as_data(experiment.agent.normalize) or True),
        options=_as_data(options | world.trainer._plan.options),
        versions=get_system_info(print_info=False)[0],
        checkpoints=config.checkpoints,
        checkpoint_every=config.checkpoint_every,
        env_kwargs=_as_data(make_kwargs),
        source=f"the experiment in {DESCRIPTION}",
        git_commit=git.commit,
        git_dirty=git.dirty,
    )
    write_settings(settings, folder / "settings.yml")
    return Run(folder, settings)


def _as_data(value: Any) -> Any:
    if type(value) is dict:
        return {str(key): _as_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_as_data(item) for item in value]
    return value if value is None or type(value) in (bool, int, float, str) else as_text(value)


def finish(run: Run, model: Any, stats: InfoStats) -> None:
    if (normalizer := model.get_vec_normalize_env()) is not None:
        normalizer.save(run.statistics_file)
    model.save(run.model_file)
    write_json(run.folder / _RESULT, {"stats": dataclasses.asdict(stats)})
    run.mark_finished(model.num_timesteps)


def finished_run(folder: Path) -> Run | None:
    return run if run_folder_of(folder) and (run := open_run(folder)).is_finished else None


def stored_result(run: Run) -> InfoStats:
    stats = read_json(run.folder / _RESULT, "stats")
    try:
        return InfoStats(**stats | {"timing": TimingStats(**stats["timing"])})
    except (TypeError, KeyError) as error:
        raise RunError(f"Cannot read {run.folder / _RESULT}: it is damaged ({error}).") from error


def policy_file(folder: Path) -> Path | None:
    """The best model of a run or, failing that, its last."""
    run = open_run(folder) if run_folder_of(folder) else None
    return next((file for file in (run.best_model_file, run.model_file) if file.is_file()), None) if run else None


def config_for_logger(experiment: "Experiment") -> dict[str, Any]:
    return plain(experiment.describe().tree)

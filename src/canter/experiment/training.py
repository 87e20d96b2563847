"""Training a run: settling its settings, building its model, and saving what was learned."""

import contextlib
import dataclasses
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import spaces

from canter import replay
from canter.envs.normalize import VecNormalize
from canter.envs.spaces import is_image_space
from canter.envs.structure import is_nested
from canter.experiment.algorithms import algorithm_class, algorithm_name
from canter.experiment.environments import is_atari, make_envs, resolve_env
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run
from canter.experiment.options import NoiseOption, as_data, model_arguments, normalize_arguments
from canter.experiment.settings import Settings
from canter.experiment.values import as_count, as_seed, as_switch
from canter.log.csv_format import CSVOutputFormat
from canter.log.logger import Logger, configure_logger, configure_numbered, get_latest_run_id
from canter.log.optional import require_installed
from canter.ops.schedules import value_at
from canter.store.atomic import atomic_write
from canter.store.system import get_system_info

_SMALLEST_CNN_IMAGE = 36
_GAMMA = 0.99
"""VecNormalize's own, for an algorithm that does not discount."""


def resolve_settings(algorithm: str, env: str, steps: int, options: Mapping[str, Any]) -> Settings:
    """Checks what was asked for and fills in the rest. Nothing is written.

    :param options: any of the constructor's arguments, and `n_envs`, `normalize` and `atari`, as plain data.
    """
    options = dict(options)
    seed, n_envs, normalize = options.pop("seed", None), options.pop("n_envs", 1), options.pop("normalize", False)
    wrap = options.pop("atari", None)
    arguments = model_arguments(algorithm_class(algorithm), options)
    try:
        arguments["backend"] = replay.resolve_backend(arguments["backend"])
    except ValueError as error:
        raise RunError(str(error)) from error
    env = resolve_env(env)
    atari = is_atari(env) if wrap is None else as_switch("atari", wrap)
    if atari and not is_atari(env):
        raise RunError(f"{env} is not an Atari game, so it cannot have atari=true.")
    settings = Settings(
        algorithm=algorithm_name(algorithm),
        env=env,
        steps=steps,
        seed=secrets.randbelow(1_000_000) if seed is None else as_seed("seed", seed),
        n_envs=as_count("n_envs", n_envs),
        normalize=normalize_arguments(normalize, value_at(arguments.get("gamma", _GAMMA), 1.0)) or False,
        options=as_data(arguments),
        versions=get_system_info(print_info=False)[0],
        atari=atari,
    )
    # Only the constructors know which options go together, and with which spaces, so a model is built to find out.
    with contextlib.closing(_training_envs(settings, None)) as envs:
        settings.options["policy"] = arguments["policy"] or _policy_for(
            envs.observation_space, algorithm_class(algorithm)
        )
        _construct(dataclasses.replace(settings, options=settings.options | {"verbose": 0}), envs)
    return settings


def build_model(run: Run) -> Any:
    """The run's untrained model, which logs into the run's folder."""
    model = _construct(run.settings, _training_envs(run.settings, run.logs))
    logger = configure_logger(model.verbose) if model.tensorboard_log is None else _with_tensorboard(run, model)
    logger.output_formats.append(CSVOutputFormat(run.progress_file))
    model.set_logger(logger)
    return model


def _with_tensorboard(run: Run, model: Any) -> Logger:
    """The run notes which numbered folder is its own, so that it goes on in the same one."""
    note = run.logs / "tensorboard.txt"
    match = re.fullmatch(r"([^/\\]*)_([0-9]+)", note.read_text("utf-8", "replace").strip()) if note.is_file() else None
    if match:
        return configure_numbered(model.verbose, model.tensorboard_log, match[1], int(match[2]))
    name = run.folder.resolve().name
    number = get_latest_run_id(model.tensorboard_log, name) + 1
    logger = configure_numbered(model.verbose, model.tensorboard_log, name, number)
    with atomic_write(note) as file:
        file.write(f"{name}_{number}\n".encode(errors="replace"))
    return logger


def save_model(run: Run, model: Any) -> None:
    """The statistics go first, so that a folder with a model has all that the model needs."""
    if run.settings.normalize:
        model.get_vec_normalize_env().save(run.statistics_file)
    model.save(run.model_file)


def _policy_for(space: spaces.Space, algorithm: Any) -> str:
    """The algorithm's first policy for such observations, as in `CnnLstmPolicy`, or else its first of all."""
    has_room_for_kernels = is_image_space(space) and sorted(space.shape or ())[1] >= _SMALLEST_CNN_IMAGE
    family = "MultiInput" if is_nested(space) else "Cnn" if has_room_for_kernels else "Mlp"
    return min(algorithm.policy_aliases, key=lambda name: not name.startswith(family))


def _training_envs(settings: Settings, monitor_dir: Path | None) -> Any:
    envs = make_envs(settings.env, settings.n_envs, settings.seed, atari=settings.atari, monitor_dir=monitor_dir)
    arguments = normalize_arguments(settings.normalize, _GAMMA)
    try:
        return envs if arguments is None else VecNormalize(envs, **arguments)
    except (ValueError, KeyError) as error:
        envs.close()
        advice = "To scale only rewards, set normalize.norm_obs=false"
        raise RunError(f"Cannot normalize {settings.env}: {described(error)}. {advice}.") from error


def _construct(settings: Settings, envs: Any) -> Any:
    algorithm = algorithm_class(settings.algorithm)
    arguments = model_arguments(algorithm, settings.options)
    if arguments["tensorboard_log"] is not None:
        require_installed("tensorboard", "tensorboard", purpose="tensorboard_log")
    if isinstance(noise := arguments.get("action_noise"), NoiseOption):
        arguments["action_noise"] = noise.build(envs.action_space.shape or ())
    try:
        return algorithm(env=envs, seed=settings.seed, **arguments)
    except Exception as error:
        raise RunError(f"Cannot set up {algorithm.__name__} on {settings.env}: {described(error)}.") from error

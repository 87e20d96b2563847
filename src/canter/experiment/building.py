"""From a run's settings to its environments, its model and its callbacks."""

from functools import partial
from pathlib import Path
from typing import Any

from canter.envs.normalize import VecNormalize
from canter.experiment.algorithms import algorithm_class
from canter.experiment.config.names import Scope, built
from canter.experiment.config.parts import parts_of
from canter.experiment.errors import RunError, at, described
from canter.experiment.options import NoiseOption, model_arguments, normalize_arguments
from canter.experiment.settings import Settings
from canter.experiment.tensors import tensor_envs
from canter.experiment.wrapping import Stack, without_frames
from canter.log.optional import require_installed
from canter.ops.schedules import LinearSchedule, ProportionalSchedule


def normalized(settings: Settings, envs: Any, **changes: Any) -> Any:
    """`envs` in the run's VecNormalize, if it has one."""
    arguments = normalize_arguments(settings.normalize, None)
    try:
        return envs if arguments is None else VecNormalize(envs, **arguments | changes)
    except (ValueError, KeyError) as error:
        advice = "To scale only rewards, set normalize.norm_obs=false"
        with at("normalize"):
            raise RunError(f"Cannot normalize {settings.env}: {described(error)}. {advice}.") from error


def training_envs(settings: Settings, scope: Scope, monitor_dir: Path | None = None) -> Any:
    scale = partial(normalized, settings)
    core = tensor_envs(settings, monitor_dir) if settings.tensor_env else None
    stack = Stack(without_frames(settings), scope)
    return stack.make(settings.n_envs, settings.seed, scale, monitor_dir=monitor_dir, core=core)


def construct(settings: Settings, scope: Scope, envs: Any) -> Any:
    algorithm = algorithm_class(settings.algorithm)
    arguments = model_arguments(algorithm, settings.options, scope)
    if not arguments.get("clamp_progress", True):  # a LinearSchedule would stop at 0 by itself
        falling = {key: one.start for key, one in arguments.items() if type(one) is LinearSchedule and not one.end}
        arguments |= {key: ProportionalSchedule(start) for key, start in falling.items()}
    arguments = built(arguments)
    if arguments["tensorboard_log"] is not None:
        require_installed("tensorboard", "tensorboard", purpose="tensorboard_log")
    if isinstance(noise := arguments.get("action_noise"), NoiseOption):
        arguments["action_noise"] = noise.build(envs.action_space.shape or ())
    try:
        return algorithm(env=envs, seed=settings.seed, **arguments)
    except Exception as error:
        raise RunError(f"Cannot set up {algorithm.__name__} on {settings.env}: {described(error)}.") from error


def callbacks(settings: Settings, scope: Scope) -> list[Any]:
    made = []
    for index, part in enumerate(parts_of("callback", settings.callback, scope)):
        with at("callback", index):
            if part.name == "RawStatisticsCallback" and settings.options.get("tensorboard_log") is None:
                raise RunError("RawStatisticsCallback writes to TensorBoard. Add --set tensorboard_log=FOLDER.")
            made.append(part.make())
    return made

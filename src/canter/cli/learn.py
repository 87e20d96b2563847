"""`canter learn`, which takes the config files and the flags of `mlagents-learn`, old and new."""

import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli.output import say
from canter.cli.parameters import option
from canter.experiment.errors import RunError

if TYPE_CHECKING:
    from canter.academy.settings import RunSettings

_ENV_ARGS = "--env-args"
_Text = str | None
"""Numbers arrive as text too, and are checked as a file's are. None is a flag that was not given."""


def _switch(flag: str, words: str) -> Any:
    return typer.Option(flag, help=words, show_default=False)


def learn(
    context: typer.Context,
    config: Annotated[
        _Text, typer.Argument(metavar="CONFIG", help="An ML-Agents config, flat or with `behaviors:`.")
    ] = None,
    *,
    check: Annotated[bool, _switch("--check", "Print the resolved settings as YAML, and run nothing.")] = False,
    env: Annotated[
        _Text, option("ENV", "A Unity build, module:Class or a Gymnasium id. Without it, wait for the editor.", "--env")
    ] = None,
    env_args: Annotated[list[str] | None, option("...", "The rest of the line goes to the environment.")] = None,
    run_id: Annotated[_Text, option("NAME", "The run's folder; ppo by default.")] = None,
    results_dir: Annotated[_Text, option("DIR", "Where runs are kept; results by default.")] = None,
    resume: Annotated[bool, _switch("--resume", "Go on with the run.")] = False,
    load: Annotated[bool, _switch("--load", "The old name of --resume.")] = False,
    force: Annotated[bool, _switch("--force", "Replace the run.")] = False,
    initialize_from: Annotated[_Text, option("RUN", "Start from the networks of another run.")] = None,
    train: Annotated[bool, _switch("--train", "Train. A config in the old flat format needs this.")] = False,
    inference: Annotated[bool, _switch("--inference", "Run the models, and do not train.")] = False,
    deterministic: Annotated[bool, _switch("--deterministic", "Take the likeliest actions.")] = False,
    seed: Annotated[_Text, option("S", "By default one is drawn, and recorded.")] = None,
    curriculum: Annotated[_Text, option("DIR", "An old curriculum: a folder of <Brain>.json, or a YAML file.")] = None,
    sampler: Annotated[_Text, option("FILE", "An old YAML file of samplers for environment parameters.")] = None,
    lesson: Annotated[_Text, option("N", "Start in this lesson, counting from 0.")] = None,
    save_freq: Annotated[_Text, option("STEPS", "Every behavior's checkpoint_interval.")] = None,
    keep_checkpoints: Annotated[_Text, option("N", "How many to keep of each behavior; 0 for all.")] = None,
    step_unit: Annotated[_Text, option("UNIT", "What max_steps counts: agent_steps or exchanges.")] = None,
    target_reward: Annotated[_Text, option("R", "Stop training a behavior at this mean return.")] = None,
    num_runs: Annotated[_Text, option("N", "Train this many times, as <run-id>-0 and so on.")] = None,
    num_envs: Annotated[_Text, option("N", "Copies of the environment.")] = None,
    num_areas: Annotated[_Text, option("N", "Training areas in each Unity player.")] = None,
    host: Annotated[_Text, option("ADDRESS", "Where to listen for Unity; loopback by default.")] = None,
    base_port: Annotated[_Text, option("PORT", "The first build's port; 5005 by default, 0 for any.")] = None,
    worker_id: Annotated[_Text, option("N", "Added to the port.")] = None,
    timeout_wait: Annotated[_Text, option("SECONDS", "How long to wait for a player; 60 by default.")] = None,
    max_lifetime_restarts: Annotated[_Text, option("N", "Restarts of a crashed player; 10, or -1 for any.")] = None,
    restarts_rate_limit_n: Annotated[_Text, option("N", "Restarts in one period; 1, or -1 for any.")] = None,
    restarts_rate_limit_period_s: Annotated[_Text, option("SECONDS", "That period; 60 by default.")] = None,
    width: Annotated[_Text, option("PIXELS", "Of the player's window; 84 by default.")] = None,
    height: Annotated[_Text, option("PIXELS", "Of the player's window; 84 by default.")] = None,
    quality_level: Annotated[_Text, option("N", "Unity's quality level; 5 by default.")] = None,
    time_scale: Annotated[_Text, option("X", "The game's speed; 20 by default.")] = None,
    target_frame_rate: Annotated[_Text, option("FPS", "-1 by default, for no limit.")] = None,
    capture_frame_rate: Annotated[_Text, option("FPS", "60 by default.")] = None,
    slow: Annotated[bool, _switch("--slow", "Run the game in real time, at 1280x720.")] = False,
    no_graphics: Annotated[bool, _switch("--no-graphics", "No player draws.")] = False,
    no_graphics_monitor: Annotated[bool, _switch("--no-graphics-monitor", "Only the first player draws.")] = False,
    torch_device: Annotated[_Text, option("DEVICE", "Such as cpu or cuda:0.")] = None,
    cpu: Annotated[bool, _switch("--cpu", "The old name of --torch-device cpu.")] = False,
    docker_target_name: Annotated[_Text, option("VOLUME", "Take relative paths to be under /VOLUME.")] = None,
    debug: Annotated[bool, _switch("--debug", "Print the settings first, and an error's traceback.")] = False,
) -> None:
    """Train the brains of a Unity game, an Academy or another environment.

    It stands in for mlagents-learn. Flags beat the config file.
    """
    from canter import academy

    flags = {name: value if isinstance(value, str) else value or None for name, value in context.params.items()}
    del flags["config"], flags["check"]
    _check_not_ours(env_args or (), context)
    settings = academy.load_settings(config, **flags)
    if check or settings.debug:
        _show(settings)
    if check:
        return
    try:
        academy.learn(settings)
    except RunError:
        if settings.debug:
            traceback.print_exc()
        raise


def with_env_args(args: Sequence[str]) -> list[str]:
    """Gives each word after the `--env-args` of `canter learn` a flag of its own, as the parser needs."""
    for at, arg in enumerate(args if list(args[:1]) == ["learn"] else ()):
        if arg.partition("=")[0] == _ENV_ARGS:
            own = [] if arg == _ENV_ARGS else [arg]
            return [*args[:at], *own, *(f"{_ENV_ARGS}={word}" for word in args[at + 1 :])]
    return list(args)


def _check_not_ours(env_args: Sequence[str], context: typer.Context) -> None:
    """A `--resume` at the end of the line is more likely a slip than a flag of the game's."""
    ours = {flag for parameter in context.command.params for flag in parameter.opts if flag.startswith("--")}
    strays = [flag for word in env_args if (flag := word.partition("=")[0]) in ours]
    if "--check" in strays:  # a check must never turn into a run
        raise RunError(f"{_ENV_ARGS} takes the rest of the line. Put --check before it.")
    if strays:
        message = f"{', '.join(strays)} will go to the environment, as all after {_ENV_ARGS} does, and not to canter."
        warnings.warn(message, stacklevel=2)


def _show(settings: "RunSettings") -> None:
    from canter.academy.curriculum import Curriculum
    from canter.academy.settings import settings_as_yaml

    has_default, curriculum = settings.default_settings is not None, Curriculum(settings)
    notes = [
        f"The run {'does not train' if settings.checkpoint_settings.inference else 'trains'}.",
        f"A brain that is not listed under behaviors {'gets default_settings' if has_default else 'is an error'}.",
        *curriculum.describe(),
        *curriculum.waiting(),
    ]
    is_utf8 = (sys.stdout.encoding or "utf-8").lower().replace("-", "") == "utf8"  # as a file must be, to be read back
    for line in settings_as_yaml(settings, "\n".join(notes), escaped=not is_utf8).split("\n")[:-1]:
        say(line if is_utf8 else line.encode("ascii", "backslashreplace").decode())

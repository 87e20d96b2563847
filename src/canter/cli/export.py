"""`canter export`."""

from pathlib import Path
from typing import Annotated

import typer

from canter.cli.environment import EnvKwargs, Imports
from canter.cli.output import say, say_facts
from canter.cli.parameters import AgentArgument, Best, Env, Statistics, Trust
from canter.experiment.errors import RunError, suggestion
from canter.experiment.saved import find_saved
from canter.experiment.settings import USUAL_ENV_OPTIONS, Settings
from canter.experiment.values import parse_env_kwargs

_SUFFIXES = (".onnx", ".pt2")


def export(
    agent: AgentArgument,
    out: Annotated[Path, typer.Argument(metavar="FILE", help="The file to write: .onnx or .pt2.")] = Path(
        "policy.onnx"
    ),
    env: Env = None,
    statistics: Statistics = None,
    normalize: Annotated[bool, typer.Option(help="Apply the model's VecNormalize statistics inside the file.")] = True,
    unity: Annotated[bool, typer.Option("--unity", help="Write the .onnx file that a Unity behavior runs.")] = False,
    trust: Trust = False,
    best: Best = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
) -> None:
    """Write a trained agent as one file that runs without canter."""
    if out.suffix.lower() not in _SUFFIXES:
        raise RunError(f"{out} needs the extension of an export. {suggestion(out.suffix, _SUFFIXES)}")
    saved = find_saved(agent, env, statistics, best=best, env_kwargs=parse_env_kwargs(env_kwargs), imports=imports)

    from canter.experiment.playing import load_model, raw_observation_space
    from canter.export import ExportError

    model = load_model(saved, trust=trust)
    is_scaled = getattr(model.normalization, "norm_obs", False)
    space = None if is_scaled and not normalize else raw_observation_space(saved, model, trust=trust)
    try:
        written = model.export(out.expanduser(), observation_space=space, normalize=normalize, unity=unity)
    except ExportError as error:
        raise RunError(str(error).replace("normalize=False", "--no-normalize")) from error
    inside = ", with its statistics inside" if is_scaled and normalize else ""
    say(f"Exported {type(model).__name__} to {out}{inside}, and checked it against the model.")
    facts = {f"in: {name}": kind for name, kind in written.inputs.items()}
    say_facts(facts | {f"out: {name}": kind for name, kind in written.outputs.items()})
    if saved.run is not None and (wrappers := _wrappers_of(saved.run.settings)):
        say(f"Its observations are those that come out of {', then '.join(wrappers)}.")
        options = saved.run.settings.env_options.items()
        if unusual := [f"{key}={value}" for key, value in options if value != USUAL_ENV_OPTIONS.get(key)]:
            say(f"Those have {', '.join(unusual)}.")


def _wrappers_of(settings: Settings) -> list[str]:
    """What the file leaves to whoever runs it."""
    names = [name.rpartition(":")[2] for part in [*settings.env_wrapper, *settings.vec_env_wrapper] for name in part]
    names = ["AtariWrapper"] * (settings.atari and "AtariWrapper" not in names) + names
    return names + [f"a stack of {settings.frames} frames"] * (settings.frames > 1)

"""Puts the commands together, and turns whatever the user can put right into one line and an exit status."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from canter.cli import (
    ablate,
    compare,
    convert,
    evaluate,
    export,
    info,
    learn,
    play,
    plot,
    push,
    record,
    resume,
    train,
    tune,
    variants,
)
from canter.cli.environment import spread_env_kwargs
from canter.cli.output import complain, say
from canter.distributed.launch import refuse_ranks
from canter.experiment.errors import RunError, described, shown, suggestion
from canter.version import __version__

COMMANDS: dict[str, Any] = {
    "train": train.train,
    "learn": learn.learn,
    "resume": resume.resume,
    "tune": tune.tune,
    "variants": variants.variants,
    "compare": compare.compare,
    "ablate": ablate.ablate,
    "eval": evaluate.evaluate,
    "play": play.play,
    "record": record.record,
    "plot": plot.plot,
    "export": export.export,
    "convert": convert.convert,
    "push": push.push,
    "info": info.info,
}


class _Commands(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in COMMANDS:
            ctx.fail(f"There is no command {shown(args[0])}. {suggestion(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


@app.callback(invoke_without_command=True)
def _canter(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Train reinforcement-learning agents, and see how they do. Start with: canter train ppo CartPole-v1"""
    if version:
        say(f"canter {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    elif context.invoked_subcommand in ("learn", "tune", "ablate"):
        refuse_ranks(f"`canter {context.invoked_subcommand}`")


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command in `args`, by default the process's own, and returns its exit status."""
    os.environ["MPLBACKEND"] = "Agg"  # pictures only go to files
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the encoding of a pipe
    with warnings.catch_warnings():
        warnings.showwarning = _OncePerWarning()
        try:
            words = learn.with_env_args(sys.argv[1:] if args is None else args)
            typed = compare.with_json_value(spread_env_kwargs(words))
            return app(typed, prog_name="canter", standalone_mode=False) or 0
        except (RunError, ImportError) as error:
            complain("error", str(error))
        except OSError as error:
            complain("error", f"{described(error)}.")
        except typer.Abort:
            return 130
        except Exception as error:
            # A usage error. Its class is Click's in some releases of Typer, and Typer's own in others.
            if not hasattr(error, "format_message"):
                raise
            complain("error", error.format_message())
            return 2
    return 1


class _OncePerWarning:
    """Shows a warning without its place in the source, and once: libraries keep resetting Python's own record."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in self._seen:
            self._seen.add(str(message))
            complain("warning", str(message).replace("WARN: ", "", 1))

"""`canter compare`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from canter.cli.output import complain, say
from canter.experiment.errors import RunError

REPORT = Path("comparison.html")
_STANDARD_OUTPUT = "-"
_INPUTS = "Run folders or score files, one a method. NAME=PATH names one, and paths with the same name are one method."
_JSON = "Print only JSON. With a file, write it there and print the tables."


def _option(flag: str, metavar: str, help: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar=metavar, help=help)


def compare(
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help=_INPUTS)],
    normalize: Annotated[
        str | None,
        typer.Option(
            "--normalize",
            "--normalise",
            metavar="SCALE",
            help="atari, a file of random and human scores, or none for scores that already share a scale.",
        ),
    ] = None,
    margin: Annotated[
        str | None, _option("--margin", "X", "The largest difference that does not matter, for equivalence tests.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "--html", metavar="FILE", help=f"The HTML report; {REPORT} by default.")
    ] = None,
    no_html: Annotated[bool, typer.Option("--no-html", help="Write no report.")] = False,
    json: Annotated[str | None, _option("--json", "[FILE]", _JSON)] = None,
    csv: Annotated[Path | None, _option("--csv", "FILE", "Write each task's results there.")] = None,
    key: Annotated[
        str | None, _option("--key", "KEY", "What to read from logs, such as eval/mean_reward, or a file's column.")
    ] = None,
    episodes: Annotated[
        str | None, _option("--episodes", "N", "How many of a run's last episodes make its score; 100 by default.")
    ] = None,
    steps: Annotated[str | None, _option("--steps", "N", "Score each run as it was at this step.")] = None,
    columns: Annotated[
        str | None, _option("--columns", "KIND", "What a wide file's columns are: runs, tasks or methods.")
    ] = None,
    exclude: Annotated[list[str] | None, _option("--exclude", "TASK", "Leave a task out. Repeat it for more.")] = None,
    alpha: Annotated[str, _option("--alpha", "P", "The chance of any false verdict, over all tasks.")] = "0.05",
    confidence: Annotated[str, _option("--confidence", "P", "That of the intervals.")] = "0.95",
    resamples: Annotated[str, _option("--resamples", "N", "For the bootstrap.")] = "50000",
    seed: Annotated[str, _option("--seed", "S", "Seeds the bootstrap.")] = "0",
) -> None:
    """Compare methods over tasks and seeds, with intervals and a verdict on each task. One input is summed up alone."""
    if out is not None and no_html:
        raise RunError("--out asks for a report, and --no-html for none. Keep one.")
    json_file = None if json in (None, _STANDARD_OUTPUT) else Path(str(json))
    read = [*inputs, *(text.partition("=")[2] for text in inputs), normalize or ""]
    _check_outputs([path for path in (out, csv, json_file) if path is not None], read)

    from canter.experiment.comparing import comparison

    result = comparison.compare(
        *inputs,
        normalize=normalize,
        margin=margin,
        alpha=alpha,
        confidence=confidence,
        resamples=resamples,
        seed=seed,
        key=key,
        episodes=episodes,
        steps=steps,
        columns=columns and columns.lower(),
        exclude=exclude or (),
    )
    written = []
    for what, path, save in (
        ("report", out, result.save_html),
        ("JSON", json_file, result.save_json),
        ("CSV", csv, result.save_csv),
    ):
        if path is not None:
            save(path)
            written.append(f"The {what} is in {path}")
    if json == _STANDARD_OUTPUT:
        typer.echo(result.to_json())
        return
    if out is None and not no_html:
        try:
            result.save_html(REPORT)
            written.insert(0, f"The report is in {REPORT}")
        except RunError as error:  # nobody asked for it, and the tables are still worth having
            complain("note", f"{error} --out names another place for the report.")
    for line in [*str(result).split("\n"), *[""] * bool(written), *written]:
        say(line)


def _check_outputs(outputs: list[Path], read: list[str]) -> None:
    taken = {os.path.realpath(os.path.expanduser(text)): "is an input" for text in read if text}
    for path in outputs:
        if (real := os.path.realpath(path.expanduser())) in taken:
            raise RunError(f"{path} {taken[real]}, and would be overwritten. Choose another name for the output.")
        taken[real] = "is named for two outputs"


def with_json_value(args: Sequence[str]) -> list[str]:
    """Gives a bare `--json` of `canter compare` the value that the parser needs.

    Scores come in JSON files too, so the next word is the file to write only if nothing is lost by that.
    """
    filled = list(args)
    for at, arg in enumerate(args if filled[:1] == ["compare"] else ()):
        if arg == "--json" and not _is_destination("".join(args[at + 1 : at + 2])):
            filled[at] = f"--json={_STANDARD_OUTPUT}"
    return filled


def _is_destination(word: str) -> bool:
    """A name that is free, an empty file as `mktemp` leaves, or an earlier comparison."""
    path = Path(word).expanduser()
    if word == _STANDARD_OUTPUT or not os.path.isfile(path):
        is_plain = not word.startswith("-") and not set(word) & set("=*?[") and not os.path.lexists(path)
        return word == _STANDARD_OUTPUT or (is_plain and path.suffix.lower() == ".json")

    from canter.experiment.comparing.documents import MADE_BY

    with path.open("rb") as file:
        start = file.read(64)
    return not start or f'"made_by": "{MADE_BY}"'.encode() in start

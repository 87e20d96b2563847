"""`canter convert`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli import demonstrations
from canter.cli.output import for_shell, say
from canter.cli.parameters import Trust
from canter.experiment.errors import RunError, described


class Format(str, enum.Enum):
    CANTER = "canter"
    SB3 = "sb3"


def convert(
    source: Annotated[
        Path, typer.Argument(metavar="FILE", help="A model, a VecNormalize file, a replay buffer or demonstrations.")
    ],
    out: Annotated[
        Path | None, typer.Argument(metavar="OUT", help="A new file. By default FILE_canter or FILE_sb3, beside it.")
    ] = None,
    to: Annotated[Format, typer.Option("--to", help="The format to write.")] = Format.CANTER,
    statistics: Annotated[
        Path | None, typer.Option("--statistics", metavar="FILE", help="A saved VecNormalize for a model to carry.")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option("--learning-rate", metavar="RATE", min=0, help="In place of a model's schedule.")
    ] = None,
    trust: Trust = False,
    env: Annotated[
        str | None, typer.Option("--env", metavar="ID", help="Put demonstrations in this environment's spaces.")
    ] = None,
    alignment: demonstrations.AlignmentOption = demonstrations.Alignment.AUTO,
    data_format: demonstrations.DataFormat = None,
    overwrite: demonstrations.Overwrite = False,
) -> None:
    """Rewrite one of Stable-Baselines3's files in canter's format, or go back; or convert demonstrations."""
    if demonstrations.names_demonstrations(source.expanduser()):
        if to is not Format.CANTER or statistics or learning_rate is not None or trust:
            raise RunError("--to, --statistics, --learning-rate and --trust are not for demonstrations.")
        return demonstrations.convert(source, out, env, alignment, demonstrations.save_options(data_format, overwrite))
    if env or data_format or overwrite or alignment is not demonstrations.Alignment.AUTO:
        raise RunError("--env, --alignment, --data-format and --overwrite are for demonstrations.")

    from canter.store.archive import open_archive
    from canter.store.paths import path_for_loading, path_for_saving

    candidates = [Path(str(path_for_loading(source.expanduser(), suffix))) for suffix in ("zip", "pkl")]
    source = next((file for file in candidates if file.is_file()), candidates[0])
    try:
        with open_archive(source, "model", "VecNormalize", "replay buffer") as archive:
            kind, lineage = archive.kind, archive.read(":algorithm") if archive.kind == "model" else []
        out = (out or source.with_name(f"{source.stem}_{to.value}{source.suffix}")).expanduser()
        out = Path(str(path_for_saving(out, "zip" if kind == "model" else "pkl")))
        _refuse_to_replace(out)
        if kind == "model":
            options = {} if learning_rate is None else {"learning_rate": learning_rate}
            _convert_model(
                _algorithm(source, lineage).load(source, device="cpu", trust=trust, **options), out, to, statistics
            )
        elif statistics or learning_rate is not None:
            raise RunError(f"--statistics and --learning-rate are for a model, and {source} holds a {kind}.")
        else:
            _convert_other(source, out, to, kind, trust)
    except (ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:  # as loading a model may raise
        raise RunError(described(error).replace("trust=True", "--trust") + ".") from error


def _refuse_to_replace(path: Path) -> None:
    if path.exists():
        raise RunError(f"{path} exists already. Name another file, or delete that one.")


def _algorithm(source: Path, lineage: list[str]) -> Any:
    from canter.experiment.algorithms import saved_class

    if not lineage or saved_class(lineage[0]) is None:  # its base would leave out what it adds
        name = lineage[0] if lineage else "an algorithm"
        raise RunError(f"{source} was saved by {name} that is not canter's. Load it with that class, and save it again")
    return saved_class(lineage[0])


def _convert_model(model: Any, out: Path, to: Format, statistics: Path | None) -> None:
    from canter import foreign
    from canter.store.archive import writing
    from canter.store.lost import find_lost
    from canter.training.sharing import adopt_statistics

    if statistics:
        adopt_statistics(model, statistics.expanduser())
    model._warn_if_statistics_apart("the new file lacks them too")
    if to is Format.CANTER:
        model.save(out)
        say(f"Wrote {for_shell(out)}, for canter.{type(model).__name__}.load.")
        for name in dict.fromkeys(lost.option for value in vars(model).values() if (lost := find_lost(value))):
            say(f"Its {name} was stored only as code. It predicts, and to learn it needs load(..., {name}=...).")
        return
    beside = out.with_name(f"{out.stem}_vecnormalize.pkl")
    if model.normalization is not None:
        _refuse_to_replace(beside)
    with writing(out) as file:  # the model appears last, so that it is never without its statistics
        loader = foreign.write_model(model, file)
        if model.normalization is not None:
            foreign.write_statistics(model.normalization, beside)
    say(f"Wrote {for_shell(out)}, for {loader}.load.")
    if model.normalization is not None:
        say(f"Wrote {for_shell(beside)}, for VecNormalize.load: the model needs these statistics.")


def _convert_other(source: Path, out: Path, to: Format, kind: str, trust: bool) -> None:
    from canter import foreign
    from canter.training.plain_files import load_from_pkl, save_to_pkl

    value = load_from_pkl(source, trust=trust)
    writer = foreign.write_statistics if kind == "VecNormalize" else foreign.write_buffer
    save_to_pkl(out, value) if to is Format.CANTER else writer(value, out)
    say(f"Wrote {for_shell(out)}, a {kind} for {'canter' if to is Format.CANTER else 'Stable-Baselines3'}.")

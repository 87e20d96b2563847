"""What `canter record`, `canter info` and `canter convert` say and do about demonstrations."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli.output import counted, for_shell, number, say, say_facts
from canter.experiment.errors import RunError

if TYPE_CHECKING:
    from canter.demonstrations import Demonstrations


class Storage(str, enum.Enum):
    HDF5 = "hdf5"
    ARROW = "arrow"
    PARQUET = "parquet"


class Alignment(str, enum.Enum):
    AUTO = "auto"
    SAME = "same"
    NEXT = "next"


DataFormat = Annotated[Storage | None, typer.Option("--data-format", help="A Minari dataset's; hdf5 by default.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the demonstrations that are there.")]
AlignmentOption = Annotated[
    Alignment, typer.Option("--alignment", help="Which record of a .demo file has an observation's action.")
]


def save_options(data_format: Storage | None, overwrite: bool) -> dict[str, Any]:
    return {"overwrite": overwrite} | ({} if data_format is None else {"data_format": data_format.value})


def checked_target(out: Path, options: dict[str, Any]) -> None:
    from canter.demonstrations.files import check_target

    try:
        check_target(out, **options)
    except RunError as error:
        text = str(error).replace("pass overwrite=True", "add --overwrite").replace("data_format", "--data-format")
        raise RunError(text) from None


def names_demonstrations(source: Path) -> bool:
    """Whether `canter convert` should take it for that. A model is a file, whose `.zip` may be left out."""
    from canter.demonstrations.minari_format import local_root

    if source.suffix.lower() in (".demo", ".npz"):
        return True
    has_model = any(Path(f"{source}{suffix}").is_file() for suffix in ("", ".zip", ".pkl"))
    return not has_model and (source.is_dir() or (local_root() / source).is_dir())


def say_summary(demos: Demonstrations) -> None:
    returns, ended = demos.returns, sum(episode.terminated for episode in demos.episodes)
    facts = {
        "episodes": f"{demos.n_episodes:,}: {ended:,} terminated and {demos.n_episodes - ended:,} truncated",
        "steps": f"{demos.n_steps:,}",
        "return": f"{number(returns.mean())}, from {number(returns.min())} to {number(returns.max())}",
        "observations": _space(demos, demos.observation_space),
        "actions": _space(demos, demos.action_space) + ", with masks" * demos.has_masks,
    }
    say_facts(facts)
    for note in demos.notes:
        say(note)


def _space(demos: Demonstrations, space: Any) -> str:
    text = f"{space.dtype}{list(space.shape)}" if demos.layout == "guessed" else " ".join(str(space).split())
    return text if len(text) <= 200 else f"{text[:200]}..."


def describe(source: str, alignment: Alignment) -> None:
    from canter.demonstrations import as_demonstrations

    say_summary(as_demonstrations(source, alignment=alignment.value))


def convert(source: Path, out: Path | None, env: str | None, alignment: Alignment, options: dict[str, Any]) -> None:
    from canter.demonstrations import as_demonstrations
    from canter.envs.make import make_env
    from canter.experiment.environments import bare_id, resolve_env

    if out is None:
        raise RunError("Name the new demonstrations too: a .demo file, or a folder for a Minari dataset.")
    checked_target(out, options)
    demos = as_demonstrations(source, alignment=alignment.value)
    if env is not None:
        with make_env(bare_id(resolve_env(env))) as made:
            demos = demos.fitted(made.observation_space, made.action_space, owner=env)
    demos.save(out, **options)
    say(f"Wrote {for_shell(out)}, with {counted(demos.n_episodes, 'episode')}.")
    for note in demos.notes:
        say(note)

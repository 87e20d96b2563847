"""`canter variants`."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import typer

from canter.cli.loading import load_pytorch
from canter.cli.output import counted, say

_Names = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[A B]", help="Of sb3, cleanrl, baselines, tianshou and mlagents. Two or more show what differs."
    ),
]
_GAP = "  "
_FAMILY_NAMES = {"atari": "Atari", "mujoco": "MuJoCo"}
_FIGURES = ("n_envs", "n_steps", "batch_size", "n_epochs", "learning_rate", "clip_range", "ent_coef", "vf_coef")
_FIGURES += ("gamma", "gae_lambda", "max_grad_norm")  # type: ignore[assignment]
_KEY = (
    "Tasks with images take the Atari settings, and all others the MuJoCo ones. lin_X falls from X to 0, and "
    "lin_X_to_Y to Y. Change an option with `canter train ppo ENV --variant NAME --set OPTION=VALUE`."
)
_NOTES = {
    "max_episode_frames": ({"baselines"}, "baselines stops Space Invaders at 300000 frames."),
    "batch_size": (
        {"cleanrl", "baselines"},
        "cleanrl and baselines cut a rollout into 4 minibatches on Atari and 32 on MuJoCo, whatever its size.",
    ),
    "n_steps": ({"mlagents"}, "mlagents takes 10240 steps of all environments together."),
    "normalize": ({"mlagents"}, "mlagents normalises observations inside its networks, and leaves rewards alone."),
}


class _Row(NamedTuple):
    label: str
    cells: Sequence[str] = ()


def variants(names: _Names = None) -> None:
    """Show what each variant of PPO sets, or how two of them differ."""
    load_pytorch()

    from canter.experiment import variants as known

    chosen = list(dict.fromkeys(map(known.variant_name, names or known.VARIANTS)))
    only_differences = len(names or ()) > 1
    columns = {family: [known.resolved_variant(name, family) for name in chosen] for family in known.FAMILIES}
    of_games = [*known.OF_THE_GAME, *known.OF_THE_STACK, *known.OF_THE_ATARI_WRAPPERS]
    others = [*_FIGURES, *of_games, "normalize", *known.OF_NORMALIZATION]
    sections = {
        "Learner": [key for key in columns["mujoco"][0] | columns["atari"][0] if key not in others],
        "Hyperparameters": _FIGURES,
        "Atari games": of_games,
        "Normalisation": ["normalize", *known.OF_NORMALIZATION],
    }
    width, shown = shutil.get_terminal_size((100, 24)).columns, list[str]()
    for title, keys in sections.items():
        rows = {key: found for key in keys if (found := _rows(key, columns, only_differences))}
        if rows:
            shown += rows
            for line in _table(_Row(title, chosen), [row for found in rows.values() for row in found], width):
                say(line)
            say()
    notes = [note for key, (about, note) in _NOTES.items() if key in shown and about.intersection(chosen)]
    count = [f"They differ in {counted(len(shown), 'option')}."] * only_differences
    for paragraph in [*count, *notes, _KEY] if shown else ["They do not differ."]:
        for line in textwrap.wrap(paragraph, min(width, 120)):
            say(line)


def _rows(key: str, columns: dict[str, list[dict[str, Any]]], only_differences: bool) -> list[_Row]:
    """One row or, if the families have other values, one for each under the option's name."""
    values = {
        family: [one.get(key, "-") for one in column]
        for family, column in columns.items()
        if any(key in one for one in column)
    }
    if not values:
        return []
    first, *rest = values.values()
    is_split = any(row != first for row in rest)
    kept = {family: row for family, row in values.items() if not only_differences or row.count(row[0]) < len(row)}
    if not kept:
        return []
    if not is_split:
        return [_Row(f"  {key}", [*map(_spelled, first)])]
    return [_Row(f"  {key}"), *(_Row(f"    {_FAMILY_NAMES[one]}", [*map(_spelled, row)]) for one, row in kept.items())]


def _spelled(value: Any) -> str:
    """As `--set` takes it, to four digits."""
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower()


def _table(head: _Row, rows: list[_Row], width: int) -> Iterator[str]:
    """A label that leaves too little room for the values goes on a line above them."""
    widths = [max(map(len, column)) for column in zip(*(row.cells for row in [head, *rows] if row.cells))]
    room = max(min(24, width - sum(widths) - len(_GAP) * len(widths)), 0)
    for label, cells in [head, _Row("-" * room, ["-" * size for size in widths]), *rows]:
        if cells and len(label) > room:
            yield label
            label = ""
        yield _GAP.join([label.ljust(room), *map(str.ljust, cells, widths)]).rstrip()

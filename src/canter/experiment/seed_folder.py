"""A folder of runs that differ only in their seeds."""

import dataclasses
import json
from pathlib import Path

from canter.experiment.errors import RunError, described
from canter.experiment.folder import SEEDS_FILE, Run, check_same, create_run, open_run, run_folder_of, runs_in
from canter.experiment.seeds import seeds_for
from canter.experiment.settings import Settings, differences
from canter.experiment.values import as_count, as_seed
from canter.store.atomic import write_file

FORMAT = 1
MOST_SEEDS = 10_000
_LARGEST_FILE = 1 << 18


@dataclasses.dataclass(frozen=True)
class SeedFolder:
    folder: Path
    seeds: list[int]
    """All that have been asked for, with or without a run folder by now."""

    def folder_of(self, seed: int) -> Path:
        return self.folder / f"seed_{seed}"

    @property
    def curve_file(self) -> Path:
        return self.folder / "learning-curve.png"

    def present(self) -> dict[int, Run]:
        folders = {seed: self.folder_of(seed) for seed in self.seeds}
        return {seed: open_run(folder) for seed, folder in folders.items() if run_folder_of(folder)}

    def runs(self, settings: Settings, count: int) -> list[Run]:
        """The first `count`. Those that have no folder get one, with `settings` but for the seed."""
        present = self.present()
        return [
            present.get(seed) or create_run(dataclasses.replace(settings, seed=seed), self.folder_of(seed))
            for seed in self.seeds[:count]
        ]

    def check_same(self, settings: Settings) -> None:
        """Raises unless these are the runs that `settings`, with the first seed, stand for."""
        if settings.seed != self.seeds[0]:
            raise RunError(
                f"{self.folder} already holds runs with other settings: --seed was {self.seeds[0]}, and is now "
                f"{settings.seed}. Leave it out to go on with them, or choose a new folder."
            )
        for seed, run in self.present().items():
            check_same(run, dataclasses.replace(settings, seed=seed))


def is_seed_folder(folder: Path) -> bool:
    return (folder / SEEDS_FILE).is_file()


def open_seed_folder(folder: Path) -> SeedFolder:
    path = folder / SEEDS_FILE
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise RunError("it is far too large to be a list of seeds.")
        document = json.loads(path.read_bytes())
        if (version := as_count("format", document["format"])) > FORMAT:
            raise RunError(f"it has format {version}, from a newer canter; this one reads up to {FORMAT}.")
        seeds = document["seeds"]
        if not isinstance(seeds, list) or not 0 < len(seeds) <= MOST_SEEDS:
            raise RunError(f"seeds must be a list of 1 to {MOST_SEEDS:,} numbers.")
        return SeedFolder(folder, list(dict.fromkeys(as_seed("each seed", seed) for seed in seeds)))
    except RunError as error:
        raise RunError(f"Cannot read {path}: {error}") from error
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise RunError(f"Cannot read {path}: it is damaged ({described(error)}).") from error


def claim_seeds(folder: Path, settings: Settings, count: int) -> SeedFolder:
    """Notes in `folder` that it is for at least `count` runs of `settings`. The caller holds its lock."""
    seeds = seeds_for(settings, count)
    if is_seed_folder(folder):
        earlier = open_seed_folder(folder)
        earlier.check_same(settings)
        if len(earlier.seeds) >= count:
            return earlier
        seeds = list(dict.fromkeys(earlier.seeds + seeds))[:count]
    write_file(folder / SEEDS_FILE, json.dumps({"format": FORMAT, "seeds": seeds}).encode() + b"\n")
    return SeedFolder(folder, seeds)


def seeds_in(folder: Path) -> list[Run]:
    """The runs directly in `folder` if they are seeds of one experiment, however they got there, and else none."""
    if is_seed_folder(folder):
        return list(open_seed_folder(folder).present().values())
    runs = [] if run_folder_of(folder) else list(map(open_run, runs_in(folder)))
    first = runs[0].settings if runs else None
    are_alike = first and not any(
        differences(first, dataclasses.replace(run.settings, seed=first.seed)) for run in runs
    )
    return runs if are_alike and len({run.settings.seed for run in runs}) == len(runs) > 1 else []

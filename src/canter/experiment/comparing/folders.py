"""Finding the runs in a tree of folders: canter's, Stable-Baselines3's, the RL Zoo's and CleanRL's."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from canter.experiment.comparing.names import algorithms_in, run_stem, task_in
from canter.experiment.comparing.scores import listed, note
from canter.experiment.errors import RunError
from canter.experiment.folder import Run, open_run, run_folder_of
from canter.experiment.seed_folder import is_seed_folder, open_seed_folder
from canter.experiment.yaml_files import read_yaml
from canter.log.monitor_files import env_id_of
from canter.log.reading.finding import files_of, logged_format

EVALUATIONS, EVALUATION_KEY = "evaluations.npz", "eval/mean_reward"
"""What `EvalCallback` writes."""
_FORMATS = ("monitor", "csv", "json", "tensorboard")
"""The better of two logs of one run is the earlier here."""
_MOST_FOLDERS = 50_000
_CLEANRL = re.compile(r"(?P<task>.+?)__(?P<method>.+)__(?P<seed>\d+)__\d+")
_SEED = re.compile(r"(?<![a-z])seed[\s_=-]*(\d+)", re.IGNORECASE)
_OF_TESTS = re.compile(r"(eval|evaluation|test)s?([_.-]?(envs?|logs?|monitors?))?", re.IGNORECASE)
_ONE_ENV = re.compile(r"(^|[_.-])(env|rank|worker)[_-]?\d+$|(^|\.)\d+(\.\d+)?$")
_PLAIN_FOLDERS = ("log", "logs", "tb", "tb_logs", "tensorboard", "monitor", "monitors", "train", "runs")


class Found(NamedTuple):
    path: Path
    format: str
    """That of `files`, or "canter"."""
    files: list[Path]
    parts: tuple[str, ...]
    """The folders between the input and the run's own."""
    task: str
    method: str = ""
    seed: str | None = None
    run: Run | None = None
    name: str = ""
    """Its path below the input, where nothing else says what it is a run of."""


def is_log(file: Path) -> bool:
    return logged_format(file) in _FORMATS or file.name == EVALUATIONS or run_folder_of(file) is not None


def find_runs(root: Path, key: str | None) -> list[Found]:
    """Those in the folder `root` or below it, or that of the log `root`. A `key` may rule out monitor files."""
    if root.is_file() and not run_folder_of(root):
        return [_foreign(root, logged_format(root) or "npz", [root], root.parent)]
    formats = _FORMATS if key is None or key.startswith("monitor/") else (*_FORMATS[1:], "npz")
    found = list(_walk(run_folder_of(root) or root, root, formats, key, set()))
    if not found:
        files = sorted(path for path in root.iterdir() if path.suffix.lower() in (".csv", ".json", ".tsv"))
        advice = f" To read a score file, name it, as in {files[0]}." if files and key is None else ""
        logs = "monitor files, progress.csv or TensorBoard logs" if key is None else f"logs that could have {key}"
        raise RunError(f"{root} has no runs: neither canter's, nor {logs}.{advice}")
    # One script may write a monitor file here and a TensorBoard log there, and they must not count as two runs.
    unsure = [each for each in found if each.run is None and not each.method]
    best = min((each.format for each in unsure), key=formats.index, default=None)
    if doubles := [each for each in unsure if each.format != best]:
        places = listed((str(each.path) for each in doubles), 3)
        note(f"In {root}, only {best} logs are read, since others may be of the same runs. Passed over: {places}.")
    return [each for each in found if each not in doubles]


def _walk(folder: Path, root: Path, formats: tuple[str, ...], key: str | None, seen: set[Path]) -> Iterator[Found]:
    if (real := folder.resolve()) in seen:  # a link such as `latest`
        return
    seen.add(real)
    if len(seen) > _MOST_FOLDERS:
        raise RunError(f"{root} has over {_MOST_FOLDERS:,} folders. Name the ones with the runs.")
    if run_folder_of(folder):
        run = open_run(folder)
        method = "-".join(filter(None, [run.settings.algorithm, run.settings.variant]))
        yield Found(
            folder, "canter", [], _parts(folder, root)[:-1], run.settings.env, method, str(run.settings.seed), run
        )
        return
    if is_seed_folder(folder):
        seeds = open_seed_folder(folder)
        if absent := [str(seed) for seed in seeds.seeds if not run_folder_of(seeds.folder_of(seed))]:
            note(f"{folder} has no run for these of its seeds: {listed(absent)}.")
    inner = [Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith((".", "__"))]
    inner.sort(key=lambda path: (path.is_symlink(), path))
    below = {path: list(_walk(path, root, formats, key, seen)) for path in inner}
    of_tests = [path for path in inner if _OF_TESTS.fullmatch(path.name) and not any(each.run for each in below[path])]
    nested = [each for path in inner if path not in of_tests for each in below[path]]
    own = list(_directly_in(folder, root, formats, key))
    tests = [each for path in of_tests for each in below[path]]
    if own and not any(each.run or each.method for each in nested):
        if len(nested) > 1 or any(each.format == own[0].format for each in nested):
            note(f"{folder} has a log of its own, so those in its folders are passed over, such as {nested[0].path}.")
        yield from own
    else:
        if own or (nested and tests):
            note(f"{(own or tests)[0].path} is passed over, as not one of the training runs in {folder}.")
        yield from nested or tests


def _directly_in(folder: Path, root: Path, formats: tuple[str, ...], key: str | None) -> Iterator[Found]:
    if key == EVALUATION_KEY and (folder / EVALUATIONS).is_file():
        yield _foreign(folder, "npz", [folder / EVALUATIONS], root)
        return
    name, files = next(
        ((name, files) for name in formats if name != "npz" and (files := files_of(folder, name))), ("", [])
    )
    if name != "monitor":
        yield from [_foreign(folder, name, files, root)] if files else []
        return
    # Files that are only numbered are the environments of one run.
    groups: dict[tuple[str, str | None], list[Path]] = {}
    for file in files:
        stem = _ONE_ENV.sub("", file.name[: -len("monitor.csv")].rstrip("._-"))
        groups.setdefault((stem, env_id_of(file)), []).append(file)
    training = [group for (stem, _), group in groups.items() if not _OF_TESTS.fullmatch(stem)] or list(groups.values())
    for group in training:
        yield _foreign(folder if len(training) == 1 else group[0], name, group, root)


def _parts(path: Path, root: Path) -> tuple[str, ...]:
    return path.relative_to(root).parts if path.is_relative_to(root) else ()


def _foreign(path: Path, format: str, files: list[Path], root: Path) -> Found:
    folder = Path(os.path.abspath(files[0].parent))
    parts = tuple(part for part in _parts(path, root) if part.lower() not in _PLAIN_FOLDERS)
    if match := _CLEANRL.fullmatch(folder.name):
        return Found(path, format, files, parts[:-1], match["task"], match["method"], match["seed"])
    for arguments in sorted(folder.glob("*/args.yml")):  # the RL Zoo's
        with contextlib.suppress(RunError, LookupError, TypeError):
            said = read_yaml(arguments).data
            seed = said.get("seed") if isinstance(said, dict) else None
            seed = str(seed) if isinstance(seed, int) and seed >= 0 else None
            return Found(path, format, files, parts[:-1], str(said["env"]), str(said["algo"]), seed)
    names = [*Path(os.path.abspath(root)).parts[-2:], *parts]
    task = next(filter(None, map(env_id_of, files_of(folder, "monitor") if format != "monitor" else files)), None)
    task = task or next(filter(None, map(task_in, reversed(names))), None)
    task = task or "/".join(part for part in parts[:-1] if run_stem(part) is None and not algorithms_in(part))
    seeds = [match[1] for part in parts if (match := _SEED.search(part))]
    name = re.sub(r"[._-]*monitor\.csv$", "", "/".join(parts), flags=re.IGNORECASE)
    return Found(path, format, files, parts[:-1], task, "", seeds[-1] if seeds else None, name=name)

"""From the logs of runs to their scores, and from their names and settings to the methods that they are runs of."""

import itertools
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from canter.experiment.aggregate import RETURN_KEYS
from canter.experiment.comparing.differences import disagreement, flat_settings
from canter.experiment.comparing.folders import EVALUATION_KEY, Found
from canter.experiment.comparing.names import algorithms_in, kind_of, task_key
from canter.experiment.comparing.scores import EPISODES, Reading, Score, final_score, listed, note
from canter.experiment.errors import RunError, described
from canter.experiment.text import counted
from canter.log.monitor_files import env_id_of, read_episodes, start_time_of
from canter.log.reading import LogError, Series, has_logs, read_rows, series_in
from canter.log.reading.finding import files_of, monitor_rows
from canter.log.reading.rows import Row

_MEAN_RETURN, _MONITOR_RETURN, _CLEANRL_RETURN = RETURN_KEYS[0], "monitor/r", "charts/episodic_return"
_KEYS = (_MONITOR_RETURN, _CLEANRL_RETURN, *RETURN_KEYS, EVALUATION_KEY)
_OF_EPISODES = ("monitor/", "charts/episodic_", "eval/episodic_")
"""Keys that have a value for each episode begin so."""
_FRAME_SKIP = 4


def scores_of(found: Sequence[Found], reading: Reading, name: str) -> list[Score]:
    """Their `method` is empty, unless they cannot all be seeds of one. `name` is the input's, for messages."""
    found = _with_algorithms(found)
    try:
        scored = [(each, score) for each in _finished(found) if (score := _score(each, reading)) is not None]
    except LogError as error:
        raise RunError(str(error)) from error
    if not scored:
        raise RunError(f"No run of {name} has logged a score{f' at step {reading.steps:,}' if reading.steps else ''}.")
    if (fault := _conflict(scored)) is None:
        return _pooled(scored)
    for method_of in _ways_to_part(found):
        parted = [(each, score._replace(method=method_of(each))) for each, score in scored]
        if all(score.method for _, score in parted) and _conflict(parted) is None:
            return _pooled(parted)
    raise RunError(fault)


def _with_algorithms(found: Sequence[Found]) -> Sequence[Found]:
    """SB3 names its logs `PPO_1` and `A2C_1`, and those are not two seeds of one method."""
    methods = [" ".join(algorithms_in(each.name)) for each in found]
    if len(set(methods) - {""}) < 2:
        return found
    methods = [each.method or method or kind_of(each.name) or each.name for each, method in zip(found, methods)]
    return [each._replace(method=method) for each, method in zip(found, methods)]


def _pooled(scored: list[tuple[Found, Score]]) -> list[Score]:
    """Only their names can hint that other libraries' runs are of unlike settings or tasks."""
    kinds: dict[tuple[str, str], dict[str, list[Found]]] = {}
    for each, score in scored:
        kinds.setdefault((score.method, task_key(score.task)), {}).setdefault(kind_of(each.name), []).append(each)
    for by_kind in kinds.values():
        if len(groups := [runs[0] for kind, runs in by_kind.items() if kind and len(runs) > 1]) > 1:
            note(
                f"{groups[0].path} and {groups[1].path} are taken for seeds of one method on one task. If they are "
                "not, give each method as an input of its own, and name each run's folder after its task."
            )
    return [score for _, score in scored]


def _ways_to_part(found: Sequence[Found]) -> list[Callable[[Found], str]]:
    """By what the runs say of themselves, and else by the folders that they are in, at one depth."""

    def folder_at(depth: int) -> Callable[[Found], str]:
        return lambda each: "".join(each.parts[depth : depth + 1])

    return [lambda each: each.method, *map(folder_at, range(max(len(each.parts) for each in found)))]


def _conflict(scored: list[tuple[Found, Score]]) -> str | None:
    """Why some two runs that would be taken for seeds of one method on one task are not."""
    groups: dict[tuple[str, str], list[tuple[Found, Score]]] = {}
    for each, score in scored:
        groups.setdefault((score.method, task_key(score.task)), []).append((each, score))
    for (first, first_score), *others in groups.values():
        seeds = {first.seed: first}
        for each, score in others:
            why = disagreement(first_score.settings, score.settings)
            if why is None and "" != first.method != each.method != "":
                why = f"are runs of {first.method} and of {each.method}"
            if why is not None:
                return (
                    f"{first.path} and {each.path} {why}, so they are not seeds of one method. Give each method as an "
                    "input of its own, such as NAME=FOLDER or 'NAME=PATTERN*'."
                )
            if each.seed is not None and (twin := seeds.setdefault(each.seed, each)) is not each:
                return (
                    f"{twin.path} and {each.path} are both seed {each.seed}, and a run may count only once. Move one."
                )
    return None


def _finished(found: Sequence[Found]) -> list[Found]:
    """Canter's runs say whether they have ended. Those that have not count only where none of their kind has."""

    def kind(each: Found) -> tuple[str, str, tuple[str, ...]]:
        return each.method, each.task, each.parts

    kept = []
    for _, group in itertools.groupby(sorted(found, key=kind), kind):
        runs = list(group)
        unfinished = [each for each in runs if each.run is not None and not each.run.is_finished]
        are_kept = len(unfinished) == len(runs)
        if unfinished:
            fate = "scored as far as they have come" if are_kept else "left out"
            note(f"Runs that are not finished are {fate}: {listed(str(each.path) for each in unfinished)}.")
        kept += [each for each in runs if are_kept or each not in unfinished]
    return kept


def _score(found: Found, reading: Reading) -> Score | None:
    if (logged := _logged(found, reading)) is None:
        note(f"{found.path} is left out: it has logged no score.")
        return None
    key, series = logged
    window = (reading.episodes or EPISODES) if key.startswith(_OF_EPISODES) else 1
    if reading.episodes and not key.startswith(_OF_EPISODES):
        raise RunError(f"{found.path} has only {key}, and not each episode's return, so --episodes cannot apply to it.")
    if (final := final_score(series, window, reading.steps, str(found.path))) is None:
        return None
    if key in (_MONITOR_RETURN, _CLEANRL_RETURN, _MEAN_RETURN):
        count = _window_of(found) if key == _MEAN_RETURN else window
        quantity = f"the mean return of the last {counted(count, 'training episode')}"
    else:
        quantity = f"the last {key}" if window == 1 else f"the mean of the last {window:,} values of {key}"
    settings = flat_settings(found.run.settings) if found.run else None
    return Score("", found.task, None, final[0], str(found.path), final[1], quantity, settings)


def _window_of(found: Found) -> int:
    return found.run.settings.options.get("stats_window_size", EPISODES) if found.run else EPISODES


def _logged(found: Found, reading: Reading) -> tuple[str, Series] | None:
    """A monitor inside the Atari wrappers counts frames, which are turned into the agent's steps."""
    if found.format == "npz":
        if reading.key not in (None, EVALUATION_KEY):
            raise RunError(f"{found.files[0]} has only {EVALUATION_KEY}, and not {reading.key}.")
        return EVALUATION_KEY, _evaluations(found.files[0])
    keys = _KEYS if reading.key is None else (reading.key,)
    if found.run is None:
        is_monitor = found.format == "monitor"
        rows = monitor_rows(found.files) if is_monitor else read_rows(found.path, found.format, wanted=keys)
        if is_monitor:
            _note_if_in_turn(found.files)
        counts_frames = is_monitor and "NoFrameskip" in (env_id_of(found.files[0]) or "")
    else:
        rows, counts_frames = _own_rows(found, reading, keys), found.run.settings.atari
    if not rows:
        return None
    key, series = series_in(rows, keys, found.path)
    is_in_frames = counts_frames and key.startswith("monitor/")
    return key, series._replace(steps=series.steps // _FRAME_SKIP) if is_in_frames else series


def _note_if_in_turn(files: list[Path]) -> None:
    """The environments of one run play at the same time."""
    starts = sorted((start, file) for file in files if (start := start_time_of(file)) is not None)
    if len(starts) > 1:
        (start, first), (later, last) = starts[0], starts[-1]
        if (episodes := read_episodes([str(first)])) and start + episodes[-1]["t"] < later:
            note(
                f"{last} began after {first} had ended, and they are read as one run, since they are only numbered. "
                "If they are two, give each a folder, or a name such as seed1.monitor.csv."
            )


def _own_rows(found: Found, reading: Reading, keys: Sequence[str]) -> list[Row]:
    """The mean in the log is that of the monitors' last episodes, at exact steps, and is much the quicker to read."""
    assert found.run is not None
    if not has_logs(found.run.folder):
        return []
    monitors = files_of(found.run.logs, "monitor")
    needs_episodes = bool(reading.episodes) or _window_of(found) != EPISODES
    if monitors and keys[0].startswith("monitor/") and (needs_episodes or reading.key):
        return monitor_rows(monitors)
    rows = read_rows(found.run.folder, episodes=False, wanted=keys)
    if reading.key or any(_MEAN_RETURN in row.values for row in rows):
        return rows
    return monitor_rows(monitors) if monitors else rows


def _evaluations(path: Path) -> Series:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            return Series(arrays["timesteps"].astype(int), arrays["results"].astype(float).mean(1))
    except (ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise RunError(f"{path} is damaged, or is not from EvalCallback ({described(error)}).") from error

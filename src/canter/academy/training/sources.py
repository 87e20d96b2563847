"""Where a brain's first weights come from: `init_path` and `--initialize-from`."""

import os
from pathlib import Path

from canter.academy.settings.schema import BehaviorSettings, CheckpointSettings
from canter.academy.training.folder import MODEL, ResultsFolder
from canter.academy.training.names import stem_for
from canter.academy.training.status import DamagedSave, read_status
from canter.experiment.errors import RunError


def donor_of(checkpoints: CheckpointSettings) -> ResultsFolder | None:
    """The run that `--initialize-from` names."""
    if checkpoints.initialize_from is None:
        return None
    donor = ResultsFolder(Path(checkpoints.results_dir).expanduser() / Path(checkpoints.initialize_from).expanduser())
    if not donor.path.is_dir():
        raise RunError(f"--initialize-from needs an earlier run. {donor.missing_run()}")
    return donor


def first_weights(brain: str, settings: BehaviorSettings, checkpoints: CheckpointSettings) -> Path | None:
    """As in ML-Agents, an `init_path` without a folder is looked for among the brain's files in the earlier run."""
    donor, typed = donor_of(checkpoints), settings.init_path
    if donor is not None and not os.path.dirname(typed or ""):
        path = donor.path / _stem_in(donor, brain) / (typed or MODEL)
    elif typed is None:
        return None
    else:
        path = Path(typed).expanduser()
    if path.is_dir():
        path /= MODEL
    if path.suffix == ".pt" or (not path.exists() and path.with_suffix(".pt").exists()):
        raise RunError(
            f"{brain} cannot start from {path.with_suffix('.pt')}, which is a checkpoint of mlagents-learn. canter's "
            f"are .zip files, such as {MODEL}."
        )
    if not path.is_file():
        raise RunError(f"{brain} cannot start from {path}: there is no such file.")
    return path


def _stem_in(donor: ResultsFolder, brain: str) -> str:
    try:
        brains = read_status(donor.status_file)[0].brains
    except DamagedSave:  # the models may be all that was kept
        return stem_for(brain, ())
    if brain not in brains or brains[brain].is_watched:
        trained = ", ".join(name for name, each in brains.items() if not each.is_watched) or "none"
        raise RunError(
            f"{donor.path} has no model for {brain} to start from; it trained {trained}. To start only some brains "
            "from it, or one from another's model, give each an init_path in place of --initialize-from."
        )
    return brains[brain].stem

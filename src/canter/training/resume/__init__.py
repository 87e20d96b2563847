"""Checkpoints that a run goes on from exactly (docs/resume.md)."""

from canter.store.state import ResumeWarning
from canter.training.resume.folder import Folder, newest_checkpoint
from canter.training.resume.lock import FolderInUse, FolderLock
from canter.training.resume.run import Run, checkpointed
from canter.training.resume.settings import ResumeError

__all__ = [
    "Folder",
    "FolderInUse",
    "FolderLock",
    "ResumeError",
    "ResumeWarning",
    "Run",
    "checkpointed",
    "newest_checkpoint",
]

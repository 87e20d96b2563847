"""Checkpoints that a run goes on from exactly (docs/resume.md)."""

import importlib
from typing import TYPE_CHECKING

from canter.training.resume.lock import FolderInUse, FolderLock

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

if TYPE_CHECKING:
    from canter.store.state import ResumeWarning
    from canter.training.resume.folder import Folder, newest_checkpoint
    from canter.training.resume.run import Run, checkpointed
    from canter.training.resume.settings import ResumeError
else:
    _HOMES = {"ResumeError": "settings", "Run": "run", "checkpointed": "run"}

    def __getattr__(name: str) -> object:
        """All but the lock need PyTorch, and a folder is locked before anything else is started."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'folder')}"), name)

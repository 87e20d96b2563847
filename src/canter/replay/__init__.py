"""Record one PyTorch step and replay it as machine code. This package knows nothing about reinforcement learning.

record -> compiler (lower, simplify, memory, emit, jit) -> program, with `safety` deciding what may be skipped
and `step` choosing between a program and eager PyTorch.
"""

from canter.replay.control import backward, refuse, require, scan, stop_if, unrecorded, watch
from canter.replay.cuda.driver import has_graphs
from canter.replay.current import OncePerSeal, is_recording, is_sealed, seal, unseal
from canter.replay.noise import Noise, draw, supplying
from canter.replay.replayer import aligned
from canter.replay.runtime import Backend, BackendReport, Piece, Runtime, resolve_backend
from canter.replay.safety.origins import trusted
from canter.replay.scratch import HasScratch, Scratch
from canter.replay.step import ReplayError, Shortcut, Step

__all__ = [
    "Backend",
    "BackendReport",
    "HasScratch",
    "Noise",
    "OncePerSeal",
    "Piece",
    "ReplayError",
    "Runtime",
    "Scratch",
    "Shortcut",
    "Step",
    "aligned",
    "backward",
    "draw",
    "has_graphs",
    "is_recording",
    "is_sealed",
    "refuse",
    "require",
    "resolve_backend",
    "scan",
    "seal",
    "stop_if",
    "supplying",
    "trusted",
    "unrecorded",
    "unseal",
    "watch",
]

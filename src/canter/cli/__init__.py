"""The `canter` command, one module a subcommand.

These modules import PyTorch, Gymnasium and matplotlib only inside functions, so that help and slips come back at once.
"""

from canter.cli.app import main

__all__ = ["main"]

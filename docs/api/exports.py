"""Tells Griffe, which reads the source for the API reference, what the packages that import lazily export."""

from typing import Any

import griffe


class LazyExports(griffe.Extension):
    """Such a package computes its `__all__`, and imports the same names under `TYPE_CHECKING`."""

    def on_module_members(self, *, mod: griffe.Module, **kwargs: Any) -> None:
        lazy = [name for name, member in mod.members.items() if member.is_alias and not member.runtime]
        if mod.is_init_module and lazy and not mod.exports:
            mod.exports = list(lazy)

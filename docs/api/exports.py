"""Tells Griffe, which reads the source for the API reference, which names belong in it."""

from typing import Any

import griffe


class PublicNames(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **kwargs: Any) -> None:
        """A package that imports lazily computes its `__all__`, and imports the same names under `TYPE_CHECKING`."""
        lazy = [name for name, member in mod.members.items() if member.is_alias and not member.runtime]
        if mod.is_init_module and lazy and not mod.exports:
            mod.exports = list(lazy)

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        """Leaves out what a constructor assigns without a docstring, which mostly repeats its arguments."""
        if constructor := cls.members.get("__init__"):
            for name, member in list(cls.members.items()):
                is_bare = not member.is_alias and member.is_attribute and not member.docstring
                if is_bare and constructor.lineno <= member.lineno <= constructor.endlineno:
                    del cls.members[name]

"""Config files, in the RL Zoo's format (docs/configs.md).

`files` finds an environment's entry in a YAML file or, through `scripts`, a Python one. `entries` puts the Zoo's keys
in canter's terms, and `overrides` lays the command's options over them. `names` finds the classes that are named,
`keywords` checks their arguments, and `parts` does both for wrappers and callbacks. `writing` goes the other way.
"""

from canter.experiment.config.writing import entry_of, write_config

__all__ = ["entry_of", "write_config"]

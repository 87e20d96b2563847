"""Errors that say what became of a name from Stable-Baselines 2 or an early Stable-Baselines3."""

from canter.legacy.guidance import (
    HER,
    Guided,
    advice_for,
    guide_module,
    guided,
    hint,
    lazy_names,
    missing_attribute,
    refusal,
    submodule,
)

__all__ = [
    "HER",
    "Guided",
    "advice_for",
    "guide_module",
    "guided",
    "hint",
    "lazy_names",
    "missing_attribute",
    "refusal",
    "submodule",
]

"""The settings of `canter learn`, from either of the ML-Agents formats and from flags (docs/learn-config.md)."""

from canter.academy.settings.loading import load_settings
from canter.academy.settings.schema import BehaviorSettings, RunSettings, SettingsWarning
from canter.academy.settings.writing import behavior_as_data, settings_as_data, settings_as_yaml

__all__ = [
    "BehaviorSettings",
    "RunSettings",
    "SettingsWarning",
    "behavior_as_data",
    "load_settings",
    "settings_as_data",
    "settings_as_yaml",
]

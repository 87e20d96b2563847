"""What to say of a key that is not known where it stands: it may be mistyped, misplaced, or from the other format."""

import dataclasses
from collections.abc import Sequence

from canter.academy.settings import schema
from canter.experiment.errors import folded, nearest, shown

_OLD_KEYS = {
    "default": "default_settings",
    "trainer": "trainer_type",
    "use_recurrent": "network_settings.memory, which is left out for no memory",
    "use_curiosity": "reward_signals.curiosity, which is left out for no curiosity",
    "curiosity_strength": "reward_signals.curiosity.strength",
    "curiosity_enc_size": "reward_signals.curiosity.network_settings.hidden_units",
    "pretraining": "behavioral_cloning",
    "play_against_current_self_ratio": "self_play.play_against_latest_model_ratio",
    "num_update": "hyperparameters.steps_per_update",
    "train_interval": "hyperparameters.steps_per_update",
    "parameter_randomization": "environment_parameters, at the top of the file",
    "resampling_interval": "gone: samplers go under environment_parameters, and are drawn from for each episode",
}
_OTHER_NAMES = {"env": "env_path", "torch_device": "device", "lambda": "lambd", "std": "st_dev", "lr": "learning_rate"}
_HOMES = {
    "a behavior's name, under behaviors": schema.BehaviorSettings,
    "hyperparameters, for ppo": schema.PPOSettings,
    "hyperparameters, for sac": schema.SACSettings,
    "network_settings": schema.NetworkSettings,
    "network_settings.memory": schema.MemorySettings,
    "a reward signal, such as reward_signals.extrinsic": schema.SignalSettings,
    "reward_signals.gail": schema.GAILSettings,
    "behavioral_cloning": schema.BehavioralCloningSettings,
    "hyperparameters, for online_bc or offline_bc": schema.CloningSettings,
    "self_play": schema.SelfPlaySettings,
    "completion_criteria": schema.CompletionCriteria,
    "env_settings": schema.EnvSettings,
    "engine_settings": schema.EngineSettings,
    "checkpoint_settings": schema.CheckpointSettings,
    "torch_settings": schema.TorchSettings,
}


def unknown_key(name: str, where: str, known: Sequence[str], *, is_skipped: bool = False) -> str:
    verdict = f"{shown(name)} is not a setting of {where}{', and has no effect' * is_skipped}."
    return f"{verdict} {_advice(folded(name), known)}".rstrip()


def _advice(key: str, known: Sequence[str]) -> str:
    if key in _OLD_KEYS and "trainer" not in known:
        return f"It is a key of the old format, and is now {_OLD_KEYS[key]}."
    if _OTHER_NAMES.get(key) in known:
        return f"Did you mean {_OTHER_NAMES[key]}?"
    if key in _names(schema.RunSettings) and "trainer" not in known:
        return "It belongs at the top of the file, with no indentation."
    if key in ("extrinsic", "curiosity", "gail", "rnd"):
        return "It belongs under reward_signals."
    homes = [home for home, cls in _HOMES.items() if key in _names(cls)]
    if homes and "trainer" not in known:
        is_general = sum(home.startswith("hyperparameters") for home in homes) > 1
        return f"It belongs under {'hyperparameters' if is_general else homes[0]}."
    if match := nearest(key, known):
        return f"Did you mean {match}?"
    return f"Choose from {', '.join(known)}." if len(known) <= 16 else ""


def _names(cls: type) -> set[str]:
    return {each.name for each in dataclasses.fields(cls)}

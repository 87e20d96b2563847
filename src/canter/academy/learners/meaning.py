"""What ML-Agents' settings mean to any of canter's algorithms."""

from typing import Any

import torch

from canter.academy.networks import network_arguments
from canter.academy.records import BrainSpec
from canter.academy.settings.schema import BehaviorSettings, ScheduleName
from canter.experiment.errors import RunError
from canter.ops.schedules import LinearSchedule

LAST_LEARNING_RATE = 1e-10


def scheduled(name: ScheduleName, start: float, end: float) -> float | LinearSchedule:
    return LinearSchedule(float(start), end, 1.0) if name == "linear" else float(start)


def signal_arguments(settings: BehaviorSettings, spec: BrainSpec) -> dict[str, dict[str, Any]]:
    """A model's `reward_signals`."""
    if not settings.reward_signals:
        raise RunError("reward_signals is empty, which leaves nothing to learn from.")
    arguments = {}
    for name, signal in settings.reward_signals.items():
        own = {key: value for key, value in vars(signal).items() if key != "network_settings"}
        if name != "extrinsic":
            own["network_settings"] = network = network_arguments(signal.network_settings, spec)
            network.pop("memory_size", None)  # reading the config has warned of it
        arguments[name] = own
    return arguments


def model_for(algorithm: Any, spec: BrainSpec, policy: Any, **options: Any) -> Any:
    """A model with the brain's spaces and no environment."""
    options["device"] = options.get("device") or "auto"
    model = algorithm(policy, None, _init_setup_model=False, **options)
    vars(model).update(observation_space=spec.observation_space, action_space=spec.action_space, n_envs=1)
    model._setup_model()
    if model.seed is None:  # as `learn` does, so that seeding the process makes a run repeatable
        model._runtime.noise.seed(torch.randint(1 << 62, (2,), device="cpu").tolist())
    return model

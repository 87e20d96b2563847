"""An off-policy model for a dataset, where there may be no environment."""

import warnings
from typing import Any

import gymnasium

from canter.demonstrations import DemonstrationError, Demonstrations, as_demonstrations, to_replay_buffer
from canter.demonstrations.fitting import spec_of


def check_dataset(model: Any, data: Demonstrations) -> None:
    if model.use_masking and not data.has_masks:
        raise ValueError(f"The model has use_masking=True, and there are no action masks in {data.name}.")
    if model._stored_memory_size():
        raise ValueError(
            "A policy with memory learns from the states that it stored while acting, which no dataset has."
        )


def model_for_dataset(algorithm: Any, policy: Any, dataset: Any, options: dict[str, Any]) -> Any:
    if "env" in options:
        raise TypeError(
            f"from_dataset takes no env. With one, make {algorithm.__name__}(policy, env), and give the dataset to "
            "OfflineTrainer as buffer=."
        )
    data, stand_in = as_demonstrations(dataset), gymnasium.Env[Any, Any]()
    if data.layout == "guessed":
        raise DemonstrationError(
            f"{data.name} does not say what its spaces are. Pass as_demonstrations(dataset, observation_space, "
            "action_space) in its place."
        )
    if data.layout == "brain" and data is not dataset and spec_of(data.observation_space, data.action_space).continuous:
        warnings.warn(
            f"{data.name} does not keep the bounds of its actions, so this model's run from -1 to 1. For an "
            "environment's own, pass as_demonstrations(dataset, env.observation_space, env.action_space).",
            stacklevel=3,
        )
    stand_in.observation_space, stand_in.action_space = data.observation_space, data.action_space
    # With the stand-in the constructor checks the spaces, and turns images channels first, as with any environment.
    model = algorithm(policy, stand_in, **{"buffer_size": data.n_steps + 1, "learning_starts": 0} | options)
    model.env = None
    check_dataset(model, data)
    to_replay_buffer(data, model.replay_buffer)
    return model

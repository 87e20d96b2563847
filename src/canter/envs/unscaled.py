"""A step's observations as a replay buffer holds them: unscaled, and with the true last one of each episode."""

from typing import Any

import numpy as np

from canter.envs.lookup import is_kind, vec_layers
from canter.envs.reshape import VecTransposeImage
from canter.envs.stepping import snapshot
from canter.envs.structure import leaf_at, leaves


def ending_in(space: Any, observations: Any, finals: dict[int, Any]) -> Any:
    """A copy of a step's observations, with the last one of each episode that ended in place of the next's first."""
    result = snapshot(observations)
    if type(result) is np.ndarray:
        for index, final in finals.items():
            result[index] = final
        return result
    for path, _ in leaves(space):
        for index, final in finals.items():
            leaf_at(result, path)[index] = leaf_at(final, path)
    return result


def unscaled_final(normalizer: Any, index: int, final: Any) -> Any:
    """An episode's last observation from before `VecNormalize`. Scaling it back would lose what was clipped."""
    if hasattr(normalizer, "get_original_terminal_obs"):
        return normalizer.get_original_terminal_obs(index)
    return normalizer.unnormalize_obs(final)


def as_model_sees(env: Any, normalizer: Any, observation: Any) -> Any:
    """An unscaled observation, rearranged as the wrappers outside `VecNormalize` rearrange the scaled one."""
    layers = vec_layers(env)
    for layer in reversed(layers[: layers.index(normalizer)] if normalizer in layers else []):
        if is_kind(layer, VecTransposeImage):
            observation = layer.transpose_observations(observation)
        elif layer.observation_space is not layer.venv.observation_space and (
            layer.observation_space != layer.venv.observation_space
        ):
            raise ValueError(
                f"{type(layer).__name__} changes observations after VecNormalize has scaled them, but a replay buffer "
                "holds them unscaled. Make VecNormalize the outer wrapper."
            )
    return observation

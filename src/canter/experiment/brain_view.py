"""A Gymnasium environment as a model from `canter learn` saw it."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from canter.envs.masks import get_action_masks, is_masking_supported
from canter.envs.translation import Translator
from canter.errors import RunError

_WHO = "the environment"


def has_brain_networks(model: Any) -> bool:
    return type(model.policy).__name__.startswith(("MLAgents", "POCA"))


def as_brain_sees(model: Any, env: gym.Env) -> gym.Env:
    """`env` with a brain's sensors, actions and masks if the model has those, and otherwise as it is."""
    try:
        translator = Translator(env.observation_space, env.action_space)
    except RunError:
        return env
    spec = translator.spec
    fits = (spec.observation_space, spec.action_space) == (model.observation_space, model.action_space)
    return BrainView(env, translator) if fits else env


class BrainView(gym.Wrapper):
    def __init__(self, env: gym.Env, translator: Translator) -> None:
        super().__init__(env)
        self._translator, self._brain = translator, translator.spec
        self.observation_space, self.action_space = self._brain.observation_space, self._brain.action_space
        self._latest: tuple[Any, Any] = None, None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._seen(observation, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        action = self._translator.action(self._brain.as_actions(action, 1), 0)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._seen(observation, info), reward, terminated, truncated, info

    def action_masks(self) -> np.ndarray:
        given = get_action_masks(self.env) if is_masking_supported(self.env) else None
        mask = self._translator.mask(*self._latest, _WHO, given)
        return np.ones(sum(self._brain.branches), bool) if mask is None else mask

    def _seen(self, observation: Any, info: Any) -> Any:
        self._latest = observation, info
        return self._brain.as_observation(tuple(self._translator.sensors(observation, _WHO)))

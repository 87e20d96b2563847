"""How a collector chooses actions: by the policy, with the model's exploration noise, or at random."""

import warnings
from types import MethodType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter import replay
from canter.data.collecting.modes import policy_of
from canter.envs.brain_spec import random_options
from canter.envs.masks import option_counts
from canter.envs.structure import is_nested, leaf_at, leaves, map_space, stack
from canter.nets.actions import centre_and_radius
from canter.nets.policies import BasePolicy, masking

_ON_THE_WAY = ("predict", "obs_to_tensor", "to_env_actions", "unscale_action")
"""Unless the user has replaced one of these, the checks and conversions of `predict` can be left out."""


class Actor:
    """It always acts on a row for every environment, so that one program serves however many are asking.

    :ivar memory: a recurrent policy's state after its latest decisions, each part [layers, env, hidden].
    """

    def __init__(self, model: Any, env: Any) -> None:
        self._model, self._space, self._n_envs = model, env.action_space, env.num_envs
        self._explorer: Any = None
        self._shortcut: replay.Shortcut | None = None
        self._starts = np.ones(self._n_envs, bool)
        self.memory: Any = None

    def prepare(self, random: bool, exploration_noise: bool) -> None:
        """Reads the model's settings, before each call of `collect`."""
        model, policy = self._model, policy_of(self._model)
        samples = getattr(policy, "in_training_step", False) or not getattr(policy, "deterministic_eval", True)
        self._random, self._deterministic = random, not samples
        self._predict = policy.predict if _is_canters(model.predict) else model.predict  # DQN's would explore unasked
        self._shortcut = None
        is_plain = isinstance(policy, BasePolicy) and not policy.is_recurrent and _is_canters(model.predict)
        if is_plain and all(_is_canters(getattr(policy, name)) for name in _ON_THE_WAY):
            step = policy._runtime.step("collect", MethodType(_choose, policy))
            self._shortcut, self._policy, self._device = (
                replay.Shortcut(step, self._deterministic),
                policy,
                policy.device,
            )
        if exploration_noise and not random and isinstance(model, BasePolicy):
            warnings.warn(
                "exploration_noise=True adds nothing to a bare policy's actions: the noise is the model's. "
                "Use Collector(model, ...).",
                stacklevel=5,
            )
        self._explores = exploration_noise and not random and hasattr(model, "_explorer")
        if self._explores:
            self._explorer = model._explorer(self._n_envs, self._explorer)
        uses_sde = any(getattr(part, "use_sde", False) for part in (policy, getattr(policy, "actor", None)))
        self._reset_sde = policy.reset_noise if uses_sde and samples and not random else None
        self._sde_period = getattr(model, "sde_sample_freq", -1)
        self._sampled_space = (
            self._space if getattr(model, "seed", None) is None else getattr(model, "action_space", self._space)
        )

    @property
    def runs_one_program(self) -> bool:
        """Whether acting without masks is no more than that, and so runs none of the user's code in Python."""
        return self._shortcut is not None and not (self._random or self._explores or self._reset_sde)

    def act(self, obs: Any, masks: np.ndarray | None, asking: list[int], index: int) -> tuple[Any, np.ndarray]:
        """Actions for the environments, and the same as a buffer holds them. `index` counts this call's steps."""
        if self._random:
            actions, self.memory = random_actions(self._sampled_space, self._n_envs, masks), None
            return actions, as_stored(self._space, actions)
        if self._reset_sde is not None and (index % self._sde_period if self._sde_period > 0 else index) == 0:
            with torch.no_grad():
                self._reset_sde(self._n_envs)
        if not self._explores:
            actions = self._ask(obs, masks, asking)
            return actions, as_stored(self._space, actions)
        with self._explorer.weights():
            actions = self._ask(obs, masks, asking)
        return self._explorer.perturb(actions, masks, asking)

    def _ask(self, obs: Any, masks: np.ndarray | None, asking: list[int]) -> Any:
        if self._shortcut is not None and masks is None:
            return self._policy.to_env_actions(self._shortcut(obs, self._device))
        actions, memory = self._predict(
            obs, state=self.memory, episode_start=self._starts, deterministic=self._deterministic, **masking(masks)
        )
        if len(asking) < self._n_envs and memory is not None:
            memory = self._of_asking(memory, asking)
        self.memory = memory
        return actions

    def _of_asking(self, memory: Any, asking: list[int]) -> Any:
        """The others have not acted on what the policy made of their rows, so they remember what they did before."""
        if not (isinstance(memory, tuple | list) and all(np.shape(part)[1:2] == (self._n_envs,) for part in memory)):
            raise ValueError(
                "For environments to advance unevenly, the state that predict returns must be a tuple of arrays, "
                f"each [layers, {self._n_envs} environments, ...]."
            )
        kept = [np.zeros_like(part) for part in memory] if self.memory is None else map(np.array, self.memory)
        merged = tuple(kept)
        for whole, part in zip(merged, memory):
            whole[:, asking] = part[:, asking]
        return merged

    def begin_episodes(self) -> None:
        self._starts, self.memory = np.ones(self._n_envs, bool), None
        if self._explorer is not None:
            self._explorer.end_episodes(list(range(self._n_envs)))

    def note(self, starts: np.ndarray, ended: list[int]) -> None:
        """After a step: which environments are now at an episode's start, and which have only just got there."""
        self._starts = starts
        if ended and self._explorer is not None:
            self._explorer.end_episodes(ended)


def _is_canters(method: Any) -> bool:
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("canter.")


def _choose(policy: BasePolicy, deterministic: bool, obs: Any) -> torch.Tensor:
    return policy._predict_step(obs, deterministic, None)


def as_stored(space: spaces.Space, actions: Any) -> np.ndarray:
    """A Box's actions scaled to [-1, 1], a Dict's or Tuple's end to end, and any others as they are."""
    if type(space) is spaces.Discrete:  # first, since the other tests take microseconds
        return np.array(actions)
    if isinstance(space, spaces.Box):
        centre, radius = centre_and_radius(space)
        return (actions - centre) / np.where(radius > 0, radius, 1)
    if not is_nested(space):
        return np.array(actions)
    parts = [np.asarray(leaf_at(actions, path)) for path, _ in leaves(space)]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def random_actions(space: spaces.Space, count: int, masks: np.ndarray | None) -> Any:
    """A batch from the space's own generator. With `masks`, each choice is uniform among the options they allow."""
    if masks is None:
        return stack(space, [space.sample() for _ in range(count)])
    choices = iter(random_options(space.np_random, option_counts(space), count, masks).T)

    def choose(leaf: Any) -> np.ndarray:
        if not (counts := option_counts(leaf)):
            return random_actions(leaf, count, None)
        chosen = np.stack([next(choices) for _ in counts], axis=1).reshape(count, *leaf.shape)
        return (chosen + getattr(leaf, "start", 0)).astype(leaf.dtype)

    return map_space(choose, space)

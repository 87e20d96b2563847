"""A model's policy in the other seats of a `SelfPlayVecEnv`."""

import copy
from typing import Any

import numpy as np
import torch

from canter.academy.self_play.weights import Weights, live_weights

Memory = tuple[np.ndarray, ...]


class Opponent:
    """:param normalizer: the `VecNormalize` through which the policy sees, if any."""

    def __init__(self, policy: Any, normalizer: Any) -> None:
        self.policy, self.normalizer = policy, normalizer if normalizer is not None and normalizer.norm_obs else None

    @classmethod
    def of(cls, model: Any) -> "Opponent":
        """It follows the model's training."""
        return cls(model.policy, model.get_vec_normalize_env())

    @classmethod
    def fixed(cls, model: Any) -> "Opponent":
        """A loaded model has no environment, and carries the statistics that it was trained under."""
        return cls(model.policy, getattr(model, "normalization", None) or model.get_vec_normalize_env())

    def twin(self) -> "Opponent":
        return Opponent(copy.deepcopy(self.policy), copy.deepcopy(self.normalizer))

    def weights(self) -> Weights:
        """Views of all that its choices depend on."""
        weights = live_weights(self.policy)
        statistics = {} if self.normalizer is None else self.normalizer.obs_rms
        for key, each in statistics.items() if isinstance(statistics, dict) else [("", statistics)]:
            weights |= {f"obs_rms {key} {name}": torch.from_numpy(getattr(each, name)) for name in ("mean", "var")}
        return weights

    def act(self, observations: Any, masks: np.ndarray | None, memories: list[Memory | None]) -> tuple[Any, list[Any]]:
        """Sampled actions for a batch, and the next memories. That of an agent's first move is None."""
        if self.normalizer is not None:
            observations = self.normalizer.normalize_obs(observations)
        masking = {} if masks is None or masks.all() else {"action_masks": masks}
        if not self.policy.is_recurrent:
            return self.policy.predict(observations, **masking)[0], memories
        blank = tuple([part.cpu().numpy() for part in self.policy.initial_state(1)])
        state = tuple([np.concatenate(parts, 1) for parts in zip(*[memory or blank for memory in memories])])
        actions, state = self.policy.predict(observations, state, np.zeros(len(memories), bool), **masking)
        return actions, [tuple([part[:, row : row + 1].copy() for part in state]) for row in range(len(memories))]

"""EnvPool's and SuperSuit's vector environments, which derive from Gymnasium's class and have rules of their own."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.base import VecEnvObs
from canter.envs.gymnasium_vector import GymnasiumVecEnv, split_infos
from canter.envs.structure import leaf_at, leaves, map_space


class EnvPoolVecEnv(GymnasiumVecEnv):
    """EnvPool resets on the step after an episode ends, and can step only the environments that need it."""

    def _refuse_if_unadaptable(self) -> None:
        config = self._core.config
        if config["batch_size"] != config["num_envs"] or config["max_num_players"] != 1:
            raise ValueError("Every environment of an EnvPool must act once on each step: no batch_size, one player.")
        if self.env is not self._core:
            raise ValueError(
                "Gymnasium's wrappers cannot follow EnvPool's partial resets. Use VecEnv wrappers instead."
            )

    def _reset_finished(self, observations: VecEnvObs, dones: np.ndarray) -> None:
        # Not `reset`, which with `episodic_life` would begin a new game after every lost life.
        ids = np.flatnonzero(dones).astype(np.int32)
        ignored = map_space(lambda leaf: np.zeros((len(ids), *leaf.shape), leaf.dtype), self.action_space)
        fresh, *_, columns = self._core.step(ignored, ids)
        rows = columns["env_id"]
        for path, _ in leaves(self.observation_space):
            leaf_at(observations, path)[rows] = leaf_at(fresh, path)
        for row, info in zip(rows, split_infos(columns, len(rows))):
            self.reset_infos[row] = info


class SuperSuitVecEnv(GymnasiumVecEnv):
    """SuperSuit resets in the same step, and lists infos that already hold the last observations."""

    def _single_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.env.observation_space, self.env.action_space

    def _end_episodes(self, observations: VecEnvObs, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """There is nothing left to do."""

    def _refuse_if_unadaptable(self) -> None:
        """All of them can be adapted."""


ADAPTERS: dict[str, type[GymnasiumVecEnv]] = {"envpool": EnvPoolVecEnv, "supersuit": SuperSuitVecEnv}
"""By the package that a class of the environment comes from."""

"""What a collector hands to a buffer."""

from typing import Any, NamedTuple

import numpy as np

from canter.envs.stepping import snapshot
from canter.envs.structure import map_space


class Transition(NamedTuple):
    """One environment's step. The masks are None unless they are kept."""

    obs: Any
    next_obs: Any
    action: Any
    reward: Any
    done: Any
    info: dict[str, Any]
    mask: Any
    next_mask: Any


class Step(NamedTuple):
    """Arrays of [env, ...], of which only the rows in `envs` are transitions. Nothing writes to them again."""

    envs: list[int]
    obs: Any
    next_obs: Any
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]
    masks: np.ndarray | None
    next_masks: np.ndarray | None
    memory: Any

    def row(self, env: int, space: Any) -> Transition:
        """A copy, which does not keep the other rows in memory."""
        obs, next_obs = (map_space(lambda _, rows: snapshot(rows[env]), space, of) for of in (self.obs, self.next_obs))
        mask, next_mask = (None if rows is None else rows[env] for rows in (self.masks, self.next_masks))
        outcome = self.actions[env], self.rewards[env], self.dones[env], self.infos[env]
        return Transition(obs, next_obs, *outcome, mask, next_mask)


def mask_arguments(masks: Any, next_masks: Any) -> dict[str, Any]:
    """The keywords for a replay buffer's `add`, which one that keeps no masks may not know."""
    return {} if masks is None else {"action_masks": masks, "next_action_masks": next_masks}

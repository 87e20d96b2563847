"""Rollouts in which the policy is told more than the observation: what is allowed, what it remembers, or both."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from canter.data.collector import Variables
from canter.data.rollout import as_array
from canter.envs.masks import read_masks, told_by
from canter.nets.recurrent import paired
from canter.replay.tree import map_leaves
from canter.training.rollouts import Rollout

if TYPE_CHECKING:
    from canter.training.on_policy import OnPolicyAlgorithm


class InformedRollout(Rollout):
    tensors = (*Rollout.tensors, "episode_starts")
    adds_more = True

    def __init__(self, model: OnPolicyAlgorithm, env: Any, callback: Any, buffer: Any, steps: int) -> None:
        super().__init__(model, env, callback, buffer, steps)
        self.uses_masks, self.remembers = model.use_masking, model.policy.is_recurrent
        self.act, self.act_step = self._act, self._act_step()
        self.shown: Variables = {}
        self.given: tuple[Any, ...] = ()

    def _memory(self, *states: Any) -> tuple[Any, ...]:
        """The episode starts, and every part of these states. A flat list of arrays is the cheapest to pass."""
        starts = np.asarray(self.state["_last_episode_starts"], np.float32)
        return starts, *[as_array(part) for state in states for part in state]

    def _act(self, obs: Any, device: torch.device) -> tuple[np.ndarray, ...]:
        masks = read_masks(self.env, self.model._last_told) if self.uses_masks else None
        self.shown = {"action_masks": masks, "use_masking": self.uses_masks}
        if not self.remembers:
            self.given = (masks,)
            return self.act_step.run((obs, masks), device)
        starts, *parts = self._memory(*self.state["_last_lstm_states"])
        results = self.act_step.run((obs, masks, starts, *parts), device)
        following = [torch.from_numpy(part).to(device) for part in results[3:]]
        self.given = masks, starts, *parts[: len(parts) // 2]
        self.shown |= {"episode_starts": starts, "lstm_states": paired(following)}
        return results[:3]

    def decide(self, index: int) -> tuple[Any, Variables]:
        actions, step = super().decide(index)
        step |= self.shown
        return actions, step

    def store(self, step: Variables) -> None:
        self.further = {"action_masks": step["action_masks"]} if self.uses_masks else {}
        if self.remembers:
            self.further["lstm_states"] = self.state["_last_lstm_states"]
            self.state["_last_lstm_states"] = step["lstm_states"]
        super().store(step)
        self.state["_last_told"] = told_by(step) if self.uses_masks else None

    def _refill_distribution(self, step: Variables) -> None:
        given = map_leaves(lambda part: None if part is None else self._to_tensor(part), self.given)
        with torch.no_grad():
            self.model.policy.action_distribution(self._to_tensor(step["obs_tensor"]), *given)

    def _last_values(self) -> np.ndarray:
        memory = self._memory(self.state["_last_lstm_states"].vf) if self.remembers else ()
        return self._values(self.state["_last_obs"], *memory)

    def _final_values(self, obs: Any, envs: list[int]) -> np.ndarray:
        if not self.remembers:
            return self._values(obs)
        parts = [as_array(part)[:, envs] for part in self.state["_last_lstm_states"].vf]
        return self._values(obs, np.zeros(len(envs), np.float32), *parts)

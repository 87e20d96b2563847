"""Rollouts that are not stored or valued in Stable-Baselines3's way. A model with the defaults has none.

The options are read when a rollout begins, and hold for it and for the update that learns from it.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter import replay
from canter.data.chunks import by_chunks, rows_of
from canter.data.rollout import as_array
from canter.envs.running_stats import RunningMeanStd
from canter.envs.spaces import get_action_dim
from canter.envs.structure import map_space
from canter.nets.observations import as_batch
from canter.nets.recurrent import paired
from canter.replay.tree import map_leaves
from canter.training.informed_rollouts import InformedRollout
from canter.training.rollouts import Rollout

Moments = tuple[float, float, float]
"""The mean, variance and count of all unscaled value targets so far."""
NO_RETURNS_YET: Moments = (0.0, 1.0, 0.0)
_CHUNK = 256
"""Observations that the critic takes at once, when it goes over a rollout again."""


def return_scale(moments: Moments) -> float:
    return math.sqrt(moments[1] + 1e-8)


class _Cut(NamedTuple):
    """An episode that was cut short."""

    row: int
    env: int
    final: Any
    """Its last observation as a batch of one, if that will be needed."""


class VariedRollout(Rollout):
    """Adds what cut episodes were worth to their rewards only at the end, so that it can do so again.

    With `return_scaling`, the buffer is all in units of reward until `on_rollout_end` has returned. Then its `values`
    and `returns` are put in the critic's units.
    """

    model: Any

    def __init__(self, model: Any, env: Any, callback: Any, buffer: Any, steps: int) -> None:
        self.entries = get_action_dim(model.action_space) if model.ratio == "per_entry" else 1
        """How many log-probabilities each action has."""
        super().__init__(model, env, callback, buffer, steps)
        self.horizon = model.time_horizon
        self._widen_log_probs()
        self.bootstraps, self.looks_ahead = model.truncation == "bootstrap", model.bootstrap_obs == "next"
        self.bootstraps |= self.signals is not None and self.signals.endless
        self.recomputes, self.scales = model.recompute_advantage, model.return_scaling
        self.cuts: list[_Cut] = []
        self.final_values: list[float] = []
        """The critic's output for each of `cuts`, if it `looks_ahead`."""
        self.added: Any = 0.0
        """What the reward of each of `cuts` has gained."""
        self.scale = 1.0

    def _act_step(self) -> replay.Step:
        if self.entries == 1:
            return super()._act_step()
        engine = self.model._runtime
        return engine.step("act", self.model._act_by_entry, noise=engine.noise)

    def _widen_log_probs(self) -> None:
        if self.entries > 1:
            self.buffer.log_probs = np.zeros((*self.buffer.values.shape, self.entries), np.float32)

    def run(self) -> bool:
        if not super().run():
            return False
        self._scale_targets()
        self.model._runtime.rollout = self
        return True

    def is_in(self, buffer: Any) -> bool:
        """Whether the buffer still holds this rollout."""
        return buffer.episode_starts is self.starts

    def _enter_environment(self, taken: int) -> int:
        if not (kept := super()._enter_environment(taken)):
            self.cuts, self.final_values = [], []
            self._widen_log_probs()
        return kept

    def _with_bootstrap(self, rewards: np.ndarray, ended: list[int], infos: list[dict[str, Any]]) -> np.ndarray:
        if not self.bootstraps:
            return rewards
        finals = {i: infos[i].get("terminal_observation") for i in ended if infos[i].get("TimeLimit.truncated")}
        if self.looks_ahead and (finals := {env: final for env, final in finals.items() if final is not None}):
            self.final_values += self._worth(finals).tolist()
        row, keeps = self.buffer.pos, self.looks_ahead and self.recomputes
        self.cuts += [_Cut(row, env, self._as_rows(final) if keeps else None) for env, final in finals.items()]
        return rewards

    def _as_rows(self, obs: Any) -> Any:
        """A copy of one observation or several, in the buffer's shapes and dtypes."""
        space = self.model.observation_space
        return map_space(
            lambda leaf, part: np.array(part, leaf.dtype).reshape(-1, *(leaf.shape or (1,))),
            space,
            as_batch(obs, space)[0],
        )

    def _estimate_advantages(self, values: np.ndarray, dones: np.ndarray) -> np.ndarray:
        self.starts, self.dones = self.buffer.episode_starts, np.array(dones)
        self.gamma = self._gamma()
        if self.recomputes:
            self.last_obs = self._as_rows(self.state["_last_obs"])
        return self._estimate(values, np.array(self.final_values, np.float32))

    def _estimate(self, last_values: np.ndarray, final_values: np.ndarray) -> np.ndarray:
        """From the critic's outputs: these two, and `values` in the buffer."""
        buffer, places = self.buffer, ([cut.row for cut in self.cuts], [cut.env for cut in self.cuts])
        if not self.looks_ahead:
            last_values, final_values = buffer.values[-1, :, None].copy(), buffer.values[places]
        if self.scales:
            self.scale = return_scale(self.state.get("_return_moments", NO_RETURNS_YET))
            buffer.values *= self.scale
        worth = self.gamma * self.scale * final_values
        buffer.rewards[places] += worth - self.added
        self.added = worth
        with self._in_segments():
            return super()._estimate_advantages(last_values * self.scale, self.dones)

    @contextlib.contextmanager
    def _in_segments(self) -> Iterator[None]:
        """For a while, the buffer shows an episode as cut short after every `horizon` steps that it has of it."""
        buffer = self.buffer
        starts, rewards = buffer.episode_starts, buffer.rewards
        if self.horizon is not None:
            rows = np.arange(len(starts))[:, None]
            ages = rows - np.maximum.accumulate(np.where(starts != 0, rows, 0))
            begins = (ages > 0) & (ages % self.horizon == 0)
            buffer.episode_starts, buffer.rewards = starts + begins, rewards.copy()
            buffer.rewards[:-1] += self.gamma * np.where(begins, buffer.values, 0)[1:]
        try:
            yield
        finally:
            buffer.episode_starts, buffer.rewards = starts, rewards

    def _scale_targets(self) -> None:
        if not self.scales:
            return
        buffer, statistic = self.buffer, RunningMeanStd()
        statistic.mean, statistic.var, statistic.count = self.state.get("_return_moments", NO_RETURNS_YET)
        statistic.update(buffer.returns.ravel())
        if math.isfinite(statistic.var):  # otherwise the update is about to raise, and the model should survive that
            self.state["_return_moments"] = float(statistic.mean), float(statistic.var), float(statistic.count)
        buffer.values, buffer.returns = buffer.values / self.scale, buffer.returns / self.scale

    # Between epochs

    def recompute(self) -> None:
        """Replaces the buffer's values, advantages and returns with those of the present critic."""
        buffer, engine, policy = self.buffer, self.model._runtime, self.model.policy
        is_flat, observations = buffer.generator_ready, buffer.observations
        engine.set_training_mode(policy, False)
        values, last, finals = self._revalue(
            observations if is_flat else map_leaves(buffer.swap_and_flatten, observations)
        )
        engine.set_training_mode(policy, True)
        buffer.values = np.ascontiguousarray(values.reshape(self.n_envs, -1).T)
        buffer.advantages, buffer.returns = np.zeros_like(buffer.values), np.zeros_like(buffer.values)
        self._estimate(last.reshape(-1, 1), finals)
        self._scale_targets()
        for name in ("values", "advantages", "returns") if is_flat else ():
            setattr(buffer, name, buffer.swap_and_flatten(getattr(buffer, name)))

    def _revalue(self, observations: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The values of `observations`, [env * time], of those after the last step, and of the cuts' last ones."""
        ends = [self.last_obs, *[cut.final for cut in self.cuts if cut.final is not None]]
        joined = map_space(lambda _, *parts: np.concatenate(parts), self.model.observation_space, *ends)
        size = min(_CHUNK, self.starts.size)
        of_ends = (
            by_chunks(self._values, joined, size).ravel() if self.looks_ahead else np.zeros(self.n_envs, np.float32)
        )
        return by_chunks(self._values, observations, size).ravel(), of_ends[: self.n_envs], of_ends[self.n_envs :]


class VariedInformedRollout(VariedRollout, InformedRollout):
    def _revalue(self, observations: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A memory is run forward again with the present weights, from its state at the start of the rollout."""
        if not self.remembers:
            return super()._revalue(observations)
        buffer, count = self.buffer, len(self.state["_last_lstm_states"].pi)
        kinds = ("hidden", "cell")[:count]
        memory = [as_array(getattr(buffer, f"{kind}_states_{part}")[0]) for part in ("pi", "vf") for kind in kinds]
        advance = self.model._runtime.step("recomputed values", self.model._advance_critic)
        steps = len(self.starts)
        finals: list[float] = []
        values, waiting = (
            np.empty((self.n_envs, steps), np.float32),
            [cut for cut in self.cuts if cut.final is not None],
        )

        def run(obs: Any, starts: np.ndarray) -> list[np.ndarray]:
            return advance(obs, starts.astype(np.float32), *memory, device=self.state["device"])

        for row in range(steps):
            value, *memory = run(rows_of(observations, np.arange(self.n_envs) * steps + row), self.starts[row])
            values[:, row] = value.ravel()
            while len(finals) < len(waiting) and (cut := waiting[len(finals)]).row == row:
                everywhere = rows_of(cut.final, np.zeros(self.n_envs, int))
                finals.append(run(everywhere, np.zeros(self.n_envs))[0].item(cut.env))
        return values.ravel(), run(self.last_obs, self.dones)[0].ravel(), np.array(finals, np.float32)


def advance_critic(policy: Any, obs: Any, starts: Tensor, *memory: Tensor) -> tuple[Tensor, ...]:
    """One step of a recurrent policy: the values, and the parts of the next states."""
    _, values, _, states = policy(obs, paired(memory), starts, deterministic=True)
    return values, *states.pi, *states.vf

"""The on-policy side of the collection loop: act, and write what happened into a rollout buffer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from canter import replay
from canter.data.collector import StepLocals, Variables, collect
from canter.data.packing import Packer, can_pack
from canter.data.rollout import overridden
from canter.envs.base import finished
from canter.envs.sealed import may_reuse_arrays
from canter.envs.stepping import snapshot
from canter.envs.structure import map_space, unstack
from canter.nets.device import obs_as_tensor
from canter.nets.observations import as_batch
from canter.nets.padding import rows_are_independent
from canter.ops.schedules import value_at
from canter.replay.tree import map_leaves
from canter.training.callbacks import is_silent, lasting_locals
from canter.training.sealing import rollout_is_sealed
from canter.training.signal_rollouts import SignalRollout

if TYPE_CHECKING:
    from canter.training.on_policy import OnPolicyAlgorithm

_STEPS_PER_NORMALIZATION = 64
"""ML-Agents' usual segment. Statistics that moved only between rollouts would put every ratio far from 1."""


class Rollout:
    """Collects one rollout. This runs for every step of every environment, so each microsecond here shows."""

    tensors: tuple[str, ...] = ("obs_tensor", "values", "log_probs")
    """The variables that a callback sees as tensors."""
    adds_more = False
    """Whether the buffer's `add` may get keywords."""
    collect: Any = staticmethod(collect)
    """Takes steps, as `data.collector.collect` does. A tensor environment's rollout has another."""

    def __init__(self, model: OnPolicyAlgorithm, env: Any, callback: Any, buffer: Any, steps: int) -> None:
        self.model, self.env, self.callback, self.buffer, self.steps = model, env, callback, buffer, steps
        self.state = vars(model)  # which spares the model's `__setattr__`
        self.n_envs = env.num_envs
        self.act: Callable[..., Any] = replay.Shortcut(self._act_step()).__call__  # a method is quicker to call
        self.reuses_arrays, self.adds_arrays = may_reuse_arrays(env), not overridden(buffer, "add")
        self.watch = model._runtime.safeguards.watch(model, env)
        self.left: tuple[int, bool] | None = None
        """Once a callback has called `set_env`: how many steps had been taken, and whether training goes on."""
        self.lasting: Variables = {}
        self.last_step: Variables = {}
        self.shows_steps = self.has_run = False
        self._packer = Packer(buffer) if can_pack(buffer) and not (self.adds_more or self.reuses_arrays) else None
        self.packer: Packer | None = None
        """What takes the steps while nobody can look at the buffer."""
        self.further: Variables = {}
        """Keywords for the buffer's `add`."""
        self.signals = None if model.signals is None else SignalRollout(model)

    def can_run(self, env: Any, callback: Any, buffer: Any, steps: int) -> bool:
        """Under the seal that it was made in. A subclass, or reward signals, may keep something of each rollout."""
        is_ready = not self.has_run or (type(self) is Rollout and self.signals is None)
        return (
            is_ready and env is self.env and callback is self.callback and buffer is self.buffer and steps == self.steps
        )

    def _act_step(self) -> replay.Step:
        engine = self.model._runtime
        return engine.step("act", self.model._act, noise=engine.noise)

    def run(self) -> bool:
        """False if the callback has stopped training."""
        model, callback = self.model, self.callback
        self.has_run = True
        self._reset_noise()
        callback.on_rollout_start()
        if self.state["_last_obs"] is None:
            self._enter_environment(0)
        elif self.signals is not None:
            self.signals.enter(self.env, self.state["_last_obs"])

        silent = is_silent(callback)
        if not silent and (lasting := lasting_locals(callback)) is not None:
            self.shows_steps, self.lasting = True, lasting
            self.lasting.update(self=model, env=self.env, rollout_buffer=self.buffer, n_rollout_steps=self.steps)
        observer = None if silent else self._observe
        seals = not replay.is_sealed() and rollout_is_sealed(model, self.env, callback, self.buffer)
        if seals:
            replay.seal()
        if self.collect is collect and replay.is_sealed():
            self.packer = self._packer
        try:
            first: int | None = 0
            take = _collect_and_normalize if vars(model.policy).get("normalize") is True else self.collect
            while first is not None and not take(self.env, self, range(first, self.steps), observer):
                first = self._after_interruption()
            if first is None:
                return False
            values = self._last_values()
        finally:
            self.flush()
            self.packer = None
            if seals:
                replay.unseal()

        if self.signals is not None:
            self.signals.reward(self.buffer)
        values = self._estimate_advantages(values, self.state["_last_episode_starts"])
        if self.shows_steps:
            self._show(self.last_step | {"values": values, "n_steps": self.steps})
        callback.on_rollout_end()
        if self.signals is not None:
            model._runtime.timed(self.signals.learn)()
            model._runtime.has_signalled = True
        return True

    def _gamma(self) -> float:
        """The discount of the policy's critic."""
        own = None if self.signals is None else self.signals.gamma
        return value_at(self.model.gamma, self.model._current_progress_remaining) if own is None else own

    def _estimate_advantages(self, values: np.ndarray, dones: np.ndarray) -> np.ndarray:
        """From the values of the observations after the last step. Returns what the buffer was told that they are."""
        is_stock = not overridden(self.buffer, "compute_returns_and_advantage")
        last_values = values if is_stock else self._to_tensor(values)
        if self.signals is None:
            self.buffer.compute_returns_and_advantage(last_values=last_values, dones=dones)
        else:
            self.signals.estimate_advantages(self.buffer, last_values, dones)
        return values

    def _reset_noise(self) -> None:
        if self.model.use_sde:
            with replay.supplying(self.model._runtime.noise):  # eagerly, since the matrices may have to change shape
                self.model.policy.reset_noise(self.n_envs)

    # `set_env` from a callback

    def _leave_environment(self, step: Variables, obs: Any, go_on: bool) -> None:
        """Has the step stored as the old environment's last, at which every episode is cut short."""
        self.state["_last_obs"], self.left = obs, (step["n_steps"] + 1, go_on)
        self.watch.examine(step, came_sound=True)
        finals = unstack(self.model.observation_space, step["new_obs"], self.n_envs)
        step["infos"] = [
            info if done else {"terminal_observation": final, "TimeLimit.truncated": True}
            for info, done, final in zip(step["infos"], step["dones"], finals)
        ]
        step["dones"] = np.ones(self.n_envs, bool)

    def _after_interruption(self) -> int | None:
        """The step to go on from, or None if training stops."""
        if self.left is None:
            return None
        (taken, go_on), self.left, self.state["_last_obs"] = self.left, None, None
        is_futile = self.model.n_envs != self.n_envs and self.state["num_timesteps"] >= self.state["_total_timesteps"]
        return self._enter_environment(taken) if go_on and not is_futile else None

    def _enter_environment(self, taken: int) -> int:
        """Returns how many of the steps `taken` the rollout keeps: none, if the number of environments is another."""
        model = self.model
        model._start_episodes()
        self.env, self.reuses_arrays = model.env, may_reuse_arrays(model.env)
        self.watch, self.lasting["env"] = model._runtime.safeguards.watch(model, model.env), model.env
        if self.signals is not None:
            self.signals.enter(model.env, self.state["_last_obs"], anew=model.n_envs != self.n_envs)
        if model.n_envs == self.n_envs:
            return taken
        self.n_envs = self.buffer.n_envs = model.n_envs
        self.buffer.reset()
        self._reset_noise()
        return 0

    # One step

    def decide(self, index: int) -> tuple[Any, Variables]:
        state = self.state
        if state["use_sde"] and index and state["sde_sample_freq"] > 0 and index % state["sde_sample_freq"] == 0:
            engine = self.model._runtime
            resample = engine.step("gSDE noise", self.model._reset_noise, noise=engine.noise)
            resample(self.n_envs, device=state["device"])
        obs = state["_last_obs"]
        if self.reuses_arrays:  # what the next step overwrites has not been stored yet
            obs, state["_last_episode_starts"] = snapshot((obs, state["_last_episode_starts"]))
            state["_last_obs"] = obs
        actions, values, log_probs = self.act(obs, state["device"])
        clipped = state["policy"].to_env_actions(actions)
        return clipped, {
            "obs_tensor": obs,
            "actions": actions,
            "clipped_actions": clipped,
            "values": values,
            "log_probs": log_probs,
            "n_steps": index,
        }

    def count(self) -> None:
        self.state["num_timesteps"] += self.n_envs

    def _to_tensor(self, arrays: Any) -> Any:
        return obs_as_tensor(arrays, self.state["device"])

    def _show(self, step: Variables) -> None:
        self.callback.update_locals(StepLocals(step, self.lasting, self.tensors, self._to_tensor))

    def _observe(self, step: Variables) -> bool:
        if self.shows_steps:
            self._show(step)
            self.last_step = step
            if isinstance(distribution := vars(self.state["policy"]).get("action_dist"), replay.HasScratch):
                distribution.refill_on_demand(functools.partial(self._refill_distribution, step))
        obs = self.state["_last_obs"]
        go_on = self.callback.on_step()
        self.adds_arrays = not overridden(self.buffer, "add")
        if self.state["_last_obs"] is None:
            self._leave_environment(step, obs, go_on)
            return False
        return go_on

    def _refill_distribution(self, step: Variables) -> None:
        with torch.no_grad():
            self.model.policy.get_distribution(self._to_tensor(step["obs_tensor"]))

    def _values(self, obs: Any, *memory: Any) -> np.ndarray:
        self.flush()  # since the critic may have to run eagerly
        engine = self.model._runtime
        estimate = engine.step("values", self.model._estimate_values, noise=engine.noise)
        return estimate.run((obs, *memory), self.state["device"])

    def _last_values(self) -> np.ndarray:
        return self._values(self.state["_last_obs"])

    def _final_values(self, obs: Any, envs: list[int]) -> np.ndarray:
        """Of observations at which the episodes of these environments were cut short."""
        return self._values(obs)

    def _worth(self, finals: dict[int, Any]) -> np.ndarray:
        """The value of each observation. Where nobody could tell, by the program that values a whole step."""
        space, envs = self.model.observation_space, list(finals)
        batches = [as_batch(final, space)[0] for final in finals.values()]
        if self.n_envs == 1 or not rows_are_independent(self.model.policy):
            return np.array([self._final_values(batch, [env]).item() for env, batch in zip(envs, batches)])
        spare = self.n_envs - len(envs)
        whole = map_space(lambda _, *rows: np.concatenate(rows), space, *batches, *batches[-1:] * spare)
        return self._final_values(whole, envs + envs[-1:] * spare).ravel()[: len(envs)]

    def _with_bootstrap(self, rewards: np.ndarray, ended: list[int], infos: list[dict[str, Any]]) -> np.ndarray:
        """An episode that was cut short, and not over, was still worth the value of where it had got to."""
        finals = {i: infos[i].get("terminal_observation") for i in ended if infos[i].get("TimeLimit.truncated")}
        if finals := {index: final for index, final in finals.items() if final is not None}:
            rewards = np.array(rewards, np.float32)
            rewards[list(finals)] += self._gamma() * self._worth(finals)
        return rewards

    def flush(self) -> None:
        """Brings the buffer's arrays up to date."""
        if self.packer is not None:
            self.packer.flush()

    def store(self, step: Variables) -> None:
        state = self.state
        rewards, dones, infos = step["rewards"], step["dones"], step["infos"]
        self.model._update_info_buffer(infos, dones)
        if self.signals is not None:
            rewards, infos = self.signals.add(step)
        if ended := finished(dones):
            rewards = self._with_bootstrap(rewards, ended, infos)
        actions, values, log_probs = step["actions"], step["values"], step["log_probs"]
        obs, starts = state["_last_obs"], state["_last_episode_starts"]
        if self.packer is not None:
            self.packer.add(obs, actions, rewards, starts, values, log_probs)
            if not replay.is_sealed():  # the policy runs eagerly, and may run the user's code
                self.flush()
                self.packer = None
        else:
            if not self.adds_arrays:
                actions = actions.reshape(-1, 1) if actions.ndim == 1 else actions
                values, log_probs = self._to_tensor((values, log_probs))
            self.buffer.add(obs, actions, rewards, starts, values, log_probs, **self.further)
        state["_last_obs"], state["_last_episode_starts"] = step["new_obs"], dones


def _collect_and_normalize(env: Any, rollout: Rollout, steps: range, observer: Any) -> bool:
    """`collect`, for a policy that may keep running statistics of its inputs."""
    update = getattr(rollout.model.policy, "update_normalization", None)
    if update is None:
        return rollout.collect(env, rollout, steps, observer)
    for first in steps[::_STEPS_PER_NORMALIZATION]:
        part = range(first, min(first + _STEPS_PER_NORMALIZATION, steps.stop))
        if not rollout.collect(env, rollout, part, observer):
            return False
        rollout.flush()
        rows = slice(part.start, part.stop)
        update(map_leaves(lambda leaf: leaf[rows].reshape(-1, *leaf.shape[2:]), rollout.buffer.observations))  # noqa: B023
    return True

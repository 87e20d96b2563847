"""A collector's side of the collection loop. Each environment is a slot, which asks for a decision when it is free."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from canter import replay
from canter.data.checks import Watch
from canter.data.collecting.actor import Actor
from canter.data.collecting.step import Step
from canter.data.collecting.stores import Store
from canter.data.collector import Variables, collect
from canter.data.tally import OpenTally, Tally
from canter.envs.base import finished
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.masks import final_mask, read_masks
from canter.envs.normalize import VecNormalize, unwrap_vec_normalize
from canter.envs.partial import PartialStepper, needs_lockstep
from canter.envs.sealed import may_reuse_arrays, runs_no_user_code
from canter.envs.stepping import snapshot
from canter.envs.structure import map_space
from canter.envs.unscaled import as_model_sees, ending_in, unscaled_final

_STEPS_PER_SEAL = 2048
"""As in `learn`, this is how soon a change made by another thread is noticed."""


@dataclass
class Order:
    """What one call of `collect` asks for, and how far it has got. Without `n_step`, the tally says when to stop."""

    tally: Tally
    n_step: int | None
    render: float | None
    options: dict[str, Any] | None
    waits_for_all: bool
    steps: int = 0


class Slots:
    """Keeps each environment's episode from one call to the next.

    :ivar state: what `Watch` reads and writes. `_last_obs` is None whenever the episodes cannot go on.
    :ivar why_not_unscaled: why observations from before a `VecNormalize` cannot be had, if they cannot.
    """

    def __init__(self, model: Any, env: Any, use_masking: bool) -> None:
        self.env, self.actor, self.use_masking = env, Actor(model, env), use_masking
        self.state: Variables = {"num_timesteps": 0, "_last_obs": None}
        self.watch = Watch(env, self.state, lambda: getattr(model, "check_finite", True))
        self.stepper = None if needs_lockstep(env) else PartialStepper(env)
        self.normalizer = unwrap_vec_normalize(env)
        self._first_scaler = next((layer for layer in vec_layers(env)[::-1] if is_kind(layer, VecNormalize)), None)
        self.why_not_unscaled: ValueError | None = None
        self.returns, self.lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        """Of the episodes in progress."""
        self.starts = np.ones(env.num_envs, bool)
        self.masks: np.ndarray | None = None
        self._all, self._space = list(range(env.num_envs)), env.observation_space
        self._reuses_arrays, self._has_box_actions = may_reuse_arrays(env), isinstance(env.action_space, spaces.Box)
        self._remembers = getattr(getattr(model, "policy", model), "is_recurrent", False)
        self._actions: Any = None

    def reset(self) -> Any:
        self.state["_last_obs"] = None
        obs = self.unscaled = snapshot(self.watch.reset())
        if self.normalizer is not None:
            try:
                self.unscaled = as_model_sees(self.env, self.normalizer, self.normalizer.get_original_obs())
            except ValueError as error:
                self.why_not_unscaled = error
        self.masks = read_masks(self.env) if self.use_masking else None
        self.returns[:] = self.lengths[:] = 0
        self.starts = np.ones(self.env.num_envs, bool)
        self.actor.begin_episodes()
        self.state["_last_obs"] = obs
        return snapshot(obs)

    def take_order(self, order: Order) -> None:
        self._order = order
        order.tally.current_rewards, order.tally.current_lengths = self.returns, self.lengths
        self._playing = self._all if order.n_step else order.tally.waiting()

    def run(self, store: Store) -> None:
        self._store = store
        is_plain = self.actor.runs_one_program and not (self.use_masking or self._order.render)
        self._seals = is_plain and store.is_stock and runs_no_user_code(self.env)
        store.begin()
        try:
            collect(self, self, itertools.takewhile(self._is_unfinished, itertools.count()), None)
        except BaseException:
            self.state["_last_obs"] = None
            raise
        finally:
            replay.unseal()
            store.flush()

    def _is_unfinished(self, _: int) -> bool:
        order = self._order
        return order.steps < order.n_step if order.n_step else bool(self._playing)

    # One step. The slots that are `_playing` count. Those that have `_moved` have new observations.

    def decide(self, index: int) -> tuple[Any, Variables]:
        if self._seals and index % _STEPS_PER_SEAL == 0:
            replay.seal()
        busy = () if self.stepper is None else self.stepper.under_way
        asking = self._all if self.stepper is None else self._playing
        if busy:
            asking = [env for env in asking if env not in busy]
        actions, stored = self.actor.act(self.state["_last_obs"], self.masks, asking, index)
        if self._has_box_actions:
            self.watch.examine_actions(stored)
        self._actions = _with_rows(self._actions, stored, asking) if busy else stored
        return actions, {"actions": actions}

    def step(self, actions: Any) -> Any:
        stepper, order = self.stepper, self._order
        is_whole = len(self._playing) == len(self._all) and order.waits_for_all and not order.options
        if stepper is None or (is_whole and not stepper.under_way):
            results, self._moved, self._counted = self.env.step(actions), self._all, self._playing
            return snapshot(results) if self._reuses_arrays else results
        results = stepper.step(actions, self._playing, order.waits_for_all, order.options)
        self._moved = self._counted = stepper.stepped
        return results

    def count(self) -> None:
        self.state["num_timesteps"] += len(self._counted)

    def store(self, step: Variables) -> None:
        obs, dones, infos = step["new_obs"], np.asarray(step["dones"], bool), step["infos"]
        ended, rewards = finished(dones), self.unscaled_rewards(step["rewards"])
        unscaled, finals = self._unscaled_observations(obs, ended, infos)
        masks, masks_seen = self.masks, self._read_masks(step, ended) if self.use_masking else None
        kept = (masks, masks_seen) if self._store.keeps_masks else (None, None)
        following = ending_in(self._space, unscaled, finals) if finals else unscaled
        memory = self.actor.memory if self._remembers else None
        outcome = self._actions, rewards, dones, infos
        self._store.add(Step(self._counted, self.unscaled, following, *outcome, *kept, memory))
        if len(self._moved) == len(self._all):
            self.state["_last_obs"], self.unscaled, self.starts = obs, unscaled, dones
        else:
            self.state["_last_obs"] = self._merged(self.state["_last_obs"], obs)
            self.unscaled = self.state["_last_obs"] if unscaled is obs else self._merged(self.unscaled, unscaled)
            self.starts = _with_rows(self.starts, dones, self._moved)
        self.actor.note(self.starts, ended)
        self.note(self._counted, rewards, ended)

    def unscaled_rewards(self, rewards: Any) -> np.ndarray:
        return np.asarray(rewards if self.normalizer is None else self.normalizer.get_original_reward())

    def note(self, counted: list[int], rewards: np.ndarray, ended: list[int]) -> None:
        """Adds a step of these environments to the order."""
        order, tally = self._order, self._order.tally
        order.steps += len(counted)
        if self._first_scaler is not None and self._first_scaler is not self.normalizer:
            rewards = self._first_scaler.get_original_reward()
        for env in counted:
            tally.add_step(env, rewards[env])
        if ended := ended and [env for env in ended if env in counted]:
            for env in ended:
                tally.end_episode(env, {})
            if isinstance(tally, OpenTally):
                tally.assign(ended)
            if not order.n_step:
                self._playing = tally.waiting()
        if order.render:
            self.env.render()
            time.sleep(order.render)

    def _unscaled_observations(self, obs: Any, ended: list[int], infos: Any) -> tuple[Any, dict[int, Any]]:
        """The new observations, and the last one of each episode that has ended."""
        env, normalizer = self.env, self.normalizer
        finals = {i: final for i in ended if (final := infos[i].get("terminal_observation")) is not None}
        if normalizer is None or self.why_not_unscaled:
            return obs, finals
        finals = {i: as_model_sees(env, normalizer, unscaled_final(normalizer, i, obs)) for i, obs in finals.items()}
        return as_model_sees(env, normalizer, normalizer.get_original_obs()), finals

    def _read_masks(self, step: Variables, ended: list[int]) -> np.ndarray:
        """Notes what the next decisions may choose from. Returns what was allowed where the step had got to."""
        if len(self._moved) == len(self._all):
            masks = read_masks(self.env, step)
        else:
            masks = np.array(self.masks)
            masks[self._moved] = read_masks(self.env, step, self._moved)
        self.masks = masks
        if ended and self._store.keeps_masks:
            masks = masks.copy()
            for env in ended:
                masks[env] = final_mask(step["infos"][env])
        return masks

    def _merged(self, old: Any, new: Any) -> Any:
        return map_space(lambda _, *parts: _with_rows(parts[0], parts[1], self._moved), self._space, old, new)


def _with_rows(old: np.ndarray, new: np.ndarray, rows: list[int]) -> np.ndarray:
    merged = old.copy()
    merged[rows] = new[rows]
    return merged

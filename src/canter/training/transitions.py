"""The off-policy side of the collection loop: explore, and add what happened to a replay buffer."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from gymnasium import spaces

from canter.data.collector import StepLocals, Variables, collect
from canter.envs.base import finished
from canter.envs.normalize import unwrap_vec_normalize
from canter.envs.sealed import may_reuse_arrays
from canter.envs.stepping import snapshot
from canter.training.callbacks import is_silent, lasting_locals
from canter.training.hyper import check_count

if TYPE_CHECKING:
    from canter.training.off_policy import OffPolicyAlgorithm


class TrainFrequencyUnit(enum.Enum):
    STEP = "step"
    EPISODE = "episode"


_EPISODE = TrainFrequencyUnit.EPISODE


class TrainFreq(NamedTuple):
    frequency: int
    unit: TrainFrequencyUnit


class RolloutReturn(NamedTuple):
    episode_timesteps: int
    """Steps taken, over all environments."""
    n_episodes: int
    continue_training: bool


def as_train_freq(value: Any) -> TrainFreq:
    """From a number of steps, or a pair such as `(2, "episode")`."""
    frequency, unit = value if isinstance(value, tuple | list) and len(value) == 2 else (value, "step")
    unit = getattr(unit, "value", unit)
    if unit not in ("step", "episode"):
        raise ValueError(f'The unit of `train_freq` must be "step" or "episode", not {unit!r}.')
    return TrainFreq(check_count("The frequency of `train_freq`", frequency), TrainFrequencyUnit(unit))


def should_collect_more_steps(train_freq: TrainFreq, num_collected_steps: int, num_collected_episodes: int) -> bool:
    """Whether a stretch of collection is still short of `train_freq`."""
    frequency, unit = as_train_freq(train_freq)
    return (num_collected_steps if unit is TrainFrequencyUnit.STEP else num_collected_episodes) < frequency


class _EnvironmentReplaced(Exception):
    """Ends a stretch. Its argument is whether training goes on."""


class Stretch:
    """Collects from one update to the next. This runs for every step, so each microsecond here shows."""

    def __init__(
        self,
        model: OffPolicyAlgorithm,
        env: Any,
        callback: Any,
        replay_buffer: Any,
        action_noise: Any,
        learning_starts: int,
        log_interval: int | None,
    ) -> None:
        self.model, self.env, self.callback, self.buffer = model, env, callback, replay_buffer
        self.action_noise = model._noise_for(action_noise, env.num_envs)  # a callback may have assigned a plain one
        self.learning_starts, self.log_interval = learning_starts, log_interval
        if model._runtime.ends_episodes:
            model._runtime.ends_episodes = False
            model.replay_buffer.end_episodes()
        self.state = vars(model)  # which spares the model's `__setattr__`
        self.n_envs = env.num_envs
        self.reuses_arrays = may_reuse_arrays(env)
        self.watch, self.has_box_actions = (
            model._runtime.safeguards.watch(model, env),
            isinstance(model.action_space, spaces.Box),
        )
        self.is_silent = is_silent(callback)
        self.steps = self.episodes = 0
        self.lasting: Variables | None = None

    def run(self, train_freq: TrainFreq) -> RolloutReturn:
        model, callback, silent = self.model, self.callback, self.is_silent
        self.steps = self.episodes = 0
        if self.state["use_sde"]:
            model._resample_sde(self.n_envs)
        if not silent:
            callback.on_rollout_start()
            if self.state["_last_obs"] is None:
                self._enter_environment()
            self.lasting = lasting_locals(callback)
        if self.lasting is not None:
            self.lasting.update(self=model, env=self.env, replay_buffer=self.buffer, train_freq=train_freq)
            self.lasting.update(
                {name: vars(self)[name] for name in ("action_noise", "learning_starts", "log_interval")}
            )
        frequency, unit = train_freq
        steps: Iterable[int] = range(frequency)
        if unit is _EPISODE:
            steps = itertools.takewhile(lambda _: self.episodes < frequency, itertools.count())
        try:
            go_on = collect(self.env, self, steps, None if silent else self._observe)
        except _EnvironmentReplaced as interruption:
            (go_on,) = interruption.args
        if go_on and not silent:
            callback.on_rollout_end()
        return RolloutReturn(self.steps * self.n_envs, self.episodes, go_on)

    def decide(self, index: int) -> tuple[Any, Variables]:
        state = self.state
        if state["use_sde"] and index and state["sde_sample_freq"] > 0 and index % state["sde_sample_freq"] == 0:
            self.model._resample_sde(self.n_envs)
        if self.reuses_arrays:  # what the next step overwrites has not been stored yet
            state["_last_obs"] = snapshot(state["_last_obs"])
        actions, buffer_actions = self.model._sample_action(self.learning_starts, self.action_noise, self.n_envs)
        if self.has_box_actions:  # no distribution has vouched for those of TD3
            self.watch.examine_actions(buffer_actions)
        return actions, {"actions": actions, "buffer_actions": buffer_actions}

    def count(self) -> None:
        self.state["num_timesteps"] += self.n_envs
        self.steps += 1

    def _observe(self, step: Variables) -> bool:
        if self.lasting is not None:
            step["num_collected_steps"], step["num_collected_episodes"] = self.steps, self.episodes
            self.callback.update_locals(StepLocals(step, self.lasting))
        obs = self.state["_last_obs"]
        go_on = self.callback.on_step()
        if self.has_box_actions:
            self.watch.examine_actions(step["buffer_actions"], edited=True)
        if self.state["_last_obs"] is None:
            self.watch.examine(step, came_sound=True)
            self._leave_environment(step, obs)
            raise _EnvironmentReplaced(go_on)
        if not self.watch.passes_after_edits(self.state["_last_obs"], step["rewards"], step["dones"]):
            self.watch.examine_present()
        return go_on

    def _enter_environment(self) -> None:
        """After a callback has called `set_env` before the first step."""
        model = self.model
        model._start_episodes()
        options = model.action_noise, self.learning_starts, self.log_interval
        Stretch.__init__(self, model, model.env, self.callback, model.replay_buffer, *options)

    def _leave_environment(self, step: Variables, obs: Any) -> None:
        """Stores the step during which a callback has called `set_env`, as the old environment's."""
        normalizer = unwrap_vec_normalize(self.env)
        old = {"env": self.env, "n_envs": self.n_envs, "_vec_normalize_env": normalizer, "_last_obs": obs}
        new = {name: self.state[name] for name in old}
        self.state.update(old)
        try:
            self.store(step)
        finally:
            self.state.update(new)

    def store(self, step: Variables) -> None:
        model, state, dones, infos = self.model, self.state, step["dones"], step["infos"]
        model._update_info_buffer(infos, dones)
        model._store_transition(self.buffer, step["buffer_actions"], step["new_obs"], step["rewards"], dones, infos)
        model._update_current_progress_remaining(state["num_timesteps"], state["_total_timesteps"])
        model._on_step()
        for index in finished(dones):
            self.episodes += 1
            state["_episode_num"] += 1
            if self.action_noise is not None:
                self.action_noise.reset(**{"indices": [index]} if self.n_envs > 1 else {})
            if index == 0:
                model._runtime.perturbation.is_due = True
            if self.log_interval and state["_episode_num"] % self.log_interval == 0:
                self.log()

    def log(self) -> None:
        self.model.dump_logs()


class MaskedStretch(Stretch):
    """Makes sure that each step is stored with its masks, which is also when the next ones are read."""

    def store(self, step: Variables) -> None:
        masks = self.state.get("_last_action_masks")
        super().store(step)
        if masks is self.state.get("_last_action_masks"):
            raise TypeError("With use_masking=True, an overriding _store_transition has to call the inherited one.")

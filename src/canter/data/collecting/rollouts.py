"""Collecting into a rollout buffer, which needs values and advantages, and so is left to the model's own collection."""

from collections import deque
from typing import Any

from canter.data.collecting.slots import Slots
from canter.data.collector import Variables
from canter.envs.base import finished
from canter.envs.spaces import check_for_correct_spaces
from canter.nets.recurrent import RNNStates


def is_rollout_buffer(buffer: Any) -> bool:
    return hasattr(buffer, "compute_returns_and_advantage")


class RolloutFiller:
    """Lends the collector's episodes to an on-policy model for one rollout, and then gives the model its own back."""

    n_waiting, keeps_masks = 0, False

    def __init__(self, buffer: Any, model: Any, env: Any) -> None:
        if not hasattr(model, "rollout_buffer"):
            raise TypeError(
                f"A rollout buffer is filled by an on-policy model, such as PPO, and not by a {type(model).__name__}."
            )
        if not env.num_envs == model.n_envs == (model.n_envs if buffer is model.rollout_buffer else buffer.n_envs):
            raise ValueError(
                f"For a rollout buffer the numbers of environments must agree: the collector has {env.num_envs}, "
                f"the model {model.n_envs} and the buffer {buffer.n_envs}."
            )
        check_for_correct_spaces(env, buffer.observation_space, buffer.action_space)
        self.buffer, self._model = buffer, model
        self.carried: Variables = {}
        """Where the episodes have got to, in the model's own attributes."""

    @property
    def _length(self) -> int:
        return self._model.n_steps if self.buffer is self._model.rollout_buffer else self.buffer.buffer_size

    def check(self, n_step: int | None, random: bool) -> None:
        whole = self._length * self._model.n_envs
        if n_step != whole or random:
            raise ValueError(
                f"A rollout buffer takes one whole rollout of the policy's own actions: collect(n_step={whole}). "
                "For any other amount, or random actions, use a VectorReplayBuffer."
            )

    def run(self, slots: Slots) -> None:
        model, everyone = self._model, list(range(slots.env.num_envs))

        def note(step: Variables, _: Variables) -> bool:
            slots.note(everyone, slots.unscaled_rewards(step["rewards"]), finished(step["dones"]))
            return True

        episodes = self.carried or _without_history(model, slots)
        lent: Variables = episodes | {"ep_info_buffer": deque(), "ep_success_buffer": deque()}
        state = vars(model)
        own = {name: state.get(name) for name in lent}
        if self.buffer is not model.rollout_buffer:
            own["num_timesteps"] = model.num_timesteps
        slots.state["_last_obs"] = None
        state.update(lent)
        try:
            model.collect_rollouts(slots.env, model._init_callback(note), self.buffer, self._length)
            self.carried = {name: state[name] for name in episodes}
            slots.state["_last_obs"], slots.starts = state["_last_obs"], state["_last_episode_starts"]
        finally:
            state.update(own)

    def end_episodes(self) -> None:
        self.carried = {}

    def clear(self) -> None:
        self.buffer.reset()


def episodes_for(model: Any, slots: Slots, store: Any) -> Variables:
    """The attributes with which a model would go on with a collector's episodes; none if it would lack something."""
    is_masked = getattr(model, "use_masking", False)
    if (slots.stepper is not None and slots.stepper.under_way) or (is_masked and not slots.use_masking):
        return {}
    if hasattr(model, "rollout_buffer"):
        if isinstance(store, RolloutFiller) and store.carried:
            return store.carried
        needs_history = (is_masked or model.policy.is_recurrent) and not slots.starts.all()
        return {} if needs_history else _without_history(model, slots)
    if not hasattr(model, "replay_buffer") or slots.why_not_unscaled:
        return {}
    present = {"_last_obs": slots.state["_last_obs"], "_last_episode_starts": slots.starts}
    return present | {"_last_original_obs": slots.unscaled, "_last_action_masks": slots.masks}


def _without_history(model: Any, slots: Slots) -> Variables:
    present = {"_last_obs": slots.state["_last_obs"], "_last_episode_starts": slots.starts, "_last_told": None}
    if model.policy.is_recurrent:
        present["_last_lstm_states"] = RNNStates(*(model.policy.initial_state(slots.env.num_envs) for _ in range(2)))
    return present

"""The collectors: what may be asked of one, and when its environments are reset."""

import contextlib
import numbers
import time
import warnings
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from canter.data.collecting.dealer import Dealer
from canter.data.collecting.fitting import adds_monitor, fit_env, wants_masks
from canter.data.collecting.modes import policy_of, torch_train_mode
from canter.data.collecting.rollouts import RolloutFiller, episodes_for, is_rollout_buffer
from canter.data.collecting.slots import Order, Slots
from canter.data.collecting.stats import CollectStats
from canter.data.collecting.stores import store_for
from canter.data.collecting.vector_buffer import VectorReplayBuffer
from canter.data.tally import OpenTally, Tally
from canter.envs.drivers import Claim, simulators
from canter.envs.lookup import vec_layers
from canter.envs.masks import keep_final_masks
from canter.envs.partial import needs_lockstep

ResetArguments = dict[str, Any] | None


class NotResetError(ValueError, RuntimeError):
    """`collect` came before any reset. Tianshou's two collectors each raise one of these bases."""


class BaseCollector(ABC):
    """The counters, the resets and the checks of `collect`. A subclass writes `_collect`.

    :param policy: a model, a policy, or anything else with their `predict`.
    :param env: a Gymnasium id, `Env` or `VectorEnv`, or a `VecEnv`. It is not reset here.
    :param buffer: where the steps go. By default a `VectorReplayBuffer` keeps the latest of each environment.
    :param exploration_noise: add the model's epsilon-greedy choices, action noise or parameter noise.
    :ivar collect_step: steps since `reset_stat`, like `collect_episode` and the seconds in `collect_time`.
    """

    def __init__(self, policy: Any, env: Any, buffer: Any = None, exploration_noise: bool = False) -> None:
        if not callable(getattr(policy, "predict", None)) or isinstance(policy, type):
            raise TypeError(f"policy must be a model, a policy or another object with `predict`, not {policy!r:.80}.")
        self.policy, self.env, self.exploration_noise = policy, fit_env(policy, env), exploration_noise
        self.buffer = VectorReplayBuffer(self.env_num, self.env_num) if buffer is None else buffer
        self.collect_step, self.collect_episode, self.collect_time = 0, 0, 0.0

    @property
    def env_num(self) -> int:
        return self.env.num_envs

    @property
    def action_space(self) -> gym.Space:
        """That of one environment."""
        return self.env.action_space

    def close(self) -> None:
        """Closes the environment."""
        self.env.close()

    def reset(
        self, reset_buffer: bool = True, reset_stats: bool = True, gym_reset_kwargs: ResetArguments = None
    ) -> tuple[Any, np.ndarray]:
        """`reset_env`, whose result it returns, and unless told otherwise `reset_buffer` and `reset_stat`."""
        first = self.reset_env(gym_reset_kwargs)
        if reset_buffer:
            self.reset_buffer()
        if reset_stats:
            self.reset_stat()
        return first

    def reset_stat(self) -> None:
        """Zeroes the three counters."""
        self.collect_step, self.collect_episode, self.collect_time = 0, 0, 0.0

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        """Empties the buffer. Unless `keep_statistics`, episodes in progress are counted only from here on."""
        self.buffer.reset()

    def reset_env(self, gym_reset_kwargs: ResetArguments = None) -> tuple[Any, np.ndarray]:
        """Starts new episodes. Returns their observations, as the policy sees them, and an array of their infos.

        :param gym_reset_kwargs: "options" for every environment, and a "seed", to which each adds its index.
        """
        seed, options = _seed_and_options(gym_reset_kwargs)
        if seed is not None:
            self.env.seed(seed)
        if options:
            self.env.set_options(options)
        obs, infos = self._start_episodes(), np.empty(self.env_num, object)
        infos[:] = [dict(info) for info in getattr(vec_layers(self.env)[-1], "reset_infos", [{}] * self.env_num)]
        return obs, infos

    def _start_episodes(self) -> Any:
        return self.env.reset()

    def collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        reset_before_collect: bool = False,
        gym_reset_kwargs: ResetArguments = None,
    ) -> CollectStats:
        """Runs the policy, in eval mode, for a number of steps or else of episodes.

        :param n_step: counted over all environments, and rounded up to a whole step of those that move together.
        :param n_episode: exactly this many. No more are begun, so that short ones cannot crowd out long ones.
        :param random: take uniformly random actions, among those that are allowed, in place of the policy's.
        :param render: render each step, and then pause for this many seconds.
        :param reset_before_collect: first reset the environments and the counters, but not the buffer.
        :param gym_reset_kwargs: a "seed" for that reset, and "options" for every reset in this call.
        """
        n_step, n_episode = self._checked_amounts(n_step, n_episode)
        if render is not None and not render >= 0:
            raise ValueError(f"render is a pause in seconds, and cannot be {render}.")
        if _seed_and_options(gym_reset_kwargs)[0] is not None and not reset_before_collect:
            warnings.warn("The seed in gym_reset_kwargs is used only with reset_before_collect=True.", stacklevel=2)
        if reset_before_collect:
            self.reset(reset_buffer=False, gym_reset_kwargs=gym_reset_kwargs)
        is_module = isinstance(policy_of(self.policy), nn.Module)
        with torch_train_mode(self.policy, False) if is_module else contextlib.nullcontext():
            return self._collect(
                n_step=n_step, n_episode=n_episode, random=random, render=render, gym_reset_kwargs=gym_reset_kwargs
            )

    def _checked_amounts(self, n_step: Any, n_episode: Any) -> tuple[int | None, int | None]:
        amount = n_step or n_episode
        is_count = isinstance(amount, numbers.Real) and float(amount) >= 1 and float(amount).is_integer()
        if (n_step and n_episode) or not is_count:
            raise ValueError(
                f"Exactly one of n_step and n_episode must be a whole number above 0: got {n_step!r} and {n_episode!r}."
            )
        count = self.env_num
        if n_step and n_step % count and self._moves_together:
            message = f"n_step={n_step} is rounded up to a multiple of the {count} environments, which step together."
            warnings.warn(message, stacklevel=3)
        if n_episode and n_episode < count:
            warnings.warn(f"With n_episode={n_episode}, some of the {count} environments do not play.", stacklevel=3)
        return (int(n_step), None) if n_step else (None, int(n_episode))

    _moves_together = True

    @abstractmethod
    def _collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        gym_reset_kwargs: ResetArguments = None,
    ) -> CollectStats:
        """`collect`, once its arguments have been checked. It adds to the counters."""


def _seed_and_options(arguments: ResetArguments) -> tuple[int | None, dict[str, Any] | None]:
    arguments = arguments or {}
    if unknown := [name for name in arguments if name not in ("seed", "options")]:
        raise TypeError(f'gym_reset_kwargs has {unknown}, but a reset takes only "seed" and "options".')
    return arguments.get("seed"), arguments.get("options")


class Collector(BaseCollector):
    """Steps its environments together. A call with `n_step` leaves the episodes running, and one with `n_episode`
    ends with a reset. The arguments not listed here are `BaseCollector`'s.

    :param use_masking: honour the environment's action masks. By default, if the model or the policy does.
    :param even_shares: share `n_episode` out among the environments beforehand, as `evaluate_policy` does. By default
        one that has finished an episode takes on the next, so that one with short episodes plays more of them.
    """

    def __init__(
        self,
        policy: Any,
        env: Any,
        buffer: Any = None,
        exploration_noise: bool = False,
        *,
        use_masking: bool | None = None,
        even_shares: bool = False,
    ) -> None:
        super().__init__(policy, env, buffer, exploration_noise)
        self.use_masking = wants_masks(policy) if use_masking is None else use_masking
        self.even_shares = even_shares
        self._hidden_keys = ("episode",) if adds_monitor(env) else ()
        self._was_reset = False
        self._claim: Claim | None = None
        self._slots, self._bound = Slots(policy, self.env, self.use_masking), (policy, self.env, self.use_masking)
        self._store: Any = self._make_store()

    @property
    def n_waiting(self) -> int:
        """Steps that have been collected, and that a replay buffer can take only together with later ones."""
        return self._store.n_waiting

    @property
    def _storage(self) -> Any:
        shared = self.buffer.shared if isinstance(self.buffer, VectorReplayBuffer) else None
        return self.buffer if shared is None else shared

    def _make_store(self) -> Any:
        if is_rollout_buffer(self.buffer):
            return RolloutFiller(self.buffer, self.policy, self.env)
        store = store_for(self._storage, self.env, self.use_masking, self._hidden_keys)
        if store.keeps_masks and self.use_masking:
            keep_final_masks(self.env)
        return store

    def _follow_attributes(self) -> None:
        """The user may have assigned another policy, environment or buffer."""
        policy, env, use_masking = self._bound
        is_changed = self.policy is not policy or self.env is not env or self.use_masking != use_masking
        if is_changed:
            self.env = fit_env(self.policy, self.env)
            self._slots = Slots(self.policy, self.env, self.use_masking)
        if self.buffer is None:
            self.buffer = VectorReplayBuffer(self.env_num, self.env_num)
        if is_changed or self._storage is not self._store.buffer:
            if is_rollout_buffer(self.buffer) or is_rollout_buffer(self._store.buffer):
                self._claim = None  # the two keep an episode's memory in different forms
            self._warn_of_waiting_steps()
            self._store = self._make_store()
        self._bound = self.policy, self.env, self.use_masking

    def _warn_of_waiting_steps(self) -> None:
        if self.n_waiting:
            message = f"{self.n_waiting} steps never reached the replay buffer, which takes only whole rows of them."
            warnings.warn(message, stacklevel=3)

    def close(self) -> None:
        self._was_reset = False
        super().close()
        self._warn_of_waiting_steps()

    def reset_buffer(self, keep_statistics: bool = False) -> None:
        self._follow_attributes()
        self._store.clear()
        if not keep_statistics:
            self._slots.returns[:] = self._slots.lengths[:] = 0

    def _start_episodes(self) -> Any:
        self._follow_attributes()
        self._take_env_from_model()
        self._store.end_episodes()
        obs = self._slots.reset()
        self._was_reset, self._claim = True, Claim(self.env)
        return obs

    def _take_env_from_model(self) -> bool:
        """Has a model that learns in these environments start new episodes next. True if it had any under way."""
        state = getattr(self.policy, "__dict__", {})
        if state.get("_last_obs") is None or state.get("env") is None:
            return False
        if is_shared := not simulators(state["env"]).isdisjoint(simulators(self.env)):
            state["_last_obs"] = None
        return is_shared

    def _collect(
        self,
        n_step: int | None = None,
        n_episode: int | None = None,
        random: bool = False,
        render: float | None = None,
        gym_reset_kwargs: ResetArguments = None,
    ) -> CollectStats:
        if not self._was_reset:
            raise NotResetError(
                "The collector has no observations to act on: call reset() first, or pass reset_before_collect=True."
            )
        began, options = time.perf_counter(), _seed_and_options(gym_reset_kwargs)[1]
        self._get_ready(n_step, random, options)
        tally = (Tally if self.even_shares else OpenTally)(self.env_num, n_episode or 0, monitored=False)
        order = Order(tally, n_step, render, options, self._moves_together)
        try:
            self._run(order, random)
        finally:
            seconds = max(time.perf_counter() - began, 1e-9)
            self.collect_step += order.steps
            self.collect_episode += len(tally.episode_lengths)
            self.collect_time += seconds
        if n_episode and self._moves_together:
            self.reset_env({"options": options})
        episodes = np.array(tally.episode_rewards, float), tally.episode_lengths, len(tally.episode_lengths)
        return CollectStats.with_autogenerated_stats(*episodes, order.steps, seconds, order.steps / seconds)

    def _get_ready(self, n_step: int | None, random: bool, options: dict[str, Any] | None) -> None:
        self._follow_attributes()
        slots, store = self._slots, self._store
        if isinstance(store, RolloutFiller):
            store.check(n_step, random)
        is_stale = self._take_env_from_model() or self._claim is None or not self._claim.holds()
        if is_stale or slots.state["_last_obs"] is None:
            self.reset_env({"options": options})
        if isinstance(store, Dealer) and slots.why_not_unscaled:
            raise slots.why_not_unscaled
        if options and (slots.stepper is None or isinstance(store, RolloutFiller)):
            cause = needs_lockstep(self.env) or "a rollout buffer"
            warnings.warn(f"With {cause}, the reset after each episode gets no options.", stacklevel=4)

    def _run(self, order: Order, random: bool) -> None:
        slots, store, model = self._slots, self._store, self.policy
        slots.take_order(order)
        try:
            if isinstance(store, RolloutFiller):
                store.run(slots)
            else:
                slots.actor.prepare(random, self.exploration_noise)
                slots.run(store)
        finally:
            self._claim = Claim(self.env)
            if store.buffer is getattr(model, "replay_buffer", None) and hasattr(model, "_count_collected"):
                model._count_collected(order.steps)

    def _episodes_so_far(self) -> tuple[np.ndarray, np.ndarray]:
        """By environment, the return and the length of the episode in progress."""
        return self._slots.returns, self._slots.lengths

    def hand_over(self) -> bool:
        """Leaves the environment to the model, whose `learn(..., reset_num_timesteps=False)` goes on with these
        episodes if it can. Returns whether it can. A `collect` after that starts new ones, and needs no `reset`.
        """
        self._was_reset = True
        is_live = self._claim is not None and self._claim.holds() and self._slots.state["_last_obs"] is not None
        if not is_live or getattr(self.policy, "env", None) is not self.env or self.policy._last_obs is not None:
            return False
        vars(self.policy).update(episodes := episodes_for(self.policy, self._slots, self._store))
        if episodes and hasattr(self.policy, "replay_buffer"):
            is_written = self._store.buffer is self.policy.replay_buffer and self._store.is_in_step
            self.policy._runtime.ends_episodes = not is_written
        return bool(episodes)


class AsyncCollector(Collector):
    """Acts for whichever environments of a `SubprocVecEnv` are ready, while the others go on with their steps.

    The environment's `wait_num` and `timeout` say how many to wait for. Steps stay under way from one call to the
    next, and no call ends with a reset. The arguments are `Collector`'s.
    """

    def _make_store(self) -> Any:
        if is_rollout_buffer(self.buffer):
            raise TypeError("A rollout needs the same number of steps from each environment: use Collector.")
        layer = needs_lockstep(self.env)
        self._moves_together = layer is not None
        if layer:
            warnings.warn(
                f"{layer} steps all of its environments at once, so this AsyncCollector waits for the slowest, as a "
                "Collector does. Use canter's SubprocVecEnv, with only canter's own VecEnv wrappers around it.",
                stacklevel=3,
            )
        return super()._make_store()

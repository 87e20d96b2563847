"""A batch of environments written in PyTorch, which can be recorded along with a policy."""

import math
import numbers
import time
import warnings
from abc import abstractmethod
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.envs import tensor_checks as checks
from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn, finished
from canter.envs.masks import EXPECTED_METHOD_NAME
from canter.envs.monitor import episode_record
from canter.envs.structure import is_nested, map_space, stack
from canter.replay.repeating import refuse_reading
from canter.replay.tree import leaves_of, map_leaves, with_leaves
from canter.store.state import capture_attributes, restore_attributes

State = Any
"""A tensor [env, ...], or tuples, named tuples and dicts of such tensors."""
MOVED_BY_TRAINING = frozenset(
    {"num_timesteps", "_current_progress_remaining", "_n_updates", "_episode_num", "exploration_rate", "n_calls"}
    | {"_last_obs", "_last_episode_starts", "ep_info_buffer", "rollout_buffer", "replay_buffer"}
)
"""Attributes of a model or a callback that change while no guard is checked. Code that reads one is not replayed."""
_NOT_COPIED = ("_episodes", "_runtime", "_pending", "_t_start", "device", "metadata", "_seeds", "_options")


class Episodes(NamedTuple):
    """Those in progress, one in each environment."""

    states: State
    lengths: Tensor
    returns: Tensor


class Outcome(NamedTuple):
    """Of one step. Everything has a row for each environment."""

    obs: Any
    """Where an episode has ended, the first of the next."""
    finals: Any
    """The observations before any such reset."""
    rewards: Any
    dones: Any
    cut_short: Any
    """Truncated, and not terminated."""
    lengths: Any
    returns: Any


class TensorEnv(VecEnv):
    """Subclass this, and write `reset_state`, `step_state` and perhaps `observe` for all environments at once.

    They compute with tensors whose first axis is the environment. Whatever changes from step to step belongs in the
    state, and attributes are parameters. Ended episodes are replaced and reported, as under a `Monitor`.

    :param max_episode_steps: after this many steps an episode is truncated.
    :param seed: for `uniform`, `normal` and `integers`. A model that has a seed sets it too.
    :param device: where the state lives.
    :param backend: as for an algorithm. It is about this environment's own steps.
    """

    render_mode = None
    _episodes: Episodes | None = None

    def __init__(
        self,
        num_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        max_episode_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        backend: replay.Backend | None = None,
    ) -> None:
        _check_count("num_envs", num_envs)
        checks.check_space(observation_space, "observation_space")
        checks.check_space(action_space, "action_space")
        self.max_episode_steps = max_episode_steps
        self._check_time_limit()
        self.device = torch.empty(0, device=device).device  # which has its index
        self._runtime, self._noise = replay.Runtime(backend), replay.Noise(seed)
        self._episodes = None
        self._pending: Any = None
        self._t_start = time.time()
        super().__init__(int(num_envs), observation_space, action_space)

    # What a subclass writes

    @abstractmethod
    def reset_state(self) -> State:
        """A first state for every environment. It runs on each step, and is used where an episode has ended."""

    @abstractmethod
    def step_state(self, state: State, action: Any) -> tuple[Any, ...]:
        """The next state, the rewards [env] and whether each episode has terminated; then, if you like, truncated."""

    def observe(self, state: State) -> Any:
        """What the agents see, nested like the observation space. By default, the state itself."""
        return state

    # What it may call

    def uniform(self, low: float | Tensor, high: float | Tensor, *shape: int) -> Tensor:
        """Random float32 numbers [env, *shape] from `low` up to `high`."""
        unit = replay.draw(
            "uniform", (self.num_envs, *shape), like=torch.empty(0, dtype=torch.float32, device=self.device)
        )
        return low + (high - low) * unit

    def normal(self, mean: float | Tensor, std: float | Tensor, *shape: int) -> Tensor:
        """Gaussian float32 numbers [env, *shape]."""
        # Box and Muller's transform. With one kind of noise only, that of a whole rollout can be drawn at once.
        radius = (-2 * self.uniform(1, 0, *shape).log()).sqrt()
        return mean + std * radius * self.uniform(0, 2 * math.pi, *shape).cos()

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        """Random int64 numbers [env, *shape] from `low` to `high - 1`."""
        if not 0 < high - low <= 1 << 16:  # 24 random bits would favour some values by more than 0.4%
            raise ValueError(f"integers() chooses among 1 to 65,536 values, and not from {low} up to {high}.")
        return low + self.uniform(0, high - low, *shape).long().clamp(max=high - low - 1)

    @property
    def state(self) -> State:
        """A copy of the present state. Assigning one goes on from there, without starting new episodes."""
        replay.refuse("reads the environment's `state` attribute; use the `state` argument")
        return _copied(self._in_progress().states)

    @state.setter
    def state(self, state: State) -> None:
        if self._episodes is None:
            raise RuntimeError(
                f"{type(self).__name__} has no `state` to assign until reset() has returned. "
                "In `reset_state` and `step_state`, return the state, and the TensorEnv keeps it."
            )
        present = self._episodes.states
        _overwrite(present, checks.like_state(state, present, "Your code"))

    def backend_report(self) -> replay.BackendReport:
        """How its single steps last ran. A model's own report tells of whole rollouts."""
        heading = f'backend="{self._runtime.backend}". Using {self.device} device.'
        return replay.BackendReport(heading, self._runtime.pieces(), self._runtime.compile_seconds)

    # The one step function

    def _in_progress(self) -> Episodes:
        if self._episodes is None:
            raise RuntimeError(f"{type(self).__name__} has no state yet: call reset() first.")
        return self._episodes

    def _who(self, method: str) -> str:
        return f"{type(self).__name__}.{method}()"

    def _observed(self, state: State) -> Any:
        obs = self.observe(_copied(state))
        return _copied(checks.checked_observation(obs, self.observation_space, self.num_envs, self._who("observe")))

    def _fresh(self, like: State) -> State:
        with replay.unrecorded():
            before = self._marks()
        fresh = checks.like_state(self.reset_state(), like, self._who("reset_state"))
        with replay.unrecorded():
            self._warn_of_changes(before, fresh)
        return _copied(fresh)

    def _marks(self) -> dict[str, tuple[Any, int]]:
        """Each attribute, and if it is a tensor, how often it has been changed in place."""
        return {
            name: (value, value._version if isinstance(value, Tensor) and not value.is_inference() else 0)
            for name, value in vars(self).items()
        }

    def _warn_of_changes(self, before: dict[str, tuple[Any, int]], fresh: State) -> None:
        """In Gymnasium, a goal or a counter is set like that. Here it would not last for an episode."""
        for name, (value, version) in self._marks().items():
            is_same = name in before and before[name][0] is value and before[name][1] == version
            if not is_same and not any(value is part for part in leaves_of(fresh)):
                warnings.warn(
                    f"{self._who('reset_state')} changes `self.{name}`. It runs on every step, so that changes in the "
                    "middle of episodes too. Keep what belongs to an episode in the state.",
                    stacklevel=1,
                )

    def _advance(self, episodes: Episodes, actions: Any) -> tuple[Episodes, Outcome]:
        """Steps every environment, and starts a new episode in those that end one. The arguments stay as they are."""
        self._check_time_limit()
        with replay.supplying(self._noise):
            result = self.step_state(*_copied((episodes.states, actions)))
            states, rewards, terminated, truncated = _copied(
                checks.checked_outcome(result, episodes.states, self.num_envs, self._who("step_state"))
            )
            finals = self._observed(states)
            fresh = self._fresh(states)
            firsts = self._observed(fresh)
        lengths, returns = episodes.lengths + 1, episodes.returns + rewards
        if self.max_episode_steps is not None:
            truncated = truncated | (lengths >= self.max_episode_steps)
        dones = terminated | truncated
        following = Episodes(
            choose_rows(dones, fresh, states), lengths.masked_fill(dones, 0), returns.masked_fill(dones, 0)
        )
        obs = choose_rows(dones, firsts, finals)
        return following, Outcome(obs, finals, rewards, dones, truncated & ~terminated, lengths, returns)

    def _keep(self, episodes: Episodes, condition: Tensor | None = None) -> None:
        """Makes these the episodes in progress: if there is a `condition`, only if its one element is true."""
        present = self._in_progress()
        _overwrite(present, episodes if condition is None else choose_rows(condition.reshape(1), episodes, present))

    def _step_once(self, actions: Any) -> tuple[Any, ...]:
        episodes, outcome = self._advance(self._in_progress(), actions)
        refuse_reading(MOVED_BY_TRAINING)
        self._keep(episodes)
        return tuple(outcome)

    def _check_time_limit(self) -> None:
        if self.max_episode_steps is not None:
            _check_count("max_episode_steps", self.max_episode_steps)

    def _episode_record(self, total: float, length: int) -> dict[str, Any]:
        return episode_record(total, length, time.time() - self._t_start, {}, ())

    # The VecEnv

    def reset(self) -> VecEnvObs:
        if self._seeds[0] is not None:
            self._noise.seed(self._seeds[0])
        self._reset_seeds()
        replay.unseal()
        with torch.inference_mode(False), torch.no_grad(), replay.supplying(self._noise):
            states = self.reset_state()
            checks.check_first_state(states, self.num_envs, self.device, self._who("reset_state"))
            states = _copied(states)
            obs = self._observed(states)
            zeros = (
                torch.zeros(self.num_envs, dtype=kind, device=self.device) for kind in (torch.int64, torch.float64)
            )
            episodes = Episodes(states, *zeros)
            if self._episodes is not None and _form(self._episodes) == _form(episodes):
                self._keep(episodes)  # in place, so that programs go on serving
            else:
                self._episodes = map_leaves(lambda part: part.clone(memory_format=torch.contiguous_format), episodes)
        return map_leaves(lambda part: part.numpy(force=True).copy(), obs)

    def step_async(self, actions: Any) -> None:
        space, rows = self.action_space, self.num_envs
        if type(actions) is np.ndarray and actions.dtype != object and type(space) in (spaces.Discrete, spaces.Box):
            self._pending = checks.checked_actions(space, actions, rows)
            return
        if is_nested(space) and isinstance(actions, list | np.ndarray):
            actions = stack(space, actions)  # type: ignore[arg-type]
        self._pending = map_space(lambda leaf, part: checks.checked_actions(leaf, part, rows), space, actions)

    def step_wait(self) -> VecEnvStepReturn:
        actions, self._pending = self._pending, None
        if actions is None:
            raise RuntimeError("step_wait() needs a call of step_async() before it.")
        self._in_progress()
        step = self._runtime.step("step", self._step_once)
        obs, finals, rewards, dones, cut_short, lengths, returns = step(actions, device=self.device)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": flag} for flag in cut_short.tolist()]
        for env in finished(dones):
            infos[env]["terminal_observation"] = row_of(finals, env)
            infos[env]["episode"] = self._episode_record(returns.item(env), lengths.item(env))
        return obs, rewards, dones, infos

    def close(self) -> None:
        pass

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options if isinstance(options, list) else [options]):
            raise ValueError("A TensorEnv takes no options at a reset. Set an attribute that `reset_state` reads.")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The one attribute that all environments share, once for each."""
        value = getattr(self, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._require_all(indices, f"set `{attr_name}`")
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls the method once, and lists its result for each environment. Of `action_masks`, each gets its row."""
        method = getattr(self, method_name)
        if method_name != EXPECTED_METHOD_NAME:
            self._require_all(indices, f"call `{method_name}`")
            return [method(*method_args, **method_kwargs)] * self.num_envs
        masks = torch.as_tensor(method(*method_args, **method_kwargs)).numpy(force=True)
        if masks.ndim < 2 or len(masks) != self.num_envs:
            raise ValueError(f"{self._who(method_name)} returned shape {masks.shape}, and not [env, options].")
        return [masks[env].copy() for env in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """True of a `Monitor`, canter's or Stable-Baselines3's, since episodes are reported as it would."""
        home = wrapper_class.__module__.partition(".")[0]
        is_monitor = wrapper_class.__name__ == "Monitor" and home in ("canter", "stable_baselines3")
        return [is_monitor for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices, deed: str) -> None:
        everyone = range(self.num_envs)
        if len({everyone[index] for index in self._get_indices(indices)}) < self.num_envs:
            raise ValueError(
                f"Cannot {deed} for only some environments of a TensorEnv, since they are one object. "
                "A parameter that differs among them is a tensor with a row for each."
            )

    # Checkpoints

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        parts = [] if self._episodes is None else leaves_of(self._episodes)
        return {
            "attributes": capture_attributes(self, folder, skip=_NOT_COPIED),
            "episodes": [part.numpy(force=True).copy() for part in parts],
            "programs": self._runtime.history(),
            "seed": self._seeds[0],
            "seconds": time.time() - self._t_start,
        }

    def _restore_state(self, data: dict[str, Any], folder: Path) -> None:
        restore_attributes(self, data["attributes"], folder)
        if parts := [torch.tensor(part, device=self.device) for part in data["episodes"]]:
            TensorEnv.reset(self)  # for the nesting of the state
            if [*map(_form, parts)] != [*map(_form, leaves_of(self._episodes))]:
                raise ValueError(f"The state of {type(self).__name__} has another form than that in the checkpoint.")
            self._keep(with_leaves(self._episodes, parts))
            restore_attributes(self, data["attributes"], folder)  # the reset has drawn noise
        self._runtime.continue_from(data["programs"])
        self._seeds, self._t_start = [data["seed"]] * self.num_envs, time.time() - data["seconds"]


_STEPPING = {name: getattr(TensorEnv, name) for name in ("step", "step_async", "step_wait", "reset")}


def replaced_method(env: TensorEnv) -> str | None:
    """A method of the VecEnv that the user has overridden or patched, and that a recorded rollout would skip."""
    cls, own = type(env), vars(env)
    return next((name for name, stock in _STEPPING.items() if name in own or getattr(cls, name) is not stock), None)


def row_of(batch: Any, index: Any) -> Any:
    return batch[index] if type(batch) is np.ndarray else map_leaves(lambda part: part[index], batch)


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


def choose_rows(condition: Tensor, if_true: Any, if_false: Any) -> Any:
    """`torch.where` by rows, for each tensor of two that are nested alike."""
    pairs = zip(leaves_of(if_true), leaves_of(if_false))
    return with_leaves(if_true, [torch.where(condition.reshape(-1, *[1] * (a.dim() - 1)), a, b) for a, b in pairs])


def _copied(tree: Any) -> Any:
    """The user's methods may write to what they are given, and again to what they have returned."""
    return map_leaves(Tensor.clone, tree)


def _overwrite(target: Any, source: Any) -> None:
    for old, new in zip(leaves_of(target), leaves_of(source)):
        old.copy_(new.detach())


def _form(tree: Any) -> str:
    return repr(map_leaves(lambda part: (part.shape, part.dtype), tree))

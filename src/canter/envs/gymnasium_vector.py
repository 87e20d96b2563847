"""Gymnasium's vector environments as VecEnvs, which reset in the same step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from canter.envs.async_vector import supervise
from canter.envs.atari.games import is_vector_of_games
from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn, finished
from canter.envs.calls import JOURNAL, call_env
from canter.envs.dummy import DummyVecEnv
from canter.envs.faults import check_cast
from canter.envs.lookup import is_wrapped
from canter.envs.stepping import snapshot
from canter.envs.structure import leaf_at, leaves, map_space, stack
from canter.envs.vec_monitor import VecMonitor

_MASK = "reset_mask"


def from_gymnasium(env: VectorEnv, *, monitor: bool = True) -> VecEnv:
    """A VecEnv that drives `env`. With `monitor`, each finished episode has its statistics in `info["episode"]`."""
    venv: VecEnv
    if type(env) is SyncVectorEnv:
        # Stepping its environments directly is quicker, and safe with those that reuse their arrays.
        venv = DummyVecEnv([partial(env.envs.__getitem__, index) for index in range(env.num_envs)])
    else:
        from canter.envs.pools import ADAPTERS  # which build on this module

        packages = (base.__module__.partition(".")[0] for base in type(env.unwrapped).__mro__)
        venv = next((ADAPTERS[name] for name in packages if name in ADAPTERS), GymnasiumVecEnv)(env)
    return VecMonitor(venv, keep_existing=True) if monitor else venv


class _PartialReset(dict):
    """Options that ask for some environments to be reset, and still say so once the mask has been popped.

    Sync and Async pop it; RecordEpisodeStatistics looks for it afterwards, and without it clears every tally.
    """

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__({_MASK: mask})
        self.mask = mask

    def __contains__(self, key: object) -> bool:
        return key == _MASK or super().__contains__(key)

    def __missing__(self, key: str) -> np.ndarray:
        return {_MASK: self.mask}[key]

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, self.mask) if key == _MASK else super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def split_infos(infos: Any, num_envs: int) -> list[dict[str, Any]]:
    """One info for each environment, from Gymnasium's dict of columns, in which `_key` says who has `key`."""
    if isinstance(infos, list):  # from the DictInfoToList wrapper
        return snapshot(infos)
    rows: list[dict[str, Any]] = [{} for _ in range(num_envs)]
    for key, column in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        if isinstance(column, dict):
            column = split_infos(column, num_envs)
        per_env = (isinstance(column, list | tuple) or np.ndim(column) > 0) and len(column) == num_envs
        for index in finished(infos[f"_{key}"]) if f"_{key}" in infos else range(num_envs):
            rows[index][key] = snapshot(column[index] if per_env else column)
    return rows


class GymnasiumVecEnv(VecEnv):
    """Drives a Gymnasium `VectorEnv` of any autoreset mode.

    Unless it resets in the same step itself, the environments that finish are reset at once through
    `options["reset_mask"]`. So the step that next-step mode spends on a reset, ignoring its action, never happens.
    """

    _has_journals = False
    _not_state = ("_has_journals",)

    def __init__(self, env: VectorEnv) -> None:
        self.env = env
        self._core: Any = env.unwrapped
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        # The attribute comes first: before Gymnasium 1.4, vector envs of one class share their metadata.
        self._mode = getattr(self._core, "autoreset_mode", None)
        if not isinstance(self._mode, AutoresetMode):
            self._mode = AutoresetMode(declared)
        self._has_sub_envs = isinstance(self._core, SyncVectorEnv | AsyncVectorEnv)
        self._refuse_if_unadaptable()
        if isinstance(self._core, AsyncVectorEnv):
            supervise(self._core)
        super().__init__(env.num_envs, *self._single_spaces())
        self.metadata = {**env.metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        self.spec = env.spec
        self._dtypes = [(path, leaf.dtype) for path, leaf in leaves(self.observation_space) if leaf.shape is not None]

    def _single_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.env.single_observation_space, self.env.single_action_space

    def _refuse_if_unadaptable(self) -> None:
        core = self._core
        if self._mode is AutoresetMode.NEXT_STEP and isinstance(core, AsyncVectorEnv) and not core.shared_memory:
            raise ValueError(
                "An AsyncVectorEnv with shared_memory=False in next-step mode spends a step on resetting even after "
                "an explicit reset. Make it with shared_memory=True, or autoreset_mode=AutoresetMode.SAME_STEP."
            )
        if is_vector_of_games(core) and core.batch_size != core.num_envs:
            raise ValueError("With a batch_size, ale-py steps only some of its games at a time. Leave that out.")
        layer = self.env
        resets_some = self._mode is not AutoresetMode.SAME_STEP and layer.num_envs > 1
        while resets_some and isinstance(layer, VectorWrapper):
            if isinstance(layer, NormalizeObservation | NormalizeReward):
                raise ValueError(
                    f"Gymnasium's vector {type(layer).__name__} cannot reset only the environments that have finished. "
                    "Leave it out, and wrap the vector environment in canter's VecNormalize."
                )
            layer = layer.env

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if not all(data_equivalence(options, other) for other in self._options):
            raise ValueError("A Gymnasium VectorEnv takes one set of reset options for all of its environments.")
        seed = self._seeds[0]
        if seed is not None and is_vector_of_games(self._core):
            seed %= 2**31 - self.num_envs  # it takes 32-bit signed numbers
        observations, infos = self.env.reset(seed=seed, options=options or None)
        self.reset_infos = split_infos(infos, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return self._copy(observations)

    def step_async(self, actions: Any) -> None:
        if isinstance(actions, list):
            self._actions = stack(self.action_space, actions)
        else:
            self._actions = map_space(lambda leaf, part: np.asarray(part, leaf.dtype), self.action_space, actions)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, columns = self.env.step(self._actions)
        observations, rewards = self._copy(observations), np.array(rewards, np.float32)
        terminated = np.array(terminated, bool)
        dones = terminated | np.asarray(truncated, bool)
        infos = split_infos(columns, self.num_envs)
        if finished(dones):
            self._end_episodes(observations, infos, dones)
        for info, timed_out in zip(infos, (dones & ~terminated).tolist()):
            info["TimeLimit.truncated"] = timed_out
        return observations, rewards, dones, infos

    def _copy(self, observations: Any, env: int | None = None) -> VecEnvObs:
        for path, dtype in self._dtypes:
            check_cast(leaf_at(observations, path), dtype, path, env)
        return map_space(
            lambda leaf, part: np.array(part, object if leaf.shape is None else leaf.dtype),
            self.observation_space,
            observations,
        )

    def _unpack_final_infos(self, infos: list[dict[str, Any]], ended: list[int]) -> None:
        for index in ended:
            info = infos[index]
            if info.get("final_obs") is None:
                raise ValueError(
                    f"{self.env} resets in the same step, but left the last observation of env {index} out of "
                    "infos['final_obs']. Add it there, or make the environment with another autoreset mode."
                )
            last, final_info = self._copy(info.pop("final_obs"), index), info.pop("final_info", None)
            # The outer info is the reset's, but for the statistics that a vector wrapper adds to it.
            statistics = {"episode": info.pop("episode")} if "episode" in info else {}
            self.reset_infos[index] = info
            infos[index] = {**(info if final_info is None else final_info), **statistics, "terminal_observation": last}
        for info in infos:  # ale-py gives the other environments one too, of uninitialised memory
            info.pop("final_obs", None)

    def _end_episodes(self, observations: VecEnvObs, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Leave the last observations in the infos, and the next episodes' first in `observations`."""
        if self._mode is AutoresetMode.SAME_STEP:
            self._unpack_final_infos(infos, finished(dones))
            return
        for index in finished(dones):
            last = map_space(lambda _, part, row=index: snapshot(part[row]), self.observation_space, observations)
            infos[index]["terminal_observation"] = last
        self._reset_finished(observations, dones)

    def _reset_finished(self, observations: VecEnvObs, dones: np.ndarray) -> None:
        """Reset the environments that are done, and put their first observations in place of their last."""
        fresh, columns = self.env.reset() if dones.all() else self._reset_only(dones)
        fresh = self._copy(fresh)
        trusted = self._has_sub_envs or isinstance(self._core, CartPoleVectorEnv)
        for path, _ in leaves(self.observation_space):
            old, new = leaf_at(observations, path), leaf_at(fresh, path)
            if not (trusted or np.array_equal(old[~dones], new[~dones], equal_nan=old.dtype.kind == "f")):
                raise ValueError(
                    f"{self.env} ignores options['reset_mask'], so one environment cannot be reset while the others "
                    "go on. Make it with autoreset_mode=AutoresetMode.SAME_STEP if it has that, with "
                    "gymnasium.make_vec(..., vectorization_mode='sync'), or with canter's make_vec_env."
                )
            old[dones] = new[dones]
        reset_infos = split_infos(columns, self.num_envs)
        for index in finished(dones):
            self.reset_infos[index] = reset_infos[index]

    def _reset_only(self, mask: np.ndarray) -> tuple[Any, Any]:
        core, options = self._core, _PartialReset(mask.copy())
        if not isinstance(core, CartPoleVectorEnv):
            return self.env.reset(options=options)
        # What gymnasium.make_vec("CartPole-v1") gives knows no mask, but all of its state is in two arrays.
        cart_pole: Any = core
        state, steps, going_on = cart_pole.state.copy(), cart_pole.steps.copy(), ~mask
        result = self.env.reset(options=options)
        cart_pole.state[:, going_on], cart_pole.steps[going_on] = state[:, going_on], steps[going_on]
        return result

    def close(self) -> None:
        self.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames: Any = self.env.render()
        return [None] * self.num_envs if frames is None else list(frames)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self._has_sub_envs:
            values = [getattr(self._core, attr_name)] * self._core.num_envs
        elif all(self._core.call("has_wrapper_attr", attr_name)):  # asked first: an error ends an Async worker
            values = self._core.call("get_wrapper_attr", attr_name)
        else:
            raise AttributeError(f"The environments of {self.env} have no attribute {attr_name!r}.")
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if self._has_sub_envs:
            self.env_method("__setattr__", attr_name, value, indices=indices)
        else:
            self._require_all(indices)
            setattr(self._core, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        if isinstance(self._core, SyncVectorEnv):
            chosen = [self._core.envs[index] for index in self._get_indices(indices)]
            return [call_env(env, method_name, method_args, method_kwargs) for env in chosen]
        order = self._require_all(indices)
        if not self._has_sub_envs:
            return [getattr(self._core, method_name)(*method_args, **method_kwargs)] * self.num_envs
        if not all(self._core.call("has_wrapper_attr", method_name)):
            raise AttributeError(f"The environments of {self.env} have no method {method_name!r}.")
        if self._has_journals:
            results = self._core.call(JOURNAL, method_name, method_args, method_kwargs)
        else:
            results = self._core.call(method_name, *method_args, **method_kwargs)
        return [results[index] for index in order]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        if isinstance(self._core, SyncVectorEnv):
            return [is_wrapped(self._core.envs[index], wrapper_class) for index in self._get_indices(indices)]
        if isinstance(self._core, AsyncVectorEnv):  # out of reach, but their descriptions name their wrappers
            descriptions = self._core.call("__str__")
            return [f"<{wrapper_class.__name__}<" in descriptions[index] for index in self._get_indices(indices)]
        return [False for _ in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> list[int]:
        chosen = [index % self.num_envs for index in self._get_indices(indices)]
        if len(set(chosen)) < self.num_envs:
            raise NotImplementedError(
                f"{self.env} cannot address only some of its environments. Leave out `indices`, or use SubprocVecEnv."
            )
        return chosen

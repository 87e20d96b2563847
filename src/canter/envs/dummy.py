"""The vector environment that runs everything in the calling process."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
from canter.envs.calls import call_env, set_env_attr
from canter.envs.contract import require_gymnasium
from canter.envs.keyed import flat_key
from canter.envs.lookup import is_wrapped
from canter.envs.stepping import ObservationBuffer, reset_env, step_env


class DummyVecEnv(VecEnv):
    """Steps its environments one after another. The faster choice unless a single step is slow.

    :param env_fns: functions that each make a new environment.
    """

    actions: Any

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]]) -> None:
        self.envs = [require_gymnasium(make()) for make in env_fns]
        if not self.envs:
            raise ValueError("DummyVecEnv needs at least one environment.")
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError(
                "Two of the functions given to DummyVecEnv returned the same instance of an environment. "
                "Each must make its own: write `lambda: MyEnv()`, not `lambda: env`."
            )
        first = self.envs[0]
        super().__init__(len(self.envs), first.observation_space, first.action_space)
        self.metadata = first.metadata
        self._observations = ObservationBuffer(self.observation_space, self.num_envs)
        self.buf_rews = np.zeros(self.num_envs, np.float32)
        self.buf_dones = np.zeros(self.num_envs, bool)
        self.buf_infos: list[dict[str, Any]] = [{} for _ in self.envs]

    @property
    def buf_obs(self) -> dict[Any, np.ndarray]:
        """The live observation arrays, by key: None for a plain space, a tuple of keys for a nested leaf."""
        return {flat_key(path): array for path, array in self._observations.arrays.items()}

    @property
    def keys(self) -> list[Any]:
        """The keys of `buf_obs`."""
        return list(self.buf_obs)

    def reset(self) -> VecEnvObs:
        for index, env in enumerate(self.envs):
            observation, self.reset_infos[index] = reset_env(env, index, self._seeds[index], self._options[index])
            self._save_obs(index, observation)
        self._reset_seeds()
        self._reset_options()
        return self._obs_from_buf()

    def step_async(self, actions: Any) -> None:
        self.actions = actions if type(actions) is np.ndarray else self._each_action(actions)

    def step_wait(self) -> VecEnvStepReturn:
        actions, rewards, dones, infos = self.actions, self.buf_rews, self.buf_dones, self.buf_infos
        buffer, save = self._observations, self._save_obs
        plain = buffer.plain_floats if getattr(save, "__func__", None) is _SAVE_OBS else None
        dones.fill(False)
        for index, env in enumerate(self.envs):
            observation, rewards[index], infos[index], reset_info = step_env(env, index, actions[index], buffer)
            if reset_info is not None:
                dones[index], self.reset_infos[index] = True, reset_info
            if plain is not None and type(observation) is np.ndarray and observation.shape == buffer.plain_shape:
                plain[index] = observation  # what `save` would come to, two calls later
            else:
                save(index, observation)
        return self._obs_from_buf(), rewards.copy(), dones.copy(), infos.copy()

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return frames_of(self)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [env.get_wrapper_attr(attr_name) for env in self._get_target_envs(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        for env in self._get_target_envs(indices):
            set_env_attr(env, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return [call_env(env, method_name, method_args, method_kwargs) for env in self._get_target_envs(indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [is_wrapped(env, wrapper_class) for env in self._get_target_envs(indices)]

    def _save_obs(self, env_idx: int, obs: Any) -> None:
        self._observations.write(env_idx, obs, self.envs[env_idx])

    def _obs_from_buf(self) -> VecEnvObs:
        return self._observations.batch()

    def _get_target_envs(self, indices: VecEnvIndices) -> list[gym.Env]:
        return [*self.envs] if indices is None else [self.envs[index] for index in self._get_indices(indices)]


_SAVE_OBS = DummyVecEnv._save_obs


def frames_of(venv: VecEnv) -> list[np.ndarray | None]:
    """Each environment's `render()`; or None for each, with a warning, if that would not be a frame."""
    if venv.render_mode == "rgb_array":
        return venv.env_method("render")
    warnings.warn(f"Frames need render_mode='rgb_array', not {venv.render_mode!r}.", stacklevel=3)
    return [None] * venv.num_envs

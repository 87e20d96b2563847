"""Showing a policy the last few observations at once."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.envs.base import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper, finished
from canter.envs.choices import check_choice
from canter.envs.faults import check_cast, misshapen
from canter.envs.spaces import is_image_space, is_image_space_channels_first
from canter.envs.structure import Path, children, is_nested

ChannelsOrder = str | Mapping[Any, Any] | None
Padding = Literal["zeros", "repeat"]


class StackedObservations:
    """The last `n_stack` observations of each environment, joined along one axis, oldest first.

    :param observation_space: a Box, or Dicts and Tuples of Boxes.
    :param channels_order: the axis to join along, "first" or "last", or a mapping with one for each key.
        The default is an image's channel axis, and otherwise the last.
    :param frame_stack_padding: what stands for the frames from before the start of the episode: "zeros", or "repeat"
        for copies of its first.
    """

    def __init__(
        self,
        num_envs: int,
        n_stack: int,
        observation_space: spaces.Space,
        channels_order: ChannelsOrder = None,
        *,
        frame_stack_padding: Padding = "zeros",
    ) -> None:
        if n_stack < 1:
            raise ValueError(f"n_stack must be at least 1, not {n_stack}.")
        check_choice("frame_stack_padding", frame_stack_padding, Padding)
        self.n_stack, self.frame_stack_padding = n_stack, frame_stack_padding
        self.observation_space = space = observation_space
        self.sub_stacked_observations: dict[Any, StackedObservations] = {}
        self.stacked_observation_space: spaces.Space
        if is_nested(space):
            for key, child in children(space):
                order = channels_order.get(key) if isinstance(channels_order, Mapping) else channels_order
                self.sub_stacked_observations[key] = StackedObservations(
                    num_envs, n_stack, child, order, frame_stack_padding=frame_stack_padding
                )
            parts = {key: sub.stacked_observation_space for key, sub in self.sub_stacked_observations.items()}
            is_dict = isinstance(space, spaces.Dict)
            self.stacked_observation_space = (
                spaces.Dict(list(parts.items())) if is_dict else spaces.Tuple(parts.values())
            )
            return
        if not isinstance(space, spaces.Box) or not space.shape:
            raise TypeError(f"Only Box observations with at least one axis can be stacked, not {space}.")
        if isinstance(channels_order, Mapping):
            raise TypeError("channels_order can be a mapping only for a Dict or Tuple observation space.")
        layout = self.compute_stacking(n_stack, space, channels_order)
        self.channels_first, self.stack_dimension, self.stacked_shape, self.repeat_axis = layout
        low, high = (np.concatenate([bound] * n_stack, self.repeat_axis) for bound in (space.low, space.high))
        self.stacked_observation_space = spaces.Box(low, high, dtype=low.dtype.type)
        self.stacked_obs = np.zeros((num_envs, *self.stacked_shape), space.dtype)
        width = space.shape[self.repeat_axis]
        leading = slice(None) if self.channels_first else ...
        self._kept, self._newest = (leading, slice(width, None)), (leading, slice(-width, None))
        self._shift = math.prod(space.shape) if self.channels_first else width

    @staticmethod
    def compute_stacking(
        n_stack: int, observation_space: spaces.Box, channels_order: str | None = None
    ) -> tuple[bool, int, tuple[int, ...], int]:
        """(whether channels come first, the axis in a batch, the stacked shape, the axis in one observation)."""
        if channels_order not in (None, "first", "last"):
            raise AssertionError(f"`channels_order` must be 'first', 'last' or None, not {channels_order!r}.")
        first = channels_order == "first"
        if channels_order is None and is_image_space(observation_space):
            first = is_image_space_channels_first(observation_space)
        shape = observation_space.shape
        if first:
            return True, 1, (shape[0] * n_stack, *shape[1:]), 0
        return False, -1, (*shape[:-1], shape[-1] * n_stack), -1

    def reset(self, observation: VecEnvObs) -> VecEnvObs:
        """Start every stack again from a batch of first observations."""
        return self._restart(observation)

    def _restart(self, observation: VecEnvObs, path: Path = ()) -> VecEnvObs:
        if subs := self.sub_stacked_observations:
            return self._nest({key: sub._restart(observation[key], (*path, key)) for key, sub in subs.items()})
        self._check(observation, path)
        self.stacked_obs[...] = self._padding(observation, slice(None))
        self.stacked_obs[self._newest] = observation
        return self.stacked_obs.copy()

    def update(
        self, observations: VecEnvObs, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> tuple[VecEnvObs, list[dict[str, Any]]]:
        """Push a step's observations. Terminal observations in `infos` become the stacks that they end."""
        ended = finished(dones)
        last = {i: infos[i]["terminal_observation"] for i in ended if "terminal_observation" in infos[i]}
        if len(last) < len(ended):
            warnings.warn("An episode ended with no `terminal_observation` in its info to stack.", stacklevel=2)
        for index, observation in last.items():
            infos[index]["terminal_observation"] = self._ending_in(index, observation)
        return self._push(observations, ended), infos

    def _ending_in(self, index: int, observation: Any) -> Any:
        if subs := self.sub_stacked_observations:
            return self._nest({key: sub._ending_in(index, observation[key]) for key, sub in subs.items()})
        return np.concatenate((self.stacked_obs[self._kept][index], observation), self.repeat_axis)

    def _check(self, observations: Any, path: Path) -> None:
        shape = (len(self.stacked_obs), *(self.observation_space.shape or ()))
        if np.shape(observations) != shape:
            raise misshapen("observation", np.shape(observations), shape, path)
        check_cast(observations, self.stacked_obs.dtype, path)

    def _push(self, observations: VecEnvObs, ended: list[int], path: Path = ()) -> VecEnvObs:
        if subs := self.sub_stacked_observations:
            return self._nest({key: sub._push(observations[key], ended, (*path, key)) for key, sub in subs.items()})
        self._check(observations, path)
        state = self.stacked_obs
        if ended:
            state[ended] = self._padding(observations, ended)
        # Moving the whole array along is one copy, where slices of the last axis would be one for each pixel.
        stacked = np.empty(state.shape, state.dtype)
        stacked.reshape(-1)[: state.size - self._shift] = state.reshape(-1)[self._shift :]
        stacked[self._newest] = observations
        state[...] = stacked
        return stacked

    def _padding(self, first: Any, envs: list[int] | slice) -> Any:
        if self.frame_stack_padding == "zeros":
            return 0
        return np.concatenate([np.asarray(first)[envs]] * self.n_stack, self.stack_dimension)

    def _nest(self, parts: dict[Any, Any]) -> Any:
        return parts if isinstance(self.observation_space, spaces.Dict) else tuple(parts.values())


class VecFrameStack(VecEnvWrapper):
    """Replaces each observation with the last `n_stack`; see `StackedObservations` for the other arguments."""

    frame_stack_padding: Padding = "zeros"
    """Set on an instance only where it differs, so that a checkpoint from before the option has the same settings."""

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        n_stack: int,
        channels_order: ChannelsOrder = None,
        *,
        frame_stack_padding: Padding = "zeros",
    ) -> None:
        super().__init__(venv)
        space = self.observation_space
        if not (isinstance(space, spaces.Box) or is_nested(space)):
            raise AssertionError(
                f"VecFrameStack only works with Box observations, or Dicts and Tuples of them: {space}"
            )
        self.stacked_obs = StackedObservations(
            self.num_envs, n_stack, space, channels_order, frame_stack_padding=frame_stack_padding
        )
        if frame_stack_padding != "zeros":
            self.frame_stack_padding = frame_stack_padding
        self.observation_space = self.stacked_obs.stacked_observation_space

    def reset(self) -> VecEnvObs:
        return self.stacked_obs.reset(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        frames, rewards, dones, infos = self.venv.step_wait()
        stacks, infos = self.stacked_obs.update(frames, dones, infos)
        return stacks, rewards, dones, infos

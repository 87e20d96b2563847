"""The vector environment interface, and the base class of its wrappers."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.envs.lookup import introduce_to_peer, vec_layers
from canter.envs.rendering import show, tile_images
from canter.envs.structure import unstack
from canter.legacy import Guided, advice_for, missing_attribute

VecEnvIndices = None | int | Iterable[int]
VecEnvObs = Any
"""An array [env, ...], or dicts and tuples of such arrays, nested as the observation space is."""
VecEnvStepReturn = tuple[VecEnvObs, np.ndarray, np.ndarray, list[dict[str, Any]]]


class VecEnv(Guided, ABC):
    """Several environments stepped together. The spaces are those of one of them.

    An environment whose episode ends is reset in the same step: the observation returned for it starts the next
    episode, and the last one of the old episode is in its info, as `"terminal_observation"`.
    """

    _seeds: list[int | None]
    _options: list[dict[str, Any]]

    def __init__(self, num_envs: int, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(num_envs)]
        self._reset_seeds()
        self._reset_options()
        introduce_to_peer(self)
        try:
            mode, *others = self.get_attr("render_mode")
        except AttributeError:
            warnings.warn("The environment has no `render_mode` attribute, so it cannot be rendered.", stacklevel=2)
            mode, others = None, []
        if any(other != mode for other in others):
            raise AssertionError(f"All environments need the same render_mode, not {[mode, *others]}.")
        self.render_mode: str | None = mode
        modes = ["human", "rgb_array"] if mode == "rgb_array" else [mode] if mode else []
        self.metadata: dict[str, Any] = {"render_modes": modes}

    @abstractmethod
    def reset(self) -> VecEnvObs:
        """Start a new episode everywhere. Returns the observations only; the infos go to `reset_infos`."""

    @abstractmethod
    def step_async(self, actions: Any) -> None:
        """Hand each environment its action, to be finished by `step_wait`."""

    @abstractmethod
    def step_wait(self) -> VecEnvStepReturn:
        """Finish the step begun by `step_async`: (observations, rewards, dones, infos)."""

    @abstractmethod
    def close(self) -> None:
        """Release whatever the environments hold."""

    @abstractmethod
    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """An attribute of each chosen environment, found on the outermost Gymnasium wrapper that has it."""

    @abstractmethod
    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute on the outermost Gymnasium wrapper of each chosen environment."""

    @abstractmethod
    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each chosen environment and list the results."""

    @abstractmethod
    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Whether each chosen environment has a Gymnasium wrapper of this class."""

    def has_attr(self, attr_name: str) -> bool:
        """Whether every environment has this attribute."""
        try:
            self.get_attr(attr_name)
        except AttributeError:
            return False
        return True

    def step(self, actions: Any) -> VecEnvStepReturn:
        """Step every environment. What is returned belongs to the caller and is never written to again."""
        self.step_async(actions)
        return self.step_wait()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """One RGB frame from each environment."""
        raise NotImplementedError(f"{type(self).__name__} does not render frames.")

    def render(self, mode: str | None = None) -> np.ndarray | None:
        """Render in the environments' own mode; frames are tiled into one. `"human"` shows such frames in a window."""
        own = self.render_mode
        if own is None:
            warnings.warn("Nothing to render: make the environments with a `render_mode`.", stacklevel=2)
        elif mode not in (None, own) and (mode, own) != ("human", "rgb_array"):
            warnings.warn(f"Cannot render as {mode!r}: the environments have render_mode={own!r}.", stacklevel=2)
        elif own != "rgb_array":
            self.env_method("render")
        elif mode == "human":
            show(tile_images(self.get_images()))
        else:
            return tile_images(self.get_images())
        return None

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Have the next `reset` seed environment i with `seed + i`. Returns those seeds."""
        first = int(np.random.randint(2**32 - 1, dtype=np.uint32)) if seed is None else int(seed)
        self._seeds = list(range(first, first + self.num_envs))
        return self._seeds

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        """Have the next `reset` pass these options: one dict for all, or a list with one for each environment."""
        each = [options or {}] * self.num_envs if options is None or isinstance(options, dict) else options
        if len(each) != self.num_envs:
            raise ValueError(f"Got {len(each)} sets of options for {self.num_envs} environments.")
        self._options = [deepcopy(one) for one in each]

    @property
    def unwrapped(self) -> "VecEnv":
        """The vector environment under all wrappers."""
        return self

    def getattr_depth_check(self, name: str, already_found: bool) -> str | None:
        """The class whose attribute `name` is hidden by a wrapper further out, if there is one."""
        owners = [type(layer) for layer in vec_layers(self) if _owns(layer, name)]
        hidden = owners if already_found else owners[1:]
        return f"{hidden[0].__module__}.{hidden[0].__name__}" if hidden else None

    def _capture_state(self, folder: Path) -> Any:
        """For a checkpoint that comes upon this environment, as among a callback's attributes."""
        from canter.envs.resume import capture_env  # which builds on this module

        return capture_env(self, folder)

    def _restore_state(self, data: Any, folder: Path) -> None:
        from canter.envs.resume import restore_env

        restore_env(self, data, folder)

    def _reset_seeds(self) -> None:
        self._seeds = [None] * self.num_envs

    def _reset_options(self) -> None:
        self._options = [{} for _ in range(self.num_envs)]

    def _get_indices(self, indices: VecEnvIndices) -> Iterable[int]:
        if indices is None:
            return range(self.num_envs)
        return indices if isinstance(indices, Iterable) else [indices]

    def _each_action(self, actions: Any) -> Any:
        """Actions indexed by env, from a batch nested like the action space or from a list with one per env."""
        if isinstance(actions, list | np.ndarray):
            return actions
        if isinstance(actions, Mapping if isinstance(self.action_space, spaces.Dict) else tuple):
            return unstack(self.action_space, actions, self.num_envs)
        return actions


class VecEnvWrapper(VecEnv):
    """A vector environment that changes another. Attributes that it lacks are looked up further in.

    :param venv: any VecEnv, or a Gymnasium `VectorEnv`. Canter's wrappers adapt that first. A direct subclass of
        yours gets it as it is, since that is how adapters for Stable-Baselines3 are written.
    :param observation_space: replaces that of `venv`.
    :param action_space: replaces that of `venv`.
    """

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
    ) -> None:
        # VecEnv.__init__ is left out on purpose: seeds, options and `reset_infos` live in the innermost layer only.
        self._attach(venv)
        self.observation_space = self.venv.observation_space if observation_space is None else observation_space
        self.action_space = self.venv.action_space if action_space is None else action_space

    def _attach(self, venv: VecEnv | VectorEnv) -> None:
        if isinstance(venv, VectorEnv) and _builds_on_stock_wrapper(type(self)):
            from canter.envs.gymnasium_vector import from_gymnasium  # which builds on this module

            venv = from_gymnasium(venv)
        elif not hasattr(venv, "num_envs"):
            raise TypeError(
                f"{type(self).__name__} wraps a vector environment, not {venv}. "
                "Make one with DummyVecEnv([lambda: env]) or make_vec_env."
            )
        self.venv: VecEnv = cast(VecEnv, venv)
        self.num_envs = venv.num_envs
        self.render_mode = getattr(venv, "render_mode", None)
        self.metadata = dict(getattr(venv, "metadata", None) or {})
        if isinstance(venv, VectorEnv):  # so this is the innermost VecEnv
            self.reset_infos = [{} for _ in range(self.num_envs)]
            self._reset_seeds()
            self._reset_options()
        introduce_to_peer(self)

    @abstractmethod
    def reset(self) -> VecEnvObs: ...

    @abstractmethod
    def step_wait(self) -> VecEnvStepReturn: ...

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(actions)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        return self.venv.seed(seed)

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        self.venv.set_options(options)

    def close(self) -> None:
        self.venv.close()

    def render(self, mode: str | None = None) -> np.ndarray | None:
        return self.venv.render(mode=mode)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.venv.get_images()

    def has_attr(self, attr_name: str) -> bool:
        return self.venv.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self.venv.set_attr(attr_name, value, indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self.venv.env_method(method_name, *method_args, indices=indices, **method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self.venv.env_is_wrapped(wrapper_class, indices=indices)

    @property
    def unwrapped(self) -> VecEnv:
        return vec_layers(self)[-1]

    def getattr_recursive(self, name: str) -> Any:
        """The attribute `name` of the outermost layer that has it."""
        layers = vec_layers(self)
        for layer in layers[:-1]:
            if _owns(layer, name):
                return object.__getattribute__(layer, name)
        if layers[-1] is self:  # unpickled, and not given a `venv` yet
            return object.__getattribute__(self, name)
        return getattr(layers[-1], name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle must not take an inner layer's hooks for this one's
            raise AttributeError(name)
        hidden = self.getattr_depth_check(name, already_found=False)
        if hidden is not None:
            raise AttributeError(
                f"Looking up {name!r} through {type(self).__name__} is ambiguous: an outer wrapper hides that of "
                f"{hidden}. Pick the layer with `.venv` or unwrap_vec_wrapper."
            )
        try:
            return self.getattr_recursive(name)
        except AttributeError:
            for layer in vec_layers(self):
                if advice_for([type(layer).__name__], name):
                    raise missing_attribute(type(layer), name) from None
            raise


def _builds_on_stock_wrapper(cls: type) -> bool:
    return any(base.__module__.startswith("canter.") for base in cls.__mro__ if base not in VecEnvWrapper.__mro__)


def _owns(layer: Any, name: str) -> bool:
    return name in getattr(layer, "__dict__", ()) or hasattr(type(layer), name)


def finished(dones: np.ndarray) -> list[int]:
    """The indices of the environments whose episode has just ended."""
    if type(dones) is np.ndarray and not dones.tobytes().strip(b"\0"):  # several times quicker than `dones.any()`
        return []
    return np.asarray(dones).ravel().nonzero()[0].tolist()


def convert_terminal_observations(
    infos: list[dict[str, Any]], ended: Iterable[int], convert: Callable[[Any], Any]
) -> None:
    """Give the last observation of each episode that `ended` the treatment that a wrapper gives all others."""
    for index in ended:
        info = infos[index]
        if "terminal_observation" in info:
            info["terminal_observation"] = convert(info["terminal_observation"])

"""Scaling observations and rewards by their running statistics."""

import inspect
import math
import os
import warnings
from collections.abc import Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from canter.distributed.launch import saving_once
from canter.envs.base import (
    VecEnv,
    VecEnvObs,
    VecEnvStepReturn,
    VecEnvWrapper,
    convert_terminal_observations,
    finished,
)
from canter.envs.choices import check_choice, check_switch, is_number
from canter.envs.faults import for_statistics
from canter.envs.keyed import flat_key
from canter.envs.lookup import is_kind, unwrap_vec_wrapper, vec_layers
from canter.envs.normalize_variants import ALL, departures, first_observations, keeps_apart, tracked, varied_step
from canter.envs.running_stats import EnvStatistics, RunningMeanStd
from canter.envs.spaces import check_shape_equal, is_image_space
from canter.envs.stepping import snapshot
from canter.envs.structure import Path, describe, is_nested, leaf_at, leaves, with_leaf, with_leaves
from canter.store.archive import open_archive, save_archive
from canter.store.errors import ArchiveError, building
from canter.store.paths import PathOrFile

KIND = "VecNormalize"
IN_MODEL = ":normalization"
_SETTINGS = ("training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_SCALING_METHODS = ("normalize_obs", "_normalize_obs", "_observe")
NormScope = Literal["shared", "per_env"]
NormReward = Literal["reset_after_done", "reset_on_terminal", "none"]


class VecNormalize(VecEnvWrapper):
    """Standardises observations, and divides rewards by the deviation of the discounted return.

    `obs_rms` holds the statistics: one `RunningMeanStd`, or for a Dict or Tuple space a dict of them by key
    (by tuple of keys for a nested leaf).

    :param training: whether the statistics go on being updated.
    :param norm_obs: whether to scale observations.
    :param norm_reward: whether to scale rewards; or "reset_after_done", "reset_on_terminal" or "none", which also set
        `reset_on_terminal`.
    :param clip_obs: the largest magnitude of a scaled observation.
    :param clip_reward: the largest magnitude of a scaled reward.
    :param gamma: the discount of the return whose deviation is tracked.
    :param epsilon: added to each variance.
    :param norm_obs_keys: the parts of a Dict or Tuple to scale, each a key, an index or a tuple of them; default all.
    :param norm_scope: with "per_env", each environment is scaled by statistics of its own while `training` is on. All
        else, such as evaluation, `normalize_obs` and an export, uses `obs_rms` and `ret_rms`, which pool them all.
    :param norm_obs_counts_final: the last observation of an episode counts towards the statistics too.
    :param norm_init_count: the weight, in samples, of the starting guess: a mean of 0 and a variance of 1.
    :param reset_on_terminal: clear the discounted return just before a terminal reward is added, and never at a time
        limit. By default it is cleared after the last reward of every episode.
    """

    obs_rms: Any
    old_obs: VecEnvObs
    # An instance has these only where they differ, so that a checkpoint from before them has the same settings.
    norm_scope: NormScope = "shared"
    norm_obs_counts_final = reset_on_terminal = False
    norm_init_count = 1e-4
    _stepper: Any = None
    """The `PartialStepper`, for the length of a step that only some environments take."""

    def __init__(
        self,
        venv: VecEnv | VectorEnv,
        training: bool = True,
        norm_obs: bool = True,
        norm_reward: bool | NormReward = True,
        clip_obs: float = 10.0,
        clip_reward: float = 10.0,
        gamma: float = 0.99,
        epsilon: float = 1e-8,
        norm_obs_keys: list[Any] | None = None,
        *,
        norm_scope: NormScope = "shared",
        norm_obs_counts_final: bool = False,
        norm_init_count: float = 1e-4,
        reset_on_terminal: bool = False,
    ) -> None:
        super().__init__(venv)
        if isinstance(norm_reward, str):
            check_choice("norm_reward", norm_reward, NormReward)
            if reset_on_terminal and norm_reward == "reset_after_done":
                raise ValueError("norm_reward='reset_after_done' and reset_on_terminal=True do not go together.")
            reset_on_terminal = reset_on_terminal or norm_reward == "reset_on_terminal"
            norm_reward = norm_reward != "none"
        self._choose(norm_scope, norm_obs_counts_final, norm_init_count, reset_on_terminal)
        if epsilon == 0 == norm_init_count:
            raise ValueError("epsilon and norm_init_count cannot both be 0: the first sample has no variance.")
        self.training = training
        self.norm_obs = norm_obs
        self.norm_reward = norm_reward
        self.clip_obs = clip_obs
        self.clip_reward = clip_reward
        self.gamma = gamma
        self.epsilon = epsilon
        self.norm_obs_keys = norm_obs_keys
        self.ret_rms = RunningMeanStd(self.norm_init_count)
        self.returns = np.zeros(self.num_envs)
        self.old_reward = np.array([])
        self._paths: dict[Any, Path] | None = None
        if norm_obs:
            self._track_observations()

    def _choose(self, scope: NormScope, counts_final: bool, count: float, on_terminal: bool) -> None:
        check_choice("norm_scope", scope, NormScope)
        check_switch("norm_obs_counts_final", counts_final)
        check_switch("reset_on_terminal", on_terminal)
        if not (is_number(count) and 0 <= count < math.inf):
            raise ValueError(f"norm_init_count must be a number of at least 0, not {count!r}.")
        given = SimpleNamespace(norm_scope=scope, norm_obs_counts_final=bool(counts_final))
        given.norm_init_count, given.reset_on_terminal = float(count), bool(on_terminal)
        vars(self).update(departures(given))
        for name in ("normalize_obs", "normalize_reward", "_observe") if keeps_apart(self) else ():
            if getattr(type(self), name) is not getattr(VecNormalize, name):
                raise TypeError(f"norm_scope='per_env' would pass over {type(self).__name__}'s own {name}.")

    def _track_observations(self) -> None:
        space, count = self.observation_space, self.norm_init_count
        chosen = _chosen_leaves(space, self.norm_obs_keys)
        if is_nested(space):
            self._paths = {flat_key(path): path for path in chosen}
            self.obs_rms = {key: RunningMeanStd(count, chosen[path].shape) for key, path in self._paths.items()}
            if self.norm_obs_keys is None:
                self.norm_obs_keys = list(self._paths)
        else:
            self.obs_rms = RunningMeanStd(count, chosen[()].shape)
        # Scaled pixels are no longer an image, and a policy must not divide them by 255.
        images = {path: leaf.shape for path, leaf in chosen.items() if is_image_space(leaf)}
        scaled = {path: spaces.Box(-self.clip_obs, self.clip_obs, shape) for path, shape in images.items()}
        self.observation_space = with_leaves(space, scaled)

    def reset(self) -> VecEnvObs:
        self.returns = np.zeros(self.num_envs)
        if self.training and keeps_apart(self):
            return first_observations(self, self.venv.reset())
        for _, stats in [*tracked(self), ((), self.ret_rms)] if self.training else ():
            vars(stats).pop("per_env", None)  # those of other environments, which the pooled ones now leave behind
        return self._observe(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = step = self.venv.step_wait()
        ended = finished(dones)
        varies_at_ends = ended and (self.norm_obs_counts_final or self.reset_on_terminal)
        if self.training and (varies_at_ends or self._stepper is not None or keeps_apart(self)):
            return varied_step(self, step, ALL if self._stepper is None else self._stepper.stepped)
        observations = self._observe(observations)
        self.old_reward = rewards
        if self.training:
            self._update_reward(rewards)
        if ended:
            self._old_terminals = {index: infos[index].get("terminal_observation") for index in ended}
            convert_terminal_observations(infos, ended, self.normalize_obs)
            self.returns[ended] = 0.0
        return observations, self.normalize_reward(rewards), dones, infos

    def _observe(self, observations: VecEnvObs) -> VecEnvObs:
        self.old_obs = observations
        if self.training and self.norm_obs:
            if self._paths is None:
                self._take_in(self.obs_rms, observations)
            else:
                for key, path in self._paths.items():
                    self._take_in(self.obs_rms[key], leaf_at(observations, path), path)
        return self.normalize_obs(observations)

    def _take_in(self, stats: RunningMeanStd, batch: np.ndarray, path: Path = ()) -> None:
        shape = (self.num_envs, *(leaf_at(self.venv.observation_space, path).shape or ()))
        stats.update(for_statistics(batch, shape, stats.mean, "observation", path))

    def _update_reward(self, reward: np.ndarray) -> None:
        returns, reward = self.returns, for_statistics(reward, (self.num_envs,), 0, "reward")
        if len(returns) == 1:  # here and below: arithmetic on one number is several times quicker than on an array
            returns[0] = returns.item() * self.gamma + float(reward[0])
        else:
            self.returns = returns = returns * self.gamma + reward
        self.ret_rms.update(returns)

    def _normalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        limit = self.clip_obs
        return np.minimum(np.maximum((obs - obs_rms.mean) / np.sqrt(obs_rms.var + self.epsilon), -limit), limit)

    def _unnormalize_obs(self, obs: np.ndarray, obs_rms: RunningMeanStd) -> np.ndarray:
        return obs_rms.mean + obs * np.sqrt(obs_rms.var + self.epsilon)

    def normalize_obs(self, obs: VecEnvObs) -> VecEnvObs:
        """A scaled float32 copy of one observation or a batch. The statistics do not change."""
        if not self.norm_obs:
            return snapshot(obs)
        if self._paths is None:
            return self._normalize_obs(obs, self.obs_rms).astype(np.float32)
        result = snapshot(obs)
        for key, path in self._paths.items():
            scaled = self._normalize_obs(leaf_at(obs, path), self.obs_rms[key])
            result = with_leaf(result, path, scaled.astype(np.float32))
        return result

    def unnormalize_obs(self, obs: VecEnvObs) -> VecEnvObs:
        """The inverse of `normalize_obs`, but for clipping."""
        if self.norm_obs and self._paths is None:
            return self._unnormalize_obs(obs, self.obs_rms)
        result = snapshot(obs)
        if self.norm_obs and self._paths:
            for key, path in self._paths.items():
                result = with_leaf(result, path, self._unnormalize_obs(leaf_at(obs, path), self.obs_rms[key]))
        return result

    def normalize_reward(self, reward: np.ndarray) -> np.ndarray:
        """A scaled float32 copy of some rewards. The statistics do not change."""
        if not self.norm_reward:
            return np.array(reward, np.float32)
        limit, deviation = self.clip_reward, self._return_deviation()
        if getattr(reward, "shape", None) == (1,) and deviation:
            scaled = reward.item() / deviation
            return np.array([limit if scaled > limit else -limit if scaled < -limit else scaled], np.float32)
        return np.minimum(np.maximum(np.divide(reward, deviation, dtype=np.float64), -limit), limit).astype(np.float32)

    def unnormalize_reward(self, reward: np.ndarray) -> np.ndarray:
        """The inverse of `normalize_reward`, but for clipping."""
        return reward * self._return_deviation() if self.norm_reward else reward

    def _return_deviation(self) -> float:
        return math.sqrt(self.ret_rms.var + self.epsilon)

    def get_original_obs(self) -> VecEnvObs:
        """A copy of the latest observations as they were before scaling."""
        return snapshot(self.old_obs)

    def get_original_terminal_obs(self, index: int) -> Any:
        """The unscaled last observation of the episode that environment `index` has ended on the latest step."""
        return snapshot(self._old_terminals[index])

    def get_original_reward(self) -> np.ndarray:
        """A copy of the latest rewards as they were before scaling."""
        return np.array(self.old_reward)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a deep copy has the statistics and no environment; `set_venv` gives it one."""
        return {name: value for name, value in vars(self).items() if name not in ("venv", "returns", "_old_terminals")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, venv=None)

    def set_venv(self, venv: VecEnv | VectorEnv) -> None:
        """Give an environment to a VecNormalize that was unpickled or copied."""
        if self.venv is not None:
            raise ValueError("This VecNormalize is already initialized with an environment.")
        check_shape_equal(self.observation_space, getattr(venv, "single_observation_space", venv.observation_space))
        vars(self).pop("_was_training", None)
        self._attach(venv)
        if self.action_space is None:  # older files do not hold it
            self.action_space = self.venv.action_space
        self.returns = np.zeros(self.num_envs)

    def save(self, save_path: str | os.PathLike) -> None:
        """Write the settings and statistics, as data only, to exactly this path."""
        with saving_once(save_path) as writes:
            if writes:
                save_archive(save_path, KIND, normalization_as_data(self))

    @classmethod
    def load(cls, load_path: str | os.PathLike, venv: VecEnv | VectorEnv) -> "VecNormalize":
        """Wrap `venv` with the settings and statistics in a file, from which no code is run.

        :param load_path: what `save` wrote, here or in Stable-Baselines3, or a model saved under a VecNormalize.
        """
        values = read_normalization(load_path)
        with building(load_path, "a VecNormalize for this environment"):
            loaded = cls._from_data(values, venv)
            if (left_out := values.get("left_out")) and type(loaded) is VecNormalize and not unsaved_scaling(loaded):
                warn_of_unsaved_scaling(left_out)
        return loaded

    @classmethod
    def _from_data(cls, values: dict[str, Any], venv: Any) -> "VecNormalize":
        check_shape_equal(
            values["observation_space"], getattr(venv, "single_observation_space", venv.observation_space)
        )
        saved = {tuple(entry["path"]): entry for entry in values["observations"]}
        # Statistics are kept even if scaling was switched off before saving.
        settings: dict[str, Any] = {name: values[name] for name in _SETTINGS} | {"norm_obs": bool(saved)}
        settings |= values.get("options", {})
        if (subclass := _pickled_subclass(values, cls)) is None:
            loaded = cls(venv, **settings)
        else:  # like unpickling, this does without its constructor
            VecNormalize.__init__(loaded := object.__new__(subclass), venv, **settings)
            vars(loaded).update(values["added"] | vars(loaded))
        loaded.norm_obs = values["norm_obs"]
        _restore(loaded.ret_rms, values["returns"])
        for path, stats in tracked(loaded):
            _restore(stats, saved[path])
        return loaded


def _pickled_subclass(values: dict[str, Any], base: type) -> Any:
    """The class in a pickle of Stable-Baselines3's, if it derives from `base` and its attributes are only data."""
    subclass, added = values.get("subclass"), values.get("added")
    if not (isinstance(subclass, type) and issubclass(subclass, base) and isinstance(added, dict)):
        return None
    return None if any(callable(getattr(subclass, name, None)) for name in added) else subclass


def scaling_layers(env: Any) -> list[Any]:
    """The wrappers of a vector environment that scale observations, outermost first."""
    return [layer for layer in vec_layers(env) if is_kind(layer, VecNormalize) and layer.norm_obs]


def unsaved_scaling(wrapper: Any) -> str | None:
    """What has a part in a VecNormalize's observations, and cannot be told from its settings and statistics."""
    if len(scaling_layers(wrapper)) > 1:
        return "a second VecNormalize that scales observations"
    for name in _SCALING_METHODS:
        method = inspect.getattr_static(wrapper, name, VecNormalize.normalize_obs)
        if not str(getattr(method, "__module__", "")).startswith(("canter.", "stable_baselines3.")):
            return f"{type(wrapper).__name__}'s own {name}"
    return vars(wrapper).get("_left_out")


def warn_of_unsaved_scaling(left_out: str) -> None:
    warnings.warn(
        f"These statistics were used with {left_out}. A plain VecNormalize takes its place, and may scale otherwise.",
        stacklevel=3,
    )


def read_normalization(path: PathOrFile) -> dict[str, Any]:
    """What `normalization_as_data` gave, from a file of its own or from a model's."""
    with open_archive(path, KIND, "model") as archive:
        if archive.kind == KIND:
            return {name: archive.read(name) for name in archive.names}
        if IN_MODEL not in archive.names:
            raise ArchiveError(f"Cannot load {archive.name}: it is a model that carries no VecNormalize statistics")
        return archive.read(IN_MODEL)


def normalization_as_data(wrapper: Any) -> dict[str, Any]:
    """The settings and statistics of a VecNormalize, be it Stable-Baselines3's."""
    values = {name: getattr(wrapper, name) for name in _SETTINGS}
    values["training"] = values["training"] or vars(wrapper).get("_was_training", False)
    values["observation_space"], values["action_space"] = wrapper.observation_space, wrapper.action_space
    values["observations"] = [{"path": list(path), **_moments(stats)} for path, stats in tracked(wrapper)]
    values["returns"], values["left_out"] = _moments(wrapper.ret_rms), unsaved_scaling(wrapper)
    if options := departures(wrapper):
        values["options"] = options
    return values


def detached_normalization(values: dict[str, Any], action_space: spaces.Space | None = None) -> VecNormalize:
    """A VecNormalize with these settings and statistics, and no environment until `set_venv`."""
    action_space = values.get("action_space") if action_space is None else action_space
    outline = SimpleNamespace(num_envs=1, observation_space=values["observation_space"], action_space=action_space)
    wrapper = VecNormalize._from_data(values, outline)
    vars(wrapper)["venv"] = None
    if values.get("left_out") and type(wrapper) is VecNormalize:
        vars(wrapper)["_left_out"] = values["left_out"]
    return wrapper


def frozen_normalization(values: dict[str, Any], action_space: spaces.Space | None = None) -> VecNormalize:
    """`detached_normalization`, but its statistics do not change. Saved again, it is as it was."""
    wrapper = detached_normalization(values, action_space)
    vars(wrapper).update(training=False, _was_training=wrapper.training)
    return wrapper


def _moments(stats: RunningMeanStd) -> dict[str, Any]:
    moments = {"mean": np.asarray(stats.mean), "var": np.asarray(stats.var), "count": float(stats.count)}
    own = getattr(stats, "per_env", None)
    return moments if own is None else moments | {"per_env": deepcopy(vars(own))}


def _restore(stats: RunningMeanStd, moments: dict[str, Any]) -> None:
    if not np.shape(moments["mean"]) == np.shape(moments["var"]) == np.shape(stats.mean):
        raise ArchiveError(f"The saved statistics have the shape {np.shape(moments['mean'])}, not {stats.mean.shape}.")
    stats.mean, stats.var = (np.array(moments[name], np.float64) for name in ("mean", "var"))
    stats.count = float(moments["count"])
    if (own := moments.get("per_env")) is not None:
        mean, var, count = (np.array(own[name], np.float64) for name in ("mean", "var", "count"))
        if not mean.shape == var.shape == (count.size, *stats.mean.shape) or count.ndim != 1:
            raise ArchiveError(f"The saved statistics of single environments have the wrong shape, {mean.shape}.")
        stats.per_env = EnvStatistics(mean, var, count)


def _chosen_leaves(space: spaces.Space, keys: Sequence[Any] | None) -> dict[Path, spaces.Box]:
    if keys is not None and not is_nested(space):
        raise ValueError(f"`norm_obs_keys` is applicable only to Dict and Tuple observation spaces, not to {space}.")
    everything = dict(leaves(space))
    chosen: dict[Path, Any] = everything if keys is None else {}
    for key in keys or ():
        prefixes = [(key,), key] if isinstance(key, tuple) else [(key,)]
        under = {path: leaf for path, leaf in everything.items() if any(path[: len(p)] == p for p in prefixes)}
        if not under:
            raise KeyError(f"`norm_obs_keys` names {key!r}, which is not in {space}.")
        chosen |= under
    for path, leaf in chosen.items():
        if not isinstance(leaf, spaces.Box):
            advice = (
                "explicitly pass the observation keys to scale as `norm_obs_keys`" if path else "pass norm_obs=False"
            )
            raise ValueError(f"VecNormalize only supports Box observations, and {describe(path)} is {leaf}: {advice}.")
    return chosen


def unwrap_vec_normalize(env: Any) -> VecNormalize | None:
    """The outermost VecNormalize of a vector environment, or None."""
    return unwrap_vec_wrapper(env, VecNormalize)


def sync_envs_normalization(env: Any, eval_env: Any) -> None:
    """Copy the statistics of each VecNormalize in `env` to its counterpart in `eval_env`.

    Other wrappers may differ. Raises AssertionError if the counterparts are missing.
    """
    sources, targets = ([layer for layer in vec_layers(one) if is_kind(layer, VecNormalize)] for one in (env, eval_env))
    if sources and len(sources) != len(targets):
        raise AssertionError(
            f"Cannot synchronize normalization: the training env has {len(sources)} VecNormalize "
            f"and the evaluation env has {len(targets)}. Wrap both the same way."
        )
    for source, target in zip(sources, targets):
        for name in ("obs_rms", "_paths", "ret_rms"):
            if name in vars(source):
                setattr(target, name, deepcopy(getattr(source, name)))

"""A training step of `VecNormalize` under the options that take other libraries' ways with it.

They differ from the usual step at the end of an episode, and where several environments keep their own statistics.
`obs_rms` and `ret_rms` always take in every environment's samples, and scale whatever belongs to no one environment.
"""

from typing import Any

import numpy as np

from canter.envs.base import VecEnvObs, VecEnvStepReturn, finished
from canter.envs.faults import for_statistics
from canter.envs.running_stats import EnvStatistics, RunningMeanStd
from canter.envs.stepping import snapshot
from canter.envs.structure import Path, leaf_at, map_space, with_leaf
from canter.envs.unscaled import ending_in

Envs = list[int] | slice
ALL = slice(None)
_FINAL = "terminal_observation"


def tracked(wrapper: Any) -> list[tuple[Path, RunningMeanStd]]:
    """The statistics of each part of the observations, be the wrapper Stable-Baselines3's."""
    stats, paths = vars(wrapper).get("obs_rms"), vars(wrapper).get("_paths")
    if isinstance(stats, dict):
        return [(paths[key] if paths else (key,), stats[key]) for key in paths or stats]
    return [] if stats is None else [((), stats)]


def departures(wrapper: Any) -> dict[str, Any]:
    """The keyword-only options of a VecNormalize that are not at their defaults."""
    usual = {"norm_scope": "shared", "norm_obs_counts_final": False, "norm_init_count": 1e-4}
    usual["reset_on_terminal"] = False
    return {name: value for name, default in usual.items() if (value := vars(wrapper).get(name, default)) != default}


def keeps_apart(wrapper: Any) -> bool:
    """Whether there are statistics besides the pooled ones. A single environment's own are the pooled ones."""
    return wrapper.norm_scope == "per_env" and wrapper.num_envs > 1


def first_observations(wrapper: Any, observations: VecEnvObs) -> VecEnvObs:
    wrapper.old_obs = observations
    _learn(wrapper, observations, ALL)
    return _scaled(wrapper, observations)


def varied_step(wrapper: Any, step: VecEnvStepReturn, envs: Envs = ALL) -> VecEnvStepReturn:
    """:param envs: those that have stepped."""
    observations, rewards, dones, infos = step
    wrapper.old_obs, wrapper.old_reward = observations, rewards
    if ended := finished(dones):
        wrapper._old_terminals = {index: infos[index].get(_FINAL) for index in ended}
    finals = {index: infos[index][_FINAL] for index in ended if _FINAL in infos[index]}
    scaled, scaled_finals = _observed(wrapper, observations, finals, envs)
    for index, final in scaled_finals.items():
        infos[index][_FINAL] = final
    if wrapper.reset_on_terminal:  # before the reward is added, which so leaks into the next episode
        wrapper.returns[[index for index in ended if not infos[index].get("TimeLimit.truncated")]] = 0.0
    scaled_rewards = _rewarded(wrapper, rewards, envs)
    if not wrapper.reset_on_terminal:
        wrapper.returns[ended] = 0.0
    return scaled, scaled_rewards, dones, infos


def _observed(wrapper: Any, observations: VecEnvObs, finals: dict[int, Any], envs: Envs) -> tuple[Any, dict[int, Any]]:
    """The scaled observations, and the scaled last one of each episode that has ended."""
    space = wrapper.venv.observation_space

    def rows(batch: VecEnvObs) -> dict[int, Any]:
        return {index: map_space(lambda _, leaf, index=index: leaf[index], space, batch) for index in finals}

    last = ending_in(space, observations, finals) if finals else observations
    _learn(wrapper, last if wrapper.norm_obs_counts_final else observations, envs)
    scaled = _scaled(wrapper, last)
    if not finals:
        return scaled, {}
    if wrapper.norm_obs_counts_final:  # the resets come after the step, and its results are not scaled again
        _learn(wrapper, observations, list(finals))
    return ending_in(space, scaled, rows(_scaled(wrapper, observations))), rows(scaled)


def _own(wrapper: Any, pooled: RunningMeanStd) -> Any:
    if not keeps_apart(wrapper):
        return None
    if (own := getattr(pooled, "per_env", None)) is None or len(own.count) != wrapper.num_envs:
        own = pooled.per_env = EnvStatistics.starting_from(pooled, wrapper.num_envs, wrapper.norm_init_count)
    return own


def _learn(wrapper: Any, batch: VecEnvObs, envs: Envs) -> None:
    for path, pooled in tracked(wrapper) if wrapper.norm_obs else ():
        own, shape = _own(wrapper, pooled), (wrapper.num_envs, *np.shape(pooled.mean))
        samples = for_statistics(leaf_at(batch, path), shape, pooled.mean, "observation", path)[envs]
        pooled.update(samples)
        if own is not None:
            own.update(samples, envs)


def _scaled(wrapper: Any, batch: VecEnvObs) -> VecEnvObs:
    if not (wrapper.norm_obs and keeps_apart(wrapper)):
        return wrapper.normalize_obs(batch)
    result = snapshot(batch)
    for path, pooled in tracked(wrapper):
        scaled = wrapper._normalize_obs(leaf_at(batch, path), _own(wrapper, pooled))
        result = with_leaf(result, path, scaled.astype(np.float32))
    return result


def _rewarded(wrapper: Any, rewards: np.ndarray, envs: Envs) -> np.ndarray:
    own = _own(wrapper, wrapper.ret_rms)
    if envs is ALL:
        wrapper._update_reward(rewards)
    else:
        gains = for_statistics(rewards, (wrapper.num_envs,), 0, "reward")
        wrapper.returns[envs] = wrapper.returns[envs] * wrapper.gamma + gains[envs]
        wrapper.ret_rms.update(wrapper.returns[envs])
    if own is not None:
        own.update(wrapper.returns[envs], envs)
    if own is None or not wrapper.norm_reward:
        return wrapper.normalize_reward(rewards)
    scaled = np.divide(rewards, np.sqrt(own.var + wrapper.epsilon), dtype=np.float64)
    return np.clip(scaled, -wrapper.clip_reward, wrapper.clip_reward).astype(np.float32)

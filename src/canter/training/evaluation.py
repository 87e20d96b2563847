"""Measuring a policy's return."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, overload

import numpy as np

from canter.data.tally import Tally
from canter.envs.adapt import as_vec_env
from canter.envs.drivers import Claim
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.masks import read_masks
from canter.envs.normalize import VecNormalize
from canter.envs.reshape import VecTransposeImage
from canter.envs.vec_monitor import is_monitored

StepObserver = Callable[[dict[str, Any], dict[str, Any]], Any]


@overload
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = ...,
    deterministic: bool = ...,
    render: bool = ...,
    callback: StepObserver | None = ...,
    reward_threshold: float | None = ...,
    return_episode_rewards: Literal[False] = ...,
    warn: bool = ...,
    *,
    use_masking: bool | None = ...,
) -> tuple[float, float]: ...
@overload
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = ...,
    deterministic: bool = ...,
    render: bool = ...,
    callback: StepObserver | None = ...,
    reward_threshold: float | None = ...,
    *,
    return_episode_rewards: Literal[True],
    warn: bool = ...,
    use_masking: bool | None = ...,
) -> tuple[list[float], list[int]]: ...
@overload
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = ...,
    deterministic: bool = ...,
    render: bool = ...,
    callback: StepObserver | None = ...,
    reward_threshold: float | None = ...,
    return_episode_rewards: bool = ...,
    warn: bool = ...,
    *,
    use_masking: bool | None = ...,
) -> tuple[float, float] | tuple[list[float], list[int]]: ...
def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: StepObserver | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
    *,
    use_masking: bool | None = None,
) -> tuple[float, float] | tuple[list[float], list[int]]:
    """Play `n_eval_episodes` episodes and return the mean and standard deviation of their returns.

    A `VecNormalize` around `env` holds its statistics still meanwhile, whatever its `training` flag, so that the
    policy is measured as it was trained and the evaluation leaves nothing behind in them.

    Args:
        model: Anything with `predict(observation, state=, episode_start=, deterministic=)`, such as a policy.
        env: A Gymnasium environment, a Gymnasium `VectorEnv` or a `VecEnv`. If it has a `Monitor`, episodes and
            returns are the monitor's, from before any wrapper outside it rescales rewards or ends episodes early.
        n_eval_episodes: Shared out among the environments beforehand, so that short episodes are not favoured.
        deterministic: Take the likeliest action instead of sampling.
        render: Render each step.
        callback: Called as `callback(locals, globals)` after each step of each environment that still has episodes
            to play. `locals` has its `i`, `reward`, `done` and `info`, and the whole step's arrays.
        reward_threshold: Raise an `AssertionError` unless the mean return is above this.
        return_episode_rewards: Return each episode's return and length instead, as two lists.
        warn: Warn if `env` has no `Monitor`, or has a `VecNormalize` that has seen no data.
        use_masking: Pass the environment's action masks to `predict`. By default, if the model has that option on.
    """
    env = as_evaluation_env(env)
    monitored = is_monitored(env)
    if warn:
        _warn_of_pitfalls(model, env, monitored)
    tally = Tally(env.num_envs, n_eval_episodes, monitored)
    fixed = {
        "model": model,
        "env": env,
        "n_envs": env.num_envs,
        "n_eval_episodes": n_eval_episodes,
        "deterministic": deterministic,
        "render": render,
        **vars(tally),
    }
    Claim(env)  # a collector that shares these environments will have to start new episodes
    with statistics_frozen(env):
        steps = _play(
            model, env, deterministic, getattr(model, "use_masking", False) if use_masking is None else use_masking
        )
        while waiting := tally.waiting():
            step = next(steps)
            for i in waiting:
                reward, done, info = step["rewards"][i], step["dones"][i], step["infos"][i]
                tally.add_step(i, reward)
                if callback is not None:
                    callback({**fixed, **step, "i": i, "reward": reward, "done": done, "info": info}, globals())
                if done:
                    tally.end_episode(i, info)
            if render:
                env.render()

    returns = tally.episode_rewards
    mean = np.mean(returns)
    if reward_threshold is not None and not mean > reward_threshold:
        raise AssertionError(f"Mean reward below threshold: {mean:.2f} is not above {reward_threshold:.2f}")
    return (returns, tally.episode_lengths) if return_episode_rewards else (mean, np.std(returns))  # type: ignore[return-value]


def as_evaluation_env(env: Any) -> Any:
    """`env` as a `VecEnv` whose observations are its own: a policy that wants images transposed does that itself."""
    adapted = as_vec_env(env, monitor_wrapper=False)
    return adapted.venv if adapted is not env and isinstance(adapted, VecTransposeImage) else adapted


def find_normalizers(env: Any) -> list[Any]:
    """The `VecNormalize` wrappers of a `VecEnv`, outermost first."""
    return [layer for layer in vec_layers(env) if is_kind(layer, VecNormalize)]


def _play(model: Any, env: Any, deterministic: bool, use_masking: bool) -> Iterator[dict[str, Any]]:
    """Reset `env` and step it without end, giving each step's arrays under the names that callbacks know."""
    seen, states, starts = env.reset(), None, np.ones(env.num_envs, bool)
    step: dict[str, Any] = {}
    while True:
        masks = {"action_masks": read_masks(env, step)} if use_masking else {}
        actions, states = model.predict(seen, state=states, episode_start=starts, deterministic=deterministic, **masks)
        step = dict(zip(("new_observations", "rewards", "dones", "infos"), env.step(actions)))
        starts = np.array(step["dones"], bool)
        yield step | masks | {"observations": seen, "actions": actions, "states": states, "episode_starts": starts}
        seen = step["new_observations"]


@contextlib.contextmanager
def statistics_frozen(env: Any) -> Iterator[None]:
    """Inside this, no `VecNormalize` of a VecEnv learns."""
    with contextlib.ExitStack() as restore:
        for normalizer in find_normalizers(env):
            restore.callback(setattr, normalizer, "training", normalizer.training)
            normalizer.training = False
        yield


def _warn_of_pitfalls(model: Any, env: Any, monitored: bool) -> None:
    if not monitored:
        warnings.warn(
            "Evaluation environment is not wrapped with a ``Monitor`` wrapper, so the results include whatever other "
            "wrappers do to rewards and episode lengths. Put a Monitor inside them, or pass warn=False.",
            stacklevel=3,
        )
    if getattr(model, "num_timesteps", 0) > 0 and any(map(_has_seen_nothing, find_normalizers(env))):
        warnings.warn(
            "This VecNormalize has no observation statistics, and an evaluation does not gather any. Load those from "
            "training with VecNormalize.load, or copy them with sync_envs_normalization.",
            stacklevel=3,
        )


def _has_seen_nothing(normalizer: Any) -> bool:
    if not normalizer.norm_obs:
        return False
    statistics = normalizer.obs_rms
    parts = statistics.values() if isinstance(statistics, dict) else [statistics]
    return any(getattr(part, "count", 1) < 1 for part in parts)

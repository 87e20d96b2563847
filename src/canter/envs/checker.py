"""Checking that an environment keeps Gymnasium's contract, and advising on what would make it hard to learn."""

import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.check_nan import VecCheckNan
from canter.envs.contract import bad_step
from canter.envs.dummy import DummyVecEnv
from canter.envs.spaces import ARRAY_SPACES, is_image_space_channels_first
from canter.envs.structure import Path, children, describe, is_nested, leaves

_SMALLEST_IMAGE = 36  # NatureCNN's three convolutions leave nothing of a smaller one
_LISTED_INDICES = 20
_GOAL_KEYS = ("achieved_goal", "desired_goal")


def check_env(env: gym.Env, warn: bool = True, skip_render_check: bool = True, *, portable: bool = True) -> None:
    """Reset and step an environment a few times. Raises AssertionError at the first breach of Gymnasium's API.

    :param warn: also warn about what is allowed but likely to hurt, such as unscaled actions or NaN.
    :param skip_render_check: do not call `render`, which may open a window.
    :param portable: also warn about spaces that canter trains on and Stable-Baselines3 does not.
    """
    _require(isinstance(env, gym.Env), f"The environment must inherit from gymnasium.Env; {type(env)} does not.")
    for name in ("observation_space", "action_space"):
        _require(isinstance(getattr(env, name, None), spaces.Space), f"`{name}` must be set to a gymnasium space.")
    is_goal_env = env.has_wrapper_attr("compute_reward")
    if is_goal_env:
        _check_goal_space(env.observation_space)
    try:
        env.reset(seed=0)
    except TypeError as error:
        raise TypeError(f"The reset() method must accept a `seed` parameter, and failed with one: {error}") from error

    roles = (("obs", env.observation_space), ("action", env.action_space))
    if warn:
        advice = [*_observation_advice(env.observation_space), *_action_advice(env.action_space)]
        for root, space in roles:
            advice += [*_unsupported(space, root), *(_not_portable(space, root) if portable else ())]
        for message in advice:
            warnings.warn(message, stacklevel=2)
    for path, leaf in leaves(env.action_space):
        bounded = not isinstance(leaf, spaces.Box) or leaf.is_bounded()
        _require(bounded, f"A continuous action needs finite bounds, and {describe(path, 'action')} is {leaf}.")

    _check_one_step(env, is_goal_env)
    if not skip_render_check:
        _check_render(env, warn)
    if warn:
        _look_for_nan(env)


def _require(condition: Any, message: str) -> None:
    if not condition:  # not an `assert`, which `python -O` would remove
        raise AssertionError(message)


def _unsupported(space: spaces.Space, root: str) -> Iterator[str]:
    for path, leaf in leaves(space):
        if not isinstance(leaf, ARRAY_SPACES):
            yield (
                f"{describe(path, root)} is a {type(leaf).__name__} space, which is not supported by the built-in "
                "policies. Wrap the environment to give it a fixed shape, by padding if need be."
            )


def _not_portable(space: spaces.Space, root: str) -> Iterator[str]:
    features = []
    if root == "action" and is_nested(space):
        features.append(f"{type(space).__name__} action spaces")
    elif isinstance(space, spaces.Tuple):
        features.append("Tuple observation spaces")
    elif any(is_nested(child) for _, child in children(space)):
        features.append("Nested observation spaces")
    for path, leaf in leaves(space):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete) and np.any(leaf.start):
            features.append(f"Spaces with a non-zero start, like that of {describe(path, root)},")
        if isinstance(leaf, spaces.MultiDiscrete) and leaf.nvec.ndim > 1:
            features.append(f"MultiDiscrete grids, like that of {describe(path, root)},")
    for feature in features:
        yield (
            f"{feature} are not supported by Stable-Baselines3. They work in canter: pass portable=False "
            "if the environment need not run on both."
        )


def _observation_advice(space: spaces.Space) -> Iterator[str]:
    for path, box in leaves(space):
        if not isinstance(box, spaces.Box):
            continue
        name = describe(path)
        if len(box.shape) not in (1, 3):
            yield f"{name} has the unconventional shape {box.shape}: neither a vector nor an image, it is flattened."
        if len(box.shape) != 3:
            continue
        if box.dtype != np.uint8:
            yield f"{name} looks like an image, but its dtype is {box.dtype}: CnnPolicy expects uint8 pixels."
        if box.low.any() or (box.high != 255).any():
            yield f"{name} looks like an image, but its bounds are not [0, 255]: CnnPolicy divides pixels by 255."
        size = box.shape[1:] if is_image_space_channels_first(box) else box.shape[:2]
        if min(size) < _SMALLEST_IMAGE:
            yield (
                f"{name} is {size[0]}x{size[1]}, and the default CNN needs at least "
                f"{_SMALLEST_IMAGE}x{_SMALLEST_IMAGE}. Resize it, or use a features extractor of your own."
            )


def _action_advice(space: spaces.Space) -> Iterator[str]:
    for path, box in leaves(space):
        if not isinstance(box, spaces.Box):
            continue
        name = describe(path, "action")
        if (box.low != -1).any() or (box.high != 1).any():
            yield (
                f"{name} is {box}, but a new policy explores around zero with a spread of one. A symmetric and "
                "normalized Box, from -1 to 1, learns better: see gymnasium.wrappers.RescaleAction."
            )
        if box.dtype != np.float32:
            yield f"{name} has dtype {box.dtype}, but policies compute their actions in float32."


def _check_goal_space(space: spaces.Space) -> None:
    keys = [key for key, _ in children(space)]
    _require(
        isinstance(space, spaces.Dict) and len(keys) >= 3 and all(key in keys for key in _GOAL_KEYS),
        "An environment with compute_reward() is goal-conditioned, and needs a Dict observation space with "
        f"'observation', 'achieved_goal' and 'desired_goal'; it has {space}.",
    )


def _check_one_step(env: gym.Env, is_goal_env: bool) -> None:
    start = env.reset()
    _require(isinstance(start, tuple) and len(start) == 2, "reset() must return a tuple (obs, info).")
    _require(isinstance(start[1], dict), f"The info returned by reset() must be a dict, not {start[1]!r}.")
    _check_observation(start[0], env.observation_space, "reset")

    result = env.step(env.action_space.sample())
    _require(isinstance(result, tuple | list) and len(result) == 5, str(bad_step(env, result)))
    observation, reward, terminated, truncated, info = result
    _check_observation(observation, env.observation_space, "step")
    _require(isinstance(reward, int | float | np.integer | np.floating), f"The reward must be a float, not {reward!r}.")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        _require(isinstance(flag, bool | np.bool_), f"The `{name}` signal must be a boolean, not {flag!r}.")
    _require(isinstance(info, dict), f"The info returned by step() must be a dict, not {info!r}.")
    if is_goal_env:
        _check_compute_reward(env, observation, reward, info)


def _check_observation(value: Any, space: spaces.Space, method: str, path: Path = ()) -> None:
    where = f"Error while checking key={'.'.join(map(str, path))}: " if path else ""
    subject = f"{where}The observation returned by `{method}()`"
    if isinstance(space, spaces.Dict):
        _require(isinstance(value, dict), f"{subject} must be a dictionary, not {type(value).__name__}.")
        _require(value.keys() == space.keys(), f"{subject} has the keys {list(value)}; its space has {list(space)}.")
    elif isinstance(space, spaces.Tuple):
        _require(isinstance(value, tuple) and len(value) == len(space), f"{subject} must be a tuple of {len(space)}.")
    elif isinstance(space, ARRAY_SPACES):
        problem = _array_problem(value, space)
        _require(problem is None, f"{subject} {problem}")
    else:
        _require(space.contains(value), f"{subject} is not in {space}.")
    for key, child in children(space):
        _check_observation(value[key], child, method, (*path, key))


def _array_problem(value: Any, space: spaces.Space) -> str | None:
    if isinstance(space, spaces.Discrete):
        if np.ndim(value) or np.asarray(value).dtype.kind not in "iu":
            return f"must be an int, not {value!r}."
    elif not isinstance(value, np.ndarray):
        return f"must be a numpy array, not {type(value).__name__}."
    elif value.shape != space.shape:
        return f"does not match the shape of {space}. Expected: {space.shape}, actual shape: {value.shape}"
    elif not np.can_cast(value.dtype, np.dtype(space.dtype)):
        return f"cannot be cast safely to the dtype of {space}. Expected: {space.dtype}, actual dtype: {value.dtype}"
    elif isinstance(space, spaces.Box):
        outside = [tuple(index) for index in np.argwhere(~((space.low <= value) & (value <= space.high)))]
        lines = [
            f"Expected: {space.low[at]} <= obs[{','.join(map(str, at))}] <= {space.high[at]}, actual value: {value[at]}"
            for at in outside[:_LISTED_INDICES]
        ]
        if outside:
            return "\n".join([f"is outside the bounds of {space}. {len(outside)} invalid indices:", *lines])
    return None if space.contains(value) else f"is {value!r}, which is not in {space}."


def _check_compute_reward(env: gym.Env, observation: dict[str, Any], reward: Any, info: dict[str, Any]) -> None:
    compute = env.get_wrapper_attr("compute_reward")
    goals = [observation[key] for key in _GOAL_KEYS]
    _require(compute(*goals, info) == reward, "The reward from step() differs from that of compute_reward().")
    batches = [np.reshape([goal, goal], (2, *(np.shape(goal) or (1,)))) for goal in goals]
    rewards = compute(*batches, np.array([info, info]))
    _require(np.shape(rewards) == (2,), f"compute_reward() must be vectorized: two goals gave {rewards!r}.")
    _require(rewards[0] == reward, f"compute_reward() gives {rewards[0]} in a batch, and {reward} alone.")


def _check_render(env: gym.Env, warn: bool) -> None:
    if warn and not env.metadata.get("render_modes"):
        warnings.warn("The environment declares no modes in metadata['render_modes'].", stacklevel=3)
    if env.render_mode:
        env.render()
    env.close()


def _look_for_nan(env: gym.Env) -> None:
    venv = VecCheckNan(DummyVecEnv([lambda: env]))
    venv.reset()
    for _ in range(10):
        venv.step([env.action_space.sample()])

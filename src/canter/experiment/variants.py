"""A variant of PPO as the settings of a run: the learner's preset, the number of environments and their wrappers."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import spaces

from canter.envs.spaces import get_action_dim
from canter.envs.structure import children, leaves
from canter.experiment.config.names import Scope, choose
from canter.experiment.env_options import Normalizing, as_normalize_arguments, settled_env_options
from canter.experiment.environments import bare_id, is_game_of_any_kind
from canter.experiment.errors import RunError, at, folded
from canter.experiment.options import defaults_of
from canter.experiment.settings import Settings
from canter.experiment.values import is_none
from canter.experiment.wrapping import Stack, without_window
from canter.ppo.variants import FAMILIES, VARIANTS, family_of, preset, preset_under

__all__ = ["FAMILIES", "VARIANTS", "Task", "resolved_variant", "task_of_env", "variant_name"]

# A value for each of VARIANTS, in that order. ML-Agents has no wrappers, and gets Stable-Baselines3's.
OF_THE_GAME: dict[str, tuple[Any, ...]] = {"max_episode_frames": (108_000, 108_000, 400_000, 108_000, 108_000)}
OF_THE_STACK: dict[str, tuple[Any, ...]] = {"frame_stack_padding": ("zeros", "repeat", "zeros", "repeat", "zeros")}
OF_THE_ATARI_WRAPPERS: dict[str, tuple[Any, ...]] = {
    "fire_reset_actions": ((1, 2), (1, 2), (1, 2), (1,), (1, 2)),
    "resize_order": ("gray_first", "resize_first", "gray_first", "gray_first", "gray_first"),
    "life_reset_checks_done": (True, True, False, False, True),
    "final_frame_pool": ("stale", "stale", "stale", "last_two", "stale"),
}
OF_NORMALIZATION: dict[str, tuple[Any, ...]] = {
    "norm_scope": ("shared", "per_env", "shared", "shared", "shared"),
    "norm_obs_counts_final": (False, True, False, True, False),
    "norm_eps": (1e-8, 1e-8, 1e-8, 2.0**-23, 1e-8),
    "norm_init_count": (1e-4, 1e-4, 1e-4, 0.0, 1e-4),
    "norm_reward": ("reset_after_done", "reset_on_terminal", "reset_after_done", "none", "reset_after_done"),
}
_N_ENVS = {"atari": (8, 8, 8, 10, 1), "mujoco": (1, 1, 1, 8, 1)}
_NEEDS = {"pixel_divisor": "images as observations", "action_bounds": "Box actions", "log_std_init": "Box actions"}
_SHORTER_GAMES = {("baselines", "space_invaders"): 300_000}
"""Old Gym allowed 100,000 steps of the frames that DeepMind skipped, which were three in this game."""


@dataclasses.dataclass(frozen=True)
class Task:
    """What decides which of a variant's options have an effect."""

    family: str
    has_box_actions: bool
    game: str | None = None
    """ale-py's name for it, such as `space_invaders`, if it is an Atari game."""
    has_atari_wrappers: bool = False
    stacks_frames: bool = False
    scalable_keys: list[Any] | None = None
    """The parts of the observations that `VecNormalize` can scale, if those are not all."""
    action_entries: int = 2
    continuous_entries: int = 2

    def idle_options(self) -> dict[str, str]:
        """The learner's options that can have no effect here, each with what it needs."""
        has = {"images as observations": self.family == "atari", "Box actions": self.has_box_actions}
        return {key: need for key, need in _NEEDS.items() if not has[need]}


_TYPICAL = {"atari": Task("atari", False, "", True, True), "mujoco": Task("mujoco", True)}


def variant_name(typed: Any) -> str:
    return choose("variant", typed, {name: name for name in VARIANTS})


def column(table: Mapping[str, Sequence[Any]], name: str) -> dict[str, Any]:
    """One variant's values, as plain data."""
    values = {key: row[VARIANTS.index(name)] for key, row in table.items()}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}


def n_envs_of(name: str, family: str) -> int:
    return _N_ENVS[family][VARIANTS.index(name)]


def wrapper_options(name: str, task: Task) -> dict[str, Any]:
    """The variant's options for the game, its wrappers and the stack of frames, as far as the task has those."""
    options = {} if task.game is None else column(OF_THE_GAME, name)
    options |= column(OF_THE_STACK, name) if task.stacks_frames else {}
    options |= column(OF_THE_ATARI_WRAPPERS, name) if task.has_atari_wrappers else {}
    if (frames := _SHORTER_GAMES.get((name, task.game or ""))) is not None:
        options["max_episode_frames"] = frames
    return options


def resolved_variant(name: str, family: str | Task) -> dict[str, Any]:
    """Every option of a variant that has an effect, each as `--set` and `resolve_settings` take it.

    :param family: "atari" for a game in the Atari wrappers, "mujoco" for a task with vectors as observations and
        actions, or what `task_of_env` gives for any other.
    """
    name, task = variant_name(name), family if isinstance(family, Task) else choose("family", family, _TYPICAL)
    options = {key: value for key, value in preset(name, task.family).items() if key not in task.idle_options()}
    options |= {"n_envs": n_envs_of(name, task.family)} | wrapper_options(name, task)
    if task.family != "mujoco":
        return options
    return options | {"normalize": _wraps(name)} | (column(OF_NORMALIZATION, name) if _wraps(name) else {})


def _wraps(name: str | None) -> bool:
    """Whether a variant has `VecNormalize` for vectors. ML-Agents normalises inside its networks."""
    return name not in (None, "mlagents")


def task_of(settings: Settings, scope: Scope) -> Task:
    """Only the environment and its wrappers count. It is made once, without normalisation, to see its spaces."""
    game = str(gym.spec(bare_id(settings.env)).kwargs.get("game", "")) if is_game_of_any_kind(settings.env) else None
    with contextlib.closing(Stack(without_window(settings), scope).make(1, 0, lambda envs: envs)) as envs:
        seen, actions = envs.observation_space, envs.action_space
    parts = [part for _, part in leaves(seen)]
    keys = [key for key, part in children(seen) if all(isinstance(leaf, spaces.Box) for _, leaf in leaves(part))]
    return Task(
        family_of(seen),
        any(isinstance(leaf, spaces.Box) for _, leaf in leaves(actions)),
        game,
        settings.atari,
        settings.stacks_frames,
        None if all(isinstance(part, spaces.Box) for part in parts) else keys,
        get_action_dim(actions),
        sum(get_action_dim(leaf) for _, leaf in leaves(actions) if isinstance(leaf, spaces.Box)),
    )


def task_of_env(
    env_id: str,
    env_kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
) -> Task:
    """The task as a variant meets it. The arguments are those of `resolve_settings`."""
    from canter.experiment.resolving import resolve_task  # which builds on this module

    return resolve_task(env_id, options or {}, env_kwargs=env_kwargs, imports=imports, trust=trust)


def take_variant(algorithm: Any, options: dict[str, Any]) -> str | None:
    """The name of the one that `options` has, which is taken out of them."""
    if is_none(typed := options.pop("variant", None)):
        return None
    with at("variant"):
        if "variant" not in defaults_of(algorithm):
            raise RunError(f"The variants are those of ppo, and {algorithm.__name__} has none.")
        return variant_name(typed)


class Asked(NamedTuple):
    """What the user has set of all that a variant sets."""

    learner: dict[str, Any]
    n_envs: int | None
    wrappers: dict[str, Any]
    normalizing: Normalizing


def laid_over_variant(asked: Asked, name: str | None, outline: Settings, scope: Scope) -> Settings:
    """`outline`, with what is asked and then what the variant adds, if there is one.

    Its `options` are only the variant's, and its `normalize` has no defaults filled in.
    """
    may_be_idle = asked.learner.keys() & _NEEDS.keys()
    task = task_of(outline, scope) if name or may_be_idle else _TYPICAL["atari"]
    for key in may_be_idle & task.idle_options().keys():
        if asked.learner[key] not in (None, preset(name or "sb3", task.family)[key]):
            with at(key):
                raise RunError(f"{key} would have no effect: it is for {_NEEDS[key]}, which {outline.env} has not.")
    of_wrappers = {} if name is None else wrapper_options(name, task)
    env_options = settled_env_options(outline, asked.wrappers, of_wrappers)
    is_on, arguments, keys = asked.normalizing
    if not (normalizes := _wraps(name) and task.family == "mujoco" if is_on is None else is_on) and keys:
        with at(keys[0]):
            raise RunError(f"{keys[0]} would have no effect: this run is not normalised. Set normalize=true.")
    if name is None:
        return dataclasses.replace(outline, env_options=env_options, normalize=normalizes and arguments)

    n_envs = asked.n_envs or n_envs_of(name, task.family)
    learner = preset_under(name, task.family, asked.learner, n_envs)
    scaling = _normalize_arguments(name, task, set(map(folded, arguments))) if normalizes else {}
    supplied = [*learner, *["n_envs"] * (asked.n_envs is None), *["normalize"] * (is_on is None)]
    supplied += [f"normalize.{key}" for key in scaling] + [key for key in of_wrappers if key not in asked.wrappers]
    return dataclasses.replace(
        outline,
        n_envs=n_envs,
        options=learner | {"variant": name},
        env_options=env_options,
        normalize=normalizes and scaling | arguments,
        from_variant=supplied,
        source=f"the {name} variant's settings for {'Atari' if task.family == 'atari' else 'MuJoCo'}",
    )


def _normalize_arguments(name: str, task: Task, given: set[str]) -> dict[str, Any]:
    """The variant's, less those `given`."""
    arguments = as_normalize_arguments(column(OF_NORMALIZATION, name))
    if task.scalable_keys is not None and not given & {"norm_obs", "norm_obs_keys"}:
        arguments |= {"norm_obs_keys": task.scalable_keys} if task.scalable_keys else {"norm_obs": False}
    return {key: value for key, value in arguments.items() if key not in given}

"""The keys in which libraries' environments differ: checking them, and settling each from the user, a variant or a
default. Those of normalisation end up among `normalize`'s arguments, and the others in `env_options`.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import gymnasium as gym

from canter.envs.atari.limit import ALE_NAME, LARGEST_LIMIT, USUAL_LIMIT
from canter.envs.atari.wrappers import FinalFramePool, ResizeOrder
from canter.envs.frame_stack import Padding
from canter.envs.normalize import NormReward, NormScope
from canter.experiment.config.entries import merged
from canter.experiment.config.names import choose
from canter.experiment.environments import bare_id, is_atari, is_game_of_any_kind
from canter.experiment.errors import RunError, at, folded, shown
from canter.experiment.settings import USUAL_ENV_OPTIONS, Settings
from canter.experiment.values import as_count, as_number, as_switch, is_none, number_advice, unpacked

NORM_KEYS = {
    "norm_scope": ("norm_scope",),
    "norm_obs_counts_final": ("norm_obs_counts_final",),
    "norm_eps": ("epsilon",),
    "norm_init_count": ("norm_init_count",),
    "norm_reward": ("norm_reward", "reset_on_terminal"),
}
"""The arguments of `VecNormalize` that each stands for."""
ENV_KEYS = (*USUAL_ENV_OPTIONS, *NORM_KEYS)
_CHOICES = {"frame_stack_padding": Padding, "resize_order": ResizeOrder, "final_frame_pool": FinalFramePool}
_CHOICES |= {"norm_scope": NormScope}
_MOST_ACTIONS = 18


def checked_env_options(values: Mapping[str, Any], key: str | None = None) -> dict[str, Any]:
    """Those for the game, its wrappers and the stack, as plain data.

    :param key: that under which they are, if any.
    """
    checked = {}
    for name, value in values.items():
        with at(*filter(None, [key]), name):
            checked[name] = _checked(name, value)
    return checked


def _checked(key: str, value: Any) -> Any:
    if key in _CHOICES:
        return choose(key, value, {choice: choice for choice in get_args(_CHOICES[key])})
    if key in ("life_reset_checks_done", "norm_obs_counts_final"):
        return as_switch(key, value)
    if key in ("norm_eps", "norm_init_count"):
        if (number := as_number(value)) is None or not 0 <= number < math.inf:
            raise RunError(f"{key} must be a number of at least 0, not {shown(value)}.{number_advice(value)}")
        return number
    if key == "max_episode_frames":
        if is_none(value):  # which could mean the usual limit, as it does to AtariWrapper
            raise RunError(f"{key} needs a number. Write 0 for no limit, or leave it out for the usual one.")
        return as_count(key, value, 0, LARGEST_LIMIT)
    if key != "fire_reset_actions":
        raise RunError(f"This release has no environment option {shown(key)}. Upgrade canter, or put the name right.")
    if isinstance(actions := unpacked(key, value), str) and not is_none(actions):
        actions = actions.strip().removesuffix(",").split(",")
    actions = [] if is_none(actions) else actions if isinstance(actions, list | tuple) else [actions]
    return [as_count(f"each entry of {key}", action, 0, _MOST_ACTIONS - 1) for action in actions]


def _lack(key: str, settings: Settings) -> str | None:
    """What the option needs and the run has not, as the end of a sentence."""
    if key == "frame_stack_padding":
        return None if settings.stacks_frames else "no frames are stacked. Set frame_stack"
    if not is_game_of_any_kind(settings.env):
        return f"it is for Atari games, and {settings.env} is not one"
    if key == "max_episode_frames" or settings.atari:
        return None
    advice = ". Set atari=true" if is_atari(settings.env, settings.env_kwargs) else ""
    return f"it is an option of AtariWrapper, which this run does not have{advice}"


def settled_env_options(settings: Settings, given: Mapping[str, Any], of_variant: Mapping[str, Any]) -> dict[str, Any]:
    """Every one that has an effect, but for those that `env_kwargs` or a listed wrapper has as an argument."""
    chosen = checked_env_options(given)
    for key in chosen:
        if lack := _lack(key, settings):
            with at(key):
                raise RunError(f"{key} would have no effect: {lack}.")
    options = {key: value for key, value in USUAL_ENV_OPTIONS.items() if not _lack(key, settings)}
    if (
        "max_episode_frames" in options
        and gym.spec(bare_id(settings.env)).kwargs.get(ALE_NAME, USUAL_LIMIT) != USUAL_LIMIT
    ):
        del options["max_episode_frames"]  # the user has registered the game with a limit of its own
    options = checked_env_options(options) | dict(of_variant) | chosen
    for key, place in _given_elsewhere(settings).items():
        if key in chosen:
            with at(key):
                raise RunError(f"{key} is given twice, also as {place}. Keep one.")
        options.pop(key, None)
    return options


def _given_elsewhere(settings: Settings) -> dict[str, str]:
    places = {"max_episode_frames": f"env_kwargs.{ALE_NAME}"} if ALE_NAME in settings.env_kwargs else {}
    for part in [*settings.env_wrapper, *settings.vec_env_wrapper]:
        for name in part.keys() & {"AtariWrapper", "VecFrameStack"}:
            places |= {key: f"an argument of {name}" for key in USUAL_ENV_OPTIONS if key in part[name]}
    return places


def as_normalize_arguments(values: Mapping[str, Any]) -> dict[str, Any]:
    """Those among `values` that are `NORM_KEYS`, checked, and under `VecNormalize`'s names."""
    arguments: dict[str, Any] = {}
    for key in (key for key in NORM_KEYS if key in values):
        value = values[key]
        with at(key):
            arguments |= _reward_scaling(value) if key == "norm_reward" else {NORM_KEYS[key][0]: _checked(key, value)}
    return arguments


def _reward_scaling(value: Any) -> dict[str, bool]:
    if not is_none(value):
        with contextlib.suppress(RunError):  # a plain switch leaves the way as it is
            return {"norm_reward": as_switch("norm_reward", value)}
    way = "none" if is_none(value) else choose("norm_reward", value, {one: one for one in get_args(NormReward)})
    return {"norm_reward": way != "none", "reset_on_terminal": way == "reset_on_terminal"}


class Normalizing(NamedTuple):
    """What the user has said of normalisation."""

    is_on: bool | None
    arguments: dict[str, Any]
    keys: list[str]
    """The `NORM_KEYS` among it, which do not switch it on."""

    @classmethod
    def asked_in(cls, *layers: Mapping[str, Any]) -> "Normalizing":
        """Each layer wins over those before, whether it says `norm_eps` or `normalize.epsilon`."""
        is_on, arguments, keys = None, dict[str, Any](), list[str]()
        for layer in layers:
            inside = layer.get("normalize", {})
            if not isinstance(inside, Mapping):
                with at("normalize"):
                    is_on = not is_none(inside) and as_switch("normalize", inside)
                inside, arguments, keys = {}, {}, []
            elif "normalize" in layer:
                is_on = True
            for key in (key for key in NORM_KEYS if key in layer):
                if twice := set(map(folded, inside)).intersection(NORM_KEYS[key]):
                    with at(key):
                        raise RunError(f"{key} is given twice, also as normalize.{min(twice)}. Keep one.")
                keys.append(key)
            arguments = merged(merged(arguments, inside), as_normalize_arguments(layer))
            if isinstance(way := arguments.get("norm_reward"), str) and folded(way) in get_args(NormReward):
                arguments |= _reward_scaling(way)
        return cls(is_on, arguments, keys)


def flat_options(settings: Settings) -> dict[str, Any]:
    """The value of each of `ENV_KEYS` that the run has."""
    normalize = settings.normalize_arguments
    flat = {key: normalize[names[0]] for key, names in NORM_KEYS.items() if names[0] in normalize}
    if "norm_reward" in flat:
        way = "reset_on_terminal" if normalize["reset_on_terminal"] else "reset_after_done"
        flat["norm_reward"] = way if flat["norm_reward"] else "none"
    return settings.env_options | flat

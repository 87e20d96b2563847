"""Carrying episodes from their own spaces to a model's or a brain's, where they mean the same there."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
from gymnasium import spaces

from canter.demonstrations.episodes import Episode, check_space
from canter.demonstrations.errors import DemonstrationError
from canter.envs.brain_spec import Actions, BrainSpec, ObservationSpec
from canter.envs.masks import option_counts
from canter.envs.spaces import channels_to_front, is_image_space
from canter.envs.structure import describe, is_nested, leaf_at, leaves, nest
from canter.envs.translation import MASK, SMALLEST_IMAGE, Translator
from canter.errors import RunError

if TYPE_CHECKING:
    from canter.demonstrations.dataset import Demonstrations

Layout = Literal["gymnasium", "brain", "guessed"]
LAYOUTS = get_args(Layout)
Change = Callable[[Any], Any]
_SLACK = 1e-4


class Plan(NamedTuple):
    """:param convert: changes one episode."""

    convert: Callable[[Episode], Episode]
    layout: Layout


def plan(source: "Demonstrations", observation_space: spaces.Space, action_space: spaces.Space, owner: str) -> Plan:
    with _explained(source, owner):
        check_space(observation_space, "the model's observations")
        check_space(action_space, "the model's actions")
        if source.layout == "brain":
            return _from_brain(source, observation_space, action_space, owner)
        is_guessed = source.layout == "guessed"
        see = _matched(source.observation_space, observation_space, "observations", is_guessed)
        act = _matched(source.action_space, action_space, "actions", is_guessed)
        return Plan(_explained(source, owner)(_converter(see, act)), "gymnasium")


def plan_for_brain(source: "Demonstrations", spec: BrainSpec | None) -> tuple[BrainSpec, Plan]:
    with _explained(source, "a brain"):
        if source.layout == "brain":
            spec = spec or spec_of(source.observation_space, source.action_space)
        elif source.layout == "gymnasium":
            return _to_brain(source, spec)
        elif spec is None or not _has_whole_actions(source):
            raise DemonstrationError(
                "its file does not say what its spaces are, so nothing tells how to scale it. In Python, call "
                "`.fitted(env.observation_space, env.action_space)` and save that; or use `canter convert --env ID`"
            )
        is_guessed = source.layout == "guessed"
        see = _matched(source.observation_space, spec.observation_space, "observations", is_guessed, is_sensors=True)
        return spec, Plan(
            _converter(see, _matched(source.action_space, spec.action_space, "actions", is_guessed)), "brain"
        )


def spec_of(observation_space: spaces.Space, action_space: spaces.Space) -> BrainSpec:
    """The brain whose spaces these are."""
    sensors = [
        ObservationSpec(leaf.shape or (), dtype="uint8" if leaf.dtype == np.uint8 else "float32")
        for _, leaf in leaves(observation_space)
    ]
    continuous = sum(math.prod(leaf.shape) for _, leaf in leaves(action_space) if isinstance(leaf, spaces.Box))
    return BrainSpec(tuple(sensors), continuous, tuple(option_counts(action_space)))


def brain_actions(spec: BrainSpec, actions: Any) -> Actions:
    """From the nesting of `spec.action_space`."""
    if spec.continuous and spec.branches:
        return Actions(*actions)
    if spec.continuous:
        return Actions(continuous=actions)
    return Actions(discrete=np.reshape(actions, (-1, len(spec.branches))))  # a SelfPlayVecEnv has a plain Discrete


def nested_actions(spec: BrainSpec, actions: Actions) -> Any:
    """In the nesting of `spec.action_space`."""
    if spec.continuous and spec.branches:
        return actions.continuous, actions.discrete
    return actions.continuous if spec.continuous else actions.discrete


@contextlib.contextmanager
def _explained(source: "Demonstrations", target: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise DemonstrationError(f"Cannot use {source.name} with {target}: {str(error).rstrip('.')}.") from None


def _converter(see: Change, act: Change) -> Callable[[Episode], Episode]:
    return lambda episode: episode._replace(observations=see(episode.observations), actions=act(episode.actions))


def _has_whole_actions(source: "Demonstrations") -> bool:
    """Which need no scale."""
    return all(episode.actions.dtype.kind != "f" for episode in source.episodes)


# Like for like


def _matched(found: Any, wanted: Any, root: str, is_guessed: bool, is_sensors: bool = False) -> Change:
    ours, theirs = dict(leaves(found)), dict(leaves(wanted))
    if ours.keys() != theirs.keys():
        have, need = (", ".join(describe(path, root) for path in parts) for parts in (ours, theirs))
        raise DemonstrationError(f"it has {have}, and {need} should be there")
    changes = {}
    for path, leaf in theirs.items():
        if root == "actions":
            change = _matched_action(ours[path], leaf, is_guessed)
        else:
            change = _matched_observation(ours[path], leaf, is_guessed, is_sensors)
        if change is None:
            have = f"{ours[path].dtype} of shape {ours[path].shape}" if is_guessed else str(ours[path])
            raise DemonstrationError(f"its {describe(path, root)} are {have}, and should be {leaf}")
        changes[path] = change
    return lambda values: nest(wanted, [change(leaf_at(values, path)) for path, change in changes.items()])


def _unchanged(values: np.ndarray) -> np.ndarray:
    return values


def _matched_choices(found: Any, wanted: Any, is_guessed: bool) -> Change | None:
    """Values are checked against the new space afterwards."""
    is_one = math.prod(found.shape) == math.prod(wanted.shape) == 1
    if found.shape != wanted.shape and not is_one:
        return None
    if is_guessed:
        return _unchanged
    starts = (np.ravel(getattr(space, "start", 0)) for space in (found, wanted))
    return _unchanged if option_counts(found) == option_counts(wanted) and np.equal(*starts).all() else None


def _matched_observation(found: Any, wanted: Any, is_guessed: bool, is_sensors: bool) -> Change | None:
    """Bounds are not compared: a policy does not read them, and wrappers and releases change them."""
    if not isinstance(wanted, spaces.Box):
        return _matched_choices(found, wanted, is_guessed)
    if not isinstance(found, spaces.Box):
        return None
    if (found.dtype == np.uint8) != (wanted.dtype == np.uint8):
        if not is_sensors or found.shape != wanted.shape or len(found.shape) != 3:
            return None
        # The same camera, with its compression switched.
        return (lambda pixels: pixels / np.float32(255)) if found.dtype == np.uint8 else (lambda x: np.rint(x * 255))
    if found.shape == wanted.shape or (is_guessed and math.prod(found.shape) == math.prod(wanted.shape) == 1):
        return _unchanged
    if not is_sensors and is_image_space(found) and is_image_space(wanted):
        if (found.shape[2], *found.shape[:2]) == wanted.shape:
            return channels_to_front
        if (*found.shape[1:], found.shape[0]) == wanted.shape:
            return lambda images: images.transpose(0, 2, 3, 1)
    return None


def _matched_action(found: Any, wanted: Any, is_guessed: bool) -> Change | None:
    if not isinstance(wanted, spaces.Box):
        return _matched_choices(found, wanted, is_guessed)
    if not isinstance(found, spaces.Box) or found.shape != wanted.shape:
        return None
    if is_guessed:
        return functools.partial(_within, wanted)
    is_alike = np.allclose(found.low, wanted.low, _SLACK, 0) and np.allclose(found.high, wanted.high, _SLACK, 0)
    return _unchanged if is_alike else None


def _within(space: spaces.Box, actions: np.ndarray) -> np.ndarray:
    """Where a file has no spaces, an action past the bounds is the only sign that it is on another scale."""
    slack = _SLACK * np.abs(actions)
    if (is_outside := (actions + slack < space.low) | (actions - slack > space.high)).any():
        raise DemonstrationError(
            f"it has the action {actions[is_outside][0]:g}, which is outside {space}. Rescale its actions, or clip "
            "them if the environment did"
        )
    return actions


# Between a brain's layout and an environment's


def _translators(observation_space: Any, action_space: Any) -> list[Translator]:
    """A small picture is a vector or an image, as its adapter was told."""
    return [Translator(observation_space, action_space, smallest) for smallest in (SMALLEST_IMAGE, 1)]


def _sensor_shapes(spec: BrainSpec) -> list[tuple[int, ...]]:
    return [sensor.shape for sensor in spec.observations]


def _fitting_translator(observation_space: Any, action_space: Any, spec: BrainSpec) -> Translator:
    candidates = _translators(observation_space, action_space)
    return next((each for each in candidates if _sensor_shapes(each.spec) == _sensor_shapes(spec)), candidates[0])


def _to_brain(source: "Demonstrations", spec: BrainSpec | None) -> tuple[BrainSpec, Plan]:
    spaces_now = source.observation_space, source.action_space
    translator = Translator(*spaces_now) if spec is None else _fitting_translator(*spaces_now, spec)
    made = translator.spec
    spec = spec or made
    act = _matched(made.action_space, spec.action_space, "actions", False)
    if spec.observation_space == source.observation_space:  # recorded from a world's own VecEnv
        see: Change = _unchanged
    else:
        adjust = _matched(made.observation_space, spec.observation_space, "observations", False, is_sensors=True)

        def see(observations: Any) -> Any:
            return adjust(made.as_observation(tuple(translator.sensor_rows(observations))))

    def convert(episode: Episode) -> Episode:
        masks = episode.action_masks
        if masks is None and isinstance(episode.observations, dict) and MASK in episode.observations and made.branches:
            masks = np.reshape(episode.observations[MASK], (len(episode.rewards) + 1, -1))
        with _explained(source, "a brain"):
            actions = act(nested_actions(made, translator.brain_actions(episode.actions)))
        return Episode(see(episode.observations), actions, episode.rewards, episode.terminated, masks)

    return spec, Plan(convert, "brain")


def _from_brain(source: "Demonstrations", observation_space: Any, action_space: Any, owner: str) -> Plan:
    spec = spec_of(source.observation_space, source.action_space)
    translator = _fitting_translator(observation_space, action_space, spec)
    made = translator.spec
    if (made.continuous, made.branches) != (spec.continuous, spec.branches):
        raise DemonstrationError(
            f"its actions are {spec.continuous} numbers and choices of {list(spec.branches)}, and should be "
            f"{made.continuous} numbers and choices of {list(made.branches)}, for {action_space}"
        )
    is_brains = observation_space == source.observation_space
    adjust: Change = _unchanged
    if not is_brains:
        adjust = _matched(source.observation_space, made.observation_space, "observations", False, is_sensors=True)

    def convert(episode: Episode) -> Episode:
        seen = adjust(episode.observations)
        if not is_brains:
            with _explained(source, owner):
                sensors = seen if is_nested(made.observation_space) else (seen,)
                seen = translator.observation_rows(sensors, episode.action_masks)
        return episode._replace(observations=seen, actions=translator.action_rows(brain_actions(spec, episode.actions)))

    return Plan(convert, "brain" if is_brains and action_space == source.action_space else "gymnasium")

"""Recording a model or a function in a Gymnasium environment or a VecEnv."""

import contextlib
import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.tally import Tally
from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.episodes import Episode
from canter.demonstrations.errors import DemonstrationError
from canter.envs.adapt import as_vec_env
from canter.envs.drivers import Claim
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.masks import is_masking_supported, mask_size, read_masks
from canter.envs.normalize import VecNormalize
from canter.envs.reshape import VecTransposeImage
from canter.envs.structure import map_space, stack, unstack
from canter.errors import shown

NAME = "the recording"


class Take:
    """An episode that is being recorded."""

    def __init__(self) -> None:
        self.observations: list[Any] = []
        self.actions: list[Any] = []
        self.rewards: list[float] = []
        self.masks: list[np.ndarray | None] = []

    def add(self, observation: Any, action: Any, reward: float, mask: np.ndarray | None) -> None:
        self.observations.append(observation)
        self.actions.append(action)
        self.masks.append(mask)
        self.rewards.append(reward)

    def finished(self, last: Any, terminated: bool, seen: spaces.Space, done: spaces.Space) -> Episode:
        """:param seen: the observation space, and `done` the action space."""

        def rows(space: spaces.Space, values: list[Any]) -> Any:
            return map_space(lambda _, *parts: np.array(parts), space, *values)

        masks = None
        if any(mask is not None and not mask.all() for mask in self.masks):
            masks = np.array([np.ones(mask_size(done), bool) if mask is None else mask for mask in self.masks])
        observations = rows(seen, [*self.observations, last])
        return Episode(observations, rows(done, self.actions), np.array(self.rewards), terminated, masks)


def check_amounts(n_episodes: int | None, max_steps: int | None) -> None:
    for name, value in (("n_episodes", n_episodes), ("max_steps", max_steps)):
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1):
            raise DemonstrationError(f"{name} must be a whole number of at least 1, not {value!r}.")


def collected(
    playing: Iterator[Episode],
    gather: Callable[[list[Episode]], Demonstrations],
    on_episode: Callable[[Episode], Any] | None,
    *stops: type[Exception],
) -> Demonstrations:
    """Ctrl-C, a closed window or one of `stops` ends a recording, and goes further only if there is nothing to keep.

    Any other error goes further, with the finished episodes as its `demonstrations`.
    """
    episodes: list[Episode] = []
    caught: tuple[type[BaseException], ...] = (KeyboardInterrupt, *stops)
    try:
        for episode in playing:
            episodes.append(episode)
            if on_episode is not None:
                on_episode(episode)
    except caught:
        if not episodes:
            raise
        warnings.warn(f"The recording was stopped. Finished episodes are kept: {len(episodes)}.", stacklevel=3)
    except Exception as error:
        with contextlib.suppress(DemonstrationError):
            vars(error)["demonstrations"] = gather(episodes)
        raise
    return gather(episodes)


def record(
    actor: Any,
    env: Any,
    n_episodes: int | None = 10,
    *,
    deterministic: bool = True,
    seed: int | None = None,
    max_steps: int | None = None,
    on_episode: Callable[[Episode], Any] | None = None,
) -> Demonstrations:
    """Plays whole episodes and returns them. Ctrl-C returns those that are finished, and an error carries them as
    its `demonstrations`.

    :param actor: a model or policy, a `canter.academy.Keyboard`, or a function from one observation to its action.
        If that has a parameter `mask`, it is told which actions are allowed.
    :param env: a Gymnasium id, environment or vector environment, or a VecEnv. Under a `VecNormalize`, which is held
        still, the actor sees scaled observations and the raw ones are stored. Without one, a model's own is applied.
    :param n_episodes: shared out among the environments beforehand. None goes on until it is stopped.
    :param deterministic: for a model, take the likeliest action.
    :param max_steps: stop after so many steps in all. The episodes then under way are kept, as truncated.
    :param on_episode: called with each episode as it ends.
    """
    check_amounts(n_episodes, max_steps)
    if not (hasattr(actor, "predict") or callable(actor)):
        raise TypeError(f"A demonstrator is a model, a Keyboard or a function of an observation, not {actor!r}.")
    if hasattr(env, "is_controlled") or callable(getattr(env, "observation_space", None)):
        raise TypeError("For an Academy, a Unity build or a PettingZoo environment, use canter.academy.record.")
    with contextlib.ExitStack() as opened:
        if hasattr(actor, "attached"):
            env = opened.enter_context(actor.attached(env))
        vec_env = as_vec_env(env, monitor_wrapper=False)
        if vec_env is not env and isinstance(vec_env, VecTransposeImage):
            vec_env = vec_env.venv
        if isinstance(env, str):
            opened.callback(vec_env.close)
        if (theirs := getattr(actor, "action_space", vec_env.action_space)) != vec_env.action_space:
            raise DemonstrationError(f"The model's actions are {theirs}, and the environment's {vec_env.action_space}.")
        raw = _RawView(vec_env, actor)
        if seed is not None:
            vec_env.seed(seed)
        Claim(vec_env)
        layout: Any = "brain" if raw.is_a_brains else "gymnasium"
        gather = partial(Demonstrations, raw.observation_space, vec_env.action_space, name=NAME, layout=layout)
        return collected(_play(actor, raw, n_episodes, max_steps, deterministic), gather, on_episode)


class _RawView:
    """The VecEnv under a `VecNormalize`, whose statistics are applied for the actor alone and never change."""

    def __init__(self, env: Any, actor: Any) -> None:
        self.env, layers = env, vec_layers(env)
        self.observation_space = env.observation_space
        self._normalizer: Any = None
        places = [index for index, layer in enumerate(layers) if is_kind(layer, VecNormalize)]
        if places:
            if len(places) > 1 or not all(is_kind(layer, VecTransposeImage) for layer in layers[: places[0]]):
                raise DemonstrationError(
                    "Raw observations cannot be had from under this environment's wrappers. Make its VecNormalize "
                    "the outermost one, and the only one."
                )
            self._normalizer = layers[places[0]]
            self.env = self._normalizer.venv
            self.observation_space = self.env.observation_space
        elif hasattr(actor, "get_vec_normalize_env"):
            self._normalizer = getattr(actor, "normalization", None) or actor.get_vec_normalize_env()
        spec = getattr(layers[-1], "brain_spec", None)
        self.is_a_brains = spec is not None and spec.observation_space == self.observation_space

    def scaled(self, observations: Any) -> Any:
        """A copy, which the actor may change."""
        copied = copy.deepcopy(observations)
        return copied if self._normalizer is None else self._normalizer.normalize_obs(copied)


def _play(
    actor: Any, view: _RawView, n_episodes: int | None, max_steps: int | None, deterministic: bool
) -> Iterator[Episode]:
    env = view.env
    count, seen, done = env.num_envs, env.observation_space, env.action_space
    tally = Tally(count, 2**62 if n_episodes is None else n_episodes, monitored=False)
    takes, steps_left = [Take() for _ in range(count)], max_steps or 2**62
    observations, states, starts = copy.deepcopy(env.reset()), None, np.ones(count, bool)
    is_masked = bool(getattr(actor, "use_masking", False))
    has_masks = is_masked or (mask_size(done) > 0 and _tells_masks(env))
    choose = choices_of(actor, seen, done)
    step: dict[str, Any] = {}
    while steps_left and (waiting := tally.waiting()):
        masks = read_masks(env, step) if has_masks else None
        given = view.scaled(observations)
        if hasattr(actor, "predict"):
            more = {"action_masks": masks} if is_masked else {}
            actions, states = actor.predict(given, states, starts, deterministic=deterministic, **more)
        else:
            actions = choose(given, masks, count)
        taken, before = unstack(done, copy.deepcopy(actions), count), unstack(seen, observations, count)
        observations, rewards, dones, infos = env.step(actions)
        observations, starts, step = copy.deepcopy(observations), np.array(dones), {"dones": dones, "infos": infos}
        latest = unstack(seen, observations, count)
        for index in waiting[:steps_left]:
            takes[index].add(before[index], taken[index], rewards[index], None if masks is None else masks[index])
            steps_left -= 1
            if dones[index]:
                info = infos[index]
                tally.end_episode(index, info)
                last = info.get("terminal_observation", latest[index])
                yield takes[index].finished(last, not info.get("TimeLimit.truncated"), seen, done)
                takes[index] = Take()
            else:
                before[index] = latest[index]
    for index, take in enumerate(takes):
        if take.rewards:
            yield take.finished(before[index], False, seen, done)


def _tells_masks(env: Any) -> bool:
    infos = getattr(vec_layers(env)[-1], "reset_infos", None)
    return is_masking_supported(env) or (bool(infos) and all("action_mask" in info for info in infos or ()))


def checked_action(space: spaces.Space, action: Any) -> Any:
    """In the shapes of the space. Numbers are clipped to their Box, as a model's are."""

    def shaped(leaf: Any, value: Any) -> np.ndarray:
        array = np.asarray(value, np.float64).reshape(leaf.shape)
        if not np.isfinite(array).all():
            raise ValueError
        if isinstance(leaf, spaces.Box):
            return (array if np.dtype(leaf.dtype).kind == "f" else array.round()).clip(leaf.low, leaf.high)
        if (array % 1).any() or not leaf.contains(array.astype(leaf.dtype)):
            raise ValueError
        return array

    try:
        return map_space(shaped, space, action)
    except (ValueError, TypeError, LookupError):
        raise DemonstrationError(
            f"The demonstrator chose {shown(action)}, which is not an action of {space}."
        ) from None


def choices_of(
    function: Callable[..., Any], seen: spaces.Space, done: spaces.Space
) -> Callable[[Any, np.ndarray | None, int], Any]:
    """From a function of one observation, and of its `mask` if it takes one, to one of a batch and its length."""
    try:
        takes_mask = "mask" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        takes_mask = False

    def choose(observations: Any, masks: np.ndarray | None, count: int) -> Any:
        allowed = np.ones((count, mask_size(done)), bool) if masks is None else masks.copy()
        actions = [
            function(one, mask=mask) if takes_mask else function(one)
            for one, mask in zip(unstack(seen, observations, count), allowed)
        ]
        return stack(done, [checked_action(done, action) for action in actions])

    return choose

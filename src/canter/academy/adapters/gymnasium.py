"""Copies of a Gymnasium environment as a world with one brain."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym

from canter.academy.adapters.base import Adapter, Seat
from canter.academy.subclassing import whole_number
from canter.envs.masks import EXPECTED_METHOD_NAME
from canter.envs.translation import SMALLEST_IMAGE, Translator
from canter.experiment.environments import bare_id, resolve_env
from canter.experiment.errors import RunError, shown


class GymnasiumWorld(Adapter):
    """Each copy is an agent, whose id is its index and whose seed is the world's plus that.

    A mask comes from the environment's `action_masks()`, or from "action_mask" in its observation or info.

    :param env: an id, a function or class that makes an environment, or, for one copy, an environment.
    :param brain: its name. The default is the environment's id without a namespace, or its class's name.
    :param env_kwargs: for making each copy.
    :param smallest_image: the height and width below which an array is flattened, and is not a camera.
    """

    def __init__(
        self,
        env: str | gym.Env | Callable[..., gym.Env],
        copies: int = 1,
        *,
        brain: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        smallest_image: int = SMALLEST_IMAGE,
    ) -> None:
        super().__init__([])
        copies = whole_number(copies, "copies", 1)
        make = _maker(env, copies, env_kwargs or {})
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for _ in range(copies):
                self.envs.append(_checked(make(), self.envs))
            translators = [Translator(env.observation_space, env.action_space, smallest_image) for env in self.envs]
            if any(translator.spec != translators[0].spec for translator in translators):
                raise RunError("The copies of the environment have different spaces, so they cannot share a brain.")
            on_failure.pop_all()
        self.brain = brain or _name_of(self.envs[0])
        self._add_brain(self.brain, translators[0])
        self._seats = [Seat(index, index, self.brain, 0, one, f"env {index}") for index, one in enumerate(translators)]
        self._mask_methods = [
            env.get_wrapper_attr(EXPECTED_METHOD_NAME) if env.has_wrapper_attr(EXPECTED_METHOD_NAME) else None
            for env in self.envs
        ]

    def _start(self, seed: int | None) -> None:
        for seat in self._seats:
            self._begin(seat, None if seed is None else seed + seat.id)

    def _begin(self, seat: Seat, seed: int | None) -> None:
        result = self._reset_env(self.envs[seat.id], seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise RunError(f"reset of {seat.label} must return (observation, info), and not {shown(result)}.")
        self._go_on(seat, result[0], 0.0, result[1])

    def _go_on(self, seat: Seat, observation: Any, reward: Any, info: Any) -> None:
        method = self._mask_methods[seat.id]
        self._ask(seat, observation, reward, info, method and method())

    def _advance(self, actions: list[tuple[Seat, Any]]) -> None:
        for seat, action in actions:
            result = self.envs[seat.id].step(action)
            if not isinstance(result, (tuple, list)) or len(result) != 5:
                raise RunError(f"step of {seat.label} must return (observation, reward, terminated, truncated, info).")
            observation, reward, terminated, truncated, info = result
            if terminated or truncated:
                self._end(seat, observation, reward, terminated)
                self._begin(seat, None)
            else:
                self._go_on(seat, observation, reward, info)


def _maker(env: Any, copies: int, options: Mapping[str, Any]) -> Callable[[], Any]:
    if isinstance(env, str):
        return functools.partial(gym.make, bare_id(resolve_env(env)), **options)
    if callable(env):
        return functools.partial(env, **options)
    if copies > 1 or options:
        raise RunError("An environment that is already made has no copies or env_kwargs. Pass its id or a function.")
    return lambda: env


def _checked(env: Any, others: list[Any]) -> gym.Env:
    if not isinstance(env, gym.Env):
        raise RunError(f"GymnasiumWorld takes single Gymnasium environments, and not {shown(env)}.")
    if any(env.unwrapped is other.unwrapped for other in others):
        raise RunError("The function returned the same environment twice. It must make a new one on each call.")
    return env


def _name_of(env: gym.Env) -> str:
    spec = env.unwrapped.spec
    return spec.id.rpartition("/")[2] if spec is not None else type(env.unwrapped).__name__

"""Brains: what their agents see and do, and how they decide when nobody controls them."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from canter.academy.actions import checked_actions
from canter.academy.records import Actions, BrainSpec, Decisions, ObservationSpec
from canter.academy.rows import Life
from canter.academy.subclassing import whole_number
from canter.experiment.errors import RunError, shown, suggestion

_SIZES = ("vector_size", "stacked", "cameras", "entities", "goal_size", "continuous", "branches", "like")
_UNITYS_NAMES = {
    "vector_observation_size": "vector_size",
    "num_stacked_vector_observations": "stacked",
    "camera_resolutions": "cameras",
}


class Brain:
    """What the kinds of brain have in common. Memories are kept with the agents, so a brain can serve any Academy.

    :param name: its key in records and in config files.
    :param vector_size: how many numbers `collect_observations` adds.
    :param stacked: how many decisions' vectors an observation holds, oldest first.
    :param cameras: `(height, width, channels)` of each image.
    :param entities: `(most, size)` of a list of things that varies in length, which the network reads by attention.
    :param goal_size: how many numbers say what the agent is to do. See `goal_conditioning_type` in a config.
    :param continuous: how many numbers an action has, each from -1 to 1.
    :param branches: how many options each discrete choice of an action has. One number is one choice.
    :param like: another brain, from which to take all of the above but the name.
    """

    def __new__(cls, *_: Any, **__: Any) -> Any:
        brain = super().__new__(cls)
        brain._is_made = False
        return brain

    def __init__(
        self,
        name: str,
        vector_size: int = 0,
        *,
        stacked: int = 1,
        cameras: Sequence[Any] = (),
        entities: Sequence[int] = (),
        goal_size: int = 0,
        continuous: int = 0,
        branches: int | Sequence[int] = (),
        like: "Brain | None" = None,
        **unknown: Any,
    ) -> None:
        for key in unknown:
            advice = suggestion(_UNITYS_NAMES.get(key, key), _SIZES)
            raise TypeError(f"{type(self).__name__} has no argument {key}. {advice}")
        if not isinstance(name, str) or not name.strip():
            raise RunError(f"A brain's first argument is its name, and not {shown(name)}.")
        self.name = name
        self.vector_size: int = whole_number(vector_size, f"vector_size of {name}")
        self.stacked: int = whole_number(stacked, f"stacked of {name}", 1)
        self.cameras: tuple[tuple[int, int, int], ...] = _cameras(cameras, name)
        if np.shape(entities) not in ((0,), (2,)):
            raise RunError(
                f"entities of {name} is (the most entities, the numbers of each), and not {shown(entities)}."
            )
        self.entities: tuple[int, ...] = tuple(whole_number(size, f"entities of {name}", 1) for size in entities)
        self.goal_size: int = whole_number(goal_size, f"goal_size of {name}")
        continuous = whole_number(continuous, f"continuous of {name}")
        sizes = tuple(whole_number(size, f"Each of the branches of {name}", 1) for size in np.ravel(branches).tolist())
        if like is not None:
            if any((self.vector_size, self.stacked > 1, self.cameras, self.entities, goal_size, continuous, sizes)):
                raise RunError(f"{name} is like {like.name}, so it takes no sizes of its own.")
            self.vector_size, self.stacked, self.cameras = like.vector_size, like.stacked, like.cameras
            self.entities, self.goal_size = like.entities, like.goal_size
            continuous, sizes = like.spec.continuous, like.spec.branches
        if self.stacked > 1 and not self.vector_size:
            raise RunError(f"{name} has no vector to stack. Images are not stacked.")
        sensors = [
            ObservationSpec((channels, height, width), f"camera_{index}", "uint8")
            for index, (height, width, channels) in enumerate(self.cameras)
        ]
        if self.entities:
            sensors.append(ObservationSpec(self.entities, "entities"))
        if self.goal_size:
            sensors.append(ObservationSpec((self.goal_size,), "goal", is_goal=True))
        if self.vector_size:
            sensors.append(ObservationSpec((self.vector_size * self.stacked,), "vector"))
        self.spec: BrainSpec = BrainSpec(tuple(sensors), continuous, sizes)
        self.options = sum(sizes)
        self._is_made: bool = True

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, 'name', '?')!r})"

    def restart(self, seed: int | None) -> None:
        """Called before its first choice in an Academy, and before the first after each seeded reset."""

    def choose(self, decisions: Decisions, lives: list[Life]) -> Actions:
        """New, valid actions for a batch of agents."""
        raise RunError(f"{self!r} cannot decide. Use a LearningBrain, HeuristicBrain or PlayerBrain.")


def _cameras(given: Sequence[Any], brain: str) -> tuple[tuple[int, int, int], ...]:
    cameras = []
    for camera in [given] if len(given) and np.ndim(given[0]) == 0 else given:
        if np.shape(camera) not in ((2,), (3,)):
            raise RunError(f"A camera of {brain} is (height, width, channels), and not {shown(camera)}.")
        height, width, channels = [whole_number(size, f"A camera's size in {brain}", 1) for size in (*camera, 1)][:3]
        cameras.append((height, width, channels))
    return tuple(cameras)


class LearningBrain(Brain):
    """Is controlled, and so can be trained, unless it has a model. The other arguments are `Brain`'s.

    :param model: a canter model, its file or an ONNX file, which decides when the brain is only watched.
    :param deterministic: whether that takes the likeliest action, and does not draw one.
    """

    def __init__(
        self, name: str, vector_size: int = 0, *, model: Any = None, deterministic: bool = False, **sizes: Any
    ) -> None:
        super().__init__(name, vector_size, **sizes)
        self.model, self.deterministic = model, deterministic
        self._seed: int | None = None

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model
        self._decider: Any = None

    def restart(self, seed: int | None) -> None:
        if seed is not None:
            self._seed, self._decider = seed, None

    def choose(self, decisions: Decisions, lives: list[Life]) -> Actions:
        if self._decider is None:
            self._decider = self._load()
        decider, memory = self._decider, None
        decider.deterministic = self.deterministic
        if decider.memory_size:
            memory = np.zeros((len(lives), decider.memory_size), np.float32)
            for row, life in enumerate(lives):
                if life.memory is not None and life.memory[0] is decider:  # one model's memory is noise to another
                    memory[row] = life.memory[1]
        actions, memory = decider.decide(decisions.observations, decisions.masks, memory)
        if decider.memory_size:
            for life, remembered in zip(lives, memory):
                life.memory = decider, remembered
        return checked_actions(actions, decisions, self.spec, self.name)

    def _load(self) -> Any:
        from canter.academy import inference

        if self.model is None:
            raise RunError(
                f"{self.name} is not controlled, and has no model to decide with. Set its `model` to a file."
            )
        if isinstance(self.model, (str, os.PathLike)):
            return inference.load_decider(self.model, self.spec, deterministic=self.deterministic, seed=self._seed)
        return inference.decider_for(self.model, self.spec, deterministic=self.deterministic, seed=self._seed)


_BY_POSITION = ("vector_obs", "visual_obs", "reward", "done", "memory")
_OFFERED = (*_BY_POSITION, "mask", "text_obs", "entity_obs", "goal_obs", "agent", "rng")


class HeuristicBrain(Brain):
    """Decides by a rule: a function given as `decide`, or a subclass's method. The other arguments are `Brain`'s.

    The rule is called for one agent at a time. It takes any of these, by name, or the first five by position:
    `vector_obs`; `visual_obs`, a list of `[channel, height, width]` images; `reward`; `done`, which is true on the
    first decision after an episode's end; `memory`; `mask`, true where allowed; `text_obs`; `entity_obs`;
    `goal_obs`; `agent`; and `rng`.
    It returns the action, or `(continuous, discrete)` if there are both kinds, either followed by any text action.

    :param make_memory: takes the same, and returns the `memory` of the agent's next decision. That starts as `[]`.
    """

    decide: Callable[..., Any]
    make_memory: Callable[..., Any]

    def __init__(
        self,
        name: str,
        vector_size: int = 0,
        *,
        decide: Callable[..., Any] | None = None,
        make_memory: Callable[..., Any] | None = None,
        **sizes: Any,
    ) -> None:
        super().__init__(name, vector_size, **sizes)
        if decide is not None:
            self.decide = decide
        if make_memory is not None:
            self.make_memory = make_memory
        if not callable(getattr(self, "decide", None)):
            raise RunError(f"{name} has no rule. Pass decide=function, or give a subclass a `decide` method.")
        self._rules: dict[str, _Rule] = {}
        self._rule("decide")

    def _rule(self, name: str) -> "_Rule | None":
        function = getattr(self, name, None)
        if function is not None and (name not in self._rules or self._rules[name].function != function):
            self._rules[name] = _Rule(function, f"{name} of {self.name}")
        return None if function is None else self._rules[name]

    def choose(self, decisions: Decisions, lives: list[Life]) -> Actions:
        decide, make_memory = self._rule("decide"), self._rule("make_memory")
        assert decide is not None
        images = decisions.observations[: len(self.cameras)]
        vectors = decisions.observations[-1].copy() if self.vector_size else np.zeros((len(lives), 0), np.float32)
        sensors = {spec.name: seen for spec, seen in zip(self.spec.observations, decisions.observations)}
        answers = []
        for row, life in enumerate(lives):
            if life.memory is None:
                life.memory = []
            offered = {
                "vector_obs": vectors[row],
                "visual_obs": [image[row].copy() for image in images],
                "reward": float(decisions.rewards[row]),
                "done": life.follows_ending,
                "memory": life.memory,
                "mask": None if decisions.masks is None else decisions.masks[row].copy(),
                "text_obs": decisions.texts[row] if decisions.texts else "",
                "entity_obs": sensors["entities"][row].copy() if self.entities else None,
                "goal_obs": sensors["goal"][row].copy() if self.goal_size else None,
                "agent": life.agent,
                "rng": life.agent.rng,
            }
            answers.append(self._split(decide(offered)))
            if make_memory is not None:
                life.memory = make_memory(offered)
        continuous, discrete, texts = zip(*answers)
        actions = Actions(
            continuous if self.spec.continuous else None,  # type: ignore[arg-type]
            discrete if self.options else None,  # type: ignore[arg-type]
            texts if any(texts) else None,
        )
        return checked_actions(actions, decisions, self.spec, self.name)

    def _split(self, answer: Any) -> tuple[np.ndarray, np.ndarray, str]:
        sizes, text, given = (self.spec.continuous, len(self.spec.branches)), "", answer
        if isinstance(answer, str):
            answer, text = (), answer
        elif isinstance(answer, tuple) and answer and isinstance(answer[-1], str):
            answer, text = answer[0] if len(answer) == 2 else answer[:-1], answer[-1]
        pair = answer if all(sizes) else ((), answer) if sizes[1] else (answer, ())
        try:
            continuous, discrete = (
                np.array(part, np.float64).reshape(size) for part, size in zip(pair, sizes, strict=True)
            )
        except (TypeError, ValueError):
            answer = None
        if answer is None:
            wanted = " and ".join(f"{size} {kind}" for size, kind in zip(sizes, ("continuous", "discrete")) if size)
            raise RunError(
                f"decide of {self.name} returned {shown(given)}, but an action is {wanted or 'no'} numbers"
                f"{', as a pair of lists' if all(sizes) else ''}."
            )
        return continuous, discrete, text


class _Rule:
    """A user's function, with which of `_OFFERED` each of its parameters stands for."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self.function = function
        self.positional: list[str] = []
        self.named: dict[str, str] = {}
        for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            if parameter.kind is parameter.VAR_POSITIONAL:
                self.positional += [*self.named.values(), *_BY_POSITION[place:]]
                self.named = {}
                continue
            if parameter.kind is parameter.VAR_KEYWORD or (
                name not in _OFFERED and parameter.default is not parameter.empty
            ):
                continue
            has_place = parameter.kind is not parameter.KEYWORD_ONLY and place < len(_BY_POSITION)
            offer = name if name in _OFFERED else _BY_POSITION[place] if has_place else None
            if offer is None or (offer != name and place and self._is_out_of_order()):
                raise RunError(f"{what} takes `{name}`, which is not one of {', '.join(_OFFERED)}.")
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self.positional.append(offer)
            else:
                self.named[name] = offer

    def _is_out_of_order(self) -> bool:
        taken = (*self.positional, *self.named.values())
        return taken != _BY_POSITION[: len(taken)]

    def __call__(self, offered: dict[str, Any]) -> Any:
        named = {name: offered[offer] for name, offer in self.named.items()}
        return self.function(*[offered[offer] for offer in self.positional], **named)

"""Curricula and randomised environment parameters for a plain `model.learn`."""

import dataclasses
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from canter.academy.curriculum import Curriculum
from canter.academy.parameters import Parameters, like, missing
from canter.academy.settings import RunSettings, SettingsWarning, settings_as_data
from canter.academy.settings.loading import Config, load_lessons
from canter.academy.vec_env import WorldVecEnv
from canter.envs.base import finished
from canter.envs.lookup import vec_layers
from canter.envs.normalize import unwrap_vec_normalize
from canter.envs.vec_monitor import is_monitored
from canter.experiment.errors import RunError, suggestion
from canter.experiment.text import printable
from canter.experiment.values import as_count
from canter.training.callbacks import BaseCallback

_REPORTS = 10
"""How often in a run it says what the next lesson waits for."""
_SHARED = (
    "This vector environment can only be changed as a whole, so all its environments share each draw, which is made "
    "when an episode of the first ends. Those of a DummyVecEnv or a SubprocVecEnv get a draw each."
)


class CurriculumCallback(BaseCallback):
    """Sets the parameters of the training environment, lesson by lesson, and logs `curriculum/<name>`.

    The environment takes them by a method `set_parameters(values)`, or else has an attribute of each name.

    Args:
        lessons: An ML-Agents config with `environment_parameters`, that block alone, an old curriculum or a folder of
            them. A path, or a dict.
        behavior: The brain that the model stands for, if the lessons name several.
        lesson: The one to start in, from 0.
        verbose: At 1, each new lesson is printed, and now and then what the next is waiting for.

    Attributes:
        curriculum: The `Curriculum`, with its `numbers`, `parameters` and `waiting()`.
    """

    _not_state = (*BaseCallback._not_state, "_settings", "_target")

    def __init__(
        self, lessons: Config | RunSettings, behavior: str | None = None, lesson: int = 0, verbose: int = 1
    ) -> None:
        super().__init__(verbose)
        settings = load_lessons(lessons, behavior or "the model")
        self.lesson = as_count("lesson", lesson, 0)
        start = dataclasses.replace(settings.checkpoint_settings, lesson=self.lesson or None)
        self._settings = dataclasses.replace(settings, checkpoint_settings=start)
        self.curriculum = Curriculum(self._settings)
        if not self.curriculum.parameters:
            raise RunError("The lessons have no environment parameters to set.")
        self.behavior = _chosen(behavior, self.curriculum)
        data = settings_as_data(settings)
        self.lessons = json.dumps([data["environment_parameters"], data.get("curriculum")])
        """As text, which a resumed run compares with its own."""
        self._target: _Target | None = None
        self._drawn: Parameters | None = None
        self._returns = np.zeros(0)
        self._is_due, self._reports = True, 0

    def _init_callback(self) -> None:
        if not hasattr(self.model, "collect_rollouts"):
            raise RunError(f"{type(self.model).__name__} plays whole trials, between which no lesson can be changed.")

    def _on_training_start(self) -> None:
        model = self.model
        if self._drawn is None:
            seed = np.random.randint(1 << 30) if model.seed is None else model.seed % (1 << 30)
            state, self.curriculum = self.curriculum.state(), Curriculum(self._settings, seed)
            self.curriculum.restore(state)
            self._drawn = Parameters(self.curriculum.parameters)
        if model.num_timesteps == 0:
            self._is_due, self._reports = True, 0

    def _on_episodes_lost(self) -> None:
        self._is_due = True

    def _on_rollout_start(self) -> None:
        if self._target is None:
            self._target = _Target(self.model.env)
            self._say(self.curriculum.describe())
        if self._is_due or self._target.env is not self.model.env:
            self._enter()

    def _on_step(self) -> bool:
        model, curriculum = self.model, self.curriculum
        if self._target is None or self._target.env is not model.env:  # another callback has replaced it
            self._enter()
            return True
        ended = self._count_returns(self._target)
        progress = self.num_timesteps / model._total_timesteps
        if change := curriculum.advance({self.behavior: progress}):
            self._say(change.lines)
            self._hand_to_all()
            if change.reset:
                self._restart_episodes()
        elif ended and self._drawn is not None:
            self._target.redraw(self._drawn, ended)
        if ended:
            self._record()
        if change or progress * _REPORTS >= self._reports + 1:
            self._reports = int(progress * _REPORTS)
            self._say(curriculum.waiting(self.behavior))
        return True

    def _on_rollout_end(self) -> None:
        self._record()

    def _enter(self) -> None:
        """The episodes that have just begun know nothing of the lesson, and are started again."""
        if self._target is None or self._target.env is not self.model.env:
            self._target = _Target(self.model.env)
        self._is_due = False
        self._hand_to_all()
        self._restart_episodes()

    def _restart_episodes(self) -> None:
        """The loop then stores those under way as cut short."""
        self._returns = np.zeros(self.model.env.num_envs)
        self.model.set_env(self.model.env)

    def _hand_to_all(self) -> None:
        assert self._target is not None and self._drawn is not None
        self._drawn.set(self.curriculum.parameters)
        self._target.set(self._drawn)

    def _count_returns(self, target: "_Target") -> list[int]:
        """As `rollout/ep_rew_mean` has them: a monitor's, and never normalised. Returns whose episodes have ended."""
        step = self.locals
        ended = finished(step["dones"])
        if target.is_monitored:
            infos = step["infos"]
            returns = [infos[index]["episode"]["r"] for index in ended if "episode" in infos[index]]
        else:
            self._returns += step["rewards"] if target.normalizer is None else target.normalizer.get_original_reward()
            returns = self._returns[ended].tolist() if ended else []
            self._returns[ended] = 0
        if returns:
            self.curriculum.add_returns(self.behavior, returns)
        return ended

    def _record(self) -> None:
        for name, number in self.curriculum.numbers.items():
            self.logger.record(f"curriculum/{'lesson' if name == self.behavior else name}", number)

    def _say(self, lines: Iterable[str]) -> None:
        for line in lines if self.verbose >= 1 else ():
            print(f"Step {self.model.num_timesteps:,}: {printable(line)}")


def _chosen(behavior: str | None, curriculum: Curriculum) -> str:
    brains = sorted(curriculum.brains)
    if behavior is None and len(brains) > 1:
        raise RunError(f"The lessons go by {' and '.join(brains)}. Say with behavior= which of them the model is.")
    if behavior is not None and brains and behavior not in brains:
        raise RunError(f"No lesson goes by the behavior {behavior}. {suggestion(behavior, brains)}")
    chosen = behavior or next(iter(brains), "the model")
    curriculum.check_brains([chosen])
    return chosen


class _Target:
    """A VecEnv, reached only through the calls that any has, which a checkpoint's journal also hears of."""

    def __init__(self, env: Any) -> None:
        self.env, self.normalizer = env, unwrap_vec_normalize(env)
        self.is_monitored = is_monitored(env)
        self._whole = next((layer for layer in vec_layers(env) if hasattr(type(layer), "set_parameters")), None)
        self._has_method = self._whole is None and env.has_attr("set_parameters")
        self._is_gymnasium = self._whole is None and env.has_attr("set_wrapper_attr")
        self._shares_draws = False
        self._examples: dict[str, Any] = {}

    def set(self, parameters: Parameters) -> None:
        if isinstance(self._whole, WorldVecEnv):  # which draws for itself
            self._whole.set_parameters(parameters.samplers)
        elif parameters.is_random:
            self.redraw(parameters, list(range(self.env.num_envs)))
        else:
            self._hand(dict(parameters), None)

    def redraw(self, parameters: Parameters, indices: list[int]) -> None:
        if not parameters.is_random or isinstance(self._whole, WorldVecEnv):
            return
        for index in indices:
            values = parameters.draw()
            try:
                self._hand(values, [index])
            except NotImplementedError:  # it cannot address one environment
                if not self._shares_draws:
                    self._shares_draws = True
                    warnings.warn(_SHARED, SettingsWarning, stacklevel=2)
                if index == 0:
                    self._hand(values, None)

    def _hand(self, values: Mapping[str, float], indices: list[int] | None) -> None:
        if self._whole is not None:
            if indices is not None and self.env.num_envs > 1:
                raise NotImplementedError
            self._whole.set_parameters(dict(values))
        elif self._has_method:
            self.env.env_method("set_parameters", dict(values), indices=indices)
        else:
            for name, value in {name: like(name, self._example(name), value) for name, value in values.items()}.items():
                if self._is_gymnasium:  # `set_attr` would stop at the outermost wrapper
                    self.env.env_method("set_wrapper_attr", name, value, indices=indices)
                else:
                    self.env.set_attr(name, value, indices)

    def _example(self, name: str) -> Any:
        if name not in self._examples:
            if not self.env.has_attr(name):
                first = next(iter(vars(vec_layers(self.env)[-1]).get("envs", ())), None)
                raise missing(name, [] if first is None else list(vars(first.unwrapped)))
            self._examples[name] = self.env.get_attr(name)[0]
        return self._examples[name]

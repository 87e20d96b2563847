"""All that a model in training consists of, as data, and the order in which it is put back."""

import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.resume import capture_env, restore_env
from canter.log.resume import resumable
from canter.store.state import ResumeWarning, capture, capture_attributes, restore, restore_attributes
from canter.training.callbacks.resume import resumable_callback
from canter.training.resume.settings import scalar_options_of

State = dict[str, Any]
_ENGINE_STATE = ("noise", "perturbation", "ends_episodes")
_ROLLOUT = (
    *("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns"),
    *("action_masks", "hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"),
    *("pos", "full", "generator_ready"),
)
"""What a rollout buffer drops before it is next used."""


def _is_callback(value: Any) -> bool:
    return hasattr(type(value), "on_step") and hasattr(type(value), "init_callback")


def _held_callbacks(callback: Any) -> dict[str, list[Any]]:
    held = {name: value if type(value) in (list, tuple) else [value] for name, value in vars(callback).items()}
    return {name: list(each) for name, each in held.items() if name != "parent" and each and _is_callback(each[0])}


def named_callbacks(root: Any) -> dict[str, Any]:
    """Each under its class's name, numbered from the second of a kind. The next script may have more, or fewer."""
    named: dict[str, Any] = {}
    pending = [root]
    while pending:
        if _is_callback(callback := pending.pop()) and all(callback is not other for other in named.values()):
            name = type(callback).__name__
            twins = sum(type(other).__name__ == name for other in named.values())
            named[f"{name} {twins + 1}" if twins else name] = callback
            pending += reversed([child for children in _held_callbacks(callback).values() for child in children])
    return named


class Snapshots:
    """Takes and puts back the state of one call of `learn`. Make it before the callbacks have run."""

    def __init__(self, model: Any, callback: Any, folder: Path) -> None:
        self.model, self.folder, self.first_env = model, folder, model.env
        self.callbacks = named_callbacks(callback)
        fresh = {name: each for name, each in self.callbacks.items() if not getattr(each, "n_calls", 0)}
        self.given = {name: scalar_options_of(each) for name, each in fresh.items()}

    def others(self, *inside: Any) -> list[Any]:
        """The parts of a run, each of which is captured on its own."""
        model = self.model
        buffers = [vars(model).get(name) for name in ("rollout_buffer", "replay_buffer")]
        layers = vec_layers(model.env)
        parts = [model, model._runtime, model.logger, *buffers, *layers, *self.callbacks.values()]
        parts += [model.policy, model._runtime.noise, *vars(layers[-1]).get("envs", ())]
        return [part for part in parts if part is not None and all(part is not each for each in inside)]

    def _learner(self) -> tuple[SimpleNamespace, list[Any]]:
        model, engine = self.model, self.model._runtime
        whole = SimpleNamespace(model=model, **{n: vars(engine)[n] for n in _ENGINE_STATE if n in vars(engine)})
        return whole, self.others(model, model.policy, engine.noise)

    def _statistics(self) -> list[SimpleNamespace]:
        layers = [layer for layer in vec_layers(self.model.env) if is_kind(layer, VecNormalize)]
        return [SimpleNamespace(**{name: vars(each).get(name) for name in ("obs_rms", "ret_rms")}) for each in layers]

    def take_result(self) -> State:
        """What a script may use between two calls of `learn`."""
        whole, others = self._learner()
        learner = capture(whole, self.folder, apart=others, borrow=True)
        return {"learner": learner, "statistics": [capture(each, self.folder) for each in self._statistics()]}

    def put_result(self, state: State) -> None:
        whole, others = self._learner()
        restore(whole, state["learner"], self.folder, apart=others)
        vars(self.model._runtime).update({name: vars(whole)[name] for name in _ENGINE_STATE if name in vars(whole)})
        for statistics, saved in zip(self._statistics(), state.get("statistics", ())):
            restore(statistics, saved, self.folder)

    def take(self) -> State:
        model, folder, rollout = self.model, self.folder, vars(self.model).get("rollout_buffer")
        return {
            "learner": self.take_result()["learner"],
            "seconds": (time.time_ns() - model.start_time) / 1e9,
            "env": capture_env(model.env, folder) if model.env is self.first_env else None,
            "rollout": rollout and capture_attributes(rollout, folder, skip=_ROLLOUT, apart=self.others(rollout)),
            "callbacks": {
                name: capture(resumable_callback(each), folder, apart=[*self.others(each), *self._loop_variables(each)])
                for name, each in self.callbacks.items()
            },
            "given": self.given,
            "logger": capture(resumable(model.logger), folder),
        }

    def put(self, state: State) -> bool:
        """Returns whether the episodes go on."""
        model, folder, rollout = self.model, self.folder, vars(self.model).get("rollout_buffer")
        goes_on = state["env"] is not None and restore_env(model.env, state["env"], folder) is None
        self.put_result(state)
        model.start_time = time.time_ns() - int(state["seconds"] * 1e9)
        if rollout is not None:
            restore_attributes(rollout, state["rollout"], folder, apart=self.others(rollout))
        self._put_callbacks(state)
        restore(resumable(model.logger), state["logger"], folder)
        if state["env"] is None:
            warnings.warn(
                "A callback had replaced the environment with set_env, which a checkpoint cannot do again. The run "
                "goes on in the one that the script made, with new episodes.",
                ResumeWarning,
                stacklevel=2,
            )
        return goes_on

    @staticmethod
    def _loop_variables(callback: Any) -> list[Any]:
        """Another library's callbacks do not say that these are not state."""
        return [vars(callback)[name] for name in ("locals", "globals") if name in vars(callback)]

    def _put_callbacks(self, state: State) -> None:
        for name, callback in self.callbacks.items():
            if name not in state["callbacks"]:
                continue
            links = {key: vars(callback)[key] for key in _held_callbacks(callback)}  # this script's, whatever was saved
            apart = [*self.others(callback), *self._loop_variables(callback), *links.values()]
            restore(resumable_callback(callback), state["callbacks"][name], self.folder, apart=apart)
            vars(callback).update(links)
            # An argument that the run never changed is the script's to choose: a deadline, say, or a path.
            for key, old in state["given"].get(name, {}).items():
                if key in self.given.get(name, {}) and type(now := vars(callback).get(key)) is type(old) and now == old:
                    vars(callback)[key] = self.given[name][key]

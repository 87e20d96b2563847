"""All that a model in training consists of, as data, and the order in which it is put back."""

import time
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
from torch.optim import Optimizer

from canter.envs.lookup import is_kind, vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.resume import capture_env, restore_env
from canter.log.resume import resumable
from canter.store.state import ResumeWarning, capture, capture_attributes, restore, restore_attributes
from canter.store.state.kinds import IMMUTABLE, is_code
from canter.training.resume.callbacks import Callbacks

State = dict[str, Any]
_ENGINE_STATE = ("noise", "perturbation", "ends_episodes")
_ROLLOUT = (
    *("observations", "actions", "rewards", "episode_starts", "values", "log_probs", "advantages", "returns"),
    *("action_masks", "hidden_states_pi", "cell_states_pi", "hidden_states_vf", "cell_states_vf"),
    *("pos", "full", "generator_ready"),
)
"""What a rollout buffer drops before it is next used."""


class Snapshots:
    """Takes and puts back the state of one call of `learn`. Make it before the callbacks have run."""

    def __init__(self, model: Any, callback: Any, folder: Path, is_retry: bool = False) -> None:
        self.model, self.folder, self.first_env = model, folder, model.env
        self.callbacks = Callbacks(callback, folder, is_retry)

    def _surroundings(self) -> dict[str, Any]:
        """What the model does not consist of, by names that are the same in the next process."""
        model, layers = self.model, vec_layers(self.model.env)
        named = {name: vars(model).get(name) for name in ("rollout_buffer", "replay_buffer")}
        named |= {"logger": model.logger, "engine": model._runtime}
        named |= {f"callback {name}": each for name, each in self.callbacks.named.items()}
        named |= {f"VecEnv {depth}": layer for depth, layer in enumerate(layers)}
        for index, env in enumerate(vars(layers[-1]).get("envs", ())):
            for depth, layer in enumerate(_wrappers_of(env)):
                named[f"env {index}.{depth}"] = layer
        return {name: part for name, part in named.items() if part is not None}

    def _landmarks(self) -> dict[str, Any]:
        """All that a callback may have taken hold of in the middle of the run."""
        model, policy = self.model, self.model.policy
        inside = {f"model.{name}": value for name, value in vars(model).items()}
        for path, module in policy.named_modules(prefix="policy"):
            inside[path] = module
            inside |= {f"{path}.{name}": each for name, each in vars(module).items() if isinstance(each, Optimizer)}
        inside |= dict(policy.named_parameters("policy")) | dict(policy.named_buffers("policy"))
        for depth, layer in enumerate(vec_layers(model.env)):
            inside |= {f"VecEnv {depth}.{name}": vars(layer).get(name) for name in ("obs_rms", "ret_rms")}
        inside = {name: each for name, each in inside.items() if type(each) not in IMMUTABLE and not is_code(each)}
        return {"model": model} | self._surroundings() | inside

    def others(self, inside: Any = None) -> list[Any]:
        """The parts of a run, each of which is captured on its own."""
        parts = [self.model, self.model.policy, self.model._runtime.noise, *self._surroundings().values()]
        return [part for part in parts if part is not inside]

    def _learner(self) -> SimpleNamespace:
        engine = vars(self.model._runtime)
        return SimpleNamespace(model=self.model, **{name: engine[name] for name in _ENGINE_STATE if name in engine})

    def _statistics(self) -> list[SimpleNamespace]:
        layers = [layer for layer in vec_layers(self.model.env) if is_kind(layer, VecNormalize)]
        return [SimpleNamespace(**{name: vars(each).get(name) for name in ("obs_rms", "ret_rms")}) for each in layers]

    def _take(self, has_files: bool) -> State:
        model, around = self.model, self._surroundings()
        return {
            "learner": capture(self._learner(), self.folder, apart=around.values(), borrow=True, landmarks=around),
            "env": capture_env(model.env, self.folder) if model.env is self.first_env else None,
            "callbacks": self.callbacks.take(self.others(), self._landmarks(), has_files),
        }

    def _put(self, state: State, has_files: bool) -> None:
        whole, around = self._learner(), self._surroundings()
        restore(whole, state["learner"], self.folder, apart=around.values(), landmarks=around)
        vars(self.model._runtime).update({name: vars(whole)[name] for name in _ENGINE_STATE if name in vars(whole)})
        self.callbacks.put(state["callbacks"], self.others(), self._landmarks(), has_files)

    def take_result(self) -> State:
        """What a script may use between two calls of `learn`."""
        return self._take(False) | {"statistics": [capture(each, self.folder) for each in self._statistics()]}

    def put_result(self, state: State) -> None:
        for statistics, saved in zip(self._statistics(), state["statistics"]):
            restore(statistics, saved, self.folder)
        self._put(state, False)

    def take(self) -> State:
        model, folder, rollout = self.model, self.folder, vars(self.model).get("rollout_buffer")
        return self._take(True) | {
            "seconds": (time.time_ns() - model.start_time) / 1e9,
            "rollout": rollout and capture_attributes(rollout, folder, skip=_ROLLOUT, apart=self.others(rollout)),
            "logger": capture(resumable(model.logger), folder),
        }

    def put(self, state: State) -> bool:
        """Returns whether the episodes go on."""
        model, folder, rollout = self.model, self.folder, vars(self.model).get("rollout_buffer")
        goes_on = state["env"] is not None and restore_env(model.env, state["env"], folder) is None
        model.start_time = time.time_ns() - int(state["seconds"] * 1e9)
        self._put(state, True)
        if rollout is not None:
            restore_attributes(rollout, state["rollout"], folder, apart=self.others(rollout))
        restore(resumable(model.logger), state["logger"], folder)
        if state["env"] is None:
            warnings.warn(
                "A callback had replaced the environment with set_env, which a checkpoint cannot do again. The run "
                "goes on in the one that the script made, with new episodes.",
                ResumeWarning,
                stacklevel=2,
            )
        return goes_on


def _wrappers_of(env: Any) -> list[Any]:
    return [env, *_wrappers_of(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]

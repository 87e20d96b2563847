"""Acting with an ONNX file that `export` wrote."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.masks import mask_size
from canter.envs.structure import leaf_at, leaves, nest
from canter.errors import RunError

_MASKS, _STARTS, _STATE = "action_masks", "episode_start", "state."
_DTYPES = {"float": "float32", "double": "float64"}


class OnnxPolicy:
    """Has a model's `predict`, for a batch of raw observations.

    :param session: of onnxruntime.
    """

    def __init__(self, session: Any, path: Path, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self._session, self._path, self._actions = session, path, action_space
        self._inputs = {value.name: value for value in session.get_inputs()}
        self._parts = {".".join(map(str, ("obs", *keys))): keys for keys, _ in leaves(observation_space)}
        self._state = [name for name in self._inputs if name.startswith(_STATE)]
        self.use_masking = _MASKS in self._inputs
        wanted = {name: leaf_at(observation_space, keys).shape for name, keys in self._parts.items()}
        wanted |= {_MASKS: (mask_size(action_space),)} if self.use_masking else {}
        found = {
            name: tuple(each.shape[1:]) for name, each in self._inputs.items() if name not in (_STARTS, *self._state)
        }
        outputs = [tuple(value.shape[1:]) for value in session.get_outputs()]
        given, taken = outputs[: len(outputs) - len(self._state)], [leaf.shape for _, leaf in leaves(action_space)]
        if found != wanted or given != taken:
            raise RunError(
                f"{path} takes {found} and gives {given}, and this environment gives {wanted} and takes {taken}."
            )

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
    ) -> tuple[Any, Any]:
        if not deterministic:
            raise RunError(f"{self._path} holds only the likeliest action, so it cannot sample one.")
        feed = {name: leaf_at(observation, keys) for name, keys in self._parts.items()}
        rows = len(next(iter(feed.values())))
        blank = [np.zeros((self._inputs[name].shape[0], rows, *self._inputs[name].shape[2:])) for name in self._state]
        feed |= {_MASKS: action_masks, _STARTS: episode_start, **dict(zip(self._state, state or blank))}
        results = self._session.run(None, {name: _cast(feed[name], each) for name, each in self._inputs.items()})
        count = len(results) - len(self._state)
        return nest(self._actions, results[:count]), results[count:]


def _cast(values: Any, value_info: Any) -> np.ndarray:
    name = value_info.type.removeprefix("tensor(").removesuffix(")")
    return np.asarray(values, _DTYPES.get(name, name))

"""Finding out where a NaN or an infinity first appears."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from canter.envs.base import VecEnv, VecEnvObs, VecEnvStepReturn, VecEnvWrapper


class VecCheckNan(VecEnvWrapper):
    """Reports non-finite actions, observations and rewards, and whether the model or the environment made them.

    :param raise_exception: raise ValueError; otherwise warn.
    :param warn_once: stop checking after the first warning.
    :param check_inf: count infinities too.
    """

    def __init__(
        self, venv: VecEnv | VectorEnv, raise_exception: bool = False, warn_once: bool = True, check_inf: bool = True
    ) -> None:
        super().__init__(venv)
        self.raise_exception = raise_exception
        self.warn_once = warn_once
        self.check_inf = check_inf
        self._user_warned = False
        self._actions: Any = None
        self._observations: VecEnvObs = None

    def reset(self) -> VecEnvObs:
        self._observations = self.venv.reset()
        self._check_val("reset", observations=self._observations)
        return self._observations

    def step_async(self, actions: Any) -> None:
        self._check_val("step_async", actions=actions)
        self._actions = actions
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self.venv.step_wait()
        self._observations, rewards, dones, infos = result
        last = {i: info["terminal_observation"] for i, info in enumerate(infos) if "terminal_observation" in info}
        self._check_val(
            "step_wait", observations=self._observations, rewards=rewards, dones=dones, terminal_observation=last
        )
        return result

    def check_array_value(self, name: str, value: Any) -> list[tuple[str, str]]:
        """A (where, "inf" or "nan") pair for each kind of bad number in an array, or in nested arrays."""
        if isinstance(value, Mapping | tuple | list):
            parts = value.items() if isinstance(value, Mapping) else enumerate(value)
            return [found for key, part in parts for found in self.check_array_value(f"{name}.{key}", part)]
        array = np.asarray(value)
        if array.dtype.kind not in "fc" or np.isfinite(array).all():
            return []
        present = {"inf": self.check_inf and np.isinf(array).any(), "nan": np.isnan(array).any()}
        return [(name, kind) for kind, is_there in present.items() if is_there]

    def _check_val(self, event: str, **kwargs: Any) -> None:
        if self._user_warned and self.warn_once and not self.raise_exception:
            return
        found = [
            f"{kind} in {where}"
            for name, value in kwargs.items()
            for where, kind in self.check_array_value(name, value)
        ]
        if not found:
            return
        if event == "step_async":
            origin = f"the RL model, which last saw the observations {self._observations}"
        elif event == "reset":
            origin = "the environment, at reset"
        else:
            origin = f"the environment, which was last given the actions {self._actions}"
        message = f"found {', '.join(found)}. It came from {origin}."
        self._user_warned = True
        if self.raise_exception:
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)

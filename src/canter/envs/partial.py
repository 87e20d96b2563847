"""Stepping only some environments of a VecEnv, through its wrappers, while the others wait or are still busy."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from canter.envs.base import VecEnvStepReturn
from canter.envs.check_nan import VecCheckNan
from canter.envs.dummy import DummyVecEnv
from canter.envs.faults import for_statistics
from canter.envs.frame_stack import StackedObservations, VecFrameStack
from canter.envs.lookup import vec_layers
from canter.envs.normalize import VecNormalize
from canter.envs.normalize_variants import departures, tracked
from canter.envs.reshape import VecExtractDictObs, VecTransposeImage
from canter.envs.stepping import step_env
from canter.envs.structure import leaf_at
from canter.envs.subproc import SubprocVecEnv
from canter.envs.vec_monitor import VecMonitor
from canter.envs.video import VecVideoRecorder

_WRAPPERS = {VecCheckNan, VecExtractDictObs, VecFrameStack, VecMonitor, VecNormalize, VecTransposeImage}
_WRAPPERS |= {VecVideoRecorder}
_STEPPING = frozenset({"step", "step_async", "step_wait"})


def needs_lockstep(env: Any) -> str | None:
    """The class of a layer that can only step all environments at once, if there is one."""
    *wrappers, core = vec_layers(env)
    for layer, known in [(core, {DummyVecEnv, SubprocVecEnv}), *[(wrapper, _WRAPPERS) for wrapper in wrappers]]:
        if type(layer) not in known or not _STEPPING.isdisjoint(vars(layer)):
            return type(layer).__name__
    return None


class PartialStepper:
    """For a VecEnv that does not `need_lockstep`. Results have a row for every environment, as usual, but only the
    rows in `stepped` mean anything, and the wrappers keep no trace of the others.

    It takes the place of the innermost VecEnv for the length of a step, so that `step` itself has nothing to check.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        *self._wrappers, self.venv = vec_layers(env)
        self.num_envs, self.observation_space = self.venv.num_envs, self.venv.observation_space
        self.stepped: list[int] = []

    @property
    def under_way(self) -> Any:
        """The environments that have been given an action, and whose results have not been handed on."""
        return vars(self.venv).get("_under_way", ())

    def step(
        self, actions: Any, playing: Sequence[int], waits_for_all: bool, options: dict[str, Any] | None
    ) -> VecEnvStepReturn:
        """Gives its action to each of `playing` that has none under way, and waits for them all or for the quickest.

        :param options: for the resets that follow the ends of episodes.
        """
        self._orders = playing, waits_for_all, options
        if not self._wrappers:
            self.step_async(actions)
            return self.step_wait()
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self._wrappers[-1], "venv", self._wrappers[-1].venv)
            self._wrappers[-1].venv = self
            for layer in self._wrappers:
                if type(layer) is VecNormalize and layer.training and departures(layer):
                    layer._stepper = self
                    undo.callback(delattr, layer, "_stepper")
                elif type(layer) is VecNormalize and layer.training:
                    undo.enter_context(self._learning_from_stepped(layer))
                elif arrays := _running_state(layer):
                    undo.enter_context(self._keeping_other_rows(arrays))
            return self._env.step(actions)

    def step_async(self, actions: Any) -> None:
        (playing, _, options), each = self._orders, self.venv._each_action(actions)
        self._actions = {index: each[index] for index in playing if index not in self.under_way}
        if type(self.venv) is SubprocVecEnv:
            self.venv._begin_steps(self._actions, options)

    def step_wait(self) -> VecEnvStepReturn:
        (playing, waits_for_all, options), core = self._orders, self.venv
        if type(core) is SubprocVecEnv:
            observations, results = core._end_steps(playing, waits_for_all)
        else:
            results = {}
            for index, action in self._actions.items():
                observation, *results[index] = step_env(core.envs[index], index, action, core._observations, options)
                core._save_obs(index, observation)
            observations = core._obs_from_buf()
        rewards, dones = np.zeros(self.num_envs, np.float32), np.zeros(self.num_envs, bool)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for index, (rewards[index], infos[index], reset_info) in results.items():
            if reset_info is not None:
                dones[index], core.reset_infos[index] = True, reset_info
        self.stepped, self._dones = list(results), dones
        return observations, rewards, dones, infos

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("venv"), name)

    @contextlib.contextmanager
    def _keeping_other_rows(self, arrays: list[np.ndarray]) -> Iterator[None]:
        before = [array.copy() for array in arrays]
        yield
        others = np.ones(self.num_envs, bool)
        others[self.stepped] = False
        for array, old in zip(arrays, before):
            array[others] = old[others]

    @contextlib.contextmanager
    def _learning_from_stepped(self, layer: VecNormalize) -> Iterator[None]:
        """The statistics take the step in after it has been scaled, and not before as they otherwise do."""
        returns, layer.training = layer.returns.copy(), False
        try:
            yield
        finally:
            layer.training = True
        rows = self.stepped
        for path, stats in tracked(layer) if layer.norm_obs else ():
            batch = leaf_at(layer.old_obs, path)[rows]
            stats.update(for_statistics(batch, batch.shape, stats.mean, "observation", path))
        returns = returns[rows] * layer.gamma + for_statistics(layer.old_reward[rows], (len(rows),), 0, "reward")
        layer.ret_rms.update(returns)
        layer.returns[rows] = np.where(self._dones[rows], 0, returns)


def _running_state(layer: Any) -> list[np.ndarray]:
    """The arrays, [env, ...], that a wrapper would move on for an environment that has not stepped."""
    if type(layer) is VecMonitor:
        return [layer.episode_lengths, layer.episode_returns]
    return _stacks(layer.stacked_obs) if type(layer) is VecFrameStack else []


def _stacks(stacked: StackedObservations) -> list[np.ndarray]:
    parts = stacked.sub_stacked_observations.values()
    return [array for part in parts for array in _stacks(part)] if parts else [stacked.stacked_obs]

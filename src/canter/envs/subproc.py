"""The vector environment that gives each environment a process."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn
from canter.envs.dummy import frames_of
from canter.envs.host import Leaves, place
from canter.envs.restart import RestartingWorker
from canter.envs.stepping import ObservationBuffer
from canter.envs.structure import leaf_at
from canter.envs.worker import Crew, answered, results


class SubprocVecEnv(VecEnv):
    """Steps its environments in parallel, and reads their observations from shared memory.

    :param env_fns: functions that each make a new environment; they run in the workers.
    :param start_method: a `multiprocessing` start method. The default is "forkserver", or "spawn" where that is
        missing; both need the script to have an `if __name__ == "__main__":` guard.
    :param close_timeout: how many seconds `close` waits for the environments before it kills their workers.
    :param max_restarts: how many times each worker is replaced if its process dies. The episode that is lost counts
        as truncated. An exception in an environment is raised whatever this says.
    :param wait_num: an `AsyncCollector` goes on once this many environments have finished their steps: by default
        one, or with a `timeout`, all. `step` always waits for all.
    :param timeout: the seconds after which an `AsyncCollector` goes on with fewer.
    """

    _not_state = (
        *("_crew", "_workers", "_memory", "_observations", "_step_replies", "waiting", "closed"),
        *("_under_way", "wait_num", "timeout"),
    )

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gym.Env]],
        start_method: str | None = None,
        *,
        close_timeout: float = 5.0,
        max_restarts: int = 0,
        wait_num: int | None = None,
        timeout: float | None = None,
    ) -> None:
        if not env_fns:
            raise ValueError("SubprocVecEnv needs at least one environment.")
        if operator.index(max_restarts) < 0:
            raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}.")
        if wait_num is not None and not 1 <= operator.index(wait_num) <= len(env_fns):
            raise ValueError(f"wait_num must be from 1 to the {len(env_fns)} environments, not {wait_num}.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}.")
        self.wait_num, self.timeout = wait_num, timeout
        self._under_way: dict[int, Any] = {}
        """The steps that `_begin_steps` has begun, by environment. Each is None until its reply has been taken in."""
        if os.name == "posix":  # or each forked worker starts a tracker of its own, which reports a false leak
            resource_tracker.ensure_running()
        self.waiting = False
        self.closed = False
        self._step_replies: list[Any] | None = None
        self._crew = Crew(start_method, close_timeout)
        try:
            self._workers: list[Any] = [self._crew.start(index, make_env) for index, make_env in enumerate(env_fns)]
            self.num_envs = len(self._workers)
            observation_space, action_space, fps = self._ask("make")[0]
            self._share_observations(observation_space)
            super().__init__(self.num_envs, observation_space, action_space)
        except BaseException:
            self._close(quietly=True)
            raise
        if fps is not None:
            self.metadata["render_fps"] = fps
        if max_restarts:
            self._workers = [
                RestartingWorker(self._crew, worker, make_env, self._observations, max_restarts)
                for worker, make_env in zip(self._workers, env_fns)
            ]

    @property
    def processes(self) -> list[Any]:
        """The present `multiprocessing` process of each environment."""
        return [worker.process for worker in self._workers]

    def _share_observations(self, space: spaces.Space) -> None:
        self._memory = SharedMemory(create=True, size=max(1, ObservationBuffer.size(space, self.num_envs)))
        try:
            self._ask("attach", self._memory.name, space, self.num_envs)
        finally:
            self._memory.unlink()  # nameless from here on, the block goes with its last user, however that ends
        self._observations = ObservationBuffer(space, self.num_envs, self._memory.buf)

    def reset(self) -> VecEnvObs:
        self._require_open()
        self.waiting, self._under_way = False, {}
        for worker, seed, options in zip(self._workers, self._seeds, self._options):
            worker.send("reset", seed, options)
        leaves, infos = zip(*results(self._workers))
        self.reset_infos = list(infos)
        self._reset_seeds()
        self._reset_options()
        return self._gather(leaves)

    def step_async(self, actions: Any) -> None:
        self._require_open()
        each = self._each_action(actions)
        if len(each) < self.num_envs:
            raise ValueError(f"Got {len(each)} actions for {self.num_envs} environments.")
        if self._under_way:
            raise RuntimeError("An AsyncCollector has left steps of this environment under way: call reset() first.")
        self.waiting, self._step_replies = False, None  # until all have been sent
        for worker, action in zip(self._workers, each):
            worker.send("step", action)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        self._require_open()
        if not self.waiting:
            raise RuntimeError("step_wait() has no step to wait for: call step_async() first.")
        leaves, rewards, infos, reset_infos = zip(*self._finish_step())
        self.waiting = False
        for index, info in enumerate(reset_infos):
            if info is not None:
                self.reset_infos[index] = info
        dones = np.array([info is not None for info in reset_infos])
        return self._gather(leaves), np.array(rewards, np.float32).reshape(self.num_envs), dones, list(infos)

    def _begin_steps(self, actions: Mapping[int, Any], options: dict[str, Any] | None) -> None:
        """`step_async` for some of the environments. `options` are for a reset that a step leads to."""
        self._require_open()
        for index, action in actions.items():
            self._workers[index].send("step", action, options)
            self._under_way[index] = None

    def _end_steps(self, awaited: Sequence[int], waits_for_all: bool) -> tuple[VecEnvObs, dict[int, Any]]:
        """All the observations, and the (reward, info, reset info) of each awaited environment that has finished."""
        ready = [index for index in awaited if self._under_way[index] is not None]
        busy = {self._workers[index]: index for index in awaited if index not in ready}
        wanted = len(awaited) if waits_for_all else self.wait_num or (len(awaited) if self.timeout else 1)
        missing = min(wanted, len(awaited)) - len(ready)
        if waits_for_all:
            ready += busy.values()
        else:
            ready += [busy[worker] for worker in answered(busy, missing, self.timeout)]
        self._take_in(ready)
        replies = {index: self._under_way.pop(index) for index in sorted(ready)}
        for index, reply in replies.items():
            place(self._observations, index, reply[0])
        observations = self._observations.batch()
        if self._under_way:  # whose workers may be halfway through writing their rows
            for path in self._observations.arrays:
                leaf_at(observations, path)[list(self._under_way)] = 0
        return observations, {index: reply[1:] for index, reply in replies.items()}

    def _take_in(self, indices: Iterable[int]) -> None:
        """Waits for the steps that these environments have under way, whose replies another command would drop."""
        due = [index for index in indices if self._under_way.get(index, ()) is None]
        try:
            self._under_way.update(zip(due, results([self._workers[index] for index in due])))
        except Exception:  # the steps are given up, so that the environment takes commands again
            self._under_way = {}
            raise

    def close(self) -> None:
        """Ends every worker. Then, if an environment's own `close` has raised, raises that."""
        self._close(quietly=False)

    def _close(self, quietly: bool) -> None:
        self.closed = True
        try:
            self._crew.close(quietly=quietly)
        finally:
            if "_observations" in vars(self):
                vars(self._observations).clear()  # its arrays point into the block, so they go first
            if "_memory" in vars(self):
                self._memory.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return frames_of(self)

    def has_attr(self, attr_name: str) -> bool:
        return all(self._ask("has_attr", attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask("get_attr", attr_name, indices=indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask("set_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._ask("call", method_name, method_args, method_kwargs, indices=indices)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._ask("is_wrapped", wrapper_class, indices=indices)

    def _apply(
        self, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], *, lasting: bool = False
    ) -> list[Any]:
        """`function(env, *arguments[i])` from each worker i. Its warnings are issued again here.

        :param lasting: call it in a restarted worker too, before the first reset.
        """
        self._require_open()
        if self.waiting:
            self._finish_step()
        self._take_in(range(self.num_envs))
        for worker, each in list(zip(self._workers, arguments, strict=True)):
            worker.send("install" if lasting else "apply", function, each)
        replies = results(self._workers)
        for _, caught in replies:
            for message, category in caught:
                warnings.warn(message, category, stacklevel=2)
        return [result for result, _ in replies]

    def _ask(self, command: str, *arguments: Any, indices: VecEnvIndices = None) -> list[Any]:
        self._require_open()
        if self.waiting:
            self._finish_step()
        chosen = [self._workers[index] for index in self._get_indices(indices)]
        if self._under_way:
            self._take_in([index for index in self._under_way if self._workers[index] in chosen])
        distinct = dict.fromkeys(chosen)
        for worker in distinct:
            worker.send(command, *arguments)
        replies = dict(zip(distinct, results(distinct)))
        return [replies[worker] for worker in chosen]

    def _finish_step(self) -> list[Any]:
        """The workers' replies to the step in flight, kept so that other commands may come before `step_wait`."""
        if self._step_replies is None:
            self.waiting = False  # stays so if a worker raises, or the wait is interrupted
            self._step_replies = results(self._workers)
            self.waiting = True
        return self._step_replies

    def _gather(self, leaves: Sequence[Leaves]) -> VecEnvObs:
        for index, each in enumerate(leaves):
            if each:
                place(self._observations, index, each)
        return self._observations.batch()

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This SubprocVecEnv is closed.")
        self._crew.require_owner("SubprocVecEnv")

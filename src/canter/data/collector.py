"""The collection loop: ask for actions, step the environments, let a callback look, and store."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, Protocol

from canter import replay
from canter.data.checks import Watch

Variables = dict[str, Any]
"""One step, by the names that callbacks know. It is a dict because they may read, change and add to it by name."""


class Agent(Protocol):
    """What the loop drives. The agent keeps the present observations, since a callback may replace them."""

    watch: Watch

    def decide(self, index: int) -> tuple[Any, Variables]:
        """The actions for `env.step`, and what else the step should remember."""

    def count(self) -> None:
        """Notes that every environment has taken a step."""

    def store(self, step: Variables) -> None:
        """Takes in a step, which now has `new_obs`, `rewards`, `dones` and `infos` as well."""


def collect(env: Any, agent: Agent, steps: Iterable[int], observer: Callable[[Variables], bool] | None) -> bool:
    """Takes a step for each number in `steps`. Returns False if `observer` did, whose step is still stored.

    A step that is not finite, or has the wrong shape, raises `BadStepError` and is not stored.
    """
    decide, count, store, watch = agent.decide, agent.count, agent.store, agent.watch
    passes = watch.passes_sealed if replay.is_sealed() else watch.passes
    for index in steps:
        try:
            actions, step = decide(index)
        except ValueError as error:
            watch.explain_acting(error)
            raise
        try:
            obs, rewards, dones, infos = env.step(actions)
            step["new_obs"], step["rewards"], step["dones"], step["infos"] = obs, rewards, dones, infos
            count()
            if observer is None:
                if not passes(obs, rewards, dones):
                    watch.examine(step)
            elif not _observed(step, observer, watch):
                store(step)
                return False
            store(step)
        except BaseException as error:  # the environments have moved on from what the agent last saw
            watch.stop(error, is_counted=False)
            raise
    return True


def _observed(step: Variables, observer: Callable[[Variables], bool], watch: Watch) -> bool:
    """The observer may spoil a step or mend it, so what counts is the step as it leaves it."""
    came = step["new_obs"], step["rewards"], step["dones"]
    fault = None if watch.passes(*came) else watch.find(*came, step["infos"])
    try:
        go_on = observer(step)
    except Exception as error:
        if fault is None:
            raise
        raise watch.stop(fault) from error
    if fault or not watch.passes_after_edits(step["new_obs"], step["rewards"], step["dones"]):
        watch.examine(step, came_sound=fault is None)
    return go_on


class StepLocals(MutableMapping[str, Any]):
    """What a callback sees as `self.locals`: one step's variables, in front of those that last for the whole run.

    :param lazy: the names of variables that are held as arrays, and that `convert` makes tensors when first read.
    """

    __slots__ = ("_convert", "_lazy", "_step", "lasting")

    def __init__(self, step: Variables, lasting: Variables, lazy: tuple[str, ...] = (), convert: Any = None) -> None:
        self._step, self.lasting, self._lazy, self._convert = step, lasting, lazy, convert

    def __getitem__(self, name: str) -> Any:
        if name in self._lazy and name in self._step:
            self[name] = self._convert(self._step[name])
        return self._step[name] if name in self._step else self.lasting[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._lazy:
            self._lazy = tuple(other for other in self._lazy if other != name)
        (self._step if name in self._step else self.lasting)[name] = value

    def __delitem__(self, name: str) -> None:
        del (self._step if name in self._step else self.lasting)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._step or name in self.lasting

    def __iter__(self) -> Iterator[str]:
        return iter(self.lasting | self._step)

    def __len__(self) -> int:
        return len(self.lasting | self._step)

    def copy(self) -> Variables:
        return dict(self)

    def __repr__(self) -> str:
        return repr(self.copy())

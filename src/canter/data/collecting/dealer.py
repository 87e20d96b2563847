"""Fitting environments that advance unevenly into a replay buffer, whose columns all advance together.

A buffer reads the row below a step as what happened next, unless the step is marked as an end. So each column follows
one run of consecutive steps at a time, and is marked as cut short whenever it changes to another.
"""

from collections import deque
from typing import Any

import numpy as np

from canter.data.buffers import overridden
from canter.data.collecting.step import Step, Transition, mask_arguments
from canter.data.replay import ReplayBuffer, adopt
from canter.envs.base import finished
from canter.envs.structure import stack

_LONGEST_BACKLOG = 1024


class _Run:
    """Consecutive steps of one episode that are still to be written."""

    def __init__(self, is_over: bool = False) -> None:
        self.steps: deque[Transition] = deque()
        self.is_over = is_over


class Dealer:
    """Writes whole rows only. Steps too few for one wait for more, and so does an episode that hindsight needs.

    :param n_envs: how many environments the steps come from, which need not be the buffer's own number.
    """

    def __init__(self, buffer: Any, n_envs: int) -> None:
        if not isinstance(buffer, ReplayBuffer) and getattr(buffer, "optimize_memory_usage", False):
            raise ValueError(
                f"With optimize_memory_usage, {type(buffer).__module__}.{type(buffer).__name__} would lose the last "
                "observation before each reset. Use canter's ReplayBuffer, which keeps it."
            )
        self.buffer, self._width = adopt(buffer), buffer.n_envs
        self.keeps_masks = getattr(buffer, "_keeps_masks", False)
        self._may_cut = not hasattr(buffer, "ep_length")
        self._present = [_Run() for _ in range(n_envs)]
        """By environment, the run that its next step joins."""
        self._columns = [_Run(is_over=True) for _ in range(self._width)]
        self._queue: deque[_Run] = deque()
        """The runs that have steps and no column."""
        self.n_waiting = self._flush_at = 0
        self._left_at: Any = None

    @property
    def is_stock(self) -> bool:
        return not overridden(self.buffer, "add", "end_episodes")

    def begin(self) -> None:
        """If anybody else has written to the buffer meanwhile, no column goes on from where it is."""
        if self._left_at != self._position():
            self.buffer.end_episodes()
        self._flush_at = self.n_waiting + _LONGEST_BACKLOG

    def _position(self) -> tuple[Any, ...]:
        return self.buffer.pos, self.buffer.full, getattr(self.buffer, "_added", None)

    def add(self, step: Step) -> None:
        if self.n_waiting or not len(step.envs) == self._width == len(self._present):
            for env in step.envs:
                self.put(env, step.row(env, self.buffer.observation_space))
            return
        if self._columns != self._present:
            self._follow(self._present.copy())
        masks = mask_arguments(step.masks, step.next_masks)
        self.buffer.add(step.obs, step.next_obs, step.actions, step.rewards, step.dones, step.infos, **masks)
        for env in finished(step.dones):
            self.end_episode(env)

    def put(self, env: int, transition: Transition) -> None:
        run = self._present[env]
        if not run.steps and run not in self._columns:
            self._queue.append(run)
        run.steps.append(transition)
        self.n_waiting += 1
        if transition.done:
            self.end_episode(env)
        if self.n_waiting >= self._flush_at:
            self._write_rows()

    def end_episode(self, env: int) -> None:
        self._present[env].is_over, self._present[env] = True, _Run()

    def end_episodes(self) -> None:
        for env in range(len(self._present)):
            self.end_episode(env)

    def flush(self) -> None:
        self._write_rows()
        self._left_at = self._position()
        engine = getattr(self.buffer, "_runtime", None)
        if hasattr(engine, "ends_episodes"):  # the buffer's model, whose next step does not follow these
            engine.ends_episodes = True  # type: ignore[union-attr]

    @property
    def is_in_step(self) -> bool:
        """Whether each environment's episode so far is in the column of the same number."""
        pairs = zip(self._columns, self._present)
        is_square = self._width == len(self._present) and not self.n_waiting
        return is_square and all(column is run or column.is_over for column, run in pairs)

    def clear(self) -> None:
        self.buffer.reset()
        self._queue.clear()
        for run in (*self._columns, *self._present):
            run.steps.clear()
        self.n_waiting = 0

    def _write_rows(self) -> None:
        while self.n_waiting >= self._width and self._fill_columns():
            obs, next_obs, *outcome, infos, masks, next_masks = zip(*[run.steps[0] for run in self._columns])
            seen = [stack(self.buffer.observation_space, rows) for rows in (obs, next_obs)]
            masking = {} if masks[0] is None else mask_arguments(np.array(masks), np.array(next_masks))
            self.buffer.add(*seen, *map(np.array, outcome), list(infos), **masking)
            for run in self._columns:
                run.steps.popleft()
            self.n_waiting -= self._width
        self._flush_at = self.n_waiting + _LONGEST_BACKLOG

    def _fill_columns(self) -> bool:
        """Gives another run to each column that has no step to write. False if that has to wait."""
        empty = [column for column, run in enumerate(self._columns) if not run.steps]
        if not empty:
            return True
        runs = self._columns.copy()
        if self._may_cut:
            for column in empty:
                runs[column] = self._queue.popleft() if self._queue else self._split_longest(runs)
        else:
            whole = [run for run in self._queue if run.is_over]
            if len(whole) < len(empty) or not all(runs[column].is_over for column in empty):
                return False
            for column, run in zip(empty, whole):
                self._queue.remove(run)
                runs[column] = run
        self._follow(runs)
        return True

    def _split_longest(self, runs: list[_Run]) -> _Run:
        """Takes away the steps that its own column would not get to in the rows that can be filled."""
        head = max(runs, key=lambda run: len(run.steps))
        tail, head.is_over = _Run(head.is_over), True
        while len(head.steps) > self.n_waiting // self._width:
            tail.steps.appendleft(head.steps.pop())
        self._present = [tail if run is head else run for run in self._present]
        return tail

    def _follow(self, runs: list[_Run]) -> None:
        self.buffer.end_episodes([column for column, run in enumerate(runs) if run is not self._columns[column]])
        self._columns = runs

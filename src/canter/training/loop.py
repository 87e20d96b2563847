"""The one training loop. `learn` runs it to the end, and a trainer pauses it after each epoch."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from canter import replay
from canter.training.callbacks import BaseCallback
from canter.training.interludes import Interludes
from canter.training.resume import Run

Iterate = Callable[[BaseCallback, int, int | None], bool]


class Loop:
    """Call `begin`, then `run_until` as often as needed, and then `end`.

    :param iterate: does one iteration, as the model's `_iterate` does.
    """

    def __init__(
        self, model: Any, callback: BaseCallback, log_interval: int | None, run: Run, iterate: Iterate | None = None
    ) -> None:
        self.model, self.callback, self.log_interval, self.run = model, callback, log_interval, run
        self.iterate, self.team = iterate, model._runtime.team
        self.goes_on = True
        """False once a callback has stopped training."""
        self._is_whole = True
        """False if that was in the middle of an iteration."""

    def begin(self, last_step: int, variables: dict[str, Any], namespace: dict[str, Any]) -> int:
        """Starts the callback on these locals and globals, and goes on from any checkpoint. Returns the last step."""
        with self.guarded():
            self.run.begin(self.callback)
            self.callback.on_training_start(variables, namespace)
            if self.team is not None:
                self.team.pool_statistics()  # of the first observations, which a checkpoint is about to hold
            self.iteration, last_step = self.run.start(last_step)
            if self.team is not None:
                self.team.statistics.mark()  # which may have come from a checkpoint
            variables["total_timesteps"], self.interludes = last_step, Interludes(self.model, self.callback)
            self.goes_on = self._take_turn()
        return last_step

    def run_until(self, step: float, is_pause: bool = False) -> None:
        """Iterates until the model has taken this many steps, which is the end of training unless it `is_pause`."""
        model, engine, callback, reach = self.model, self.model._runtime, self.interludes.others, self.run.reach
        engine.seal_expires, engine.pause_step = 0, step if is_pause else math.inf
        with self.guarded():
            while self.goes_on and model.num_timesteps < step:
                if not (self.iterate or model._iterate)(callback, self.iteration, self.log_interval):
                    self.goes_on = self._is_whole = False
                    break
                self.iteration += 1
                is_due = model.num_timesteps >= engine.interlude_step
                if is_due if self.team is None else self.team.after_update(is_due):
                    self.goes_on = self._take_turn()
                reach(self.iteration)

    def _take_turn(self) -> bool:
        goes_on = self.interludes.take_turn()
        return goes_on if self.team is None else self.team.all_go_on(goes_on)

    def end(self) -> None:
        with self.guarded():
            self.run.finish(self.iteration, self._is_whole)
        self.callback.on_training_end()

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
            replay.unseal()
        except BaseException:
            replay.unseal()
            if not self.run.is_between_iterations:  # the environments may be a step ahead of the model, or need a reset
                self.model._last_obs = None
            self.callback.on_training_aborted()
            raise

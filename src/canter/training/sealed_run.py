"""Iterations on Discrete actions with nobody watching, where an update is so cheap that the loop's own Python would be
most of the cost. Tests hold this, bit for bit, to `collect_rollouts` and `train`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from canter import replay
from canter.data.replay import Sampler
from canter.data.replay.ordinary import ordinary_adder
from canter.envs.dummy import DummyVecEnv
from canter.envs.lookup import vec_layers
from canter.training.callbacks import is_silent
from canter.training.sealing import is_stock_method
from canter.training.transitions import Stretch, TrainFrequencyUnit
from canter.training.updates import Report

if TYPE_CHECKING:
    from canter.training.off_policy import OffPolicyAlgorithm


def can_run_sealed(model: OffPolicyAlgorithm) -> bool:
    """Whether `SealedRun` suits a model that has just updated, under a seal that lasted through that update."""
    is_plain = isinstance(model.action_space, spaces.Discrete) and model.train_freq.unit is TrainFrequencyUnit.STEP
    samples_in_program = type(model._runtime.sampler) is Sampler  # and so there is no VecNormalize either
    is_steady = is_plain and samples_in_program and model.signals is None  # whose own program may not have run yet
    return is_steady and type(vec_layers(model.env)[-1]) is DummyVecEnv


class SealedRun(Stretch):
    """An ordinary step leaves out the calls that are known to do nothing; one that ends an episode goes the whole way.

    Every update runs the programs that the last one did, which have passed their guards under this seal. So the policy
    can stay in evaluation mode. An update's statistics are logged only once somebody could read them.
    """

    unlogged: list[Report] | None = None
    logger_is_empty = False
    """Whether it has lost the update's keys. They are then recorded at once, since some formats keep their order."""

    def log(self) -> None:
        self._log_update()
        super().log()
        self.logger_is_empty = bool(self.model.logger.output_formats)

    def _log_update(self) -> None:
        if self.unlogged is not None:
            self.model._record_update(self.unlogged)
            self.unlogged, self.logger_is_empty = None, False

    def iterate(self, gradient_steps: int) -> None:
        """Collects and updates until the seal ends or expires, or training does."""
        model, engine = self.model, self.model._runtime
        engine.set_training_mode(model.policy, False)
        try:
            owes_update = self._iterate(gradient_steps)
        finally:
            self._log_update()
        if owes_update:
            engine.timed(model.train)(gradient_steps, model.batch_size)
        engine.set_training_mode(model.policy, True)

    def _store_unusual(self, actions: Any, new_obs: Any, rewards: Any, dones: Any, infos: Any) -> None:
        step = {"buffer_actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
        self.watch.examine(step)
        self.store(step)

    def _iterate(self, gradient_steps: int) -> bool:
        """True if the seal ended, between two updates."""
        model, state, n_envs, engine = self.model, self.state, self.n_envs, self.model._runtime
        act, updater = engine.act_plan(model._plan_acting), engine.update_plan(model._plan_update)
        act = act and act.__call__  # a method is quicker to call
        add = ordinary_adder(self.buffer, self.env) if type(self.env) is DummyVecEnv else self.buffer.add
        send, wait, on_step = self.env.step_async, self.env.step_wait, model._on_step
        step = None if is_stock_method(self.env.step) else self.env.step
        coin, is_greedy, device = engine.noise.coin.random, model._is_epsilon_greedy, model.device
        draw_bar = None if is_silent(self.callback) else self.callback.on_step
        advance, total = model._update_current_progress_remaining, model._total_timesteps
        stretch, watch, passes = range(model.train_freq.frequency), self.watch, self.watch.passes_sealed
        count_idle, idle, update = getattr(model, "_idle_steps", int), 0, engine.timed(model._take_gradient_steps)
        # The engine is asked each time: lowering `seal_expires`, as a signal handler may, ends the run.
        while act is not None and total > state["num_timesteps"] < engine.seal_expires:
            for _ in stretch:
                obs = state["_last_obs"]
                explores = coin() < model.exploration_rate and is_greedy
                try:
                    actions = model._random_actions(n_envs, None) if explores else act(obs, device)
                except ValueError as error:
                    watch.explain_acting(error)
                    raise
                try:
                    new_obs, rewards, dones, infos = step(actions) if step else send(actions) or wait()
                except BaseException as error:
                    watch.stop(error, is_counted=False)
                    raise
                state["num_timesteps"] += n_envs
                if draw_bar:
                    draw_bar()
                if not passes(new_obs, rewards, dones):
                    self._store_unusual(actions, new_obs, rewards, dones, infos)
                    idle = 0  # the logger may have lost what `on_step` records
                    continue
                add(obs, new_obs, actions, rewards, dones, infos)
                state["_last_obs"] = new_obs
                if idle:
                    idle -= 1
                    state["_n_calls"] += 1
                else:
                    advance(state["num_timesteps"], total)
                    on_step()
                    idle = count_idle()
            advance(state["num_timesteps"], total)
            if not replay.is_sealed():
                return True
            self.unlogged = update(updater, gradient_steps, state["batch_size"])
            if self.logger_is_empty:
                self._log_update()
        return False

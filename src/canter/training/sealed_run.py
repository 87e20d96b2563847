"""Iterations on Discrete actions with nobody watching, where an update is so cheap that the loop's own Python would be
most of the cost. Tests hold this, bit for bit, to `collect_rollouts` and `train`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gymnasium import spaces

from canter import replay
from canter.data.replay import Sampler
from canter.data.replay.ordinary import ordinary_adder
from canter.envs.dummy import DummyVecEnv
from canter.envs.lookup import vec_layers
from canter.training.callbacks import is_silent
from canter.training.transitions import Stretch, TrainFrequencyUnit
from canter.training.updates import Report

if TYPE_CHECKING:
    from canter.training.off_policy import OffPolicyAlgorithm

_STORED = ("buffer_actions", "new_obs", "rewards", "dones", "infos")


def can_run_sealed(model: OffPolicyAlgorithm) -> bool:
    """Whether `SealedRun` suits a model that has just updated, under a seal that lasted through that update."""
    is_plain = isinstance(model.action_space, spaces.Discrete) and model.train_freq.unit is TrainFrequencyUnit.STEP
    samples_in_program = type(model._runtime.sampler) is Sampler  # and so there is no VecNormalize either
    return is_plain and samples_in_program and type(vec_layers(model.env)[-1]) is DummyVecEnv


class SealedRun(Stretch):
    """An ordinary step leaves out the calls that are known to do nothing; one that ends an episode goes the whole way.

    Every update runs the programs that the last one did, which have passed their guards under this seal. So the policy
    can stay in evaluation mode. An update's statistics are logged only once somebody could read them.
    """

    unlogged: list[Report] | None = None

    def log(self) -> None:
        self._log_update()
        super().log()

    def _log_update(self) -> None:
        if self.unlogged is not None:
            self.model._record_update(self.unlogged)
            self.unlogged = None

    def iterate(self, gradient_steps: int) -> None:
        """Collects and updates until the seal ends or expires, or training does."""
        model, engine = self.model, self.model._runtime
        engine.set_training_mode(model.policy, False)
        try:
            owes_update = self._iterate(gradient_steps)
        finally:
            self._log_update()
        if owes_update:
            model.train(gradient_steps, model.batch_size)
        engine.set_training_mode(model.policy, True)

    def _iterate(self, gradient_steps: int) -> bool:
        """True if the seal ended, between two updates."""
        model, state, n_envs, engine = self.model, self.state, self.n_envs, self.model._runtime
        act, updater = engine.act_plan(model._plan_acting), engine.update_plan(model._plan_update)
        add = ordinary_adder(self.buffer, self.env) if type(self.env) is DummyVecEnv else self.buffer.add
        step, on_step = self.env.step, model._on_step
        coin, is_greedy, device = engine.noise.coin.random, model._is_epsilon_greedy, model.device
        draw_bar = None if is_silent(self.callback) else self.callback.on_step
        advance, total = model._update_current_progress_remaining, model._total_timesteps
        stretch, none_done, last = range(model.train_freq.frequency), bytes(n_envs), min(total, engine.seal_expires)
        while act is not None and state["num_timesteps"] < last:
            for _ in stretch:
                obs = state["_last_obs"]
                explores = coin() < model.exploration_rate and is_greedy
                actions = model._random_actions(n_envs, None) if explores else act(obs, device)
                new_obs, rewards, dones, infos = step(actions)
                state["num_timesteps"] += n_envs
                if draw_bar:
                    draw_bar()
                if dones.tobytes() == none_done:
                    add(obs, new_obs, actions, rewards, dones, infos)
                    state["_last_obs"] = new_obs
                    advance(state["num_timesteps"], total)
                    on_step()
                else:
                    self.store(dict(zip(_STORED, (actions, new_obs, rewards, dones, infos))))
            if not replay.is_sealed():
                return True
            self.unlogged = model._take_gradient_steps(updater, gradient_steps, state["batch_size"])
        return False

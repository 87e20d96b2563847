"""The trainers that collect experience as they learn."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from canter.data.collecting import VectorReplayBuffer
from canter.data.collecting.fitting import wants_masks
from canter.data.collecting.stats import CollectStats
from canter.data.rollout import RolloutBuffer
from canter.envs.vec_monitor import VecMonitor, is_monitored
from canter.experiment.trainers.base import BaseTrainer
from canter.experiment.trainers.buffers import check_buffer, give_buffer, given_buffer, new_buffer
from canter.experiment.trainers.environments import adopt_env
from canter.experiment.trainers.plan import Plan, off_policy_plan, on_policy_plan, refuse
from canter.training.engine import Meter
from canter.training.evaluation import find_normalizers
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.on_policy import OnPolicyAlgorithm
from canter.training.sealing import is_stock_method


class _OnlineTrainer(BaseTrainer):
    _monitor: VecMonitor | None = None

    def _count_envs(self) -> int:
        """Also checks the train collector."""
        collector, model = self.train_collector, self.policy
        refuse(self, "buffer", "that is for OfflineTrainer. Give the buffer to the train collector")
        if collector is None and model.env is None:
            raise ValueError("The model has no environment to learn in: give the trainer a train_collector.")
        if collector is None:
            return model.n_envs
        if collector.policy is not model and collector.policy is not model.policy:
            refuse(self, "train_collector", "it is another policy's. Make it with Collector(model, env)")
        if not all(is_stock_method(getattr(collector, name, None)) for name in ("collect", "_collect")):
            reason = f"the model does the collecting, so {type(collector).__name__}'s own way would never run"
            refuse(self, "train_collector", f"{reason}. Use a callback, or a wrapper around the environment")
        if collector.use_masking not in (wants_masks(collector.policy), wants_masks(model)):
            reason = f"it has use_masking={collector.use_masking}, and training follows the model's. Set it there"
            refuse(self, "train_collector", reason)
        return collector.env.num_envs

    @property
    def _given_buffer(self) -> Any:
        return given_buffer(self.train_collector)

    @property
    def _plays_whole_episodes(self) -> bool:
        """As ARS does, which leaves those of each iteration in `ep_info_buffer`."""
        return not isinstance(self.policy, OnPolicyAlgorithm | OffPolicyAlgorithm)

    def _prepare(self, reset_collectors: bool, empty_buffers: bool) -> None:
        if self.train_collector is not None:
            adopt_env(self.policy, self.train_collector.env)
        self._take_buffer(empty_buffers)
        episodes_go_on = self.train_collector is not None and self.train_collector.hand_over()
        if episodes_go_on and (monitor := self._fit_monitor()[0]) is not None:
            monitor.episode_returns[:], monitor.episode_lengths[:] = self.train_collector._episodes_so_far()
        if reset_collectors:
            self.policy._last_obs = None

    @abstractmethod
    def _take_buffer(self, empties: bool) -> None:
        """Has the model use the train collector's."""

    def _fit_monitor(self) -> tuple[VecMonitor | None, dict[str, Any], str]:
        """A monitor for an environment that has none, and where it goes: below any scaling of the rewards."""
        env = self.policy.env
        normalizers = find_normalizers(env)
        holder, name = (vars(normalizers[-1]), "venv") if normalizers else (vars(self.policy), "env")
        if self._monitor is None or self._monitor.venv is not holder[name]:
            self._monitor = None if self._plays_whole_episodes or is_monitored(env) else VecMonitor(holder[name])
        return self._monitor, holder, name

    @contextlib.contextmanager
    def _equipped(self) -> Iterator[None]:
        """A model learns of returns from a monitor, so one is lent to an environment that has none."""
        with contextlib.ExitStack() as loan:

            def lend() -> None:
                loan.close()
                monitor, holder, name = self._fit_monitor()
                if monitor is not None:
                    holder[name] = monitor
                    loan.callback(_take_back, monitor, holder, name)

            engine = self.policy._runtime
            lend()
            engine.on_new_env = lend
            try:
                yield
            finally:
                engine.on_new_env = None

    def _count_collection(self, meter: Meter, steps: int, seconds: float) -> CollectStats:
        returns, lengths = meter.returns, meter.lengths
        if self._plays_whole_episodes and steps:
            returns, lengths = ([episode[key] for episode in self.policy.ep_info_buffer] for key in "rl")
        counts = self._epochs.standing.train if self.train_collector is None else self.train_collector
        counts.collect_step += steps
        counts.collect_episode += len(returns)
        counts.collect_time += seconds
        return CollectStats.with_autogenerated_stats(
            returns=np.array(returns, float),
            lens=np.array(lengths, int),
            n_collected_episodes=len(returns),
            n_collected_steps=steps,
            collect_time=seconds,
            collect_speed=steps / seconds,
        )


def _take_back(monitor: VecMonitor, holder: dict[str, Any], name: str) -> None:
    if holder[name] is monitor:  # unless `set_env` has replaced it
        holder[name] = monitor.venv


class OnpolicyTrainer(_OnlineTrainer):
    """For PPO, A2C, TRPO, ARS and their kin, which learn from each collection and then drop it. See `BaseTrainer`."""

    @property
    def _given_buffer(self) -> Any:
        """A `VectorReplayBuffer` is left unused. Tianshou's programs give one, and find it empty after each update."""
        buffer = given_buffer(self.train_collector)
        if not isinstance(buffer, VectorReplayBuffer):
            return buffer
        if len(buffer):
            raise ValueError(
                f"{type(self.policy).__name__} learns only from its own rollouts, and not from the {len(buffer)} steps "
                "in the train collector's buffer. Call the collector's reset_buffer()."
            )
        return None

    def _make_plan(self) -> Plan:
        model, buffer, name = self.policy, self._given_buffer, type(self.policy).__name__
        if isinstance(model, OffPolicyAlgorithm):
            raise TypeError(f"{name} is off-policy: use OffpolicyTrainer.")
        plan = on_policy_plan(self, self._count_envs())
        if buffer is not None and (self._plays_whole_episodes or not isinstance(buffer, RolloutBuffer)):
            raise ValueError(
                f"{name} cannot keep its experience in a {type(buffer).__name__}: give the collector none."
            )
        if buffer is not None and type(buffer) is not type(model.rollout_buffer):
            wanted = type(model.rollout_buffer).__name__
            raise ValueError(f"{name} needs a {wanted}, and the train collector has a {type(buffer).__name__}.")
        return plan

    def _take_buffer(self, empties: bool) -> None:
        model, buffer = self.policy, self._given_buffer
        if buffer is not None and buffer is not model.rollout_buffer:
            buffer.gamma, buffer.gae_lambda = model.rollout_buffer.gamma, model.rollout_buffer.gae_lambda
            model.rollout_buffer, model._buffer_is_stale, buffer.device = buffer, True, model.device


class OffpolicyTrainer(_OnlineTrainer):
    """For DQN, SAC, TD3 and their kin, which learn from a replay buffer as they fill it. See `BaseTrainer`."""

    def _make_plan(self) -> Plan:
        model, buffer = self.policy, self._given_buffer
        if not isinstance(model, OffPolicyAlgorithm):
            raise TypeError(f"{type(model).__name__} is not off-policy: use OnpolicyTrainer.")
        n_envs = self._count_envs()
        plan = off_policy_plan(self, n_envs)
        buffer = buffer.shared if isinstance(buffer, VectorReplayBuffer) else buffer
        check_buffer(model, model.replay_buffer if buffer is None else buffer, plan.takes_all_data)
        if buffer is not None and buffer is not model.replay_buffer and buffer.n_envs != n_envs:
            raise ValueError(
                f"The train collector has {n_envs} environments, and its buffer has n_envs={buffer.n_envs}."
            )
        return plan

    def _take_buffer(self, empties: bool) -> None:
        model, buffer = self.policy, self._given_buffer
        if isinstance(buffer, VectorReplayBuffer):
            if buffer.shared is None:
                buffer.move_into(new_buffer(model, buffer.maxsize, model.n_envs))
            give_buffer(model, buffer.shared)
        elif buffer is not None:
            give_buffer(model, buffer)
            model._fit_buffer_to_env()
            self.train_collector.buffer = model.replay_buffer
        if empties:
            model.replay_buffer.reset()

"""SAC as a brain's trainer, with ML-Agents' settings (docs/off-policy.md)."""

import copy
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from canter import replay
from canter.academy.learners.base import Choice, Learner, Report, Segment
from canter.academy.learners.files import take_weights
from canter.academy.learners.meaning import LAST_LEARNING_RATE, model_for, scheduled, signal_arguments
from canter.academy.learners.padding import PaddedCalls
from canter.academy.learners.signals import SignalReports, give_demonstrations, trail_of
from canter.academy.networks import network_arguments
from canter.academy.records import Actions, BrainSpec
from canter.academy.settings.schema import BehaviorSettings, SACSettings
from canter.data.replay.runs import add_run, stored_run
from canter.data.replay.windows import MEMORIES
from canter.experiment.errors import RunError, described
from canter.sac import SAC
from canter.sac.mlagents import MLAgentsSACPolicy
from canter.store.errors import ArchiveError

BRANCH_ENTROPY_SHARE = 0.2
"""ML-Agents' target entropy for a branch, as a share of the largest possible."""
_TAGS = {
    "train/actor_loss": "Losses/Policy Loss",
    "train/q1_loss": "Losses/Q1 Loss",
    "train/q2_loss": "Losses/Q2 Loss",
    "train/entropy": "Policy/Entropy",
    "train/ent_coef": "Policy/Continuous Entropy Coeff",
    "train/branch_ent_coef": "Policy/Discrete Entropy Coeff",
    "train/learning_rate": "Policy/Learning Rate",
}
_VALUE_TAGS = ("Policy/{} Value Estimate", "Policy/{} Value")
"""The first is the name under ML-Agents' PPO, and the second under its SAC."""
_REWARDED_AT_ONCE = 64


def buffer_path(model_file: Path) -> Path:
    return Path(model_file).with_name("last_replay_buffer.pkl")


class SACLearner(Learner):
    """The replay buffer has one column. Each segment is a run of its own there, cut off from those beside it."""

    def __init__(
        self,
        spec: BrainSpec,
        settings: BehaviorSettings,
        report: Report,
        seed: int | None = None,
        device: str | None = "auto",
        backend: replay.Backend | None = None,
    ) -> None:
        hyper, memory = settings.hyperparameters, settings.network_settings.memory
        if not isinstance(hyper, SACSettings):
            raise RunError("trainer_type is sac, but the hyperparameters are another trainer's.")
        _check(hyper, memory.sequence_length if memory else 1)
        self.spec, self.settings, self._hyper, self._report = spec, settings, hyper, report
        signals = signal_arguments(settings, spec)
        first, is_plain = next(iter(signals.values())), list(signals) == ["extrinsic"]
        self.model = model = model_for(
            SAC,
            spec,
            MLAgentsSACPolicy,
            learning_rate=scheduled(hyper.learning_rate_schedule, hyper.learning_rate, LAST_LEARNING_RATE),
            buffer_size=hyper.buffer_size,
            learning_starts=hyper.buffer_init_steps,
            batch_size=hyper.batch_size,
            tau=hyper.tau,
            gamma=first["gamma"],
            ent_coef=f"auto_{float(hyper.init_entcoef)!r}",
            replay_buffer_kwargs={"sequence_length": memory.sequence_length} if memory else None,
            policy_kwargs=network_arguments(settings.network_settings, spec),
            use_masking=bool(spec.branches),
            reward_signals=None if is_plain else signals,
            reward_signal_steps_per_update=None if is_plain else hyper.reward_signal_steps_per_update,
            seed=seed,
            device=device,
            backend=backend,
        )
        model.branch_entropy_share = BRANCH_ENTROPY_SHARE
        if is_plain:
            model.reward_strength = float(first["strength"])
        self._signal_reports = None if is_plain else SignalReports(model.signals, report)
        self._unrewarded: list[Segment] = []
        """Those whose signals' rewards have yet to be reported."""
        self.memory_size = model._stored_memory_size()
        step = model._runtime.step("decide", _decide, noise=model._runtime.noise)
        self._decide = PaddedCalls(step, model.policy, settings.network_settings.deterministic)
        self._unseen: list[tuple[np.ndarray, ...]] = []
        """Observations that the normaliser has yet to take in."""
        self._learns_from, self._updates = hyper.buffer_init_steps, 0
        """The step from which `steps_per_update` counts, and the gradient steps since."""

    def decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Choice:
        spec, rows = self.spec, len(observations[0])
        if masks is None and spec.branches:  # so that one program serves with and without
            masks = np.ones((rows, sum(spec.branches)), bool)
        if memory is None and self.memory_size:
            memory = np.zeros((rows, self.memory_size), np.float32)
        flat, memory = self._decide(*observations, masks if spec.branches else None, memory, device=self.model.device)
        continuous = flat[:, : spec.continuous].copy() if spec.continuous else None
        discrete = flat[:, spec.continuous :].astype(np.int64) if spec.branches else None
        return Choice(Actions(continuous, discrete), (flat,), memory)

    def take(self, segment: Segment) -> None:
        count, before = len(segment.rewards), tuple([sensor[:-1] for sensor in segment.observations])
        dones = np.zeros(count, np.float32)
        dones[-1] = segment.terminated
        steps: dict[str, Any] = {
            "observations": before,
            "next_observations": tuple([sensor[1:] for sensor in segment.observations]),
            "actions": segment.notes[0],
            "rewards": segment.rewards,
            "dones": dones,
            "timeouts": np.zeros_like(dones),
        }
        if self.spec.branches:
            assert segment.masks is not None
            steps |= {"action_masks": segment.masks[:-1], "next_action_masks": segment.masks[1:]}
        if self.memory_size:
            steps[MEMORIES] = segment.memories
        add_run(self.model.replay_buffer, steps)
        vars(self.model)["num_timesteps"] += count
        if self.model.policy.normalize:
            self._unseen.append(before)
        if self._signal_reports is not None:
            self._unrewarded.append(segment)

    def _report_rewards(self) -> None:
        model, segments, self._unrewarded = self.model, self._unrewarded, []
        if segments and self._signal_reports is not None:
            give_demonstrations(model.signals, self.spec)
            trail = trail_of(self.spec, segments, np.concatenate([segment.notes[0] for segment in segments]))
            rewards = model.signals.rewards_along(model._runtime, trail, model.device, _REWARDED_AT_ONCE)
            self._signal_reports.rewards(segments, rewards)

    def _update_normalizer(self) -> None:
        if self._unseen:
            sensors, self._unseen = tuple([np.concatenate(parts) for parts in zip(*self._unseen)]), []
            self.model.policy.update_normalization(self.spec.as_observation(sensors))

    def _updates_by_now(self) -> int:
        return math.floor(max(self.model.num_timesteps - self._learns_from, 0) / self._hyper.steps_per_update)

    def update(self, progress: float) -> None:
        model, hyper = self.model, self._hyper
        self._update_normalizer()
        self._report_rewards()
        due = self._updates_by_now() - self._updates
        if due <= 0 or model.replay_buffer.size() < min(hyper.batch_size, hyper.buffer_size):
            return
        model._current_progress_remaining = 1.0 - min(max(progress, 0.0), 1.0)
        model.train(due, hyper.batch_size)
        self._updates += due
        self._report_update()

    def _report_update(self) -> None:
        model = self.model
        logged = model.logger.name_to_value
        for key, tag in _TAGS.items():
            if key in logged:
                self._report(tag, logged[key])
        for name in self.settings.reward_signals:  # the actor's loss is minus the mean value of the batch's states
            value = logged.get(f"train/{name}_value", -logged["train/actor_loss"])
            for tag in _VALUE_TAGS:
                self._report(tag.format(name.capitalize()), value)
        for statistic in () if model.signals is None else model.signals.statistics:
            if (value := logged.pop(f"train/{statistic.key}", None)) is not None:  # they have a pace of their own
                self._report(statistic.tag, value)

    def save(self, path: Path, with_buffer: bool = False) -> None:
        self._update_normalizer()
        if with_buffer and self._hyper.save_replay_buffer:
            self.model.save_replay_buffer(buffer_path(path))
        self.model.save(path)

    def load(self, path: Path, resume: bool) -> None:
        model = self.model
        saved = take_weights(model, path, resume, _match_heads)
        if not resume:
            return
        if saved.log_ent_coef is not None:
            model.log_ent_coef.detach().copy_(saved.log_ent_coef.detach())
        if not (self._hyper.save_replay_buffer and self._load_buffer(buffer_path(path))):
            self._learns_from = model.num_timesteps + self._hyper.buffer_init_steps  # it has to be filled again
        self._updates = self._updates_by_now()
        if model.signals is not None:
            model._signals_fitted_until = max(model.num_timesteps, self._learns_from)
            model._signals_observed_row = model.replay_buffer.pos

    def _load_buffer(self, path: Path) -> bool:
        model, own = self.model, self.model.replay_buffer
        if not path.exists():
            warnings.warn(f"There is no {path}, so the run goes on with an empty replay buffer.", stacklevel=2)
            return False
        try:
            model.load_replay_buffer(path)
            saved = model.replay_buffer
            if (saved.n_envs, saved.masked, saved.optimize_memory_usage) != (1, own.masked, False):
                raise ValueError("it was not saved by a brain's training")
        except (OSError, ArchiveError, ValueError) as error:
            model.replay_buffer = own
            raise RunError(f"Cannot go on from {path}: {described(error)}. Move it away to do without it.") from error
        model._runtime.ends_episodes = False
        if saved.buffer_size != own.buffer_size:
            add_run(own, stored_run(saved))
            model.replay_buffer = own
        return True


def _match_heads(saved: Any, model: Any) -> None:
    """Gives the saved critics the new ones' last layers, with their own weights for each signal that both have."""
    old, new = (list(each.reward_signals or ["extrinsic"]) for each in (saved, model))
    if old == new or not isinstance(saved.policy, MLAgentsSACPolicy):
        return
    critics = [(*each.critic.q_networks, *each.critic_target.q_networks) for each in (saved, model)]
    for theirs, own in zip(*critics):
        head = copy.deepcopy(own.head)
        for mine, learned in zip(head.parameters(), theirs.head.parameters()):
            rows, given = mine.detach().chunk(len(new)), learned.detach().chunk(len(old))
            if rows[0].shape != given[0].shape:  # the networks differ otherwise too, which the caller reports
                return
            for name in set(old) & set(new):
                rows[new.index(name)].copy_(given[old.index(name)])
        theirs.head = head


def _decide(policy: MLAgentsSACPolicy, deterministic: bool, *arrays: Any) -> tuple[Tensor, Tensor | None]:
    *sensors, masks, memory = arrays
    return policy.explore(sensors[0] if len(sensors) == 1 else tuple(sensors), deterministic, masks, memory)


def _check(hyper: SACSettings, sequence_length: int) -> None:
    for name in ("steps_per_update", "reward_signal_steps_per_update", "init_entcoef", "buffer_size"):
        if not 0 < getattr(hyper, name) < math.inf:
            raise RunError(f"{name} must be greater than 0, not {getattr(hyper, name)}.")
    if sequence_length > hyper.batch_size:
        raise RunError(f"sequence_length, {sequence_length}, must not be more than batch_size, {hyper.batch_size}.")

"""A brain's PPO, with the meaning that ML-Agents gives its settings."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter import replay
from canter.academy.learners.base import Choice, Learner, Report, Segment
from canter.academy.learners.files import take_weights
from canter.academy.learners.meaning import LAST_LEARNING_RATE, model_for, scheduled, signal_arguments
from canter.academy.learners.padding import PaddedCalls
from canter.academy.learners.segments import Experience
from canter.academy.networks import network_arguments
from canter.academy.records import Actions, BrainSpec
from canter.academy.settings.schema import BehaviorSettings, PPOSettings
from canter.experiment.errors import RunError, described
from canter.nets.distributions.entries import averaged_entropy, entry_log_probs
from canter.nets.mlagents import MLAgentsPolicy, MLAgentsRecurrentPolicy, memory_to_state, state_to_memory
from canter.ops.gradients import BadLossError
from canter.ppo import PPO
from canter.ppo.variants import preset
from canter.signals.settings import KINDS
from canter.training.autograd_modes import able_to_train

LAST_EPSILON, LAST_BETA = 0.1, 1e-5
_SCHEDULED = {"Policy/Epsilon": "clip_range", "Policy/Beta": "ent_coef"}


class PPOLearner(Learner):
    """Learns each time that finished segments exceed `buffer_size`. Unfinished ones go into the next update."""

    _algorithm: Any = PPO
    _experience_class: Any = Experience
    _policies: Any = MLAgentsPolicy, MLAgentsRecurrentPolicy

    def __init__(
        self,
        spec: BrainSpec,
        settings: BehaviorSettings,
        report: Report,
        seed: int | None = None,
        device: str | None = None,
        backend: replay.Backend | None = None,
    ) -> None:
        self.spec, self.settings, self._report = spec, settings, report
        network, memory = settings.network_settings, settings.network_settings.memory
        policy = self._policies[memory is not None]
        options = _options(spec, settings) | {"seed": seed, "device": device, "backend": backend}
        try:
            self.model = model = model_for(self._algorithm, spec, policy, **options)
        except ValueError as error:
            raise RunError(f"Cannot set up PPO: {described(error)}.") from error
        model.policy.set_training_mode(False)
        self.memory_size = memory.memory_size if memory else 0
        self._experience = self._experience_class(model, spec, memory.sequence_length if memory else 1, report)
        step = model._runtime.step("act", _decide, noise=model._runtime.noise)
        self._decide = PaddedCalls(step, model.policy, spec.continuous, network.deterministic)
        self._options = sum(spec.branches)

    def decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Choice:
        if masks is None and self._options:  # so that one program serves with masks and without
            masks = np.ones((len(observations[0]), self._options), bool)
        if memory is None and self.memory_size:
            memory = np.zeros((len(observations[0]), self.memory_size), np.float32)
        continuous, discrete, notes, memory = self._decide(*observations, masks, memory, device=self.model.device)
        return Choice(Actions(continuous, discrete), (notes,), memory)

    def take(self, segment: Segment) -> None:
        self._experience.add(segment)
        vars(self.model)["num_timesteps"] += len(segment.rewards)

    def update(self, progress: float) -> None:
        experience, model = self._experience, self.model
        if experience.rows <= model.n_steps or experience.rows < model.batch_size:
            experience.keep_up()
            return
        model._set_progress(1.0 - progress)
        usual, model.rollout_buffer = model.rollout_buffer, experience.as_buffer()
        try:
            with able_to_train(model.policy):
                model.train()
                experience.fit_signals()
        except BadLossError as error:
            raise RunError(str(error)) from error
        finally:
            model.rollout_buffer = usual
            model.policy.set_training_mode(False)
        statistics, hyper = model._runtime.last_statistics, model._hyperparameters()
        self._report("Losses/Policy Loss", fmean(map(abs, statistics["policy_gradient_loss"])))
        self._report("Losses/Value Loss", fmean(statistics["value_loss"]))
        self._report("Policy/Learning Rate", model.lr_schedule(model._current_progress_remaining))
        for tag, name in _SCHEDULED.items():
            self._report(tag, hyper[name])

    def save(self, path: Path, with_buffer: bool = False) -> None:
        self.model.save(path)

    def load(self, path: Path, resume: bool) -> None:
        take_weights(self.model, path, resume)
        self._experience.clear()


def _options(spec: BrainSpec, settings: BehaviorSettings) -> dict[str, Any]:
    """The arguments of `PPO`. Without an environment it does not look the preset up by itself."""
    own = settings.hyperparameters
    if not isinstance(own, PPOSettings):
        raise RunError(f"PPO cannot learn with the hyperparameters of {settings.trainer_type}.")
    signals = signal_arguments(settings, spec)
    names = [name for name in KINDS if name in signals]
    gamma = signals[names[0]].pop("gamma")
    network = network_arguments(settings.network_settings, spec) | {"shared_critic": own.shared_critic}
    return preset("mlagents", "mujoco") | {
        "variant": "mlagents",
        "n_steps": own.buffer_size,
        "batch_size": own.batch_size,
        "n_epochs": own.num_epoch,
        "learning_rate": scheduled(own.learning_rate_schedule, own.learning_rate, LAST_LEARNING_RATE),
        "clip_range": scheduled(own.epsilon_schedule, own.epsilon, LAST_EPSILON),
        "ent_coef": scheduled(own.beta_schedule, own.beta, LAST_BETA),
        "gamma": float(gamma),
        "reward_signals": signals,
        "gae_lambda": float(own.lambd),
        "time_horizon": settings.time_horizon,
        "pixel_divisor": None,
        "policy_kwargs": network | ({} if names == ["extrinsic"] else {"value_heads": names}),
    }


def _decide(policy: Any, continuous: int, deterministic: bool, *given: Any) -> tuple[Tensor | None, ...]:
    """From the sensors, masks and memory: both kinds of action, `Experience`'s notes, and the next memory."""
    *sensors, masks, memory = given
    obs = sensors[0] if len(sensors) == 1 else tuple(sensors)
    if memory is None:
        family = policy.get_distribution(obs, action_masks=masks)
    else:
        starts = torch.zeros_like(memory[:, 0])
        family, state = policy.get_distribution(obs, memory_to_state(memory), starts, action_masks=masks)
        memory = state_to_memory(state)
    actions, limit = family.get_actions(deterministic), policy.action_limit
    entropy = averaged_entropy(family, policy.action_space, family.entropy())
    notes = torch.cat([actions.float(), entry_log_probs(family, actions), entropy[:, None]], 1)
    numbers = actions[:, :continuous].clamp(-limit, limit) / limit if continuous else None
    return numbers, actions[:, continuous:].long() if actions.shape[1] > continuous else None, notes, memory

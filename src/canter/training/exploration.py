"""How an off-policy model chooses the actions that it collects with."""

import contextlib
import copy
from abc import ABC
from typing import Any, ClassVar

import cloudpickle
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.data.collecting.actor import as_stored, random_actions
from canter.envs.masks import keep_final_masks, option_counts, read_masks
from canter.envs.structure import is_nested
from canter.training.action_noise import ActionNoise, VectorizedActionNoise, for_environments
from canter.training.base import BaseAlgorithm
from canter.training.off_policy_engine import OffPolicyEngine
from canter.training.parameter_noise import AdaptiveParamNoiseSpec, Perturbation
from canter.training.sealing import is_stock_method

_SINGLE = (spaces.Box, spaces.Discrete)


class Exploring(BaseAlgorithm, ABC):
    """The part of `OffPolicyAlgorithm` that acts: at random at first, and then by the policy with its noise."""

    _runtime: OffPolicyEngine
    use_masking: bool
    use_sde_at_warmup: bool
    _last_action_masks: np.ndarray | None = None
    param_noise: Any
    exploration_rate = 0.0
    """The chance that a step's actions are random ones, in an algorithm that `_is_epsilon_greedy`."""
    _is_epsilon_greedy: ClassVar[bool] = False
    _takes_mixed_actions: ClassVar[bool] = False
    """Whether they may be MultiDiscrete, Tuple or Dict. The parts of those are stored end to end, and not scaled."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "param_noise" and not isinstance(value, AdaptiveParamNoiseSpec):
            if not isinstance(value, bool | dict | None):
                raise TypeError(f"param_noise must be True, False or an AdaptiveParamNoiseSpec, not {value!r}.")
            value = AdaptiveParamNoiseSpec(**value if isinstance(value, dict) else {}) if value else None
        super().__setattr__(name, value)

    def _check_exploration(self) -> None:
        name, space = type(self).__name__, self.action_space
        if is_nested(space) and not self._takes_mixed_actions:
            raise AssertionError(
                f"{name} needs one Box or Discrete action, not {space}. PPO, A2C and SAC take several."
            )
        has_choices = option_counts(space) if self._takes_mixed_actions else isinstance(space, spaces.Discrete)
        if self.use_masking and not has_choices:
            raise ValueError(f"use_masking=True is for Discrete actions, not for {space}.")
        if self.action_noise is not None and not isinstance(space, spaces.Box):
            raise ValueError(f"action_noise is for Box actions, not for {space}.")

    def _has_mixed_actions(self) -> bool:
        return self._takes_mixed_actions and not isinstance(self.action_space, _SINGLE)

    def _fit_exploration_to_env(self) -> None:
        self._noise_for(self.action_noise, self.n_envs)
        if self.use_masking:
            keep_final_masks(self.env)

    def _noise_for(self, noise: Any, n_envs: int) -> Any:
        """`noise` in the form that serves this many environments. The model's own stays so, and keeps its walks."""
        fitted = for_environments(noise, n_envs)
        if fitted is not noise and noise is self.action_noise:
            self.action_noise = fitted
        return fitted

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the environments, and the same for the buffer, where those of a Box are scaled to [-1, 1]."""
        policy = self.policy
        if self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            chosen = self._random_actions(n_envs, self._masks())
            chosen = policy.scale_action(chosen) if isinstance(self.action_space, spaces.Box) else chosen
        elif self.param_noise:
            perturbation = self._runtime.perturbation
            if perturbation.is_due:
                perturbation.draw(self._acting_network(), self.param_noise.current_stddev, self._runtime.noise)
            with perturbation.applied():
                chosen = self._policy_actions()
        else:
            chosen = self._policy_actions()
        if not isinstance(self.action_space, spaces.Box):
            return chosen, as_stored(self.action_space, chosen) if self._has_mixed_actions() else chosen
        scaled = chosen.reshape(n_envs, *self.action_space.shape)
        if action_noise is not None:
            scaled = np.minimum(np.maximum(scaled + action_noise(), -1), 1)
        return policy.to_env_actions(scaled if policy._squash_output else policy.unscale_action(scaled)), scaled

    def _masks(self) -> np.ndarray | None:
        """What each environment allows now, if the model is to honour that."""
        if self.use_masking and self._last_action_masks is None:
            self._last_action_masks = read_masks(self.env)
        return self._last_action_masks if self.use_masking else None

    def _random_actions(self, count: int, masks: np.ndarray | None) -> np.ndarray:
        if self._has_mixed_actions():
            return random_actions(self.action_space, count, masks)
        if masks is not None:
            return np.array([self.action_space.sample(mask) for mask in masks.view(np.int8)])
        return np.array([self.action_space.sample() for _ in range(count)])

    def _plan_acting(self) -> replay.Shortcut | None:
        """The step that stands in for `predict`, unless a user has replaced any part of that."""
        policy, engine, space = self.policy, self._runtime, self.action_space
        is_stock = all(map(is_stock_method, (self.predict, policy.predict, policy.obs_to_tensor)))
        if isinstance(space, spaces.Discrete):
            is_stock = is_stock and space.dtype == np.int64 and not policy.squash_output
        elif not self._has_mixed_actions():
            is_stock = is_stock and isinstance(space, spaces.Box) and policy.squash_output
        if not is_stock:
            return None
        if policy.training or any(
            part and part.training for part in policy._modules.values()
        ):  # a callback has trained it
            policy.set_training_mode(False)
        return replay.Shortcut(engine.step("act", self._act, noise=engine.noise))

    def _act(self, obs: Any, masks: Tensor | None = None) -> Tensor:
        actions = self.policy._predict_step(obs, False, masks)
        is_ready = self.policy._squash_output or (actions.dim() == 1 and actions.dtype == torch.int64)
        return actions if is_ready or self._has_mixed_actions() else actions.reshape(-1).long()

    def _policy_actions(self) -> np.ndarray:
        """What the policy does when it explores. If the space is one Box, that is in [-1, 1]."""
        engine, masks = self._runtime, self._masks() if self.use_masking else None
        act = engine.act_plan(self._plan_acting)
        if act is None:
            masking: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            actions = self.predict(self._last_obs, deterministic=False, **masking)[0]
            return self.policy.scale_action(actions) if isinstance(self.action_space, spaces.Box) else actions
        if engine.noise.coin.random() < self.exploration_rate and self._is_epsilon_greedy and not self.param_noise:
            return self._random_actions(self.n_envs, masks)
        obs, device = self._last_obs, self.device
        return self._in_space(act(obs, device) if masks is None else act.step(obs, masks, device=device))

    def _in_space(self, actions: np.ndarray) -> Any:
        """A policy's flat actions as the environment takes them, if they are mixed ones."""
        return self.policy.to_env_actions(actions) if self._has_mixed_actions() else actions

    # For a Collector

    def _explorer(self, n_envs: int, previous: "Explorer | None") -> "Explorer":
        """`previous`, whose walks go on, unless the action noise has been replaced or changed since it was copied."""
        source = None if self.action_noise is None else cloudpickle.dumps(self.action_noise)
        return previous if previous and previous.source == source else Explorer(self, n_envs, source)

    def _on_step(self) -> None:
        """Runs after each step of the environments has been stored."""

    def _count_collected(self, steps: int) -> None:
        """For steps that a collector has put in the replay buffer: DQN's target network follows their number.

        The exploration rate is left to the user, since no `learn` has said how long its schedule is.
        """
        rate, before = self.exploration_rate, self.num_timesteps
        self.num_timesteps += steps
        self._runtime.ends_episodes = True
        for _ in range(before // self.n_envs, self.num_timesteps // self.n_envs):
            self._on_step()
        if self.exploration_rate != rate:
            self.exploration_rate = rate
            self.logger.record("rollout/exploration_rate", rate)

    # gSDE

    def _reset_noise(self, n_envs: int) -> None:
        self.policy.actor.reset_noise(n_envs)

    def _resample_sde(self, n_envs: int) -> None:
        engine = self._runtime
        if len(self.policy.actor.action_dist.exploration_matrices) == n_envs:
            engine.step("gSDE noise", self._reset_noise, noise=engine.noise)(n_envs, device=self.device)
            return
        replay.unseal()
        with replay.supplying(engine.noise):  # eagerly, since the matrices change shape
            self._reset_noise(n_envs)

    # Parameter noise

    def _acting_network(self) -> nn.Module:
        return self.policy.actor

    def _action_distance(self, plain: Tensor, perturbed: Tensor, batch: Any) -> tuple[float, float | None]:
        """How far apart two outputs of the acting network are, and how far they should be if the spec does not say."""
        return (plain - perturbed).square().mean().sqrt().item(), None

    def _adapt_param_noise(self, batch: Any) -> None:
        network, trial = self._acting_network(), Perturbation()
        trial.draw(network, self.param_noise.current_stddev, self._runtime.noise)
        self.policy.set_training_mode(False)
        with torch.no_grad():
            plain = network(batch.observations)
            with trial.applied():
                perturbed = network(batch.observations)
        self.policy.set_training_mode(True)
        self.param_noise.adapt(*self._action_distance(plain, perturbed, batch))


class Explorer:
    """A model's exploration noise for a collector's environments, with walks and perturbed weights of its own."""

    def __init__(self, model: Exploring, n_envs: int, source: bytes | None) -> None:
        self._model, self._perturbation = model, Perturbation()
        self.source, noise = source, model.action_noise
        self._noises = (
            [] if noise is None else VectorizedActionNoise(getattr(noise, "base_noise", noise), n_envs).noises
        )
        if len(members := getattr(noise, "noises", ())) == n_envs:  # which may differ from one another
            self._noises = copy.deepcopy(list(members))

    def weights(self) -> contextlib.AbstractContextManager[None]:
        """Inside this, the policy acts with parameter noise, if the model has any."""
        model = self._model
        if not model.param_noise:
            return contextlib.nullcontext()
        if self._perturbation.is_due:
            self._perturbation.draw(model._acting_network(), model.param_noise.current_stddev, model._runtime.noise)
        return self._perturbation.applied()

    def perturb(self, actions: Any, masks: np.ndarray | None, asking: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The policy's actions with noise on those of `asking`: for the environments, and for the buffer."""
        model, policy = self._model, self._model.policy
        if isinstance(model.action_space, spaces.Box):
            scaled = policy.scale_action(actions)
            if not self._noises:
                return actions, scaled
            for env in asking:
                scaled[env] = np.minimum(np.maximum(scaled[env] + self._noises[env](), -1), 1)
            return policy.to_env_actions(scaled if policy._squash_output else policy.unscale_action(scaled)), scaled
        if model._is_epsilon_greedy and not model.param_noise:
            coin, actions = model._runtime.noise.coin, np.array(actions)
            if wild := [env for env in asking if coin.random() < model.exploration_rate]:
                actions[wild] = model._random_actions(len(wild), None if masks is None else masks[wild])
        return actions, as_stored(model.action_space, actions) if model._has_mixed_actions() else actions

    def end_episodes(self, ended: list[int]) -> None:
        for env in ended if self._noises else ():
            self._noises[env].reset()
        if 0 in ended:
            self._perturbation.is_due = True

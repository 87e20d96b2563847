"""What every policy has, whatever the algorithm: `predict`, and the way from its actions to the environment's."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.masks import checked_masks
from canter.nets.actions import centre_and_radius, clip_to_box, fit_to_space, stretch_of
from canter.nets.distributions import Distribution
from canter.nets.extractors import BaseFeaturesExtractor
from canter.nets.model import BaseModel
from canter.nets.observations import as_batch, refuse_reset_result
from canter.nets.padding import is_padded_size, rows_are_independent, run_padded
from canter.nets.probability import describe, log_likelihood
from canter.replay.tree import leaves_of, map_leaves

_AS_ARRAY = (torch.float32, torch.float64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool)


def masking(masks: Any) -> dict[str, Any]:
    """The keyword that passes masks on, if there are any: an override that was written without it still works."""
    return {} if masks is None else {"action_masks": masks}


class BasePolicy(BaseModel, ABC):
    """A network that chooses actions. A subclass writes `_predict`; the other arguments are `BaseModel`'s.

    :param squash_output: the network's Box actions lie in [-1, 1], to be stretched to the space's bounds.
    """

    features_extractor: BaseFeaturesExtractor
    is_recurrent: ClassVar[bool] = False
    action_limit: float | None = None
    """If set, and outputs are not squashed, Box actions are clipped to this size, which is stretched to the bounds."""
    in_training_step = False
    """Whether a `Collector` is gathering data to learn from, and so samples actions, or is testing."""
    deterministic_eval = True
    """Whether a `Collector` takes the likeliest action outside a training step."""
    _not_state = ("in_training_step",)  # type: ignore[assignment]

    def __init__(self, *args: Any, squash_output: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._squash_output = squash_output

    @property
    def squash_output(self) -> bool:
        return self._squash_output

    @property
    def is_within_training_step(self) -> bool:
        """`in_training_step`, as Tianshou spells it."""
        return self.in_training_step

    @is_within_training_step.setter
    def is_within_training_step(self, value: bool) -> None:
        self.in_training_step = value

    @staticmethod
    def _dummy_schedule(progress_remaining: float) -> float:
        """A learning rate for a policy that will not be trained."""
        return 0.0

    @staticmethod
    def init_weights(module: nn.Module, gain: float = 1) -> None:
        """Give a linear or 2-D convolutional layer orthogonal weights and no bias, unless it is frozen."""
        if isinstance(module, nn.Linear | nn.Conv2d) and module.weight.requires_grad:
            nn.init.orthogonal_(module.weight, gain)  # type: ignore[arg-type]
            if module.bias is not None and module.bias.requires_grad:
                nn.init.zeros_(module.bias)

    @abstractmethod
    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        """The actions for a batch of observation tensors, before clipping or stretching."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for an observation, or a batch of actions for a batch. Safe to call from several threads.

        :param state: a recurrent policy's memory, as the last call returned it. Other policies hand it back.
        :param episode_start: for a recurrent policy, the rows whose memory to clear.
        :param deterministic: take the likeliest action and not a sample.
        :param action_masks: which actions are allowed, for a policy that can honour that.
        :return: actions that the action space contains, and the state.
        """
        self.set_training_mode(False)
        if isinstance(observation, tuple):
            refuse_reset_result(observation, self.observation_space)
        deterministic = bool(deterministic)

        converts = type(self).obs_to_tensor is not _OBS_TO_TENSOR or "obs_to_tensor" in self.__dict__
        if converts:
            batch, vectorized = self.obs_to_tensor(observation)
            rows = len(leaves_of(batch)[0]) if self.is_recurrent else 0
        else:
            batch, rows, vectorized = as_batch(observation, self.observation_space)
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space, rows)
        run: Any = self._predict_converted if converts else self._run_predict
        memory = self._recall(state, episode_start, rows)
        if converts or rows == 1 or is_padded_size(rows) or not self._can_pad(deterministic):
            chosen = run(batch, deterministic, masks, *memory)
        else:
            given = batch, masks, *memory[:1]
            chosen = run_padded(lambda of, *parts: run(of[0], deterministic, *of[1:], *parts), given, rows, memory[1:])
        if memory:
            chosen, state = chosen

        actions = self.to_env_actions(chosen)
        if vectorized:
            return actions, state
        return (actions[0, ...] if type(actions) is np.ndarray else map_leaves(lambda a: a[0, ...], actions)), state

    def initial_state(self, rows: int) -> tuple[Tensor, ...]:
        """The memory of a new episode, each part `[layers, rows, hidden]`. Only a recurrent policy has any parts."""
        return ()

    def _recall(self, state: Any, episode_start: Any, rows: int) -> tuple[Any, ...]:
        """The arguments of `predict` that a recurrent policy's `_predict_step` takes as well, as arrays."""
        return ()

    def choose(
        self,
        obs: Any,
        deterministic: bool = False,
        masks: Tensor | None = None,
        state: tuple[Tensor, ...] = (),
        episode_starts: Tensor | None = None,
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """`predict` on a batch of tensors: the actions before clipping or stretching, and the next state."""
        return self._predict_step(obs, deterministic, masks), state

    def _run_predict(self, *args: Any) -> Any:
        return self._runtime.step("predict", self._predict_step)(*args, device=self.device)

    def _predict_step(self, observation: Any, deterministic: bool, masks: Tensor | None, *memory: Any) -> Any:
        return self._predict(observation, deterministic=deterministic, **masking(masks))

    def _predict_converted(self, converted: Any, *args: Any) -> Any:
        """Act on what a user's `obs_to_tensor` returned, eagerly if that is anything that arrays cannot stand for."""
        device = self.device
        if all(
            type(leaf) is Tensor and leaf.device == device and leaf.layout == torch.strided and leaf.dtype in _AS_ARRAY
            for leaf in leaves_of(converted)
        ):
            return self._run_predict(map_leaves(lambda leaf: leaf.contiguous().numpy(force=True), converted), *args)
        with torch.no_grad():
            results = self._predict_step(converted, *self._as_tensors(args))
        return map_leaves(lambda result: result.numpy(force=True).copy(), results)

    def _as_tensors(self, args: Any) -> Any:
        return map_leaves(lambda x: torch.tensor(x, device=self.device) if isinstance(x, np.ndarray) else x, args)

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        """What `action_probability` reports on, for a batch of tensors."""
        raise ValueError(f"{type(self).__name__} is deterministic, so its actions have no probabilities: use predict.")

    def action_probability(
        self,
        observation: Any,
        actions: Any = None,
        logp: bool = False,
        *,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        action_masks: Any = None,
    ) -> Any:
        """How likely actions are, for an observation or a batch. The keywords are those of `predict`.

        :param actions: one for each observation, as the environment takes them.
        :param logp: give logarithms of probabilities.
        :return: the probability of each of `actions`, or its density if it is continuous, `[batch, 1]`. Without
            them: every option's probability for Discrete, a list of those for MultiDiscrete, each switch's of being
            on for MultiBinary, and the Gaussian's `[mean, standard deviation]`, before any squashing, for Box.
            The result for a single observation has no batch axis.
        """
        self.set_training_mode(False)
        batch, vectorized = self.obs_to_tensor(observation)
        rows = len(leaves_of(batch)[0])
        masks = None if action_masks is None else checked_masks(action_masks, self.action_space, rows)
        with torch.no_grad():
            given = self._as_tensors((masks, *self._recall(state, episode_start, rows)))
            distribution = self.action_distribution(batch, *given)
            if actions is None:
                result = describe(distribution, self.action_space, logp)
            else:
                manner = self.squash_output, self.device, self.action_limit
                result = log_likelihood(distribution, self.action_space, actions, rows, *manner)
                result = result if logp else result.exp()
        return map_leaves(lambda part: part.numpy(force=True)[slice(None) if vectorized else 0].copy(), result)

    def _can_pad(self, deterministic: bool) -> bool:
        """Whether `predict` may add rows to a batch, or split it, without anyone being able to tell."""
        return rows_are_independent(self)

    def to_env_actions(self, actions: np.ndarray) -> Any:
        """A batch of this policy's actions as `VecEnv.step` takes them, each one contained in the action space.

        The argument is never changed, and is itself returned if it needs no work.
        """
        space = self.action_space
        if isinstance(space, spaces.Discrete):
            if actions.ndim == 1 and actions.dtype == space.dtype:
                return actions
        elif isinstance(space, spaces.Box):
            if self.squash_output:
                actions = self.unscale_action(actions.reshape(len(actions), *space.shape))
            elif self.action_limit:
                centre, radius = centre_and_radius(space)
                actions = centre + radius * (actions.reshape(len(actions), *space.shape) / self.action_limit)
            return clip_to_box(actions, space)
        elif self.action_limit and isinstance(space, spaces.Dict | spaces.Tuple):
            offsets, factors = stretch_of(space, self.action_limit)
            actions = offsets + factors * actions
        return fit_to_space(actions, space)

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map Box actions from the space's bounds to [-1, 1]."""
        centre, radius = centre_and_radius(self._box())
        return (action - centre) / np.where(radius > 0, radius, 1)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        """Map Box actions from [-1, 1] to the space's bounds."""
        centre, radius = centre_and_radius(self._box())
        return centre + radius * scaled_action

    def _box(self) -> spaces.Box:
        if not isinstance(self.action_space, spaces.Box):
            raise AssertionError(f"Only Box actions can be scaled, and the action space is {self.action_space}.")
        return self.action_space


_OBS_TO_TENSOR = BaseModel.obs_to_tensor

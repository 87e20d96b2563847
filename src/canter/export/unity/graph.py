"""The tensor operations of a Unity model file, from its inputs to the outputs that are not constants."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal

from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves, nest, with_leaves
from canter.export.agent import Agent
from canter.export.errors import ExportError
from canter.export.unity.contract import MASKS, MEMORY_IN, MEMORY_OUT, actions_name
from canter.export.unity.translation import Sensor, Translation, samples
from canter.nets.actions import centre_and_radius
from canter.nets.distributions import SquashedDiagGaussianDistribution
from canter.nets.distributions.discrete import RULED_OUT
from canter.nets.mlagents import memory_to_state, state_to_memory
from canter.ops.recurrence import State


class _Gaussian(NamedTuple):
    """:param to_unit: maps a sample to [-1, 1]."""

    mean: Tensor
    std: Tensor
    to_unit: Callable[[Tensor], Tensor]


class _Draw(torch.autograd.Function):
    """ONNX's Multinomial takes logits. `torch.multinomial` would reach it through the logarithm of a masked 0."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        return logits.argmax(dim=1, keepdim=True)  # only its shape and type are used

    @staticmethod
    def symbolic(graph: Any, logits: Any) -> Any:
        return graph.op("Multinomial", logits, dtype_i=7, sample_size_i=1)  # 7 is int64


class UnityGraph(nn.Module):
    """Takes `Interface.inputs`, and returns those of `Interface.outputs` that have a batch axis."""

    def __init__(self, translation: Translation, channels_last: bool) -> None:
        super().__init__()
        self.policy = policy = translation.model.policy
        self._interface, self._sensors, self._channels_last = translation.interface, translation.sensors, channels_last
        space = policy.observation_space
        # Unity has no float64.
        floats = {
            path: spaces.Box(-np.inf, np.inf, leaf.shape) for path, leaf in leaves(space) if type(leaf) is spaces.Box
        }
        self._observe = Agent(policy, with_leaves(space, floats), translation.normalization).observe
        self._blank = policy.initial_state(1)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        interface = self._interface
        given = dict(zip(interface.inputs(self._channels_last), inputs))
        raw = [self._read(sensor, values) for sensor, values in zip(self._sensors, inputs)]
        obs = self._observe(nest(self.policy.observation_space, raw))
        state = memory_to_state(given[MEMORY_IN].flatten(1), self._blank) if self._blank else ()
        sampled, likeliest, state = (self._sample if samples(self.policy) else self._choose)(
            obs, given.get(MASKS), state
        )

        results = {MEMORY_OUT: state_to_memory(state).unsqueeze(1)} if state else {}
        for deterministic, kinds in enumerate((sampled, likeliest)):
            for kind, parts in kinds.items():
                if parts:
                    results[actions_name(kind, bool(deterministic))] = torch.cat(parts, dim=1)
        return tuple(results[name] for name in interface.outputs() if name in results)

    def _read(self, sensor: Sensor, values: Tensor) -> Tensor:
        """`Sensor.read`, for tensors."""
        space = sensor.space
        if sensor.choices:
            numbers = torch.cat([part.argmax(1, keepdim=True) for part in values.split(sensor.choices, 1)], dim=1)
            return numbers + torch.tensor(np.ravel(space.start), dtype=torch.int64)
        if len(sensor.shape) != 3:
            values = values if sensor.shape == space.shape else values.reshape(-1, *space.shape)
        elif self._channels_last != sensor.is_moved:
            values = values.permute(0, 3, 1, 2) if self._channels_last else values.permute(0, 2, 3, 1)
        return values * 255 if sensor.is_pixels else values

    def _sample(self, obs: Any, masks: Tensor | None, state: State) -> tuple[Any, Any, State]:
        gaussians, logits, state = self._parameters_of(obs, state)
        sampled = {"continuous": [unit(mean + std * torch.randn_like(mean)) for mean, std, unit in gaussians]}
        likeliest = {"continuous": [unit(mean) for mean, _, unit in gaussians]}
        if masks is not None:
            joined = torch.cat(logits, dim=1) * masks + (1 - masks) * RULED_OUT
            branches = joined.split(list(self._interface.branches), dim=1)
            sampled["discrete"] = [_Draw.apply(branch) for branch in branches]
            likeliest["discrete"] = [branch.argmax(dim=1, keepdim=True) for branch in branches]
        return sampled, likeliest, state

    def _choose(self, obs: Any, masks: Tensor | None, state: State) -> tuple[Any, Any, State]:
        """For a policy with only a best action, which both outputs then give."""
        chosen, state = self.policy.choose(obs, True, None if masks is None else masks > 0.5, state)
        parts: list[Any] = [leaf for _, leaf in leaves(self.policy.action_space)]
        widths = [get_action_dim(leaf) for leaf in parts]
        kinds: dict[str, list[Tensor]] = {"continuous": [], "discrete": []}
        for leaf, values in zip(parts, chosen.reshape(-1, sum(widths)).split(widths, dim=1)):
            if isinstance(leaf, spaces.Box):
                kinds["continuous"].append(self._to_unit(leaf, False, values))
            else:
                kinds["discrete"].append(values.long() - torch.tensor(np.ravel(getattr(leaf, "start", 0))).long())
        return kinds, kinds, state

    def _parameters_of(self, obs: Any, state: State) -> tuple[list[_Gaussian], list[Tensor], State]:
        policy, space = self.policy, self.policy.action_space
        if hasattr(policy, "heads"):
            mean, std, scores, state = policy.heads(obs, state)
            gaussians = [] if mean is None else [_Gaussian(mean, std, policy.squash)]
            return gaussians, [] if scores is None else [scores], state
        if state:
            starts = torch.zeros_like(state[0][0, :, 0], dtype=torch.int64)  # opset 9 compares only integers
            family, state = policy.get_distribution(obs, state, starts)
        else:
            family = policy.action_distribution(obs)
        gaussians, logits = [], []
        for part, (_, leaf) in zip(family.distribution if is_nested(space) else [family], leaves(space)):
            inner = part.distribution
            inner = inner.base_dist if type(inner) is Independent else inner
            if type(inner) is Normal and isinstance(leaf, spaces.Box):
                has_tanh = isinstance(part, SquashedDiagGaussianDistribution) or bool(getattr(part, "bijector", None))
                gaussians.append(_Gaussian(inner.loc, inner.scale, partial(self._to_unit, leaf, has_tanh)))
            else:
                logits += [_logits_of(choice) for choice in (inner if isinstance(inner, list) else [inner])]
        return gaussians, logits, state

    def _to_unit(self, box: spaces.Box, has_tanh: bool, actions: Tensor) -> Tensor:
        policy, actions = self.policy, actions.tanh() if has_tanh else actions
        if not (policy.squash_output and box is policy.action_space):
            if limit := getattr(policy, "action_limit", None):
                actions = actions / limit
            else:
                centre, radius = (values.ravel().astype(np.float32) for values in centre_and_radius(box))
                actions = (actions - torch.tensor(centre)) / torch.tensor(np.where(radius > 0, radius, 1))
        if (is_fixed := (box.low == box.high).ravel()).any():
            actions = actions * torch.tensor(~is_fixed, dtype=torch.float32)
        return actions.clamp(-1, 1)


def _logits_of(choice: Any) -> Tensor:
    if isinstance(choice, Bernoulli):
        return torch.stack([choice.logits * 0, choice.logits], dim=2).flatten(1)
    if isinstance(choice, Categorical):
        return getattr(choice, "_original_logits", choice.logits)
    raise ExportError(
        f"A Unity model samples from Gaussians and from choices among options, and not from {type(choice).__name__}."
    )

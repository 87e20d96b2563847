"""GAIL's discriminator, which tells an expert's steps from the policy's."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.demonstrations import Demonstrations
from canter.nets.mlagents import Encoder, linear, update_normalizers
from canter.nets.mlagents.layers import RunningNormalizer
from canter.nets.preprocessing import encoding_of
from canter.replay.tree import leaves_of, map_leaves, with_leaves
from canter.signals.inputs import ActionCode, network_for, unit_actions
from canter.signals.records import SignalBatch, Statistic
from canter.signals.settings import GAIL

_SLACK = 1e-7
_CODE_SIZE, _INFORMATION_LIMIT, _BETA_RATE = 128, 0.5, 5e-4
_STATISTICS = (
    Statistic("gail_loss", "Losses/GAIL Loss"),
    Statistic("gail_policy_estimate", "Policy/GAIL Policy Estimate"),
    Statistic("gail_expert_estimate", "Policy/GAIL Expert Estimate"),
    Statistic("gail_gradient_penalty", "Policy/GAIL Grad Mag Loss"),
)
_OF_VAIL = (Statistic("gail_kl_loss", "Losses/GAIL KL Loss"), Statistic("gail_beta", "Policy/GAIL Beta"))

Inputs = tuple[Any, Tensor | None]
"""Preprocessed observations and, with `use_actions`, each action's code and whether it ended the episode."""


class Discriminator(nn.Module):
    """:ivar expert: the demonstrations' steps, once it has been given them. They are never saved."""

    _not_state = ("expert",)
    beta: Tensor

    def __init__(self, settings: GAIL, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().__init__()
        self.expert: SignalBatch | None = None
        self.use_vail, self.penalty_weight = settings.use_vail, settings.gradient_penalty
        self.statistics = _STATISTICS + _OF_VAIL * settings.use_vail
        self.code = ActionCode(action_space) if settings.use_actions else None
        self._encoding = encoding_of(observation_space)
        network = network_for(observation_space, settings.network_settings)
        self.encoder = Encoder(observation_space, self.code.size + 1 if self.code else 0, **network)
        if settings.use_vail:
            self.code_mean = linear(self.encoder.features_dim, _CODE_SIZE, gain=0.1)
            self.code_std = nn.Parameter(torch.ones(_CODE_SIZE))
            self.register_buffer("beta", torch.zeros(()))
        self.head = linear(_CODE_SIZE if settings.use_vail else self.encoder.features_dim, 1, gain=0.2, init="xavier")

    def imitate(self, demonstrations: Demonstrations) -> None:
        """The first that it is given also decide how `normalize` scales observations."""
        steps = demonstrations.transitions()
        if not any(isinstance(each, RunningNormalizer) and each.count > 1 for each in self.modules()):
            update_normalizers(self, steps.observations)
        actions = unit_actions(demonstrations.action_space, steps.actions)
        expert = SignalBatch(steps.observations, actions, None, steps.terminations.astype(np.float32))
        device = self.head.weight.device
        self.expert = map_leaves(lambda leaf: None if leaf is None else torch.tensor(leaf, device=device), expert)

    def _draw_expert(self, rows: int) -> SignalBatch:
        expert: Any = self.expert
        count = len(expert.actions)
        chosen = (replay.draw("uniform", (rows,), like=expert.actions) * count).long().clamp(max=count - 1)
        return map_leaves(lambda leaf: None if leaf is None else leaf.index_select(0, chosen), expert)

    def _inputs(self, batch: SignalBatch) -> Inputs:
        observations = self._encoding.apply(batch.observations, True)
        if self.code is None:
            return observations, None
        return observations, torch.cat([self.code(batch.actions), batch.terminated.float().reshape(-1, 1)], 1)

    def _judge(self, inputs: Inputs, noisy: bool = True) -> tuple[Tensor, Tensor]:
        """The probability that each step is the expert's, and the mean of what that was worked out from."""
        hidden = mean = self.encoder(*inputs)
        if self.use_vail:
            hidden = mean = self.code_mean(hidden)
            if noisy:
                hidden = mean + replay.draw("normal", mean.shape, like=mean) * self.code_std
        return self.head(hidden).sigmoid().flatten(), mean

    def reward(self, batch: SignalBatch, strength: Tensor) -> Tensor:
        """-log(1 - D)."""
        return -(1 - self._judge(self._inputs(batch), noisy=False)[0] * (1 - _SLACK)).log() * strength

    def loss(self, batch: SignalBatch) -> tuple[Tensor, list[Tensor]]:
        own, shown = self._inputs(batch), self._inputs(self._draw_expert(len(batch.actions)))
        (of_own, own_mean), (of_shown, shown_mean) = self._judge(own), self._judge(shown)
        error = -((of_shown + _SLACK).log() + (1 - of_own + _SLACK).log()).mean()
        penalty = self.penalty_weight * self._gradient_penalty(own, shown) if self.penalty_weight else error * 0
        statistics = [error, of_own.mean(), of_shown.mean(), penalty]
        if not self.use_vail:
            return error + penalty, statistics
        variance = self.code_std.square()
        information = ((own_mean.square() + shown_mean.square()) / 2 + variance - variance.log() - 1).sum(1).mean()
        excess = information - _INFORMATION_LIMIT
        with torch.no_grad():  # dual ascent: Peng et al. 2019, eq. 7
            beta = torch.where(excess.isfinite(), (self.beta + _BETA_RATE * excess).clamp(min=0), self.beta)
            self.beta.copy_(beta)
        return error + penalty + beta * excess, [*statistics, information, beta]

    def _gradient_penalty(self, own: Inputs, shown: Inputs) -> Tensor:
        """Keeps D's slope along the observations near 1, between the two kinds of step (Gulrajani et al. 2017)."""
        between = [_mixed(*pair).requires_grad_() for pair in zip(leaves_of(own[0]), leaves_of(shown[0]))]
        extra = None if own[1] is None or shown[1] is None else _mixed(own[1], shown[1])
        estimates = self._judge((with_leaves(own[0], between), extra))[0]
        slopes = torch.autograd.grad(estimates.sum(), between, create_graph=True)
        squares = torch.stack([slope.flatten(1).square().sum(1) for slope in slopes]).sum(0)
        return ((squares + _SLACK).sqrt() - 1).square().mean()


def _mixed(own: Tensor, shown: Tensor) -> Tensor:
    share = replay.draw("uniform", own.shape, like=own)
    return share * own + (1 - share) * shown.reshape(own.shape)

"""SAC for actions of several parts: continuous entries, discrete branches, or both.

A critic reads the continuous entries, and values each option of each branch. An action is worth the mean of its
options' values, so an expectation over all the branches is exact, and takes one pass however many there are.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.masks import option_counts
from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves
from canter.nets.actions import centre_and_radius
from canter.nets.critics import ContinuousCritic, of_columns
from canter.nets.distributions import (
    CompositeDistribution,
    DiagGaussianDistribution,
    Distribution,
    SquashedDiagGaussianDistribution,
    make_proba_distribution,
)
from canter.nets.distributions.discrete import RULED_OUT
from canter.nets.policies import BasePolicy
from canter.sac.actors import LOG_STD_MAX, LOG_STD_MIN, BaseActor

_UNIT_GAUSSIAN_ENTROPY = 0.5 * math.log(2 * math.pi * math.e)


class ActionLayout:
    """Where the parts of an action are. A flat action has the leaves of its space side by side.

    :ivar continuous: how many entries all the Boxes have.
    :ivar branches: how many options each discrete choice has.
    :ivar parts: how many entropy coefficients there are: one for the continuous entries, then one for each branch.
    """

    def __init__(self, space: spaces.Space) -> None:
        found: list[Any] = [leaf for _, leaf in leaves(space)]
        if not found or not all(
            isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete) for leaf in found
        ):
            raise ValueError(f"SAC's actions are made of Box, Discrete and MultiDiscrete spaces, unlike {space}.")
        self._is_box = tuple(isinstance(leaf, spaces.Box) for leaf in found)
        self._entries = tuple(get_action_dim(leaf) for leaf in found)
        self.outputs = tuple(int(spaces.flatdim(leaf)) for leaf in found)
        """Of each leaf: a mean for every entry, or a logit for every option."""
        self.continuous = sum(count for count, is_box in zip(self._entries, self._is_box) if is_box)
        self.branches = tuple(option_counts(space))
        self._starts = tuple(int(start) for leaf in found for start in np.ravel(getattr(leaf, "start", ())))
        boxes = [centre_and_radius(leaf) for leaf in found if isinstance(leaf, spaces.Box) and is_nested(space)]
        self._centres = tuple(float(each) for centre, _ in boxes for each in centre.flat)
        self._radii = tuple(float(each) or 1.0 for _, radius in boxes for each in radius.flat)
        self._scales = any(self._centres) or any(radius != 1 for radius in self._radii)
        self.parts = bool(self.continuous) + len(self.branches)

    def _sorted(self, columns: Tensor, widths: tuple[int, ...]) -> list[Any]:
        blocks = columns.split(widths, dim=1) if len(widths) > 1 else [columns]
        kinds = [[block for block, is_box in zip(blocks, self._is_box) if is_box is kind] for kind in (True, False)]
        return [torch.cat(kind, dim=1) if len(kind) > 1 else kind[0] if kind else None for kind in kinds]

    def split_outputs(self, outputs: Tensor) -> list[Any]:
        """The means and the logits. A kind that the space lacks is None."""
        return self._sorted(outputs, self.outputs)

    def split_actions(self, actions: Tensor) -> list[Any]:
        """The continuous entries, in [-1, 1], and the choices. A replay buffer has scaled only a Box that is alone."""
        continuous, choices = self._sorted(actions.reshape(len(actions), -1), self._entries)
        if self._scales:
            continuous = (continuous - continuous.new_tensor(self._centres)) / continuous.new_tensor(self._radii)
        return [continuous, choices]

    def value_of(self, table: Tensor, choices: Tensor | None) -> Tensor:
        """From a critic's outputs, [batch, option], the value of `choices`, [batch, 1]."""
        if choices is None:
            return table
        triples = zip(table.split(self.branches, dim=-1), choices.long().split(1, dim=1), self._starts)
        return torch.cat([of_columns(values, choice - start) for values, choice, start in triples], -1).mean(-1, True)

    def target_entropies(self, given: Tensor | None, share: Tensor, masks: Tensor | None) -> Tensor:
        """[parts], or with masks [batch, parts].

        :param given: for the continuous entries or, where there are none, for each branch.
        :param share: of the log of the number of allowed options, for the branches otherwise.
        """
        if given is not None and not (self.continuous and self.branches):
            return given.expand(self.parts)
        if masks is None:
            targets = [share * math.log(count) for count in self.branches]
        else:
            targets = [share * block.sum(1).clamp_min(1).log() for block in masks.split(self.branches, dim=1)]
        return torch.stack(targets if given is None else [given.expand_as(targets[0]), *targets], dim=-1)


class MixedChoice(NamedTuple):
    """What the actor would do in each state of a batch: one sample of the continuous entries, and every option."""

    actions: Any
    """[batch, continuous], or None."""
    log_prob: Tensor
    """[batch, parts]: of that sample, and then its expectation in each branch."""
    probs: Any
    """[batch, option], or None."""
    log_std: Any
    layout: ActionLayout

    def average(self, table: Tensor) -> Tensor:
        """The policy's expectation of a critic's outputs, [batch, 1]."""
        return table if self.probs is None else (self.probs * table).sum(-1, keepdim=True) / len(self.layout.branches)

    def bonus(self, ent_coef: Tensor) -> Tensor:
        """For entropy, [batch, 1]. The branches' is a mean as their value is, so that each keeps its temperature."""
        terms, count = -ent_coef * self.log_prob, len(self.layout.branches)
        if self.actions is None or count < 2:
            return terms.sum(1, keepdim=True) / max(count, 1)
        return terms[:, :1] + terms[:, 1:].mean(1, keepdim=True)

    def entropy(self) -> Tensor:
        """As ML-Agents logs it: a mean over the Gaussians before tanh, plus a sum over the branches."""
        if self.actions is None:
            return -self.log_prob.sum(1).mean()
        gaussian = self.log_std.mean() + _UNIT_GAUSSIAN_ENTROPY
        return gaussian if self.probs is None else gaussian - self.log_prob[:, 1:].sum(1).mean()


def _squashed_family(space: spaces.Space) -> Distribution:
    def squashed(part: Distribution) -> Distribution:
        return SquashedDiagGaussianDistribution(part.action_dim) if isinstance(part, DiagGaussianDistribution) else part

    family = make_proba_distribution(space)
    if isinstance(family, CompositeDistribution):
        family.parts = [squashed(part) for part in family.parts]
    return squashed(family)


class BaseMixedActor(BasePolicy):
    """The heads of an actor. A subclass writes `_latent`, and calls `_make_heads`."""

    action_limit = 1.0

    def _make_heads(self, width: int) -> None:
        self.layout = ActionLayout(self.action_space)
        self.action_dist: Any = _squashed_family(self.action_space)
        self._gaussian = SquashedDiagGaussianDistribution(self.layout.continuous)
        self.action_net = nn.Linear(width, sum(self.layout.outputs))
        self.log_std = nn.Linear(width, self.layout.continuous) if self.layout.continuous else None

    def _latent(self, obs: Any) -> Tensor:
        raise NotImplementedError

    def _log_std(self, latent: Tensor) -> Any:
        return None if self.log_std is None else self.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX)

    def read_heads(self, latent: Tensor) -> tuple[Any, Any, Any]:
        """The means, the log standard deviations and the logits. What the actions lack is None."""
        means, logits = self.layout.split_outputs(self.action_net(latent))
        return means, self._log_std(latent), logits

    def distribution_at(self, latent: Tensor, masks: Tensor | None) -> Distribution:
        """`action_dist`, holding this batch."""
        spread = [] if self.log_std is None else [self._log_std(latent)]
        self.action_dist.proba_distribution(self.action_net(latent), *spread)
        if masks is not None:
            self.action_dist.apply_masking(masks)
        return self.action_dist

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Tensor | None = None) -> Tensor:
        return self.distribution_at(self._latent(obs), action_masks).get_actions(deterministic)

    def _predict(self, observation: Any, deterministic: bool = False, action_masks: Tensor | None = None) -> Tensor:
        return self(observation, deterministic, action_masks)

    def choice(self, obs: Any, action_masks: Tensor | None = None) -> MixedChoice:
        """Differentiable in the weights."""
        means, log_std, logits = self.read_heads(self._latent(obs))
        actions, probs, terms = None, None, []
        if means is not None:
            actions, log_prob = self._gaussian.log_prob_from_params(means, log_std)
            terms.append(log_prob)
        if logits is not None:
            logits = logits if action_masks is None else logits.masked_fill(~action_masks, RULED_OUT)
            logs = [block.log_softmax(1) for block in logits.split(self.layout.branches, dim=1)]
            chances = [block.exp() for block in logs]
            terms += [(chance * log).sum(1) for chance, log in zip(chances, logs)]
            probs = torch.cat(chances, dim=1)
        return MixedChoice(actions, torch.stack(terms, dim=1), probs, log_std, self.layout)


class MixedActor(BaseActor, BaseMixedActor):
    """A squashed Gaussian for the Boxes of a Tuple or Dict, and a softmax for each discrete choice."""

    _row_wise = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._make_heads(self._latent_dim)


class BaseMixedCritic(nn.Module):
    """The ways to ask such critics. A subclass writes `tables`."""

    layout: ActionLayout

    def tables(self, obs: Any, continuous: Tensor | None) -> list[Tensor]:
        """Each critic's value of every option, [batch, option], or without branches [batch, 1]."""
        raise NotImplementedError

    def forward(self, obs: Any, actions: Tensor) -> Any:
        """A tuple of each critic's values of actions from a replay buffer, [batch, 1]."""
        continuous, choices = self.layout.split_actions(actions)
        return tuple([self.layout.value_of(table, choices) for table in self.tables(obs, continuous)])


class MixedCritic(BaseMixedCritic, ContinuousCritic):
    """MLPs from the features and the continuous entries."""

    _row_wise = True

    def _make_network(self) -> nn.Module:
        self.layout = layout = ActionLayout(self.action_space)
        return self._mlp(self.features_dim + layout.continuous, sum(layout.branches) or 1)

    def tables(self, obs: Any, continuous: Tensor | None) -> list[Tensor]:
        features = self._features(obs)
        inputs = features if continuous is None else torch.cat([features, continuous], dim=1)
        return [network(inputs) for network in self.q_networks]

    def q1_forward(self, obs: Any, actions: Tensor) -> Tensor:
        return self(obs, actions)[0]

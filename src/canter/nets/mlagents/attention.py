"""Reading lists of entities, whose order and number mean nothing, by self-attention (Baker et al. 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from canter.nets.mlagents.layers import linear

WIDTH, HEADS = 128, 4
_PADDING_BELOW = 0.01
"""A row whose squares add up to less is no entity."""


def small_linear(fan_in: int, width: int = WIDTH) -> nn.Linear:
    """Its weights have a variance of 1 / (8 width), however many inputs it has."""
    return linear(fan_in, width, gain=(fan_in / (8 * width)) ** 0.5)


def attend(embedded: Tensor, present: Tensor, layers: Sequence[nn.Module]) -> Tensor:
    """From `[batch, entity, width]` and bool `[batch, entity]`, the mean of what the present make of each other.

    :param layers: those for queries, keys and values, and that which merges the heads.
    """
    *projections, merge = layers
    entities, width = embedded.shape[1], int(embedded.shape[2])  # ONNX export needs a constant width
    tokens = functional.layer_norm(functional.silu(embedded), (width,))

    by_head = (-1, entities, HEADS, width // HEADS)
    query, key, value = [project(tokens).reshape(by_head).transpose(1, 2) for project in projections]
    scores = torch.where(present[:, None, None], query @ key.transpose(2, 3) / width**0.5, -1e6)
    heard = (scores.softmax(dim=3) @ value).transpose(1, 2).reshape(-1, entities, width)
    tokens = functional.layer_norm(tokens + merge(heard), (width,))

    weights = present.to(tokens.dtype).unsqueeze(2)
    return (tokens * weights).sum(dim=1) / weights.sum(dim=1).clamp_min(1)


class EntityAttention(nn.Module):
    """From several lists, each `[batch, entity, size]`, to the mean of what their entities make of each other.

    :param own_size: the width of the agent's other observations, which each entity is read together with. May be 0.
    """

    _row_wise = True

    def __init__(self, shapes: Sequence[tuple[int, ...]], own_size: int) -> None:
        super().__init__()
        self.own = nn.Sequential(small_linear(own_size), nn.SiLU()) if own_size else None
        self.embeddings = nn.ModuleList([small_linear(size) for _, size in shapes])
        # Apart from the embeddings, so that it is worked out once and not for each entity.
        self.contexts = nn.ModuleList([small_linear(WIDTH) for _ in shapes if own_size])
        for context in self.contexts:
            context.register_parameter("bias", None)
        self.query, self.key, self.value, self.merge = (small_linear(WIDTH) for _ in range(4))

    def forward(self, lists: Sequence[Tensor], own: Tensor | None) -> Tensor:
        embedded = [embed(rows) for embed, rows in zip(self.embeddings, lists)]
        if self.own is not None:
            own = self.own(own)
            embedded = [rows + context(own).unsqueeze(1) for rows, context in zip(embedded, self.contexts)]
        present = torch.cat([(rows * rows).sum(dim=2) for rows in lists], dim=1) >= _PADDING_BELOW
        return attend(torch.cat(embedded, dim=1), present, (self.query, self.key, self.value, self.merge))

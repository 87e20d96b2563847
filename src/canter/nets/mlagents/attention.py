"""Reading lists of entities, whose order and number mean nothing, by self-attention (Baker et al. 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from canter.nets.mlagents.layers import linear

WIDTH, _HEADS = 128, 4
_PADDING_BELOW = 0.01
"""A row whose squares add up to less is no entity."""


def _small(fan_in: int, fan_out: int = WIDTH) -> nn.Linear:
    """Its weights have a variance of 1 / (8 WIDTH), however many inputs it has."""
    return linear(fan_in, fan_out, gain=(fan_in / (8 * WIDTH)) ** 0.5)


class EntityAttention(nn.Module):
    """From several lists, each `[batch, entity, size]`, to the mean of what their entities make of each other.

    :param own_size: the width of the agent's other observations, which each entity is read together with. May be 0.
    """

    _row_wise = True

    def __init__(self, shapes: Sequence[tuple[int, ...]], own_size: int) -> None:
        super().__init__()
        self.entities = sum(count for count, _ in shapes)
        self.own = nn.Sequential(_small(own_size), nn.SiLU()) if own_size else None
        self.embeddings = nn.ModuleList([_small(size) for _, size in shapes])
        # Apart from the embeddings, so that it is worked out once and not for each entity.
        self.contexts = nn.ModuleList([_small(WIDTH) for _ in shapes if own_size])
        for context in self.contexts:
            context.register_parameter("bias", None)
        self.query, self.key, self.value, self.merge = (_small(WIDTH) for _ in range(4))

    def forward(self, lists: Sequence[Tensor], own: Tensor | None) -> Tensor:
        embedded = [embed(rows) for embed, rows in zip(self.embeddings, lists)]
        if self.own is not None:
            own = self.own(own)
            embedded = [rows + context(own).unsqueeze(1) for rows, context in zip(embedded, self.contexts)]
        tokens = functional.layer_norm(functional.silu(torch.cat(embedded, dim=1)), (WIDTH,))
        present = torch.cat([(rows * rows).sum(dim=2) for rows in lists], dim=1) >= _PADDING_BELOW

        by_head = (-1, self.entities, _HEADS, WIDTH // _HEADS)
        query, key, value = [f(tokens).reshape(by_head).transpose(1, 2) for f in (self.query, self.key, self.value)]
        scores = torch.where(present[:, None, None], query @ key.transpose(2, 3) / WIDTH**0.5, -1e6)
        heard = (scores.softmax(dim=3) @ value).transpose(1, 2).reshape(-1, self.entities, WIDTH)
        tokens = functional.layer_norm(tokens + self.merge(heard), (WIDTH,))

        weights = present.to(tokens.dtype).unsqueeze(2)
        return (tokens * weights).sum(dim=1) / weights.sum(dim=1).clamp_min(1)

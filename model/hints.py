"""Hints from far back in a row, at a cost that grows only with its length.

Recall is a fixed induction head: it looks up what followed the last n tokens when the row last had them. The topic is
a fixed uniform head: it sums the row so far. Learned attention needs a long run to discover either, and a long window
to use it. Both are read through the head's own rows, and the network learns how far to trust them.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TOPIC_STRIDE = 8  # tokens between updates of the topic
GATE_SCALE = 0.05  # the gates sum over the width, so they would otherwise outrun the plain weights beside them


def successors(codes: Tensor, ids: Tensor) -> Tensor:
    """For each of `codes` [orders, rows, time], the token after its latest earlier occurrence in the row, or -1."""
    ordered, position = codes.sort(stable=True)  # equal codes end up side by side, earliest first
    repeated = ordered == F.pad(ordered, (1, -1), value=-1)
    after_previous = ids.expand_as(codes).gather(-1, F.pad(position + 1, (1, -1)).clamp_max(ids.size(1) - 1))
    return torch.empty_like(codes).scatter_(-1, position, torch.where(repeated, after_previous, -1))


def topics(ids: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """For each TOPIC_STRIDE tokens, the sum of the head's rows for all before them; and which sum each position has.

    The commonest tokens, which a BPE vocabulary numbers first, say little about a topic and are left out.
    """
    before = F.pad(ids, (TOPIC_STRIDE, -ids.size(1) % TOPIC_STRIDE - TOPIC_STRIDE)).view(-1, TOPIC_STRIDE)
    sums = F.embedding_bag(before, head, mode="sum", per_sample_weights=(before > len(head) // 16).to(head.dtype))
    index = torch.arange(before.numel(), device=ids.device).view(len(ids), -1)[:, : ids.size(1)] // TOPIC_STRIDE
    return sums.view(len(ids), -1, head.size(1)).cumsum(1).flatten(0, 1), index


def gather(vectors: Tensor, index: Tensor) -> Tensor:
    """The rows of `vectors` at `index`, and zeros where it is -1."""
    return F.embedding(index.clamp_min(0), vectors) * (index >= 0)[..., None]


class Hint(nn.Module):
    """How far one kind of hint is trusted."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.empty(2))  # into the blocks, and before the head
        self.marker = nn.Parameter(torch.empty(width))  # tells the blocks that there is a hint
        self.gate = nn.Parameter(torch.empty(width))


class Hints(nn.ModuleList):
    """Each hint is a direction in the head's space: an input to the blocks, and a gated vote before the head."""

    def show(self, x: Tensor, hinted: list[Tensor]) -> Tensor:
        for hint, direction in self.paired(hinted):
            x = x + hint.mix[0] * direction + hint.marker * (direction[..., -1:] != 0)
        return x

    def vote(self, x: Tensor, hinted: list[Tensor]) -> Tensor:
        voted = x
        for hint, direction in self.paired(hinted):
            voted = voted + (hint.mix[1] + GATE_SCALE * (x * hint.gate).sum(-1, keepdim=True)) * direction
        return voted

    def paired(self, hinted: list[Tensor]) -> list[tuple[Hint, Tensor]]:
        return [(cast(Hint, hint), direction) for hint, direction in zip(self, hinted, strict=True)]

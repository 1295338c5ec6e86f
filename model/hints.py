"""Fixed lookups that give a short run a head start: recall, the topic and the unigram bias.

Recall is a fixed induction head: it looks up what followed the last n tokens when the row last had them. The topic is
a fixed uniform head: it sums the row so far. Learned attention needs a long run to discover either, and a long window
to use it. Both are read through the head's own rows, and the network learns how far to trust them.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import ModelConfig
from .kernels.rotary import rms
from .ngrams import HASH_MODULUS

BIAS_INPUT = 2.0  # what the head's first column is multiplied by, under `unigram_bias`
TOPIC_STRIDE = 8  # tokens between updates of the topic
GATE_SCALE = 0.05  # the gates sum over the width, so they would otherwise outrun the plain weights beside them


def successors(hashes: Tensor, ids: Tensor) -> Tensor:
    """For each of `hashes` [orders, rows, time], the token after its latest earlier occurrence in the row, or -1."""
    ordered, position = hashes.sort(stable=True)  # equal hashes end up side by side, earliest first
    repeated = ordered == F.pad(ordered, (1, -1), value=-1)
    after_previous = ids.expand_as(hashes).gather(-1, F.pad(position + 1, (1, -1)).clamp_max(ids.size(1) - 1))
    return torch.empty_like(hashes).scatter_(-1, position, torch.where(repeated, after_previous, -1))


def topics(ids: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """For each TOPIC_STRIDE tokens, the sum of the head's rows for all before them; and which sum each position has.

    The commonest tokens, which a BPE vocabulary numbers first, say little about a topic and are left out.
    """
    before = F.pad(ids, (TOPIC_STRIDE, -ids.size(1) % TOPIC_STRIDE - TOPIC_STRIDE)).view(-1, TOPIC_STRIDE)
    sums = F.embedding_bag(before, head, mode="sum", per_sample_weights=(before > len(head) // 16).to(head.dtype))
    index = torch.arange(before.numel(), device=ids.device).view(len(ids), -1)[:, : ids.size(1)] // TOPIC_STRIDE
    return sums.view(len(ids), -1, head.size(1)).cumsum(1).flatten(0, 1), index


class Hint(nn.Module):
    """How far one kind of hint is trusted."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Parameter(torch.full((2,), 0.1))  # into the blocks, and before the head
        self.marker = nn.Parameter(torch.zeros(width))  # tells the blocks that there is a hint
        self.gate = nn.Parameter(torch.zeros(width))


class Hints(nn.ModuleList):
    """Each hint is a direction in the head's space: an input to the blocks, and a gated term before the head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(Hint(config.width) for _ in range(config.recall + config.topic))
        self.config = config

    def find(
        self, ids: Tensor, hashes: list[Tensor], documents: Tensor, head: Tensor, start: int
    ) -> list[tuple[Tensor, Tensor]]:
        """For each hint, some vectors, and which one each position from `start` on reads, or -1."""
        head, found = head.detach(), []  # hints read the head, but do not train it
        if self.config.recall:
            keys = torch.stack(hashes[: self.config.recall]) + documents.long() * HASH_MODULUS
            found += [(head, tokens) for tokens in successors(keys, ids)]
        if self.config.topic:
            found.append(topics(ids, head))
        return [(vectors, index[:, start:]) for vectors, index in found]

    def directions(self, found: list[tuple[Tensor, Tensor]], dtype: torch.dtype) -> list[Tensor]:
        rows = (F.embedding(index.clamp_min(0), vectors) * (index >= 0)[..., None] for vectors, index in found)
        return [rms(self.set_bias_channel(x, 0)).to(dtype) for x in rows]

    def add_to_input(self, x: Tensor, directions: list[Tensor]) -> Tensor:
        for hint, direction in zip(cast(list[Hint], self), directions, strict=True):
            x = x + hint.mix[0] * direction + hint.marker * (direction[..., -1:] != 0)
        return x

    def add_to_output(self, x: Tensor, directions: list[Tensor]) -> Tensor:
        out = x
        for hint, direction in zip(cast(list[Hint], self), directions, strict=True):
            out = out + (hint.mix[1] + GATE_SCALE * (x * hint.gate).sum(-1, keepdim=True)) * direction
        return self.set_bias_channel(out.to(x.dtype), BIAS_INPUT)

    def set_bias_channel(self, x: Tensor, value: float) -> Tensor:
        """Under `unigram_bias`, the first channel of the head's space is the bias and nothing else."""
        return x.masked_fill(torch.arange(x.size(-1), device=x.device) == 0, value) if self.config.unigram_bias else x


@torch.no_grad()
def set_unigram_bias(head: Tensor, counts: Tensor) -> None:
    """Start from token frequencies, which an optimizer that bounds each step takes long to reach."""
    logits = (counts + 0.25).log()
    head[: len(counts), 0] = (logits - logits.mean()) / BIAS_INPUT

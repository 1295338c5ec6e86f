"""A learned copy pointer, from pull request 379 of modded-nanogpt: the next token may be copied from the document.

One QK-normed head looks from the final hidden state at the earlier positions of its document, and at a learned sink.
With p_copy(y) its attention on the positions that hold token y, and s its attention on the sink,

    p(y) = (1 − α(1 − s))·p_head(y) + α·p_copy(y),    α = exp(gate) / (exp(gate) + Z)

where Z is the head's partition sum, so that the gate is one more logit in its softmax. This sums to 1 over y.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import KVCache
from .config import Cap
from .kernels.cross_entropy import softcap
from .kernels.rotary import rms
from .layers import Linear, normal, scalars

BLOCK = 512  # queries that share a stretch of keys
GATE_SCALE = 0.2  # a head's row would move at about this share of a vector's learning rate
LEAST = 1e-30  # attention below this counts as none


class Pointer(nn.Module):
    """`x` is what the head reads, [rows, time, width]. `ids`, `targets` and `documents` are [rows, time].

    A position sees the `window` positions before it, as far as they have its number in `documents`.
    """

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        self.size = size
        self.qk = Linear(2, size, width, bias=False, std=width**-0.5)
        self.sink, self.gain, self.gate = normal(size, std=size**-0.5), scalars(1.0), normal(width, std=0)

    def forward(self, x: Tensor, ids: Tensor, targets: Tensor, documents: Tensor, window: int) -> Tensor:
        """[rows, time, 3] for `head_loss`: the gate before any softcap, log s, and log p_copy(target).

        Each block of queries meets only the band of keys that it can see, so memory goes as time × window.
        """
        time, (q, k, gate, sink) = x.size(1), self.project(x)
        block, before = band(time, window)

        def blocks(values: Tensor, earlier: int = 0) -> Tensor:
            """[rows, time, ...] to [rows, blocks, ..., earlier + block]. The padding is -1, which is no document."""
            padded = F.pad(values, (0, 0) * (values.ndim - 2) + (earlier, -time % block), value=-1)
            return padded.unfold(1, earlier + block, block)

        same = blocks(documents)[..., None] == blocks(documents, before)[..., None, :]
        weights, log_sink = attention(blocks(q).mT @ blocks(k, before), blocks(sink), same, window)
        copied = (weights * (blocks(targets)[..., None] == blocks(ids, before)[..., None, :])).sum(-1)
        return torch.stack([gate, *(t.flatten(1)[:, :time] for t in (log_sink, log_or_none(copied)))], -1)

    def distribution(
        self, logits: Tensor, cap: Cap, x: Tensor, ids: Tensor, documents: Tensor, window: int, cache: KVCache | None
    ) -> Tensor:
        """log p [rows, n, vocabulary] at the last n positions, from the head's `logits` there, softcapped at `cap`.

        `x` leaves out the positions that `cache` holds.
        """
        n, (q, k, gate, sink) = logits.size(1), self.project(x)
        if cache is not None:
            k = cache.pointer_keys = k if cache.pointer_keys is None else torch.cat([cache.pointer_keys, k], 1)
        same = documents[:, -n:, None] == documents[:, None]
        weights, log_sink = attention(q[:, -n:] @ k.mT, sink[:, -n:], same, window)
        copied = torch.zeros_like(logits).scatter_add(-1, ids[:, None].expand_as(weights), weights)
        odds = (softcap(gate[:, -n:], cap)[0] - logits.logsumexp(-1))[..., None]
        return sources(logits.log_softmax(-1), odds, log_sink[..., None], log_or_none(copied)).logsumexp(0)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Scaled queries, keys, the gate and the sink's score."""
        q, k = rms(self.qk(x).unflatten(-1, (2, -1))).unbind(-2)
        q = q.to(self.gain.dtype) * (self.gain * self.size**-0.5)
        return q.to(x.dtype), k, GATE_SCALE * (x * self.gate).sum(-1), (q * self.sink).sum(-1)

    def flops_per_token(self, context: int, window: int) -> int:
        """Of the scores, forward and backward. The whole band is multiplied, whatever the documents."""
        return 6 * self.size * sum(band(context, window))

    def bytes_per_token(self, context: int, window: int) -> int:
        return 16 * (sum(band(context, window)) + self.size)


def band(time: int, window: int) -> tuple[int, int]:
    """The queries in a block, and the keys before the block that they need."""
    block = min(BLOCK, time, window)
    return block, min(window, (time - 1) // block * block)


def attention(scores: Tensor, sink: Tensor, same: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """The softmax over `scores` [..., queries, keys] and the sink, and log s. The queries are the last of the keys."""
    position = torch.arange(scores.size(-1), device=scores.device)
    gap = position[-scores.size(-2) :, None] - position
    scores = torch.where(same & (gap > 0) & (gap <= window), scores.to(sink.dtype), -torch.inf)
    top = scores.amax(-1).maximum(sink).detach()
    terms = (scores - top[..., None]).exp()
    total = terms.sum(-1) + (sink - top).exp()
    return terms / total[..., None], sink - top - total.log()


def log_or_none(mass: Tensor) -> Tensor:
    """The log, with a gradient of 0 where it is -∞."""
    return torch.where(mass > LEAST, mass.clamp_min(LEAST).log(), -torch.inf)


def sources(log_head: Tensor, odds: Tensor, log_sink: Tensor, log_copy: Tensor) -> Tensor:
    """The logs of p's three terms, stacked: (1 − α)·p_head, α·s·p_head and α·p_copy, for α = sigmoid(`odds`)."""
    log_alpha = F.logsigmoid(odds)
    return torch.stack([log_alpha - odds + log_head, log_alpha + log_sink + log_head, log_alpha + log_copy])


def mixed_loss(losses: Tensor, target_logits: Tensor, log_sum: Tensor, copies: Tensor, cap: Cap) -> tuple[Tensor, ...]:
    """−log p(target); and its derivatives in the head's own `losses`, in α's `log_sum` = log Z, and in `copies`.

    Under a sampled softmax Z is an unbiased estimate, and `losses` are not −log p_head. The head then still learns
    from `losses`, weighted by its share of the target, since it is their best predictor that is the true one.
    """
    gate, log_sink, log_copy = copies.unbind(-1)
    gate, slope = softcap(gate, cap)
    log_head, odds = target_logits - log_sum, gate - log_sum
    terms = sources(log_head, odds, log_sink, log_copy)
    log_p = terms.logsumexp(0)
    direct, returned, copied = (terms - log_p).exp()
    share, odds_grad = direct + returned, odds.sigmoid() - returned - copied
    grads = torch.stack([odds_grad * slope, -returned, -copied], -1)
    return share * (losses + log_head) - log_p, share, -odds_grad, grads

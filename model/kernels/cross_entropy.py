"""The one pass over a chunk of logits that softcapped cross-entropy needs, forward and backward together.

For logits z [..., rows, columns] and offsets [..., columns], let y = cap(z) + offsets, and leave out each row's column
`skip` (its target, which the caller scores itself). Both versions return, for each row,

    shift    the maximum of y, or 0 under a softcap, which already keeps exp(y) in range
    total    Σ exp(y - shift)
    derivatives   exp(y - shift) · cap′(z), the derivative of `total` in z, in z's dtype

Nothing is divided by the total here. The caller folds that into the far smaller matrices on either side, so capped
logits are read once. The Triton version writes the derivatives over z.
"""

import math

import torch
from torch import Tensor

from ..config import Cap, Sigmoid

CACHED = 2**18  # logits that an uncompiled CPU takes at once, so that its many passes over them stay in the cache


def softcap(z: Tensor, cap: Cap) -> tuple[Tensor, Tensor]:
    """The capped logits, and their derivatives."""
    if isinstance(cap, Sigmoid):
        share = ((z + cap.shift) / cap.width).sigmoid()
        return cap.height * share, cap.height / cap.width * share * (1 - share)
    if not cap:
        return z, torch.ones_like(z)
    ratio = cap * (z * z + cap * cap).rsqrt()
    return z * ratio, ratio * ratio * ratio


def sum_exp(z: Tensor, offsets: Tensor, skip: Tensor, cap: Cap) -> tuple[Tensor, Tensor, Tensor]:
    fused, rows = torch.compiler.is_compiling(), max(1, CACHED // offsets.numel())
    if z.is_cpu and not fused and z.size(-2) > rows:
        pieces = zip(z.split(rows, -2), skip.split(rows, -1), strict=True)
        shifts, totals, derivatives = zip(*(sum_exp(part, offsets, at, cap) for part, at in pieces), strict=True)
        return torch.cat(shifts, -1), torch.cat(totals, -1), torch.cat(derivatives, -2)

    wide = z.to(offsets.dtype)
    y, derivative = softcap(wide, cap) if cap else (wide, None)
    y = y + offsets[..., None, :]
    shift = torch.zeros_like(y[..., 0]) if cap else y.amax(-1)
    # On an AMD CPU, PyTorch's exp2 is four times as fast as its exp.
    terms, skip = (y if cap else y.sub_(shift[..., None])).mul_(math.log2(math.e)).exp2_(), skip[..., None]
    if fused:  # a mask is free inside a fused pass, and the slowest pass of all on its own
        terms = torch.where(torch.arange(z.size(-1), dtype=skip.dtype, device=z.device) != skip, terms, 0.0)
    else:
        terms.scatter_reduce_(-1, skip.clamp_min(0).long(), (skip < 0).to(terms.dtype), "prod")
    return shift, terms.sum(-1), (terms if derivative is None else terms * derivative).to(z.dtype)


def sum_exp_alone(z: Tensor, offsets: Tensor, skip: Tensor, cap: Cap) -> tuple[Tensor, Tensor, Tensor]:
    """For scoring fp32 logits [rows, columns] uncompiled, in half the passes. It writes over z, with no derivatives."""
    rows, shifts, totals = max(1, CACHED // len(offsets)) if z.is_cpu else len(z), [], []
    for y, at in zip(z.split(rows), skip.clamp_min(0).long()[:, None].split(rows), strict=True):
        y = (softcap(y, cap)[0] if cap else y).add_(offsets).scatter_(1, at, -torch.inf)
        shifts.append(y.amax(1, keepdim=True))
        totals.append(torch.add(shifts[-1] * -math.log2(math.e), y, alpha=math.log2(math.e), out=y).exp2_().sum(1))
    return torch.cat(shifts)[:, 0], torch.cat(totals), z

"""The one pass over a chunk of logits that softcapped cross-entropy needs, forward and backward together.

For logits z [..., rows, columns] and offsets [..., columns], let y = cap(z) + offsets, and leave out each row's column
`skip` (its target, which the caller scores itself). Both versions return, for each row,

    shift    the maximum of y, or 0 under a softcap, which already keeps exp(y) in range
    total    Σ exp(y - shift)
    slopes   exp(y - shift) · cap′(z), the derivative of `total` in z, in z's dtype

Nothing is divided by the total here. The caller folds that into the far smaller matrices on either side, so capped
logits are read once. The Triton version writes the slopes over z.
"""

import torch
from torch import Tensor


def softcap(z: Tensor, cap: float) -> tuple[Tensor, Tensor]:
    """c·z/√(z² + c²) and its derivative; the identity when c is 0."""
    if not cap:
        return z, torch.ones_like(z)
    ratio = cap * (z * z + cap * cap).rsqrt()
    return z * ratio, ratio * ratio * ratio


def exponentiate(z: Tensor, offsets: Tensor, skip: Tensor, cap: float) -> tuple[Tensor, Tensor, Tensor]:
    y, slope = softcap(z.to(offsets.dtype), cap)
    y = y + offsets[..., None, :]
    shift = torch.zeros_like(y[..., 0]) if cap else y.amax(-1)
    kept = torch.arange(z.size(-1), dtype=skip.dtype, device=z.device) != skip[..., None]
    terms = torch.where(kept, (y if cap else y - shift[..., None]).exp(), 0.0)
    return shift, terms.sum(-1), (terms * slope).to(z.dtype)

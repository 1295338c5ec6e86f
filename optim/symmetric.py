"""Batched matrix products whose result is known to be symmetric."""

import torch
from torch import Tensor


def symmetric_product(
    left: Tensor, right: Tensor, add: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """beta·add + alpha·left @ right, for stacks [batch, n, k] and [batch, k, n]."""
    if add is None:
        return torch.bmm(left, right)
    return torch.baddbmm(add, left, right, alpha=alpha, beta=beta)


def gram(x: Tensor, side: int) -> Tensor:
    """X Xᵀ for side 0, the rows; Xᵀ X for side 1, the columns."""
    return symmetric_product(x.mT, x) if side else symmetric_product(x, x.mT)

"""The head's logits as an FP8 product, through PyTorch's own kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16  # of both sides of the weight

Projection = Callable[[Tensor], Tensor]


def projection(weight: Tensor) -> Projection:
    """The function x ↦ x·weightᵀ. This is the twin."""
    return lambda x: x @ weight.mT


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in FP8, and the scale that restores it. The scale follows x's largest entry, and never visits the host."""
    scale = (torch.linalg.vector_norm(x, torch.inf) / torch.finfo(FP8).max).clamp_min(1e-20)
    return (x / scale).to(FP8), scale.float()


def fp8_projection(weight: Tensor) -> Projection:
    """The same in FP8, with the weight rounded once for all calls. A sampled softmax's stack stays as it is."""
    if weight.ndim > 2 or any(side % ALIGNMENT for side in weight.shape):
        return projection(weight)
    narrow_weight, weight_scale = quantise(weight)

    def project(x: Tensor) -> Tensor:
        narrow, scale = quantise(x)
        return torch._scaled_mm(narrow, narrow_weight.T, scale, weight_scale, out_dtype=x.dtype, use_fast_accum=True)

    return project

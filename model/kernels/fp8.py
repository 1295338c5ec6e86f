"""Matrix products in FP8, through PyTorch's own kernel. Each tensor has one scale, which is found on the device."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2  # gradients need the range more than the third bit
ALIGNMENT = 16  # of both sides of a product's second operand

Projection = Callable[[Tensor], Tensor]


def quantise(x: Tensor, dtype: torch.dtype = E4M3) -> tuple[Tensor, Tensor]:
    """x in FP8, and the scale that restores it, which follows x's largest entry."""
    scale = (torch.linalg.vector_norm(x, torch.inf).float() / torch.finfo(dtype).max).clamp_min(1e-20)
    return (x.float() / scale).to(dtype), scale


# An operator of our own, because torch 2.11 cannot trace `scaled_mm`.
@torch.library.custom_op("gpt_speedrun::fp8_product", mutates_args=())
def product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """a·bᵀ, both stored by rows. `fast` accumulates in less than fp32, which gradients do not bear."""
    whole = F.ScalingType.TensorWise
    a, b = a.contiguous(), b.contiguous()
    return F.scaled_mm(a, b.T, a_scale, whole, b_scale, whole, output_dtype=dtype, use_fast_accum=fast)


product.register_fake(lambda a, a_scale, b, b_scale, dtype, fast: a.new_empty(len(a), len(b), dtype=dtype))


def projection(weight: Tensor) -> Projection:
    """The function x ↦ x·weightᵀ. This is the head's twin."""
    return lambda x: x @ weight.mT


def fp8_projection(weight: Tensor) -> Projection:
    """The same in FP8, with the weight rounded once for all calls. A sampled softmax's stack stays as it is."""
    if weight.ndim > 2 or any(side % ALIGNMENT for side in weight.shape):
        return projection(weight)
    quantised, scale = quantise(weight)
    return lambda x: product(*quantise(x), quantised, scale, x.dtype, True)


class Product(torch.autograd.Function):
    """x·weightᵀ and both of its gradients as FP8 products. Only the FP8 copies are kept for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        operands = *quantise(x), *quantise(weight)
        ctx.save_for_backward(*operands)
        return product(*operands, x.dtype, True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight, weight_scale = ctx.saved_tensors
        quantised, scale = quantise(grad, E5M2)
        # The transposes are copied here, where the compiler can fuse them with the rounding.
        x_grad = product(quantised, scale, weight.T.contiguous(), weight_scale, grad.dtype, False)
        return x_grad, product(quantised.T.contiguous(), scale, x.T.contiguous(), x_scale, grad.dtype, False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, which is its twin, for a weight whose sides are multiples of ALIGNMENT."""
    tokens = x.flatten(0, -2)
    if extra := -len(tokens) % ALIGNMENT:  # the weight's gradient sums over the tokens
        out = Product.apply(F.pad(tokens, (0, 0, 0, extra)), weight)[:-extra]
    else:
        out = Product.apply(tokens, weight)
    return (out if bias is None else out + bias).unflatten(0, x.shape[:-1])

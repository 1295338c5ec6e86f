"""QK-norm and rotary in one pass, forward and backward. The twin is `rotary.norm_rotate`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .rotary import RMS_EPSILON

PAIRS = 1024  # channel pairs that one program turns


@triton.jit
def rotary_kernel(  # type: ignore[no-untyped-def]
    x,
    angles,
    grad,  # of the result, for the backward pass; None for the forward pass
    out,
    vectors,
    time,
    token_stride,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    # A vector is one head of one token.
    vector = tl.program_id(0) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside, token = (vector < vectors) & (pair < HALF), vector // HEADS
    source = token.to(tl.int64) * token_stride + vector % HEADS * (2 * HALF) + pair
    place = vector.to(tl.int64) * (2 * HALF) + pair

    u = tl.load(x + source, inside, 0.0).to(tl.float32)
    v = tl.load(x + source + HALF, inside, 0.0).to(tl.float32)
    cos = tl.load(angles + token % time * HALF + pair, inside, 0.0)
    sin = tl.load(angles + (time + token % time) * HALF + pair, inside, 0.0)
    scale = tl.rsqrt(tl.sum(u * u + v * v, 1) / (2 * HALF) + EPSILON)[:, None]
    u, v = u * scale, v * scale
    if grad is None:
        first, second = u * cos + v * sin, v * cos - u * sin
    else:  # turn the gradient back, then take out its part along the vector, to which the norm is blind
        a = tl.load(grad + place, inside, 0.0).to(tl.float32)
        b = tl.load(grad + place + HALF, inside, 0.0).to(tl.float32)
        a, b = a * cos - b * sin, b * cos + a * sin
        along = (tl.sum(a * u + b * v, 1) / (2 * HALF))[:, None]
        first, second = (a - u * along) * scale, (b - v * along) * scale
    tl.store(out + place, first.to(out.dtype.element_ty), inside)
    tl.store(out + place + HALF, second.to(out.dtype.element_ty), inside)


def launch(x: Tensor, angles: Tensor, grad: Tensor | None) -> Tensor:
    rows, time, heads, size = x.shape
    tokens = x.reshape(rows * time, heads * size)  # queries and keys are read where the QKV product left them
    tokens = tokens if tokens.stride(1) == 1 else tokens.contiguous()
    out, vectors, block_half = x.new_empty(x.shape), rows * time * heads, triton.next_power_of_2(size // 2)
    block_vectors = max(1, PAIRS // block_half)
    with torch.cuda.device_of(x):
        rotary_kernel[(triton.cdiv(vectors, block_vectors),)](
            *(tokens, angles.contiguous(), grad, out, vectors, time, tokens.stride(0)),
            *(heads, size // 2, RMS_EPSILON, block_vectors, block_half),
            num_warps=4,
            enable_fp_fusion=True,
        )
    return out


@torch.library.custom_op("gpt_speedrun::norm_rotate", mutates_args=())
def norm_rotate(x: Tensor, angles: Tensor) -> Tensor:
    return launch(x, angles, None)


@torch.library.custom_op("gpt_speedrun::norm_rotate_backward", mutates_args=())
def norm_rotate_backward(x: Tensor, angles: Tensor, grad: Tensor) -> Tensor:
    return launch(x, angles, grad.contiguous())


def save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return norm_rotate_backward(*ctx.saved_tensors, grad), None


norm_rotate.register_fake(lambda x, angles: x.new_empty(x.shape))
norm_rotate_backward.register_fake(lambda x, angles, grad: x.new_empty(x.shape))
norm_rotate.register_autograd(backward, setup_context=save)

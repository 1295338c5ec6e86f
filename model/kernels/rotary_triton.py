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
    qkv,
    angles,
    q,  # forward: where the result goes; backward: its gradient. And the same for k
    k,
    v,  # the values' gradient, or None for the forward pass
    qkv_grad,
    vectors,
    time,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK_VECTORS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    # A vector is one head of one token.
    vector = tl.program_id(0) * BLOCK_VECTORS + tl.arange(0, BLOCK_VECTORS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    inside, token, width = (vector < vectors) & (pair < HALF), vector // HEADS, HEADS * 2 * HALF
    packed = token.to(tl.int64) * (3 * width) + vector % HEADS * (2 * HALF) + pair
    place = vector.to(tl.int64) * (2 * HALF) + pair
    cos = tl.load(angles + token % time * HALF + pair, inside, 0.0)
    sin = tl.load(angles + (time + token % time) * HALF + pair, inside, 0.0)

    for part in tl.static_range(2):
        own = (k if part else q) + place
        x = tl.load(qkv + packed, inside, 0.0).to(tl.float32)
        y = tl.load(qkv + packed + HALF, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + EPSILON)[:, None]
        x, y = x * scale, y * scale
        if v is None:
            out, first, second = own, x * cos + y * sin, y * cos - x * sin
        else:  # turn the gradient back, then take out its part along the vector, to which the norm is blind
            a, b = tl.load(own, inside, 0.0).to(tl.float32), tl.load(own + HALF, inside, 0.0).to(tl.float32)
            a, b = a * cos - b * sin, b * cos + a * sin
            along = (tl.sum(a * x + b * y, 1) / (2 * HALF))[:, None]
            out, first, second = qkv_grad + packed, (a - x * along) * scale, (b - y * along) * scale
        tl.store(out, first.to(qkv.dtype.element_ty), inside)
        tl.store(out + HALF, second.to(qkv.dtype.element_ty), inside)
        packed += width
    if v is not None:
        tl.store(qkv_grad + packed, tl.load(v + place, inside), inside)
        tl.store(qkv_grad + packed + HALF, tl.load(v + place + HALF, inside), inside)


def launch(qkv: Tensor, angles: Tensor, *others: Tensor | None) -> None:
    rows, time, _, heads, size = qkv.shape
    vectors, block_half = rows * time * heads, triton.next_power_of_2(size // 2)
    block_vectors = max(1, PAIRS // block_half)
    with torch.cuda.device_of(qkv):
        rotary_kernel[(triton.cdiv(vectors, block_vectors),)](
            *(qkv.contiguous(), angles.contiguous(), *others, vectors, time),
            *(heads, size // 2, RMS_EPSILON, block_vectors, block_half),
            num_warps=4,
            enable_fp_fusion=True,
        )


def empty_queries_and_keys(qkv: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    shape = qkv[:, :, 0].shape
    return qkv.new_empty(shape), qkv.new_empty(shape)


@torch.library.custom_op("gpt_speedrun::norm_rotate", mutates_args=())
def forward(qkv: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    q, k = empty_queries_and_keys(qkv, angles)
    launch(qkv, angles, q, k, None, None)
    return q, k


@torch.library.custom_op("gpt_speedrun::norm_rotate_backward", mutates_args=())
def backward(qkv: Tensor, angles: Tensor, grads: list[Tensor]) -> Tensor:
    qkv_grad = qkv.new_empty(qkv.shape)
    launch(qkv, angles, *(grad.contiguous() for grad in grads), qkv_grad)
    return qkv_grad


forward.register_fake(empty_queries_and_keys)
backward.register_fake(lambda qkv, angles, grads: qkv.new_empty(qkv.shape))


class NormRotate(torch.autograd.Function):
    """The values pass through, so that the three gradients are written side by side and need no joining."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(qkv, angles)
        return *forward(qkv, angles), qkv[:, :, 2]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return backward(*ctx.saved_tensors, list(grads)), None


def norm_rotate(qkv: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
    return NormRotate.apply(qkv, angles)

"""Linear + ReLU² as one kernel, forward and backward. The twin is `mlp.relu2_mlp`.

The forward pass stores only h = relu(x·upᵀ)². The backward pass multiplies by its slope, 2√h, at the end of the
product grad·down. Neither the pre-activation nor the gradient of h ever reaches memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

# LARGE is Hopper's. It needs more shared memory than an RTX 4090 has, and spills registers on Blackwell.
LARGE = {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": 256, "BLOCK_INNER": 64, "num_warps": 8, "num_stages": 3}
SMALL = {"BLOCK_ROWS": 128, "BLOCK_COLUMNS": 128, "BLOCK_INNER": 64, "num_warps": 8, "num_stages": 3}
FP32 = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "BLOCK_INNER": 32, "num_warps": 8, "num_stages": 2}


@triton.jit
def mlp_kernel(  # type: ignore[no-untyped-def]
    x,  # [rows, INNER]
    weight,  # forward: [COLUMNS, INNER]; backward: [INNER, COLUMNS]
    bias,  # or None
    hidden,  # h, for the backward pass; None for the forward pass
    out,
    rows,
    COLUMNS: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    # Neighbouring programs share their rows of x, and the whole weight stays in the L2 cache.
    across = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    first_row = tl.program_id(0) // across * BLOCK_ROWS
    row, step = tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK_INNER)
    column = tl.program_id(0) % across * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row_inside, column_inside = first_row + row < rows, column < COLUMNS
    x += first_row.to(tl.int64) * INNER  # 64-bit, as a batch of h can pass 2³¹ elements; offsets in a tile cannot

    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, INNER, BLOCK_INNER):
        inner = start + step
        places = column * INNER + inner[:, None] if hidden is None else inner[:, None] * COLUMNS + column
        a = tl.load(x + row * INNER + inner[None, :], row_inside & (inner[None, :] < INNER), 0.0)
        b = tl.load(weight + places, column_inside & (inner[:, None] < INNER), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")

    corner, place, inside = first_row.to(tl.int64) * COLUMNS, row * COLUMNS + column, row_inside & column_inside
    if hidden is None:
        if bias is not None:
            total += tl.load(bias + column, column_inside, 0.0).to(tl.float32)
        total = tl.where(total < 0, 0.0, total * total)  # keeps a NaN, which a maximum would hide
    else:
        total *= 2 * tl.sqrt(tl.load(hidden + corner + place, inside, 0.0).to(tl.float32))
    tl.store(out + corner + place, total.to(out.dtype.element_ty), inside)


def tile_for(dtype: torch.dtype, generation: int) -> dict[str, int]:
    return FP32 if dtype == torch.float32 else LARGE if generation == 9 else SMALL


def launch(x: Tensor, weight: Tensor, bias: Tensor | None, hidden: Tensor | None) -> Tensor:
    (rows, inner), columns = x.shape, weight.size(0 if hidden is None else 1)
    tile = tile_for(x.dtype, torch.cuda.get_device_capability(x.device)[0] if x.is_cuda else 0)
    out = x.new_empty(rows, columns)
    programs = triton.cdiv(rows, tile["BLOCK_ROWS"]) * triton.cdiv(columns, tile["BLOCK_COLUMNS"])
    tensors = [None if tensor is None else tensor.contiguous() for tensor in (x, weight, bias, hidden)]
    with torch.cuda.device_of(x):
        mlp_kernel[(programs,)](*tensors, out, rows, columns, inner, **tile, enable_fp_fusion=True)
    return out


@torch.library.custom_op("gpt_speedrun::relu2_mlp", mutates_args=())
def forward(
    x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    hidden = launch(x, up, up_bias, None)
    return F.linear(hidden, down, down_bias), hidden


@torch.library.custom_op("gpt_speedrun::relu2_backward", mutates_args=())
def relu2_backward(grad: Tensor, down: Tensor, hidden: Tensor) -> Tensor:
    return launch(grad, down, None, hidden)


def save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    (x, up, _, down, _), hidden = inputs, output[1]
    ctx.mark_non_differentiable(hidden)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, up, down, hidden)


def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    x, up, down, hidden = ctx.saved_tensors
    inner = relu2_backward(grad, down, hidden)
    up_bias, down_bias = (g.sum(0) if ctx.needs_input_grad[i] else None for i, g in ((2, inner), (4, grad)))
    return inner @ up, inner.T @ x, up_bias, grad.T @ hidden, down_bias


forward.register_fake(lambda x, up, _, down, __: (x.new_empty(len(x), len(down)), x.new_empty(len(x), len(up))))
relu2_backward.register_fake(lambda grad, down, hidden: hidden.new_empty(hidden.shape))
forward.register_autograd(backward, setup_context=save)


def relu2_mlp(x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None) -> Tensor:
    return forward(x.flatten(0, -2), up, up_bias, down, down_bias)[0].unflatten(0, x.shape[:-1])

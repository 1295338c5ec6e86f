"""A Triton kernel for batched products with a symmetric result, such as X Xᵀ and bA + cA².

It computes the tiles on and above the diagonal and stores each twice, which saves nearly half of the work.
Its twin is `products.torch_symmetric_product`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Three stages of two 128 × 64 half-precision tiles take 96 KiB of shared memory, and an RTX 4090 has 99.
TILE = {"BLOCK": 128, "BLOCK_INNER": 64, "num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}


@triton.jit
def symmetric_kernel(  # type: ignore[no-untyped-def]
    left,
    right,
    add,  # or None
    out,
    size,
    left_batch,
    left_row,
    left_inner,
    right_batch,
    right_inner,
    right_column,
    alpha,
    beta,
    INNER: tl.constexpr,  # Triton 3.6's interpreter fails on a loop whose bound is not a constant
    BLOCK: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    tiles = tl.cdiv(size, BLOCK)
    matrix = (tl.program_id(0) // (tiles * tiles)).to(tl.int64)
    tile_row, tile_column = tl.program_id(0) // tiles % tiles, tl.program_id(0) % tiles
    if tile_column < tile_row:
        return
    # Offsets are 64-bit before they meet a stride: a large stack has more than 2³¹ elements.
    rows = (tile_row * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    columns = (tile_column * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    left += matrix * left_batch + rows * left_row
    right += matrix * right_batch + columns * right_column

    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, INNER, BLOCK_INNER):
        steps = (start + tl.arange(0, BLOCK_INNER)).to(tl.int64)
        a = tl.load(left + steps[None, :] * left_inner, (rows < size) & (steps[None, :] < INNER), 0.0)
        b = tl.load(right + steps[:, None] * right_inner, (steps[:, None] < INNER) & (columns < size), 0.0)
        total = tl.dot(a, b, total)

    inside, first = (rows < size) & (columns < size), matrix * size * size
    if add is not None:
        total = alpha * total + beta * tl.load(add + first + rows * size + columns, inside, 0.0).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + first + rows * size + columns, result, inside)
    if tile_column > tile_row:
        tl.store(out + first + columns * size + rows, result, inside)


@torch.library.custom_op("gpt_speedrun::symmetric_product", mutates_args=())
def triton_symmetric_product(
    left: Tensor, right: Tensor, add: Tensor | None, alpha: float, beta: float, dtype: torch.dtype
) -> Tensor:
    batch, size, inner = left.shape
    out = left.new_empty(batch, size, size, dtype=dtype)
    grid = (batch * triton.cdiv(size, TILE["BLOCK"]) ** 2,)
    add = None if add is None else add.contiguous()
    with torch.cuda.device_of(left):
        symmetric_kernel[grid](left, right, add, out, size, *left.stride(), *right.stride(), alpha, beta, inner, **TILE)
    return out


@triton_symmetric_product.register_fake
def _(left: Tensor, right: Tensor, add: Tensor | None, alpha: float, beta: float, dtype: torch.dtype) -> Tensor:
    return left.new_empty(*left.shape[:2], left.size(1), dtype=dtype)

"""The loss's pass over a chunk of logits, written back in place. The twin is `cross_entropy.sum_exp`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..config import Cap, Sigmoid

TILE = {"BLOCK": 2048, "num_warps": 8, "enable_fp_fusion": True}  # one 16-byte load of bf16 for each thread


@triton.jit
def loss_kernel(  # type: ignore[no-untyped-def]
    z,
    offsets,
    skip,
    shifts,
    totals,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
    SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)  # the grid is rows by groups
    offsets += tl.program_id(1) * COLUMNS
    z += row.to(tl.int64) * COLUMNS  # 32 bits overflow at 42,691 rows of GPT-2's logits
    lane, skipped = tl.arange(0, BLOCK), tl.load(skip + row)

    shift = 0.0
    if CAP == 0:
        highest = tl.full((BLOCK,), float("-inf"), tl.float32)
        for start in range(0, COLUMNS, BLOCK):
            column = start + lane
            y = tl.load(z + column, column < COLUMNS, 0.0).to(tl.float32)
            highest = tl.maximum(highest, y + tl.load(offsets + column, column < COLUMNS, float("-inf")))
        shift = tl.max(highest, 0)

    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + lane
        y = tl.load(z + column, column < COLUMNS, 0.0).to(tl.float32)
        if WIDTH == 0:
            ratio = 1.0 if CAP == 0 else CAP * tl.rsqrt(y * y + CAP * CAP)
            y, slope = y * ratio, ratio * ratio * ratio
        else:
            share = tl.sigmoid((y + SHIFT) * (1 / WIDTH))
            y, slope = CAP * share, CAP / WIDTH * share * (1 - share)
        y += tl.load(offsets + column, column < COLUMNS, float("-inf"))
        term = tl.where(column == skipped, 0.0, tl.exp(y - shift))
        total += term
        tl.store(z + column, (term * slope).to(z.dtype.element_ty), column < COLUMNS)
    tl.store(shifts + row, shift)
    tl.store(totals + row, tl.sum(total, 0))


@torch.library.custom_op("gpt_speedrun::sum_exp_", mutates_args=("z",))
def sum_exp_(z: Tensor, offsets: Tensor, skip: Tensor, cap: float, shift: float, width: float) -> tuple[Tensor, Tensor]:
    """With a `width`, the softcap is a `Sigmoid`."""
    rows, columns = z.shape[-2:]
    grid = rows, offsets.numel() // columns
    shifts, totals = offsets.new_empty(skip.shape), offsets.new_empty(skip.shape)
    with torch.cuda.device_of(z):
        loss_kernel[grid](z, offsets, skip, shifts, totals, columns, cap, shift, width, **TILE)
    return shifts, totals


sum_exp_.register_fake(lambda z, offsets, skip, *_: (offsets.new_empty(skip.shape), offsets.new_empty(skip.shape)))


def sum_exp(z: Tensor, offsets: Tensor, skip: Tensor, cap: Cap) -> tuple[Tensor, Tensor, Tensor]:
    z, shape = z.contiguous(), cap if isinstance(cap, Sigmoid) else (cap, 0.0, 0.0)
    shifts, totals = sum_exp_(z, offsets.contiguous(), skip.contiguous(), *shape)
    return shifts, totals, z

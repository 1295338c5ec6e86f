"""Batched matrix products, each by the fastest route that the device has. Stacks are [batch, rows, columns]."""

import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

# Multiply-adds in one matrix product from which a detour pays for its overhead on a CPU.
ONEDNN_FROM, BANDS_FROM = 2**23, 2**28
BAND = 256  # rows


@cache
def _blas_is_narrow() -> bool:
    """MKL uses only AVX2 on AMD chips. Where they have AVX-512, oneDNN multiplies fp32 twice as fast."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in name and wide and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def product(left: Tensor, right: Tensor, add: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """left @ right, or with `add`, beta·add + alpha·left @ right."""
    (batch, rows, inner), columns = left.shape, right.shape[2]
    if left.dtype == torch.float32 and left.is_cpu and rows * inner * columns >= ONEDNN_FROM and _blas_is_narrow():
        out = _onednn_product(left, right)
        return out if add is None else out.mul_(alpha).add_(add, alpha=beta)
    if batch > 1 or rows < BAND:
        return torch.bmm(left, right) if add is None else torch.baddbmm(add, left, right, alpha=alpha, beta=beta)
    # The batched forms would copy a band of one matrix.
    if add is None:
        return torch.mm(left[0], right[0])[None]
    return torch.addmm(add[0], left[0], right[0], alpha=alpha, beta=beta)[None]


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """torch.bmm never gives fp32 to oneDNN, but a linear layer does."""
    # The weight must have no gaps, or oneDNN falls back on a loop that is hundreds of times slower.
    weights = right.mT.contiguous() if right.stride(1) == 1 else right.contiguous().mT
    linear = torch.ops.mkldnn._linear_pointwise
    parts = [linear(x, weight, None, "none", [], "") for x, weight in zip(left.contiguous(), weights, strict=True)]
    return torch.stack(parts) if len(parts) > 1 else parts[0][None]


def gram(x: Tensor, side: int, dtype: torch.dtype | None = None) -> Tensor:
    """X Xᵀ for side 0, the rows; Xᵀ X for side 1, the columns."""
    return symmetric_product(x.mT, x, dtype=dtype) if side else symmetric_product(x, x.mT, dtype=dtype)


def symmetric_product(
    left: Tensor,
    right: Tensor,
    add: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """left @ right, or beta·add + alpha·left @ right, when that is known to be symmetric: one triangle is enough.

    With a `dtype` wider than that of the operands, the result is never rounded to theirs.
    """
    twin = left.is_cpu or left.dtype.itemsize > 2
    return (torch_symmetric_product if twin else _on_gpu)(left, right, add, alpha, beta, dtype or left.dtype)


def torch_symmetric_product(
    left: Tensor, right: Tensor, add: Tensor | None, alpha: float, beta: float, dtype: torch.dtype
) -> Tensor:
    """The kernel's twin. A large product on a CPU is done in bands, each from the diagonal to the right edge."""
    if left.is_cpu and dtype != left.dtype and add is None:
        # A CPU's half-precision product sums in fp32, then rounds. A second one returns what the rounding lost.
        rounded = product(left, right)
        return rounded.to(dtype).add_(product(left, right, rounded, beta=-1.0))
    left, right = left.to(dtype), right.to(dtype)
    batch, size, inner = left.shape
    if not left.is_cpu or size < 2 * BAND or size * size * inner < BANDS_FROM:
        return product(left, right, add, alpha, beta)
    out = left.new_empty(batch, size, size)
    height = BAND * math.ceil(size / (6 * BAND))
    for top in range(0, size, height):
        rows = slice(top, top + height)
        band = product(left[:, rows], right[:, :, top:], None if add is None else add[:, rows, top:], alpha, beta)
        out[:, rows, top:] = band
        out[:, top + height :, rows] = band[:, :, height:].mT
    return out


_on_gpu: Callable[..., Tensor] = torch_symmetric_product  # for half precision


def choose_kernel(choose: Callable[..., str], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> None:
    """Take up the Triton kernel if it wins `choose`'s trial: one Newton-Schulz iteration's products, at this shape."""
    global _on_gpu

    def load(name: str) -> Callable[..., Tensor]:
        if name == "torch":
            return torch_symmetric_product
        return import_module(".symmetric_kernel", __package__).triton_symmetric_product  # Triton may be absent

    def run(name: str) -> list[Tensor]:
        square = load(name)(x, x.mT, None, 1.0, 1.0, dtype)
        return [square, load(name)(square, square, square, 0.5, -1.5, dtype)]

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).div_(shape[-1] ** 0.5).to(device, dtype)
    runs = {name: partial(run, name) for name in ("torch", "triton")}
    _on_gpu = load(choose("symmetric_product", runs, shapes=(shape, str(dtype)), tolerance=0.02))

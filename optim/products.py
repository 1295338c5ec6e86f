"""Batched matrix products, each by the fastest route that the device has. Stacks are [batch, rows, columns]."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

# Multiply-adds in one matrix product from which a detour pays for its overhead on a CPU.
ONEDNN_FROM, HALVES_FROM = 2**23, 2**28


@cache
def _blas_is_narrow() -> bool:
    """MKL uses only AVX2 on AMD chips. Where they have AVX-512, oneDNN multiplies fp32 twice as fast."""
    name = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "AMD" in name and wide and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right."""
    (batch, rows, inner), columns = left.shape, right.shape[2]
    if left.dtype != torch.float32 or not left.is_cpu or rows * inner * columns < ONEDNN_FROM or not _blas_is_narrow():
        return torch.bmm(left, right) if batch > 1 else torch.mm(left[0], right[0])[None]
    # torch.bmm never gives fp32 to oneDNN, but these layers do, and each takes one layout of `left` with no copy.
    if left.stride(2) != 1:
        signal, kernel = right.reshape(1, -1, columns), left.mT.reshape(-1, rows, 1)
        return F.conv_transpose1d(signal, kernel, groups=batch).view(batch, rows, columns)
    # The weight must have no gaps, or oneDNN falls back on a loop that is a thousand times slower.
    weights = right.mT.contiguous() if right.stride(1) == 1 else right.contiguous().mT
    linear = torch.ops.mkldnn._linear_pointwise
    parts = [linear(x, weight, None, "none", [], "") for x, weight in zip(left, weights, strict=True)]
    return torch.stack(parts) if batch > 1 else parts[0][None]


def gram(x: Tensor, side: int) -> Tensor:
    """X Xᵀ for side 0, the rows; Xᵀ X for side 1, the columns."""
    return symmetric_product(x.mT, x) if side else symmetric_product(x, x.mT)


def symmetric_product(
    left: Tensor, right: Tensor, add: Tensor | None = None, *, alpha: float = 1.0, beta: float = 1.0
) -> Tensor:
    """left @ right, or beta·add + alpha·left @ right, when that is known to be symmetric: one triangle is enough."""
    if left.is_cuda and left.dtype.itemsize == 2 and kernel_fault(left.device, left.dtype) is None:
        from .symmetric_kernel import triton_symmetric_product

        return triton_symmetric_product(left, right, add, alpha, beta)
    return torch_symmetric_product(left, right, add, alpha, beta)


BLOCKS = 3
def torch_symmetric_product(left: Tensor, right: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    """The kernel's twin. A large product on a CPU is done in bands, each from the diagonal to the right edge."""
    batch, size, inner = left.shape
    if not left.is_cpu or size * size * inner < HALVES_FROM or size < 512:
        return _affine(left, right, add, alpha, beta)
    out = left.new_empty(batch, size, size)
    height = -(-size // (BLOCKS*64)) * 64
    for top in range(0, size, height):
        rows = slice(top, top + height)
        band = _affine(left[:, rows], right[:, :, top:], None if add is None else add[:, rows, top:], alpha, beta)
        out[:, rows, top:] = band
        out[:, top + height :, rows] = band[:, :, height:].mT
    return out


def _affine(left: Tensor, right: Tensor, add: Tensor | None, alpha: float, beta: float) -> Tensor:
    if add is None:
        return product(left, right)
    if left.is_cpu and left.dtype == torch.float32 and left.shape[1] > 128:
        return product(left, right).mul_(alpha).add_(add, alpha=beta)
    return torch.baddbmm(add, left, right, alpha=alpha, beta=beta)


@cache
def kernel_fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Runs the Triton kernel once beside its twin. Returns why it cannot be used there, or None if it can."""
    x = torch.randn(2, 200, 328, generator=torch.Generator().manual_seed(0)).div_(18).to(device, dtype)
    square = torch.bmm(x, x.mT)
    try:
        from .symmetric_kernel import triton_symmetric_product

        for case in (x, x.mT, None, 1.0, 1.0), (x.mT, x, None, 1.0, 1.0), (square, square, square, 0.5, -1.5):
            got, wanted = triton_symmetric_product(*case).float(), torch_symmetric_product(*case).float()
            if not (got - wanted).abs().max() <= 0.02 * wanted.abs().max():
                return "it disagrees with PyTorch"
    except Exception as error:  # no Triton, no compiler, too little shared memory: each has its own class
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None

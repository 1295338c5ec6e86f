"""Newton-Schulz iterations: the polar factor of a matrix, and the inverse square root of a Gram matrix.

An iteration (a, b, c) maps each singular value s of X to as + bs³ + cs⁵, by X ← (aI + bR + cR²) X with R = X Xᵀ.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .products import gram, product, symmetric_product

Triple = tuple[float, float, float]

# The last triple of each set repeats.
COEFFICIENTS: dict[str, list[Triple]] = {
    # Amsel et al., https://arxiv.org/abs/2505.16932, as tuned for five iterations in modded-nanogpt.
    "polar_express": [
        (8.156554524902461, -22.48329292557795, 15.878769915207462),
        (4.042929935166739, -2.808917465908714, 0.5000178451051316),
        (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
        (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
        (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
        (1.875, -1.25, 0.375),
    ],
    "original": [(3.4445, -4.7750, 2.0315)],
    "track3": [(2.0, -1.5, 0.5)],
}
# The steep polynomials diverge just above the range that they were fitted to, where rounding could put a singular
# value. So X is divided by the first of these margins at the start, and by the second after a Gram pair in bf16.
MARGINS = {"polar_express": (1.02, 1.1), "original": (1.0, 1.05), "track3": (1.0, 1.0)}


def triples(coefficients: str, iterations: int) -> list[Triple]:
    table = COEFFICIENTS[coefficients]
    return [table[min(index, len(table) - 1)] for index in range(iterations)]


def gram_norm(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """√‖X Xᵀ‖ for each matrix: a closer bound on its largest singular value than ‖X‖. The product is in `dtype`."""
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    unit = (x / norm.clamp_min(1e-20)).to(dtype or x.dtype)  # or the fourth powers would leave the range of fp32
    square = gram(unit, int(x.shape[1] > x.shape[2]))
    return norm * torch.linalg.vector_norm(square.to(x.dtype), dim=(1, 2), keepdim=True).sqrt()


def orthogonalize(
    x: Tensor,
    coefficients: str = "polar_express",
    iterations: int = 5,
    dtype: torch.dtype | None = None,
    prescale: str = "frobenius",
) -> Tensor:
    """Moves the singular values of each matrix of the stack `x` towards 1, working in `dtype`. `x` is not changed."""
    margin, pair_margin = MARGINS[coefficients]
    norm = gram_norm(x, dtype) if prescale == "gram" else torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    x = (x / norm.mul_(margin).clamp_min_(1e-20)).to(dtype or x.dtype)
    side = int(x.shape[1] > x.shape[2])
    # On a long matrix it pays to compose iterations on the small Gram matrix, and multiply X once. Rounding errors
    # compound there: in bf16 more than two at a time can diverge, and so can a pair with the first, the steepest.
    short, long = sorted(x.shape[1:])
    paired = short >= 32 and long > 2.5 * short
    steps = triples(coefficients, iterations)
    while steps:
        count = 2 if paired and 2 <= len(steps) < iterations else 1
        now, steps = steps[:count], steps[count:]
        r = gram(x, side)
        if count == 1:
            a, b, c = now[0]
            z = symmetric_product(r, r, r, c, b)
            x = product(*((x, z) if side else (z, x)), x, beta=a)
        else:
            q = _multiplier(r, now)
            if steps and q.dtype.itemsize == 2:
                q /= pair_margin
            x = product(x, q) if side else product(q, x)
    return x


def inverse_root(k: Tensor, iterations: int) -> Tensor:
    """K^(−½) for a stack of positive definite K. Six iterations reach eigenvalues of 1e-6 of its norm, within 3%."""
    scale = torch.linalg.vector_norm(k, dim=(1, 2), keepdim=True).mul_(MARGINS["polar_express"][0] ** 2)
    return _multiplier(k / scale.clamp_min_(1e-30), triples("polar_express", iterations)).mul_(scale.rsqrt_())


def _multiplier(r: Tensor, steps: Sequence[Triple]) -> Tensor:
    """The Q for which Q X is the result of these iterations, from R = X Xᵀ alone.

    Each factor aI + Z is applied as aM + ZM, since adding a to Z's diagonal would round it once more.
    """
    a, b, c = steps[0]
    z = symmetric_product(r, r, r, c, b)
    q = z.add(torch.eye(z.size(1), dtype=z.dtype, device=z.device), alpha=a)
    for triple in steps[1:]:
        r = symmetric_product(r, z, r, beta=a)
        r = symmetric_product(z, r, r, beta=a)
        a, b, c = triple
        z = symmetric_product(r, r, r, c, b)
        q = symmetric_product(z, q, q, beta=a)
    return q

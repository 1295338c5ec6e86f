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
# Polar Express diverges just above 1, where rounding could put the largest singular value.
MARGINS = {"polar_express": 1.02, "original": 1.0, "track3": 1.0}


def triples(coefficients: str, iterations: int) -> list[Triple]:
    table = COEFFICIENTS[coefficients]
    return [table[min(index, len(table) - 1)] for index in range(iterations)]


def orthogonalize(
    x: Tensor, coefficients: str = "polar_express", iterations: int = 5, dtype: torch.dtype | None = None
) -> Tensor:
    """Moves the singular values of each matrix of the stack `x` towards 1, working in `dtype`. `x` is not changed."""
    norm = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
    x = (x / norm.mul_(MARGINS[coefficients]).clamp_min_(1e-20)).to(dtype or x.dtype)
    short, long = sorted(x.shape[1:])
    side = int(x.shape[1] > x.shape[2])
    steps = triples(coefficients, iterations)
    # Iterating on the small Gram matrix pays from an aspect of 1.5. Its rounding errors grow with each iteration,
    # fastest in the first two, so it is formed afresh after those and then after every third.
    starts = [0, *range(2, iterations, 3)] if long > 1.5 * short else list(range(iterations))
    for start, end in zip(starts, [*starts[1:], iterations], strict=True):
        q = _multiplier(gram(x, side), steps[start:end])
        x = product(x, q) if side else product(q, x)
    return x


def inverse_root(k: Tensor, iterations: int) -> Tensor:
    """K^(−½) for a stack of positive definite K. Seven iterations reach eigenvalues down to 1e-6 of its norm."""
    scale = torch.linalg.vector_norm(k, dim=(1, 2), keepdim=True).mul_(MARGINS["polar_express"] ** 2).clamp_min_(1e-30)
    return _multiplier(k / scale, triples("polar_express", iterations)).mul_(scale.rsqrt_())


def _multiplier(r: Tensor, steps: Sequence[Triple]) -> Tensor:
    """The Q for which Q X is the result of these iterations, from R = X Xᵀ alone."""
    q = p = _polynomial(r, steps[0])
    for triple in steps[1:]:
        r = symmetric_product(symmetric_product(p, r), p)
        p = _polynomial(r, triple)
        q = symmetric_product(q, p)
    return q


def _polynomial(r: Tensor, triple: Triple) -> Tensor:
    a, b, c = triple
    p = symmetric_product(r, r, r, alpha=c, beta=b)
    p.diagonal(dim1=1, dim2=2).add_(a)
    return p

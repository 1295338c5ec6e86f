"""The covariance factors L = avg(GGᵀ) and R = avg(GᵀG) that SOAP and Shampoo share, and their eigenbases.

Side 0 is a matrix's rows, with the factor L; side 1 is its columns, with R.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import Group, State, zeros
from .products import gram, product
from .stacked import Stack, StackedOptimizer, matrix_shape

SIDES = ("left", "right")


class FactoredOptimizer(StackedOptimizer):
    """Keeps a factor for each preconditioned side, and a matrix derived from it that is refreshed now and then."""

    # Refreshes that failed, after which the previous matrix stayed in use. A tensor once there has been a refresh.
    failures: Any = 0

    def factor_state(self, param: Tensor, group: Group, derived: str) -> State:
        """A zero factor, and the identity as its `derived` matrix, for each side that is preconditioned."""
        shape = matrix_shape(param)
        sides = [side for side in (0, 1) if param.ndim >= 2 and shape[side] <= group["max_side"]]
        if group.get("one_sided") and len(sides) == 2:
            sides = [int(shape[1] <= shape[0])]  # a square matrix keeps its input side
        state = {}
        for side in sides:
            factor = zeros(param, *param.shape[:-2], shape[side], shape[side])
            state[f"{SIDES[side]}_factor"] = factor
            state[f"{SIDES[side]}_{derived}"] = identity = factor.new_zeros(factor.shape)
            identity.diagonal(dim1=-2, dim2=-1).fill_(1)
        return state

    def accumulate(self, group: Group, stack: Stack, grads: list[Tensor]) -> Tensor:
        """Adds the gradients to the factors, and returns them stacked."""
        beta2 = group["betas"][1] if "betas" in group else group["beta2"]
        beta = beta2 if group["factor_beta"] is None else group["factor_beta"]
        grad = stack.join(grads)
        rounded = grad.to(product_dtype(group, stack))
        # A factor that is rounded to bf16 has negative eigenvalues, which can cancel the shift that Cholesky-QR needs.
        unrounded = stack.dtype if group.get("refresh") == "cholesky" else None
        for side, factor in by_side(stack.state, "factor").items():
            factor.lerp_(gram(rounded, side, unrounded).to(factor.dtype), 1 - beta)
        return grad

    def due(self, group: Group, stack: Stack, step: int) -> list[dict[str, Tensor]]:
        """Views of the state of the matrices that refresh on this step.

        A staggered parameter's turn follows from its place in the group, whichever others have gradients.
        """
        every = interval(group, group["refresh_every"], step)
        if not group["stagger"]:
            return [] if step % every else [stack.state]
        turns = {id(param) for param in group["params"][step % every :: every]}
        owns = [state for param, state in zip(stack.params, stack.states, strict=True) if id(param) in turns]
        return [{key: state[key].view(-1, *state[key].shape[-2:]) for key in stack.state} for state in owns]

    def refresh_basis(self, state: Mapping[str, Tensor], side: int, method: str, variance: Tensor) -> None:
        """A new basis for one side. The second moment `variance` follows the order of its columns."""
        factor, old = state[f"{SIDES[side]}_factor"], state[f"{SIDES[side]}_basis"]
        if method == "eigh":
            old.copy_(self.checked(eigen(factor)[1], old)[0])
            return
        basis, order = power_step(factor, old, method)
        basis, good = self.checked(basis, old)
        old.copy_(basis)
        order = torch.where(good[:, 0], order, torch.arange(order.shape[1], device=order.device))
        variance.copy_(reordered(variance, order, side))

    def checked(self, new: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
        """`new` for the matrices where it is finite, else `old`; and which those are, as [matrices, 1, 1]."""
        good = new.sum((1, 2), keepdim=True).isfinite()
        self.failures = self.failures + (~good).sum()
        return torch.where(good, new, old), good


def product_dtype(group: Group, stack: Stack) -> torch.dtype:
    """Of the products that make the factors and rotate by their bases."""
    return stack.dtype if group.get("exact") else group["dtype"] or stack.dtype


def interval(group: Group, every: int, step: int) -> int:
    """Steps between refreshes. The factors change fastest at first, and start at zero if the model's outputs do."""
    return min(every, 2 ** max(0, step.bit_length() - 3)) if group["refresh_ramp"] else every


def by_side(state: Mapping[str, Tensor], kind: str) -> dict[int, Tensor]:
    return {side: state[key] for side, name in enumerate(SIDES) if (key := f"{name}_{kind}") in state}


def sandwich(x: Tensor, matrices: Mapping[int, Tensor], *, transpose: bool = False) -> Tensor:
    """A X Bᵀ, or Aᵀ X B with `transpose`, where a side that is missing is the identity."""
    if 0 in matrices:
        x = product(matrices[0].mT if transpose else matrices[0], x)
    if 1 in matrices:
        x = product(x, matrices[1] if transpose else matrices[1].mT)
    return x


def normalized(factor: Tensor) -> Tensor:
    """The factor over its largest entry, so that no solver meets a huge, tiny or non-finite number."""
    top = factor.diagonal(dim1=1, dim2=2).amax(1).clamp_min(torch.finfo(factor.dtype).tiny)
    return (factor / top[:, None, None]).nan_to_num_(0.0, 0.0, 0.0)


def eigen(factor: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, largest first and up to a common scale, and eigenvectors as columns. NaN if the solver fails."""
    shifted = normalized(factor)
    shift = 8 * torch.finfo(factor.dtype).eps  # eigh can fail to converge on a matrix that is mostly exact zeros
    shifted.diagonal(dim1=1, dim2=2).add_(shift)
    try:
        values, vectors = torch.linalg.eigh(shifted)
    except torch.linalg.LinAlgError:
        return torch.full_like(factor[:, 0], torch.nan), torch.full_like(factor, torch.nan)
    return values.flip(1).sub_(shift).clamp_min_(0), vectors.flip(2)


def power_step(factor: Tensor, basis: Tensor, method: str = "power") -> tuple[Tensor, Tensor]:
    """One step of orthogonal iteration: the new basis, NaN on failure, and the old column behind each new one.

    The factor is shifted a little, so that a direction that no gradient has had stays put.
    """
    factor = normalized(factor)
    image = product(factor, basis)
    order = (basis * image).sum(1).argsort(dim=1, descending=True, stable=True)
    shift = 8 * torch.finfo(factor.dtype).eps
    if method == "cholesky":  # as a share of the factor's norm, it also bounds the image's condition number
        norm = torch.linalg.vector_norm(factor, dim=(1, 2), keepdim=True).clamp_min_(1)
        return cholesky_qr(reordered(image.addcmul_(basis, norm, value=max(shift, 1e-6)), order, 1)), order
    columns = reordered(image.add_(basis, alpha=shift).mT, order, 0).mT  # in the layout that LAPACK works in
    try:  # QR, without building the R
        return torch.linalg.householder_product(*torch.geqrf(columns)), order
    except torch.linalg.LinAlgError:
        return torch.full_like(basis, torch.nan), order


def cholesky_qr(x: Tensor) -> Tensor:
    """The Q of X = QR as X R⁻¹, where RᵀR = XᵀX, in float64 on unit columns. A GPU batches it, and no host waits.

    Its error is 1e-16 times the square of X's condition number. From about 1e7 on, the solver may still report
    success, so Q is tried on a vector, and is NaN unless QᵀQ gives that back.
    """
    unit = x.double()
    unit = unit / torch.linalg.vector_norm(unit, dim=1, keepdim=True)
    lower, failed = torch.linalg.cholesky_ex(gram(unit, 1))
    q = torch.linalg.solve_triangular(lower.mT, unit, upper=True, left=False)
    error = (q.sum(2)[:, None] @ q - 1).abs().amax((1, 2))
    return torch.where(((failed == 0) & (error < 1e-2))[:, None, None], q.to(x.dtype), torch.nan)


def reordered(x: Tensor, order: Tensor, side: int) -> Tensor:
    """Each matrix's rows, or columns, in its own `order`."""
    return x.gather(1 + side, order.unsqueeze(2 - side).expand_as(x))

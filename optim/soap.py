"""SOAP: Adam in the eigenbasis of Shampoo's factors."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State, zeros
from .factors import SIDES, FactoredOptimizer, by_side, product_dtype, sandwich
from .newton_schulz import orthogonalize
from .stacked import Stack, matrix_shape


class SOAP(FactoredOptimizer):
    """Vyas et al., https://arxiv.org/abs/2409.11321. The defaults and the order of updates are its authors'.

        G′ = Q_Lᵀ G Q_R
        M ← β₁M + (1 − β₁)G′,  V ← β₂V + (1 − β₂)G′²
        W ← (1 − ηλ)(W − η √(1 − β₂ᵗ)/(1 − β₁ᵗ) Q_L [M / (√V + ε)] Q_Rᵀ)
        L ← βL + (1 − β)GGᵀ,  R ← βR + (1 − β)GᵀG

    The first call only finds Q_L and Q_R, the eigenvectors of L and R, and moves no weight. They are refreshed
    every `refresh_every` steps. With `stacked`, a 3-D parameter is several matrices, and a vector gets plain Adam.
    The products with G run in `dtype`, by default the precision of the state.
    """

    dimensions = (0, 1, 2, 3)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.003,
        *,
        betas: tuple[float, float] = (0.95, 0.95),
        factor_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        refresh_every: int = 10,
        refresh: str = "power",
        refresh_ramp: bool = False,
        stagger: bool = False,
        one_sided: bool = False,
        max_side: int = 10_000,
        factorized: bool = False,
        orthogonalize: bool = False,
        stacked: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "factor_beta": factor_beta,
            "eps": eps,
            "weight_decay": weight_decay,
            "refresh_every": refresh_every,
            "refresh": refresh,
            "refresh_ramp": refresh_ramp,
            "stagger": stagger,
            "one_sided": one_sided,
            "max_side": max_side,
            "factorized": factorized,
            "orthogonalize": orthogonalize,
            "stacked": stacked,
            "dtype": dtype,
        }
        super().__init__(params, defaults)

    @property
    def warmup_steps(self) -> int:
        """Enough to take every code path, of which the refresh comes last."""
        return self.defaults["refresh_every"] + 1

    def initial_state(self, param: Tensor, group: Group) -> State:
        batch, (rows, columns) = param.shape[:-2], matrix_shape(param)
        state = {"step": 0, "momentum": zeros(param, *batch, rows, columns), **self.factor_state(param, group, "basis")}
        if group["factorized"]:
            state["left_variance"] = zeros(param, *batch, rows, 1)
            state["right_variance"] = zeros(param, *batch, 1, columns)
        else:
            state["variance"] = zeros(param, *batch, rows, columns)
        return state

    def update_stack(self, group: Group, stack: Stack) -> None:
        step = stack.count_step() - 1
        if step:
            correction = (1 - group["betas"][1] ** step) ** 0.5 / (1 - group["betas"][0] ** step)
            self.accelerate(self._move)(
                group, stack, stack.grads, *self.scalars(stack.params[0], group["lr"], correction)
            )
        else:
            self.accumulate(group, stack, stack.grads)
        for state in self.due(group, stack, step) if step else [stack.state]:
            self._refresh(state, group["refresh"] if step else "eigh")

    def _move(self, group: Group, stack: Stack, grads: list[Tensor], lr: Tensor, correction: Tensor) -> None:
        beta1, beta2 = group["betas"]
        grad = self.accumulate(group, stack, grads).to(product_dtype(group, stack))
        bases = {side: basis.to(grad.dtype) for side, basis in by_side(stack.state, "basis").items()}
        rotated = sandwich(grad, bases, transpose=True).to(stack.dtype)
        direction = stack.state["momentum"].lerp_(rotated, 1 - beta1)
        muon = group["orthogonalize"] and stack.params[0].ndim >= 2
        if muon:  # SOAP-Muon takes both moments from Muon's look-ahead
            direction = rotated = rotated.lerp(direction, beta1)
        root = _root_variance(stack.state, rotated, beta2).add_(max(group["eps"], 1e-30))
        update = sandwich(torch.div(direction, root, out=root).to(grad.dtype), bases)
        if muon:
            stack.descend(orthogonalize(update.to(stack.dtype), dtype=grad.dtype), lr, spectral=True)
        else:
            stack.descend(update, lr * correction)
        if group["weight_decay"]:
            stack.decay(lr * group["weight_decay"])

    def _refresh(self, state: dict[str, Tensor], method: str) -> None:
        """New bases. The first moment is carried into them, and the second follows the order of their columns."""
        bases = by_side(state, "basis")
        momentum = sandwich(state["momentum"], bases)
        for side in bases:
            self.refresh_basis(
                state, side, method, state["variance" if "variance" in state else f"{SIDES[side]}_variance"]
            )
        state["momentum"].copy_(sandwich(momentum, bases, transpose=True))


def _root_variance(state: dict[str, Tensor], rotated: Tensor, beta: float) -> Tensor:
    """Updates the second moment, and returns its square root in a new tensor."""
    if "variance" in state:
        return state["variance"].mul_(beta).addcmul_(rotated, rotated, value=1 - beta).sqrt()
    squares = rotated.square()
    rows = state["left_variance"].lerp_(squares.sum(2, keepdim=True), 1 - beta)
    columns = state["right_variance"].lerp_(squares.sum(1, keepdim=True), 1 - beta)
    total = rows.sum(1, keepdim=True).clamp_min_(torch.finfo(rows.dtype).tiny)
    return torch.mul((rows / total).sqrt_(), columns.sqrt(), out=squares)

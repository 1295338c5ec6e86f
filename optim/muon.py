"""Muon: momentum, orthogonalized."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State, zeros
from .newton_schulz import orthogonalize
from .relative import is_relative, relative_step
from .stacked import Stack, StackedOptimizer, spectral_gain


class Muon(StackedOptimizer):
    """Jordan et al., https://github.com/KellerJordan/Muon. For W of m rows and n columns, with gradient G:

        M ← μM + (1 − μ)G
        U = polar((1 − μ)G + μM)        by Newton-Schulz; polar(M) without Nesterov
        W ← (1 − ηλ)W − η √max(1, m/n) U

    With `stacked`, a 3-D parameter is several matrices. `normuon` is https://arxiv.org/abs/2510.05491 and
    `cautious` is https://arxiv.org/abs/2510.12402. The iterations run in `dtype`: by default bf16 on CUDA,
    and elsewhere the precision of the state. `outward`, `row_floor` and `pin_radius` are explained in relative.py.
    """

    transposable = warms_momentum = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.02,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        cautious: bool = False,
        squared_decay: bool = False,
        coefficients: str = "polar_express",
        iterations: int = 5,
        prescale: str = "frobenius",
        normuon: bool = False,
        normuon_beta: float = 0.9,
        outward: float = 1.0,
        row_floor: float = 0.0,
        pin_radius: bool = False,
        stacked: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "nesterov": nesterov,
            "weight_decay": weight_decay,
            "cautious": cautious,
            "squared_decay": squared_decay,
            "coefficients": coefficients,
            "iterations": iterations,
            "prescale": prescale,
            "normuon": normuon,
            "normuon_beta": normuon_beta,
            "outward": outward,
            "row_floor": row_floor,
            "pin_radius": pin_radius,
            "stacked": stacked,
            "dtype": dtype,
        }
        super().__init__(params, defaults)

    def initial_state(self, param: Tensor, group: Group) -> State:
        state = {"step": 0, "momentum": zeros(param, *param.shape)}
        if group["normuon"]:
            *batch, rows, columns = param.shape
            state["variance"] = zeros(param, *batch, *((rows, 1) if rows >= columns else (1, columns)))
        return state

    def update_stack(self, group: Group, stack: Stack) -> None:
        stack.count_step()
        lr, beta = self.scalars(stack.params[0], group["lr"], group["momentum"])
        self.accelerate(self._move)(group, stack, stack.grads, lr, beta)

    def _move(self, group: Group, stack: Stack, grads: list[Tensor], lr: Tensor, beta: Tensor) -> None:
        direction = self.direction(group, stack, stack.join(grads), beta)
        self.move_along(group, stack, self.polar(group, stack, direction), lr)

    def direction(self, group: Group, stack: Stack, grad: Tensor, beta: Tensor) -> Tensor:
        """Updates the momentum, and returns what is to be orthogonalized. Read only."""
        momentum = stack.state["momentum"].lerp_(grad, 1 - beta)
        return grad.lerp(momentum, beta) if group["nesterov"] else momentum

    def polar(self, group: Group, stack: Stack, direction: Tensor) -> Tensor:
        dtype = group["dtype"] or (torch.bfloat16 if direction.is_cuda else stack.dtype)
        return orthogonalize(direction, group["coefficients"], group["iterations"], dtype, group["prescale"])

    def move_along(self, group: Group, stack: Stack, update: Tensor, lr: Tensor) -> None:
        update = update.to(stack.dtype)
        if group["normuon"]:
            _even_out(update, stack.state["variance"], group["normuon_beta"])
        if is_relative(group):
            for param, part in zip(stack.params, stack.split(update), strict=True):
                relative_step(group, param, part * spectral_gain(param), lr)
            return
        rate = lr * lr if group["squared_decay"] else lr
        if (decay := group["weight_decay"]) and group["cautious"]:
            for param, part in zip(stack.params, stack.split(update), strict=True):
                param.addcmul_(param, (part * param).ge_(0).mul_(rate), value=-decay)
        elif decay:
            stack.decay(rate * decay)
        stack.descend(update, lr, spectral=True)


def _even_out(update: Tensor, variance: Tensor, beta: float) -> None:
    """Divides each row (or column) by its running root mean square, and keeps each matrix's norm."""
    power = update.square().mean(2 if variance.shape[2] == 1 else 1, keepdim=True)
    scale = variance.lerp_(power, 1 - beta).clamp_min(1e-10).rsqrt_()
    before, after = power.sum((1, 2), keepdim=True), (power * scale.square()).sum((1, 2), keepdim=True)
    update.mul_(scale * (before / after.clamp_min_(1e-30)).sqrt_())

"""Shampoo, with its step size grafted from Adam: the baseline of the SOAP paper."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .base import Group, State, zeros
from .factors import FactoredOptimizer, by_side, eigen, sandwich
from .stacked import Stack


class Shampoo(FactoredOptimizer):
    """The baseline of https://arxiv.org/abs/2409.11321. With Adam's moments M and V, and its step A:

        L ← βL + (1 − β)GGᵀ,  R ← βR + (1 − β)GᵀG
        D = L⁻ᵖ M R⁻ᵖ
        W ← (1 − ηλ)W − η D ‖A‖/‖D‖

    The inverse roots are computed on the first step and every `refresh_every` steps, after adding `damping` times
    the largest eigenvalue to the others. With `stacked`, a 3-D parameter is several matrices.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 0.003,
        *,
        betas: tuple[float, float] = (0.95, 0.95),
        factor_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        power: float = 0.5,
        damping: float = 1e-4,
        refresh_every: int = 10,
        refresh_ramp: bool = False,
        stagger: bool = False,
        max_side: int = 10_000,
        stacked: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "factor_beta": factor_beta,
            "eps": eps,
            "weight_decay": weight_decay,
            "power": power,
            "damping": damping,
            "refresh_every": refresh_every,
            "refresh_ramp": refresh_ramp,
            "stagger": stagger,
            "max_side": max_side,
            "stacked": stacked,
            "dtype": dtype,
        }
        super().__init__(params, defaults)

    def initial_state(self, param: Tensor, group: Group) -> State:
        moments = {"momentum": zeros(param, *param.shape), "variance": zeros(param, *param.shape)}
        return {"step": 0, **moments, **self.factor_state(param, group, "root")}

    def update_stack(self, group: Group, stack: Stack) -> None:
        step, grad = stack.count_step(), self.accelerate(self.accumulate)(group, stack, stack.grads)
        for state in self.due(group, stack, step) if step > 1 else [stack.state]:
            self._refresh(group, state)
        scalars = self.scalars(grad, group["lr"], *(1 - beta**step for beta in group["betas"]))
        self.accelerate(self._move)(group, stack, grad, *scalars)

    def _move(self, group: Group, stack: Stack, grad: Tensor, lr: Tensor, bias1: Tensor, bias2: Tensor) -> None:
        (beta1, beta2), dtype = group["betas"], group["dtype"] or stack.dtype
        momentum = stack.state["momentum"].lerp_(grad, 1 - beta1)
        variance = stack.state["variance"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        adam = momentum / (variance / bias2).sqrt_().add_(max(group["eps"], 1e-30))
        roots = {side: root.to(dtype) for side, root in by_side(stack.state, "root").items()}
        direction = sandwich(momentum.to(dtype), roots).to(stack.dtype)
        wanted, size = (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) for x in (adam, direction))
        if group["weight_decay"]:
            stack.decay(lr * group["weight_decay"])
        stack.descend(direction * (wanted / size.clamp_min_(1e-20)), lr / bias1)

    def _refresh(self, group: Group, state: dict[str, Tensor]) -> None:
        """Grafting sets the size of the step, so each root is kept only up to a scale."""
        for factor, root in zip(by_side(state, "factor").values(), by_side(state, "root").values(), strict=True):
            values, vectors = eigen(factor)
            eps = torch.finfo(values.dtype).eps
            relative = (values / values[:, :1].clamp_min(eps) + group["damping"]).clamp_min_(eps)
            scales = (relative / relative[:, -1:]).pow_(-group["power"])
            root.copy_(self.checked(torch.bmm(vectors * scales[:, None, :], vectors.mT), root)[0])
